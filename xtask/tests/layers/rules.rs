//! The rules that a crate can be held to, and the messages for breaking them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::imports::{Import, Resolver};
use crate::tree::{FileId, Kind, ROOT, Tree};

/// How many files may have `impl` blocks for a root type.
const MAX_ROOT_FILES: usize = 3;

/// A rule for the shape of one crate.
#[derive(Clone, Copy)]
pub enum Rule<'a> {
    /// Rule A. An import goes to its own layer or a lower one. The layers are the rows of the first table in the
    /// crate's doc comment, from top to bottom, and `lib.rs` itself is above them all.
    Layers,
    /// Rule B. No file imports itself by way of others.
    NoCircles,
    /// Rule C. The named type has `impl` blocks in few files.
    SmallRoot(&'a str),
}

/// Returns a message for each place where `tree` breaks one of `rules`.
pub fn check(tree: &Tree, rules: &[Rule]) -> Vec<String> {
    let resolver = Resolver::new(tree);
    let imports = resolver.imports();
    let faults_of = |rule: &Rule| match rule {
        Rule::Layers => check_layers(tree, &imports),
        Rule::NoCircles => check_circles(tree, &imports),
        Rule::SmallRoot(name) => check_root_type(tree, &resolver, name).into_iter().collect(),
    };
    rules.iter().flat_map(faults_of).collect()
}

fn check_layers(tree: &Tree, imports: &[Import]) -> Vec<String> {
    let root = tree.file(FileId(0)).path.display();
    let rows = rows_of_modules(&tree.doc);
    if rows.is_empty() {
        return vec![format!("{root} has no table of layers in its doc comment")];
    }

    let mut faults = Vec::new();
    let top_modules: BTreeSet<_> = tree.files.iter().filter_map(|file| file.top_module.as_deref()).collect();
    for name in top_modules.iter().filter(|name| !rows.contains_key(*name)) {
        faults.push(format!("the module `{name}` is in no layer; add it to the table in {root}"));
    }
    let definitions = &tree.module(ROOT).definitions;
    for name in rows.keys() {
        if !definitions.iter().any(|it| it.name == *name && matches!(it.kind, Kind::Module(_))) {
            faults.push(format!("the table in {root} names `{name}`, which is no top-level module"));
        }
    }

    let row_of = |file| match &tree.file(file).top_module {
        Some(name) => rows.get(name.as_str()).copied(),
        None => Some(0),
    };
    for import in imports {
        if let Some(from_row) = row_of(import.from)
            && let Some(to_row) = row_of(import.to)
            && to_row < from_row
        {
            faults.push(format!("an import goes up a layer:\n{}", describe(tree, import)));
        }
    }
    faults
}

/// The row, counted from 1, of each name that stands in backticks in the first column of the first table.
fn rows_of_modules(doc: &[String]) -> BTreeMap<&str, usize> {
    let lines = doc.iter().map(|line| line.trim());
    let table = lines.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let mut rows = BTreeMap::new();
    // The first two lines are the heading and its underline.
    for (row, line) in (1..).zip(table.skip(2)) {
        let first_column = line.split('|').nth(1).unwrap_or_default();
        for name in first_column.split('`').skip(1).step_by(2) {
            rows.insert(name, row);
        }
    }
    rows
}

/// Reports the shortest circles first, and leaves out those that share an import with one already reported.
fn check_circles(tree: &Tree, imports: &[Import]) -> Vec<String> {
    let mut circles: Vec<_> = imports.iter().filter_map(|import| shortest_circle(imports, import)).collect();
    circles.sort_by_key(Vec::len);
    let mut reported = BTreeSet::new();
    let mut faults = Vec::new();
    for circle in circles {
        let pairs: BTreeSet<_> = circle.iter().map(|import| (import.from, import.to)).collect();
        if pairs.is_disjoint(&reported) {
            reported.extend(pairs);
            let lines: Vec<_> = circle.iter().map(|import| describe(tree, import)).collect();
            faults.push(format!("files import each other in a circle:\n{}", lines.join("\n")));
        }
    }
    faults
}

/// The shortest chain of imports that starts with `first` and comes back to its file.
fn shortest_circle<'a>(imports: &'a [Import], first: &'a Import) -> Option<Vec<&'a Import>> {
    let mut reached = BTreeSet::from([first.to]);
    let mut chains = VecDeque::from([vec![first]]);
    while let Some(chain) = chains.pop_front() {
        let end = chain[chain.len() - 1].to;
        if end == first.from {
            return Some(chain);
        }
        for next in imports.iter().filter(|import| import.from == end) {
            if reached.insert(next.to) {
                chains.push_back([&chain[..], &[next]].concat());
            }
        }
    }
    None
}

fn check_root_type(tree: &Tree, resolver: &Resolver, name: &str) -> Option<String> {
    let blocks = resolver.impl_blocks(name);
    if blocks.is_empty() {
        return Some(format!("the crate of {} has no `impl {name}`", tree.file(FileId(0)).path.display()));
    }
    if blocks.len() <= MAX_ROOT_FILES {
        return None;
    }
    let places: Vec<_> =
        blocks.iter().map(|(file, line)| format!("  {}:{line}", tree.file(*file).path.display())).collect();
    Some(format!(
        "`{name}` has `impl` blocks in {} files, and may have them in {MAX_ROOT_FILES}:\n{}",
        blocks.len(),
        places.join("\n")
    ))
}

fn describe(tree: &Tree, import: &Import) -> String {
    let from = tree.file(import.from).path.display();
    let to = tree.file(import.to).path.display();
    format!("  {from}:{} imports `{}` from {to}", import.line, import.name)
}
