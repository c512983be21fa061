//! Copies in graphs, which read and write host memory at every launch.
//!
//! Pinned memory is exposed to the GPU. Other host memory is copied by a host node, through a pinned buffer.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, MemoryRef, Side, Transfer};

use crate::api::copy::sides::{self, Reachable};
use crate::api::host_function;
use crate::client::root::Client;
use crate::errors::{Outcome, refuse};
use crate::hostmem::callbacks::Callback;
use crate::hostmem::exposure;
use crate::hostmem::graph_buffers::{self, GraphBuffer};
use crate::memory::graph_holdings::Holder;
use crate::process::context::Context;
use crate::queue::stream_ref::StreamRef;
use crate::sys::rows::{RowCopy, Rows};

/// A copy as a graph can hold it: the worker's part, and what this process must copy before and after that.
#[derive(Default)]
pub struct GraphCopy {
    /// The client's copy before the worker's.
    pub before: Option<RowCopy>,
    /// The worker's copy.
    pub in_worker: Option<Transfer>,
    /// The client's copy after the worker's.
    pub after: Option<RowCopy>,
    /// The pinned memory between the two.
    pub buffer: Option<GraphBuffer>,
}

/// Splits a copy into the steps that a graph can hold.
pub fn split(client: &mut Client, context: &'static Context, copy: &RowCopy) -> Outcome<GraphCopy> {
    let extent = copy.from.extent();
    let reads_host = sides::find(client, &copy.from, context)?.is_on_host(&copy.from, &client.host.regions);
    let writes_host = sides::find(client, &copy.to, context)?.is_on_host(&copy.to, &client.host.regions);
    let local = sides::at_host_addresses(&client.host.regions, copy)?;
    // NVIDIA's driver makes a graph's copy within host memory inside the launch call, which would block the worker.
    if reads_host && writes_host {
        return Ok(GraphCopy { before: Some(local), ..Default::default() });
    }

    let from = expose_and_find(client, &copy.from, context)?;
    let to = expose_and_find(client, &copy.to, context)?;
    let peer_bits = sides::peer_bits(&client.allocations, copy, context);
    client.queue.work.note_peer_access(context.id, peer_bits);
    let mut steps = GraphCopy::default();
    let (from, to) = match (from, to) {
        (Some(from), Some(to)) => (from, to),
        (Some(from), None) => {
            let buffer = steps.buffer.insert(graph_buffers::for_copy(client, context, local.transfer())?);
            steps.after = Some(RowCopy { from: buffer.rows.clone(), to: local.to });
            (from, buffer.rows.side())
        }
        (None, Some(to)) => {
            let buffer = steps.buffer.insert(graph_buffers::for_copy(client, context, local.transfer())?);
            steps.before = Some(RowCopy { from: local.from, to: buffer.rows.clone() });
            (buffer.rows.side(), to)
        }
        (None, None) => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    steps.in_worker = Some(Transfer { from, to, extent });
    Ok(steps)
}

/// Exposes a side if it is pinned memory. Returns the side as the worker knows it, unless only the client can reach it.
fn expose_and_find(client: &mut Client, rows: &Rows, context: &'static Context) -> Outcome<Option<Side>> {
    if let MemoryRef::Device(address) | MemoryRef::Host(address) = rows.side().base {
        exposure::expose(client, context.session, address)?;
    }
    match sides::find(client, rows, context)? {
        foreign if foreign.is_foreign_to(context) => refuse("a graph across servers"),
        Reachable::ByWorker(remote) => Ok(Some(remote.side)),
        Reachable::ByClient(_) => Ok(None),
    }
}

/// Records a copy in a stream's capture.
pub fn capture(client: &mut Client, stream: StreamRef, copy: &RowCopy) -> Outcome {
    let GraphCopy { before, in_worker, after, buffer } = split(client, stream.context, copy)?;
    // Splitting may have waited, and the capture may have ended meanwhile.
    client.captures.of(stream)?;
    if let Some((capture, buffer)) = stream.capture_id().zip(buffer) {
        client.holdings.entry(Holder::Capture(capture)).buffers.entry(None).or_default().push(buffer);
    }
    if let Some(before) = before {
        host_function::enqueue(client, stream, Callback::Copy(before))?;
    }
    if let Some(transfer) = in_worker {
        client.queue.send(stream.target(), calls::CopyMemory { transfer })?;
    }
    if let Some(after) = after {
        host_function::enqueue(client, stream, Callback::Copy(after))?;
    }
    Ok(())
}
