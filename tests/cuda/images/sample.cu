// The code that the tests of modules and libraries load as PTX, as a cubin and as a fatbin.

extern "C" {

__device__ int counter = 7;
__constant__ int factors[4] = {2, 3, 5, 7};

__global__ void scale(int *out, int count, int offset) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = i * factors[i % 4] + offset;
}

__global__ void count(int step) { atomicAdd(&counter, step); }

// Its parameters need padding: they lie at 0, 8, 16 and 24.
__global__ void mixed(char small, double wide, short middle, double *out) { *out = small + wide + middle; }
}
