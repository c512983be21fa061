//! The addresses of graphs' allocations, and the blocks of memory behind them.
//!
//! Every allocation has addresses of its own, in pages. A page whose allocations all end within their graph is scratch:
//! other graphs map its block too, and launches take turns with that block. A page with an allocation that outlives the
//! launch has a block to itself. Blocks that no launch is using are given up when memory runs out.

use std::collections::BTreeMap;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_base::{Map, Set};
use outboard_protocol::calls::{self, GraphExecId, MemoryId, MemoryProperties, StreamId};

use crate::errors::Outcome;
use crate::memory::allocations::HasAllocations;
use crate::memory::credit::{self, GRANULE_BYTES};
use crate::memory::heap::ALIGNMENT_BYTES;
use crate::memory::location;
use crate::memory::pools::Gauge;
use crate::process::connected::{self, device};
use crate::process::device::Device;
use crate::process::ids;
use crate::transport::session::Ticket;

/// A device and a length. A page can map only a block of its own class.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SizeClass {
    ordinal: CUdevice,
    len_bytes: u64,
}

struct Page {
    class: SizeClass,
    /// How many allocations lie in the page.
    allocation_count: u32,
    /// How many of those a launch has left allocated.
    allocated_count: u32,
    block: Option<MemoryId>,
    /// The fences after unfinished work that may use these addresses.
    uses: Vec<Ticket>,
}

impl Page {
    fn is_idle(&self) -> bool {
        self.uses.iter().all(Ticket::is_done)
    }
}

struct Block {
    class: SizeClass,
    /// How many pages map the block.
    page_count: u32,
    /// Whether the block's one page holds data between launches.
    is_private: bool,
    last_launch: Option<(Launcher, Ticket)>,
}

/// An instance, and the stream in which it is launched.
#[derive(Clone, Copy)]
pub struct Launcher {
    /// The instance.
    pub exec: GraphExecId,
    /// The stream.
    pub stream: StreamId,
}

impl Block {
    /// Returns the launch that a new one would have to follow. CUDA itself orders those of one stream or instance.
    fn conflicting_launch(&self, launcher: Option<Launcher>) -> Option<Ticket> {
        let (last, fence) = self.last_launch?;
        let new = launcher?;
        (last.stream != new.stream && last.exec != new.exec && !fence.is_done()).then_some(fence)
    }
}

/// The addresses of the pages that a graph needs at once, each with whether it must keep its data after the launch.
pub type PageNeeds = BTreeMap<u64, bool>;

/// What a plan does about a block that another stream's launch is using.
#[derive(Clone, Copy, PartialEq)]
pub enum Contention {
    /// The page gets new memory, so that both launches can run at once.
    TakeNewMemory,
    /// The new launch follows the other, because there is no more memory.
    Serialise,
}

/// How some pages get their blocks.
#[derive(Default)]
pub struct Plan {
    /// The pages that get another block: one that exists, or with `None` a new one.
    moves: Vec<(u64, Option<MemoryId>)>,
    /// The launches that the stream must follow.
    pub follows: Vec<Ticket>,
    /// The work that must finish before a page can get another block.
    pub waits: Vec<Ticket>,
    /// What the new blocks cost, by device.
    pub prices: BTreeMap<CUdevice, u64>,
}

/// The pages and the blocks of all graphs.
#[derive(Default)]
pub struct GraphPages {
    /// By address.
    pages: BTreeMap<u64, Page>,
    blocks: BTreeMap<MemoryId, Block>,
    /// The size of each device's blocks.
    gauges: Map<CUdevice, Gauge>,
}

/// The client's lock, held, with access to the [`GraphPages`].
pub trait HasGraphPages: HasAllocations {
    /// Returns the pages.
    fn graph_pages(&mut self) -> &mut GraphPages;
}

impl GraphPages {
    /// Returns the size of a device's blocks.
    pub fn gauge(&mut self, ordinal: CUdevice) -> &mut Gauge {
        self.gauges.entry(ordinal).or_default()
    }

    /// Returns the addresses of the pages that a range touches.
    pub fn under(&self, range: &Range<u64>) -> Vec<u64> {
        let before_end = self.pages.range(..range.end).rev();
        let touched = before_end.take_while(|(start, page)| range.start < **start + page.class.len_bytes);
        touched.map(|(start, _)| *start).collect()
    }

    fn change_under(&mut self, range: &Range<u64>, change: impl Fn(&mut Page)) {
        for start in self.under(range) {
            self.pages.entry(start).and_modify(&change);
        }
    }

    /// Whether every page of a range has a block.
    pub fn is_mapped(&self, range: &Range<u64>) -> bool {
        self.under(range).iter().all(|start| self.pages[start].block.is_some())
    }

