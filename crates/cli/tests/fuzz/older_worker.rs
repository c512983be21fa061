//! Makes the real worker look to the real client like that of an older release, which lacks one request.
//!
//! A relay stands between the two. It gives that request a tag which the worker does not know, and puts the true tag
//! back into the worker's complaint. The two ends share no memory, so the program must not use pinned memory.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use outboard_link::{Link, LinkHandle, Reader, Writer, receive_with_descriptors, send_with_descriptors};
use outboard_protocol::calls::{Notice, Tag, frame};

use crate::calls::encoded;
use crate::world::{PATIENCE, Server};

const UNUSED_TAG: Tag = Tag(0x7fff);

/// The relay. Its threads end with the tests.
pub struct OlderWorker {
    /// What a program connects to.
    pub address: String,
}

impl OlderWorker {
    pub fn lacking(tag: Tag, server: &Server) -> OlderWorker {
        let path = format!("{}/lacking-{}.sock", server.state, tag.0);
        let listener = UnixListener::bind(&path).unwrap();
        let server_path = server.unix.strip_prefix("unix:").unwrap().to_owned();
        thread::spawn(move || {
            for client in listener.incoming() {
                relay_control(client.unwrap(), UnixStream::connect(&server_path).unwrap(), tag);
            }
        });
        OlderWorker { address: format!("unix:{path}") }
    }
}

/// Passes a control connection on as it is, but stands in for the socket of each session that the server opens.
fn relay_control(client: UnixStream, server: UnixStream, lacking: Tag) {
    let mut from_client = client.try_clone().unwrap();
    let mut to_server = server.try_clone().unwrap();
    thread::spawn(move || {
        let _ = io::copy(&mut from_client, &mut to_server);
        let _ = to_server.shutdown(Shutdown::Both);
    });
    thread::spawn(move || {
        let mut bytes = [0; 4096];
        let mut sockets = Vec::new();
        while let Ok(len_bytes @ 1..) = receive_with_descriptors(&server, &mut bytes, &mut sockets) {
            let stand_ins = Vec::from_iter(sockets.drain(..).map(|socket| relay_session(socket, lacking)));
            let stand_ins = Vec::from_iter(stand_ins.iter().map(AsFd::as_fd));
            let _ = send_with_descriptors(&client, &bytes[..len_bytes], &stand_ins);
        }
    });
}

/// Returns the socket that the client gets in place of the worker's.
fn relay_session(to_worker: OwnedFd, lacking: Tag) -> UnixStream {
    let (to_client, stand_in) = UnixStream::pair().unwrap();
    let client = Link::shared_memory_worker(to_client.into()).unwrap();
    let worker = Link::shared_memory_client(to_worker, PATIENCE).unwrap();
    let call = Rewrite { from: encoded(&lacking), to: encoded(&UNUSED_TAG) };
    let complaint = Rewrite {
        from: encoded(&Notice::Unsupported { tag: UNUSED_TAG }),
        to: encoded(&Notice::Unsupported { tag: lacking }),
    };
    thread::spawn(move || relay_frames(client.reader, client.handle, worker.writer, call));
    thread::spawn(move || relay_frames(worker.reader, worker.handle, client.writer, complaint));
    stand_in
}

/// A change to the start of a message.
struct Rewrite {
    from: Vec<u8>,
    to: Vec<u8>,
}

fn relay_frames(mut reader: Reader, handle: LinkHandle, mut writer: Writer, rewrite: Rewrite) {
    while let Ok(next) = reader.try_next() {
        let Some(frame) = next else {
            handle.sleep(None);
            continue;
        };
        let mut message = Vec::new();
        let payload_at = frame::read_message(frame.len_bytes(), |at, out| frame.read(at, out), &mut message).unwrap();
        let mut payload = vec![0; frame.len_bytes() - payload_at];
        frame.read(payload_at, &mut payload);
        if let Some(rest) = message.strip_prefix(&rewrite.from[..]) {
            message = [&rewrite.to, rest].concat();
        }
        let _ = writer.send(&[&(message.len() as u32).to_le_bytes(), &message, &payload]);
    }
}
