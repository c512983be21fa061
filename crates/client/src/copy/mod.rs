//! Every copy, whatever its shape. Each end is first found in our own tables, as NVIDIA's driver finds it in its own
//! whatever the call's name says; then the copy is either the worker's alone, or its bytes pass through the link.

pub mod bounce;
pub mod linear;
pub mod replay;
pub mod shaped;
mod through;
pub mod window;

use outboard_protocol::calls::{MemoryRef, Side, Transfer};

use crate::host::Reach;
use crate::order::Scope;
use crate::prelude::*;
use crate::session::addresses::is_readable;
use crate::stream::Lane;
use crate::threads::FEEDER;

/// Up to this much pageable memory is copied aside, so that its caller need not wait for the stream.
const MAX_SET_ASIDE_BYTES: u64 = 4 << 20;

/// Each row of a copy's side in the program's own memory.
pub fn rows(side: Side, extent: [u64; 3]) -> impl Iterator<Item = Items<u8>> {
    let base = if let MemoryRef::Host(base) = side.base { base } else { 0 };
    let starts =
        (0..extent[2]).flat_map(move |layer| (0..extent[1]).filter_map(move |row| side.offset([0, row, layer])));
    starts.map(move |offset| Items::at(base + offset))
}

/// Both sides are in the program's own memory.
pub fn copy_here(Transfer { from, to, extent }: Transfer) {
    for (from, to) in rows(from, extent).zip(rows(to, extent)) {
        // SAFETY: the program vouches for both sides of its copy; they may overlap.
        unsafe { std::ptr::copy(from.address() as *const u8, to.address() as *mut u8, extent[0] as usize) };
    }
}

#[derive(Clone, Copy)]
enum End {
    /// The worker of `home` can reach it. With `sure`, we know that the driver will accept it.
    There { side: Side, home: &'static Context, sure: bool },
    /// Only this process can.
    Here { side: Side, pinned: bool },
}

impl End {
    fn is_host(&self) -> bool {
        let (End::There { side, .. } | End::Here { side, .. }) = self;
        matches!(side.base, MemoryRef::Host(_))
    }
}

impl Client {
    /// A place that is in none of our tables is the program's own memory, or else the driver's.
    fn find_end(&mut self, mut side: Side, extent: [u64; 3], context: &'static Context) -> Outcome<End> {
        let (MemoryRef::Device(address) | MemoryRef::Host(address)) = side.base else {
            let home = if let MemoryRef::Array(id) = side.base { self.array(Id::of(id))?.context } else { context };
            return Ok(End::There { side, home, sure: false });
        };
        let (fits_row, fits_layer) = (
            side.origin[0].saturating_add(extent[0]) <= side.pitch_bytes,
            side.origin[1].saturating_add(extent[1]) <= side.layer_rows,
        );
        require((fits_row || extent[1..] == [1, 1]) && (fits_layer || extent[2] == 1))?;
        let span = side.span(extent).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if let Some((region, offset)) = self.host.find(address) {
            require(self.host.covers(region, offset, span.end - address))?;
            let reached = region.reach != Reach::None && region.context.session.number == context.session.number;
            side.base = match region.source {
                source if source.is_drivers() && reached => MemoryRef::Device(address),
                _ => MemoryRef::Host(if reached { region.device_address } else { region.address } + offset),
            };
            return Ok(if reached {
                End::There { side, home: context, sure: true }
            } else {
                End::Here { side, pinned: true }
            });
        }
        if let Some(allocation) = self.memory.find(address) {
            let owner = process()?.device(allocation.ordinal)?;
            require(self.memory.covers(&span))?;
            self.restore_graph_allocation(address)?;
            side.base = MemoryRef::Device(address);
            let home =
                if owner.session.number == context.session.number { context } else { self.context_on(owner.ordinal)? };
            return Ok(End::There { side, home, sure: true });
        }
        if matches!(side.base, MemoryRef::Host(_)) && is_readable(span.start) && !process()?.is_reserved(address) {
            return Ok(End::Here { side, pinned: false });
        }
        require(self.locate_in_driver(context, address)?.is_some_and(|range| span.end <= range.end))?;
        side.base = MemoryRef::Device(address);
        Ok(End::There { side, home: context, sure: true })
    }

    /// The devices, other than a context's own, whose memory a copy uses, by [`crate::device::Device::bit`].
    fn peers_in(&self, transfer: &Transfer, context: &Context) -> u64 {
        let owner = |side: Side| match side.base {
            MemoryRef::Device(address) | MemoryRef::Host(address) => {
                self.memory.find(address).map(|found| found.ordinal)
            }
            MemoryRef::Array(_) => None,
        };
        let others = [transfer.from, transfer.to].into_iter().filter_map(owner).filter(|it| *it != context.ordinal);
        others.filter_map(|ordinal| crate::device::device(ordinal).ok()).fold(0, |bits, device| bits | device.bit())
    }

