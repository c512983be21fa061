//! Forms of CUDA's structures that can be turned into bytes, and made from bytes, in safe code.
//!
//! The bytes of a C structure cannot simply be sent. Its padding, and the unused part of each union in it, hold
//! whatever was on the program's stack. So each structure that travels has a *flat* form here, under the same name and
//! with the same layout:
//! - Each gap is a private field, which Rust code leaves at zero.
//! - Each pointer is a `u64`.
//! - Each union is an array of words, with two methods for each member: `member()` and `member_mut()`.
//!
//! A structure that has none of these is flat as it is, and has no second form.
//!
//! A flat form can be made `From` a structure that holds no union. For the others, the client copies the member that is
//! in use. The driver can be given a pointer to a flat form in place of one to its C type.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use self::generated::*;

/// A value that has no padding, and for which any bytes of the right length are valid.
///
/// Being flat does not make a value safe to give to the driver: a field may still be a handle or an address.
pub trait Flat: FromBytes + IntoBytes + Immutable + KnownLayout + Copy + 'static {
    /// The C type that has the same layout. For a type that is flat as it is, this is the type itself.
    type C: 'static;

    /// Returns a pointer to the value, as the driver takes it.
    fn as_c_ptr(&self) -> *const Self::C {
        std::ptr::from_ref(self).cast()
    }

    /// Returns a pointer through which the driver can write the value.
    fn as_c_mut_ptr(&mut self) -> *mut Self::C {
        std::ptr::from_mut(self).cast()
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Flat for $number {
            type C = $number;
        }
    )*};
}

numbers!(u8, u16, u32, u64, usize, i32, f32);

impl<T: Flat, const N: usize> Flat for [T; N] {
    type C = [T::C; N];
}

#[allow(missing_docs, non_camel_case_types, non_snake_case, clippy::all)]
mod generated {
    use std::ffi;
    use std::mem::offset_of;

    use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

    use super::Flat;
    use crate::cuda::{self, *};

    /// Views the start of a union as one of its members.
    fn member<U: Flat, M: FromBytes + Immutable + KnownLayout>(union: &U) -> &M {
        const { assert!(size_of::<M>() <= size_of::<U>() && align_of::<M>() <= align_of::<U>()) };
        M::ref_from_prefix(union.as_bytes()).expect("size and alignment are checked above").0
    }

    /// Views the start of a union as one of its members, for writing.
    fn member_mut<U: Flat, M: FromBytes + IntoBytes + KnownLayout>(union: &mut U) -> &mut M {
        const { assert!(size_of::<M>() <= size_of::<U>() && align_of::<M>() <= align_of::<U>()) };
        M::mut_from_prefix(union.as_mut_bytes()).ok().expect("size and alignment are checked above").0
    }

    include!("generated/flat.rs");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda;

    #[test]
    fn a_flat_form_has_the_fields_of_its_structure_and_zeros_between() {
        let shape =
            cuda::CUDA_ARRAY3D_DESCRIPTOR { Width: 1, Height: 2, Depth: 3, Format: 4, NumChannels: 5, Flags: 6 };
        let expected = [[1u64, 2, 3].as_bytes(), [4u32, 5, 6, 0].as_bytes()].concat();
        assert_eq!(CUDA_ARRAY3D_DESCRIPTOR::from(&shape).as_bytes(), expected);
    }

    #[test]
    fn the_members_of_a_union_share_its_first_bytes() {
        let mut value = CUlaunchAttributeValue::default();
        value.clusterDim_mut().x = 7;
        value.clusterDim_mut().z = 9;
        assert_eq!(*value.priority(), 7);
        assert_eq!(&value.as_bytes()[..16], [7u32, 0, 9, 0].as_bytes());
    }
}
