//! Checks the shape of the source: imports go down a crate's layers, no files import each other in a circle, and a
//! root type keeps its methods in few files.
//!
//! `OUTBOARD_LAYERS=client:ABC` tries one crate with the rules of those letters, in place of the list below.

#![forbid(unsafe_code)]

mod imports;
mod made_up;
mod read;
mod rules;
mod tokens;
mod tree;

use std::path::Path;
use std::{env, fs};

use rules::Rule;

/// Which crate must keep which rules. A crate is named by its folder in `crates`.
const CRATES: &[(&str, &[Rule])] = &[
    ("abi", &[Rule::NoCircles]),
    ("base", &[Rule::NoCircles]),
    ("bindings", &[Rule::NoCircles]),
    ("cache", &[Rule::NoCircles]),
    ("cli", &[Rule::Layers, Rule::NoCircles]),
    ("client", &[Rule::Layers, Rule::NoCircles, Rule::SmallRoot("Client")]),
    ("compile", &[Rule::NoCircles]),
    ("image", &[Rule::NoCircles]),
    ("jobs", &[Rule::NoCircles]),
    ("kube", &[Rule::Layers, Rule::NoCircles]),
    ("link", &[Rule::NoCircles]),
    ("nvml", &[Rule::Layers, Rule::NoCircles]),
    ("pool", &[Rule::Layers, Rule::NoCircles]),
    ("program_token", &[Rule::NoCircles]),
    ("programs", &[Rule::NoCircles]),
    ("protocol", &[Rule::NoCircles]),
    ("sched", &[Rule::NoCircles]),
    ("server", &[Rule::Layers, Rule::NoCircles]),
    ("worker", &[Rule::Layers, Rule::NoCircles, Rule::SmallRoot("Worker")]),
];

#[test]
fn the_crates_keep_their_rules() {
    let faults = match env::var("OUTBOARD_LAYERS") {
        Ok(choice) => faults_of_choice(&choice),
        Err(_) => CRATES.iter().flat_map(|(name, rules)| faults_of(name, rules)).collect(),
    };
    assert!(faults.is_empty(), "\n\n{}\n", faults.join("\n\n"));
}

/// Checks the crate that `choice` names, as `NAME` or `NAME:LETTERS`. Without letters it looks for circles.
fn faults_of_choice(choice: &str) -> Vec<String> {
    let (name, letters) = choice.split_once(':').unwrap_or((choice, "B"));
    let root_type = name[..1].to_uppercase() + &name[1..];
    let rule_of = |letter| match letter {
        'A' => Rule::Layers,
        'B' => Rule::NoCircles,
        'C' => Rule::SmallRoot(&root_type),
        _ => panic!("there is no rule {letter}; write, for example, OUTBOARD_LAYERS=client:ABC"),
    };
    let rules: Vec<_> = letters.chars().map(rule_of).collect();
    faults_of(name, &rules)
}

fn faults_of(name: &str, rules: &[Rule]) -> Vec<String> {
    // Cargo starts a test in the folder of its package.
    let repository = Path::new("..");
    let source = Path::new("crates").join(name).join("src");
    let has_library = repository.join(&source).join("lib.rs").exists();
    let root = source.join(if has_library { "lib.rs" } else { "main.rs" });
    let tree = read::read_crate(&root, &|path| fs::read_to_string(repository.join(path)).ok());
    rules::check(&tree, rules)
}
