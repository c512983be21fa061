//! `outboard top`: a live view of the pool's GPUs, sessions and turns.

use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, ensure};
use outboard_base::text::printable;
use outboard_base::units::{parse_duration, show_bytes, show_seconds};
use outboard_link::Address;
use outboard_protocol::control::history::{GetTimeline, Timeline};
use outboard_protocol::control::{Gpu, GpuList, ListGpus, ListSessions, SessionInfo};
use outboard_server::SessionState;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};

use crate::output;
use crate::screen::Screen;
use crate::target::{Answers, Target, ask_all};

/// The turns of this many seconds are shown, one character for each.
const TURN_SECONDS: u64 = 15;
const BAR_CHARS: usize = 20;
const CTRL_C: u8 = 3;

/// The arguments of `outboard top`.
#[derive(clap::Args)]
pub struct Args {
    /// Print the view once, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    /// Print GPUs, sessions and turns once, as JSON
    #[arg(long)]
    json: bool,
    /// The time between updates
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    target: Target,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = parse_duration(text)?;
    ensure!(!interval.is_zero(), "give a time above 0, such as 1s");
    Ok(interval)
}

/// What one server has at one moment.
struct Snapshot {
    gpus: GpuList,
    sessions: Vec<SessionInfo>,
    timeline: Timeline,
}

fn take_snapshots(servers: &[Address]) -> Answers<Snapshot> {
    ask_all(servers.to_vec(), |server| {
        let gpus = server.ask(&ListGpus {})?;
        let sessions = server.ask(&ListSessions {})?.sessions;
        let timeline = server.ask(&GetTimeline { seconds: TURN_SECONDS })?;
        Ok(Snapshot { gpus, sessions, timeline })
    })
}

/// Draws `part` as a share of `whole`.
fn bar(part: u64, whole: u64) -> String {
    let filled = ((part as f64 / whole.max(1) as f64 * BAR_CHARS as f64).ceil() as usize).min(BAR_CHARS);
    format!("[{:BAR_CHARS$}]", "|".repeat(filled))
}

/// Writes a text like "64 MiB of 1 GiB".
fn part(part_bytes: u64, whole_bytes: u64) -> String {
    format!("{} of {}", show_bytes(part_bytes), show_bytes(whole_bytes))
}

/// Draws a session's turns, with one character for each second: the most active state that the session had in it.
fn turns(timeline: &Timeline, session: &str) -> String {
    let spans: Vec<_> = timeline.spans.iter().filter(|span| span.session == session).collect();
    let mut marks = String::new();
    for seconds_ago in (0..TURN_SECONDS).rev() {
        let end_ms = timeline.now_ms.saturating_sub(seconds_ago * 1000);
        let start_ms = end_ms.saturating_sub(1000);
        let overlapping = spans.iter().filter(|span| span.from_ms < end_ms && span.to_ms > start_ms);
        let states: Vec<_> = overlapping.map(|span| SessionState::from_name(&span.state)).collect();
        marks.push(if states.contains(&Some(SessionState::Running)) {
            '#'
        } else if states.contains(&Some(SessionState::Waiting)) {
            'w'
        } else if states.is_empty() {
            ' '
        } else {
            '.'
        });
    }
    marks
}

/// Returns the line that adds several servers up.
fn summary(answered: &[(Address, Snapshot)]) -> String {
    let gpus = Vec::from_iter(answered.iter().flat_map(|(_, snapshot)| &snapshot.gpus.gpus));
    let bytes = |of: fn(&Gpu) -> u64| gpus.iter().map(|gpu| of(gpu)).fold(0, u64::saturating_add);
    format!(
        "All {} servers: {}, {} idle, {} in use",
        answered.len(),
        output::count(gpus.len(), "GPU"),
        gpus.iter().filter(|gpu| gpu.sessions == 0).count(),
        part(bytes(|gpu| gpu.used_bytes), bytes(|gpu| gpu.pool_bytes))
    )
}

/// Returns the lines that show all servers.
fn view(answered: &[(Address, Snapshot)]) -> Vec<String> {
    let mut lines = Vec::new();
    if answered.len() > 1 {
        lines.extend([summary(answered), String::new()]);
    }
    for (server, Snapshot { gpus, sessions, timeline }) in answered {
        let counts = [output::count(gpus.gpus.len(), "GPU"), output::count(sessions.len(), "session")].join(", ");
        lines.push(printable(&format!("{server}: {counts}{}", if gpus.draining { ", draining" } else { "" })));
        let rows = gpus.gpus.iter().map(|gpu| {
            let parts = sessions.iter().flat_map(|session| &session.gpus).filter(|part| part.index == gpu.index);
            let held_bytes = parts.fold(0u64, |sum, part| sum.saturating_add(part.used_bytes));
            let on_card = format!("{} {}", bar(gpu.used_bytes, gpu.pool_bytes), part(gpu.used_bytes, gpu.pool_bytes));
            let held = part(held_bytes, gpu.memory_bytes);
            [gpu.index.to_string(), gpu.card.name.clone(), gpu.sessions.to_string(), on_card, held]
        });
        lines.extend(output::table_lines(["GPU", "NAME", "SESSIONS", "IN USE", "HELD"], rows));
        let rows = sessions.iter().map(|session| {
            let SessionInfo { id, tenant, state, gpus, process, age_seconds, .. } = session.clone();
            let indices = gpus.iter().map(|gpu| gpu.index.to_string()).collect::<Vec<_>>().join(",");
            let memory = show_bytes(gpus.iter().fold(0, |sum, gpu| gpu.used_bytes.saturating_add(sum)));
            let turns = turns(timeline, &id);
            [id, tenant, indices, state, turns, memory, show_seconds(age_seconds), process.command]
        });
        if !sessions.is_empty() {
            lines.push(String::new());
            let heads = ["SESSION", "TENANT", "GPUS", "STATE", "TURNS", "MEMORY", "AGE", "COMMAND"];
            lines.extend(output::table_lines(heads, rows));
        }
        lines.push(String::new());
    }
    lines.pop();
    lines
}

