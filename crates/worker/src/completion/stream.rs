//! One stream, and its work in the driver.

use std::collections::VecDeque;
use std::ops::{AddAssign, SubAssign};
use std::time::Instant;

use outboard_protocol::calls::{ContextId, Ticket};

use super::timers::Timer;
use super::window::Windows;
use crate::driver::{EventHandle, StagingSlot, StreamHandle};

/// A stream's part in the implicit order of its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamClass {
    /// The legacy stream, whose work waits for the earlier work of all blocking streams.
    Legacy,
    /// A stream whose work waits for the earlier work of the legacy stream.
    Blocking,
    /// A stream that takes no part in the implicit order.
    NonBlocking,
}

impl StreamClass {
    /// Returns the class of the streams with which this one is implicitly ordered.
    pub fn counterpart(self) -> Option<StreamClass> {
        match self {
            StreamClass::Legacy => Some(StreamClass::Blocking),
            StreamClass::Blocking => Some(StreamClass::Legacy),
            StreamClass::NonBlocking => None,
        }
    }
}

/// An amount of work in the driver.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// How many calls there are.
    pub calls: u32,
    /// How many of the calls may print, or write to a mirror.
    pub calls_with_effects: u32,
    /// How much staging the calls hold.
    pub staged_bytes: usize,
}

impl AddAssign for Load {
    fn add_assign(&mut self, more: Load) {
        self.calls += more.calls;
        self.calls_with_effects += more.calls_with_effects;
        self.staged_bytes += more.staged_bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, less: Load) {
        self.calls -= less.calls;
        self.calls_with_effects -= less.calls_with_effects;
        self.staged_bytes -= less.staged_bytes;
    }
}

/// A staging slot that the GPU may still be using.
pub struct UsedSlot {
    /// The slot.
    pub slot: StagingSlot,
    /// The download whose rows the slot receives, if any.
    pub download: Option<Ticket>,
}

/// The work of a stream between two markers, and what is to be done when the GPU has finished it.
#[derive(Default)]
pub struct Batch {
    /// How much work there is.
    pub load: Load,
    /// The fences to report.
    pub fences: Vec<Ticket>,
    /// The staging to give back.
    pub slots: Vec<UsedSlot>,
    /// The timers to report.
    pub timers: Vec<Timer>,
}

/// A point in a stream, of which the worker can learn whether the GPU has passed it.
pub struct Marker {
    /// The event that was recorded there. There is none while a flag stands in for it, or if the driver refused it.
    pub event: Option<EventHandle>,
    /// The stream's context.
    pub context: ContextId,
    /// The work since the marker before.
    pub batch: Batch,
    /// When the marker was recorded.
    pub recorded_at: Instant,
    /// How many calls the stream had in the driver then.
    pub calls_ahead: u32,
}

/// A stream of the program.
pub struct Stream {
    /// The driver's handle. It is null once the stream is destroyed, while the rest waits for the last marker.
    pub handle: StreamHandle,
    /// The stream's context.
    pub context: ContextId,
    /// The stream's part in the implicit order.
    pub class: StreamClass,
    /// The markers that the GPU has not been seen to pass, oldest first.
    pub markers: VecDeque<Marker>,
    /// The work after the last marker.
    pub unmarked: Batch,
    /// All work that has not been seen to finish.
    pub in_driver: Load,
    /// How many calls make a short time's work.
    pub windows: Windows,
    /// When the GPU was last seen to pass a marker.
    pub last_progress: Instant,
    /// How many releases have arrived that no hold has used yet.
    pub releases: u32,
    /// Whether the work in the driver includes a graph with host nodes.
    pub has_host_nodes: bool,
}

impl Stream {
    /// Makes a stream with no work.
    pub fn new(handle: StreamHandle, context: ContextId, class: StreamClass) -> Stream {
        Stream {
            handle,
            context,
            class,
            markers: VecDeque::new(),
            unmarked: Batch::default(),
            in_driver: Load::default(),
            windows: Windows::default(),
            last_progress: Instant::now(),
            releases: 0,
            has_host_nodes: false,
        }
    }

    /// Counts work that is about to go into the stream.
    pub fn add_load(&mut self, load: Load) {
        self.unmarked.load += load;
        self.in_driver += load;
    }

    /// Keeps a staging slot until the GPU has passed the stream's next marker.
    pub fn keep_slot(&mut self, slot: StagingSlot, download: Option<Ticket>) {
        self.add_load(Load { staged_bytes: slot.capacity_bytes(), ..Load::default() });
        self.unmarked.slots.push(UsedSlot { slot, download });
    }
}
