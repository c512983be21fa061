//! Which words of a command are code for a shell or another interpreter, and which text is harmless inside them.
//!
//! No quoting is right for every language, nor for code that hands its text on to `eval` or `ssh`. So an input is never
//! quoted: it goes into code only if it has no character with a meaning there.

use std::collections::BTreeMap;

/// A family of programs that take code among their arguments.
struct Interpreter {
    /// The programs' names, without a version at the end.
    names: &'static [&'static str],
    code_position: CodePosition,
    /// The options that the code follows.
    code_options: &'static [&'static str],
    /// The other options that take the next word as their value.
    value_options: &'static [&'static str],
}

/// Where an interpreter's code stands.
#[derive(Clone, Copy, PartialEq)]
enum CodePosition {
    /// After an option that comes before the first operand. Later options are a script's own.
    LeadingOption,
    /// After an option, wherever that stands.
    AnyOption,
    /// In the first operand, unless `-f` names a file of code.
    FirstOperand,
    /// In all arguments, which are joined and given to a shell.
    Everywhere,
}

const INTERPRETERS: &[Interpreter] = &[
    Interpreter {
        names: &[
            "sh", "bash", "rbash", "dash", "ash", "hush", "ksh", "mksh", "oksh", "posh", "yash", "zsh", "csh", "tcsh",
            "rc", "nu", "elvish", "xonsh",
        ],
        code_position: CodePosition::LeadingOption,
        code_options: &["-c", "--commands"],
        value_options: &["-o", "-O", "--rcfile", "--init-file"],
    },
    Interpreter {
        names: &["fish"],
        code_position: CodePosition::LeadingOption,
        code_options: &["-c", "-C", "--command", "--init-command"],
        value_options: &["-d", "-f", "-o", "-p"],
    },
    Interpreter {
        names: &["python", "pypy", "ipython"],
        code_position: CodePosition::LeadingOption,
        code_options: &["-c"],
        value_options: &["-W", "-X"],
    },
    Interpreter {
        names: &["perl", "ruby"],
        code_position: CodePosition::LeadingOption,
        code_options: &["-e", "-E"],
        value_options: &["-I", "-r", "-C"],
    },
    Interpreter {
        names: &["node", "nodejs", "bun"],
        code_position: CodePosition::LeadingOption,
        code_options: &["-e", "-p", "--eval", "--print"],
        value_options: &["-r", "--require", "--import"],
    },
    Interpreter {
        names: &["julia"],
        code_position: CodePosition::LeadingOption,
        code_options: &["-e", "-E", "--eval", "--print"],
        value_options: &["-t", "-p", "-L", "-J", "--threads", "--procs", "--load"],
    },
    Interpreter {
        names: &["R", "Rscript", "lua", "luajit", "php", "octave"],
        code_position: CodePosition::LeadingOption,
        code_options: &["-e", "-r", "--eval"],
        value_options: &["-l", "-d"],
    },
    Interpreter {
        names: &["env"],
        code_position: CodePosition::LeadingOption,
        code_options: &["-S", "--split-string"],
        value_options: &["-u", "-C"],
    },
    Interpreter {
        names: &["su", "runuser", "sg", "flock", "script", "pwsh", "sbatch", "nix-shell"],
        code_position: CodePosition::AnyOption,
        code_options: &["-c", "-C", "--command", "--wrap", "--run"],
        value_options: &[],
    },
    Interpreter {
        names: &["awk", "gawk", "mawk", "nawk"],
        code_position: CodePosition::FirstOperand,
        code_options: &["-e", "--source"],
        value_options: &["-v", "-F", "-f"],
    },
    Interpreter { names: &["ssh"], code_position: CodePosition::Everywhere, code_options: &[], value_options: &[] },
];

/// Returns the positions of the words that are code, each with the name of the program that reads it.
///
/// An interpreter is found behind any wrapper, such as `timeout` or `conda run`.
pub fn code_words(command: &[String]) -> BTreeMap<usize, &str> {
    let mut found = BTreeMap::new();
    for (position, word) in command.iter().enumerate() {
        let file_name = word.rsplit('/').next().unwrap_or_default();
        let name = file_name.trim_end_matches(|c: char| c.is_ascii_digit() || ".-".contains(c));
        let Some(interpreter) = INTERPRETERS.iter().find(|known| known.names.contains(&name)) else { continue };
        for argument in interpreter.code_arguments(&command[position + 1..]) {
            found.insert(position + 1 + argument, name);
        }
    }
    found
}

