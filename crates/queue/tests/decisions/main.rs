//! The head's decisions, on modelled servers with a made-up clock.

mod model;
mod order;
mod rebalancing;
