// The steps of the virtual memory calls, for device 0.
#pragma once

#include "gpu.h"

inline CUmemAllocationProp device_memory(CUmemAllocationHandleType shareable_as = CU_MEM_HANDLE_TYPE_NONE) {
  return {CU_MEM_ALLOCATION_TYPE_PINNED, shareable_as, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
}

inline size_t granule() {
  CUmemAllocationProp properties = device_memory();
  size_t size;
  MUST(D(cuMemGetAllocationGranularity)(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return size;
}

inline CUmemGenericAllocationHandle create(size_t size, CUmemAllocationProp properties = device_memory()) {
  CUmemGenericAllocationHandle handle;
  MUST(D(cuMemCreate)(&handle, size, &properties, 0));
  return handle;
}

inline CUdeviceptr reserve(size_t size) {
  CUdeviceptr base;
  MUST(D(cuMemAddressReserve)(&base, size, 0, 0, 0));
  return base;
}

inline int *map(CUdeviceptr at, size_t size, CUmemGenericAllocationHandle handle,
                CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
  CUmemAccessDesc description = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, access};
  MUST(D(cuMemMap)(at, size, 0, handle, 0));
  MUST(D(cuMemSetAccess)(at, size, &description, 1));
  return (int *)at;
}
