//! Tunnels to servers that have no open port.
//!
//! Each tunnel is an `ssh` in the background. Beside it runs a watchdog, a process of this program, which opens the
//! tunnel again when it closes. Running programs can then dial again.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outboard_base::{files, folders};
use outboard_link::{Address, Endpoint};
use outboard_pool::servers::{self, Entry, Login, Saved, Tunnel};

use super::login::{command, login_command};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// What `ssh` says when trying again cannot help, and might get this machine banned.
const PERMANENT_ERRORS: [&str; 3] =
    ["Permission denied", "Host key verification failed", "Too many authentication failures"];

/// The extension of the file on which a tunnel's watchdog holds a lock.
const WATCHDOG_EXTENSION: &str = "keeper";

/// A tunnel of the saved pool.
struct SavedTunnel {
    tunnel: Tunnel,
    /// The address of the server, which names the near end.
    address: Address,
    near_end: Endpoint,
}

/// Returns the path of the socket by which a tunnel's `ssh` is found again.
fn control_socket(near_end: &Endpoint) -> Result<PathBuf> {
    Ok(folders::config()?.join(format!("ssh-{}", near_end.port)))
}

/// Returns `socket` as an argument of `ssh -S`, which expands `%`.
fn control_path(socket: &Path) -> String {
    socket.to_string_lossy().replace('%', "%%")
}

/// Opens `tunnel` from `near_end`, unless it is open. `ssh` may ask the user for a password.
pub fn open_tunnel(tunnel: &Tunnel, near_end: &Endpoint) -> Result<()> {
    open(tunnel, near_end, &[])
}

/// Opens a tunnel, unless it is open, with `more_settings` for its login.
///
/// `ClearAllForwardings` is the only way to leave out the forwardings of the user's configuration, and it clears those
/// of the command line too. So a master connection starts with no forwarding, and is then asked to add the tunnel's.
fn open(tunnel: &Tunnel, near_end: &Endpoint, more_settings: &[&str]) -> Result<()> {
    let socket = control_socket(near_end)?;
    files::create_private_dir(&folders::config()?)?;
    let _lock = files::lock(&socket.with_extension("lock"))?;
    let failed = || format!("cannot open a tunnel through {}", tunnel.login.destination);
    let has_master = UnixStream::connect(&socket).is_ok();
    if !has_master {
        start_master(&tunnel.login, &socket, more_settings).with_context(failed)?;
    }
    // A master leaves the port free if the command that started it was killed before it had added the forwarding.
    if !has_master || TcpListener::bind(near_end.to_string()).is_ok() {
        add_forwarding(tunnel, near_end, &socket).with_context(failed)?;
    }
    Ok(())
}

/// Has the master connection forward `near_end`. A master that cannot do that is ended.
fn add_forwarding(tunnel: &Tunnel, near_end: &Endpoint, socket: &Path) -> Result<()> {
    let forwarding = format!("{near_end}:{}", tunnel.far_end);
    let added = ask_master(&tunnel.login, socket, &["-O", "forward", "-L", &forwarding]);
    if added.is_err() {
        let _ = ask_master(&tunnel.login, socket, &["-O", "exit"]);
    }
    added.with_context(|| format!("cannot forward {near_end}, so check that no other program listens there"))
}

/// Starts an `ssh` that stays in the background, and takes orders on `socket`.
fn start_master(login: &Login, socket: &Path, more_settings: &[&str]) -> Result<()> {
    let _ = std::fs::remove_file(socket);
    // A dead path is given up after 15 s, which leaves most of a session's grace period for a new one. The log's last
    // line must be the cause of a failure, whatever level the user's configuration has.
    let mut settings = vec!["ServerAliveInterval=5", "ServerAliveCountMax=3", "ControlPersist=no", "LogLevel=ERROR"];
    settings.extend(more_settings);
    let mut command = login_command(login, &["-f", "-N", "-M", "-S", &control_path(socket)], &settings);
    // In the background, `ssh` must not hold a pipe of this process open, so its errors go to a file.
    let log = socket.with_extension("log");
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?).status()?;
    let said = std::fs::read_to_string(&log).unwrap_or_default();
    let said = said.lines().next_back().unwrap_or("ssh failed");
    ensure!(status.success(), "{said}; check that `ssh {}` works", login.destination);
    Ok(())
}

/// Gives the master connection an order. This `ssh` reads no configuration, whose forwardings would be sent along.
fn ask_master(login: &Login, socket: &Path, order: &[&str]) -> Result<()> {
    let path = control_path(socket);
    let options = [&["-F", "/dev/null", "-S", &path], order].concat();
    let output = command(login, &options).stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.lines().next().unwrap_or("ssh failed"));
    Ok(())
}

