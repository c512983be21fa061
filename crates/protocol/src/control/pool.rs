//! Control requests that make several servers one pool.
//!
//! One server is the *head*. Each other *member* dials it, and shows an invitation or its own secret in place of a
//! token. Such a connection takes only [`Join`] or [`Heartbeat`].

use std::collections::BTreeMap;

use super::request::{Done, Request};
use super::sessions::Secret;

/// What an invitation's token starts with.
pub const INVITATION_PREFIX: &str = "pool-invitation-";
/// What a member's secret starts with.
pub const MEMBER_PREFIX: &str = "pool-member-";

requests! {
    "pool-invite" Invite -> Invitation;
    "pool-remove" RemoveMember -> Done;
    "pool-members" ListMembers -> MemberList, repeatable;
    "pool-discover" Discover -> Discovered, repeatable;
    "pool-join" Join -> Joined;
    "pool-heartbeat" Heartbeat -> HeartbeatReply, repeatable;
}

messages! {
    /// Asks the head for an invitation, with which one server can join.
    pub struct Invite {
        /// How long the invitation is to be good for.
        pub seconds: u64,
    }

    /// The reply to [`Invite`].
    pub struct Invitation {
        /// The head's address, with the invitation for a token.
        pub address: Secret,
    }

    /// Has the head take a member out of the pool.
    pub struct RemoveMember {
        /// The member's `HOST:PORT`.
        pub endpoint: String,
    }

    /// Asks the head for the pool's servers and their states.
    pub struct ListMembers {}

    /// The reply to [`ListMembers`].
    pub struct MemberList {
        /// The servers. The head comes first.
        pub members: Vec<MemberInfo>,
    }

    /// One server of a pool, as its head sees it.
    pub struct MemberInfo {
        /// The server's `HOST:PORT`.
        pub server: String,
        /// "head" or "member".
        pub role: String,
        /// "up", "draining" or "unreachable".
        pub state: String,
        /// The server's release, if it has reported since the head started.
        pub release: Option<String>,
        /// The server's GPUs, as it last reported them.
        pub gpus: Vec<MemberGpu>,
        /// How long ago the server last reported, if it has since the head started.
        pub silent_seconds: Option<u64>,
    }

    /// One GPU of a server of a pool.
    pub struct MemberGpu {
        /// The product's name.
        pub name: String,
        /// The size that a tenant with no limit sees as the card's.
        pub memory_bytes: u64,
        /// What is neither granted nor reserved.
        pub free_bytes: u64,
        /// How many jobs have the GPU.
        pub jobs: u32,
        /// Whether one job has the GPU exclusively.
        pub exclusive: bool,
    }

    /// Asks any server for the other servers on which the caller is known.
    pub struct Discover {}

    /// The reply to [`Discover`].
    pub struct Discovered {
        /// The pool's other servers.
        pub others: Vec<Peer>,
    }

    /// The way to one server of a pool.
    pub struct Peer {
        /// The server's `HOST:PORT`.
        pub endpoint: String,
        /// The fingerprint of the server's certificate.
        pub fingerprint: String,
        /// The token to show there, for the head's own user, who has no other.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub token: Option<Secret>,
    }

    /// Uses up the connection's invitation, and makes the calling server a member.
    pub struct Join {
        /// The way to the calling server.
        pub peer: Peer,
    }

    /// The reply to [`Join`].
    pub struct Joined {
        /// What the member shows from now on.
        pub secret: Secret,
        /// The public key with which the member checks each roster.
        pub public_key: Vec<u8>,
        /// The hash of the token that the head shows to this member.
        pub head_token_sha256: String,
        /// The first roster.
        pub roster: SignedRoster,
    }

    /// The pool's servers and the hashes of its tokens, with the head's signature.
    pub struct SignedRoster {
        /// The roster in JSON.
        pub text: String,
        /// The Ed25519 signature of `text`.
        pub signature: Vec<u8>,
    }

    /// A member's report to the head, which it sends every second.
    pub struct Heartbeat {
        /// The way to the member.
        pub peer: Peer,
        /// The signature of the roster that the member has.
        pub roster_signature: Vec<u8>,
        /// The member's state.
        pub status: ServerStatus,
    }

    /// The reply to [`Heartbeat`].
    pub struct HeartbeatReply {
        /// The roster, if the member has another.
        pub roster: Option<SignedRoster>,
        /// The head's key for rosters, for a member that has had another head.
        pub public_key: Vec<u8>,
        /// The hash of the token that the head shows to this member.
        pub head_token_sha256: String,
        /// What the member should know of the rest of the pool.
        pub advice: Advice,
    }

    /// What the head tells a server of the rest of the pool.
    pub struct Advice {
        /// The server's GPUs that a job in the queue is waiting for.
        pub awaited: Vec<u32>,
        /// For each tenant with a limit on its GPUs, how many it uses on other servers.
        pub gpus_elsewhere: BTreeMap<String, u32>,
    }

    /// The state of a server, as far as the head's decisions depend on it.
    pub struct ServerStatus {
        /// The server's release.
        pub release: String,
        /// A number that is new at each start of the server.
        pub instance: u64,
        /// A number that is higher in each later status of one instance.
        pub sequence: u64,
        /// Whether the server takes new sessions.
        pub is_open: bool,
        /// The GPUs, in the server's order.
        pub cards: Vec<CardStatus>,
    }

    /// The state of one GPU.
    pub struct CardStatus {
        /// The product's name.
        pub name: String,
        /// Whether the card is the simulator's.
        pub simulated: bool,
        /// The size that a tenant with no limit sees as the card's.
        pub total_bytes: u64,
        /// What a new job could allocate without taking what is granted or reserved.
        pub free_bytes: u64,
        /// What the driver takes for each process.
        pub context_bytes: u64,
        /// How many jobs have a session or a reservation on the GPU, or have just been placed there.
        pub jobs: u32,
        /// Whether one job has the GPU exclusively.
        pub is_exclusive: bool,
        /// What each tenant that has a session or a reservation on the GPU holds of it.
        pub tenants: BTreeMap<String, u64>,
        /// If several jobs have work for the GPU, some of their sessions that could be moved.
        pub movable: Vec<MovableSession>,
    }

    /// A session that takes turns with others, and could be moved.
    pub struct MovableSession {
        /// The session's id.
        pub id: String,
        /// What the session needs of another GPU.
        pub bytes: u64,
        /// The `HOST:PORT` of the other servers that the session's program is known to reach.
        pub reaches: Vec<String>,
    }
}
