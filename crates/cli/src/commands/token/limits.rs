//! The options that set a token's limits.

use outboard_protocol::control::Class;
use outboard_protocol::control::tokens::{Expiry, Limits};
use outboard_server::tokens::limits::{
    parse_expiry, parse_gpus, parse_memory, parse_reserve, parse_switch, parse_weight,
};

/// The options that set a token's limits.
#[derive(clap::Args)]
pub struct LimitOptions {
    /// The most that all its programs together may hold of each GPU, such as 8G or 50%
    #[arg(long, value_name = "SIZE|all", value_parser = parse_memory)]
    memory: Option<String>,
    /// Its share of a contended GPU's time
    #[arg(long, value_name = "N", value_parser = parse_weight)]
    weight: Option<u32>,
    /// The highest class that its programs may ask for
    #[arg(long, value_name = "interactive|normal|batch")]
    class: Option<Class>,
    /// The most GPUs of the pool that it may use at once
    #[arg(long, value_name = "N|all", value_parser = parse_gpus)]
    gpus: Option<u32>,
    /// How much of its memory on each GPU is never swapped out, such as 8G or 25%
    #[arg(long, value_name = "SIZE|none", value_parser = parse_reserve)]
    reserve: Option<String>,
    /// Whether its programs' kernels run side by side, under NVIDIA's MPS; one program's fault then hits them all
    #[arg(long, value_name = "on|off", value_parser = parse_switch)]
    mps: Option<bool>,
    /// How long it lasts from now, such as 12h, 30d or 3months, or its last day as YYYY-MM-DD
    #[arg(long, value_name = "TIME|DATE|never", value_parser = parse_expiry)]
    expires: Option<Expiry>,
}

impl From<LimitOptions> for Limits {
    fn from(LimitOptions { memory, weight, class, gpus, reserve, mps, expires }: LimitOptions) -> Limits {
        Limits { memory, weight, class, max_gpus: gpus, reserve, mps, expires }
    }
}
