// Compressed arrays, arrays of video, sparse arrays, and those whose memory is mapped later.

#include <functional>

#include "support/virtual_memory.h"

constexpr int SIDE = 16;
constexpr unsigned VIDEO_FLAGS = CUDA_ARRAY3D_SURFACE_LDST | CUDA_ARRAY3D_VIDEO_ENCODE_DECODE;

static CUarray new_array(size_t side, CUarray_format format, unsigned channels, unsigned flags) {
  CUDA_ARRAY3D_DESCRIPTOR shape = {side, side, 0, format, channels, flags};
  CUarray array;
  MUST(D(cuArray3DCreate)(&array, &shape));
  return array;
}

// Writes rows at an array's corner, then gives a check that they are still there. The runtime's own copies refuse
// packed video formats.
static auto write_rows(CUarray array, size_t row_bytes, size_t rows, unsigned seed) {
  auto bytes = pattern(row_bytes * rows, seed);
  CUDA_MEMCPY2D shape = {};
  shape.srcArray = shape.dstArray = array;
  shape.srcPitch = shape.dstPitch = shape.WidthInBytes = row_bytes;
  shape.Height = rows;
  CUDA_MEMCPY2D in = shape;
  in.srcMemoryType = CU_MEMORYTYPE_HOST;
  in.srcHost = bytes.data();
  in.dstMemoryType = CU_MEMORYTYPE_ARRAY;
  OK(D(cuMemcpy2D)(&in));
  return [=] {
    await_move();
    std::vector<Byte> found(bytes.size());
    CUDA_MEMCPY2D back = shape;
    back.srcMemoryType = CU_MEMORYTYPE_ARRAY;
    back.dstMemoryType = CU_MEMORYTYPE_HOST;
    back.dstHost = found.data();
    OK(D(cuMemcpy2D)(&back));
    SAME_BYTES(found.data(), bytes.data(), bytes.size());
  };
}

// A block of 4 by 4 texels has 8 or 16 bytes.
CASE(compressed) {
  start_driver();
  CUDA_ARRAY3D_DESCRIPTOR shape = {SIDE, SIDE, 0, CU_AD_FORMAT_BC4_UNORM, 1};
  CUarray small;
  if (D(cuArray3DCreate)(&small, &shape) != CUDA_SUCCESS) check::skip("the GPU has no compressed arrays");
  auto small_is_kept = write_rows(small, SIDE / 4 * 8, SIDE / 4, 5);
  auto large_is_kept = write_rows(new_array(SIDE, CU_AD_FORMAT_BC7_UNORM, 4, 0), SIDE / 4 * 16, SIDE / 4, 6);
  small_is_kept();
  large_is_kept();
}

CASE(planes) {
  start_driver();
  CUDA_ARRAY3D_DESCRIPTOR video = {SIDE, SIDE, 0, CU_AD_FORMAT_NV12, 3, VIDEO_FLAGS};
  CUarray whole, absent;
  FAILS(D(cuArrayGetPlane)(&absent, new_array(SIDE, CU_AD_FORMAT_FLOAT, 1, 0), 0), CUDA_ERROR_INVALID_VALUE);
  if (D(cuArray3DCreate)(&whole, &video) == CUDA_ERROR_INVALID_VALUE) check::skip("the GPU has no arrays in planes");
  CUarray light = GET(CUarray, D(cuArrayGetPlane)(&out, whole, 0)),
          colour = GET(CUarray, D(cuArrayGetPlane)(&out, whole, 1));
  auto shape = GET(CUDA_ARRAY_DESCRIPTOR, D(cuArrayGetDescriptor)(&out, colour));
  TRUE(shape.Width == SIDE / 2 && shape.Height == SIDE / 2 && shape.NumChannels == 2);
  auto light_is_kept = write_rows(light, SIDE, SIDE, 1);
  auto colour_is_kept = write_rows(colour, SIDE, SIDE / 2, 2);
  light_is_kept();
  colour_is_kept();
  FAILS(D(cuArrayGetPlane)(&absent, whole, 2), CUDA_ERROR_INVALID_VALUE);
  OK(D(cuArrayDestroy)(whole));
}

// Reads with a batched copy, which counts in elements.
static std::vector<Byte> second_element(CUarray array) {
  std::vector<Byte> found(16);
  cudaMemcpy3DBatchOp copy = {};
  copy.src.type = cudaMemcpyOperandTypeArray;
  copy.src.op.array = {(cudaArray_t)array, {1, 0, 0}};
  copy.dst.type = cudaMemcpyOperandTypePointer;
  copy.dst.op.ptr = {found.data(), 0, 0};
  copy.extent = {1, 1, 1};
  copy.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  OK(cudaMemcpy3DBatchAsync(1, &copy, 0, cudaStreamPerThread));
  OK(cudaStreamSynchronize(cudaStreamPerThread));
  return found;
}

