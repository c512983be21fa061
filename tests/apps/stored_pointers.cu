// Keeps addresses and handles that the driver chose in device memory, and uses them for some seconds.
// It prints a label and a number for each kind.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <new>

#define CHECK(call)                                                  \
  do {                                                               \
    if (cudaError_t error = (call)) {                                \
      fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)); \
      exit(1);                                                       \
    }                                                                \
  } while (0)

constexpr int ROUNDS = 400;

struct Shape {
  __device__ virtual unsigned area(unsigned side) const = 0;
};
struct Square : Shape {
  __device__ unsigned area(unsigned side) const override { return side * side; }
};
struct Triangle : Shape {
  __device__ unsigned area(unsigned side) const override { return side * side / 2; }
};

__device__ unsigned twice(unsigned value) { return 2 * value; }
__device__ unsigned thrice(unsigned value) { return 3 * value; }
__device__ unsigned total;
__device__ unsigned (*initialised)(unsigned) = thrice;
__constant__ unsigned primes[] = {2, 3, 5, 7};

__device__ unsigned *call_count() {
  static unsigned count = 1000;
  return &count;
}

struct Stored {
  unsigned (*functions[2])(unsigned);
  Shape *shapes[2];
  alignas(8) char room[2][16];
  unsigned *variable, *static_local;
  const unsigned *constant;
  const char *text;
  cudaTextureObject_t texture;
  unsigned sums[7];
};

__global__ void store(Stored *stored, cudaTextureObject_t texture) {
  stored->functions[0] = twice;
  stored->functions[1] = initialised;
  stored->shapes[0] = new (stored->room[0]) Square;
  stored->shapes[1] = new (stored->room[1]) Triangle;
  stored->variable = &total;
  stored->static_local = call_count();
  stored->constant = primes;
  stored->text = "pointer";
  stored->texture = texture;
}

__global__ void use(Stored *stored, unsigned round) {
  stored->sums[0] += stored->functions[round % 2](round);
  stored->sums[1] += stored->shapes[round % 2]->area(round);
  *stored->variable += round;
  stored->sums[2] = total;
  ++*stored->static_local;
  stored->sums[3] = *call_count();
  stored->sums[4] += stored->constant[round % 4];
  stored->sums[5] += stored->text[round % 7];
  stored->sums[6] += tex1D<unsigned>(stored->texture, round % 4);
}

static cudaTextureObject_t make_texture() {
  const unsigned texels[] = {11, 13, 17, 19};
  cudaChannelFormatDesc format = cudaCreateChannelDesc<unsigned>();
  cudaResourceDesc resource = {cudaResourceTypeArray};
  CHECK(cudaMallocArray(&resource.res.array.array, &format, 4));
  CHECK(cudaMemcpy2DToArray(resource.res.array.array, 0, 0, texels, sizeof texels, sizeof texels, 1,
                            cudaMemcpyHostToDevice));
  cudaTextureDesc reading = {};
  cudaTextureObject_t texture;
  CHECK(cudaCreateTextureObject(&texture, &resource, &reading, nullptr));
  return texture;
}

int main() {
  Stored *stored, result;
  CHECK(cudaMalloc(&stored, sizeof *stored));
  CHECK(cudaMemset(stored, 0, sizeof *stored));
  store<<<1, 1>>>(stored, make_texture());
  for (unsigned round = 0; round < ROUNDS; round++) {
    use<<<1, 1>>>(stored, round);
    CHECK(cudaDeviceSynchronize());
    usleep(25000);
  }
  CHECK(cudaMemcpy(&result, stored, sizeof result, cudaMemcpyDeviceToHost));
  const char *labels[] = {"function", "virtual", "variable", "static", "constant", "string", "texture"};
  for (int kind = 0; kind < 7; kind++) printf("%s %u\n", labels[kind], result.sums[kind]);
}