    /// A copy between two places that this process can reach. NVIDIA's driver waits for the stream in such a copy,
    /// unless one end is managed memory and the other can be left to the stream.
    fn copy_on_host(&mut self, lane: Lane, transfer: Transfer, blocking: bool) -> Outcome {
        let region = |side: Side| self.host.find(side.span(transfer.extent)?.start).map(|(region, _)| region);
        let (from, to) = (region(transfer.from), region(transfer.to));
        let is_managed = [from, to].into_iter().flatten().any(|region| region.is_managed());
        let volume = transfer.extent.iter().product::<u64>();
        let sets_aside = from.is_none();
        let can_be_left = to.is_some() && (!sets_aside || volume <= MAX_SET_ASIDE_BYTES);
        if blocking || !is_managed || !can_be_left || self.busy_in(Scope::BeforeNext(lane)).is_empty() {
            self.synchronize(Scope::BeforeNext(lane))?;
            self.unlocked(|| copy_here(transfer));
            return Ok(());
        }
        let mut transfer = transfer;
        let mut aside = Vec::<u8>::new();
        if sets_aside {
            self.make_room_for_upload(lane, None)?;
            aside.resize(volume as usize, 0);
            let between = Side::packed(aside.as_mut_ptr() as u64, transfer.extent);
            copy_here(Transfer { to: between, ..transfer });
            transfer.from = between;
        }
        let aside_bytes = aside.len();
        let written = transfer.to.span(transfer.extent).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.hold_for(lane, &FEEDER, written, move || {
            if lane.context.check().is_ok() {
                copy_here(transfer);
            }
            drop(aside);
        })?;
        self.count_upload(lane, aside_bytes)
    }

    /// With `blocking`, behaves as the calls without `Async` do.
    fn copy(&mut self, lane: Lane, transfer: Transfer, blocking: bool) -> Outcome {
        let (extent, context) = (transfer.extent, lane.context);
        if extent.contains(&0) {
            return Ok(());
        }
        if lane.capture.is_some() {
            return if blocking { self.forbid_capture_of(lane) } else { self.capture_copy(lane, transfer) };
        }
        let (from, to) = (self.find_end(transfer.from, extent, context)?, self.find_end(transfer.to, extent, context)?);
        if self.peers_in(&transfer, context) != 0 {
            self.streams.get(lane.id)?.backlog.crosses_devices = true;
        }
        let foreign = |end| matches!(end, End::There { home, .. } if home.session.number != context.session.number);
        // This includes what the worker's driver takes for device memory, such as a managed variable.
        let is_on_host = |end: End, side: Side| {
            end.is_host() || side.span(extent).is_some_and(|span| self.host.find(span.start).is_some())
        };
        match (from, to) {
            _ if is_on_host(from, transfer.from) && is_on_host(to, transfer.to) => {
                let transfer = Transfer { from: self.as_host(transfer.from), to: self.as_host(transfer.to), extent };
                self.copy_on_host(lane, transfer, blocking)
            }
            _ if foreign(from) || foreign(to) => self.relay(lane, transfer, from, to),
            (End::There { side: source, sure, .. }, End::There { side: target, sure: too, .. }) => {
                let on_host = is_on_host(from, transfer.from) || is_on_host(to, transfer.to);
                if on_host {
                    self.step_before(lane)?;
                }
                self.submit(
                    lane.target(),
                    &calls::CopyMemory { transfer: Transfer { from: source, to: target, extent } }.into(),
                    &[],
                    sure && too,
                )?;
                if blocking && (on_host || self.order.strict) { self.synchronize(Scope::Stream(lane)) } else { Ok(()) }
            }
            (End::Here { side: from, pinned }, End::There { side: to, sure, .. }) => {
                self.upload(lane, Transfer { from, to, extent }, sure, pinned, blocking)
            }
            (End::There { side: from, sure, .. }, End::Here { side: to, pinned }) => {
                self.download(lane, Transfer { from, to, extent }, sure, blocking || !pinned)
            }
            (End::Here { .. }, End::Here { .. }) => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    /// A side in host memory that CUDA knows, by its host address. Any other as it is.
    fn as_host(&self, side: Side) -> Side {
        let (MemoryRef::Device(address) | MemoryRef::Host(address)) = side.base else { return side };
        self.host
            .find(address)
            .map_or(side, |(region, offset)| Side { base: MemoryRef::Host(region.address + offset), ..side })
    }

    /// A copy that involves another server than its stream's goes through this process, and is waited for.
    fn relay(&mut self, lane: Lane, transfer: Transfer, from: End, to: End) -> Outcome {
        self.synchronize(Scope::BeforeNext(lane))?;
        let extent = transfer.extent;
        let mut buffer = Vec::<u8>::new();
        for (at, part) in through::pieces(extent, 16 << 20) {
            buffer.resize(part.iter().product::<u64>() as usize, 0);
            let between = Side::packed(buffer.as_mut_ptr() as u64, part);
            for (end, side, inward) in [(from, transfer.from, true), (to, transfer.to, false)] {
                let side = through::shifted(side, at);
                let (from, to) = if inward { (side, between) } else { (between, side) };
                let lane = match end {
                    End::There { home, .. } if home.id != lane.context.id => self.legacy_lane(home)?,
                    _ => lane,
                };
                self.copy(lane, Transfer { from, to, extent: part }, true)?;
                self.synchronize(Scope::Stream(lane))?;
            }
        }
        Ok(())
    }
}

/// With no stream, the copy blocks, and is ordered in the default stream.
fn run(transfer: Transfer, stream: Option<Id>) -> Outcome {
    let mut client = lock()?;
    let lane = client.work_lane(stream.unwrap_or_default())?;
    client.copy(lane, transfer, stream.is_none())
}