    /// Notes that a launch has left a range allocated.
    pub fn note_allocated(&mut self, range: &Range<u64>) {
        self.change_under(range, |page| page.allocated_count += 1);
    }

    /// Notes that a range which a launch left allocated has been freed.
    pub fn note_freed(&mut self, range: &Range<u64>) {
        self.change_under(range, |page| page.allocated_count -= 1);
    }

    /// Keeps a range's memory in place until a fence is done.
    pub fn note_use(&mut self, range: &Range<u64>, fence: Ticket) {
        self.change_under(range, |page| {
            page.uses.retain(|earlier| !earlier.is_done());
            page.uses.push(fence);
        });
    }

    /// Notes a launch that has been queued, and that ends before `fence`.
    pub fn note_launch(&mut self, needs: &PageNeeds, launcher: Launcher, fence: Ticket) {
        for (start, keeps_data) in needs {
            let Some(page) = self.pages.get_mut(start) else { continue };
            // An instance's launches are ordered, and the program has ordered this one after any free.
            page.uses = vec![fence];
            if let Some(block) = page.block.and_then(|id| self.blocks.get_mut(&id)) {
                block.last_launch = Some((launcher, fence));
                block.is_private |= keeps_data;
            }
        }
    }

    /// Notes that an allocation has gone for good. Returns the pages that are now empty, each with its unfinished uses.
    pub fn remove_allocation(&mut self, range: &Range<u64>) -> Vec<(u64, Vec<Ticket>)> {
        self.change_under(range, |page| page.allocation_count -= 1);
        let empty = self.under(range).into_iter().filter(|start| self.pages[start].allocation_count == 0);
        empty.map(|start| (start, self.pages[&start].uses.clone())).collect()
    }

    /// Returns a device's mapped pages that hold no data, each with its unfinished uses.
    pub fn without_data(&self, device: &Device) -> impl Iterator<Item = (u64, &[Ticket])> {
        let is_spare =
            |page: &Page| page.class.ordinal == device.ordinal && page.block.is_some() && page.allocated_count == 0;
        self.pages.iter().filter(move |(_, page)| is_spare(page)).map(|(start, page)| (*start, &page.uses[..]))
    }

    /// Chooses a block for each page, such that no two of them have the same.
    pub fn plan(&self, needs: &PageNeeds, launcher: Option<Launcher>, contention: Contention) -> Plan {
        let may_follow = contention == Contention::Serialise;
        let mut plan = Plan::default();
        let mut taken = Set::default();
        let mut unserved = Vec::new();
        for (&start, &keeps_data) in needs {
            let Some(page) = self.pages.get(&start) else { continue };
            let mapped = page.block.and_then(|id| Some((id, self.blocks.get(&id)?)));
            let suitable = mapped.filter(|(id, block)| !taken.contains(id) && (!keeps_data || block.page_count == 1));
            match suitable.map(|(id, block)| (id, block.conflicting_launch(launcher))) {
                Some((id, conflict)) if conflict.is_none() || may_follow || !page.is_idle() => {
                    taken.insert(id);
                    plan.follows.extend(conflict);
                }
                _ => unserved.push((start, page, keeps_data)),
            }
        }
        if unserved.is_empty() {
            return plan;
        }

        let mut spare = Map::<SizeClass, Vec<MemoryId>>::default();
        for (id, block) in self.blocks.iter().rev() {
            if !block.is_private && !taken.contains(id) && (may_follow || block.conflicting_launch(launcher).is_none())
            {
                spare.entry(block.class).or_default().push(*id);
            }
        }
        for (start, page, keeps_data) in unserved {
            let block = if keeps_data { None } else { spare.get_mut(&page.class).and_then(Vec::pop) };
            match block.and_then(|id| self.blocks.get(&id)) {
                Some(block) => plan.follows.extend(block.conflicting_launch(launcher)),
                None => *plan.prices.entry(page.class.ordinal).or_default() += page.class.len_bytes,
            }
            plan.waits.extend(page.uses.iter().filter(|fence| !fence.is_done()));
            plan.moves.push((start, block));
        }
        plan
    }
}

/// Returns the address for a new allocation. A small one is cut from `room`, the rest of a page that its graph has.
pub fn take_addresses(
    lock: &mut impl HasGraphPages,
    device: &Device,
    len_bytes: u64,
    room: &mut Range<u64>,
) -> Outcome<u64> {
    if len_bytes > device.info.memory_bytes {
        return Err(CUDA_ERROR_OUT_OF_MEMORY);
    }
    let len = len_bytes.next_multiple_of(ALIGNMENT_BYTES);
    let all = lock.graph_pages();
    let is_on_device = all.under(room).first().is_some_and(|start| all.pages[start].class.ordinal == device.ordinal);
    if !is_on_device || room.end - room.start < len {
        *room = add_pages(lock, device, len.next_multiple_of(GRANULE_BYTES))?;
    }
    let range = room.start..room.start + len;
    // The last page of a large allocation is not shared, since it may be a large page.
    room.start = if len < GRANULE_BYTES { range.end } else { room.end };
    lock.graph_pages().change_under(&range, |page| page.allocation_count += 1);
    Ok(range.start)
}

