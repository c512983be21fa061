//! Decides when each call may go to the driver. It calls no driver, reads no socket and has no clock.
//!
//! The dispatcher never waits on the GPU, or one thread's blocked stream would stop the call that frees it. So a call
//! that cannot be made now is *parked*, together with whatever must follow it, and other calls overtake it.
//!
//! Calls go into [`Admission`], and come out when they are to be made. All else that it needs to know, the time
//! included, it reads through [`Conditions`]. It promises that:
//!
//! - no call overtakes one that CUDA orders before it;
//! - a stream never has so much work in the driver that the driver would block the dispatcher;
//! - the GPU gets only the work that the scheduler's directive allows;
//! - the GPU gets no work while the session gives way to another;
//! - nothing that can touch device memory runs while any of that memory is off the card;
//! - the session never grows beyond its allowance;
//! - a parked call comes out once nothing holds it back.

mod activity;
mod barrier;
mod conditions;
mod giving_way;
mod machine;
#[cfg(test)]
mod model;
mod readiness;
mod wait_queues;

pub use activity::{GpuState, WaitReason};
pub use conditions::{Conditions, MemoryRequest, StreamState};
pub use giving_way::{BusyMeter, GivingWay};
pub use machine::{Admission, Admitted, Position, Step};
pub use readiness::Readiness;
