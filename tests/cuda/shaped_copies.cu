// Pitched, two- and three-dimensional and batched copies, and what a pointer says about itself.

#include "support/gpu.h"

// A box of bytes inside a larger one.
struct Layout {
  size_t pitch, rows, x, y, z;
  size_t at(size_t column, size_t row, size_t layer) const {
    return ((z + layer) * rows + y + row) * pitch + x + column;
  }
};

static void copy_box(Byte *to, Layout target, const Byte *from, Layout source, cudaExtent size) {
  for (size_t layer = 0; layer < size.depth; layer++)
    for (size_t row = 0; row < size.height; row++)
      memcpy(to + target.at(0, row, layer), from + source.at(0, row, layer), size.width);
}

CASE(two_dimensions) {
  constexpr size_t WIDTH = 101, HEIGHT = 37, SOURCE_PITCH = 128, RESULT_PITCH = 111;
  size_t pitch;
  Byte *device = (Byte *)GET(void *, cudaMallocPitch(&out, &pitch, WIDTH, HEIGHT)),
       *packed = on_device<Byte>(WIDTH * HEIGHT);
  TRUE(pitch >= WIDTH && pitch % attribute(CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT) == 0);
  cudaStream_t stream = new_stream();
  for (bool pin : {false, true}) {
    auto bytes = pattern(SOURCE_PITCH * HEIGHT, pin);
    // The bytes between the rows are not the copy's to change.
    std::vector<Byte> expected(RESULT_PITCH * HEIGHT, 0xaa), pageable(expected);
    Byte *source = pin ? (Byte *)memcpy(pinned<Byte>(bytes.size()), bytes.data(), bytes.size()) : bytes.data();
    Byte *result = pin ? (Byte *)memset(pinned<Byte>(expected.size()), 0xaa, expected.size()) : pageable.data();
    OK(cudaMemcpy2DAsync(device, pitch, source, SOURCE_PITCH, WIDTH, HEIGHT, cudaMemcpyHostToDevice, stream));
    OK(cudaMemcpy2D(packed, WIDTH, device, pitch, WIDTH, HEIGHT, cudaMemcpyDeviceToDevice));
    OK(cudaMemcpy2DAsync(result, RESULT_PITCH, packed, WIDTH, WIDTH, HEIGHT, cudaMemcpyDefault, stream));
    OK(cudaStreamSynchronize(stream));
    copy_box(expected.data(), {RESULT_PITCH}, source, {SOURCE_PITCH}, {WIDTH, HEIGHT, 1});
    SAME_BYTES(result, expected.data(), expected.size());
  }
  OK(cudaMemcpy2D(packed, WIDTH, device, pitch, WIDTH, 0, cudaMemcpyDeviceToDevice));
  FAILS(cudaMemcpy2D(packed, WIDTH - 1, device, pitch, WIDTH, HEIGHT, cudaMemcpyDeviceToDevice),
        cudaErrorInvalidPitchValue);
  FAILS(cudaMemcpy2D(packed, WIDTH, device, pitch, WIDTH, HEIGHT + 1, cudaMemcpyDeviceToDevice), cudaErrorInvalidValue);
  CUdeviceptr pointer;
  FAILS(D(cuMemAllocPitch)(&pointer, &pitch, 64, 4, 3), CUDA_ERROR_INVALID_VALUE);
}

