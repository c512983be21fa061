//! Requests that copy memory.

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::transfer::{Side, Transfer};

/// Copies rows from the client. The payload is the rows, with no gaps between them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upload {
    /// The destination.
    pub to: Side,
    /// The size of the copy, as in [`Transfer::extent`](crate::calls::Transfer::extent).
    pub extent: [u64; 3],
    /// When the copy goes into the stream.
    pub timing: UploadTiming,
}

impl Declaration for Upload {
    type Answer = ();

    fn properties(&self) -> Properties {
        let (urgency, later_waits) = match self.timing {
            UploadTiming::InOrder => (Urgency::InOrder, LaterWaits::MayBeSkipped),
            // The hold is what later waits wait for.
            UploadTiming::AtHold => (Urgency::OnceResident, LaterWaits::Unaffected),
        };
        Properties {
            urgency,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::Rows,
            stream: Some(InStream {
                work: Work::Silent,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits,
                dry_run: DryRun::Possible,
            }),
        }
    }
}

/// When an [`Upload`] goes into its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UploadTiming {
    /// After the stream's earlier calls.
    InOrder,
    /// At the [`Hold`](super::Hold) that the stream has reached, ahead of the calls that are parked behind the hold.
    /// This is for bytes that were not ready when the program asked for the copy.
    AtHold,
}

/// Copies rows to the client. They arrive in a [`Notice::DownloadedRows`](crate::calls::Notice::DownloadedRows), before
/// the call is reported as done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Download {
    /// The source.
    pub from: Side,
    /// The size of the copy, as in [`Transfer::extent`](crate::calls::Transfer::extent).
    pub extent: [u64; 3],
}

impl Declaration for Download {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Silent,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::ReportedAtEnd,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Possible,
            }),
        }
    }
}

/// Copies between two places that the GPU can reach, of which at most one is host memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyMemory {
    /// The copy.
    pub transfer: Transfer,
}

impl Declaration for CopyMemory {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::WithEffects,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Possible,
            }),
        }
    }
}
