// Lloyd's k-means over every GPU that the process sees, as a library with a C interface.
//
// Each GPU keeps a share of the points. In each round it gets the centres, and gives back one sum and one count for
// each centre, so only a few kilobytes cross the network however many points there are.

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int BLOCK = 256;

// `totals` has a row for each centre: the sum of its points, and then their number.
__global__ void assign(const double *points, int64_t count, int dims, const double *centres, int k, int *labels,
                       double *totals) {
  int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const double *point = points + index * dims;
  int nearest = 0;
  double least = 0;
  for (int centre = 0; centre < k; centre++) {
    double distance = 0;
    for (int d = 0; d < dims; d++) {
      double offset = point[d] - centres[centre * dims + d];
      distance += offset * offset;
    }
    if (centre == 0 || distance < least) nearest = centre, least = distance;
  }
  labels[index] = nearest;
  double *row = totals + nearest * (dims + 1);
  for (int d = 0; d < dims; d++) atomicAdd(row + d, point[d]);
  atomicAdd(row + dims, 1.0);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// One GPU's part of the work.
struct Share {
  int64_t first = 0, count = 0;
  double *points = nullptr, *centres = nullptr, *totals = nullptr;
  int *labels = nullptr;

  ~Share() {
    for (void *memory : {(void *)points, (void *)centres, (void *)totals, (void *)labels})
      if (memory) cudaFree(memory);
  }
};

void cluster(const double *points, int64_t count, int dims, double *centres, int k, int rounds, int *labels, int gpus) {
  const size_t point_bytes = dims * sizeof(double), totals_bytes = k * (point_bytes + sizeof(double));
  std::vector<Share> shares(gpus);
  auto on_each_gpu = [&](auto work) {
    for (int gpu = 0; gpu < gpus; gpu++) {
      shares[gpu].first = count * gpu / gpus;
      shares[gpu].count = count * (gpu + 1) / gpus - shares[gpu].first;
      if (shares[gpu].count == 0) continue;
      check(cudaSetDevice(gpu));
      work(shares[gpu]);
    }
  };
  on_each_gpu([&](Share &share) {
    check(cudaMalloc(&share.points, share.count * point_bytes));
    check(cudaMalloc(&share.labels, share.count * sizeof(int)));
    check(cudaMalloc(&share.centres, k * point_bytes));
    check(cudaMalloc(&share.totals, totals_bytes));
    check(cudaMemcpy(share.points, points + share.first * dims, share.count * point_bytes, cudaMemcpyHostToDevice));
  });
  for (int round = 0; round < rounds; round++) {
    // All GPUs are started before any is waited for, so that they work at the same time.
    on_each_gpu([&](Share &share) {
      check(cudaMemcpyAsync(share.centres, centres, k * point_bytes, cudaMemcpyHostToDevice));
      check(cudaMemsetAsync(share.totals, 0, totals_bytes));
      unsigned blocks = (share.count + BLOCK - 1) / BLOCK;
      assign<<<blocks, BLOCK>>>(share.points, share.count, dims, share.centres, k, share.labels, share.totals);
      check(cudaGetLastError());
    });
    std::vector<double> totals(k * (dims + 1)), part(totals.size());
    on_each_gpu([&](Share &share) {
      check(cudaMemcpy(part.data(), share.totals, totals_bytes, cudaMemcpyDeviceToHost));
      for (size_t i = 0; i < totals.size(); i++) totals[i] += part[i];
    });
    for (int centre = 0; centre < k; centre++) {
      const double *row = &totals[centre * (dims + 1)];
      for (int d = 0; d < dims && row[dims] > 0; d++) centres[centre * dims + d] = row[d] / row[dims];
    }
  }
  on_each_gpu([&](Share &share) {
    check(cudaMemcpy(labels + share.first, share.labels, share.count * sizeof(int), cudaMemcpyDeviceToHost));
  });
}

}  // namespace

// Moves `centres`, and writes each point's centre to `labels` and the number of GPUs to `gpus`. Returns null or an
// error.
extern "C" const char *kmeans(const double *points, int64_t count, int dims, double *centres, int k, int rounds,
                              int *labels, int *gpus) {
  thread_local std::string error;
  try {
    check(cudaGetDeviceCount(gpus));
    cluster(points, count, dims, centres, k, rounds, labels, *gpus);
    return nullptr;
  } catch (const std::exception &failure) {
    error = failure.what();
    return error.c_str();
  }
}
