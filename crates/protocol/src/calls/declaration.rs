//! What is declared about every request: the type of its answer, and the properties that decide when it may run.
//!
//! The client's ordering and the worker's admission read these properties, and keep no lists of requests. Nothing here
//! has a default, so a new request does not compile until each question has been answered for it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::numbers::{PatchRound, Ticket};

/// The declaration of one request.
pub trait Declaration: Serialize + DeserializeOwned {
    /// What the payload of the reply holds. Unless the request says otherwise, a call that fails has no answer.
    type Answer: Serialize + DeserializeOwned;

    /// Returns the request's properties, some of which may depend on its fields.
    fn properties(&self) -> Properties;
}

/// All that the ordering and the admission of calls need to know of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Properties {
    /// Whether the call keeps its place among the others.
    pub urgency: Urgency,
    /// What the call waits for in the worker, once it is next in its order.
    pub needs: Needs,
    /// The device memory that the call takes.
    pub allocates: Allocates,
    /// What the call's payload is.
    pub payload: Payload,
    /// How the call acts on the stream that its route names. `None` is for a request that has no stream.
    pub stream: Option<InStream>,
}

/// Whether a call keeps its place among the others, or runs ahead of parked calls, which may be waiting for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// The call follows the earlier calls that its route names.
    InOrder,
    /// The call runs as soon as it arrives.
    OnArrival,
    /// The call runs as soon as it has arrived and all of the session's memory is on the card, since it lets the GPU
    /// touch that memory.
    OnceResident,
    /// The call runs as soon as it has arrived and all earlier calls that are [`Urgency::OnceResident`] have run.
    AfterUrgentCalls,
}

/// What a call waits for in the worker, once it is next in its order. An urgent call waits for none of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    /// The call touches no device memory, and gives the GPU no work.
    Nothing,
    /// The call's stream must have been sent a [`Release`](super::Release).
    Release,
    /// This fence must be done.
    Fence(Ticket),
    /// This round of patches must have arrived.
    PatchRound(PatchRound),
    /// No memory may be on its way to or from the card. The call frees memory, wherever that memory is.
    SwapAtRest,
    /// As [`Needs::SwapAtRest`], and the route's context must have no work in the driver. The driver would wait for
    /// that work, which may be a host function that waits for the worker.
    IdleContext,
    /// All of the session's memory must be on the card, since the driver may look at addresses.
    ResidentMemory,
    /// As [`Needs::ResidentMemory`], and no work may be waiting for the worker, as a host node or a kernel of NCCL's
    /// does. The driver may wait for the GPU in this call.
    IndependentWork,
    /// No work may be waiting for the worker, or else the route's context must have a spare stream. The driver waits
    /// for the GPU when it has to make room for more streams.
    SpareStream,
    /// As [`Needs::ResidentMemory`], and the session must have its turn on the GPU. A call that is captured or that
    /// names no stream gives the GPU no work, and needs only the memory.
    Turn,
}

/// The device memory that a call takes. Each `device` is a number in the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocates {
    /// The call takes none.
    Nothing,
    /// The call makes a context.
    Context {
        /// The context's device.
        device: u32,
    },
    /// The call spends credit.
    Credit {
        /// The device that the credit is for.
        device: u32,
        /// How much the call spends.
        bytes: u64,
    },
    /// The driver takes an amount that nobody knows, for code or for a graph. The server may refuse the call if the
    /// client waits for it, as a client does when it is short of memory.
    UnknownAmount,
}

/// What a call's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// The call has no payload.
    None,
    /// The payload is bytes that only the request itself gives a meaning.
    Bytes,
    /// The payload is a code image, which the worker searches for calls of `printf`.
    Code,
    /// The payload is rows for the GPU to read. The worker receives them straight into pinned memory, the client
    /// bounds them apart from other payloads, and a dry run leaves them out.
    Rows,
}

/// How a call acts on its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InStream {
    /// What the call puts into the driver's stream.
    pub work: Work,
    /// Whether the call takes part in the implicit order between the legacy stream and the blocking streams.
    pub legacy_order: LegacyOrder,
    /// Whether the call is a fence.
    pub completion: Completion,
    /// What the call means for a later wait for its stream.
    pub later_waits: LaterWaits,
    /// Whether the driver can check the call without running it.
    pub dry_run: DryRun,
}

/// What a call puts into the driver's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Nothing. The call changes how the worker treats the stream, and is made even in a context that has failed.
    Bookkeeping,
    /// Nothing. The call asks about the stream, or about its capture.
    Inspection,
    /// Work that prints nothing and writes to no mirror.
    Silent,
    /// Work that may print, or write to a mirror. When it ends, the worker sends such effects to the client.
    WithEffects,
}

/// Whether a call takes part in the implicit order between the legacy stream and the blocking streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LegacyOrder {
    /// The call is ordered as CUDA orders work.
    Joins,
    /// The call is about its own stream alone.
    Bypasses,
}

/// Whether the worker reports a call's ticket in a [`Notice::Done`](super::Notice::Done), which makes the call a fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// The call is no fence.
    Unreported,
    /// The ticket is reported when the stream has finished the call, and so all its work up to there.
    ReportedAtEnd,
    /// The ticket is reported when the stream has reached the call. The call itself is still unfinished then.
    ReportedAtStart,
}

/// What a call means for a later wait for its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaterWaits {
    /// The call leaves nothing to wait for.
    Unaffected,
    /// The call's end could reveal nothing to the program: no data, no output and no fault. A wait for nothing but such
    /// calls may become a [`Barrier`](super::Barrier).
    MayBeSkipped,
    /// A wait that covers the call must really wait.
    MustWait,
}

/// Whether a call can be sent in [`Mode::DryRun`](super::Mode::DryRun).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DryRun {
    /// The worker can have the driver check the call.
    Possible,
    /// The worker would answer `CUDA_ERROR_NOT_SUPPORTED`.
    Impossible,
}

impl Properties {
    /// The properties of a call that runs as soon as it arrives, and that needs, takes and carries nothing.
    pub const ON_ARRIVAL: Properties = Properties {
        urgency: Urgency::OnArrival,
        needs: Needs::Nothing,
        allocates: Allocates::Nothing,
        payload: Payload::None,
        stream: None,
    };

    /// Whether the call runs ahead of parked calls.
    pub fn is_urgent(&self) -> bool {
        self.urgency != Urgency::InOrder
    }

    /// Whether the worker reports the call's ticket as done, unless the call is a dry run.
    pub fn is_fence(&self) -> bool {
        self.stream.is_some_and(|stream| stream.completion != Completion::Unreported)
    }

    /// Whether the driver can check the call without running it.
    pub fn has_dry_run(&self) -> bool {
        self.stream.is_some_and(|stream| stream.dry_run == DryRun::Possible)
    }
}
