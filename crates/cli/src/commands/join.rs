//! `outboard join`. A server is saved only once it has answered, so the pool holds no typing mistake.

mod by_ssh;

use std::io::{BufRead, IsTerminal, Read};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use outboard_base::stored;
use outboard_base::text::{self, printable};
use outboard_base::units::show_bytes;
use outboard_link::Address;
use outboard_pool::Connection;
use outboard_pool::servers::{self, Entry, PoolError, Saved};
use outboard_protocol::control::ListGpus;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::target::greet;
use crate::{output, ssh};

/// The lines of one paste reach a terminal sooner after each other than this.
const PASTE_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// The arguments of `outboard join`.
#[derive(clap::Args)]
pub struct Args {
    /// What `outboard token create` printed; - to read a list from standard input; or ssh://USER@HOST to set a server
    /// up
    address: String,
    /// For ssh://, the program and its options, such as "ssh -i KEY"
    #[arg(long, value_name = "COMMAND", env = "OUTBOARD_SSH", default_value = "ssh")]
    ssh: String,
    /// For ssh://, where to put the program, from the home folder
    #[arg(long, value_name = "DIR", default_value = ".local/share/outboard")]
    remote_dir: String,
    /// For ssh://, options of `outboard serve`
    #[arg(last = true, value_name = "SERVE OPTIONS")]
    serve: Vec<String>,
    /// The address is the near end of a tunnel, which this process is to keep open
    #[arg(long, hide = true)]
    keep_tunnel: bool,
}

/// A server that the user named.
enum NamedServer {
    Address(Address),
    Machine(servers::Login),
}

