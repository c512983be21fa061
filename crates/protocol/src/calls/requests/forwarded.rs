//! The request for every call that has an opcode in the table of calls.

use outboard_abi::table::Opcode;

use crate::calls::declaration::*;

/// Has the worker make one driver call, as its line in [`outboard_abi::table`] describes it.
///
/// The opcode is the request's tag. The payload is the call's inputs and the answer is its outputs, each as its bytes
/// and in the order of the arguments. The table is thus the declaration of this request's answer.
#[derive(Clone, Copy, Debug)]
pub struct Forwarded {
    /// The call's line in the table.
    pub opcode: Opcode,
}

impl Forwarded {
    /// Returns the properties that all forwarded calls have. Whether a call is work depends on its route alone: a call
    /// that takes no stream has none in its route.
    pub fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::Bytes,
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
