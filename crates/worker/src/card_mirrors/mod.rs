//! Card mirrors: the device memory behind large allocations of managed and pinned memory.
//!
//! The client's messages become *jobs*, which run one after the other in streams of the worker's own. Like the rest of
//! the dispatcher, a job never waits on the GPU: each round takes it one step further.
//!
//! The program's kernels may fill the GPU while they wait for the host. So the worker's own kernels only make things
//! faster, and every job can also be done by the copy engines alone.

mod copier;
mod engine;
mod placing;
mod reader;
mod refresh;
mod step;
mod table;
mod writes;

pub use engine::{CardMirrors, CardMirrorsState};
pub use step::{Demand, Situation};
