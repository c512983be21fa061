//! `outboard doctor`. It takes the steps that a program would, and names the first one that fails for each server.

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use outboard_base::text::printable;
use outboard_base::threads::at_once;
use outboard_base::units::show_seconds;
use outboard_link::{Address, DialFailure};
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::{GpuList, ListGpus, Reason, Version, Welcome};
use outboard_server::tokens::now_seconds;
use outboard_worker::{Driver, LoadError};
use serde_json::json;

use crate::target::{Target, round_trip};
use crate::{launch, libraries, output};

/// Beyond this, waiting for the network takes longer than most steps of a program do.
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(20);
/// A token that expires within this time gets a note.
const EXPIRING_SECONDS: u64 = 3 * 86_400;

/// What happens to managed memory that cannot be paged.
const UNPAGED: &str = "managed memory stays in RAM beside a local GPU, and comes from a remote one at each wait";

/// The arguments of `outboard doctor`.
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

/// What a finding is about.
#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Library,
    Devices,
    Memory,
    Pool,
    Name,
    Port,
    Certificate,
    Versions,
    Token,
    Latency,
    Compute,
}

impl Subject {
    fn name(self) -> &'static str {
        match self {
            Subject::Library => "library",
            Subject::Devices => "devices",
            Subject::Memory => "memory",
            Subject::Pool => "pool",
            Subject::Name => "name",
            Subject::Port => "port",
            Subject::Certificate => "certificate",
            Subject::Versions => "versions",
            Subject::Token => "token",
            Subject::Latency => "latency",
            Subject::Compute => "compute",
        }
    }

    fn ok(self, text: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Ok, subject: self, text: text.into() }
    }

    fn note(self, text: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Note, subject: self, text: text.into() }
    }

    fn fail(self, text: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Fail, subject: self, text: text.into() }
    }
}

/// The result of one check.
struct Finding {
    verdict: Verdict,
    subject: Subject,
    text: String,
}
/// The findings of one server, or of this machine if `server` is `None`.
struct Section {
    server: Option<String>,
    findings: Vec<Finding>,
}

/// What a server has answered.
struct ServerAnswers {
    list: GpuList,
    round_trip: Duration,
    welcome: Welcome,
}

/// Checks this machine and each server. The command fails if any check does.
pub fn run(args: Args) -> Result<ExitCode> {
    let (pool, findings) = examine_this_machine(&args.target);
    let mut sections = vec![Section { server: None, findings }];
    sections.extend(at_once(&pool, |server| Section { server: Some(server.to_string()), findings: examine(server) }));
    if args.json {
        print_json(&sections)?;
    } else {
        print(&sections)?;
    }
    let has_failed =
        sections.iter().flat_map(|section| &section.findings).any(|finding| finding.verdict == Verdict::Fail);
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn print_json(sections: &[Section]) -> Result<()> {
    let mut checks = Vec::new();
    for Section { server, findings } in sections {
        for Finding { verdict, subject, text } in findings {
            checks.push(json!({ "server": server, "subject": subject.name(), "verdict": verdict, "text": text }));
        }
    }
    output::json(&json!({ "checks": checks }))
}

fn print(sections: &[Section]) -> Result<()> {
    for Section { server, findings } in sections {
        output::line(printable(server.as_deref().unwrap_or("This machine")))?;
        for Finding { verdict, subject, text } in findings {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Note => "note",
                Verdict::Fail => "FAIL",
            };
            output::line(format!("  {verdict:4}  {:11}  {}", subject.name(), printable(text)))?;
        }
    }
    Ok(())
}

/// Returns the pool, and the findings of this machine.
fn examine_this_machine(target: &Target) -> (Vec<Address>, Vec<Finding>) {
    let mut findings = Vec::new();
    findings.push(match libraries::cached() {
        Ok(folder) => {
            Subject::Library.ok(format!("under `outboard run`, programs load {}/libcuda.so.1", folder.display()))
        }
        Err(error) => Subject::Library.fail(format!("{error:#}")),
    });
    let driver = Driver::nvidia();
    let loaded = match &driver {
        Ok(_) => "NVIDIA's driver, and not the pool",
        Err(LoadError::OurOwn) => "Outboard's libcuda.so.1",
        Err(_) => "no libcuda.so.1; `outboard lib DIR` writes one for LD_LIBRARY_PATH",
    };
    findings.push(Subject::Library.ok(format!("without it, they load {loaded}")));
    if let Ok(devices) = std::env::var("CUDA_VISIBLE_DEVICES") {
        let text = format!("CUDA_VISIBLE_DEVICES=\"{devices}\" decides which GPUs a program sees; unset it to see all");
        findings.push(Subject::Devices.note(text));
    }
    findings.push(match outboard_userfault::open_for_paging() {
        Ok(_) => Subject::Memory.ok("managed memory comes from the GPU when a program touches it"),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Subject::Memory.ok(format!("{UNPAGED}; for the card's own speed, give programs access to /dev/userfaultfd"))
        }
        Err(_) => Subject::Memory.ok(format!("{UNPAGED}; the card's own speed needs Linux 6.8 with userfaultfd")),
    });
    let pool = target.pool();
    findings.push(match &pool {
        Ok(pool) if !pool.is_empty() => Subject::Pool.ok(output::count(pool.len(), "server")),
        Ok(_) if driver.is_ok() => Subject::Pool.note("empty, so `outboard run` uses this machine's GPUs"),
        Ok(_) => Subject::Pool.fail("empty; add a server with `outboard join ADDRESS`"),
        Err(error) => Subject::Pool.fail(format!("{error:#}")),
    });
    (pool.unwrap_or_default(), findings)
}

