//! [`Memory`]: a block's view of all state spaces. Every access is checked for bounds, alignment and its device's
//! rights.

use std::sync::atomic::AtomicU64;

use outboard_abi::cuda::*;

use super::Fault;
use crate::program::*;
use crate::raw::{Access, Bytes};
use crate::space::{AddressSpace, DeviceSet};

/// A region of global memory to which the device has been found to have access.
#[derive(Clone, Copy)]
struct CheckedRegion<'a> {
    start: u64,
    bytes: Bytes<'a>,
}

/// The memory that a block can reach. Each thread's local memory is passed to the methods that may need it.
pub struct Memory<'a> {
    /// Global memory, and the textures.
    pub space: &'a AddressSpace,
    device: usize,
    arguments: &'a [AtomicU64],
    /// The shared memory of each block of the cluster.
    shared: &'a mut [Vec<u64>],
    /// The running block's rank in its cluster.
    pub block_rank: usize,
    /// The region that was read last, and the one written last. The next access nearly always lies in the same one.
    last_regions: [CheckedRegion<'a>; 2],
}

impl<'a> Memory<'a> {
    /// Makes the view of a cluster's first block.
    pub fn new(space: &'a AddressSpace, device: usize, arguments: &'a [AtomicU64], shared: &'a mut [Vec<u64>]) -> Self {
        let no_region = CheckedRegion { start: 0, bytes: Bytes::of_atomics(&[]) };
        Memory { space, device, arguments, shared, block_rank: 0, last_regions: [no_region; 2] }
    }

    /// Checks one thread's access, and returns its bytes. The length is a power of two, and the address must be a
    /// multiple of it.
    #[inline(always)]
    pub fn locate<'b>(
        &'b mut self,
        local: &'b mut [u64],
        space: StateSpace,
        address: u64,
        len_bytes: usize,
        access: Access,
    ) -> Result<Bytes<'b>, Fault> {
        match self.find(local, space, address, len_bytes, access) {
            Some(bytes) if address & (len_bytes as u64 - 1) == 0 => Ok(bytes),
            Some(_) => Err(fault(CUDA_ERROR_MISALIGNED_ADDRESS, space, address, len_bytes, access)),
            None => Err(fault(CUDA_ERROR_ILLEGAL_ADDRESS, space, address, len_bytes, access)),
        }
    }

    /// Checks the accesses of all lanes at once. Returns the bytes from the lowest address on, and that address.
    ///
    /// This is the fast path. It returns nothing unless all accesses are good and lie in one piece of memory that is
    /// not local. The caller then checks each lane with [`Memory::locate`].
    #[inline(always)]
    pub fn locate_all(
        &mut self,
        space: StateSpace,
        addresses: &Row,
        len_bytes: usize,
        access: Access,
    ) -> Option<(Bytes<'_>, u64)> {
        let mut lowest = u64::MAX;
        let mut highest = 0;
        let mut all_bits = 0;
        for &address in addresses {
            lowest = lowest.min(address);
            highest = highest.max(address);
            all_bits |= address;
        }
        let is_aligned = all_bits & (len_bytes as u64 - 1) == 0;
        // Shared addresses that are further apart than this belong to different blocks.
        if !is_aligned || highest - lowest >= 1 << SHARED_RANK_SHIFT {
            return None;
        }
        let bytes = self.find(&mut [], space, lowest, (highest - lowest) as usize + len_bytes, access)?;
        Some((bytes, lowest))
    }

    #[inline(always)]
    fn find<'b>(
        &'b mut self,
        local: &'b mut [u64],
        space: StateSpace,
        address: u64,
        len_bytes: usize,
        access: Access,
    ) -> Option<Bytes<'b>> {
        let window = address >> 32 << 32;
        let offset = address as u32 as usize;
        match (space, window) {
            (StateSpace::Generic | StateSpace::Param, PARAM_WINDOW) => match access {
                Access::Read => Bytes::of_atomics(self.arguments).range(offset, len_bytes),
                Access::Write => None,
            },
            (StateSpace::Shared, _) | (StateSpace::Generic, SHARED_WINDOW) => {
                let rank = (offset >> SHARED_RANK_SHIFT).checked_sub(1).unwrap_or(self.block_rank);
                Bytes::of_words(self.shared.get_mut(rank)?).range(offset % (1 << SHARED_RANK_SHIFT), len_bytes)
            }
            (StateSpace::Local | StateSpace::Param, _) | (StateSpace::Generic, LOCAL_WINDOW) => {
                Bytes::of_words(local).range(offset, len_bytes)
            }
            _ => self.find_global(address, len_bytes, access),
        }
    }

    #[inline(always)]
    fn find_global(&mut self, address: u64, len_bytes: usize, access: Access) -> Option<Bytes<'a>> {
        let region = &mut self.last_regions[access as usize];
        if address.wrapping_sub(region.start) >= region.bytes.len() as u64 {
            *region = look_up_region(self.space, self.device, address, access)?;
        }
        region.bytes.range((address - region.start) as usize, len_bytes)
    }

    /// Loads `size` bytes from a generic address.
    pub fn read(&mut self, local: &mut [u64], address: u64, size: usize) -> Result<u64, Fault> {
        Ok(self.locate(local, StateSpace::Generic, address, size, Access::Read)?.load(0, size))
    }

    /// Stores `size` bytes at a generic address.
    pub fn write(&mut self, local: &mut [u64], address: u64, size: usize, value: u64) -> Result<(), Fault> {
        self.locate(local, StateSpace::Generic, address, size, Access::Write)?.store(0, size, value);
        Ok(())
    }
}

#[inline(never)]
fn look_up_region(space: &AddressSpace, device: usize, address: u64, access: Access) -> Option<CheckedRegion<'_>> {
    let (start, region) = space.find(address)?;
    Some(CheckedRegion { start, bytes: region.bytes_for(DeviceSet::only(device), access)? })
}

#[cold]
fn fault(code: CUresult, space: StateSpace, address: u64, len_bytes: usize, access: Access) -> Fault {
    let problem = if code == CUDA_ERROR_MISALIGNED_ADDRESS { "misaligned" } else { "illegal" };
    let action = match access {
        Access::Read => "read",
        Access::Write => "write",
    };
    Fault::new(code, format!("{problem} {action} of {len_bytes} bytes at {address:#x} in the {space:?} space"))
}