CASE(three_dimensions) {
  cudaExtent whole = {40, 9, 6}, box = {21, 4, 3};
  auto device = GET(cudaPitchedPtr, cudaMalloc3D(&out, whole));
  size_t device_size = device.pitch * 9 * 6;
  OK(cudaMemset(device.ptr, 0, device_size));
  OK(cudaMemset3D(device, 7, whole));
  auto source = pattern(32 * 8 * 5);
  std::vector<Byte> mirror(device_size), sevens(40 * 9 * 6, 7);
  copy_box(mirror.data(), {device.pitch, 9}, sevens.data(), {40, 9}, whole);

  cudaMemcpy3DParms up = {nullptr, {3, 2, 1}, {source.data(), 32, 32, 8}, nullptr, {5, 4, 2},
                          device,  box,       cudaMemcpyHostToDevice};
  OK(cudaMemcpy3D(&up));
  copy_box(mirror.data(), {device.pitch, 9, 5, 4, 2}, source.data(), {32, 8, 3, 2, 1}, box);
  SAME_BYTES(download((Byte *)device.ptr, device_size).data(), mirror.data(), device_size);

  Byte *result = pinned<Byte>(25 * 5 * 4);
  std::vector<Byte> expected(25 * 5 * 4);
  cudaMemcpy3DParms down = {nullptr,   {4, 3, 2},           device, nullptr,
                            {1, 1, 1}, {result, 25, 25, 5}, box,    cudaMemcpyDefault};
  OK(cudaMemcpy3DAsync(&down, 0));
  OK(cudaStreamSynchronize(0));
  copy_box(expected.data(), {25, 5, 1, 1, 1}, mirror.data(), {device.pitch, 9, 4, 3, 2}, box);
  SAME_BYTES(result, expected.data(), expected.size());
}

CASE(two_dimensional_memsets) {
  constexpr int PITCH = 64, ROWS = 12;
  Byte *device = on_device<Byte>(PITCH * ROWS);
  CUdeviceptr base = address(device);
  std::vector<Byte> expected(PITCH * ROWS);
  auto expect = [&](int at, unsigned value, int size, int width, int height) {
    for (int i = 0; i < width * height; i++) memcpy(&expected[at + i / width * PITCH + i % width * size], &value, size);
  };
  OK(cudaMemset2D(device + 1, PITCH, 3, 9, ROWS)), expect(1, 3, 1, 9, ROWS);
  OK(D(cuMemsetD2D16)(base + 12, PITCH, 0x1234, 3, 5)), expect(12, 0x1234, 2, 3, 5);
  OK(D(cuMemsetD2D32)(base + 20, PITCH, 0xa1b2c3d4, 2, 7)), expect(20, 0xa1b2c3d4, 4, 2, 7);
  OK(D(cuMemsetD2D8Async)(base + 31, PITCH, 9, 2, 2, 0)), expect(31, 9, 1, 2, 2);
  OK(D(cuMemsetD2D16Async)(base + 34, PITCH, 0x0506, 2, 3, 0)), expect(34, 0x0506, 2, 2, 3);
  OK(D(cuMemsetD2D32Async)(base + 40, PITCH, 0x0708090a, 6, ROWS, 0)), expect(40, 0x0708090a, 4, 6, ROWS);
  FAILS(D(cuMemsetD2D8)(base, PITCH, 1, PITCH, ROWS + 1), CUDA_ERROR_INVALID_VALUE);
  SAME_BYTES(download(device, PITCH * ROWS).data(), expected.data(), PITCH * ROWS);
}

