//! Tests of the check itself, on small crates that exist only here.

use std::path::Path;

use crate::imports::Resolver;
use crate::read::read_crate;
use crate::rules::{Rule, check};
use crate::tree::Tree;

/// Reads a crate from pairs of a path and its text.
fn made_up(files: &[(&str, &str)]) -> Tree {
    let load = |wanted: &Path| files.iter().find(|(path, _)| Path::new(path) == wanted).map(|(_, text)| (*text).into());
    read_crate(Path::new("lib.rs"), &load)
}

/// Each import of the crate, as `from > to`.
fn imports_of(files: &[(&str, &str)]) -> Vec<String> {
    let tree = made_up(files);
    let name = |file| tree.file(file).path.display();
    Resolver::new(&tree).imports().iter().map(|import| format!("{} > {}", name(import.from), name(import.to))).collect()
}

/// The imports of a crate in which `a.rs` has `text`, and `b.rs` one item of each kind.
fn imports_of_a(text: &str) -> Vec<String> {
    let b = "use std::fmt::Debug; pub struct Thing; pub enum Mode { On } pub const MAX: u8 = 1; pub fn make() {}
             fn hidden() {} ids!(pub struct Id; Other); macro_rules! say { () => {} } pub(crate) use say;";
    imports_of(&[("lib.rs", "mod a; mod b;"), ("a.rs", text), ("b.rs", b)])
}

#[test]
fn every_way_to_name_an_item_is_an_import() {
    for text in [
        "use crate::b::Thing;",
        "use super::b::Thing as Renamed;",
        "use crate::{b::{Mode, Thing}};",
        "use crate::b::Mode::*;",
        "use crate::b::{self as other}; fn f() { other::make() }",
        "use crate::b::*; fn f() { let make = make(); }",
        "use crate::b::*; fn f(_: Other) {}",
        "use crate::b::*; fn f(n: u8) { match n { MAX => {} _ => {} } }",
        "use crate::*; use b::*; fn f(_: Thing) {}",
        "use crate::b::say;",
        "use crate::b::Id;",
        "pub use crate::b::Thing; fn f(_: Thing) {}",
        "fn f() { use crate::b::make; }",
        "fn f() { say!() }",
        "fn f() { self::super::b::Thing::new() }",
        "struct S(Vec<crate::b::Thing>);",
        "fn f() { if let crate::b::Mode::On = g() {} }",
        "fn f() { println!(\"{}\", [0..crate::b::MAX]) }",
        "macro_rules! m { () => { $crate::b::make() } }",
        "#[arg(default = crate::b::MAX)] struct S;",
        "mod inner { use super::super::b::Thing; }",
    ] {
        assert_eq!(imports_of_a(text), ["a.rs > b.rs"], "{text}");
    }
}

#[test]
fn what_only_looks_like_an_import_is_none() {
    for text in [
        "pub use crate::b::Thing; pub(crate) use crate::b::*;",
        "use crate::b;",
        "use crate::b::*; struct Thing; fn f(_: Thing, _: &dyn Debug) { hidden() }",
        "use crate::b::*; fn f(make: u8) { g(make); println!(\"{}\", make) }",
        "use crate::b::*; fn f() { m!(x.make(), S { make: 1 }); make::other_crate() }",
        "use other_crate::b::Thing; use ::b::Mode;",
        "/// See [`crate::b::Thing`].\nfn f() { g(\"crate::b::make\") }",
        "#[cfg(test)] mod tests { use crate::b::Thing; }",
        "#[cfg(test)] mod in_a_missing_file;",
        "#[cfg(test)] use crate::b::Thing;",
        "include!(concat!(env!(\"OUT_DIR\"), \"/generated.rs\"));",
    ] {
        assert_eq!(imports_of_a(text), [""; 0], "{text}");
    }
}

#[test]
fn re_exports_lead_to_the_file_that_defines_the_item() {
    for text in ["use crate::Renamed;", "use crate::b::run;", "use crate::prelude::*; fn f(_: Thing, _: Foreign) {}"] {
        let files = [
            ("lib.rs", "mod a; mod b; pub use b::Thing as Renamed; mod prelude { pub use crate::b::*; }"),
            ("a.rs", text),
            ("b/mod.rs", "mod run; pub(crate) use run::{Thing, run}; pub use other_crate::Foreign;"),
            ("b/run.rs", "pub struct Thing; pub fn run() {}"),
        ];
        assert_eq!(imports_of(&files), ["a.rs > b/run.rs"], "{text}");
    }
}

#[test]
fn a_glob_imports_the_traits_of_its_module() {
    let files = [("lib.rs", "mod a; mod b;"), ("a.rs", "use crate::b::*;"), ("b.rs", "pub trait Extra {}")];
    assert_eq!(imports_of(&files), ["a.rs > b.rs"]);
}

