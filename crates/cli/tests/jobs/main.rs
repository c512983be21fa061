//! `build`, `arch`, `each`, `map` and `jobs`, end to end, over real servers with simulated GPUs.

mod building;
mod csv;
mod detach;
mod each;
mod examples;
mod faults;
mod groups;
mod inputs;
mod map;
mod ranks;
mod records;
mod resume;
mod support;
#[allow(dead_code)]
#[path = "../commands/world.rs"]
mod world;
