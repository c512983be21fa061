// A library with a runtime of its own inside it, as cuBLAS and cuDNN have.

#include <cuda_runtime.h>

__global__ void triple(int *values) { values[threadIdx.x] *= 3; }

extern "C" int plugin_runtime_version() { return CUDART_VERSION; }

// Gives a new allocation with three times the values.
extern "C" int plugin_triple(int **result, const int *values, int count, cudaStream_t stream) {
  if (cudaError_t status = cudaMalloc(result, count * sizeof(int))) return status;
  cudaMemcpyAsync(*result, values, count * sizeof(int), cudaMemcpyDeviceToDevice, stream);
  triple<<<1, count, 0, stream>>>(*result);
  return cudaGetLastError();
}
