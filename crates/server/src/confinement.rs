//! Finds out, once at the start, how much of the sandbox this machine and its driver allow, and whom the server may
//! therefore serve.

use std::cell::LazyCell;

use outboard_protocol::control::{Reason, Refusal};
use outboard_protocol::supervisor::{Confinement, Inventory, Landlock, Layers, Sandbox};

use crate::tokens::Caller;
use crate::workers::Spawner;

/// What to try if the whole sandbox does not work, from the most protection to the least. Without seccomp a worker
/// could connect to the server's socket, where the server's own user is an operator. So that layer is given up last.
const FALLBACKS: [Layers; 6] = [
    Layers { user: false, files: true, calls: true },
    Layers { user: true, files: false, calls: true },
    Layers { user: true, files: true, calls: false },
    Layers { user: false, files: false, calls: true },
    Layers { user: true, files: false, calls: false },
    Layers { user: false, files: true, calls: false },
];

/// Who may run programs on a server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Audience {
    /// Every tenant may. Workers are isolated, or the operator has turned the sandbox off.
    Everyone,
    /// Only operators may. Workers could reach the state folder or each other, which gives an operator nothing new.
    Operators,
}

impl Audience {
    /// Refuses a caller that may not run programs.
    pub(crate) fn admit(self, caller: &Caller) -> Result<(), Refusal> {
        if self == Audience::Everyone || caller.belongs_to_operator() {
            return Ok(());
        }
        let message = "it runs only operators' programs, as its sandbox cannot keep tenants apart on that machine; \
                       its log tells the operator what to change";
        Err(Refusal::new(Reason::Forbidden, message))
    }
}

/// What [`choose_sandbox`] has decided.
pub struct Isolation {
    /// The layers of the sandbox that workers have, if any.
    pub layers: Option<Layers>,
    /// Who may run programs with that much of the sandbox.
    pub audience: Audience,
}

/// Gives the spawner the tightest sandbox in which a worker can do what it can do outside. `outside` is what the probe
/// found. The error says why the whole sandbox does not work, and is returned only if the whole is required.
pub fn choose_sandbox(spawner: &Spawner, wanted: &Sandbox, outside: &Inventory) -> Result<Isolation, String> {
    // A trial that fails outside the sandbox too, as on a full GPU, is no reason to give up a layer.
    let works_outside = LazyCell::new(|| spawner.trial(None).is_ok_and(|found| found.trial_failure.is_none()));
    let try_layers = |layers| -> Result<Confinement, String> {
        let sandbox = Sandbox { layers, ..wanted.clone() };
        let inside = spawner.trial(Some(sandbox.clone()))?;
        if !inside.cards.iter().map(|card| card.uuid).eq(outside.cards.iter().map(|card| card.uuid)) {
            return Err("the driver finds other GPUs there".into());
        }
        if let Some(failure) = inside.trial_failure
            && *works_outside
        {
            return Err(failure);
        }
        spawner.set_sandbox(Some(sandbox));
        inside.confinement.ok_or("the worker did not enter the sandbox".into())
    };
    let (cause, mut working) = match try_layers(Layers::ALL) {
        Ok(whole) if whole.landlock != Landlock::Absent => {
            log::info!("workers run {whole}");
            return Ok(Isolation { layers: Some(Layers::ALL), audience: Audience::Everyone });
        }
        Ok(rest) => (
            "this kernel has no Landlock, which needs Linux 5.13 and must be enabled".into(),
            Some((Layers::ALL, rest)),
        ),
        Err(cause) => (cause, None),
    };
    if wanted.required {
        return Err(cause);
    }

    if working.is_none() {
        working = FALLBACKS.into_iter().find_map(|layers| Some((layers, try_layers(layers).ok()?)));
    }
    let (layers, confinement) = working.unzip();
    let how = match confinement {
        Some(confinement) => confinement.to_string(),
        None => {
            spawner.set_sandbox(None);
            "with NO sandbox, and have all the rights of this user".into()
        }
    };
    log::warn!(
        "the whole sandbox does not work here ({cause}), so workers run {how}; to refuse that, give --sandbox on"
    );
    Ok(Isolation { layers, audience: audience_of(confinement) })
}

/// Returns who may run programs in a partial sandbox, and warns if that is only operators.
fn audience_of(confinement: Option<Confinement>) -> Audience {
    let (reached, remedy) = match confinement {
        Some(Confinement { seccomp: true, reaches_state: false, .. }) => return Audience::Everyone,
        Some(Confinement { seccomp: true, .. }) => ("the state folder", "start the server as root or with Landlock"),
        _ => ("the server and other workers", "mend the cause above"),
    };
    log::warn!(
        "only operators may run programs, since a worker could reach {reached}; to serve other tenants, {remedy}, \
         or give --sandbox off if you would give them all this user's shell"
    );
    Audience::Operators
}
