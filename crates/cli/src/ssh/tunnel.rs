//! Tunnels to servers that have no open port. Each is an `ssh` in the background, and beside it a keeper: a process of
//! ours that opens it again when it closes, so that running programs can dial again.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use outboard_link::{Address, Endpoint};
use outboard_pool::servers::{self, Saved, Tunnel};
use outboard_pool::{files, folders};

use super::Machine;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// What `ssh` says when trying again cannot help, and might get this machine banned.
const HOPELESS: [&str; 3] = ["Permission denied", "Host key verification failed", "Too many authentication failures"];

fn machine_of(tunnel: &Tunnel) -> Machine {
    Machine { ssh: tunnel.ssh.clone(), destination: tunnel.destination.clone() }
}

/// The socket by which the tunnel's `ssh` is found again.
fn control_socket(near_end: &Endpoint) -> Result<PathBuf> {
    Ok(folders::config()?.join(format!("ssh-{}", near_end.port)))
}

pub fn open(tunnel: &Tunnel, near_end: &Endpoint, more_settings: &[&str]) -> Result<()> {
    let socket = control_socket(near_end)?;
    files::create_private_dir(&folders::config()?)?;
    let _lock = files::lock(&socket.with_extension("lock"))?;
    if UnixStream::connect(&socket).is_ok() {
        return Ok(());
    }
    let _ = std::fs::remove_file(&socket);
    let (forward, log) = (format!("{near_end}:{}", tunnel.far_end), socket.with_extension("log"));
    let path = socket.to_string_lossy().replace('%', "%%");
    // A dead path is given up after 15 s, which leaves most of a session's grace period for a new one.
    let settings = ["ExitOnForwardFailure=yes", "ServerAliveInterval=5", "ServerAliveCountMax=3", "ControlPersist=no"];
    let mut options = vec!["-f", "-N", "-M", "-S", &path, "-L", &forward];
    options.extend(settings.iter().chain(more_settings).flat_map(|setting| ["-o", setting]));
    // It stays in the background, where it must not hold a pipe of ours open.
    let mut command = machine_of(tunnel).command(&options);
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?).status()?;
    let said = std::fs::read_to_string(&log).unwrap_or_default();
    let said = said.lines().next_back().unwrap_or("ssh failed");
    ensure!(
        status.success(),
        "cannot open a tunnel through {0}: {said}; check that `ssh {0}` works",
        tunnel.destination
    );
    Ok(())
}

pub fn close_tunnel(tunnel: &Tunnel, address: &Address) {
    let Address::Tls { endpoint, .. } = address else { return };
    let Ok(socket) = control_socket(endpoint) else { return };
    let path = socket.to_string_lossy().replace('%', "%%");
    let _ = machine_of(tunnel).command(&["-S", &path, "-O", "exit"]).stdin(Stdio::null()).output();
    ["lock", "log", "users", "keeper"].iter().for_each(|kind| drop(std::fs::remove_file(socket.with_extension(kind))));
}

/// Each tunnel of the saved pool, with its server's address and its near end.
fn saved() -> impl Iterator<Item = (Tunnel, Address, Endpoint)> {
    Saved::load().map(|saved| saved.servers).unwrap_or_default().into_iter().filter_map(|entry| {
        let address = servers::parse(&entry.address).ok()?;
        let Address::Tls { endpoint, .. } = address.clone() else { return None };
        Some((entry.tunnel?, address, endpoint))
    })
}

/// Opens again those tunnels to servers of `pool` that have closed, as they do when either machine restarts, and sees
/// that each has its keeper.
pub fn open_tunnels(pool: &[Address]) {
    for (tunnel, _, near_end) in saved().filter(|(_, address, _)| pool.contains(address)) {
        if let Err(error) = open(&tunnel, &near_end, &[]).and_then(|()| start_keeper(&near_end)) {
            log::warn!("{error:#}");
        }
    }
}

/// The lock that a tunnel's keeper holds, unless one does.
fn keepers_lock(near_end: &Endpoint) -> Result<Option<File>> {
    let file = files::open_lock(&control_socket(near_end)?.with_extension("keeper"))?;
    Ok(file.try_lock().is_ok().then_some(file))
}

fn start_keeper(near_end: &Endpoint) -> Result<()> {
    files::open_lock(&Tunnel::users_file(near_end.port)?)?;
    if keepers_lock(near_end)?.is_some() {
        // By way of a shell, so that it is no child of ours: `run` becomes a program, which may wait for all of its own.
        let mut command = std::process::Command::new("/bin/sh");
        command
            .args(["-c", "\"$0\" join --keep-tunnel \"$1\" &"])
            .arg(std::env::current_exe()?)
            .arg(near_end.to_string());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
    }
    Ok(())
}

/// A keeper's life. It ends when its server has left the pool, or when the tunnel cannot be opened and nobody needs it.
pub fn keep_open(near_end: &Endpoint) -> Result<()> {
    crate::background::stand_apart();
    let Some(_lock) = keepers_lock(near_end)? else { return Ok(()) };
    let find = || saved().find(|(.., saved)| saved == near_end);
    let mut pause = FIRST_PAUSE;
    while let Some((tunnel, address, _)) = find() {
        match open(&tunnel, near_end, &["BatchMode=yes"]) {
            Ok(()) if find().is_none() => close_tunnel(&tunnel, &address),
            Ok(()) => {
                pause = FIRST_PAUSE;
                // `ssh` holds a connection to its control socket open for as long as it lives.
                let watched = UnixStream::connect(control_socket(near_end)?);
                let _ = watched.and_then(|mut socket| std::io::copy(&mut socket, &mut std::io::sink()));
            }
            Err(error) => {
                let unused = File::open(Tunnel::users_file(near_end.port)?)?.try_lock().is_ok();
                if unused || HOPELESS.iter().any(|words| error.to_string().contains(words)) {
                    return Err(error);
                }
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
        std::thread::sleep(pause);
    }
    Ok(())
}
