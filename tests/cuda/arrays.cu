// Arrays, and the textures and surfaces that kernels reach them through.

#include "support/gpu.h"

constexpr int WIDTH = 16, HEIGHT = 6, COUNT = WIDTH * HEIGHT;
constexpr size_t ROW = WIDTH * sizeof(int);
static const cudaChannelFormatDesc INTS = {32, 0, 0, 0, cudaChannelFormatKindSigned};

static std::vector<int> numbers(int count) {
  std::vector<int> values(count);
  for (int i = 0; i < count; i++) values[i] = 1000 + i;
  return values;
}

static cudaArray_t numbered_array(unsigned flags = 0) {
  cudaArray_t array;
  MUST(cudaMallocArray(&array, &INTS, WIDTH, HEIGHT, flags));
  OK(cudaMemcpy2DToArray(array, 0, 0, numbers(COUNT).data(), ROW, ROW, HEIGHT, cudaMemcpyHostToDevice));
  return array;
}

static cudaResourceDesc resource_of(cudaArray_t array) {
  cudaResourceDesc resource = {cudaResourceTypeArray};
  resource.res.array.array = array;
  return resource;
}

CASE(copies_in_two_dimensions) {
  cudaArray_t first = numbered_array(), second = numbered_array();
  auto shape = GET(CUDA_ARRAY_DESCRIPTOR, D(cuArrayGetDescriptor)(&out, (CUarray)first));
  TRUE(shape.Width == WIDTH && shape.Height == HEIGHT && shape.Format == CU_AD_FORMAT_SIGNED_INT32 &&
       shape.NumChannels == 1);
  // Two rows of four, from column 3 of row 1 to column 8 of row 4.
  OK(cudaMemcpy2DArrayToArray(second, 8 * 4, 4, first, 3 * 4, 1, 4 * 4, 2, cudaMemcpyDeviceToDevice));
  auto expected = [](int i) { return i / WIDTH >= 4 && i % WIDTH / 4 == 2 ? 1000 + i - 3 * WIDTH - 5 : 1000 + i; };
  int *device = on_device(COUNT), *host = pinned(COUNT);
  OK(cudaMemcpy2DFromArray(device, ROW, second, 0, 0, ROW, HEIGHT, cudaMemcpyDeviceToDevice));
  HOLDS(device, COUNT, expected(i));
  OK(cudaMemcpy2DFromArrayAsync(host, ROW, second, 0, 0, ROW, HEIGHT, cudaMemcpyDeviceToHost, 0));
  OK(cudaStreamSynchronize(0));
  EACH(COUNT, host[i], expected(i));
  FAILS(cudaMemcpy2DFromArray(host, ROW, second, 0, 1, ROW, HEIGHT, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  OK(cudaFreeArray(first));
  FAILS(cudaMallocArray(&first, &INTS, 1 << 24, 2), cudaErrorInvalidValue);

  CUDA_ARRAY_DESCRIPTOR line = {COUNT, 0, CU_AD_FORMAT_SIGNED_INT32, 1};
  auto array = GET(CUarray, D(cuArrayCreate)(&out, &line));
  OK(D(cuMemcpyHtoA)(array, 0, numbers(COUNT).data(), COUNT * 4));
  OK(D(cuMemcpyDtoA)(array, 8, address(device), 4));
  OK(D(cuMemcpyAtoH)(host, array, 4, 12));
  TRUE(host[0] == 1001 && host[1] == 1000 && host[2] == 1003);
  OK(D(cuArrayDestroy)(array));
}

CASE(copies_in_three_dimensions_and_mipmaps) {
  auto values = numbers(COUNT * 3);
  for (unsigned flags : {cudaArrayDefault, cudaArrayLayered}) {
    cudaArray_t array;
    MUST(cudaMalloc3DArray(&array, &INTS, {WIDTH, HEIGHT, 3}, flags));
    int result[8] = {};
    cudaMemcpy3DParms up = {
        nullptr, {}, {values.data(), ROW, WIDTH, HEIGHT}, array, {}, {}, {WIDTH, HEIGHT, 3}, cudaMemcpyHostToDevice};
    cudaMemcpy3DParms down = {array, {5, 2, 1}, {}, nullptr, {}, {result, 8, 2, 2}, {2, 2, 2}, cudaMemcpyDeviceToHost};
    OK(cudaMemcpy3D(&up));
    OK(cudaMemcpy3D(&down));
    EACH(8, result[i], 1000 + (1 + i / 4) * COUNT + (2 + i / 2 % 2) * WIDTH + 5 + i % 2);
    auto shape = GET(CUDA_ARRAY3D_DESCRIPTOR, D(cuArray3DGetDescriptor)(&out, (CUarray)array));
    TRUE(shape.Depth == 3 && shape.Flags == flags);
  }
  cudaMipmappedArray_t levels;
  MUST(cudaMallocMipmappedArray(&levels, &INTS, {16, 16, 0}, 3));
  auto level = GET(cudaArray_t, cudaGetMipmappedArrayLevel(&out, levels, 2));
  EQ(GET(CUDA_ARRAY_DESCRIPTOR, D(cuArrayGetDescriptor)(&out, (CUarray)level)).Width, 4);
  OK(cudaMemcpy2DToArray(level, 0, 0, values.data(), 16, 16, 4, cudaMemcpyHostToDevice));
  EQ(GET(int, cudaMemcpy2DFromArray(&out, 4, level, 4, 3, 4, 1, cudaMemcpyDeviceToHost)), 1013);
  FAILS(cudaGetMipmappedArrayLevel(&level, levels, 3), cudaErrorInvalidValue);
  OK(cudaFreeMipmappedArray(levels));
}

__global__ void fetch(int *out, cudaTextureObject_t texture) {
  out[threadIdx.x] = tex1Dfetch<int>(texture, threadIdx.x);
}

// The handle comes through memory, where nothing can translate it.
__global__ void sample_shifted(int *out, const cudaTextureObject_t *texture) {
  out[threadIdx.y * WIDTH + threadIdx.x] = tex2D<int>(*texture, threadIdx.x + 1.5f, threadIdx.y + 0.5f);
}

CASE(textures) {
  int *result = on_device(COUNT);
  cudaTextureDesc sampling = {{cudaAddressModeClamp, cudaAddressModeClamp}};
  cudaResourceDesc linear = {cudaResourceTypeLinear};
  linear.res.linear = {upload(numbers(COUNT)), INTS, COUNT * sizeof(int)};
  cudaTextureObject_t texture;
  MUST(cudaCreateTextureObject(&texture, &linear, &sampling, nullptr));
  fetch<<<1, COUNT>>>(result, texture);
  HOLDS(result, COUNT, 1000 + i);
  OK(cudaDestroyTextureObject(texture));

  cudaResourceDesc resource = resource_of(numbered_array());
  MUST(cudaCreateTextureObject(&texture, &resource, &sampling, nullptr));
  EQ(GET(cudaResourceDesc, cudaGetTextureObjectResourceDesc(&out, texture)).res.array.array, resource.res.array.array);
  EQ(GET(cudaTextureDesc, cudaGetTextureObjectTextureDesc(&out, texture)).addressMode[1], cudaAddressModeClamp);
  sample_shifted<<<1, dim3(WIDTH, HEIGHT)>>>(result, upload(std::vector{texture}));
  HOLDS(result, COUNT, 1000 + i + (i % WIDTH < WIDTH - 1));
  OK(cudaDestroyTextureObject(texture));
}

__global__ void negate(cudaSurfaceObject_t surface) {
  surf2Dwrite(-surf2Dread<int>(surface, threadIdx.x * 4, threadIdx.y), surface, threadIdx.x * 4, threadIdx.y);
}

CASE(surfaces) {
  cudaArray_t array = numbered_array(cudaArraySurfaceLoadStore);
  cudaResourceDesc resource = resource_of(array);
  cudaSurfaceObject_t surface;
  MUST(cudaCreateSurfaceObject(&surface, &resource));
  EQ(GET(cudaResourceDesc, cudaGetSurfaceObjectResourceDesc(&out, surface)).res.array.array, array);
  negate<<<1, dim3(WIDTH, HEIGHT)>>>(surface);
  int result[COUNT];
  OK(cudaMemcpy2DFromArray(result, ROW, array, 0, 0, ROW, HEIGHT, cudaMemcpyDeviceToHost));
  EACH(COUNT, result[i], -1000 - i);
  OK(cudaDestroySurfaceObject(surface));
}
