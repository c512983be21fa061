//! The NVML helper, `outboard meter`: the process in which a server calls NVIDIA's NVML. Only a server runs it.

use std::os::fd::AsFd;
use std::process::{Command, ExitCode};

use anyhow::Result;
use outboard_abi::nvml::NVML_ERROR_NOT_SUPPORTED;
use outboard_protocol::control::nvml::Reading;
use outboard_protocol::supervisor::{Channel, NvmlQuestion};

use crate::background;
use crate::sys::nvml_relay::NvidiaNvml;

/// The arguments of `outboard meter`.
#[derive(clap::Args)]
pub struct Args {}

/// Returns the command that a server starts the helper with.
pub fn command() -> Command {
    background::beside_the_driver("meter")
}

/// Answers the server's questions, which come on standard input, until that closes.
pub fn run(_: Args) -> Result<ExitCode> {
    background::stand_apart();
    let _ = rustix::thread::set_name(c"outboard-meter");
    let channel = Channel::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (uuids, _): (Vec<[u8; 16]>, _) = channel.receive()?;
    let nvml = NvidiaNvml::open(&uuids);
    channel.tell(&nvml.as_ref().and_then(NvidiaNvml::versions))?;
    while let Ok((question, _)) = channel.receive() {
        match question {
            NvmlQuestion::Read(read) => {
                let reading = nvml.as_ref().map_or(Err(NVML_ERROR_NOT_SUPPORTED), |nvml| nvml.read(&read));
                channel.tell(&reading.unwrap_or_else(Reading::failed))?;
            }
            NvmlQuestion::FreeMemory(gpu) => channel.tell(&nvml.as_ref().and_then(|nvml| nvml.free_bytes(gpu)))?,
            NvmlQuestion::Holders(gpu) => channel.tell(&nvml.as_ref().and_then(|nvml| nvml.holders(gpu)))?,
        }
    }
    Ok(ExitCode::SUCCESS)
}
