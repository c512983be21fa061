//! Chooses the way that a copy takes.

use outboard_abi::cuda::*;
use outboard_pool::trace::WorkKind;
use outboard_protocol::calls::{self, ContextId, MemoryRef, Transfer};

use crate::api::copy::sides::{self, Blocking, Paging, Reachable, RemoteSide};
use crate::api::copy::{download, in_graph, upload};
use crate::api::wait;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::hostmem::regions::{GpuAccess, Region};
use crate::hostmem::{patches, peer_copy};
use crate::objects::streams::StreamHandle;
use crate::objects::{events, stream_life};
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::{Scope, StreamRef};
use crate::queue::{tracing, waits};
use crate::sys::rows::{RowCopy, Rows};
use crate::threads::SENDER_THREAD;

/// Up to this much pageable memory is copied aside, so that its caller need not wait for the stream.
const MAX_SET_ASIDE_BYTES: u64 = 4 << 20;
/// A copy between servers that passes through this process does so in parts of this size.
const RELAY_BYTES: u64 = 16 << 20;

/// Does the work of every call that copies. With no stream, the copy blocks, and is ordered in the default stream.
pub fn run(copy: &RowCopy, handle: Option<StreamHandle>) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, handle.unwrap_or(StreamHandle::DEFAULT))?;
    in_stream(client, stream, copy, if handle.is_none() { Blocking::Yes } else { Blocking::No })
}

/// Makes a blocking copy that is ordered with the legacy streams of two contexts, before and after.
pub fn between_contexts(copy: &RowCopy, contexts: [Option<ContextId>; 2]) -> Outcome {
    let client = &mut lock()?;
    let own = stream_life::resolve_for_work(client, StreamHandle::DEFAULT)?;
    let mut others = Vec::new();
    for context in contexts {
        let context = client.contexts.resolve(context)?;
        if context.id != own.context.id && context.usable().is_ok() {
            others.push(client.streams.legacy_of(context)?);
        }
    }
    others.iter().try_for_each(|other| events::order_streams(client, *other, own))?;
    in_stream(client, own, copy, Blocking::Yes)?;
    others.iter().try_for_each(|other| events::order_streams(client, own, *other))
}

/// Makes one copy of a batch, or another that says when its source may be read. The legacy stream is not allowed.
pub fn with_source_order(copy: &RowCopy, order: CUmemcpySrcAccessOrder, handle: StreamHandle) -> Outcome {
    require(!stream_life::resolve(&mut lock()?, handle)?.is_legacy())?;
    run(copy, Some(handle))?;
    require((CU_MEMCPY_SRC_ACCESS_ORDER_STREAM..=CU_MEMCPY_SRC_ACCESS_ORDER_ANY).contains(&order))?;
    // An ordinary copy suits every order, unless its source is pinned and is valid only during the call.
    if order == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL
        && let MemoryRef::Host(source) = copy.from.side().base
    {
        let is_pinned = lock()?.host.regions.contains(source);
        if is_pinned {
            wait::synchronize_stream(handle)?;
        }
    }
    Ok(())
}

