//! The stand-in for CUPTI, NVIDIA's library for profilers: its activity records, and its callbacks for driver calls.
//!
//! CUPTI works inside the driver, which is in another process here. So this library exports CUPTI's functions too, and
//! makes the records from what [`crate::trace`] has.

pub mod activity;
pub mod callbacks;
pub mod calls;
pub mod clock;
pub mod external_ids;
pub mod layouts;
pub mod results;
