//! The conversation with the *MPS helper*: the process that runs NVIDIA's Multi-Process Service for one tenant.
//!
//! A server starts the helper with an [`MpsSetup`]. It then connects to the helper once for each of the tenant's
//! workers, and passes that connection to the worker. The helper ends when its last connection has closed.

use serde::{Deserialize, Serialize};

use super::setup::Layers;

/// The variable that names the folder in which a driver looks for MPS.
pub const MPS_FOLDER_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
/// The value of that variable in a worker. No such folder exists, as the helper makes the driver's connections.
pub const WORKERS_MPS_FOLDER: &str = "/outboard/mps";
/// The name of the socket in that folder on which MPS listens.
pub const MPS_SOCKET: &str = "control";

/// A server's message on a helper's standard input. The socket on which the helper is to listen comes with it.
#[derive(Debug, Serialize, Deserialize)]
pub struct MpsSetup {
    /// The layers of the workers' sandbox, if they have one.
    pub layers: Option<Layers>,
}

/// A request to the helper. Each is answered with an [`MpsAnswer`].
#[derive(Debug, Serialize, Deserialize)]
pub enum MpsRequest {
    /// Starts MPS, unless it is running.
    Start,
    /// Connects the socket that comes with the request to MPS.
    Connect,
    /// Has MPS stop the GPU work of a process that is about to end. Otherwise that end could harm MPS's other clients.
    Terminate {
        /// The process's id.
        pid: u32,
    },
}

/// The helper's answer. An error is one line for the operator.
pub type MpsAnswer = Result<(), String>;
