//! `outboard cdi`. The file that it writes is public, so the pool's tokens go in a private folder that it names.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use outboard_kube::cdi::{self, KIND};
use outboard_kube::edits::{self, Edits, Way};
use outboard_link::{Address, Token};
use outboard_pool::{files, servers};
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, Tenant};
use outboard_wire::control::{GpuList, ListGpus};

use crate::target::{Target, ask_all};
use crate::{libraries, output};

/// Containers reach a server on this machine as this tenant.
const TENANT: &str = "containers";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Where to write the CDI file; - is standard output
    #[arg(long, value_name = "FILE", default_value = "/etc/cdi/outboard.json")]
    output: PathBuf,
    /// Where to keep what containers mount: the libraries and the pool's addresses
    #[arg(long, value_name = "DIR", default_value = "/var/lib/outboard-cdi")]
    dir: PathBuf,
}

pub fn run(Args { target, output: path, dir }: Args) -> Result<ExitCode> {
    let answers = ask_all(target.servers()?, |server| {
        Ok((server.ask(&ListGpus {})?, server.welcome().is_some_and(|welcome| welcome.operator)))
    });
    // Without one server, the GPUs after it would change their numbers.
    if let Some(server) = answers.unreachable.first() {
        bail!("{}; nothing was written, so try again, or name the other servers with --server", server.error);
    }
    let (dir, mut guests) = (std::path::absolute(dir)?, None);
    if let Some(obstacle) = dir.ancestors().find(|folder| folder.exists()).and_then(libraries::obstacle) {
        bail!("{} {obstacle}; give another --dir", dir.display());
    }
    let (client, private) = (dir.join("client"), dir.join("private"));
    let pool = private.join("pool");
    files::create_private_dir(&private)
        .with_context(|| format!("cannot make {}; that may need root, or another --dir", private.display()))?;

    let (mut ways, mut gpus, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for (server, (GpuList { gpus: listed, .. }, operator)) in answers.answered {
        let way = match &server {
            Address::Unix(socket) => {
                ensure!(
                    guests.is_none(),
                    "containers can have only one server by its socket; join the others by their ports"
                );
                let state_dir = StateDir::new(socket.parent().unwrap_or(socket));
                ensure!(state_dir.guests().is_dir(), "{server} has no socket for containers; upgrade and restart it");
                guests = Some(state_dir.guests());
                Way::Guest(guest_token(&state_dir, &pool)?)
            }
            Address::Tls { .. } => {
                if operator {
                    log::warn!(
                        "containers will be operators of {server}; to prevent that, give --server a tenant's address"
                    );
                }
                if servers::is_only_local(&server) {
                    log::warn!("only containers with --network host can reach {server}");
                }
                Way::Network(server.clone())
            }
        };
        for gpu in listed {
            rows.push([format!("{KIND}={}", gpus.len()), format!("GPU {} of {server}, {}", gpu.index, gpu.card.name)]);
            gpus.push((way.address(), gpu.index));
        }
        ways.push(way);
    }
    edits::write_client(&client, libraries::write)?;
    edits::write_pool(&pool, &ways)?;

    let file = cdi::file(&Edits::new(&client, &pool, guests.as_deref()), &gpus);
    if path == Path::new("-") {
        return output::json(&file).map(|()| ExitCode::SUCCESS);
    }
    publish(&path, &format!("{file:#}\n"))
        .with_context(|| format!("cannot write {}; that may need root, or another --output", path.display()))?;
    let general = [("any", "the least busy GPU, for each program"), ("all", "every GPU")];
    let general = general.map(|(name, meaning)| [format!("{KIND}={name}"), meaning.into()]);
    output::table(["DEVICE", "GIVES"], general.into_iter().chain(rows))?;
    Ok(ExitCode::SUCCESS)
}

fn publish(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    files::replace(path, text.as_bytes(), 0o644, true)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

/// The token of last time while it holds, as a new one would end the sessions of containers that are running.
fn guest_token(state_dir: &StateDir, pool: &Path) -> Result<Token> {
    let known = tokens::list(&state_dir.tokens())?;
    if let Some(token) = edits::guests_token(pool).filter(|token| known.iter().any(|entry| entry.admits(token))) {
        return Ok(token);
    }
    let tenant = Tenant { name: TENANT.into(), memory: None, weight: 1, operator: false, expires: None };
    tokens::create(&state_dir.tokens(), tenant, false).map_err(|error| match error {
        tokens::TokenError::Exists(_) => anyhow::anyhow!(
            "the server has a token named {TENANT} that is not in this --dir; revoke it, or give the --dir of last time"
        ),
        error => error.into(),
    })
}