#[test]
fn modules_are_found_wherever_their_files_are() {
    let files = [
        ("lib.rs", "mod a; #[path = \"far/away.rs\"] mod b; mod c { mod d; } include!(\"part.rs\");"),
        ("a.rs", "mod child; fn f() { child::g() }"),
        ("a/child.rs", "pub fn g() { crate::b::h() }"),
        ("far/away.rs", "pub fn h() { crate::c::d::i() }"),
        ("c/d.rs", "pub fn i() { crate::j() }"),
        ("part.rs", "fn j() {}"),
    ];
    let expected = ["a.rs > a/child.rs", "a/child.rs > far/away.rs", "far/away.rs > c/d.rs", "c/d.rs > lib.rs"];
    assert_eq!(imports_of(&files), expected);
}

const LAYERED: &str = "
//! | Layer | Owns |
//! |---|---|
//! | `top` | more than `low` |
//! | `low`, `beside` | little |
mod beside; mod low; mod top; mod inline {} struct InRoot;";

fn layer_faults(root: &str, low: &str) -> Vec<String> {
    let files = [
        ("lib.rs", root),
        ("top.rs", "pub struct Top(crate::low::Low);"),
        ("low/mod.rs", "mod inner; pub struct Low;"),
        ("low/inner.rs", low),
        ("beside.rs", "pub struct Beside;"),
        ("extra.rs", ""),
    ];
    check(&made_up(&files), &[Rule::Layers])
}

#[test]
fn imports_may_go_down_or_stay_in_their_layer() {
    assert_eq!(layer_faults(LAYERED, "use crate::beside::Beside; use super::Low;"), [""; 0]);
}

#[test]
fn an_import_that_goes_up_fails() {
    assert_eq!(
        layer_faults(LAYERED, "\nuse crate::top::Top;\nuse crate::InRoot;"),
        [
            "an import goes up a layer:\n  low/inner.rs:3 imports `InRoot` from lib.rs",
            "an import goes up a layer:\n  low/inner.rs:2 imports `Top` from top.rs",
        ]
    );
}

#[test]
fn the_table_must_name_the_modules_that_there_are() {
    assert_eq!(layer_faults("mod top;", ""), ["lib.rs has no table of layers in its doc comment"]);
    assert_eq!(
        layer_faults(&LAYERED.replace("mod beside", "mod extra"), ""),
        [
            "the module `extra` is in no layer; add it to the table in lib.rs",
            "the table in lib.rs names `beside`, which is no top-level module",
        ]
    );
}

fn circle_faults(c: &str) -> Vec<String> {
    let files = [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A;"),
        ("a.rs", "pub struct A(crate::b::B);"),
        ("b.rs", "\nuse crate::c::C;\npub struct B(C);"),
        ("c.rs", c),
    ];
    check(&made_up(&files), &[Rule::NoCircles])
}

#[test]
fn a_chain_of_imports_passes() {
    assert_eq!(circle_faults("pub struct C; mod inner { use super::C; }"), [""; 0]);
}

#[test]
fn a_circle_fails_and_is_shown_once() {
    let expected = "files import each other in a circle:
  a.rs:1 imports `B` from b.rs
  b.rs:2 imports `C` from c.rs
  c.rs:3 imports `A` from a.rs";
    assert_eq!(circle_faults("\n\npub struct C(Box<crate::A>);"), [expected]);
}

fn root_faults(name: &str, c: &str) -> Vec<String> {
    let files = [
        ("lib.rs", "mod a; mod b; mod c; struct Root; impl Root {}"),
        ("a.rs", "impl crate::Root {} mod inner { impl crate::Root {} }"),
        ("b.rs", "use crate::Root; impl Drop for Root {}"),
        ("c.rs", c),
    ];
    check(&made_up(&files), &[Rule::SmallRoot(name)])
}

#[test]
fn a_root_type_may_have_methods_in_three_files() {
    assert_eq!(root_faults("Root", "impl From<crate::Root> for u8 {} #[cfg(test)] impl crate::Root {}"), [""; 0]);
}

#[test]
fn a_root_type_with_methods_in_four_files_fails() {
    let expected =
        "`Root` has `impl` blocks in 4 files, and may have them in 3:\n  lib.rs:1\n  a.rs:1\n  b.rs:1\n  c.rs:2";
    assert_eq!(root_faults("Root", "use crate::Root as Renamed;\nimpl Renamed {}"), [expected]);
}

#[test]
fn a_root_type_that_is_gone_fails() {
    assert_eq!(root_faults("Gone", ""), ["the crate of lib.rs has no `impl Gone`"]);
}
