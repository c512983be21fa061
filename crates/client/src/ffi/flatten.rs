//! Reads the program's structures into their flat forms, which can be sent and used in keys of remembered answers.
//!
//! Padding, the unused part of a union, and a field that CUDA says it ignores may hold whatever was on the program's
//! stack. None of those bytes is read here, and the flat form has zeros in their place.

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use zerocopy::IntoBytes;

use crate::api::stream_memory;
use crate::errors::{Outcome, require};
use crate::ffi::arguments::{FromRaw, SameLayoutAs};
use crate::sys::pointer::Ptr;

/// A structure of the program's that holds a union.
pub trait Flatten: Copy {
    /// The structure's flat form.
    type Flat: Flat;

    /// Copies the fields and the members that are in use.
    ///
    /// # Safety
    /// The structure must be as CUDA requires: the member of each union that its tag names is initialised.
    unsafe fn flatten(&self) -> Outcome<Self::Flat>;
}

/// Reads a list of the program's structures.
///
/// # Safety
/// The list must be null, or have `count` structures, each as [`Flatten::flatten`] requires.
pub unsafe fn read_list<T: Flatten>(list: Ptr<T>, count: usize) -> Outcome<Vec<T::Flat>> {
    // SAFETY: the caller vouches for each item.
    (0..count).map(|index| unsafe { list.item(index).read()?.flatten() }).collect()
}

/// Lets a handler take the flat form of a structure that the program passes by pointer.
macro_rules! inputs {
    ($($name:ident),*) => {$(
        impl FromRaw<*const $name> for flat::$name {
            unsafe fn from_raw(raw: *const $name) -> Outcome<Self> {
                // SAFETY: the caller vouches for the pointer, and for the structure behind it.
                unsafe { <&$name>::from_raw(raw)?.flatten() }
            }
        }
    )*};
}

inputs!(CUDA_RESOURCE_DESC, CUdevResource);

/// Lets a handler write the flat form of a structure into the program's. A handler must not read an input that way,
/// since the program's padding would come along.
macro_rules! outputs {
    ($($name:ident),*) => {$(
        // SAFETY: `outboard_abi` checks that both have the same layout, and any bytes are valid in either.
        unsafe impl SameLayoutAs<$name> for flat::$name {}
    )*};
}

outputs!(CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY_SPARSE_PROPERTIES, CUDA_RESOURCE_DESC, CUDA_RESOURCE_VIEW_DESC);
outputs!(CUdevResource, CUexecAffinityParam, CUlaunchAttributeValue);

impl Flatten for CUDA_RESOURCE_DESC {
    type Flat = flat::CUDA_RESOURCE_DESC;

    unsafe fn flatten(&self) -> Outcome<Self::Flat> {
        let mut flat = Self::Flat::default();
        flat.resType = self.resType;
        flat.flags = self.flags;
        // SAFETY: the caller vouches for the member that the type names.
        unsafe {
            match self.resType {
                CU_RESOURCE_TYPE_ARRAY => *flat.res.array_mut() = (&self.res.array).into(),
                CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => *flat.res.mipmap_mut() = (&self.res.mipmap).into(),
                CU_RESOURCE_TYPE_LINEAR => *flat.res.linear_mut() = self.res.linear,
                CU_RESOURCE_TYPE_PITCH2D => *flat.res.pitch2D_mut() = self.res.pitch2D,
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
        }
        Ok(flat)
    }
}

impl Flatten for CUdevResource {
    type Flat = flat::CUdevResource;

    /// A resource is the driver's own output, in which the driver may keep anything. Only its link is left out.
    unsafe fn flatten(&self) -> Outcome<Self::Flat> {
        let mut flat =
            Self::Flat { type_: self.type_, _internal_padding: self._internal_padding, ..Default::default() };
        // SAFETY: the caller vouches that the resource came from the driver, and we write all of such an output.
        *flat.__bindgen_anon_1._oversize_mut() = unsafe { self.__bindgen_anon_1._oversize };
        Ok(flat)
    }
}

impl Flatten for CUstreamBatchMemOpParams {
    type Flat = flat::CUstreamBatchMemOpParams;

    /// The field `alias` is the driver's own, and is left out.
    unsafe fn flatten(&self) -> Outcome<Self::Flat> {
        let mut flat = Self::Flat::default();
        // SAFETY: every member begins with the operation. The caller vouches for the member that the operation names,
        // and for the value of that operation's width. A wait and a write have the same layout, as do a flush and a
        // barrier.
        unsafe {
            *flat.operation_mut() = self.operation;
            match self.operation {
                CU_STREAM_MEM_OP_WAIT_VALUE_32 | CU_STREAM_MEM_OP_WRITE_VALUE_32 => {
                    let value = self.waitValue.__bindgen_anon_1.value.into();
                    flat = stream_memory::value_operation(
                        self.operation,
                        self.waitValue.address,
                        value,
                        self.waitValue.flags,
                    );
                }
                CU_STREAM_MEM_OP_WAIT_VALUE_64 | CU_STREAM_MEM_OP_WRITE_VALUE_64 => {
                    let value = self.waitValue.__bindgen_anon_1.value64;
                    flat = stream_memory::value_operation(
                        self.operation,
                        self.waitValue.address,
                        value,
                        self.waitValue.flags,
                    );
                }
                CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES | CU_STREAM_MEM_OP_BARRIER => {
                    flat.memoryBarrier_mut().flags = self.memoryBarrier.flags;
                }
                CU_STREAM_MEM_OP_ATOMIC_REDUCTION => {
                    let reduction = flat.atomicReduction_mut();
                    reduction.flags = self.atomicReduction.flags;
                    reduction.reductionOp = self.atomicReduction.reductionOp;
                    reduction.dataType = self.atomicReduction.dataType;
                    reduction.address = self.atomicReduction.address;
                    reduction.value = self.atomicReduction.value;
                }
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
        }
        Ok(flat)
    }
}

impl Flatten for CUarrayMapInfo {
    type Flat = flat::CUarrayMapInfo;

