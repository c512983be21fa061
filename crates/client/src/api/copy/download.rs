//! Copies from a worker to memory that only this process can reach. The receiver puts the bytes in place as they
//! arrive.

use outboard_protocol::calls::{self, Request, Side, frame};

use crate::api::copy::sides::{Blocking, Paging, RemoteSide};
use crate::api::wait;
use crate::client::root::Client;
use crate::errors::Outcome;
use crate::hostmem::bounce;
use crate::memory::reclaim;
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::{Scope, StreamRef};
use crate::sys::rows::{self, Rows};
use crate::transport::inbox::FenceAction;

/// Returns the destination of each part, with the request that downloads it.
fn parts(from: Side, to: &Rows) -> impl Iterator<Item = (Rows, Request)> {
    rows::split_extent(to.extent(), frame::PIECE_BYTES as u64)
        .map(move |(at, extent)| (to.part(at, extent), calls::Download { from: rows::shift(from, at), extent }.into()))
}

/// Downloads rows. Only an asynchronous copy to pinned memory returns before the bytes have come.
pub fn run(
    client: &mut Client,
    stream: StreamRef,
    from: RemoteSide,
    to: &Rows,
    paging: Paging,
    blocking: Blocking,
) -> Outcome {
    let must_wait = blocking == Blocking::Yes || paging == Paging::Pageable;
    let is_certain = from.validity == Validity::Certain;
    if must_wait
        && is_certain
        && let Some(buffer) = bounce::take(client, stream.context, to.len_bytes())
    {
        let copied = buffer.download(client, stream, from.side, to);
        return copied.and(wait::until_finished(client, Scope::Stream(stream)));
    }

    // The driver's verdict comes with the real call, unless that may be parked behind a held stream.
    let mut target = stream.target();
    if !is_certain && client.queue.may_be_held(target) {
        for (_, request) in parts(from.side, to) {
            client.exchange(target.dry_run(), &request, &[])?.result?;
        }
    } else if !is_certain {
        target = target.replying();
    }
    let mut downloads = Vec::new();
    for (part, request) in parts(from.side, to) {
        downloads.push(client.queue.send_call(target, &request, &[], FenceAction::Download(part))?);
    }
    let mut verdict = Ok(());
    if target.route.wants_reply {
        for download in &downloads {
            verdict = verdict.and(client.reply_to(*download).and_then(|reply| reply.result));
        }
    }

    if must_wait {
        client.wait_for(&downloads)?;
        client.queue.work.forget_finished();
        reclaim::after_wait(client)?;
        stream.context.check()?;
    } else {
        client.queue.note_host_write(stream, to.span()?)?;
    }
    verdict
}
