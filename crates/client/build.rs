//! Writes the library's exports, by joining the table of calls with the signatures of `cuda.h`.

use std::fmt::Write;
use std::path::PathBuf;

use outboard_abi::table::{self, Cost, SIGNATURES};
use outboard_abi::{CUPTI_CALLBACK_IDS, CUPTI_EXPORTS};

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
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    std::fs::write(folder.join("cupti_refusals.rs"), cupti_refusals()?)?;
    std::fs::write(folder.join("exports.rs"), code)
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
    let call = format!("|| unsafe {{ {body} }}");
    let guarded = match facts_for_profilers(symbol, types) {
        Some(facts) => {
            let unusually = format!("entry::enter_unusually(\"{symbol}\", {is_early}, Some(facts), &mut call)");
            format!("entry::enter_known({call}, |mut call| {{ {facts} {unusually} }})")
        }
        None => format!("entry::enter::<{is_early}>(\"{symbol}\", {call})"),
    };
    format!("unsafe extern \"C\" fn {symbol}({params}) -> CUresult {{ {guarded} }}")
}

/// Returns the statements that describe a call in `facts`, if CUPTI has a number for the function.
fn facts_for_profilers(symbol: &str, types: &[&str]) -> Option<String> {
    let mut ids = CUPTI_CALLBACK_IDS.lines().filter_map(|line| line.split_once(' '));
    let (id, _) = ids.find(|(_, name)| *name == symbol)?;
    let kernel = match types.iter().position(|ty| *ty == "CUfunction").filter(|_| symbol.starts_with("cuLaunch")) {
        Some(index) => format!("Some(a{index} as u64)"),
        None => "None".into(),
    };
    let fields = types.join(", ");
    let values = Vec::from_iter((0..types.len()).map(|index| format!("a{index}"))).join(", ");
    // The block is sound because the structure has the function's own parameters.
    Some(format!(
        "#[repr(C)] struct Fields({fields}); let fields = Fields({values}); \
         let facts = CallFacts {{ callback_id: {id}, arguments: unsafe {{ Arguments::new(&fields) }}, kernel: {kernel} }};"
    ))
}

/// Returns the source of an export that refuses, for each function of CUPTI that the stand-in does not define.
fn cupti_refusals() -> std::io::Result<String> {
    const STAND_IN: &str = "src/ffi/cupti.rs";
    println!("cargo::rerun-if-changed={STAND_IN}");
    let source = std::fs::read_to_string(STAND_IN)?;
    let missing = CUPTI_EXPORTS.lines().filter(|name| !source.contains(&format!("fn {name}(")));
    Ok(missing.map(|name| format!("exports! {{ fn {name}() {{ refuse(\"{name}\") }} }}\n")).collect())
}
