//! The control request by which the ranks of one job come to one plan, before they can talk to each other.

use super::request::Request;

requests! {
    "agree" Agree -> Agreed, repeatable;
}

messages! {
    /// Proposes a decision. The first proposal on a topic becomes the decision, and all of the tenant's requests on
    /// that topic get it for the next minutes.
    pub struct Agree {
        /// What is to be decided. The server only compares topics.
        pub topic: String,
        /// This rank's proposal. The server does not read it.
        pub proposal: String,
    }

    /// The reply to [`Agree`].
    pub struct Agreed {
        /// The first proposal on the topic.
        pub decision: String,
    }
}
