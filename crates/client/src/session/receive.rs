//! Acts on the worker's notices. The worker names only tickets and ids: where bytes go, and which function runs, is
//! looked up in what the client itself has recorded.

use std::sync::atomic::Ordering::*;

use outboard_link::{Closed, Frame, Reader};
use outboard_protocol::calls::frame::{self, MAX_PAYLOAD_BYTES, PIECE_BYTES};
use outboard_protocol::calls::{Malformed, Notice, OutputStream, Piece, compression};

use super::{Fence, Reply};
use crate::copy::rows;
use crate::errors::{say_once, spelt};
use crate::host::mirror;
use crate::prelude::*;
use crate::threads::FEEDER;
use crate::{callback, stats};

pub struct Receiver {
    reader: Reader,
    scratch: Vec<u8>,
    bulk: Vec<u8>,
}

/// The body of the thread that receives while no caller does.
pub fn serve(session: &'static Session) {
    while session.check().is_ok() {
        session.receiver.lock().drain(session);
        session.link.sleep(None);
    }
}

pub fn open(frame: &Frame<'_>, scratch: &mut Vec<u8>) -> Result<(Notice, usize), Malformed> {
    stats::RECEIVED_BYTES.fetch_add(frame.len_bytes() as u64, Relaxed);
    let bulk_at = frame::read_message(frame.len_bytes(), |offset, out| frame.read(offset, out), scratch)?;
    Ok((frame::decode(&mut &scratch[..])?, bulk_at))
}

impl Receiver {
    pub fn new(reader: Reader) -> Receiver {
        Receiver { reader, scratch: Vec::new(), bulk: Vec::new() }
    }

    pub fn drain(&mut self, session: &'static Session) {
        // Once a wait has ended with an error, the program may have freed the memory that a download was bound for.
        while session.check().is_ok() {
            let taken = match self.reader.try_next() {
                Ok(Some(frame)) => take(session, &frame, &mut self.scratch, &mut self.bulk)
                    .map_err(|error| Closed(format!("{error}; use the same release of Outboard at both ends").into())),
                Ok(None) => return,
                Err(closed) => Err(closed),
            };
            let _ = taken.map_err(|closed| session.lose(&closed));
        }
    }
}

fn take(
    session: &'static Session,
    frame: &Frame<'_>,
    scratch: &mut Vec<u8>,
    bulk: &mut Vec<u8>,
) -> Result<(), Malformed> {
    let (notice, at) = open(frame, scratch)?;
    let (sent_bytes, start) = (frame.len_bytes() - at, bulk.len());
    if let (Notice::DownloadedRows { ticket }, 0) = (&notice, start) {
        return deliver(session, ticket.0, sent_bytes, |offset, row| frame.read(at + offset, row));
    }
    let len_bytes = if let Notice::CompressedPiece { len_bytes } = notice { len_bytes as usize } else { sent_bytes };
    if len_bytes > PIECE_BYTES || start + len_bytes > MAX_PAYLOAD_BYTES {
        return Err(Malformed("an answer is too long"));
    }
    bulk.resize(start + len_bytes, 0);
    if let Notice::CompressedPiece { .. } = notice {
        scratch.resize(sent_bytes, 0);
        frame.read(at, scratch);
        return compression::decompress(scratch, &mut bulk[start..]);
    }
    frame.read(at, &mut bulk[start..]);
    if matches!(notice, Notice::Piece) { Ok(()) } else { act(session, notice, std::mem::take(bulk)) }
}

/// Puts a download's rows in place. `read` fills a row from an offset in the bytes that came.
fn deliver(session: &Session, ticket: u64, len_bytes: usize, read: impl Fn(usize, &mut [u8])) -> Result<(), Malformed> {
    let Some(&Fence::Download(side, extent)) = session.inbox.lock().fences.get(&ticket) else {
        return Err(Malformed("data for no download"));
    };
    if extent.iter().product::<u64>() != len_bytes as u64 {
        return Err(Malformed("a download of the wrong length"));
    }
    let row_bytes = extent[0] as usize;
    rows(side, extent).enumerate().for_each(|(index, row)| read(index * row_bytes, row.bytes_mut(row_bytes)));
    Ok(())
}

fn act(session: &'static Session, notice: Notice, bulk: Vec<u8>) -> Result<(), Malformed> {
    match notice {
        Notice::Piece | Notice::CompressedPiece { .. } => {}
        Notice::DownloadedRows { ticket } => {
            deliver(session, ticket.0, bulk.len(), |at, row| row.copy_from_slice(&bulk[at..][..row.len()]))?
        }
        Notice::CacheLookup { found } => session.change(|inbox| {
            let Some(piece) = inbox.offered.pop_front() else { return };
            inbox.offered_bytes -= piece.len();
            inbox.wake(super::ROOM_TO_OFFER);
            if !found {
                FEEDER.post(move || {
                    _ = lock().and_then(|mut client| {
                        client.outboxes[session.number].send_piece(Piece::AfterCacheMiss, &piece)
                    })
                });
            }
        }),
        Notice::Reply { ticket: calls::Ticket(ticket), result } => session.change(|inbox| {
            let result = if result == CUDA_SUCCESS { Ok(()) } else { Err(result) };
            inbox.replies.entry(ticket).and_modify(|slot| *slot = Some(Reply { result, answer: bulk }));
            inbox.wake(ticket);
        }),
        Notice::Done { tickets } => session.change(|inbox| {
            for calls::Ticket(ticket) in tickets {
                if let Some(Fence::Then(job)) = inbox.fences.remove(&ticket) {
                    job();
                }
                inbox.wake(ticket);
            }
        }),
        Notice::ContextFailed { context, result, refused } => {
            session
                .inbox
                .lock()
                .contexts
                .get(&Id::of(context))
                .inspect(|context| context.failure.store(result, Release));
            if let Some(call) = refused.map(Request::name_of) {
                let (server, result) = (&session.server, spelt(result));
                say_once(format_args!(
                    "the driver at {server} refused an earlier {call} with {result}, and its context is lost; set CUDA_LAUNCH_BLOCKING=1 to get the error at the call"
                ));
            } else if result == CUDA_ERROR_ILLEGAL_ADDRESS {
                mirror::explain_fault();
            }
        }
        Notice::Unsupported { tag } => {
            let (call, server) = (Request::name_of(tag), &session.server);
            say_once(format_args!("{call} is not supported by the server at {server}; upgrade Outboard there"));
        }
        Notice::Output(stream) => print(&bulk, stream == OutputStream::Stderr),
        Notice::PatchMirror { address } => session.mirrors.lock().apply(address, &bulk)?,
        Notice::GpuActivity { is_busy } => mirror::refresh_while(session, is_busy),
        Notice::HostNode { callback, run } => callback::run_host_node(session, callback, run),
        Notice::Destructor { callback } => callback::run_destructor(callback),
    }
    Ok(())
}

/// Through the C library's streams, so that it falls into order with what the program prints.
fn print(text: &[u8], to_stderr: bool) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        static stderr: *mut libc::FILE;
    }
    // SAFETY: the C library's own streams, and a buffer of the length given.
    unsafe {
        let stream = if to_stderr { stderr } else { stdout };
        libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
        libc::fflush(stream);
    }
}
