//! The generated lists: a header's functions, the names of results, and the versions of each function.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use quote::ToTokens;

/// Returns a macro called `name`, which hands all of a header's signatures to another macro.
pub fn functions(name: &str, functions: &[syn::Signature]) -> String {
    let mut text = format!(
        "/// Calls the macro `$side` with every function of the header, each as `name(arguments) -> result;`.\n\
         #[macro_export]\nmacro_rules! {name} {{ ($side:ident) => {{ $side! {{\n"
    );
    for function in functions {
        let line =
            format!("{}({}) {};", function.ident, function.inputs.to_token_stream(), function.output.to_token_stream());
        let line = line.replace("ffi :: ", "std::ffi::").replace(" : ", ": ").replace(" ,", ",").replace("* ", "*");
        let _ = writeln!(text, "    {line}");
    }
    text + "}}}\n"
}

/// Returns the constant `RESULT_NAMES`.
pub fn result_names(types: &syn::File) -> String {
    let mut text = String::from(
        "/// Every `CUresult` with its name, in ascending order.\n\
         pub const RESULT_NAMES: &[(u32, &std::ffi::CStr)] = &[\n",
    );
    for item in &types.items {
        if let syn::Item::Const(constant) = item
            && constant.ty.to_token_stream().to_string() == "cudaError_enum"
        {
            let _ = writeln!(text, "    ({}, c\"{}\"),", constant.expr.to_token_stream(), constant.ident);
        }
    }
    text + "];\n"
}

/// One signature of a function, from the name of a type in `cudaTypedefs.h` such as `PFN_cuMemcpy_v7000_ptds`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Signature<'a> {
    /// The CUDA version that brought the signature.
    since: u32,
    /// `_ptds` or `_ptsz` for a per-thread variant, and else empty.
    suffix: &'a str,
}

/// Returns the constant `VERSIONS`, which lists every signature that `cuGetProcAddress` can be asked for.
///
/// The n-th signature of a name is exported with the suffix `_vn`. A per-thread variant belongs to the newest
/// signature that is not newer than itself.
pub fn versions(typedefs: &str) -> String {
    let mut text = String::from(
        "/// Every signature that `cuGetProcAddress` can be asked for, sorted by name and then by version.\n\
         pub const VERSIONS: &[FunctionVersion] = &[\n",
    );
    for (name, signatures) in signatures_by_name(typedefs) {
        for &Signature { since, suffix } in &signatures {
            let number = signatures.iter().filter(|other| other.suffix.is_empty() && other.since <= since).count();
            let numbered = if number > 1 { format!("_v{number}") } else { String::new() };
            let is_per_thread = !suffix.is_empty();
            let _ = writeln!(
                text,
                "    FunctionVersion {{ name: \"{name}\", since: {since}, is_per_thread: {is_per_thread}, \
                 symbol: \"{name}{numbered}{suffix}\" }},"
            );
        }
    }
    text + "];\n"
}

fn signatures_by_name(typedefs: &str) -> BTreeMap<&str, BTreeSet<Signature<'_>>> {
    let mut signatures = BTreeMap::<_, BTreeSet<_>>::new();
    for text in typedefs.split("*PFN_").skip(1) {
        let Some((type_name, _)) = text.split_once(')') else { continue };
        let Some((name, rest)) = type_name.rsplit_once("_v") else { continue };
        let (version, suffix) = rest.split_at(rest.find('_').unwrap_or(rest.len()));
        if let Ok(since) = version.parse() {
            signatures.entry(name).or_default().insert(Signature { since, suffix });
        }
    }
    signatures
}
