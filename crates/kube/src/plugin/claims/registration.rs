//! The socket in the kubelet's folder `plugins_registry`, on which the kubelet asks what the driver is.
//!
//! The kubelet sends the socket's path as the HTTP/2 `:authority`, which the `h2` crate refuses. So this module answers
//! the two calls itself. It reads no headers: `GetInfo` has an empty message, and `NotifyRegistrationStatus` has not.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use prost::Message;

use super::messages::{PluginInfo, RegistrationStatus};

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
/// The most that HTTP/2 lets a peer send in a frame unless it is allowed more, and far more than a call needs.
const MAX_BYTES: usize = 16 << 10;
/// A gRPC message starts with a flag for compression, and its length.
const MESSAGE_PREFIX_BYTES: usize = 5;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
/// The flag that ends a stream. On `SETTINGS` and `PING` the same bit acknowledges.
const END_STREAM_OR_ACK: u8 = 1;
const END_HEADERS: u8 = 4;

/// `:status: 200` and `content-type: application/grpc`, in HPACK.
const REPLY_HEADERS: &[u8] = b"\x88\x0f\x10\x10application/grpc";
/// `grpc-status: 0`, in HPACK.
const REPLY_TRAILERS: &[u8] = b"\x00\x0bgrpc-status\x010";

fn send(connection: &mut impl Write, kind: u8, flags: u8, stream: [u8; 4], payload: &[u8]) -> io::Result<()> {
    let len = (payload.len() as u32).to_be_bytes();
    connection.write_all(&[&len[1..], &[kind, flags], &stream, payload].concat())
}

fn reply(connection: &mut impl Write, stream: [u8; 4], message: &[u8]) -> io::Result<()> {
    send(connection, HEADERS, END_HEADERS, stream, REPLY_HEADERS)?;
    send(connection, DATA, 0, stream, &[&[0], &(message.len() as u32).to_be_bytes()[..], message].concat())?;
    send(connection, HEADERS, END_HEADERS | END_STREAM_OR_ACK, stream, REPLY_TRAILERS)
}

/// Answers the kubelet's calls on one connection, until that fails or closes. `notify` gets the kubelet's verdict.
pub fn answer(
    connection: &mut (impl Read + Write),
    info: &PluginInfo,
    mut notify: impl FnMut(RegistrationStatus),
) -> io::Result<()> {
    connection.read_exact(&mut [0; PREFACE_BYTES])?;
    send(connection, SETTINGS, 0, [0; 4], &[])?;
    let mut bodies = BTreeMap::<[u8; 4], Vec<u8>>::new();
    loop {
        let mut header = [0; FRAME_HEADER_BYTES];
        connection.read_exact(&mut header)?;
        let [high, middle, low, kind, flags, stream @ ..] = header;
        let len = u32::from_be_bytes([0, high, middle, low]) as usize;
        if len + bodies.values().map(Vec::len).sum::<usize>() > MAX_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut payload = vec![0; len];
        connection.read_exact(&mut payload)?;
        let has_flag = flags & END_STREAM_OR_ACK != 0;
        match kind {
            SETTINGS if !has_flag => send(connection, SETTINGS, END_STREAM_OR_ACK, stream, &[])?,
            PING if !has_flag => send(connection, PING, END_STREAM_OR_ACK, stream, &payload)?,
            DATA => bodies.entry(stream).or_default().extend(payload),
            _ => {}
        }
        if kind == DATA && has_flag {
            let body = bodies.remove(&stream).unwrap_or_default();
            match body.get(MESSAGE_PREFIX_BYTES..).unwrap_or_default() {
                [] => reply(connection, stream, &info.encode_to_vec())?,
                status => {
                    notify(RegistrationStatus::decode(status)?);
                    reply(connection, stream, &[])?;
                }
            }
        }
    }
}
