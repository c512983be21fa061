//! Asking every server of the pool what it offers.

use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_protocol::control::{Gpu, GpuList, ListGpus};

use super::error::ChooseError;
use crate::connection::Connection;
use crate::control_error::ControlError;
use crate::retry::retry_if_rank;

/// A server that has answered, and takes new sessions.
pub struct Offer {
    /// The connection on which it answered.
    pub connection: Connection,
    /// The GPUs that the user's token sees there.
    pub gpus: Vec<Gpu>,
}

/// Asks all servers at once for their GPUs.
///
/// Servers that are dead or draining are skipped with a warning, unless all are. A server that is listed under several
/// addresses has its GPUs under the first, and none under the others.
pub fn survey(servers: &[Address]) -> Result<Vec<Offer>, ChooseError> {
    let mut offers: Vec<Offer> = Vec::new();
    let mut skipped = Vec::new();
    for (address, answer) in servers.iter().zip(at_once(servers, list_gpus)) {
        match answer {
            Ok((connection, _)) if offers.iter().any(|offer| offer.connection.is_to_same_server(&connection)) => {
                log::debug!("{address} is a server that is listed already");
                offers.push(Offer { connection, gpus: Vec::new() });
            }
            Ok((connection, list)) if !list.draining => offers.push(Offer { connection, gpus: list.gpus }),
            Ok(_) => skipped.push(format!("{address} is draining and takes no new programs; try again later")),
            Err(error) => skipped.push(error.to_string()),
        }
    }
    if offers.is_empty() {
        return Err(ChooseError::NoServer(skipped));
    }
    for reason in skipped {
        log::warn!("skipping a server: {reason}");
    }
    Ok(offers)
}

fn list_gpus(address: &Address) -> Result<(Connection, GpuList), ControlError> {
    let mut connection = Connection::open(address)?;
    let list = retry_if_rank(|| connection.ask(&ListGpus {}))?;
    Ok((connection, list))
}
