//! The messages of a session carry no names, so a peer of another release reads them by their layout alone.
//! `released.txt` records that layout. Its lines stay for good, and only new variants and opcodes add lines.

mod tracer;

use std::collections::BTreeSet;

use outboard_wire::notice::Notice;
use outboard_wire::request::{Request, Route};
use outboard_wire::shapes::{ContextInfo, FunctionInfo, Global, JitReport, Welcome};
use tracer::Tracer;

macro_rules! opcodes {
    ($($cost:ident $name:ident $(= $opcode:literal($($arg:ident: $ty:ty),*))? $(=> $handler:path)?;)*) => {
        /// Each with its call and the types of its arguments.
        const OPCODES: &[(u16, &str, &[&str])] = &[$($(($opcode, stringify!($name), &[$(stringify!($ty)),*]),)?)*];
    };
}
outboard_abi::for_each_call!(opcodes);

fn layout() -> BTreeSet<String> {
    let mut tracer = Tracer::default();
    tracer.trace::<(Route, Request)>();
    tracer.trace::<Notice>();
    tracer.trace::<(Welcome, ContextInfo, FunctionInfo, Global, JitReport)>();
    // Compilers differ in the spaces that `stringify!` gives.
    let calls = OPCODES.iter().map(|(opcode, name, types)| {
        format!("call {opcode:#05x} {name}: {}", types.join(",").replace(' ', "").replace(',', ", "))
    });
    tracer.lines.into_iter().chain(calls).map(|line| line.trim_end().into()).collect()
}

#[test]
fn the_layout_of_calls_and_notices_only_grows() {
    let released: BTreeSet<String> = include_str!("released.txt").lines().map(String::from).collect();
    let present = layout();
    let [changed, new] = [&released - &present, &present - &released].map(|lines| Vec::from_iter(lines).join("\n"));
    assert!(changed.is_empty(), "older peers count on these, so restore them and add a variant instead:\n{changed}");
    assert!(new.is_empty(), "add these to crates/wire/tests/layout/released.txt:\n{new}");
}