/// Joins each server that the user has named. One that fails does not keep the others out.
pub fn run(args: Args) -> Result<ExitCode> {
    if args.keep_tunnel {
        ssh::run_watchdog(&args.address.parse()?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let named = if args.address == "-" { parse_input(&args)? } else { vec![parse(&args.address, &args)?] };
    // A damaged pool file is found before anything is set up.
    Saved::load()?.addresses()?;
    let mut failures = 0;
    for server in &named {
        if let Err(error) = join(server, &args) {
            output::note(format!("{error:#}"));
            failures += 1;
        }
    }
    if failures < named.len() && std::env::var_os(servers::VARIABLE).is_some_and(|value| !value.is_empty()) {
        log::warn!("{} is set, and hides the saved pool until you unset it", servers::VARIABLE);
    }
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn parse(text: &str, args: &Args) -> Result<NamedServer> {
    let text = outboard_link::trim_pasted(text);
    if text.starts_with("ssh://") {
        return Ok(NamedServer::Machine(ssh::login(&args.ssh, text)?));
    }
    ensure!(args.serve.is_empty(), "options after -- are for ssh:// addresses only");
    Ok(NamedServer::Address(servers::parse(text)?))
}

/// Returns the servers that standard input lists. If any address is malformed, none is joined.
fn parse_input(args: &Args) -> Result<Vec<NamedServer>> {
    let unreadable = "cannot read the addresses on standard input";
    let text = text::decode(&read_input().context(unreadable)?).context(unreadable)?;
    let mut named = Vec::new();
    for (item, number) in servers::split_list(&text).zip(1..) {
        let malformed =
            |error| anyhow!("nothing was joined, since address {number} on standard input is malformed: {error}");
        named.push(parse(item, args).map_err(malformed)?);
    }
    ensure!(!named.is_empty(), "standard input holds no address; give it what `outboard token create` printed");
    Ok(named)
}

/// Reads all of a file or pipe. Of a terminal it reads one line and any that were pasted with it, so that Enter ends
/// the input.
fn read_input() -> std::io::Result<Vec<u8>> {
    let mut input = std::io::stdin().lock();
    let mut bytes = Vec::new();
    if !input.is_terminal() {
        input.read_to_end(&mut bytes)?;
        return Ok(bytes);
    }
    while input.read_until(b'\n', &mut bytes)? > 0 {
        if poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&PASTE_PAUSE))? == 0 {
            break;
        }
    }
    Ok(bytes)
}

/// Checks that a server answers, saves it, and prints its GPUs.
fn join(named: &NamedServer, args: &Args) -> Result<()> {
    let entry = match named {
        NamedServer::Address(address) => Entry { address: address.with_token(), ..Entry::default() },
        NamedServer::Machine(login) => by_ssh::set_up(login, &args.remote_dir, &args.serve)?,
    };
    let address = servers::parse(&entry.address)?;
    let ask_and_save = || -> Result<_> {
        let mut connection = Connection::open(&address)?;
        let list = connection.ask(&ListGpus {})?;
        Ok((list, save(entry.clone(), &connection)?))
    };
    let saved = ask_and_save();
    if saved.is_err() {
        ssh::close_tunnel_unless_saved(&entry);
    }
    let (list, replaced) = saved?;
    for old in &replaced {
        ssh::close_tunnel_unless_saved(old);
    }
    ssh::open_tunnels(std::slice::from_ref(&address));

    let mut news = format!("Joined {address}");
    if let Some(tunnel) = &entry.tunnel {
        news += &format!(", a tunnel through {}", tunnel.login.destination);
    }
    for old in replaced.iter().filter_map(|old| servers::parse(&old.address).ok()) {
        if !old.has_same_endpoint(&address) {
            news += &format!(", in place of {old}");
        }
    }
    output::line(news)?;
    for gpu in list.gpus {
        output::line(format!("GPU {}: {}, {}", gpu.index, printable(&gpu.card.name), show_bytes(gpu.memory_bytes)))?;
    }
    Ok(())
}

/// Saves `entry`, whose server has answered on `connection`, and returns the entries that it replaces.
fn save(mut entry: Entry, connection: &Connection) -> Result<Vec<Entry>> {
    let address = connection.address();
    // Asking the old addresses takes time, so it comes before the file is locked.
    let mut outdated = vec![address.clone()];
    for old in Saved::load()?.servers {
        let old_address = servers::parse(&old.address)?;
        if check_if_superseded(&old, &old_address, &entry, connection)? {
            outdated.push(old_address);
        }
    }
    let is_outdated = |old: &mut Entry| {
        servers::parse(&old.address).is_ok_and(|old| outdated.iter().any(|known| known.has_same_endpoint(&old)))
    };
    let replaced = stored::update(&Saved::path()?, |saved: &mut Saved| {
        let replaced: Vec<Entry> = saved.servers.extract_if(.., is_outdated).collect();
        for old in &replaced {
            inherit(&mut entry, address, old);
        }
        saved.servers.push(entry);
        Ok::<_, PoolError>(replaced)
    })?;
    Ok(replaced)
}

/// Returns whether `old` is a stale address of the server of `entry`. Finding out may take a request to that address.
///
/// Servers can share a key, as those of one Helm release do, and a machine can have several servers. So an address at
/// which another server still answers is kept. It is an error if programs still use the old address's tunnel.
fn check_if_superseded(old: &Entry, old_address: &Address, entry: &Entry, connection: &Connection) -> Result<bool> {
    let address = connection.address();
    let same_origin = old.origin.is_some() && old.origin == entry.origin;
    if old_address.has_same_endpoint(address) || !(same_origin || have_same_key(old_address, address)) {
        return Ok(false);
    }
    let Ok(old_connection) = greet(old_address) else { return Ok(true) };
    if !old_connection.is_to_same_server(connection) {
        return Ok(false);
    }
    ensure!(
        old.tunnel.is_none() || !ssh::is_in_use(old_address),
        "programs are using this server through the tunnel at {old_address}; join again when they have ended"
    );
    Ok(true)
}

fn have_same_key(one: &Address, other: &Address) -> bool {
    matches!((one, other), (Address::Tls { fingerprint: one, .. }, Address::Tls { fingerprint: other, .. }) if one == other)
}

/// Gives `entry`, which is at `address`, what it still needs of the entry that it replaces.
fn inherit(entry: &mut Entry, address: &Address, old: &Entry) {
    let Ok(old_address) = servers::parse(&old.address) else { return };
    // A new token for a server behind a tunnel still needs that tunnel.
    if entry.origin.is_none() && old_address.has_same_endpoint(address) {
        entry.tunnel = old.tunnel.clone();
        entry.origin = old.origin.clone();
    }
    if entry.ssh_token.is_none() && have_same_key(&old_address, address) {
        entry.ssh_token = old.ssh_token.clone();
    }
}