CASE(packed_video) {
  start_driver();
  struct {
    CUarray_format format;
    unsigned channels;
    size_t element_bytes;
  } kinds[] = {{CU_AD_FORMAT_YUY2, 4, 4}, {CU_AD_FORMAT_AYUV, 4, 4}, {CU_AD_FORMAT_Y210, 2, 4},
               {CU_AD_FORMAT_Y216, 2, 4}, {CU_AD_FORMAT_Y410, 1, 4}, {CU_AD_FORMAT_Y416, 4, 8}};
  std::vector<std::function<void()>> checks;
  for (auto [format, channels, element_bytes] : kinds) {
    CUDA_ARRAY3D_DESCRIPTOR shape = {SIDE, SIDE, 0, format, channels, VIDEO_FLAGS};
    CUarray array;
    if (D(cuArray3DCreate)(&array, &shape) != CUDA_SUCCESS) check::skip("the GPU has no packed video formats");
    checks.push_back(write_rows(array, SIDE * element_bytes, SIDE, format));
    auto expected = pattern(SIDE * element_bytes * SIDE, format);
    auto found = second_element(array);
    SAME_BYTES(found.data(), &expected[element_bytes], element_bytes);
  }
  for (auto &is_kept : checks) is_kept();
}

// A mapping of new memory into an array, which is to be completed.
static CUarrayMapInfo mapping_for(CUarray array, size_t size) {
  CUmemAllocationProp properties = device_memory();
  properties.allocFlags.usage = CU_MEM_CREATE_USAGE_TILE_POOL;
  CUarrayMapInfo mapping = {CU_RESOURCE_TYPE_ARRAY};
  mapping.resource.array = array;
  mapping.memOperationType = CU_MEM_OPERATION_TYPE_MAP;
  mapping.memHandle.memHandle = create((size + granule() - 1) / granule() * granule(), properties);
  mapping.deviceBitMask = 1;
  return mapping;
}

// A device that lacks the feature must refuse such an array.
static bool offers(CUdevice_attribute which, unsigned flag) {
  start_driver();
  CUDA_ARRAY3D_DESCRIPTOR shape = {SIDE, SIDE, 0, CU_AD_FORMAT_FLOAT, 1, flag};
  CUarray array;
  if (!attribute(which)) FAILS(D(cuArray3DCreate)(&array, &shape), CUDA_ERROR_NOT_SUPPORTED);
  return attribute(which);
}

CASE(mapped_later) {
  if (!offers(CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED, CUDA_ARRAY3D_DEFERRED_MAPPING)) return;
  CUarray array = new_array(256, CU_AD_FORMAT_FLOAT, 1, CUDA_ARRAY3D_DEFERRED_MAPPING);
  auto needs = GET(CUDA_ARRAY_MEMORY_REQUIREMENTS, D(cuArrayGetMemoryRequirements)(&out, array, 0));
  TRUE(needs.size >= 256 * 256 * 4);
  CUarrayMapInfo mapping = mapping_for(array, needs.size);
  MUST(D(cuMemMapArrayAsync)(&mapping, 1, 0));
  write_rows(array, 256 * 4, 256, 3)();
  OK(D(cuArrayDestroy)(array));
  OK(D(cuMemRelease)(mapping.memHandle.memHandle));
  CUDA_ARRAY3D_DESCRIPTOR shape = {256, 256, 0, CU_AD_FORMAT_FLOAT, 1, CUDA_ARRAY3D_DEFERRED_MAPPING};
  auto mipmap = GET(CUmipmappedArray, D(cuMipmappedArrayCreate)(&out, &shape, 3));
  TRUE(GET(CUDA_ARRAY_MEMORY_REQUIREMENTS, D(cuMipmappedArrayGetMemoryRequirements)(&out, mipmap, 0)).size >
       needs.size);
}

CASE(sparse) {
  if (!offers(CU_DEVICE_ATTRIBUTE_SPARSE_CUDA_ARRAY_SUPPORTED, CUDA_ARRAY3D_SPARSE)) return;
  CUarray array = new_array(4096, CU_AD_FORMAT_FLOAT, 1, CUDA_ARRAY3D_SPARSE);
  auto tile = GET(CUDA_ARRAY_SPARSE_PROPERTIES, D(cuArrayGetSparseProperties)(&out, array)).tileExtent;
  CUarrayMapInfo mapping = mapping_for(array, tile.width * tile.height * 4);
  mapping.subresource.sparseLevel = {0, 0, 0, 0, 0, tile.width, tile.height, 1};
  MUST(D(cuMemMapArrayAsync)(&mapping, 1, 0));
  write_rows(array, tile.width * 4, tile.height, 4)();
  mapping.memOperationType = CU_MEM_OPERATION_TYPE_UNMAP;
  mapping.memHandle.memHandle = 0;
  OK(D(cuMemMapArrayAsync)(&mapping, 1, 0));
  OK(cudaDeviceSynchronize());
  CUDA_ARRAY3D_DESCRIPTOR shape = {4096, 4096, 0, CU_AD_FORMAT_FLOAT, 1, CUDA_ARRAY3D_SPARSE};
  auto mipmap = GET(CUmipmappedArray, D(cuMipmappedArrayCreate)(&out, &shape, 3));
  EQ(GET(CUDA_ARRAY_SPARSE_PROPERTIES, D(cuMipmappedArrayGetSparseProperties)(&out, mipmap)).tileExtent.width,
     tile.width);
}
