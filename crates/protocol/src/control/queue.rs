//! Control requests about the queue.
//!
//! 1. A command repeats [`Enqueue`] to the head until its job is granted GPUs. The job leaves the queue if the
//!    connection closes.
//! 2. The head has the server of those GPUs [`Reserve`] them. That server has the last word, so a head that knows too
//!    little cannot give a GPU away twice.
//! 3. The command repeats [`Renew`] to that server while its program runs, and then sends [`Release`].

use super::pool::{Peer, ServerStatus};
use super::request::{Done, Request};

requests! {
    "enqueue" Enqueue -> Standing, repeatable;
    "queue" ListQueue -> QueueList, repeatable;
    "reserve" Reserve -> Reserved, repeatable;
    "renew" Renew -> Done, repeatable;
    "release" Release -> Done, repeatable;
}

messages! {
    /// What a job needs before it can start. All its GPUs are on one server.
    pub struct Demand {
        /// How many GPUs the job needs.
        pub gpus: u32,
        /// How much of each GPU must be free.
        pub memory_bytes: u64,
        /// Whether the job needs its GPUs to itself.
        pub exclusive: bool,
        /// A part of the GPUs' name, in upper or lower case.
        pub model: Option<String>,
        /// The least size that the job should see as each card's.
        pub least_card_bytes: u64,
        /// The numbers of the only GPUs that will do, unless this is empty. It is for a job that names its server.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub on_gpus: Vec<u32>,
    }

    /// Puts a job in the queue, unless this connection has done so, and asks how it stands.
    pub struct Enqueue {
        /// The job's id, which its sessions will show.
        pub job: String,
        /// What the job needs.
        pub demand: Demand,
        /// Whether only the head's own GPUs will do.
        pub head_only: bool,
        /// The fingerprint of the only server whose GPUs will do.
        pub server: Option<String>,
        /// The job's command line, without any tokens.
        pub command: String,
        /// How long the job has waited already, which keeps its place across a restart of the head.
        pub waited_ms: u64,
    }

    /// The reply to [`Enqueue`].
    pub struct Standing {
        /// The job's GPUs, once they are reserved. The job has then left the queue.
        pub grant: Option<Grant>,
        /// The job's place in the queue, from 1.
        pub place: u32,
        /// Why the job waits.
        pub reason: String,
    }

    /// The GPUs that are reserved for a job.
    pub struct Grant {
        /// Their server, unless that is the head.
        pub server: Option<Peer>,
        /// Their numbers on that server.
        pub gpus: Vec<u32>,
    }

    /// Asks the head for the waiting jobs that the caller may see.
    pub struct ListQueue {}

    /// The reply to [`ListQueue`].
    pub struct QueueList {
        /// The jobs, by their place.
        pub jobs: Vec<WaitingJob>,
        /// How many jobs of all tenants wait.
        pub waiting: u32,
    }

    /// One job in the queue.
    pub struct WaitingJob {
        /// The job's place, from 1.
        pub place: u32,
        /// The job's id.
        pub job: String,
        /// The name of the job's tenant.
        pub tenant: String,
        /// What the job needs.
        #[serde(flatten)]
        pub demand: Demand,
        /// How long the job has waited.
        pub waited_seconds: u64,
        /// Why the job waits.
        pub reason: String,
        /// What the job's command says that it will run.
        pub command: String,
    }

    /// Has a server set GPUs aside for a job. Only an operator, such as the head, may ask for that.
    pub struct Reserve {
        /// The name of the job's tenant.
        pub tenant: String,
        /// The job's id.
        pub job: String,
        /// The server's numbers for the GPUs.
        pub gpus: Vec<u32>,
        /// How much of each GPU to set aside.
        pub memory_bytes: u64,
        /// Whether to keep all other jobs off the GPUs.
        pub exclusive: bool,
    }

    /// The reply to [`Reserve`].
    pub struct Reserved {
        /// Whether the GPUs were still free, and are now the job's.
        pub is_granted: bool,
        /// The server's state afterwards.
        pub status: ServerStatus,
    }

    /// Keeps the reservation of one of the caller's jobs for a while longer.
    pub struct Renew {
        /// The job's id.
        pub job: String,
    }

    /// Ends the reservation of one of the caller's jobs, as soon as the job has no session.
    pub struct Release {
        /// The job's id.
        pub job: String,
    }
}
