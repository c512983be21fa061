//! Safe access to a `CUmemLocation`, whose id lies in a union.

use crate::cuda::*;
use crate::flat;

impl CUmemLocation {
    /// Makes a location of a kind, with the number of a device or of a NUMA node.
    pub fn new(kind: CUmemLocationType, id: i32) -> CUmemLocation {
        CUmemLocation { type_: kind, __bindgen_anon_1: CUmemLocation_st__bindgen_ty_1 { id } }
    }

    /// Returns the number of the device or of the NUMA node, or 0 for a kind of location that has no number.
    pub fn id(&self) -> i32 {
        if !matches!(self.type_, CU_MEM_LOCATION_TYPE_DEVICE | CU_MEM_LOCATION_TYPE_HOST_NUMA) {
            // CUDA ignores the id of other kinds, so a program may have left it uninitialised.
            return 0;
        }
        // SAFETY: `id` is the union's only member in our bindings, so a location that Rust code made has set it.
        // Whoever took a location from a program vouched that it is as CUDA requires, with an id for these kinds.
        unsafe { self.__bindgen_anon_1.id }
    }
}

impl flat::CUmemLocation {
    /// Makes a location of a kind, with the number of a device or of a NUMA node.
    pub fn new(kind: CUmemLocationType, id: i32) -> flat::CUmemLocation {
        let mut location = flat::CUmemLocation { type_: kind, ..Default::default() };
        *location.__bindgen_anon_1.id_mut() = id;
        location
    }

    /// Returns the number of the device or of the NUMA node.
    pub fn id(&self) -> i32 {
        *self.__bindgen_anon_1.id()
    }
}

impl From<&CUmemLocation> for flat::CUmemLocation {
    fn from(location: &CUmemLocation) -> flat::CUmemLocation {
        flat::CUmemLocation::new(location.type_, location.id())
    }
}
