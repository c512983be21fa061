//! Finds out, once at the start, how much of the sandbox this machine and its driver allow.

use std::process::Command;

use crate::channel::{Inventory, Layers, Sandbox};
use crate::workers::Nursery;

/// What a sandboxed worker's environment keeps, by prefix. The rest may hold the operator's secrets.
const KEPT: [&str; 7] = ["CUDA_", "NVIDIA_", "__NV", "LD_LIBRARY_PATH", "OUTBOARD_", "RUST_", "MALLOC_"];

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

pub fn set_environment(command: &mut Command, sandbox: &Sandbox) {
    for (name, _) in std::env::vars_os() {
        if !KEPT.iter().any(|kept| name.to_string_lossy().starts_with(kept)) {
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
/// found. The error is why the whole sandbox does not work, and is returned only if that is required. Otherwise it tells
/// whether there is a sandbox.
pub fn settle(nursery: &Nursery, wanted: &Sandbox, outside: &Inventory) -> Result<bool, String> {
    // A GPU that is full, say, is no reason to give up a layer.
    let fails_outside = std::cell::LazyCell::new(|| !nursery.trial(None).is_ok_and(|it| it.trial_failure.is_none()));
    let attempt = |layers| {
        let sandbox = Sandbox { layers, ..wanted.clone() };
        let inside = nursery.trial(Some(sandbox.clone()))?;
        if !inside.cards.iter().map(|card| card.uuid).eq(outside.cards.iter().map(|card| card.uuid)) {
            return Err("the driver finds other GPUs there".into());
        }
        inside.trial_failure.filter(|_| !*fails_outside).map_or(Ok(()), Err)?;
        nursery.confine(Some(sandbox));
        Ok::<_, String>(inside.confinement.unwrap_or_default())
    };
    let cause = match attempt(Layers::ALL) {
        Err(cause) if !wanted.required => cause,
        whole => return whole.inspect(|how| log::info!("workers run {how}")).map(|_| true),
    };
    let partial = LADDER[1..].iter().find_map(|&layers| attempt(layers).ok());
    let how = partial.clone().unwrap_or_else(|| {
        nursery.confine(None);
        "with NO sandbox, and have all the rights of this user".into()
    });
    log::warn!(
        "the whole sandbox does not work here ({cause}), so workers run {how}; to refuse that, give --sandbox on"
    );
    Ok(partial.is_some())
}
