//! `outboard doctor`. It takes the steps that a program would, and names the first one that fails for each server.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use outboard_base::text::printable;
use outboard_base::threads::at_once;
use outboard_base::units::show_seconds;
use outboard_link::{Address, DialFailure};
use outboard_pool::choose::Wanted;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::{ListGpus, Reason, Version};
use outboard_server::tokens::now_seconds;
use outboard_worker::{Driver, LoadError};
use serde_json::json;

use crate::target::{Target, round_trip};
use crate::{libraries, output};

/// Beyond this, waiting for the network takes longer than most steps of a program do.
const FAR: Duration = Duration::from_millis(20);
const EXPIRING_SECONDS: u64 = 3 * 86_400;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Note,
    Fail,
}

type Finding = (Verdict, &'static str, String);
/// What was found of one server, or with none of this machine.
type Section = (Option<String>, Vec<Finding>);

pub fn run(args: Args) -> Result<ExitCode> {
    let (pool, here) = this_machine(&args.target);
    let mut sections = vec![(None, here)];
    sections.extend(pool.iter().map(|server| Some(server.to_string())).zip(at_once(&pool, examine)));
    if args.json { print_json(&sections) } else { print(&sections) }?;
    let failed = sections.iter().flat_map(|(_, findings)| findings).any(|(verdict, ..)| *verdict == Verdict::Fail);
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn print_json(sections: &[Section]) -> Result<()> {
    let checks = sections.iter().flat_map(|(server, findings)| {
        findings.iter().map(move |(verdict, subject, text)| {
            json!({ "server": server, "subject": subject, "verdict": verdict, "text": text })
        })
    });
    output::json(&json!({ "checks": checks.collect::<Vec<_>>() }))
}

fn print(sections: &[Section]) -> Result<()> {
    for (server, findings) in sections {
        output::line(printable(server.as_deref().unwrap_or("This machine")))?;
        for (verdict, subject, text) in findings {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Note => "note",
                Verdict::Fail => "FAIL",
            };
            output::line(format!("  {verdict:4}  {subject:11}  {}", printable(text)))?;
        }
    }
    Ok(())
}

fn this_machine(target: &Target) -> (Vec<Address>, Vec<Finding>) {
    let mut findings = vec![match libraries::cached() {
        Ok(folder) => {
            (Verdict::Ok, "library", format!("under `outboard run`, programs load {}/libcuda.so.1", folder.display()))
        }
        Err(error) => (Verdict::Fail, "library", format!("{error:#}")),
    }];
    let driver = Driver::nvidia();
    let loaded = match &driver {
        Ok(_) => "NVIDIA's driver, and not the pool",
        Err(LoadError::OurOwn) => "Outboard's libcuda.so.1",
        Err(_) => "no libcuda.so.1; `outboard lib DIR` writes one for LD_LIBRARY_PATH",
    };
    findings.push((Verdict::Ok, "library", format!("without it, they load {loaded}")));
    if let Ok(devices) = std::env::var("CUDA_VISIBLE_DEVICES") {
        let text = format!("CUDA_VISIBLE_DEVICES=\"{devices}\" decides which GPUs a program sees; unset it to see all");
        findings.push((Verdict::Note, "devices", text));
    }
    let pool = target.pool();
    findings.push(match &pool {
        Ok(pool) if !pool.is_empty() => (Verdict::Ok, "pool", output::count(pool.len(), "server")),
        Ok(_) if driver.is_ok() => (Verdict::Note, "pool", "empty, so `outboard run` uses this machine's GPUs".into()),
        Ok(_) => (Verdict::Fail, "pool", "empty; add a server with `outboard join ADDRESS`".into()),
        Err(error) => (Verdict::Fail, "pool", format!("{error:#}")),
    });
    (pool.unwrap_or_default(), findings)
}

/// The step at which `error` arises.
fn step_of(error: &ControlError) -> &'static str {
    match error {
        ControlError::Dial(error) => match error.cause {
            DialFailure::UnknownHost(_) => "name",
            DialFailure::WrongFingerprint | DialFailure::Handshake(_) => "certificate",
            DialFailure::Version(_) => "versions",
            _ => "port",
        },
        ControlError::Refused { refusal, .. } if refusal.reason == Reason::Version => "versions",
        ControlError::Refused { .. } => "token",
        ControlError::Silent { .. } | ControlError::Broken { .. } => "port",
    }
}

fn examine(address: &Address) -> Vec<Finding> {
    let mut findings = match address {
        Address::Tls { endpoint, .. } => vec![
            (Verdict::Ok, "name", format!("{} is known", endpoint.host)),
            (Verdict::Ok, "port", format!("{} leads to an Outboard server", endpoint.port)),
            (Verdict::Ok, "certificate", "matches the fingerprint".into()),
        ],
        _ => vec![(Verdict::Ok, "port", "the socket leads to an Outboard server".into())],
    };
    let asked = Connection::open(address).and_then(|mut connection| {
        Ok((
            connection.ask(&ListGpus {})?,
            round_trip(&mut connection)?,
            connection.welcome().cloned().unwrap_or_default(),
        ))
    });
    let (list, round_trip, welcome) = match asked {
        Ok(answers) => answers,
        Err(error) => {
            let step = step_of(&error);
            // A link's version is checked before the certificate is.
            let reached =
                if step == "versions" && matches!(error, ControlError::Dial(_)) { "certificate" } else { step };
            findings.truncate(findings.iter().take_while(|(_, subject, _)| *subject != reached).count());
            findings.push((Verdict::Fail, step, error.to_string()));
            return findings;
        }
    };
    findings.push((
        Verdict::Ok,
        "versions",
        format!("the server is {}, and this is {}", welcome.version, Version::ours()),
    ));
    let who = format!("you are {}{}", welcome.tenant, if welcome.operator { ", an operator" } else { "" });
    findings.push(match welcome.expires.map(|expiry| expiry.saturating_sub(now_seconds())) {
        Some(left) if left < EXPIRING_SECONDS => (
            Verdict::Note,
            "token",
            format!("{who} for {} more; ask the operator for a new address", show_seconds(left)),
        ),
        _ => (Verdict::Ok, "token", who),
    });
    let time = output::milliseconds(round_trip);
    findings.push(match round_trip < FAR {
        true => (Verdict::Ok, "latency", format!("a round trip takes {time}")),
        false => {
            (Verdict::Note, "latency", format!("every wait for a result costs {time}; a nearer server would be faster"))
        }
    });
    findings.push(match list.draining {
        true => (Verdict::Fail, "compute", "the server is draining; wait, or ask its operator".into()),
        false => compute(address).map_or_else(
            |error| (Verdict::Fail, "compute", format!("{error:#}")),
            |text| (Verdict::Ok, "compute", text),
        ),
    });
    findings
}

/// Runs the demo's program on the server, and returns its conclusion.
fn compute(address: &Address) -> Result<String> {
    let mut program = super::demo::program()?;
    super::run::prepare(&mut program, std::slice::from_ref(address), &Wanted::default(), None)?;
    let ended = program.env("OUTBOARD_LOG", "warn").output()?;
    let (printed, complained) = (String::from_utf8_lossy(&ended.stdout), String::from_utf8_lossy(&ended.stderr));
    let complaint = complained.lines().next().map_or(ended.status.to_string(), |line| line.replace("outboard: ", ""));
    anyhow::ensure!(ended.status.success(), "{complaint}; the server's log may say more");
    Ok(printed.lines().next_back().unwrap_or_default().into())
}
