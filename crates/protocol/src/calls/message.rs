//! The messages that a client sends: calls, pieces of their payloads, and messages about card mirrors.
//!
//! Every message begins with a [`Tag`]. For a call, an envelope follows that is the same for all requests, and then the
//! request's fields. So a worker can order and fail a call whose request it cannot read.

use serde::ser::SerializeTuple;
use serde::{Deserialize, Serialize, Serializer};

use super::card_mirror::CardMessage;
use super::frame::{self, Malformed};
use super::request::{Request, UnknownRequest};
use super::route::Route;
use super::tag::Tag;

/// The tag of a [`Piece`]. No request has it.
const PIECE_TAG: Tag = Tag(0);

/// The message in one frame from a client.
#[derive(Clone, Debug)]
pub enum ClientMessage {
    /// A call, which gets the next ticket. The frame's payload is the end of the call's payload.
    Call {
        /// Where the call runs.
        route: Route,
        /// What the call does.
        request: Request,
    },
    /// A piece of a call's payload. A piece gets no ticket.
    Piece(Piece),
    /// A message about card mirrors, which gets no ticket either.
    Card(CardMessage),
}

/// How a piece of a payload is sent. All forms but the last belong to the next call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Piece {
    /// The frame's payload is the piece.
    Plain {
        /// Whether the worker should put the piece in its tenant's cache.
        keep_in_cache: bool,
    },
    /// The frame's payload is the piece as an LZ4 block.
    Compressed {
        /// The piece's length before it was compressed.
        len_bytes: u32,
        /// Whether the worker should put the piece in its tenant's cache.
        keep_in_cache: bool,
    },
    /// The worker is to take the piece from its tenant's cache, and sends a
    /// [`Notice::CacheLookup`](super::Notice::CacheLookup) at once.
    FromCache {
        /// The piece's length.
        len_bytes: u32,
        /// The piece's BLAKE3 hash.
        hash: [u8; 32],
    },
    /// The frame's payload is the oldest piece that the cache turned out to lack. The piece's call and all later calls
    /// have been waiting for it.
    AfterCacheMiss,
}

/// What a worker must know of a call even if it does not know the request. These fields never change.
#[derive(Serialize, Deserialize)]
struct Envelope {
    route: Route,
    /// Whether the client expects the call's ticket to be reported as done.
    is_fence: bool,
    /// Whether the client expects the call to run ahead of parked calls.
    is_urgent: bool,
}

/// A call on its way out, for [`frame::begin`].
#[derive(Clone, Copy)]
pub struct OutgoingCall<'a> {
    /// Where the call runs.
    pub route: Route,
    /// What the call does.
    pub request: &'a Request,
}

impl Serialize for OutgoingCall<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let properties = self.request.properties();
        let envelope =
            Envelope { route: self.route, is_fence: properties.is_fence(), is_urgent: properties.is_urgent() };
        let mut message = serializer.serialize_tuple(3)?;
        message.serialize_element(&self.request.tag())?;
        message.serialize_element(&envelope)?;
        self.request.serialize_fields(&mut message)?;
        message.end()
    }
}

/// A piece on its way out, for [`frame::begin`].
#[derive(Clone, Copy)]
pub struct OutgoingPiece(pub Piece);

impl Serialize for OutgoingPiece {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (PIECE_TAG, self.0).serialize(serializer)
    }
}

/// A message about card mirrors on its way out, for [`frame::begin`].
pub struct OutgoingCardMessage<'a>(pub &'a CardMessage);

impl Serialize for OutgoingCardMessage<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (Tag::OF_CARD_MESSAGES, self.0).serialize(serializer)
    }
}

