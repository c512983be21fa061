//! Managed memory. It stays in host memory, which kernels reach over the bus, so it can never oversubscribe the card.
//! Advice and prefetches are hints by definition: they are checked and remembered, and move nothing.

use outboard_protocol::calls::Global;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{Reach, Source};
use crate::device::device;
use crate::prelude::*;

const CPU: i32 = -1;
const NOWHERE: i32 = -2;

/// Holds for a whole allocation.
#[derive(Clone, Default)]
pub struct Advice {
    read_mostly: bool,
    preferred: Option<i32>,
    accessed_by: Vec<i32>,
    prefetched_to: Option<i32>,
}

pub fn allocate(out: &mut u64, len_bytes: usize, flags: u32) -> Outcome {
    let (context, mut client) = (current()?, lock()?);
    require(len_bytes > 0 && matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))?;
    client.forbid_in_capture()?;
    client.allocate_host_memory(context, Source::Managed, len_bytes as u64, flags).map(|address| *out = address)
}

impl Client {
    /// Gives a managed variable pages here, at the address that the driver chose, and keeps them in step.
    pub fn adopt_variable(&mut self, context: &'static Context, code: Id, variable: &Global) -> Outcome {
        let page_bytes = rustix::param::page_size() as u64;
        let mut pages = variable.pages.clone();
        // A neighbour may have the first page and the last one already.
        while let Some((known, _)) = self.host.find(pages.start).filter(|_| !pages.is_empty()) {
            pages.start = known.range().end;
        }
        while let Some((known, _)) = self.host.find(pages.end.saturating_sub(page_bytes)).filter(|_| !pages.is_empty())
        {
            pages.end = known.address;
        }
        if pages.is_empty() {
            return Ok(());
        }
        let len_bytes = pages.end - pages.start;
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE);
        // SAFETY: nothing is replaced.
        if unsafe { mm::mmap_anonymous(pages.start as _, len_bytes as usize, access, flags) } != Ok(pages.start as _) {
            return refuse(
                "a managed variable whose address on the server is taken in this process (a new run gets another)",
            );
        }
        let mut region = self.new_region(context, Source::Variables(code), pages.start, len_bytes, 0);
        region.reach = Reach::Mirrored;
        self.start_mirror(&region);
        self.host.regions.insert(pages.start, region);
        self.host.reached += 1;
        self.ask(context.target(), calls::MirrorVariable { variable: variable.address, pages })
    }

    fn advice(&mut self, address: u64, len_bytes: usize) -> Outcome<&mut Advice> {
        let (region, offset) = self.host.find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        require(region.is_managed() && len_bytes > 0 && self.host.covers(region, offset, len_bytes as u64))?;
        self.host.regions.get_mut(&(address - offset)).map(|region| &mut region.advice).ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

fn processor(location: CUmemLocation) -> Outcome<i32> {
    match location.type_ {
        CU_MEM_LOCATION_TYPE_DEVICE => Ok(location.id()),
        CU_MEM_LOCATION_TYPE_HOST..=CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Ok(CPU),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

fn known(processor: i32) -> Outcome<i32> {
    if processor == CPU { Ok(CPU) } else { device(processor).map(|device| device.ordinal) }
}

fn advise_for(address: u64, len_bytes: usize, what: CUmem_advise, processor: Outcome<i32>) -> Outcome {
    let (mut client, processor) = (lock()?, processor.and_then(known));
    let advice = client.advice(address, len_bytes)?;
    match what {
        CU_MEM_ADVISE_SET_READ_MOSTLY | CU_MEM_ADVISE_UNSET_READ_MOSTLY => {
            advice.read_mostly = what == CU_MEM_ADVISE_SET_READ_MOSTLY
        }
        CU_MEM_ADVISE_SET_PREFERRED_LOCATION => advice.preferred = Some(processor?),
        CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => advice.preferred = None,
        CU_MEM_ADVISE_SET_ACCESSED_BY | CU_MEM_ADVISE_UNSET_ACCESSED_BY => {
            let processor = processor?;
            advice.accessed_by.retain(|other| *other != processor);
            advice.accessed_by.extend((what == CU_MEM_ADVISE_SET_ACCESSED_BY).then_some(processor));
        }
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    }
    Ok(())
}

pub fn advise_v1(address: u64, len_bytes: usize, what: CUmem_advise, processor: CUdevice) -> Outcome {
    advise_for(address, len_bytes, what, Ok(processor))
}

pub fn advise(address: u64, len_bytes: usize, what: CUmem_advise, location: CUmemLocation) -> Outcome {
    advise_for(address, len_bytes, what, processor(location))
}

pub fn prefetch_v1(address: u64, len_bytes: usize, processor: CUdevice, stream: Id) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(stream)?;
    client.advice(address, len_bytes)?.prefetched_to = Some(known(processor)?);
    client.keep_implicit_order(lane)
}

pub fn prefetch(address: u64, len_bytes: usize, location: CUmemLocation, flags: u32, stream: Id) -> Outcome {
    require(flags == 0)?;
    prefetch_v1(address, len_bytes, processor(location)?, stream)
}

pub fn prefetch_batch(
    addresses: Items<u64>,
    lens: Items<usize>,
    count: usize,
    locations: Items<CUmemLocation>,
    firsts: Items<usize>,
    location_count: usize,
    flags: u64,
    stream: Id,
) -> Outcome {
    let firsts = firsts.read(location_count)?;
    require(count > 0 && flags == 0 && firsts.first() == Some(&0) && firsts.is_sorted())?;
    (0..count).try_for_each(|index| {
        let location = locations.get(firsts.partition_point(|first| *first <= index) - 1)?;
        prefetch(addresses.get(index)?, lens.get(index)?, location, 0, stream)
    })
}

/// Discarding only allows the bytes to be lost, so they stay.
pub fn discard_batch(addresses: Items<u64>, lens: Items<usize>, count: usize, flags: u64, stream: Id) -> Outcome {
    let mut client = lock()?;
    client.lane(stream).and(require(count > 0 && flags == 0))?;
    (0..count).try_for_each(|index| client.advice(addresses.get(index)?, lens.get(index)?).map(drop))
}

/// Attaching only narrows who may touch the memory.
pub fn attach(stream: Id, address: u64, len_bytes: usize, flags: u32) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(stream)?;
    require(
        matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST)
            || (flags == CU_MEM_ATTACH_SINGLE && !lane.is_legacy),
    )?;
    client.advice(address, len_bytes.max(1)).map(drop)
}

