//! The addresses of graphs' allocations, and the blocks of memory behind them.
//!
//! Every allocation has addresses of its own, in pages. A page whose allocations all end within their graph is scratch:
//! its block is also mapped by other graphs, and launches take turns with it. A page with an allocation that outlives
//! the launch has a block to itself. Blocks that no launch is using are given up when memory runs out.

use std::collections::BTreeMap;
use std::ops::Range;

use outboard_base::Set;
use outboard_protocol::calls::MemoryProperties;

use crate::device::device;
use crate::memory::GRANULE_BYTES;
use crate::memory::credit::Patience;
use crate::memory::pools::Gauge;
use crate::prelude::*;
use crate::stream::Lane;

/// A device and a length. A page can map only a block of its own class.
type Class = (CUdevice, u64);

struct Page {
    class: Class,
    /// How many allocations lie in it, and how many of those a launch has left allocated.
    allocations: u32,
    allocated: u32,
    block: Option<Id>,
    /// Unfinished work that may use these addresses.
    uses: Vec<Ticket>,
}

impl Page {
    fn is_idle(&self) -> bool {
        self.uses.iter().all(Ticket::is_done)
    }
}

struct Block {
    class: Class,
    /// How many pages map it.
    pages: u32,
    /// Whether its one page holds data between launches.
    private: bool,
    last_launch: Option<(Launcher, Ticket)>,
}

/// An instance, and the stream in which it is launched.
#[derive(Clone, Copy)]
pub struct Launcher {
    pub exec: Id,
    pub stream: Id,
}

impl Block {
    /// The launch that a new one would have to be ordered after. CUDA orders the launches of one stream or instance.
    fn rival(&self, launcher: Option<Launcher>) -> Option<Ticket> {
        let ((last, ticket), new) = self.last_launch.zip(launcher)?;
        (last.stream != new.stream && last.exec != new.exec && !ticket.is_done()).then_some(ticket)
    }
}

/// The pages that some graph needs at once, each with whether it must keep its data after the launch.
pub type Needs = BTreeMap<u64, bool>;

#[derive(Default)]
struct Plan {
    /// Pages that get another block: one that exists, or with none a new one.
    moves: Vec<(u64, Option<Id>)>,
    /// Launches that the stream must follow.
    follows: Vec<Ticket>,
    /// Work that must finish before a page can get another block.
    waits: Vec<Ticket>,
    /// What the new blocks cost, by device.
    prices: BTreeMap<CUdevice, u64>,
}

#[derive(Default)]
pub struct Pages {
    pages: BTreeMap<u64, Page>,
    blocks: BTreeMap<Id, Block>,
    /// The bytes of each device's blocks.
    gauges: Map<CUdevice, Gauge>,
}

impl Pages {
    pub fn gauge(&mut self, ordinal: CUdevice) -> &mut Gauge {
        self.gauges.entry(ordinal).or_default()
    }

    /// The addresses of the pages that a range touches.
    pub fn under(&self, range: &Range<u64>) -> Vec<u64> {
        let before = self.pages.range(..range.end).rev();
        before.take_while(|(start, page)| range.start < **start + page.class.1).map(|(start, _)| *start).collect()
    }

    fn each(&mut self, range: &Range<u64>, change: impl Fn(&mut Page)) {
        for start in self.under(range) {
            self.pages.entry(start).and_modify(&change);
        }
    }

    pub fn is_mapped(&self, range: &Range<u64>) -> bool {
        self.under(range).iter().all(|start| self.pages[start].block.is_some())
    }

    /// For an allocation that a launch has left, or that has been freed since.
    pub fn set_allocated(&mut self, range: &Range<u64>, allocated: bool) {
        self.each(range, |page| page.allocated = if allocated { page.allocated + 1 } else { page.allocated - 1 });
    }

    /// Keeps a range's memory in place until a fence is done.
    pub fn note_use(&mut self, range: &Range<u64>, ticket: Ticket) {
        self.under(range).into_iter().for_each(|start| self.note_use_of(start, ticket));
    }

    fn note_use_of(&mut self, start: u64, ticket: Ticket) {
        self.pages.entry(start).and_modify(|page| {
            page.uses.retain(|earlier| !earlier.is_done());
            page.uses.push(ticket);
        });
    }

    /// For a launch that has been queued, and that ends before `ticket`.
    pub fn note_launch(&mut self, needs: &Needs, launcher: Launcher, ticket: Ticket) {
        for (start, keeps_data) in needs {
            let Some(page) = self.pages.get_mut(start) else { continue };
            // An instance's launches are ordered, and the program has ordered this one after any free.
            page.uses = vec![ticket];
            if let Some(block) = page.block.and_then(|id| self.blocks.get_mut(&id)) {
                block.last_launch = Some((launcher, ticket));
                block.private |= keeps_data;
            }
        }
    }

