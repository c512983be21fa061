//! Every copy, whatever its shape. Each end is first found in our own tables, as NVIDIA's driver finds it in its own
//! whatever the call's name says; then the copy is either the worker's alone, or its bytes pass through the link.

pub mod bounce;
pub mod linear;
pub mod replay;
pub mod shaped;
mod through;

use outboard_wire::shapes::{Place, Side, Transfer};

use crate::host::Reach;
use crate::order::Scope;
use crate::prelude::*;
use crate::stream::Lane;

/// Each row of a copy's side in the program's own memory.
pub fn rows(side: Side, extent: [u64; 3]) -> impl Iterator<Item = Items<u8>> {
    let base = if let Place::Host(base) = side.place { base } else { 0 };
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
        matches!(side.place, Place::Host(_))
    }
}

impl Client {
    /// A place that is in none of our tables is taken to be what the program says.
    fn find_end(&mut self, mut side: Side, extent: [u64; 3], context: &'static Context) -> Outcome<End> {
        let (Place::Device(address) | Place::Host(address)) = side.place else {
            let home = if let Place::Array(id) = side.place { self.array(id)?.context } else { context };
            return Ok(End::There { side, home, sure: false });
        };
        let (fits_row, fits_layer) = (
            side.origin[0].saturating_add(extent[0]) <= side.pitch_bytes,
            side.origin[1].saturating_add(extent[1]) <= side.layer_rows,
        );
        require((fits_row || extent[1..] == [1, 1]) && (fits_layer || extent[2] == 1))?;
        let span = side.span(extent).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if let Some((region, offset)) = self.host.find(address) {
            require(region.source.is_drivers() || span.end - address <= region.len_bytes - offset)?;
            let reached = region.reach != Reach::None && region.context.session.number == context.session.number;
            side.place = match region.source {
                source if source.is_drivers() && reached => Place::Device(address),
                _ => Place::Host(if reached { region.device_address } else { region.address } + offset),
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
            side.place = Place::Device(address);
            let home =
                if owner.session.number == context.session.number { context } else { self.context_on(owner.ordinal)? };
            return Ok(End::There { side, home, sure: true });
        }
        require(address != 0 && !process()?.is_reserved(address))?;
        Ok(match side.place {
            Place::Host(_) => End::Here { side, pinned: false },
            // Such as memory that a kernel got from `malloc`.
            _ => End::There { side, home: context, sure: false },
        })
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
        let foreign = |end| matches!(end, End::There { home, .. } if home.session.number != context.session.number);
        match (from, to) {
            _ if from.is_host() && to.is_host() => {
                self.synchronize(Scope::Stream(lane))?;
                let transfer = Transfer { from: self.as_host(transfer.from), to: self.as_host(transfer.to), extent };
                self.unlocked(|| copy_here(transfer));
                Ok(())
            }
            _ if foreign(from) || foreign(to) => self.relay(lane, transfer, from, to),
            (End::There { side: source, sure, .. }, End::There { side: target, sure: too, .. }) => {
                let on_host =
                    from.is_host() || to.is_host() || [source, target].iter().any(|side| self.as_host(*side) != *side);
                if on_host {
                    self.step_before(lane)?;
                }
                self.submit(
                    lane.target(),
                    &Request::Copy(Transfer { from: source, to: target, extent }),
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
        let (Place::Device(address) | Place::Host(address)) = side.place else { return side };
        self.host
            .find(address)
            .map_or(side, |(region, offset)| Side { place: Place::Host(region.address + offset), ..side })
    }

    /// A copy that involves another server than its stream's goes through this process, and is waited for.
    fn relay(&mut self, lane: Lane, transfer: Transfer, from: End, to: End) -> Outcome {
        self.synchronize(Scope::Stream(lane))?;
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