CASE(batches) {
  constexpr size_t SIZE = 3000;
  auto bytes = pattern(3 * SIZE);
  Byte *staging = (Byte *)memcpy(pinned<Byte>(SIZE), bytes.data(), SIZE), *resident = upload(bytes);
  Byte *device = on_device<Byte>(3 * SIZE), *result = pinned<Byte>(SIZE);
  cudaStream_t stream = new_stream();
  void *targets[] = {device, device + 2 * SIZE, result, device + SIZE};
  const void *sources[] = {staging, resident + 2 * SIZE, resident + 7, bytes.data() + SIZE};
  size_t sizes[] = {SIZE, SIZE, SIZE, SIZE}, first_use[] = {0, 3};
  cudaMemcpyAttributes attributes[] = {{cudaMemcpySrcAccessOrderStream}, {cudaMemcpySrcAccessOrderDuringApiCall}};
  OK(cudaMemcpyBatchAsync(targets, sources, sizes, 4, attributes, first_use, 2, stream));
  OK(cudaStreamSynchronize(stream));
  SAME_BYTES(download(device, 3 * SIZE).data(), bytes.data(), 3 * SIZE);
  SAME_BYTES(result, bytes.data() + 7, SIZE);
  FAILS(cudaMemcpyBatchAsync(targets, sources, sizes, 4, attributes, first_use, 2, 0), cudaErrorInvalidValue);

  cudaMemcpy3DBatchOp box = {};
  box.src.type = box.dst.type = cudaMemcpyOperandTypePointer;
  box.src.op.ptr = {resident, 50, 10};
  box.dst.op.ptr = {result, 0, 0};
  box.extent = {20, 5, 3};
  box.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  OK(cudaMemcpy3DBatchAsync(1, &box, 0, stream));
  OK(cudaStreamSynchronize(stream));
  EACH(300, result[i], bytes[i / 100 * 500 + i / 20 % 5 * 50 + i % 20]);
}

template <class T> static T about(const void *pointer, CUpointer_attribute which) {
  return GET(T, D(cuPointerGetAttribute)(&out, which, address(pointer)));
}

CASE(pointer_attributes) {
  CUcontext context = start_driver();
  Byte *device = on_device<Byte>(1000), *host = pinned<Byte>(1000), *unified = managed<Byte>(1000), ordinary;
  for (Byte *base : {device, host, unified}) {
    EQ(about<unsigned>(base + 10, CU_POINTER_ATTRIBUTE_MEMORY_TYPE),
       base == host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    EQ(about<unsigned>(base + 10, CU_POINTER_ATTRIBUTE_IS_MANAGED), base == unified);
    EQ(about<Byte *>(base + 10, CU_POINTER_ATTRIBUTE_DEVICE_POINTER), base + 10);
    EQ(about<Byte *>(base + 10, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), base);
    EQ(about<size_t>(base + 10, CU_POINTER_ATTRIBUTE_RANGE_SIZE), 1000);
    EQ(about<int>(base + 10, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), 0);
    EQ(about<CUcontext>(base + 10, CU_POINTER_ATTRIBUTE_CONTEXT), context);
  }
  EQ(about<Byte *>(host + 10, CU_POINTER_ATTRIBUTE_HOST_POINTER), host + 10);
  EQ(about<Byte *>(unified + 10, CU_POINTER_ATTRIBUTE_HOST_POINTER), unified + 10);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, unified)).type, cudaMemoryTypeManaged);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, device)).hostPointer, nullptr);
  size_t size;
  void *answer;
  EQ(GET(CUdeviceptr, D(cuMemGetAddressRange)(&out, &size, address(device + 999))), device);
  EQ(size, 1000);
  FAILS(D(cuMemGetAddressRange)((CUdeviceptr *)&answer, &size, address(&ordinary)), CUDA_ERROR_NOT_FOUND);
  FAILS(D(cuPointerGetAttribute)(&answer, CU_POINTER_ATTRIBUTE_HOST_POINTER, address(device)),
        CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuPointerGetAttribute)(&answer, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(&ordinary)),
        CUDA_ERROR_INVALID_VALUE);

  // The plural form succeeds for memory that CUDA does not know.
  int type = 9, ordinal = 9, on = 1;
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void *answers[] = {&type, &ordinal};
  OK(D(cuPointerGetAttributes)(2, asked, answers, address(&ordinary)));
  TRUE(type == 0 && ordinal < 0);
  OK(D(cuPointerSetAttribute)(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address(device)));
  EQ(about<unsigned>(device, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), 1);
  auto id = about<unsigned long long>(device, CU_POINTER_ATTRIBUTE_BUFFER_ID);
  OK(cudaFree(device));
  TRUE(about<unsigned long long>(on_device<Byte>(1000), CU_POINTER_ATTRIBUTE_BUFFER_ID) != id);
}
