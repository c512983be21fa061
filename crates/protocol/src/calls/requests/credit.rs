//! Requests about credit: the device memory that the server has granted a session, and from which the client pays for
//! every allocation.

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;

/// Asks for more credit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AskCredit {
    /// The device, by its number in the session.
    pub device: u32,
    /// The least that is of any use.
    pub need_bytes: u64,
    /// The most that the client wants.
    pub want_bytes: u64,
}

impl Declaration for AskCredit {
    type Answer = CreditGrant;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`AskCredit`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreditGrant {
    /// The new credit: none, or at least what was needed.
    pub granted_bytes: u64,
}

/// Gives unspent credit back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReturnCredit {
    /// The device, by its number in the session.
    pub device: u32,
    /// How much is given back.
    pub bytes: u64,
}

impl Declaration for ReturnCredit {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Asks how much more credit could be granted now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AvailableMemory {
    /// The device, by its number in the session.
    pub device: u32,
}

impl Declaration for AvailableMemory {
    type Answer = Available;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`AvailableMemory`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Available {
    /// The most that [`AskCredit`] could grant.
    pub bytes: u64,
}

/// Spends credit on memory that the driver allocates by itself, such as an array's. Such memory cannot be swapped, so
/// the server may refuse even what the credit covers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Charge {
    /// The device, by its number in the session.
    pub device: u32,
    /// How much is spent. A negative amount is a refund, for memory that has been freed.
    pub bytes: i64,
}

impl Declaration for Charge {
    type Answer = ();

    fn properties(&self) -> Properties {
        let needs = if self.bytes > 0 { Needs::ResidentMemory } else { Needs::Nothing };
        let allocates = match u64::try_from(self.bytes) {
            Ok(bytes) => Allocates::Credit { device: self.device, bytes },
            Err(_) => Allocates::Nothing,
        };
        Properties { urgency: Urgency::InOrder, needs, allocates, payload: Payload::None, stream: None }
    }
}