fn in_stream(client: &mut Client, stream: StreamRef, copy: &RowCopy, blocking: Blocking) -> Outcome {
    let context = stream.context;
    let extent = copy.from.extent();
    if extent.contains(&0) {
        return Ok(());
    }
    if stream.is_captured() {
        return match blocking {
            Blocking::Yes => client.captures.forbid_in_stream(stream),
            Blocking::No => in_graph::capture(client, stream, copy),
        };
    }
    let is_unexposed = |rows| region_of(client, rows).is_some_and(|region| region.access == GpuAccess::None);
    if is_unexposed(&copy.from) || is_unexposed(&copy.to) {
        patches::finish_rounds(client, context.session)?;
    }
    let from = sides::find(client, &copy.from, context)?;
    let to = sides::find(client, &copy.to, context)?;
    if sides::peer_bits(&client.allocations, copy, context) != 0 {
        client.queue.work.note_peer_copy(stream.id);
    }
    let reads_host = from.is_on_host(&copy.from, &client.host.regions);
    let writes_host = to.is_on_host(&copy.to, &client.host.regions);
    let local = sides::at_host_addresses(&client.host.regions, copy)?;

    let _traced = tracing::begin(stream, || {
        Some(WorkKind::Copy {
            from: sides::kind_of(client, copy.from.side().base, from, context),
            to: sides::kind_of(client, copy.to.side().base, to, context),
            bytes: copy.from.len_bytes(),
            is_async: blocking == Blocking::No,
        })
    });

    let is_paged = |rows| region_of(client, rows).is_some_and(|region| region.is_paged);
    let reads_paged = is_paged(&copy.from);
    let writes_paged = is_paged(&copy.to);

    match (from, to) {
        // Paged memory is mostly on the card, so its copies are made there.
        _ if reads_host && writes_host && !reads_paged && !writes_paged => within_host(client, stream, local, blocking),
        _ if from.is_foreign_to(context) || to.is_foreign_to(context) => relay(client, stream, copy, from, to),
        (Reachable::ByClient(paging), Reachable::ByWorker(to)) if writes_paged => {
            upload_to_mirror(client, stream, &local.from, paging, to, blocking)
        }
        (Reachable::ByClient(paging), Reachable::ByWorker(to)) => {
            upload::run(client, stream, &local.from, paging, to, blocking)
        }
        (Reachable::ByWorker(from), Reachable::ByClient(paging)) => {
            if reads_paged {
                patches::sync_before(client, stream)?;
            }
            download::run(client, stream, from, &local.to, paging, blocking)
        }
        (Reachable::ByWorker(_), Reachable::ByWorker(to))
            if !writes_host && upload::is_better_sent(client, stream, &copy.from) =>
        {
            upload::run(client, stream, &local.from, Paging::Pinned, to, blocking)
        }
        (Reachable::ByWorker(from), Reachable::ByWorker(to)) => {
            let touches_host = reads_host || writes_host;
            if touches_host {
                patches::sync_before(client, stream)?;
            }
            let request = calls::CopyMemory { transfer: Transfer { from: from.side, to: to.side, extent } };
            let validity = if from.validity == Validity::Certain { to.validity } else { Validity::Uncertain };
            client.submit(stream.target(), &request.into(), &[], validity)?;
            if blocking == Blocking::Yes && (touches_host || client.allocations.wants_sync_memops()) {
                wait::until_finished(client, Scope::Stream(stream))?;
            }
            Ok(())
        }
        (Reachable::ByClient(_), Reachable::ByClient(_)) => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Uploads rows to a card mirror, whose held blocks must follow at the next wait.
fn upload_to_mirror(
    client: &mut Client,
    stream: StreamRef,
    from: &Rows,
    paging: Paging,
    to: RemoteSide,
    blocking: Blocking,
) -> Outcome {
    patches::sync_before(client, stream)?;
    // Other threads run between the upload's parts, and must not take the stream for one that only uploads.
    client.queue.send(stream.target(), calls::UploadedToMirror)?;
    upload::run(client, stream, from, paging, to, Blocking::No)?;
    client.queue.send(stream.target(), calls::UploadedToMirror)?;
    if blocking == Blocking::Yes { wait::until_finished(client, Scope::Stream(stream)) } else { Ok(()) }
}

/// Returns the region of host memory in which some rows start.
fn region_of<'a>(client: &'a Client, rows: &Rows) -> Option<&'a Region> {
    client.host.regions.find(rows.span().ok()?.start).map(|(region, _)| region)
}

/// Copies between two places that this process can reach.
///
/// NVIDIA's driver waits for the stream in such a copy, unless one side is managed memory and the other can be left to
/// the stream.
fn within_host(client: &mut Client, stream: StreamRef, mut copy: RowCopy, blocking: Blocking) -> Outcome {
    let source = region_of(client, &copy.from);
    let destination = region_of(client, &copy.to);
    let is_managed = [source, destination].into_iter().flatten().any(Region::is_managed);
    let aside_bytes = if source.is_none() { copy.from.len_bytes() } else { 0 };
    let can_be_left =
        blocking == Blocking::No && is_managed && destination.is_some() && aside_bytes <= MAX_SET_ASIDE_BYTES;
    if !can_be_left || client.queue.find_busy(Scope::BeforeNext(stream)).is_empty() {
        wait::until_finished(client, Scope::BeforeNext(stream))?;
        client.unlocked(|| copy.run_on_cpu());
        return Ok(());
    }

    if aside_bytes > 0 {
        waits::wait_for_upload_room(client, stream.id, None)?;
        let aside = Rows::zeroed(copy.from.extent());
        RowCopy { from: copy.from, to: aside.clone() }.run_on_cpu();
        copy.from = aside;
    }
    patches::run_in_stream(client, stream, &SENDER_THREAD, copy.to.span()?, move || {
        if stream.context.check().is_ok() {
            copy.run_on_cpu();
        }
    })?;
    client.queue.count_upload(stream, aside_bytes as usize)
}

/// Makes a copy that involves another server than its stream's, and waits for it.
fn relay(client: &mut Client, stream: StreamRef, copy: &RowCopy, from: Reachable, to: Reachable) -> Outcome {
    wait::until_finished(client, Scope::BeforeNext(stream))?;
    let stream_for = |side| match side {
        Reachable::ByWorker(remote) if remote.context.id != stream.context.id => {
            client.streams.legacy_of(remote.context)
        }
        _ => Ok(stream),
    };
    let streams = [stream_for(from)?, stream_for(to)?];
    let is_on_gpus =
        !from.is_on_host(&copy.from, &client.host.regions) && !to.is_on_host(&copy.to, &client.host.regions);
    if let (Reachable::ByWorker(from), Reachable::ByWorker(to)) = (from, to)
        && is_on_gpus
        && streams[0].session().number != streams[1].session().number
        && copy.from.len_bytes() >= peer_copy::MIN_BYTES
        && peer_copy::run(client, Transfer { from: from.side, to: to.side, extent: copy.from.extent() }, streams)
    {
        return Ok(());
    }
    for part in copy.parts(RELAY_BYTES) {
        let buffer = Rows::zeroed(part.from.extent());
        let steps = [RowCopy { from: part.from, to: buffer.clone() }, RowCopy { from: buffer, to: part.to }];
        for (step, stream) in steps.iter().zip(streams) {
            in_stream(client, stream, step, Blocking::Yes)?;
            wait::until_finished(client, Scope::Stream(stream))?;
        }
    }
    Ok(())
}
