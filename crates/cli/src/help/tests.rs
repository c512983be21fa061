//! Every `outboard ...` in the manual and the examples must parse. Only here can that be tried without running it.

#[path = "../../tests/manual/pages.rs"]
mod pages;

use clap::error::ErrorKind;

/// For placeholders where the parser wants more than any word.
const VALUES: &[(&str, &str)] = &[
    ("N", "1"),
    ("JOB", "1"),
    ("TASK", "1"),
    ("SIZE", "1G"),
    ("TIME", "1m"),
    ("SHELL", "bash"),
    ("COMMAND", "run"),
    ("HOST:PORT", "localhost:7462"),
    ("--resume=JOB", "--resume=1"),
];

/// The arguments of each `outboard` that stands where a shell would look for a program.
fn invocations(line: &str) -> Vec<Vec<String>> {
    let substituted = line.split("$(").skip(1).filter_map(|rest| rest.split(')').next());
    let commands = std::iter::once(line).chain(substituted).filter_map(shlex::split).flat_map(|words| {
        let ends = |word: &String| ["|", "||", "&&", "&", ";", "<", ">", ">>", "2>", "2>&1"].contains(&word.as_str());
        words.split(ends).map(<[String]>::to_vec).collect::<Vec<_>>()
    });
    let arguments = |words: Vec<String>| {
        let mut words = words.iter().skip_while(|word| *word == "sudo" || word.contains('='));
        words.next().filter(|program| *program == "outboard")?;
        let bare = words.map(|word| word.trim_matches(['[', ']']).trim_end_matches("...")).filter(|it| !it.is_empty());
        Some(bare.map(|word| VALUES.iter().find(|(name, _)| *name == word).map_or(word, |it| it.1).into()).collect())
    };
    commands.filter_map(arguments).collect()
}

/// A command that a sentence only names may lack arguments.
fn fault(arguments: &[String], only_named: bool) -> Option<String> {
    let words = std::iter::once("outboard").chain(arguments.iter().map(String::as_str));
    let error = crate::commands::command_line().try_get_matches_from(words).err()?;
    let incomplete = error.to_string().contains("a value is required")
        || matches!(
            error.kind(),
            ErrorKind::MissingRequiredArgument | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        );
    (error.use_stderr() && !(only_named && incomplete)).then(|| error.to_string().lines().next().unwrap().into())
}

#[test]
fn every_command_in_the_manual_and_the_examples_parses() {
    let pages = pages::all();
    let mut lines: Vec<_> = super::text::EXAMPLES.lines().map(|line| ("examples.txt", line, false)).collect();
    for page in &pages {
        lines.extend(page.scripts.iter().flat_map(|script| script.lines()).map(|line| (&*page.name, line, false)));
        lines.extend(page.prose.split('`').skip(1).step_by(2).map(|span| (&*page.name, span, true)));
    }
    let mut count = 0;
    let mut faults = Vec::new();
    for (source, line, only_named) in lines {
        for arguments in invocations(line) {
            count += 1;
            faults.extend(fault(&arguments, only_named).map(|fault| format!("{source}: {line}\n  {fault}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(count > 150, "only {count} commands were found");
}

#[test]
fn a_wrong_command_is_found_wherever_it_stands() {
    for line in [
        "outboard gpu",
        "sudo outboard serve --swap much  # a comment",
        "A=1 outboard run",
        "true && outboard usage --csv --json > file",
        "eval \"$(outboard env --gpu 2)\"",
    ] {
        let faults: Vec<_> = invocations(line).iter().filter_map(|arguments| fault(arguments, false)).collect();
        assert_eq!(faults.len(), 1, "{line}");
    }
}

#[test]
fn every_heading_of_the_examples_names_a_command() {
    for path in super::text::EXAMPLES.lines().filter_map(|line| line.strip_prefix('[')?.strip_suffix(']')).skip(1) {
        let program = crate::commands::command_line();
        assert!(path.split(' ').try_fold(&program, |parent, name| parent.find_subcommand(name)).is_some(), "{path}");
    }
}