    /// Chooses a block for each page. With `frugal`, a stream rather follows another launch than takes new memory.
    fn plan(&self, needs: &Needs, launcher: Option<Launcher>, frugal: bool) -> Plan {
        let mut plan = Plan::default();
        let mut taken = Set::default();
        let mut homeless = Vec::new();
        for (&start, &keeps_data) in needs {
            let Some(page) = self.pages.get(&start) else { continue };
            let mapped = page.block.and_then(|id| Some((id, self.blocks.get(&id)?)));
            let suitable = mapped.filter(|(id, block)| !taken.contains(id) && (!keeps_data || block.pages == 1));
            match suitable.map(|(id, block)| (id, block.rival(launcher))) {
                Some((id, rival)) if rival.is_none() || frugal || !page.is_idle() => {
                    taken.insert(id);
                    plan.follows.extend(rival);
                }
                _ => homeless.push((start, page, keeps_data)),
            }
        }
        if homeless.is_empty() {
            return plan;
        }
        let mut spare = Map::<Class, Vec<Id>>::default();
        for (id, block) in self.blocks.iter().rev() {
            if !block.private && !taken.contains(id) && (frugal || block.rival(launcher).is_none()) {
                spare.entry(block.class).or_default().push(*id);
            }
        }
        for (start, page, keeps_data) in homeless {
            let block = spare.get_mut(&page.class).filter(|_| !keeps_data).and_then(Vec::pop);
            match block.and_then(|id| self.blocks.get(&id)) {
                Some(block) => plan.follows.extend(block.rival(launcher)),
                None => *plan.prices.entry(page.class.0).or_default() += page.class.1,
            }
            plan.waits.extend(page.uses.iter().filter(|ticket| !ticket.is_done()));
            plan.moves.push((start, block));
        }
        plan
    }
}

