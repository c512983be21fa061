//! Finds out, once at the start, how much of the sandbox this machine and its driver allow, and whom that lets it serve.

use std::process::Command;

use outboard_protocol::control::{Reason, Refusal};
use outboard_protocol::supervisor::{Confinement, Inventory, Landlock, Layers, Sandbox};

use crate::tokens::Caller;
use crate::workers::Nursery;

/// The user and group that workers become if the server is root: `nobody`.
pub const WORKER_USER: u32 = 65534;

/// What a sandboxed worker's environment keeps. Any other variable may hold a secret, whatever its name starts with.
const KEPT_VARIABLES: &[&str] = &[
    // The driver's, from the CUDA Programming Guide, but for those of debuggers, core dumps and MPS.
    "CUDA_AUTO_BOOST",
    "CUDA_BINARY_LOADER_THREAD_COUNT",
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_MAXSIZE",
    "CUDA_DEVICE_DEFAULT_PERSISTING_L2_CACHE_PERCENTAGE_LIMIT",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_DISABLE_JIT",
    "CUDA_DISABLE_PERF_BOOST",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_FORCE_JIT",
    "CUDA_FORCE_PRELOAD_LIBRARIES",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_GRAPHS_USE_NODE_PRIORITY",
    "CUDA_MANAGED_FORCE_DEVICE_ALLOC",
    "CUDA_MODULE_DATA_LOADING",
    "CUDA_MODULE_LOADING",
    "CUDA_SCALE_LAUNCH_QUEUES",
    "CUDA_VISIBLE_DEVICES",
    // The C library's.
    "LD_LIBRARY_PATH",
    "MALLOC_ARENA_MAX",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TRIM_THRESHOLD_",
    // The worker's own.
    "OUTBOARD_LOG",
    "OUTBOARD_SIM_DRIVER_VERSION",
    "RUST_BACKTRACE",
];

/// From the most protection to the least. Without seccomp a worker could connect to the server's socket, where the
/// server's own user is an operator, so that layer goes last.
const LADDER: [Layers; 7] = [
    Layers::ALL,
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
    /// Workers are isolated, or the operator has turned the sandbox off.
    Everyone,
    /// Workers could reach the state folder or each other, which gives an operator nothing new.
    Operators,
}

impl Audience {
    /// Refuses a caller that may not run programs.
    pub(crate) fn admit(self, caller: &Caller) -> Result<(), Refusal> {
        if self == Audience::Everyone || caller.tenant.operator {
            return Ok(());
        }
        let message = "it runs only operators' programs, as its sandbox cannot keep tenants apart on that machine; \
                       its log tells the operator what to change";
        Err(Refusal::new(Reason::Forbidden, message))
    }
}

/// What [`settle`] has decided.
pub struct Settlement {
    /// Whether workers have any layer of the sandbox.
    pub sandboxed: bool,
    pub audience: Audience,
}

/// Leaves a worker's command only the variables that it needs.
pub fn set_environment(command: &mut Command, sandbox: &Sandbox) {
    for (name, _) in std::env::vars_os() {
        if !KEPT_VARIABLES.iter().any(|kept| name == *kept) {
            command.env_remove(name);
        }
    }
    match &sandbox.jit_cache {
        Some(folder) => command.env("CUDA_CACHE_PATH", folder),
        None if sandbox.spare_jit_cache.is_some() => command,
        None => command.env("CUDA_CACHE_DISABLE", "1"),
    };
}

/// Sets the nursery to the tightest sandbox in which a worker can do what it can do outside. `outside` is what the probe
/// found. The error is why the whole sandbox does not work, and is returned only if that is required.
pub fn settle(nursery: &Nursery, wanted: &Sandbox, outside: &Inventory) -> Result<Settlement, String> {
    // A GPU that is full, say, is no reason to give up a layer.
    let fails_outside = std::cell::LazyCell::new(|| !nursery.trial(None).is_ok_and(|it| it.trial_failure.is_none()));
    let attempt = |layers| -> Result<Confinement, String> {
        let sandbox = Sandbox { layers, ..wanted.clone() };
        let inside = nursery.trial(Some(sandbox.clone()))?;
        if !inside.cards.iter().map(|card| card.uuid).eq(outside.cards.iter().map(|card| card.uuid)) {
            return Err("the driver finds other GPUs there".into());
        }
        inside.trial_failure.filter(|_| !*fails_outside).map_or(Ok(()), Err)?;
        nursery.confine(Some(sandbox));
        inside.confinement.ok_or("the worker did not enter the sandbox".into())
    };
    let (cause, working) = match attempt(Layers::ALL) {
        Ok(whole) if whole.landlock != Landlock::Absent => {
            log::info!("workers run {whole}");
            return Ok(Settlement { sandboxed: true, audience: Audience::Everyone });
        }
        Ok(rest) => ("this kernel has no Landlock, which needs Linux 5.13 and must be enabled".into(), Some(rest)),
        Err(cause) => (cause, None),
    };
    if wanted.required {
        return Err(cause);
    }

    let working = working.or_else(|| LADDER[1..].iter().find_map(|&layers| attempt(layers).ok()));
    let how = match working {
        Some(confinement) => confinement.to_string(),
        None => {
            nursery.confine(None);
            "with NO sandbox, and have all the rights of this user".into()
        }
    };
    log::warn!(
        "the whole sandbox does not work here ({cause}), so workers run {how}; to refuse that, give --sandbox on"
    );
    let (reached, remedy) = match working {
        Some(Confinement { seccomp: true, reaches_state: false, .. }) => {
            return Ok(Settlement { sandboxed: true, audience: Audience::Everyone });
        }
        Some(Confinement { seccomp: true, .. }) => ("the state folder", "start the server as root or with Landlock"),
        _ => ("the server and other workers", "mend the cause above"),
    };
    log::warn!(
        "only operators may run programs, since a worker could reach {reached}; to serve other tenants, {remedy}, \
         or give --sandbox off if you would give them all this user's shell"
    );
    Ok(Settlement { sandboxed: working.is_some(), audience: Audience::Operators })
}