    unsafe fn flatten(&self) -> Outcome<Self::Flat> {
        let mut flat = Self::Flat::default();
        flat.resourceType = self.resourceType;
        flat.subresourceType = self.subresourceType;
        flat.memOperationType = self.memOperationType;
        flat.memHandleType = self.memHandleType;
        flat.offset = self.offset;
        flat.deviceBitMask = self.deviceBitMask;
        flat.flags = self.flags;
        flat.reserved = self.reserved;
        // SAFETY: either member of the resource is one handle, and the memory's handle has no other member. The caller
        // vouches for both, and for the subresource that its type names.
        unsafe {
            *flat.resource.array_mut() = self.resource.array as u64;
            *flat.memHandle.memHandle_mut() = self.memHandle.memHandle;
            match self.subresourceType {
                CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_SPARSE_LEVEL => {
                    *flat.subresource.sparseLevel_mut() = self.subresource.sparseLevel;
                }
                CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_MIPTAIL => {
                    *flat.subresource.miptail_mut() = (&self.subresource.miptail).into();
                }
                // The driver refuses the type, unless the array is one for which it ignores the subresource.
                _ => {}
            }
        }
        Ok(flat)
    }
}

/// Reads the value of an attribute of a launch, a stream or a node. The attribute says how many of its bytes count.
///
/// # Safety
/// The value must be null, or have the member that the attribute names.
pub unsafe fn attribute_value(
    id: CUlaunchAttributeID,
    value: Ptr<CUlaunchAttributeValue>,
) -> Outcome<flat::CUlaunchAttributeValue> {
    let len_bytes = match id {
        CU_LAUNCH_ATTRIBUTE_IGNORE => 0,
        CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW => 28,
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT => 16,
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION | CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION => 12,
        CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT => 12,
        CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP => 2,
        _ if id < CU_LAUNCH_ATTRIBUTE_MAX => 4,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    require(!value.is_null())?;
    let mut flat = flat::CUlaunchAttributeValue::default();
    // SAFETY: the caller vouches for the member, which has this size.
    flat.as_mut_bytes()[..len_bytes].copy_from_slice(unsafe { value.cast().bytes(len_bytes) }?);
    Ok(flat)
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;

    use super::*;

    const JUNK: u8 = 0xa5;

    /// Leaks a structure whose bytes are all junk, as a program's might be on its stack.
    fn on_dirty_stack<T>() -> &'static mut T {
        let storage = Box::leak(Box::new(MaybeUninit::<T>::uninit()));
        // SAFETY: the storage is one `T`, and the tests use only types for which any bytes are valid.
        unsafe {
            storage.as_mut_ptr().write_bytes(JUNK, 1);
            storage.assume_init_mut()
        }
    }

    fn flattened<T: Flatten>(value: &T) -> T::Flat {
        // SAFETY: each test sets the member that it names.
        unsafe { read_list(Ptr::new(value), 1) }.unwrap()[0]
    }

    #[track_caller]
    fn assert_clean(flat: &impl Flat) {
        assert!(!flat.as_bytes().contains(&JUNK), "{:x?}", flat.as_bytes());
    }

    #[test]
    fn a_resource_keeps_only_the_member_that_its_type_names() {
        let resource = on_dirty_stack::<CUDA_RESOURCE_DESC>();
        resource.resType = CU_RESOURCE_TYPE_ARRAY;
        resource.res.array.hArray = 0x1230 as _;
        resource.flags = 0;
        let flat = flattened(resource);
        assert_clean(&flat);
        assert_eq!(flat.res.array().hArray, 0x1230);
    }

    #[test]
    fn a_memory_operation_loses_its_alias_and_the_unused_half_of_its_value() {
        let operation = on_dirty_stack::<CUstreamBatchMemOpParams>();
        operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
        operation.writeValue.address = 0x1000;
        operation.writeValue.__bindgen_anon_1.value = 7;
        operation.writeValue.flags = 1;
        let flat = flattened(operation);
        assert_clean(&flat);
        let write = flat.writeValue();
        assert_eq!((write.operation, write.address, write.flags), (CU_STREAM_MEM_OP_WRITE_VALUE_32, 0x1000, 1));
        assert_eq!(*write.__bindgen_anon_1.value(), 7);
    }

    #[test]
    fn an_attribute_keeps_only_the_bytes_of_its_own_member() {
        let value = on_dirty_stack::<CUlaunchAttributeValue>();
        value.priority = 3;
        // SAFETY: the member has just been set.
        let flat = unsafe { attribute_value(CU_LAUNCH_ATTRIBUTE_PRIORITY, Ptr::new(value)) }.unwrap();
        assert_clean(&flat);
        assert_eq!(*flat.priority(), 3);
    }

    #[test]
    fn padding_and_an_ignored_id_are_left_out() {
        let shape = on_dirty_stack::<CUDA_ARRAY3D_DESCRIPTOR>();
        (shape.Width, shape.Height, shape.Depth) = (1, 2, 3);
        (shape.Format, shape.NumChannels, shape.Flags) = (4, 5, 6);
        assert_clean(&flat::CUDA_ARRAY3D_DESCRIPTOR::from(&*shape));

        let location = on_dirty_stack::<CUmemLocation>();
        location.type_ = CU_MEM_LOCATION_TYPE_HOST;
        assert_clean(&flat::CUmemLocation::from(&*location));
    }
}
