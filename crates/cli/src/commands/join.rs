//! `outboard join`. A server is saved only once it has answered, so the pool holds no typing mistake.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use outboard_link::{Address, Endpoint};
use outboard_pool::logging::printable;
use outboard_pool::servers::{self, Entry, PoolError, Saved};
use outboard_pool::units::{hex, show_bytes};
use outboard_pool::{Connection, ControlError, stored};
use outboard_wire::control::{GpuList, ListGpus};

use crate::output;
use crate::ssh::{self, Machine};

#[derive(clap::Args)]
pub struct Args {
    /// What `outboard token create` printed; - to read it from standard input; or ssh://USER@HOST to set a server up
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

pub fn run(args: Args) -> Result<ExitCode> {
    if args.keep_tunnel {
        return ssh::keep_open(&args.address.parse()?).map(|()| ExitCode::SUCCESS);
    }
    let mut text = args.address.clone();
    if text == "-" {
        text.clear();
        std::io::stdin().read_line(&mut text).context("cannot read the address")?;
    }
    // A damaged pool file is found before anything is set up.
    Saved::load()?.addresses()?;
    let text = outboard_link::unwrap_pasted(&text);
    let (address, entry) = if text.starts_with("ssh://") {
        by_ssh(&Machine::new(&args.ssh, text)?, &args)?
    } else {
        ensure!(args.serve.is_empty(), "options after -- are for ssh:// addresses only");
        (servers::parse(text)?, Entry::default())
    };
    let entry = Entry { address: address.with_token(), ..entry };
    let list = list_gpus(&address).inspect_err(|_| close_tunnel(&entry))?;
    let replaced = stored::update(&Saved::path()?, |saved: &mut Saved| {
        let same = |old: &mut Entry| {
            let same_origin = old.origin.is_some() && old.origin == entry.origin;
            same_origin || servers::parse(&old.address).is_ok_and(|old| same_server(&old, &address))
        };
        let mut entry = entry.clone();
        let mut replaced: Vec<Entry> = saved.servers.extract_if(.., same).collect();
        // A new token for a server behind a tunnel still needs that tunnel.
        if let Some(old) = replaced.iter_mut().find(|old| entry.origin.is_none() && old.is_called(&entry.address)) {
            (entry.tunnel, entry.origin) = (old.tunnel.take(), old.origin.take());
        }
        saved.servers.push(entry);
        Ok::<_, PoolError>(replaced)
    })?;
    replaced.iter().for_each(close_tunnel);
    ssh::open_tunnels(std::slice::from_ref(&address));

    let through = entry.tunnel.map_or(String::new(), |tunnel| format!(", a tunnel through {}", tunnel.destination));
    output::line(format!("Joined {address}{through}"))?;
    for gpu in list.gpus {
        output::line(format!("GPU {}: {}, {}", gpu.index, printable(&gpu.card.name), show_bytes(gpu.memory_bytes)))?;
    }
    if std::env::var_os(servers::VARIABLE).is_some_and(|value| !value.is_empty()) {
        log::warn!("{} is set, and hides the saved pool until you unset it", servers::VARIABLE);
    }
    Ok(ExitCode::SUCCESS)
}

pub fn close_tunnel(entry: &Entry) {
    if let (Some(tunnel), Ok(address)) = (&entry.tunnel, servers::parse(&entry.address)) {
        ssh::close_tunnel(tunnel, &address);
    }
}

fn list_gpus(address: &Address) -> Result<GpuList, ControlError> {
    Connection::open(address)?.ask(&ListGpus {})
}

/// One key at two places is one server, whose GPUs must not count twice.
fn same_server(one: &Address, other: &Address) -> bool {
    match (one, other) {
        (Address::Tls { fingerprint: one, .. }, Address::Tls { fingerprint: other, .. }) if one == other => true,
        _ => one.to_string() == other.to_string(),
    }
}

fn by_ssh(machine: &Machine, args: &Args) -> Result<(Address, Entry)> {
    let host = rustix::system::uname().nodename().to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let name = format!("ssh/{host}-{}", hex(&outboard_pool::random::<3>()?));
    let enrolment = machine.enrol(&args.remote_dir, &name, &args.serve)?;
    let Address::Tls { token, endpoint: advertised, fingerprint } = enrolment.address.parse()? else {
        bail!("the other machine's answer is malformed");
    };
    let at = |endpoint| Address::Tls { token: token.clone(), endpoint, fingerprint };
    let entry = Entry { origin: Some(machine.destination.clone()), ..Entry::default() };

    let listen = enrolment.listen;
    let direct = match enrolment.advertised {
        true => Some(advertised),
        false if listen.ip().is_loopback() => None,
        false => machine.host_name().map(|host| Endpoint { host, port: advertised.port }),
    };
    if let Some(address) = direct.map(at).filter(|address| list_gpus(address).is_ok()) {
        return Ok((address, entry));
    }
    let far_end =
        if listen.ip().is_unspecified() { SocketAddr::from((Ipv4Addr::LOCALHOST, listen.port())) } else { listen };
    let (near_end, tunnel) = machine.new_tunnel(&far_end.into())?;
    Ok((at(near_end), Entry { tunnel: Some(tunnel), ..entry }))
}
