//! What `outboard join ssh://` and `outboard enrol`, which it runs on the other machine, tell each other.

use std::net::SocketAddr;

use outboard_link::{Address, Fingerprint};
use outboard_pool::program_token;
use serde::{Deserialize, Serialize};

/// The text that comes before the [`Enrolment`] on standard output.
pub const MARK: &str = "outboard-enrolment:";
/// The start of the name of each token that `enrol` makes.
pub const NAME_PREFIX: &str = "ssh/";

/// The server that runs on the other machine, and the user's token for it.
#[derive(Serialize, Deserialize)]
pub struct Enrolment {
    /// The token.
    pub token: EnrolledToken,
    /// The token's name.
    pub name: String,
    /// The fingerprint of the server's certificate.
    pub fingerprint: Fingerprint,
    /// The `HOST:PORT` that the server's addresses name.
    pub endpoint: String,
    /// Whether the user gave that endpoint, with `--advertise`.
    pub advertised: bool,
    /// Where the server listens.
    pub listen: SocketAddr,
    /// The path of `outboard` on that machine.
    pub program: String,
    /// The server's state folder.
    pub state_dir: String,
}

/// Which token the user is to show.
#[derive(Serialize, Deserialize)]
pub enum EnrolledToken {
    /// This token, which was just made.
    New(String),
    /// The saved token for which [`describe_saved`] gives this text.
    Saved(String),
}

/// Returns a text by which its server knows the token of `address`, and which reveals the token to nobody.
pub fn describe_saved(address: &Address) -> Option<String> {
    let Address::Tls { token, fingerprint, .. } = address else { return None };
    Some(format!("{fingerprint}:{}", program_token::id_of(token)))
}
