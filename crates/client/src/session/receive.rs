//! Acts on the worker's notices. The worker names only tickets and ids: where bytes go, and which function runs, is
//! looked up in what the client itself has recorded.

use std::sync::atomic::Ordering::*;

use outboard_link::{Closed, Frame, Reader};
use outboard_wire::frame::{self, MAX_BULK_BYTES, Malformed};
use outboard_wire::notice::Notice;

use super::{Fence, Reply};
use crate::copy::rows;
use crate::errors::{say_once, spelt};
use crate::host::mirror;
use crate::prelude::*;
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
        session.bell.sleep(None);
    }
}

pub fn open(frame: &Frame<'_>, scratch: &mut Vec<u8>) -> Result<(Notice, usize), Malformed> {
    stats::RECEIVED_BYTES.fetch_add(frame.len_bytes() as u64, Relaxed);
    frame::open(frame.len_bytes(), |offset, out| frame.read(offset, out), scratch)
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
    let (notice, mut at) = open(frame, scratch)?;
    let bulk_bytes = frame.len_bytes() - at;
    if let Notice::Data { ticket } = notice {
        let Some(&Fence::Download(side, extent)) = session.inbox.lock().fences.get(&ticket) else {
            return Err(Malformed("data for no download"));
        };
        if extent.iter().product::<u64>() != bulk_bytes as u64 {
            return Err(Malformed("a download of the wrong length"));
        }
        for row in rows(side, extent) {
            frame.read(at, row.bytes_mut(extent[0] as usize));
            at += extent[0] as usize;
        }
        return Ok(());
    }
    let start = bulk.len();
    if start + bulk_bytes > MAX_BULK_BYTES {
        return Err(Malformed("an answer is too long"));
    }
    bulk.resize(start + bulk_bytes, 0);
    frame.read(at, &mut bulk[start..]);
    if matches!(notice, Notice::More) { Ok(()) } else { act(session, notice, std::mem::take(bulk)) }
}

fn act(session: &'static Session, notice: Notice, bulk: Vec<u8>) -> Result<(), Malformed> {
    match notice {
        Notice::More | Notice::Data { .. } => {}
        Notice::Reply { ticket, result } => session.change(|inbox| {
            let result = if result == CUDA_SUCCESS { Ok(()) } else { Err(result) };
            inbox.replies.entry(ticket).and_modify(|slot| *slot = Some(Reply { result, answer: bulk }));
        }),
        Notice::Done { tickets } => session.change(|inbox| {
            for ticket in tickets {
                if let Some(Fence::Then(job)) = inbox.fences.remove(&ticket) {
                    job();
                }
            }
        }),
        Notice::Failed { context, result, refused } => {
            session.inbox.lock().contexts.get(&context).inspect(|context| context.failure.store(result, Release));
            if let Some(call) = refused {
                let (server, result) = (&session.server, spelt(result));
                say_once(format_args!(
                    "the driver at {server} refused an earlier {call} with {result}, and its context is lost; set CUDA_LAUNCH_BLOCKING=1 to get the error at the call"
                ));
            } else if result == CUDA_ERROR_ILLEGAL_ADDRESS {
                mirror::explain_fault();
            }
        }
        Notice::Output { stderr } => print(&bulk, stderr),
        Notice::Patch { address } => session.mirrors.lock().apply(address, &bulk)?,
        Notice::Busy(busy) => mirror::refresh_while(session, busy),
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
