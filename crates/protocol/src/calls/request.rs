//! The list of all requests, with the tag of each.

use outboard_abi::table::Opcode;
use serde::de::DeserializeOwned;
use serde::ser::SerializeTuple;

use super::declaration::*;
use super::frame;
use super::requests::*;
use super::tag::Tag;

/// Defines `Request` from the list of tags and structs.
macro_rules! requests {
    ($($tag:literal => $name:ident,)*) => {
        /// Any request.
        #[derive(Clone, Debug)]
        pub enum Request {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
            /// A driver call from the table of calls.
            Forwarded(Forwarded),
            /// A request that this build does not know.
            Unknown(UnknownRequest),
        }

        $(impl From<$name> for Request {
            fn from(request: $name) -> Request {
                Request::$name(request)
            }
        })*

        impl Request {
            /// Returns what the request declares of itself.
            #[inline]
            pub fn properties(&self) -> Properties {
                match self {
                    $(Request::$name(request) => request.properties(),)*
                    Request::Forwarded(request) => request.properties(),
                    Request::Unknown(request) => request.properties(),
                }
            }

            /// Returns the number by which the request is known on the wire.
            pub fn tag(&self) -> Tag {
                match self {
                    $(Request::$name(_) => Tag($tag),)*
                    Request::Forwarded(request) => Tag(request.opcode as u16),
                    Request::Unknown(request) => request.tag,
                }
            }

            /// Returns the name behind a tag: that of the driver's function for an opcode, and else the request's.
            pub fn name_of(tag: Tag) -> String {
                let name = match tag.0 {
                    $($tag => Some(stringify!($name)),)*
                    number => Opcode::from_number(number).map(Opcode::name),
                };
                name.map_or_else(|| format!("call {:#x}", tag.0), String::from)
            }

            /// Appends the request's own fields to a message.
            pub(super) fn serialize_fields<M: SerializeTuple>(&self, message: &mut M) -> Result<(), M::Error> {
                match self {
                    $(Request::$name(request) => message.serialize_element(request),)*
                    Request::Forwarded(_) | Request::Unknown(_) => message.serialize_element(&()),
                }
            }

            /// Decodes a request from its tag and its fields, if this build knows it.
            #[deny(unreachable_patterns, reason = "no two requests may have one tag")]
            pub(super) fn decode_fields(tag: Tag, fields: &[u8]) -> Option<Request> {
                match tag.0 {
                    $($tag => decode_exactly(fields).map(Request::$name),)*
                    number if fields.is_empty() => Some(Forwarded { opcode: Opcode::from_number(number)? }.into()),
                    _ => None,
                }
            }
        }

        const _: () = {
            $(assert!(0 < $tag && $tag < Tag::OF_CARD_MESSAGES.0, "the tag belongs to other messages");)*
        };
    };
}

// A tag is never reused, and a request's fields never change: a request that needs others is a new request.
requests! {
    0x01 => Hello,

    0x02 => Fence,
    0x03 => OrderedFence,
    0x04 => Hold,
    0x05 => Release,
    0x06 => Barrier,
    0x07 => AwaitFence,

    0x08 => CreateContext,
    0x09 => DestroyContext,
    0x0a => SplitResourceByCount,
    0x0b => SplitResource,
    0x0c => DescribeResources,

    0x0d => CreateStream,
    0x0e => DestroyStream,
    0x0f => QueryStream,
    0x10 => MemoryOperations,

    0x11 => RecordEvent,
    0x12 => QueryEvent,
    0x13 => ElapsedTime,

    0x14 => AskCredit,
    0x15 => ReturnCredit,
    0x16 => AvailableMemory,
    0x17 => Charge,

    0x18 => CreateChunks,
    0x19 => ReleaseChunks,
    0x1a => LocateAddress,
    0x1b => CreateMemory,
    0x1c => ReleaseMemory,
    0x1d => MapMemory,
    0x1e => UnmapMemory,
    0x1f => SetAccess,

    0x20 => ExportIpc,
    0x21 => WithdrawExport,
    0x22 => ImportChunks,
    0x23 => ImportMemory,
    0x24 => CreateSharedEvent,
    0x25 => WaitSharedEvent,
    0x26 => DestroySharedEvent,

    0x27 => Pin,
    0x28 => Unpin,
    0x29 => PatchMirror,
    0x2a => EndPatchRound,
    0x2b => AwaitPatchRound,
    0x2c => MirrorVariable,
    0x2d => MirrorMapping,
    0x2e => UnmirrorMapping,

    0x2f => Upload,
    0x30 => Download,
    0x31 => CopyMemory,

    0x32 => LoadCode,
    0x33 => UnloadCode,
    0x34 => ListKernels,
    0x35 => CheckKernel,
    0x36 => FindFunction,
    0x37 => LoadKernels,
    0x38 => FindGlobal,
    0x39 => FindReference,

    0x3a => CreateLinker,
    0x3b => AddToLinker,
    0x3c => CompleteLinker,
    0x3d => DestroyLinker,

    0x3e => Launch,
    0x3f => ClusterOccupancy,

    0x40 => CreateTexture,
    0x41 => CreateSurface,
    0x42 => MapArrays,

    0x43 => EncodeTensorMap,

    0x44 => BeginCapture,
    0x45 => EndCapture,
    0x46 => GetCapturePoint,
    0x47 => UpdateCapture,

    0x48 => AddNode,
    0x49 => SetNodeParams,
    0x4a => GetNodeParams,
    0x4b => FindOutermostOwner,
    0x4c => ListNodes,
    0x4d => ChangeEdges,
    0x4e => PrintGraph,

    0x4f => Instantiate,
    0x50 => UpdateExec,
    0x51 => GetDeviceHandle,

    0x52 => HostFunction,
    0x53 => HostNodeDone,
    0x54 => CreateUserObject,

    0x55 => OpenCardMirror,
    0x56 => MakeRoom,
    0x57 => UploadedToMirror,
    0x58 => Unshare,
    0x59 => AwaitCardWrites,

    0x5a => SyncClock,
    0x5b => TimeNextCall,

    0x5c => MirrorPart,
    0x5d => OpenPeer,
    0x5e => PassMessage,
    0x5f => ClosePeer,
}

