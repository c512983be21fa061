// Trains a logistic regression by gradient descent with momentum, and prints its scores on held-out data as JSON.
//
//     train RATE MOMENTUM

#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

constexpr int FEATURES = 8, TRAINING = 2048, HELD_OUT = 1024, STEPS = 30, BLOCK = 256;

struct Sample {
  float x[FEATURES], y;
};

struct Model {
  float weight[FEATURES], velocity[FEATURES], gradient[FEATURES];
};

__host__ __device__ float score(const Model &model, const Sample &sample) {
  float sum = 0;
  for (int i = 0; i < FEATURES; i++) sum += model.weight[i] * sample.x[i];
  return sum;
}

__global__ void add_gradients(Model *model, const Sample *samples) {
  const Sample &sample = samples[blockIdx.x * BLOCK + threadIdx.x];
  float miss = 1 / (1 + expf(-score(*model, sample))) - sample.y;
  for (int i = 0; i < FEATURES; i++) atomicAdd(&model->gradient[i], miss * sample.x[i] / TRAINING);
}

__global__ void step(Model *model, float rate, float momentum) {
  int i = threadIdx.x;
  model->velocity[i] = momentum * model->velocity[i] + model->gradient[i];
  model->weight[i] -= rate * model->velocity[i];
  model->gradient[i] = 0;
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  fprintf(stderr, "train: %s\n", cudaGetErrorString(status));
  exit(1);
}

// Labels are drawn from a logistic model whose weights are 1, -1, 1 and so on.
std::vector<Sample> make_samples(int count) {
  std::mt19937 bits(1);
  auto uniform = [&] { return bits() / 4294967296.0; };
  std::vector<Sample> samples(count);
  for (Sample &sample : samples) {
    double truth = 0;
    for (int i = 0; i < FEATURES; i++) {
      sample.x[i] = 3.2 * uniform() - 1.6;
      truth += i % 2 ? -sample.x[i] : sample.x[i];
    }
    sample.y = uniform() < 1 / (1 + exp(-truth));
  }
  return samples;
}

bool parse(const char *text, float *number) {
  char *end;
  *number = strtof(text, &end);
  return end != text && *end == 0 && std::isfinite(*number);
}

int main(int argc, char **argv) {
  float rate, momentum;
  if (argc != 3 || !parse(argv[1], &rate) || !parse(argv[2], &momentum)) {
    fprintf(stderr, "usage: train RATE MOMENTUM\n");
    return 2;
  }
  std::vector<Sample> samples = make_samples(TRAINING + HELD_OUT);
  Sample *training;
  Model *model, trained;
  check(cudaMalloc(&training, TRAINING * sizeof(Sample)));
  check(cudaMalloc(&model, sizeof(Model)));
  check(cudaMemcpy(training, samples.data(), TRAINING * sizeof(Sample), cudaMemcpyHostToDevice));
  check(cudaMemset(model, 0, sizeof(Model)));
  for (int i = 0; i < STEPS; i++) {
    add_gradients<<<TRAINING / BLOCK, BLOCK>>>(model, training);
    step<<<1, FEATURES>>>(model, rate, momentum);
    check(cudaGetLastError());
  }
  check(cudaMemcpy(&trained, model, sizeof(Model), cudaMemcpyDeviceToHost));

  double loss = 0, right = 0;
  for (int i = TRAINING; i < TRAINING + HELD_OUT; i++) {
    double margin = samples[i].y ? score(trained, samples[i]) : -score(trained, samples[i]);
    loss += log1p(exp(-fabs(margin))) + fmax(-margin, 0.0);
    right += margin > 0;
  }
  if (!std::isfinite(loss)) {
    fprintf(stderr, "train: diverged\n");
    return 1;
  }
  printf("{\"rate\": %g, \"momentum\": %g, \"loss\": %.4f, \"accuracy\": %.4f}\n", rate, momentum, loss / HELD_OUT,
         right / HELD_OUT);
}