impl Client {
    /// Gives addresses for an allocation. Small ones are cut from `room`, the rest of a page that their graph has.
    pub(super) fn take_graph_addresses(
        &mut self,
        ordinal: CUdevice,
        len_bytes: u64,
        room: &mut Range<u64>,
    ) -> Outcome<Range<u64>> {
        const ALIGNMENT_BYTES: u64 = 512;
        let device = device(ordinal)?;
        if len_bytes > device.info.memory_bytes {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        let len = len_bytes.next_multiple_of(ALIGNMENT_BYTES);
        let pages = &self.graphs.memory.pages;
        let is_there = pages.under(room).first().is_some_and(|start| pages.pages[start].class.0 == ordinal);
        if !is_there || room.end - room.start < len {
            let space = &mut self.memory.spaces[device.session.number];
            *room = space.take(len.next_multiple_of(GRANULE_BYTES), GRANULE_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
            let largest = self.heap(ordinal)?.chunk_bytes;
            let mut start = room.start;
            while start < room.end {
                let class = (ordinal, if room.end - start >= largest { largest } else { GRANULE_BYTES });
                let page = Page { class, allocations: 0, allocated: 0, block: None, uses: Vec::new() };
                self.graphs.memory.pages.pages.insert(start, page);
                start += class.1;
            }
        }
        let range = room.start..room.start + len;
        // The last page of a large allocation is not shared: it may be a large one.
        room.start = if len < GRANULE_BYTES { range.end } else { room.end };
        self.graphs.memory.pages.each(&range, |page| page.allocations += 1);
        Ok(range)
    }

    /// For an allocation that has gone for good. Each page goes once it is empty and no work uses it.
    pub(super) fn give_graph_addresses(&mut self, range: &Range<u64>) -> Outcome {
        self.graphs.memory.pages.each(range, |page| page.allocations -= 1);
        for start in self.graphs.memory.pages.under(range) {
            let Some(page) = self.graphs.memory.pages.pages.get(&start).filter(|page| page.allocations == 0) else {
                continue;
            };
            let (ordinal, len_bytes) = page.class;
            self.clean_up_after(page.uses.clone(), move |client| {
                client.unmap_page(start)?;
                client.graphs.memory.pages.pages.remove(&start);
                client.memory.spaces[device(ordinal)?.session.number].give(start..start + len_bytes);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Gives each page a block that no other of them has. For a launch, its stream then has the use of those blocks.
    pub(super) fn map_graph_pages(&mut self, needs: &Needs, launch: Option<(Id, Lane)>) -> Outcome {
        let launcher = launch.map(|(exec, lane)| Launcher { exec, stream: lane.id });
        let mut frugal = false;
        // Waiting lets other threads in, so the plan is made anew after each wait.
        let plan = loop {
            let plan = self.graphs.memory.pages.plan(needs, launcher, frugal);
            let mut unpaid = None;
            for (&ordinal, &price) in &plan.prices {
                unpaid = unpaid.or((self.heap(ordinal)?.credit.bytes < price).then_some((ordinal, price)));
            }
            match unpaid {
                None if plan.waits.is_empty() => break plan,
                None => self.wait_for(&plan.waits)?,
                Some((ordinal, price)) if frugal => self.raise_credit(ordinal, price, Patience::MayWait)?,
                Some((ordinal, price)) => frugal = !self.earn(ordinal, price)?,
            }
        };
        // A block that one page leaves may be the one that another takes, so all are counted before any is released.
        for id in plan.moves.iter().filter_map(|(_, block)| *block) {
            self.graphs.memory.pages.blocks.entry(id).and_modify(|block| block.pages += 1);
        }
        let new_blocks = Vec::from_iter(plan.prices.keys().copied());
        for (&ordinal, &price) in &plan.prices {
            self.heap(ordinal)?.credit.bytes -= price;
        }
        for (start, block) in plan.moves {
            self.unmap_page(start)?;
            self.map_page(start, block)?;
        }
        if let Some((_, lane)) = launch {
            let mut followed = Set::default();
            for ticket in plan.follows.into_iter().filter(|ticket| followed.insert(ticket.number)) {
                self.follow(lane, ticket)?;
            }
        }
        new_blocks.into_iter().try_for_each(|ordinal| self.refill_credit(ordinal))
    }

    /// Maps a block that counts the page already, or a new one that has been paid for.
    fn map_page(&mut self, address: u64, block: Option<Id>) -> Outcome {
        let class = self.graphs.memory.pages.pages.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?.class;
        let (owner, len_bytes) = (device(class.0)?, class.1);
        let id = block.map_or_else(|| self.create_block(class), Ok)?;
        self.graphs.memory.pages.pages.entry(address).and_modify(|page| page.block = Some(id));
        let users = owner.session.devices().filter(|user| user.ordinal == owner.ordinal || user.reaches(owner));
        let access = users.map(|user| {
            let location = flat::CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, user.index as i32);
            Raw(flat::CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE })
        });
        self.send(owner.session.target(), &calls::MapMemory { id: id.typed()?, address, len_bytes }.into(), &[])?;
        self.send(
            owner.session.target(),
            &calls::SetAccess { address, len_bytes, access: access.collect() }.into(),
            &[],
        )
    }

    fn create_block(&mut self, class: Class) -> Outcome<Id> {
        let (owner, len_bytes) = (device(class.0)?, class.1);
        let id = self.new_id(Kind::Memory, owner.session);
        let properties = MemoryProperties::on_device(owner.index, CU_MEM_HANDLE_TYPE_NONE);
        self.send(owner.session.target(), &calls::CreateMemory { id: id.typed()?, len_bytes, properties }.into(), &[])?;
        let pages = &mut self.graphs.memory.pages;
        pages.blocks.insert(id, Block { class, pages: 1, private: false, last_launch: None });
        let gauge = pages.gauge(owner.ordinal);
        gauge.set(gauge.now + len_bytes);
        Ok(id)
    }

    /// No work uses the page. Its block goes with the last page that maps it.
    fn unmap_page(&mut self, address: u64) -> Outcome {
        let pages = &mut self.graphs.memory.pages;
        let Some(id) = pages.pages.get_mut(&address).and_then(|page| page.block.take()) else { return Ok(()) };
        let block = pages.blocks.get_mut(&id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        block.pages -= 1;
        let ((ordinal, len_bytes), is_last) = (block.class, block.pages == 0);
        let target = device(ordinal)?.session.target();
        self.send(target, &calls::UnmapMemory { address, len_bytes }.into(), &[])?;
        if !is_last {
            return Ok(());
        }
        self.graphs.memory.pages.blocks.remove(&id);
        self.graphs.memory.pages.gauge(ordinal).now -= len_bytes;
        self.send(target, &calls::ReleaseMemory { id: id.typed()? }.into(), &[])?;
        self.refund(ordinal, len_bytes)
    }

    /// The mapped pages of a device that hold no data, and that no capture is about to name to the driver.
    fn spare_graph_pages(&self, ordinal: CUdevice) -> Vec<u64> {
        let mut captured = Needs::new();
        for capture in self.graphs.captures.values() {
            captured.extend(self.needs_of(&capture.holdings));
        }
        let is_spare = |start: &u64, page: &Page| {
            page.class.0 == ordinal && page.block.is_some() && page.allocated == 0 && !captured.contains_key(start)
        };
        let pages = self.graphs.memory.pages.pages.iter();
        pages.filter(|(start, page)| is_spare(start, page)).map(|(start, _)| *start).collect()
    }

    /// Gives up the memory that no graph is using. Returns whether any page lost its block.
    pub fn trim_graph_memory(&mut self, ordinal: CUdevice) -> Outcome<bool> {
        let mut spare = self.spare_graph_pages(ordinal);
        spare.retain(|start| self.graphs.memory.pages.pages[start].is_idle());
        spare.iter().try_for_each(|start| self.unmap_page(*start))?;
        Ok(!spare.is_empty())
    }

    /// Waits for the launches whose memory could then be given up. Returns whether there were any.
    pub fn await_graph_memory(&mut self, ordinal: CUdevice) -> Outcome<bool> {
        let pages = &self.graphs.memory.pages.pages;
        let uses = Vec::from_iter(self.spare_graph_pages(ordinal).iter().flat_map(|start| pages[start].uses.clone()));
        if uses.is_empty() { Ok(false) } else { self.wait_for(&uses).map(|()| true) }
    }
}