impl From<Forwarded> for Request {
    fn from(request: Forwarded) -> Request {
        Request::Forwarded(request)
    }
}

impl Request {
    /// Returns the request's name, as [`Request::name_of`] gives it.
    pub fn name(&self) -> String {
        Request::name_of(self.tag())
    }

    /// Whether a [`TimeNextCall`] may come before the request.
    pub fn can_be_timed(&self) -> bool {
        use Request::*;
        matches!(self, Launch(_) | Upload(_) | Download(_) | CopyMemory(_) | Forwarded(_))
    }
}

/// Decodes a value that must take all of `bytes`. A field that was left unread could have changed the call's meaning.
fn decode_exactly<T: DeserializeOwned>(mut bytes: &[u8]) -> Option<T> {
    let value = frame::decode(&mut bytes).ok()?;
    bytes.is_empty().then_some(value)
}

/// What a worker knows of a request that it cannot decode: its tag is new, or its fields hold something new.
///
/// The call keeps its ticket and its place in the order, and then fails with `CUDA_ERROR_NOT_SUPPORTED` as a call that
/// the driver refuses would. If the call is a fence, it is reported when its stream's earlier work is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownRequest {
    /// The request's tag.
    pub tag: Tag,
    /// Whether the client expects the call's ticket to be reported as done.
    pub is_fence: bool,
    /// Whether the client expects the call to run ahead of parked calls.
    pub is_urgent: bool,
}

impl UnknownRequest {
    fn properties(&self) -> Properties {
        let urgency = if self.is_urgent { Urgency::OnArrival } else { Urgency::InOrder };
        let completion = if self.is_fence { Completion::ReportedAtEnd } else { Completion::Unreported };
        Properties {
            urgency,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::Bytes,
            stream: Some(InStream {
                work: Work::Bookkeeping,
                legacy_order: LegacyOrder::Joins,
                completion,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_keep_their_meaning() {
        let released = "\
            Hello Fence OrderedFence Hold Release Barrier AwaitFence CreateContext DestroyContext \
            SplitResourceByCount SplitResource DescribeResources CreateStream DestroyStream QueryStream \
            MemoryOperations RecordEvent QueryEvent ElapsedTime AskCredit ReturnCredit AvailableMemory Charge \
            CreateChunks ReleaseChunks LocateAddress CreateMemory ReleaseMemory MapMemory UnmapMemory SetAccess \
            ExportIpc WithdrawExport ImportChunks ImportMemory CreateSharedEvent WaitSharedEvent DestroySharedEvent \
            Pin Unpin PatchMirror EndPatchRound AwaitPatchRound MirrorVariable MirrorMapping UnmirrorMapping Upload \
            Download CopyMemory LoadCode UnloadCode ListKernels CheckKernel FindFunction LoadKernels FindGlobal \
            FindReference CreateLinker AddToLinker CompleteLinker DestroyLinker Launch ClusterOccupancy \
            CreateTexture CreateSurface MapArrays EncodeTensorMap BeginCapture EndCapture GetCapturePoint \
            UpdateCapture AddNode SetNodeParams GetNodeParams FindOutermostOwner ListNodes ChangeEdges PrintGraph \
            Instantiate UpdateExec GetDeviceHandle HostFunction HostNodeDone CreateUserObject OpenCardMirror \
            MakeRoom UploadedToMirror Unshare AwaitCardWrites SyncClock TimeNextCall MirrorPart OpenPeer PassMessage \
            ClosePeer";
        for (number, name) in (1..).zip(released.split(' ')) {
            assert_eq!(Request::name_of(Tag(number)), name);
        }
    }

    #[test]
    fn an_opcode_has_the_name_of_its_driver_function() {
        assert_eq!(Request::name_of(Tag(0x202)), "cuCtxSetLimit");
        assert_eq!(Request::name_of(Tag(0x7fff)), "call 0x7fff");
    }
}
