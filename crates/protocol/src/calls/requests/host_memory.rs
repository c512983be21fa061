//! Requests about host memory that the GPU can reach.
//!
//! On one host, that memory can be the client's own pages. Otherwise the worker holds a mirror, and both ends send
//! patches for what they change; see [`shadow`](crate::calls::shadow).

use std::ops::Range;

use outboard_abi::flat;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::numbers::PatchRound;
use crate::calls::raw::Raw;

/// Lets the GPU reach a range of the session's host addresses. A mirror may also be at other addresses, if the worker
/// has nothing there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    /// The range's first address.
    pub address: u64,
    /// The range's length.
    pub len_bytes: u64,
    /// The pages that the worker puts there.
    pub pages: PinnedPages,
}

impl Declaration for Pin {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// The pages behind a worker's pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PinnedPages {
    /// The client's own pages, from the file that both ends have on one host.
    Shared,
    /// Pages of the worker's own, which patches keep in step with the client's.
    Mirrored,
    /// Pages of the worker's own, of which only the parts that [`MirrorPart`] names are kept in step.
    Private,
}

/// Starts to mirror a part of [private](PinnedPages::Private) pages, and sends the client what that part holds.
///
/// Both ends send the part's [counters last](crate::calls::shadow::ShadowCopy::with_counters_last).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MirrorPart {
    /// The first address of the pinned range.
    pub pinned: u64,
    /// The part, which begins at a page.
    pub part: Range<u64>,
}

impl Declaration for MirrorPart {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// Makes shared pages a mirror, since the client has taken a copy of them. The payload is what both held then.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unshare {
    /// The first address of the pinned range.
    pub address: u64,
}

impl Unshare {
    /// The size of the largest range for which this is allowed. It fits into one page.
    pub const MAX_BYTES: u64 = 4 << 10;
}

impl Declaration for Unshare {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::OnArrival,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::Bytes,
            stream: None,
        }
    }
}

/// Undoes a [`Pin`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unpin {
    /// The first address of the pinned range.
    pub address: u64,
}

impl Declaration for Unpin {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// Stores in a mirror what the program has changed. The payload is the patch. The call has no reply, and a patch for a
/// mirror that has gone is dropped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PatchMirror {
    /// The mirror's first address.
    pub address: u64,
}

impl Declaration for PatchMirror {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::OnArrival,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::Bytes,
            stream: None,
        }
    }
}

/// Says that all patches of a round have been sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndPatchRound {
    /// The round.
    pub round: PatchRound,
}

impl Declaration for EndPatchRound {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// Holds back the stream's later work until all patches of a round have arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitPatchRound {
    /// The round.
    pub round: PatchRound,
}

impl Declaration for AwaitPatchRound {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::PatchRound(self.round),
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Bookkeeping,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Starts to mirror pages of a managed variable, and sends the client what they hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MirrorVariable {
    /// The variable's address.
    pub variable: u64,
    /// Those of the variable's pages that no other variable's mirror has.
    pub pages: Range<u64>,
}

impl Declaration for MirrorVariable {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Gives the worker's CPU access to a mapping of host memory from `cuMemCreate`, and starts to mirror the mapping.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MirrorMapping {
    /// The mapping's first address.
    pub address: u64,
    /// The host, as the program named it to `cuMemSetAccess`.
    pub location: Raw<flat::CUmemLocation>,
}

impl Declaration for MirrorMapping {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Undoes a [`MirrorMapping`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnmirrorMapping {
    /// The mapping's first address.
    pub address: u64,
}

impl Declaration for UnmirrorMapping {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}
