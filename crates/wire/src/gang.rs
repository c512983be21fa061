//! The control request by which the ranks of one job, which cannot yet talk to each other, come to one plan.

use serde::{Deserialize, Serialize};

requests! {
    "agree" Agree -> Agreed;
}

messages! {
    /// The first proposal on a topic becomes the decision, for all of the tenant's that come in the next minutes.
    /// The server reads neither text.
    pub struct Agree {
        pub topic: String,
        pub proposal: String,
    }

    pub struct Agreed {
        pub decision: String,
    }
}
