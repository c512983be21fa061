//! outboard(1): one page with every command, made from the definitions that `--help` shows.

use clap::{Arg, Command};
use roff::{Roff, bold, roman};

use super::text::{examples, public_commands, statuses};

const DESCRIPTION: [&str; 3] = [
    "Outboard turns the GPUs of any Linux machines into one pool. An unmodified CUDA program, on a machine with no \
     NVIDIA driver, uses them through a drop-in libcuda.so.1. Many programs share each card.",
    "An ADDRESS is what `outboard token create` printed, or unix:DIR/outboard.sock. A SIZE is written 512M, 8G or 50%, \
     in powers of 1024. A TIME is written 90s, 15m, 12h, 30d or 3months.",
    "Outboard answers undocumented interfaces of NVIDIA's runtime. It is not NVIDIA's product.",
];

const VARIABLES: &[(&str, &str)] = &[
    ("OUTBOARD_SERVER", "Addresses, separated by commas, to use in place of the saved pool"),
    ("OUTBOARD_GPUS", "How many GPUs a program gets: a number, or all"),
    ("OUTBOARD_LOG", "off, error, warn, info, debug (connections) or trace (every call)"),
    ("OUTBOARD_CONFIG_DIR, OUTBOARD_STATE_DIR, OUTBOARD_CACHE_DIR", "Other places for the three folders below"),
    ("NO_COLOR", "Turns off colour and bold text"),
];

const FILES: &[(&str, &str)] = &[
    ("~/.config/outboard", "The saved pool, with its tokens"),
    ("~/.local/state/outboard", "A server's key, tokens, log and socket, and the records of usage and jobs"),
    ("~/.cache/outboard", "The drop-in libraries and remembered answers; it can be deleted"),
];

/// Returns the man page of `program`, in roff.
pub fn render(mut program: Command) -> String {
    program.build();
    let mut page = Roff::new();
    page.control("TH", ["OUTBOARD", "1", "\"\"", concat!("Outboard ", env!("CARGO_PKG_VERSION"))]);
    // Options are copied from the page, so none may be split across lines.
    page.control("nh", []).control("ad", ["l"]);
    page.control("SH", ["NAME"]).text([roman(concat!("outboard - ", env!("CARGO_PKG_DESCRIPTION")))]);
    page.control("SH", ["SYNOPSIS"]).text([bold("outboard"), roman(" COMMAND [OPTIONS]")]);
    page.control("br", []).text([bold("outboard"), roman(" --help | --version")]);
    page.control("SH", ["DESCRIPTION"]).text([roman(DESCRIPTION[0])]);
    for paragraph in &DESCRIPTION[1..] {
        page.control("PP", []).text([roman(*paragraph)]);
    }
    verbatim(page.control("SH", ["EXAMPLES"]), &examples("outboard"));
    page.control("SH", ["COMMANDS"]);
    for command in public_commands(&program) {
        describe(&mut page, command, "outboard");
    }
    for (title, entries) in [("EXIT STATUS", statuses("outboard")), ("ENVIRONMENT", VARIABLES), ("FILES", FILES)] {
        page.control("SH", [title]);
        for (term, meaning) in entries {
            define(&mut page, term, meaning);
        }
    }
    page.render()
}

/// Adds the section of one command, and those of its subcommands.
fn describe(page: &mut Roff, command: &Command, parent: &str) {
    let path = format!("{parent} {}", command.get_name());
    page.control("SS", [path.as_str()]);
    page.text([roman(format!("{}.", command.get_about().unwrap_or_default()))]).control("PP", []);
    for form in command.clone().render_usage().to_string().lines() {
        page.text([bold(form.trim_start_matches("Usage:").trim())]).control("br", []);
    }
    for argument in command.get_arguments().filter(|argument| !argument.is_hide_set() && argument.get_id() != "help") {
        define(page, &spelling(argument), &meaning(argument));
    }
    if let Some(more) = command.get_after_help() {
        page.control("PP", []).text([roman(more.to_string())]);
    }
    for (status, meaning) in statuses(&path) {
        define(page, &format!("Exit status: {status}"), meaning);
    }
    verbatim(page, &examples(&path));
    for inner in public_commands(command) {
        describe(page, inner, &path);
    }
}

/// Returns an argument as the user types it.
fn spelling(argument: &Arg) -> String {
    match argument.get_short().filter(|_| argument.get_long().is_some()) {
        Some(short) => format!("-{short}, {argument}"),
        None => argument.to_string(),
    }
}

/// Returns an argument's help, with its choices, its default and its variable.
fn meaning(argument: &Arg) -> String {
    let mut text = argument.get_help().unwrap_or_default().to_string();
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        let defaults = argument.get_default_values().iter().map(|value| value.to_string_lossy().into()).collect();
        let variable = argument.get_env().iter().map(|name| name.to_string_lossy().into()).collect();
        let notes: [(_, Vec<String>); 3] = [("one of", choices), ("default", defaults), ("env", variable)];
        let notes = notes.iter().filter(|(_, values)| !values.is_empty());
        text.extend(notes.map(|(label, values)| format!(" [{label}: {}]", values.join(", "))));
    }
    text.trim_start().into()
}

fn define(page: &mut Roff, term: &str, meaning: &str) {
    page.control("TP", []).text([bold(term)]).text([roman(meaning)]);
}

fn verbatim(page: &mut Roff, lines: &[&str]) {
    if !lines.is_empty() {
        page.control("PP", []).control("RS", ["4"]).control("nf", []).text([roman(lines.join("\n"))]);
        page.control("fi", []).control("RE", []);
    }
}