pub fn attribute(out: u64, out_bytes: usize, which: CUmem_range_attribute, address: u64, len_bytes: usize) -> Outcome {
    let (mut client, out) = (lock()?, Items::<i32>::at(out));
    let advice = client.advice(address, len_bytes)?;
    let kind = |processor| match processor {
        None => CU_MEM_LOCATION_TYPE_INVALID,
        Some(CPU) => CU_MEM_LOCATION_TYPE_HOST,
        Some(_) => CU_MEM_LOCATION_TYPE_DEVICE,
    } as i32;
    let value = match which {
        CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY if out_bytes > 0 && out_bytes.is_multiple_of(4) => {
            return out.write(advice.accessed_by.iter().copied().chain(std::iter::repeat(NOWHERE)).take(out_bytes / 4));
        }
        CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => advice.read_mostly.into(),
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION | CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID => {
            advice.preferred.unwrap_or(NOWHERE)
        }
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE => kind(advice.preferred),
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION | CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID => {
            advice.prefetched_to.unwrap_or(NOWHERE)
        }
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE => kind(advice.prefetched_to),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    require(out_bytes == 4).and_then(|()| out.set(0, value))
}

pub fn attributes(
    outs: Items<u64>,
    sizes: Items<usize>,
    which: Items<u32>,
    count: usize,
    address: u64,
    len_bytes: usize,
) -> Outcome {
    (0..count)
        .try_for_each(|index| attribute(outs.get(index)?, sizes.get(index)?, which.get(index)?, address, len_bytes))
}