/// Closes the tunnel that starts at `address`, and removes its files.
fn close_tunnel(tunnel: &Tunnel, address: &Address) {
    let Address::Tls { endpoint, .. } = address else { return };
    let Ok(socket) = control_socket(endpoint) else { return };
    let _ = ask_master(&tunnel.login, &socket, &["-O", "exit"]);
    for extension in ["lock", "log", "users", WATCHDOG_EXTENSION] {
        let _ = std::fs::remove_file(socket.with_extension(extension));
    }
}

/// Closes the tunnel of `entry`, if it has one that no entry of the pool file needs.
pub fn close_tunnel_unless_saved(entry: &Entry) {
    let Some(tunnel) = &entry.tunnel else { return };
    let Ok(address) = servers::parse(&entry.address) else { return };
    let needs_tunnel = |saved: &Entry| saved.tunnel.is_some() && saved.is_called(&entry.address);
    if !Saved::load().is_ok_and(|saved| saved.servers.iter().any(needs_tunnel)) {
        close_tunnel(tunnel, &address);
    }
}

/// Returns whether a program has a session through a tunnel that starts at `address`.
pub fn is_in_use(address: &Address) -> bool {
    let Address::Tls { endpoint, .. } = address else { return false };
    let users = Tunnel::users_file(endpoint.port).ok().and_then(|path| File::open(path).ok());
    users.is_some_and(|file| file.try_lock().is_err())
}

/// Reads the tunnels of the saved pool.
fn saved_tunnels() -> impl Iterator<Item = SavedTunnel> {
    Saved::load().unwrap_or_default().servers.into_iter().filter_map(|entry| {
        let address = servers::parse(&entry.address).ok()?;
        let Address::Tls { endpoint, .. } = address.clone() else { return None };
        Some(SavedTunnel { tunnel: entry.tunnel?, address, near_end: endpoint })
    })
}

/// Makes sure that each tunnel to a server of `pool` is open and has its watchdog. A tunnel closes when either machine
/// restarts.
pub fn open_tunnels(pool: &[Address]) {
    for SavedTunnel { tunnel, address, near_end } in saved_tunnels() {
        if !pool.iter().any(|server| server.has_same_endpoint(&address)) {
            continue;
        }
        if let Err(error) = open_tunnel(&tunnel, &near_end).and_then(|()| start_watchdog(&near_end)) {
            log::warn!("{error:#}");
        }
    }
}

/// Takes the lock of a tunnel's watchdog. Returns `None` if a watchdog holds it.
fn take_watchdog_lock(near_end: &Endpoint) -> Result<Option<File>> {
    let file = files::open_lock(&control_socket(near_end)?.with_extension(WATCHDOG_EXTENSION))?;
    Ok(file.try_lock().is_ok().then_some(file))
}

/// Starts a tunnel's watchdog, unless one runs.
fn start_watchdog(near_end: &Endpoint) -> Result<()> {
    // By this file, programs know that the port is a tunnel's.
    files::open_lock(&Tunnel::users_file(near_end.port)?)?;
    let has_watchdog = take_watchdog_lock(near_end)?.is_none();
    if has_watchdog {
        return Ok(());
    }
    // A shell starts the watchdog, so that it is no child of this process. `run` becomes the user's program, which may
    // wait for all of its children.
    let mut command = std::process::Command::new("/bin/sh");
    command.args(["-c", "\"$0\" join --keep-tunnel \"$1\" &"]);
    command.arg(std::env::current_exe()?).arg(near_end.to_string());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
    Ok(())
}

/// Makes this process the watchdog of the tunnel at `near_end`. It returns when the server has left the pool, or when
/// the tunnel cannot be opened and trying again is of no use.
pub fn run_watchdog(near_end: &Endpoint) -> Result<()> {
    crate::background::stand_apart();
    let Some(_lock) = take_watchdog_lock(near_end)? else { return Ok(()) };
    let find = || saved_tunnels().find(|saved| saved.near_end == *near_end);
    let mut pause = FIRST_PAUSE;
    while let Some(SavedTunnel { tunnel, address, .. }) = find() {
        match open(&tunnel, near_end, &["BatchMode=yes"]) {
            // The server has left the pool while the tunnel was being opened.
            Ok(()) if find().is_none() => close_tunnel(&tunnel, &address),
            Ok(()) => {
                pause = FIRST_PAUSE;
                // `ssh` holds a connection to its control socket open for as long as it lives.
                if let Ok(mut socket) = UnixStream::connect(control_socket(near_end)?) {
                    let _ = std::io::copy(&mut socket, &mut std::io::sink());
                }
            }
            Err(error) => {
                let said = format!("{error:#}");
                if !is_in_use(&address) || PERMANENT_ERRORS.iter().any(|words| said.contains(words)) {
                    return Err(error);
                }
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
        std::thread::sleep(pause);
    }
    Ok(())
}
