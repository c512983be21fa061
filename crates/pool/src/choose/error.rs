//! Why no GPUs could be chosen.

use crate::control_error::ControlError;

/// Why no GPUs could be chosen. It displays as one line for the user.
#[derive(Debug, thiserror::Error)]
pub enum ChooseError {
    /// No server takes new programs. There is a reason for each.
    #[error("{}", .0.join("; and "))]
    NoServer(Vec<String>),
    /// The pool has too few GPUs that suit.
    #[error("asked for {wanted}, but the pool offers {offered}; ask for less, or join another server")]
    TooFew {
        /// What was asked for, in words.
        wanted: String,
        /// What the pool has, in words.
        offered: String,
    },
    /// The program token of this process is good for too few GPUs that suit.
    #[error(
        "asked for {wanted}, but the token that `run` or `env` handed down is for {offered}; \
         unset OUTBOARD_SERVER to choose from your saved pool, or give --server"
    )]
    TooFewHandedDown {
        /// What was asked for, in words.
        wanted: String,
        /// What the token is good for, in words.
        offered: String,
    },
    /// `CUDA_VISIBLE_DEVICES` is malformed, or asks for GPUs that cannot be had.
    #[error("CUDA_VISIBLE_DEVICES=\"{setting}\" {problem}; change or unset it")]
    Visible {
        /// The variable's value.
        setting: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A server failed while GPUs were being chosen.
    #[error(transparent)]
    Control(#[from] ControlError),
}
