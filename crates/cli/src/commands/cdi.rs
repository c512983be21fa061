//! `outboard cdi`. The file that it writes is public, so the containers' tokens go in private folders that it
//! names. Each is good only for the GPUs of its device.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use outboard_base::files;
use outboard_base::files::Durability;
use outboard_kube::cdi::{self, KIND, NumberedGpu};
use outboard_kube::edits::{self, Edits, Way};
use outboard_link::{Address, Fingerprint, Token};
use outboard_pool::{program_token, servers};
use outboard_protocol::control::{GpuList, ListGpus};
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, Tenant};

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
    let answers = ask_all(target.servers()?, |server| server.ask(&ListGpus {}));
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
    let gpu_folders = private.join("gpus");
    files::create_private_dir(&private)
        .with_context(|| format!("cannot make {}; that may need root, or another --dir", private.display()))?;

    let (mut ways, mut gpus, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for (server, GpuList { gpus: listed, .. }) in answers.answered {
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
                if servers::is_only_local(&server) {
                    log::warn!("only containers with --network host can reach {server}");
                }
                Way::Network(program_token::narrow_address(&server, &listed.iter().map(|gpu| gpu.index).collect()))
            }
        };
        for gpu in listed {
            rows.push([format!("{KIND}={}", gpus.len()), format!("GPU {} of {server}, {}", gpu.index, gpu.card.name)]);
            let folder = gpu_folders.join(gpu_folder_name(&server, gpu.index));
            gpus.push(NumberedGpu { server: edits::write_gpu(&folder, &way, gpu.index)?, index: gpu.index, folder });
        }
        ways.push(way);
    }
    edits::write_client(&client, libraries::write)?;
    edits::write_pool(&pool, &ways)?;
    for folder in fs::read_dir(&gpu_folders).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if gpus.iter().all(|gpu| gpu.folder != folder) {
            edits::withdraw_gpu(&folder)?;
        }
    }

    let file = cdi::file(&Edits::new(&client, guests.as_deref()), &pool, &gpus);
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

/// Not the device's number, which a change of the pool gives to another GPU while containers have the folder mounted.
fn gpu_folder_name(server: &Address, gpu: u32) -> String {
    format!("{:.16}-{gpu}", Fingerprint::of(server.to_string().as_bytes()).to_string())
}

fn publish(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    files::replace(path, text.as_bytes(), 0o644, Durability::Synced)?;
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
