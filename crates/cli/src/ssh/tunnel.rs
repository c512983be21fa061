//! Tunnels to servers that have no open port. Each is an `ssh` in the background, and beside it a keeper: a process of
//! ours that opens it again when it closes, so that running programs can dial again.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outboard_base::{files, folders};
use outboard_link::{Address, Endpoint};
use outboard_pool::servers::{self, Login, Saved, Tunnel};

use super::{command, login_command};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// What `ssh` says when trying again cannot help, and might get this machine banned.
const HOPELESS: [&str; 3] = ["Permission denied", "Host key verification failed", "Too many authentication failures"];

/// The socket by which the tunnel's `ssh` is found again.
fn control_socket(near_end: &Endpoint) -> Result<PathBuf> {
    Ok(folders::config()?.join(format!("ssh-{}", near_end.port)))
}

/// `socket` as `ssh -S` takes it, which expands `%`.
fn control_path(socket: &Path) -> String {
    socket.to_string_lossy().replace('%', "%%")
}

/// Opens `tunnel` from `near_end`, unless it is open. `ssh` may ask the user for a password.
pub fn open_tunnel(tunnel: &Tunnel, near_end: &Endpoint) -> Result<()> {
    open(tunnel, near_end, &[])
}

/// `ClearAllForwardings` is the only way to leave out the forwardings of the user's configuration, and it clears those
/// of the command line too. So a master connection starts with none, and is then asked to add ours.
fn open(tunnel: &Tunnel, near_end: &Endpoint, more_settings: &[&str]) -> Result<()> {
    let socket = control_socket(near_end)?;
    files::create_private_dir(&folders::config()?)?;
    let _lock = files::lock(&socket.with_extension("lock"))?;
    let add_forwarding = || {
        let forwarding = format!("{near_end}:{}", tunnel.far_end);
        ask_master(&tunnel.login, &socket, &["-O", "forward", "-L", &forwarding])
            .with_context(|| format!("cannot forward {near_end}, so check that no other program listens there"))
            .inspect_err(|_| _ = ask_master(&tunnel.login, &socket, &["-O", "exit"]))
    };
    let opened = if UnixStream::connect(&socket).is_err() {
        start_master(&tunnel.login, &socket, more_settings).and_then(|()| add_forwarding())
    } else if TcpListener::bind(near_end.to_string()).is_ok() {
        // A command was killed between the two steps.
        add_forwarding()
    } else {
        Ok(())
    };
    opened.with_context(|| format!("cannot open a tunnel through {}", tunnel.login.destination))
}

fn start_master(login: &Login, socket: &Path, more_settings: &[&str]) -> Result<()> {
    let _ = std::fs::remove_file(socket);
    // A dead path is given up after 15 s, which leaves most of a session's grace period for a new one. The log's last
    // line must be the cause of a failure, whatever level the user's configuration has.
    let mut settings = vec!["ServerAliveInterval=5", "ServerAliveCountMax=3", "ControlPersist=no", "LogLevel=ERROR"];
    settings.extend(more_settings);
    let mut command = login_command(login, &["-f", "-N", "-M", "-S", &control_path(socket)], &settings);
    // It stays in the background, where it must not hold a pipe of ours open.
    let log = socket.with_extension("log");
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?).status()?;
    let said = std::fs::read_to_string(&log).unwrap_or_default();
    let said = said.lines().next_back().unwrap_or("ssh failed");
    ensure!(status.success(), "{said}; check that `ssh {}` works", login.destination);
    Ok(())
}

/// Gives the master connection an order. It reads no configuration, whose forwardings would be sent along.
fn ask_master(login: &Login, socket: &Path, order: &[&str]) -> Result<()> {
    let path = control_path(socket);
    let options = [&["-F", "/dev/null", "-S", &path], order].concat();
    let output = command(login, &options).stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.lines().next().unwrap_or("ssh failed"));
    Ok(())
}

/// Closes the tunnel that starts at `address`, and removes its files.
pub fn close_tunnel(tunnel: &Tunnel, address: &Address) {
    let Address::Tls { endpoint, .. } = address else { return };
    let Ok(socket) = control_socket(endpoint) else { return };
    let _ = ask_master(&tunnel.login, &socket, &["-O", "exit"]);
    ["lock", "log", "users", "keeper"].iter().for_each(|kind| drop(std::fs::remove_file(socket.with_extension(kind))));
}

/// Whether a program has a session through a tunnel that starts at `address`.
pub fn is_in_use(address: &Address) -> bool {
    let Address::Tls { endpoint, .. } = address else { return false };
    let users = Tunnel::users_file(endpoint.port).ok().and_then(|path| File::open(path).ok());
    users.is_some_and(|file| file.try_lock().is_err())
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
    for (tunnel, _, near_end) in
        saved().filter(|(_, address, _)| pool.iter().any(|server| server.has_same_endpoint(address)))
    {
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
                let said = format!("{error:#}");
                if !is_in_use(&address) || HOPELESS.iter().any(|words| said.contains(words)) {
                    return Err(error);
                }
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
        std::thread::sleep(pause);
    }
    Ok(())
}