/// Returns the step of connecting at which `error` arises.
fn step_of(error: &ControlError) -> Subject {
    match error {
        ControlError::Dial(error) => match error.cause {
            DialFailure::UnknownHost(_) => Subject::Name,
            DialFailure::WrongFingerprint | DialFailure::Handshake(_) => Subject::Certificate,
            DialFailure::Version(_) => Subject::Versions,
            _ => Subject::Port,
        },
        ControlError::Refused { refusal, .. } if refusal.reason == Reason::Version => Subject::Versions,
        ControlError::Refused { .. } => Subject::Token,
        ControlError::Silent { .. } | ControlError::Broken { .. } => Subject::Port,
    }
}

/// Returns the findings of one server.
fn examine(address: &Address) -> Vec<Finding> {
    // These hold if the server answers. If it does not, those from the failed step on are taken out again.
    let mut findings = match address {
        Address::Tls { endpoint, .. } => vec![
            Subject::Name.ok(format!("{} is known", endpoint.host)),
            Subject::Port.ok(format!("{} leads to an Outboard server", endpoint.port)),
            Subject::Certificate.ok("matches the fingerprint"),
        ],
        Address::Unix(_) => vec![Subject::Port.ok("the socket leads to an Outboard server")],
    };
    let ServerAnswers { list, round_trip, welcome } = match ask(address) {
        Ok(answers) => answers,
        Err(error) => {
            let failed_step = step_of(&error);
            // A link's version is checked before the certificate is.
            let is_link_version = failed_step == Subject::Versions && matches!(error, ControlError::Dial(_));
            let first_not_passed = if is_link_version { Subject::Certificate } else { failed_step };
            if let Some(position) = findings.iter().position(|finding| finding.subject == first_not_passed) {
                findings.truncate(position);
            }
            findings.push(failed_step.fail(error.to_string()));
            return findings;
        }
    };
    findings.push(Subject::Versions.ok(format!("the server is {}, and this is {}", welcome.version, Version::ours())));
    findings.push(judge_token(&welcome));
    findings.push(judge_latency(round_trip));
    if list.draining {
        findings.push(Subject::Compute.fail("the server is draining; wait, or ask its operator"));
        return findings;
    }
    findings.push(match compute(address) {
        Ok(conclusion) => Subject::Compute.ok(conclusion),
        Err(error) => Subject::Compute.fail(format!("{error:#}")),
    });
    findings
}

fn ask(address: &Address) -> Result<ServerAnswers, ControlError> {
    let mut connection = Connection::open(address)?;
    let list = connection.ask(&ListGpus {})?;
    let round_trip = round_trip(&mut connection)?;
    Ok(ServerAnswers { list, round_trip, welcome: connection.welcome().cloned().unwrap_or_default() })
}

fn judge_token(welcome: &Welcome) -> Finding {
    let who = format!("you are {}{}", welcome.tenant, if welcome.operator { ", an operator" } else { "" });
    match welcome.expires.map(|expiry| expiry.saturating_sub(now_seconds())) {
        Some(left_seconds) if left_seconds < EXPIRING_SECONDS => {
            let left = show_seconds(left_seconds);
            Subject::Token.note(format!("{who} for {left} more; ask the operator for a new address"))
        }
        _ => Subject::Token.ok(who),
    }
}

fn judge_latency(round_trip: Duration) -> Finding {
    let time = output::milliseconds(round_trip);
    if round_trip < SLOW_ROUND_TRIP {
        return Subject::Latency.ok(format!("a round trip takes {time}"));
    }
    Subject::Latency.note(format!("every wait for a result costs {time}; a nearer server would be faster"))
}

/// Runs the demo's program on the server, and returns its conclusion.
fn compute(address: &Address) -> Result<String> {
    let mut program = super::demo::program()?;
    launch::prepare_own_program(&mut program, std::slice::from_ref(address))?;
    let ended = program.env("OUTBOARD_LOG", "warn").output()?;
    let printed = String::from_utf8_lossy(&ended.stdout);
    let complained = String::from_utf8_lossy(&ended.stderr);
    let complaint = complained.lines().next().map_or(ended.status.to_string(), |line| line.replace("outboard: ", ""));
    anyhow::ensure!(ended.status.success(), "{complaint}; the server's log may say more");
    Ok(printed.lines().next_back().unwrap_or_default().into())
}