fn print_json(answers: &Answers<Snapshot>) -> Result<ExitCode> {
    let servers = answers.answered.iter().map(|(server, Snapshot { gpus: list, sessions, timeline })| {
        let gpus =
            list.gpus.iter().map(|Gpu { index, card, sessions, memory_bytes, used_bytes, pool_bytes, .. }| {
                json!({
                    "index": index, "name": card.name, "sessions": sessions,
                    "memory_bytes": memory_bytes, "used_bytes": used_bytes, "pool_bytes": pool_bytes,
                })
            });
        json!({
            "server": server.to_string(), "draining": list.draining, "gpus": gpus.collect::<Vec<_>>(),
            "sessions": sessions, "timeline": timeline,
        })
    });
    output::json(&json!({ "servers": servers.collect::<Vec<_>>(), "unreachable": answers.unreachable }))?;
    Ok(answers.conclude())
}

/// What makes the live view draw again, or end.
enum Event {
    Snapshot(Answers<Snapshot>),
    Resized,
    Quit,
}

/// Shows the pool: live on a terminal, and else once.
pub fn run(args: Args) -> Result<ExitCode> {
    let servers = args.target.servers()?;
    if args.json {
        return print_json(&take_snapshots(&servers));
    }
    if args.once || !Screen::is_available() {
        let answers = take_snapshots(&servers);
        for line in view(&answers.answered) {
            output::line(line)?;
        }
        return Ok(answers.conclude());
    }
    show_live(servers, args.interval)
}

fn show_live(servers: Vec<Address>, interval: Duration) -> Result<ExitCode> {
    let (sender, events) = mpsc::channel();
    send_signals(sender.clone())?;
    send_snapshots(sender.clone(), servers, interval);
    let screen = Screen::open(move |key| {
        if matches!(key, b'q' | CTRL_C) {
            let _ = sender.send(Event::Quit);
        }
    })?;
    let legend = format!("q quits. Turns of the last {TURN_SECONDS} s: # running, w waiting, . idle");
    let heading = vec![legend, String::new()];
    let mut lines = heading.clone();
    loop {
        screen.draw(&lines)?;
        match events.recv()? {
            Event::Snapshot(answers) => {
                lines = heading.clone();
                lines.extend(answers.unreachable.iter().map(|server| printable(&server.error)));
                lines.extend(view(&answers.answered));
            }
            Event::Resized => {}
            Event::Quit => return Ok(ExitCode::SUCCESS),
        }
    }
}

/// Starts a thread that turns signals into events.
fn send_signals(events: mpsc::Sender<Event>) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM, SIGWINCH])?;
    std::thread::spawn(move || {
        for signal in signals.forever() {
            let event = if signal == SIGWINCH { Event::Resized } else { Event::Quit };
            if events.send(event).is_err() {
                break;
            }
        }
    });
    Ok(())
}

/// Starts a thread that asks the servers again and again, so that a silent server does not hold up the keys.
fn send_snapshots(events: mpsc::Sender<Event>, servers: Vec<Address>, interval: Duration) {
    std::thread::spawn(move || {
        while events.send(Event::Snapshot(take_snapshots(&servers))).is_ok() {
            std::thread::sleep(interval);
        }
    });
}

#[cfg(test)]
mod tests {
    use outboard_protocol::control::history::Span;

    use super::*;

    #[test]
    fn each_second_shows_its_most_active_state() {
        let span = |(session, state, from_ms, to_ms): (&str, &str, _, _)| Span {
            session: session.into(),
            state: state.into(),
            from_ms,
            to_ms,
            ..Span::default()
        };
        let spans = [("a", "idle", 7000, 9000), ("a", "waiting", 9000, 12_500), ("a", "running", 12_500, 15_000)];
        let spans = spans.into_iter().chain([("b", "running", 0, 15_000)]).map(span).collect();
        assert_eq!(turns(&Timeline { now_ms: 15_000, spans }, "a"), "       ..www###");
    }
}