fn add_pages(lock: &mut impl HasGraphPages, device: &Device, len_bytes: u64) -> Outcome<Range<u64>> {
    let unused = lock.heaps().unused_addresses(device.session);
    let range = unused.take(len_bytes, GRANULE_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    let large_bytes = device.max_chunk_bytes();
    let mut start = range.start;
    while start < range.end {
        let len_bytes = if range.end - start >= large_bytes { large_bytes } else { GRANULE_BYTES };
        let class = SizeClass { ordinal: device.ordinal, len_bytes };
        let page = Page { class, allocation_count: 0, allocated_count: 0, block: None, uses: Vec::new() };
        lock.graph_pages().pages.insert(start, page);
        start += len_bytes;
    }
    Ok(range)
}

/// Removes a page that is empty, and that no work uses.
pub fn remove_page(lock: &mut impl HasGraphPages, address: u64) -> Outcome {
    unmap_page(lock, address)?;
    let Some(Page { class, .. }) = lock.graph_pages().pages.remove(&address) else { return Ok(()) };
    lock.heaps().unused_addresses(device(class.ordinal)?.session).give(address..address + class.len_bytes);
    Ok(())
}

/// Gives pages their new blocks. The credit covers the plan's prices, and the plan has nothing to wait for.
pub fn carry_out(lock: &mut impl HasGraphPages, plan: &Plan) -> Outcome {
    // A block that one page leaves may be the one that another takes, so all are counted before any is released.
    for id in plan.moves.iter().filter_map(|(_, block)| *block) {
        lock.graph_pages().blocks.entry(id).and_modify(|block| block.page_count += 1);
    }
    for (&ordinal, &price) in &plan.prices {
        lock.credits().of(device(ordinal)?).bytes -= price;
    }
    for &(address, block) in &plan.moves {
        unmap_page(lock, address)?;
        map_page(lock, address, block)?;
    }
    Ok(())
}

/// Maps a block that counts the page already, or with `None` a new one that has been paid for.
fn map_page(lock: &mut impl HasGraphPages, address: u64, block: Option<MemoryId>) -> Outcome {
    let class = lock.graph_pages().pages.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?.class;
    let id = match block {
        Some(id) => id,
        None => create_block(lock, class)?,
    };
    lock.graph_pages().pages.entry(address).and_modify(|page| page.block = Some(id));
    let owner = device(class.ordinal)?;
    let users = connected::devices_of(owner.session).filter(|it| it.ordinal == owner.ordinal || it.can_access(owner));
    let access = users.map(|user| location::access_for_worker(user, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)).collect();
    let len_bytes = class.len_bytes;
    lock.queue().send(owner.session.target(), calls::MapMemory { id, address, len_bytes })?;
    lock.queue().send(owner.session.target(), calls::SetAccess { address, len_bytes, access })?;
    Ok(())
}

fn create_block(lock: &mut impl HasGraphPages, class: SizeClass) -> Outcome<MemoryId> {
    let owner = device(class.ordinal)?;
    let id = MemoryId::new(owner.session.number, ids::new_number());
    let properties = MemoryProperties::on_device(owner.index, CU_MEM_HANDLE_TYPE_NONE);
    lock.queue().send(owner.session.target(), calls::CreateMemory { id, len_bytes: class.len_bytes, properties })?;
    let all = lock.graph_pages();
    all.blocks.insert(id, Block { class, page_count: 1, is_private: false, last_launch: None });
    all.gauge(class.ordinal).add(class.len_bytes);
    Ok(id)
}

/// Takes the block from a page that no work uses. The block goes with the last page that maps it.
pub fn unmap_page(lock: &mut impl HasGraphPages, address: u64) -> Outcome {
    let all = lock.graph_pages();
    let Some(id) = all.pages.get_mut(&address).and_then(|page| page.block.take()) else { return Ok(()) };
    let block = all.blocks.get_mut(&id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    block.page_count -= 1;
    let Block { class: SizeClass { ordinal, len_bytes }, page_count, .. } = *block;
    let owner = device(ordinal)?;
    lock.queue().send(owner.session.target(), calls::UnmapMemory { address, len_bytes })?;
    if page_count > 0 {
        return Ok(());
    }
    lock.graph_pages().blocks.remove(&id);
    lock.graph_pages().gauge(ordinal).bytes -= len_bytes;
    lock.queue().send(owner.session.target(), calls::ReleaseMemory { id })?;
    credit::refund(lock, owner, len_bytes)
}
