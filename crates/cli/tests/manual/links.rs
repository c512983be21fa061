//! Links, anchors, and the manual's mentions of files, commands and options.

use crate::help::Help;
use crate::pages::{self, Page, root};

fn links(page: &Page) -> impl Iterator<Item = &str> {
    page.prose.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
}

/// As GitHub makes them.
fn anchors(page: &Page) -> Vec<String> {
    let titles = page.prose.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches('#'));
    let kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
    titles.map(|title| title.trim().to_lowercase().replace(' ', "-").chars().filter(kept).collect()).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (pages, mut broken, mut count) = (pages::all(), Vec::new(), 0);
    let real = |page: &Page| root().join(&page.name).canonicalize().unwrap();
    for page in &pages {
        for link in links(page) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() { real(page) } else { real(page).with_file_name(file) };
            let has_anchor = |path| pages.iter().any(|it| real(it) == path && anchors(it).contains(&anchor.into()));
            if !path.canonicalize().is_ok_and(|path| anchor.is_empty() || has_anchor(path)) {
                broken.push(format!("{}: {link}", page.name));
            }
            count += 1;
        }
    }
    assert!(broken.is_empty() && count > 50, "of {count} links, these are broken: {broken:#?}");
}

#[test]
fn the_readme_leads_to_every_page() {
    let pages = pages::all();
    let linked: Vec<_> = links(&pages[0]).collect();
    let names = pages.iter().map(|page| page.name.as_str()).filter(|name| name.starts_with("docs/"));
    assert_eq!(names.filter(|name| !linked.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_source_file_that_is_named_exists() {
    let mut missing = Vec::new();
    for page in pages::all() {
        let paths = page.prose.split('`').skip(1).step_by(2).filter_map(|span| span.split(' ').next());
        let ours = |path: &&str| ["crates/", "deploy/", "xtask/", "tests/"].iter().any(|it| path.starts_with(it));
        // A page about one crate may name that crate's tests.
        let crates = std::fs::read_dir(root().join("crates")).unwrap().map(|entry| entry.unwrap().path());
        let bases: Vec<_> = crates.chain([root()]).collect();
        let absent = |path: &&str| !path.contains('*') && !bases.iter().any(|base| base.join(path).exists());
        missing.extend(paths.filter(ours).filter(absent).map(|path| format!("{}: {path}", page.name)));
    }
    assert_eq!(missing, [""; 0]);
}

#[test]
fn the_reference_lists_every_command() {
    let reference = pages::all().into_iter().find(|page| page.name == "docs/commands.md").unwrap().prose;
    let overview = reference.split("\n## ").next().unwrap();
    for command in Help::of("").commands() {
        assert!(overview.contains(&format!("`{command}`")), "the tables that open docs/commands.md lack {command}");
    }
}

/// The text of all sources but the manual's own tests, with strings that continue over lines joined.
fn sources() -> String {
    fn read(path: &std::path::Path, all: &mut String) {
        match std::fs::read_dir(path) {
            Ok(_) if path.ends_with("target") || path.ends_with("manual") => {}
            Ok(entries) => entries.flatten().for_each(|entry| read(&entry.path(), all)),
            Err(_) => all.extend(std::fs::read_to_string(path)),
        }
    }
    let mut all = String::new();
    ["crates", "tests/cuda"].iter().for_each(|folder| read(&root().join(folder), &mut all));
    all.split("\\\n").map(str::trim_start).collect()
}

#[test]
fn quoted_messages_and_code_are_in_the_sources() {
    let (sources, read) = (sources(), |name| std::fs::read_to_string(root().join(name)).unwrap());
    let (troubleshooting, contributing) = (read("docs/troubleshooting.md"), read("docs/contributing.md"));
    let tables = troubleshooting.split("\n\n").filter(|table| table.starts_with("| The line"));
    let first_cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    let messages = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let code = contributing.split("```").filter_map(|it| it.strip_prefix("rust\n").or(it.strip_prefix("cpp\n")));
    let quotes: Vec<_> = messages.chain(code.flat_map(str::lines)).collect();
    assert!(quotes.len() > 20, "{quotes:?}");
    assert_eq!(quotes.into_iter().filter(|quote| !sources.contains(quote)).collect::<Vec<_>>(), [""; 0]);
}
