//! Where the tokens are that a command manages: in a state folder of this machine, or behind a running server.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Result, bail};
use outboard_link::{Endpoint, Fingerprint};
use outboard_pool::{Connection, servers};
use outboard_protocol::control::Request;
use outboard_protocol::control::history::GetSite;
use outboard_protocol::control::tokens::{ListTokens, TokenInfo};
use outboard_server::membership::TokenPlace;
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::TokenError;
use outboard_server::{DEFAULT_PORT, caches, membership};

use crate::commands::serve::Advertised;
use crate::target::Local;

/// The options that say whose tokens are meant.
#[derive(clap::Args)]
pub struct PlaceOptions {
    /// Use this server and not the one on this machine: an operator's address, or a saved server's HOST[:PORT]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "state_dir")]
    server: Option<String>,
    #[command(flatten)]
    local: Local,
}

/// The tokens of one server.
pub enum Place {
    /// The server's state folder. The server need not run, and follows at once if it does.
    Folder(StateDir),
    /// A connection to the server.
    Server(Box<Connection>),
}

/// What a server's addresses hold beside a token.
pub struct Location {
    /// Where clients reach the server.
    pub endpoint: Endpoint,
    /// The fingerprint of the server's certificate.
    pub fingerprint: Fingerprint,
    /// What to tell the user if the endpoint is a guess.
    pub warning: Option<String>,
}

impl PlaceOptions {
    /// Returns the server that was named, or else the state folder. The saved pool is never changed by default.
    pub fn open(&self) -> Result<Place> {
        let Some(server) = &self.server else {
            let state_dir = self.local.state_dir()?;
            if let Some(head) = membership::head_of(&state_dir)
                && !TokenPlace::of(&state_dir)?.is_in_etcd()
            {
                crate::output::note(format!(
                    "these tokens are this server's alone; the pool's are on its head, {head}"
                ));
            }
            return Ok(Place::Folder(state_dir));
        };
        let named = servers::parse_list(server, "--server")?;
        let [address] = &named[..] else { bail!("each server has its own tokens; give --server one address") };
        crate::ssh::open_tunnels(&named);
        Ok(Place::Server(Box::new(Connection::open(address)?)))
    }
}

impl Place {
    /// Returns the stored tokens.
    pub fn list(&mut self) -> Result<Vec<TokenInfo>> {
        let list = match self {
            Place::Folder(state_dir) => TokenPlace::of(state_dir)?.list(ListTokens {})?,
            Place::Server(connection) => connection.ask(&ListTokens {})?,
        };
        Ok(list.tokens)
    }

    /// Carries out a request that changes tokens. `in_place` is the function with which a server answers it.
    pub fn change<R: Request>(
        &mut self,
        request: R,
        in_place: fn(&TokenPlace, R) -> Result<R::Reply, TokenError>,
    ) -> Result<R::Reply> {
        match self {
            Place::Folder(state_dir) => {
                let reply = in_place(&TokenPlace::of(state_dir)?, request)?;
                // A running server would delete them too, but none may be running.
                caches::delete_orphans(state_dir);
                Ok(reply)
            }
            Place::Server(connection) => Ok(connection.ask(&request)?),
        }
    }

    /// Returns what goes into a new address. `advertise` takes the place of what the server advertises.
    pub fn locate(&mut self, advertise: Option<Advertised>) -> Result<Location> {
        match self {
            Place::Folder(state_dir) => {
                let is_guess = advertise.is_none() && state_dir.record()?.advertise.is_none();
                let fingerprint = state_dir.identity()?.fingerprint()?;
                let endpoint = endpoint_of(state_dir, advertise)?;
                let folder = state_dir.path().display();
                let warning = format!(
                    "no server has run in {folder}, so the address names {endpoint}; for another, give --advertise"
                );
                Ok(Location { endpoint, fingerprint, warning: is_guess.then_some(warning) })
            }
            Place::Server(connection) => {
                let site = connection.ask(&GetSite {})?;
                let endpoint = overridden(site.endpoint.parse()?, advertise);
                Ok(Location { endpoint, fingerprint: site.fingerprint.parse()?, warning: None })
            }
        }
    }
}

/// Lets `write` change the file of tokens, also on a full disk, and then deletes the caches of the tokens that have
/// gone. A running server would delete them too, but none may be running.
pub fn change<T>(state_dir: &StateDir, write: impl FnOnce(&Path) -> Result<T, TokenError>) -> Result<T, TokenError> {
    let written = state_dir.reserve().lend(|| write(&state_dir.tokens()))?;
    caches::delete_orphans(state_dir);
    Ok(written)
}

/// Returns where clients reach the server of `state_dir`. That is `advertise` if it is given, and else what the server
/// last advertised.
pub fn endpoint_of(state_dir: &StateDir, advertise: Option<Advertised>) -> Result<Endpoint> {
    let recorded = state_dir.record()?.advertise.map(|text| text.parse::<Endpoint>()).transpose()?;
    let default = SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).into();
    Ok(overridden(recorded.unwrap_or(default), advertise))
}

fn overridden(endpoint: Endpoint, advertise: Option<Advertised>) -> Endpoint {
    advertise.map_or(endpoint.clone(), |advertise| advertise.or_port(endpoint.port))
}
