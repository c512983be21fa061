//! Reading the repository's Markdown.

use std::path::{Path, PathBuf};

pub struct Page {
    /// From the repository's root.
    pub name: String,
    /// All that is outside fenced blocks.
    pub prose: String,
    /// Each block that is fenced as shell, or as nothing, with continued lines joined.
    pub scripts: Vec<String>,
}

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn all() -> Vec<Page> {
    let mut names = vec!["README.md".to_owned()];
    ["docs", "deploy", "examples"].iter().for_each(|folder| find(folder, &mut names));
    names.into_iter().map(read).collect()
}

fn find(folder: &str, names: &mut Vec<String>) {
    for entry in std::fs::read_dir(root().join(folder)).into_iter().flatten().flatten() {
        let name = format!("{folder}/{}", entry.file_name().display());
        if name.ends_with(".md") { names.push(name) } else { find(&name, names) }
    }
}

fn read(name: String) -> Page {
    let text = std::fs::read_to_string(root().join(&name)).unwrap();
    let mut page = Page { name, prose: String::new(), scripts: Vec::new() };
    for (index, part) in text.split("```").enumerate() {
        match part.split_once('\n') {
            _ if index % 2 == 0 => page.prose += part,
            Some(("" | "sh" | "bash", script)) => page.scripts.push(script.replace("\\\n", "")),
            _ => {}
        }
    }
    page
}