/// Whether `value` is the same text in the code of `program`, inside any quotes and outside them.
pub fn is_plain(value: &[u8], program: &str) -> bool {
    // Between double quotes, Perl takes `@name` for an array.
    let punctuation = if program == "perl" { "_-./:,+=%" } else { "_-./:,+=%@" };
    str::from_utf8(value).is_ok_and(|text| text.chars().all(|c| c.is_alphanumeric() || punctuation.contains(c)))
}

impl Interpreter {
    /// Returns the positions of the arguments that are code.
    fn code_arguments(&self, arguments: &[String]) -> Vec<usize> {
        if self.code_position == CodePosition::Everywhere {
            return (0..arguments.len()).collect();
        }
        let takes_code_as_operand = self.code_position == CodePosition::FirstOperand;
        let mut next_operand_is_code = takes_code_as_operand;
        let mut positions = Vec::new();
        let mut words = arguments.iter().enumerate();
        while let Some((position, word)) = words.next() {
            let is_operand = !word.starts_with(['-', '+']);
            if is_operand {
                if next_operand_is_code {
                    positions.push(position);
                } else if self.code_position != CodePosition::AnyOption {
                    // This is a script, and the words after it are the script's own.
                    break;
                }
                next_operand_is_code = false;
                continue;
            }

            let OptionWord { options, has_value } = OptionWord::parse(word);
            if options.iter().any(|option| self.code_options.contains(&option.as_str())) {
                positions.push(position);
                next_operand_is_code = !has_value;
            } else if next_operand_is_code && has_value && !takes_code_as_operand {
                // Code may begin with a sign, as `-f(x)` in Python does.
                positions.push(position);
            }
            if takes_code_as_operand && word.starts_with("-f") {
                next_operand_is_code = false;
            }
            let wants_value = options.last().is_some_and(|last| self.value_options.contains(&last.as_str()));
            if wants_value && !has_value {
                words.next();
            }
        }
        positions
    }
}

/// A word that starts with `-` or `+`.
struct OptionWord {
    /// The options in the word, such as `-e`, `-u` and `-c` in `-euc`.
    options: Vec<String>,
    /// Whether more text follows the options in the same word.
    has_value: bool,
}

impl OptionWord {
    fn parse(word: &str) -> OptionWord {
        if word.starts_with("--") {
            let name = word.split('=').next().unwrap_or_default();
            return OptionWord { options: vec![name.into()], has_value: word.contains(['=', ' ', '{']) };
        }
        let letters = word[1..].chars().take_while(char::is_ascii_alphanumeric);
        let options: Vec<String> = letters.map(|letter| format!("-{letter}")).collect();
        let has_value = 1 + options.len() < word.len();
        OptionWord { options, has_value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placeholder_is_code(command: &str) -> bool {
        let words: Vec<String> = command.split(' ').map(Into::into).collect();
        code_words(&words).keys().any(|position| words[*position].contains("{}"))
    }

    #[test]
    fn code_is_found_behind_options_and_wrappers() {
        for command in [
            "sh -c {}",
            "/bin/bash -euxc {}",
            "bash -euo pipefail +O extglob --login -c -- {}",
            "bash -co pipefail {}",
            "timeout 5 env A=1 busybox sh -c {}",
            "fish --command={}",
            "python3.12 -u -X dev -c {}",
            "python -cf({})",
            "python -c -f({})",
            "perl -0777 -ne first -e {}",
            "julia -t 4 --eval {}",
            "su ada -c {}",
            "awk -F , -v a=1 {}",
            "ssh host ./train {}",
        ] {
            assert!(placeholder_is_code(command), "{command}");
        }
    }

    #[test]
    fn arguments_of_code_and_of_scripts_are_data() {
        for command in [
            "sh -c code sh {}",
            "sh -c code {}",
            "bash run.sh -c {}",
            "python3 train.py -c {}",
            "python3 -m train -c {}",
            "python3 -c code --name={}",
            "awk -v name={} code {}",
            "awk -f program {}",
            "./solver -c {}",
        ] {
            assert!(!placeholder_is_code(command), "{command}");
        }
    }
}
