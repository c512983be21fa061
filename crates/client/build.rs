//! Writes the library's exports, by joining the table of calls with the signatures of `cuda.h`.

use std::fmt::Write;

use outboard_abi::table::{self, Cost, SIGNATURES};

fn main() -> std::io::Result<()> {
    // With its own name the library is found by a later `dlopen`; it binds to itself, so `cuGetProcAddress` never hands
    // out somebody else's function; and it cannot be unloaded from under its threads.
    for flag in ["-soname,libcuda.so.1", "-Bsymbolic", "-z,nodelete"] {
        println!("cargo::rustc-link-arg-cdylib=-Wl,{flag}");
    }
    println!("cargo::rerun-if-changed=build.rs");

    let mut code = String::new();
    let mut addresses = String::new();
    for symbol in table::symbols() {
        let _ = writeln!(code, "#[unsafe(no_mangle)]\n{}", export(symbol));
        let _ = writeln!(addresses, "        \"{symbol}\" => {symbol} as *const () as u64,");
    }
    let _ = write!(
        code,
        "pub fn address(symbol: &str) -> Option<u64> {{\n    Some(match symbol {{\n{addresses}        _ => return None,\n    }})\n}}\n"
    );
    std::fs::write(std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap_or_default()).join("exports.rs"), code)
}

/// Returns the source of one exported function.
fn export(symbol: &str) -> String {
    let signature = SIGNATURES.iter().find(|(name, _)| *name == symbol);
    let (Some(call), Some((_, types))) = (table::line_of(symbol), signature) else {
        return format!("extern \"C\" fn {symbol}() -> CUresult {{ entry::unsupported(\"{symbol}\") }}");
    };
    let params = Vec::from_iter(types.iter().enumerate().map(|(index, ty)| format!("a{index}: {ty}"))).join(", ");
    let arguments = Vec::from_iter((0..types.len()).map(|index| format!("FromRaw::from_raw(a{index})?"))).join(", ");
    let mut body = match call.handler {
        Some(handler) => format!("{handler}({arguments})"),
        None => format!("forward::{}({arguments}).relay(&mut lock()?)", call.name),
    };
    if table::base_of_per_thread(symbol).is_some() {
        body = format!("status::with_per_thread_stream(|| {body})");
    }
    let is_early = call.cost == Cost::Early;
    // The block is sound because the program owes us what it owes NVIDIA's driver: arguments that are valid for the
    // call.
    let guarded = format!("entry::enter::<{is_early}>(\"{symbol}\", || unsafe {{ {body} }})");
    format!("unsafe extern \"C\" fn {symbol}({params}) -> CUresult {{ {guarded} }}")
}
