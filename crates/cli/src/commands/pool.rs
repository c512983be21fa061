//! `outboard pool`. It lets servers join a pool and leave it, and backs the pool's head up.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use outboard_base::units::{parse_duration, show_bytes, show_seconds};
use outboard_link::{Address, Endpoint};
use outboard_pool::{Connection, members, servers};
use outboard_protocol::control::pool::{Invite, ListMembers, MemberInfo, RemoveMember};
use outboard_server::membership::{self, Contents};

use crate::output;
use crate::target::{self, Local, Target, ask_heads};

/// The arguments of `outboard pool`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print an invitation, with which one server can join this one's pool
    #[command(mut_arg("server", target::instead_of_local))]
    Invite {
        /// How long the invitation is good for
        #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
        expires: Duration,
        #[command(flatten)]
        target: Target,
    },
    /// List the pool's servers, as its head sees them
    Members {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Take a server out of the pool, which ends the sessions of the pool's tokens there
    #[command(mut_arg("server", target::instead_of_local))]
    Remove {
        /// The server, as `outboard pool members` shows it
        #[arg(value_name = "HOST:PORT")]
        member: Endpoint,
        #[command(flatten)]
        target: Target,
    },
    /// Write the head's key, tokens, members and usage to a new file
    Backup {
        /// The file, which holds the head's private key
        file: PathBuf,
        #[command(flatten)]
        local: Local,
    },
    /// Make a new state folder from a backup
    Restore {
        /// What `outboard pool backup` wrote
        file: PathBuf,
        #[command(flatten)]
        local: Local,
    },
}

/// Carries out one action on the pool.
pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Invite { expires, target } => invite(expires, &target)?,
        Action::Members { json, target } => return list_members(json, &target),
        Action::Remove { member, target } => {
            open_head(&target)?.ask(&RemoveMember { endpoint: member.to_string() })?;
            output::line(format!("Removed {member} from the pool"))?;
        }
        Action::Backup { file, local } => {
            let contents = membership::back_up(&local.state_dir()?, &file)?;
            output::line(format!("Saved {} in {}", describe(contents), file.display()))?;
        }
        Action::Restore { file, local } => {
            let contents = membership::restore(&local.state_dir()?, &file)?;
            output::line(format!("Restored {}; start the head with `outboard serve`", describe(contents)))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn open_head(target: &Target) -> Result<Connection> {
    let named = target.named_or_local()?;
    let [server] = &named[..] else { bail!("give --server one address, an operator's of the pool") };
    if !matches!(server, Address::Tls { .. }) {
        return Ok(Connection::open(server)?);
    }
    // The server that an address names need not be the head now.
    let heads = ask_heads(members::with_members(named), &ListMembers {})?.answered;
    Ok(Connection::open(&heads.first().context("no head has answered")?.0)?)
}

fn invite(expires: Duration, target: &Target) -> Result<()> {
    let invitation = open_head(target)?.ask(&Invite { seconds: expires.as_secs() })?;
    let address: Address = invitation.address.0.as_str().context("the head sent no invitation")?.parse()?;
    if servers::is_only_local(&address) {
        output::note(format!("only servers on the head's machine can reach {address}; for others, give it --listen"));
    }
    output::line(address.with_token())
}

fn list_members(json: bool, target: &Target) -> Result<ExitCode> {
    let mut answers = ask_heads(target.servers()?, &ListMembers {})?;
    let members: Vec<MemberInfo> = answers.answered.iter().flat_map(|(_, list)| list.members.clone()).collect();
    // The head's own word on its members is in the list.
    answers.unreachable.retain(|silent| !members.iter().any(|member| member.server == silent.server));
    if json {
        output::json(&serde_json::json!({ "members": members, "unreachable": answers.unreachable }))?;
    } else {
        let heads = ["SERVER", "ROLE", "STATE", "GPUS", "IDLE", "FREE", "RELEASE", "LAST HEARD"];
        output::table(heads, members.into_iter().map(cells))?;
    }
    Ok(answers.conclude())
}

fn cells(MemberInfo { server, role, state, release, gpus, silent_seconds }: MemberInfo) -> [String; 8] {
    let idle = gpus.iter().filter(|gpu| gpu.jobs == 0).count();
    let free = show_bytes(gpus.iter().map(|gpu| gpu.free_bytes).fold(0, u64::saturating_add));
    let heard = silent_seconds.map_or("-".into(), |seconds| format!("{} ago", show_seconds(seconds)));
    [server, role, state, gpus.len().to_string(), idle.to_string(), free, release.unwrap_or("-".into()), heard]
}

fn describe(Contents { members, tokens }: Contents) -> String {
    format!("the head with {} and {}", output::count(members, "other server"), output::count(tokens, "token"))
}
