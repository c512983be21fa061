//! `outboard gpus`. It lists each GPU with its load, and with the figures that size a launch.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use outboard_abi::cuda::*;
use outboard_abi::nvml::NVML_SUCCESS;
use outboard_base::units::{show_bytes, show_uuid};
use outboard_link::Address;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::nvml::{Read, Reading};
use outboard_protocol::control::{Gpu, GpuList, ListGpus};
use serde::Serialize;

use crate::output;
use crate::target::{Target, ask_all, round_trip};

/// The arguments of `outboard gpus`.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// One GPU, as `--json` shows it.
#[derive(Clone, Serialize)]
struct Row {
    server: String,
    index: u32,
    name: String,
    uuid: String,
    pci_bus_id: String,
    simulated: bool,
    draining: bool,
    compute_capability: String,
    cuda_version: String,
    memory_bytes: u64,
    free_bytes: u64,
    used_bytes: u64,
    sessions: u32,
    utilization_percent: Option<u32>,
    round_trip_ms: f64,
    multiprocessors: u64,
    threads_per_multiprocessor: u64,
    blocks_per_multiprocessor: u64,
    threads: u64,
    blocks: u64,
    largest_block: u64,
    suggested_block: u64,
}

/// Returns the size nearest to 256 threads with which whole blocks fill a multiprocessor. `threads` and `blocks` are
/// the most that one multiprocessor holds.
fn suggested_block(threads: u64, blocks: u64, largest_block: u64) -> u64 {
    let whole_warps = (32..=largest_block).step_by(32);
    let filling = whole_warps.filter(|size| threads.is_multiple_of(*size) && threads / size <= blocks);
    filling.min_by_key(|size| size.abs_diff(256)).unwrap_or(largest_block.min(256))
}

/// Returns how much of the last moment the card spent on kernels, where NVIDIA's NVML on the server can tell.
fn utilization_percent(server: &mut Connection, gpu: &Gpu) -> Result<Option<u32>, ControlError> {
    if gpu.card.simulated {
        return Ok(None);
    }
    let read = Read { call: "nvmlDeviceGetUtilizationRates".into(), numbers: vec![gpu.index.into()] };
    let Reading { result, outputs } = server.ask(&read)?;
    if result != NVML_SUCCESS {
        return Ok(None);
    }
    let first_field = outputs.first().and_then(|rates| rates.first_chunk());
    Ok(first_field.map(|bytes| u32::from_le_bytes(*bytes)))
}

fn rows(server: &mut Connection) -> Result<Vec<Row>, ControlError> {
    let list = server.ask(&ListGpus {})?;
    let round_trip = round_trip(server)?;
    let mut rows: Vec<_> = list.gpus.iter().map(|gpu| row(server.address(), &list, gpu, round_trip)).collect();
    for (row, gpu) in rows.iter_mut().zip(&list.gpus) {
        // An NVML that hangs would otherwise hold this command up once for each GPU.
        let Ok(percent) = utilization_percent(server, gpu) else { break };
        row.utilization_percent = percent;
    }
    Ok(rows)
}

fn row(server: &Address, list: &GpuList, gpu: &Gpu, round_trip: Duration) -> Row {
    let card = &gpu.card;
    let [multiprocessors, threads, blocks, largest_block] = [
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    ]
    .map(|attribute| card.attribute(attribute).unwrap_or(0).max(0) as u64);
    let (major, minor) = card.compute_capability();
    let [domain, bus, device] = card.pci;
    Row {
        server: server.to_string(),
        index: gpu.index,
        name: card.name.clone(),
        uuid: show_uuid(&card.uuid),
        pci_bus_id: format!("{domain:08X}:{bus:02X}:{device:02X}.0"),
        simulated: card.simulated,
        draining: list.draining,
        compute_capability: format!("{major}.{minor}"),
        cuda_version: format!("{}.{}", list.cuda_version / 1000, list.cuda_version % 1000 / 10),
        memory_bytes: gpu.memory_bytes,
        free_bytes: gpu.free_bytes,
        used_bytes: gpu.used_bytes,
        sessions: gpu.sessions,
        utilization_percent: None,
        round_trip_ms: round_trip.as_secs_f64() * 1e3,
        multiprocessors,
        threads_per_multiprocessor: threads,
        blocks_per_multiprocessor: blocks,
        threads: threads * multiprocessors,
        blocks: blocks * multiprocessors,
        largest_block,
        suggested_block: suggested_block(threads, blocks, largest_block),
    }
}

/// Prints the GPUs of every server.
pub fn run(args: Args) -> Result<ExitCode> {
    let answers = ask_all(args.target.servers()?, rows);
    let rows = answers.answered.iter().flat_map(|(_, rows)| rows).cloned();
    if args.json {
        output::json(&serde_json::json!({ "gpus": rows.collect::<Vec<_>>(), "unreachable": answers.unreachable }))?;
    } else if !answers.answered.is_empty() {
        let heads = [
            "SERVER",
            "GPU",
            "NAME",
            "CC",
            "MEMORY",
            "FREE",
            "SESSIONS",
            "LOAD",
            "ROUND TRIP",
            "SMS",
            "THREADS (/SM)",
            "BLOCKS (/SM)",
            "BLOCK (MAX)",
        ];
        let cells = rows.map(|row| {
            [
                row.server + if row.draining { " (draining)" } else { "" },
                row.index.to_string(),
                row.name,
                row.compute_capability,
                show_bytes(row.memory_bytes),
                show_bytes(row.free_bytes),
                row.sessions.to_string(),
                row.utilization_percent.map_or("-".into(), |percent| format!("{percent}%")),
                format!("{:.2} ms", row.round_trip_ms),
                row.multiprocessors.to_string(),
                format!("{} ({})", row.threads, row.threads_per_multiprocessor),
                format!("{} ({})", row.blocks, row.blocks_per_multiprocessor),
                format!("{} ({})", row.suggested_block, row.largest_block),
            ]
        });
        output::table(heads, cells)?;
    }
    Ok(answers.conclude())
}

#[cfg(test)]
mod tests {
    use super::suggested_block;

    #[test]
    fn the_suggested_block_fills_a_multiprocessor() {
        assert_eq!(
            [(2048, 32), (1536, 16), (2048, 4), (960, 16)].map(|(t, b)| suggested_block(t, b, 1024)),
            [256, 256, 512, 192]
        );
    }
}