impl ClientMessage {
    /// Decodes a frame's message. A call whose request cannot be decoded becomes a [`Request::Unknown`].
    pub fn decode(mut message: &[u8]) -> Result<ClientMessage, Malformed> {
        let tag = frame::decode(&mut message)?;
        if tag == PIECE_TAG {
            return frame::decode(&mut message).map(ClientMessage::Piece);
        }
        if tag == Tag::OF_CARD_MESSAGES {
            return frame::decode(&mut message).map(ClientMessage::Card);
        }
        let Envelope { route, is_fence, is_urgent } = frame::decode(&mut message)?;
        let request = match Request::decode_fields(tag, message) {
            Some(request) => request,
            None => Request::Unknown(UnknownRequest { tag, is_fence, is_urgent }),
        };
        Ok(ClientMessage::Call { route, request })
    }
}

#[cfg(test)]
mod tests {
    use outboard_abi::table::Opcode;

    use super::*;
    use crate::calls::{ContextId, Fence, Forwarded, Release, StreamId, Unpin};

    fn route() -> Route {
        Route { context: Some(ContextId::new(0, 0)), stream: Some(StreamId::new(0, 0)), ..Route::default() }
    }

    fn encoded(request: impl Into<Request>) -> Vec<u8> {
        let mut message = Vec::new();
        frame::encode(&OutgoingCall { route: route(), request: &request.into() }, &mut message);
        message
    }

    fn decoded(message: &[u8]) -> Request {
        let Ok(ClientMessage::Call { route: received, request }) = ClientMessage::decode(message) else {
            panic!("{message:?} is no call")
        };
        assert_eq!(received, route());
        request
    }

    fn unknown(message: &[u8]) -> UnknownRequest {
        let Request::Unknown(unknown) = decoded(message) else { panic!("{message:?} is known") };
        unknown
    }

    #[test]
    fn the_envelope_is_fixed() {
        let route = [1, 0x10, 1, 0x20, 0, 0, 0, 0];
        assert_eq!(encoded(Fence), [&[0x02][..], &route, &[1, 0]].concat());
        assert_eq!(encoded(Release), [&[0x05][..], &route, &[0, 1]].concat());
        assert_eq!(encoded(Unpin { address: 7 }), [&[0x28][..], &route, &[0, 1], &[7]].concat());
    }

    #[test]
    fn known_requests_and_pieces_come_back_as_they_were() {
        assert!(matches!(decoded(&encoded(Unpin { address: 7 })), Request::Unpin(Unpin { address: 7 })));
        let forwarded = decoded(&encoded(Forwarded { opcode: Opcode::cuGraphLaunch }));
        assert!(matches!(forwarded, Request::Forwarded(Forwarded { opcode: Opcode::cuGraphLaunch })));

        let piece = Piece::Compressed { len_bytes: 9, keep_in_cache: true };
        let mut message = Vec::new();
        frame::encode(&OutgoingPiece(piece), &mut message);
        assert!(matches!(ClientMessage::decode(&message), Ok(ClientMessage::Piece(received)) if received == piece));
    }

    #[test]
    fn an_unknown_request_keeps_its_route_and_what_the_client_expects_of_it() {
        for tag in [Tag(0xff), Tag(0x7fff)] {
            let sent = UnknownRequest { tag, is_fence: true, is_urgent: false };
            let message = [encoded(Request::Unknown(sent)), b"fields of its own".into()].concat();
            assert_eq!(unknown(&message), sent);
            assert!(decoded(&message).properties().is_fence());
        }
    }

    #[test]
    fn a_known_request_with_more_or_fewer_fields_is_unknown() {
        let message = encoded(Unpin { address: 7 });
        let expected = UnknownRequest { tag: Tag(0x28), is_fence: false, is_urgent: true };
        assert_eq!(unknown(&[&message[..], &[1]].concat()), expected);
        assert_eq!(unknown(&message[..message.len() - 1]), expected);
    }

    #[test]
    fn a_call_without_a_whole_envelope_is_malformed() {
        let message = encoded(Fence);
        for len in 0..message.len() {
            assert!(ClientMessage::decode(&message[..len]).is_err(), "{len} bytes");
        }
    }
}
