//! The commands, end to end: the real program, real servers on loopback, and a CUDA program in C on the simulator.

mod bad_input;
mod bench;
mod browser;
mod choosing;
mod crowds;
mod limits;
mod membership;
mod memory;
mod moving;
mod network;
mod parking;
mod people;
mod pool;
mod program_tokens;
mod queue;
mod rebalancing;
mod restart;
mod run;
mod sandbox;
mod serve;
mod sharing;
mod ssh;
mod trust;
mod watch;
mod web;
mod world;
