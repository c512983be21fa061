//! Opens a session: client and worker agree on a range of addresses that both can reserve.

use std::time::{Duration, Instant};

use outboard_link::{Link, SHARED_FILE_BYTES};
use outboard_protocol::calls::{Hello, Notice, OutgoingCall, Route, Welcome, frame};

use super::Outbox;
use super::addresses::{candidates, claim, release};
use super::receive::{self, Receiver};
use crate::prelude::*;
use crate::threads;

/// A worker answers as soon as its driver has started, which is slow on a machine with many GPUs.
const PATIENCE: Duration = Duration::from_secs(120);

/// `None` if the worker cannot reserve the range.
fn greet(link: &mut Link, hello: Hello) -> Result<Option<Welcome>, String> {
    let (mut bytes, start) = (Vec::new(), Instant::now());
    let call = OutgoingCall { route: Route { wants_reply: true, ..Default::default() }, request: &hello.into() };
    frame::begin(&call, &mut bytes).map_err(|error| error.to_string())?;
    link.writer.send(&[&bytes]).map_err(|closed| closed.to_string())?;
    while start.elapsed() < PATIENCE {
        let Some(frame) = link.reader.try_next().map_err(|closed| closed.to_string())? else {
            link.handle.sleep(Some(Duration::from_secs(1)));
            continue;
        };
        let (notice, bulk_at) = receive::open(&frame, &mut bytes).map_err(|error| error.to_string())?;
        bytes.resize(frame.len_bytes() - bulk_at, 0);
        frame.read(bulk_at, &mut bytes);
        crate::stats::count_wait(start.elapsed(), true);
        return match notice {
            Notice::Reply { result: CUDA_SUCCESS, .. } => {
                frame::decode(&mut &bytes[..]).map(Some).map_err(|error| error.to_string())
            }
            _ => Ok(None),
        };
    }
    Err("its worker did not answer; look at the server's log".into())
}

impl Session {
    /// Gives the session and what sends its calls.
    pub fn open(number: usize, opened: outboard_pool::Session) -> Result<(&'static Session, Outbox), String> {
        let outboard_pool::Session { mut link, server } = opened;
        let fail = |cause: String| format!("cannot use the GPUs at {server}: {cause}");
        let mut sent = 0;
        for (base, device_bytes) in candidates() {
            let host_bytes = device_bytes.min(SHARED_FILE_BYTES);
            let range = base..base + device_bytes + host_bytes;
            if !claim(&range) {
                continue;
            }
            sent += 1;
            let welcome = greet(&mut link, Hello { session: number as u8, base, device_bytes, host_bytes });
            let Some(mut welcome) = welcome.inspect_err(|_| release(&range)).map_err(fail)? else {
                release(&range);
                continue;
            };
            log::debug!("session {number} is open at {server}, with addresses from {base:#x}");
            let cached = welcome.cached.take();
            let session: &'static Session = Box::leak(Box::new(Session {
                number,
                server: server.clone(),
                welcome,
                device_range: base..base + device_bytes,
                host_range: base + device_bytes..range.end,
                shared_file: link.shared_file,
                mirrors: Default::default(),
                inbox: Default::default(),
                changes: Default::default(),
                pollers: Default::default(),
                receiver: Receiver::new(link.reader).into(),
                link: link.handle,
                lost: false.into(),
                spin: outboard_base::spin::SpinPolicy::for_this_machine().awaited,
            }));
            threads::spawn("outboard-recv", move || receive::serve(session))
                .map_err(|_| fail("cannot start a thread".into()))?;
            return Ok((session, Outbox::new(session, link.writer, sent, cached)));
        }
        Err(fail(
            "no range of addresses is free at both ends; raise the server's limit on address space (ulimit -v)".into(),
        ))
    }
}
