// Every kind of memory, each buffer with the words that it must hold once all calls so far have finished.
#pragma once

#include "../support/gpu.h"
#include "order.h"

using Word = unsigned;

constexpr int VARIABLE_WORDS = 1000;
__device__ Word device_variable[VARIABLE_WORDS];
__device__ __managed__ Word managed_variable[VARIABLE_WORDS];

__global__ void locate_variable(Word **out) { *out = device_variable; }

enum class Kind { Device, Pool, Mapped, Variable, Array, Managed, ManagedVariable, Pinned, Registered, Pageable };
constexpr int KINDS = 10;
constexpr const char *KIND_NAMES[KINDS] = {"device",           "pool",   "mapped",     "variable", "array", "managed",
                                           "managed variable", "pinned", "registered", "pageable"};

struct Buffer {
  Kind kind;
  int number = 0;
  // The address for copies. Null for an array.
  Word *address = nullptr;
  // The address for kernels, if they can use the buffer.
  Word *for_kernels = nullptr;
  cudaArray_t array = nullptr;
  std::vector<Word> expected;
  Accesses accesses;

  int words() const { return expected.size(); }
  size_t bytes() const { return expected.size() * sizeof(Word); }
  std::string name() const { return KIND_NAMES[int(kind)] + (" #" + std::to_string(number)); }
  bool host_can_use() const { return kind >= Kind::Managed; }
  // Whether CUDA's rules on copies count it as host memory.
  bool is_host() const { return kind >= Kind::Pinned; }
};

// Memory from the virtual memory calls comes in multiples of this.
constexpr size_t GRANULE = 2 * MiB;

inline Word *map_granule() {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle memory;
  CUdeviceptr start;
  MUST(D(cuMemCreate)(&memory, GRANULE, &properties, 0));
  MUST(D(cuMemAddressReserve)(&start, GRANULE, 0, 0, 0));
  MUST(D(cuMemMap)(start, GRANULE, 0, memory, 0));
  MUST(D(cuMemSetAccess)(start, GRANULE, &access, 1));
  MUST(D(cuMemRelease)(memory));
  return (Word *)start;
}

// As a kernel tells it, so that the driver's tables are the only way to know what it is.
inline Word *address_of_variable() {
  static Word *found = [] {
    Word **slot = on_device<Word *>();
    locate_variable<<<1, 1>>>(slot);
    return value_at(slot);
  }();
  return found;
}

// Gives a buffer its memory. A pool's comes in the order of `stream`.
inline void allocate(Buffer &buffer, cudaStream_t stream) {
  cudaChannelFormatDesc format = cudaCreateChannelDesc<Word>();
  switch (buffer.kind) {
    case Kind::Device: MUST(cudaMalloc(&buffer.address, buffer.bytes())); break;
    case Kind::Pool: MUST(cudaMallocAsync(&buffer.address, buffer.bytes(), stream)); break;
    case Kind::Mapped: buffer.address = map_granule(); break;
    case Kind::Variable: buffer.address = address_of_variable(); break;
    case Kind::Array: MUST(cudaMallocArray(&buffer.array, &format, buffer.words(), 1)); break;
    case Kind::Managed: MUST(cudaMallocManaged(&buffer.address, buffer.bytes())); break;
    case Kind::ManagedVariable: buffer.address = managed_variable; break;
    case Kind::Pinned: MUST(cudaMallocHost(&buffer.address, buffer.bytes())); break;
    case Kind::Registered:
    case Kind::Pageable: buffer.address = (Word *)aligned_alloc(1 << 16, (buffer.bytes() | 0xffff) + 1); break;
  }
  if (buffer.kind == Kind::Registered) {
    MUST(cudaHostRegister(buffer.address, buffer.bytes(), cudaHostRegisterMapped));
    MUST(cudaHostGetDevicePointer(&buffer.for_kernels, buffer.address, 0));
  } else if (buffer.kind != Kind::Pageable) {
    buffer.for_kernels = buffer.address;
  }
}

// Frees a buffer's memory at once.
inline void release(Buffer &buffer) {
  switch (buffer.kind) {
    case Kind::Device:
    case Kind::Pool:
    case Kind::Managed: OK(cudaFree(buffer.address)); break;
    case Kind::Mapped:
      OK(D(cuMemUnmap)(address(buffer.address), GRANULE));
      OK(D(cuMemAddressFree)(address(buffer.address), GRANULE));
      break;
    case Kind::Array: OK(cudaFreeArray(buffer.array)); break;
    case Kind::Pinned: OK(cudaFreeHost(buffer.address)); break;
    case Kind::Registered: OK(cudaHostUnregister(buffer.address)); [[fallthrough]];
    case Kind::Pageable: free(buffer.address); break;
    case Kind::Variable:
    case Kind::ManagedVariable: break;
  }
}
