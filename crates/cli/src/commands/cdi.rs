//! `outboard cdi`: writing the file by which Docker and Podman give containers the pool's GPUs.
//!
//! That file is public, so the containers' tokens go in private folders that it names. Each token is good only for the
//! GPUs of its device.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use outboard_base::files;
use outboard_base::files::Durability;
use outboard_kube::cdi::{self, KIND, NumberedGpu};
use outboard_kube::edits::Edits;
use outboard_kube::mounted::{self, Route};
use outboard_link::{Address, Fingerprint, Token};
use outboard_pool::{program_token, servers};
use outboard_protocol::control::{Gpu, ListGpus};
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, Tenant};

use crate::target::{Target, ask_all};
use crate::{libraries, output};

/// The tenant as which containers reach a server on this machine.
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

/// Writes the CDI file and the folders that it names, and prints the devices.
pub fn run(args: Args) -> Result<ExitCode> {
    let answers = ask_all(args.target.servers()?, |server| server.ask(&ListGpus {}));
    // If one server were left out, the GPUs after it would change their numbers.
    if let Some(server) = answers.unreachable.first() {
        bail!("{}; nothing was written, so try again, or name the other servers with --server", server.error);
    }
    let mut devices = Devices::new(&args.dir)?;
    for (server, list) in &answers.answered {
        devices.add_server(server, &list.gpus)?;
    }
    mounted::write_client(&devices.client_folder, libraries::write)?;
    mounted::write_pool(&devices.pool_folder, &devices.routes)?;
    devices.withdraw_former_gpus()?;

    let edits = Edits::new(&devices.client_folder, devices.guests_folder.as_deref());
    let file = cdi::file(&edits, &devices.pool_folder, &devices.gpus);
    if args.output == Path::new("-") {
        output::json(&file)?;
        return Ok(ExitCode::SUCCESS);
    }
    publish(&args.output, &format!("{file:#}\n"))
        .with_context(|| format!("cannot write {}; that may need root, or another --output", args.output.display()))?;
    output::table(["DEVICE", "GIVES"], devices.rows)?;
    Ok(ExitCode::SUCCESS)
}

/// The devices that the file will offer, and the host's folders behind them.
struct Devices {
    client_folder: PathBuf,
    pool_folder: PathBuf,
    /// The folder that holds a folder for each GPU.
    gpus_folder: PathBuf,
    /// The `guests` folder of the server on this machine, if the pool has one.
    guests_folder: Option<PathBuf>,
    routes: Vec<Route>,
    gpus: Vec<NumberedGpu>,
    /// Each device's name and meaning, for the user.
    rows: Vec<[String; 2]>,
}

impl Devices {
    /// Makes the private folder in `dir`, and starts with no server.
    fn new(dir: &Path) -> Result<Devices> {
        let dir = std::path::absolute(dir)?;
        if let Some(obstacle) = dir.ancestors().find(|folder| folder.exists()).and_then(libraries::obstacle) {
            bail!("{} {obstacle}; give another --dir", dir.display());
        }
        let private = dir.join("private");
        files::create_private_dir(&private)
            .with_context(|| format!("cannot make {}; that may need root, or another --dir", private.display()))?;
        Ok(Devices {
            client_folder: dir.join("client"),
            pool_folder: private.join("pool"),
            gpus_folder: private.join("gpus"),
            guests_folder: None,
            routes: Vec::new(),
            gpus: Vec::new(),
            rows: vec![
                [format!("{KIND}=any"), "the least busy GPU, for each program".into()],
                [format!("{KIND}=all"), "every GPU".into()],
            ],
        })
    }

    /// Adds a device for each GPU of a server, and writes its token.
    fn add_server(&mut self, server: &Address, gpus: &[Gpu]) -> Result<()> {
        let route = match server {
            Address::Unix(socket) => self.route_by_socket(server, socket)?,
            Address::Tls { .. } => {
                if servers::is_only_local(server) {
                    log::warn!("only containers with --network host can reach {server}");
                }
                Route::Network(program_token::narrow_address(server, &gpus.iter().map(|gpu| gpu.index).collect()))
            }
        };
        for gpu in gpus {
            let name = format!("{KIND}={}", self.gpus.len());
            self.rows.push([name, format!("GPU {} of {server}, {}", gpu.index, gpu.card.name)]);
            let folder = self.gpus_folder.join(gpu_folder_name(server, gpu.index));
            let address_in_container = mounted::write_gpu(&folder, &route, gpu.index)?;
            self.gpus.push(NumberedGpu { server: address_in_container, index: gpu.index, folder });
        }
        self.routes.push(route);
        Ok(())
    }

    fn route_by_socket(&mut self, server: &Address, socket: &Path) -> Result<Route> {
        ensure!(
            self.guests_folder.is_none(),
            "containers can have only one server by its socket; join the others by their ports"
        );
        let state_dir = StateDir::new(socket.parent().unwrap_or(socket));
        ensure!(state_dir.guests().is_dir(), "{server} has no socket for containers; upgrade and restart it");
        self.guests_folder = Some(state_dir.guests());
        Ok(Route::GuestSocket(guest_token(&state_dir, &self.pool_folder)?))
    }

    /// Takes the tokens out of the folders of GPUs that have left the pool.
    fn withdraw_former_gpus(&self) -> Result<()> {
        let Ok(entries) = fs::read_dir(&self.gpus_folder) else { return Ok(()) };
        for folder in entries.flatten().map(|entry| entry.path()) {
            if self.gpus.iter().all(|gpu| gpu.folder != folder) {
                mounted::withdraw_gpu(&folder)?;
            }
        }
        Ok(())
    }
}

/// Names the folder for one GPU's token. The device's number would not do, since a change of the pool gives it to
/// another GPU while containers have the folder mounted.
fn gpu_folder_name(server: &Address, gpu: u32) -> String {
    let server_hash = Fingerprint::of(server.to_string().as_bytes()).to_string();
    format!("{server_hash:.16}-{gpu}")
}

/// Replaces the CDI file, and lets every user read it, whatever the umask is.
fn publish(path: &Path, text: &str) -> std::io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    files::replace(path, text.as_bytes(), 0o644, Durability::Synced)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

/// Returns the containers' token for the server on this machine. The last one is used again while it is valid, since
/// a new one would end the sessions of running containers.
fn guest_token(state_dir: &StateDir, pool: &Path) -> Result<Token> {
    let known = tokens::list(&state_dir.tokens())?;
    if let Some(token) = mounted::read_guest_token(pool).filter(|token| known.iter().any(|entry| entry.admits(token))) {
        return Ok(token);
    }
    let tenant = Tenant::named(TENANT);
    tokens::create(&state_dir.tokens(), tenant, false).map_err(|error| match error {
        tokens::TokenError::Exists(_) => anyhow::anyhow!(
            "the server has a token named {TENANT} that is not in this --dir; revoke it, or give the --dir of last time"
        ),
        error => error.into(),
    })
}
