//! The flags that say which GPUs a server offers.

use std::ffi::OsString;

use outboard_base::units::Size;
use outboard_protocol::supervisor::Simulation;

/// What a server offers. `run` takes these too, for its private server.
#[derive(clap::Args, Default)]
pub struct OfferedGpus {
    /// Use N simulated GPUs, which run on the CPU, and no real ones
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub simulate: Option<u8>,
    /// How much of each GPU to use, such as 20G or 50% [default: what is free]; a simulated GPU's size [default: 4G]
    #[arg(long, value_name = "SIZE")]
    pub gpu_memory: Option<Size>,
    /// The simulated GPUs' compute capability, such as 8.6 or sm_86 [default: 9.0]
    #[arg(long, value_name = "ARCH", requires = "simulate", value_parser = parse_architecture)]
    pub simulate_arch: Option<(u32, u32)>,
    /// For Outboard's developers: accept kernels that the simulator cannot run, and skip them. Results will be wrong
    #[arg(long, requires = "simulate")]
    pub skip_unknown_kernels: bool,
}

/// Parses a compute capability. Without a dot, the last digit is the minor number.
fn parse_architecture(text: &str) -> Result<(u32, u32), &'static str> {
    let digits = text.trim_start_matches("sm_");
    let parts = digits.split_once('.').or_else(|| digits.split_at_checked(digits.len().checked_sub(1)?));
    let numbers = parts.and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
    numbers.filter(|(major, minor)| (5..100).contains(major) && *minor < 10).ok_or("write it like 8.6 or sm_86")
}

impl OfferedGpus {
    /// Returns these settings as the arguments of another `serve`.
    pub fn arguments(&self) -> Vec<OsString> {
        let given = [
            self.simulate.map(|count| format!("--simulate={count}")),
            self.gpu_memory.map(|size| format!("--gpu-memory={}", size.exact())),
            self.simulate_arch.map(|(major, minor)| format!("--simulate-arch={major}.{minor}")),
            self.skip_unknown_kernels.then(|| "--skip-unknown-kernels".into()),
        ];
        given.into_iter().flatten().map(Into::into).collect()
    }

    /// Returns the GPUs to simulate, if any.
    pub(super) fn simulation(&self) -> Option<Simulation> {
        let default = outboard_sim::Config::default();
        Some(Simulation {
            devices: self.simulate?.into(),
            memory_bytes: self.gpu_memory.map_or(default.memory_bytes, |size| size.of(default.memory_bytes)),
            compute_capability: self.simulate_arch.unwrap_or(default.compute_capability),
            identity: default.identity,
            skip_unknown_kernels: self.skip_unknown_kernels,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn architectures_take_both_spellings() {
        assert_eq!(["8.6", "sm_86", "120", "10.3"].map(parse_architecture), [(8, 6), (8, 6), (12, 0), (10, 3)].map(Ok));
        assert!(["", "9", "sm_", "é", "8.66"].map(parse_architecture).iter().all(Result::is_err));
    }
}
