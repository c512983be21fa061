//! How an attempt to park a session can end.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a worker has made of the order to park.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ParkOutcome {
    /// All memory that can be swapped is off the cards, and stays off until the worker asks to return.
    Parked {
        /// Why the contexts are still on the cards, if they are.
        contexts_stay: Option<ContextsStay>,
    },
    /// The session goes on, since its work has not finished.
    KernelGoesOn,
    /// The session goes on, since the host gave no memory.
    NoHostMemory,
}

/// Why a parked session keeps its contexts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContextsStay {
    /// Another process may be using its memory or its events.
    SharedMemory,
    /// It has allocations that the driver has made in host memory.
    HostAllocations,
    /// One of its graphs stands at a host node.
    HostNode,
    /// The driver has refused.
    Driver,
}

impl fmt::Display for ContextsStay {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            ContextsStay::SharedMemory => "it shares memory or events with another process, or maps a sparse array",
            ContextsStay::HostAllocations => "the driver cannot restore the host memory that it has allocated for it",
            ContextsStay::HostNode => "one of its graphs is waiting for its program",
            ContextsStay::Driver => {
                "the driver cannot save it: it has __managed__ variables or uses MPS, or the driver is before 570"
            }
        })
    }
}
