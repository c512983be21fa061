//! Values that can be copied to and from bytes as they are.

use crate::cuda::*;

/// # Safety
/// Every bit pattern must be a valid value, and the value must hold no address that its receiver follows unchecked.
pub unsafe trait Plain: Copy + 'static {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the value's own storage, borrowed. Padding is only ever copied along.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the value's own storage, borrowed, in which any bits are valid.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::from_mut(self).cast(), size_of::<Self>()) }
    }

    /// `None` unless `bytes` has exactly the value's length.
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        // SAFETY: the length is checked, no alignment is assumed, and any bits are valid.
        (bytes.len() == size_of::<Self>()).then(|| unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
    }

    /// Reads a field by its offset, as for a member of a C union. Zero if it lies outside.
    fn field<T: Plain>(&self, offset: usize) -> T {
        self.bytes().get(offset..offset + size_of::<T>()).and_then(T::from_bytes).unwrap_or_else(T::zeroed)
    }

    /// Writes a field by its offset. Panics if it lies outside.
    fn set_field<T: Plain>(&mut self, offset: usize, value: T) {
        self.bytes_mut()[offset..][..size_of::<T>()].copy_from_slice(value.bytes());
    }

    fn zeroed() -> Self {
        // SAFETY: any bits are valid.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($ty:ty),*) => {$(
        // SAFETY: numbers, and C structures of numbers and device addresses. The few that have room for a handle or a
        // host address (launch attributes, resources) are checked by the worker before the driver sees them.
        unsafe impl Plain for $ty {}
    )*};
}

plain!(u8, u16, u32, u64, usize, i32, f32);
plain!(CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY_MEMORY_REQUIREMENTS, CUDA_RESOURCE_DESC, CUDA_RESOURCE_VIEW_DESC);
plain!(CUDA_TEXTURE_DESC, CUDA_MEMSET_NODE_PARAMS, CUgraphEdgeData, CUlaunchAttributeValue, CUdevResource);
plain!(CUipcEventHandle, CUmemcpy3DOperand, CUmemAccessDesc, CUstreamBatchMemOpParams, CUtensorMap);
plain!(CUDA_ARRAY_DESCRIPTOR, CUDA_ARRAY_SPARSE_PROPERTIES, CUarrayMapInfo, CUexecAffinityParam);
plain!(CU_DEV_SM_RESOURCE_GROUP_PARAMS);

// SAFETY: an array has no bytes but its items'.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

impl CUmemLocation {
    pub fn new(kind: CUmemLocationType, id: i32) -> CUmemLocation {
        let mut location = CUmemLocation { type_: kind, ..Default::default() };
        location.__bindgen_anon_1.id = id;
        location
    }

    /// The device or NUMA node.
    pub fn id(&self) -> i32 {
        // SAFETY: every member of the union is made of integers.
        unsafe { self.__bindgen_anon_1.id }
    }
}
