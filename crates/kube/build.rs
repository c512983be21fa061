//! Builds `src/front.c`, the library that containers load as `libcuda.so.1`.

use std::path::{Path, PathBuf};
use std::{env, fs};

const SOURCE: &str = "src/front.c";

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-changed={SOURCE}");
    let lines: String = outboard_abi::table::symbols().iter().map(|name| format!("CALL({name})\n")).collect();
    fs::write(out.join("calls.h"), lines).expect("OUT_DIR is writable");

    // Older glibc has `dlopen` in libdl. Linking against an empty one names it, with no version of any symbol.
    fs::write(out.join("empty.c"), "int nothing;\n").expect("OUT_DIR is writable");
    link(&out, "libdl.so.2", &[&out.join("empty.c")]);
    link(&out, "libcuda.so.1", &[Path::new(SOURCE), &out.join("libdl.so.2")]);
}

fn link(out: &Path, name: &str, inputs: &[&Path]) {
    let mut cc = cc::Build::new().opt_level(1).debug(false).get_compiler().to_command();
    cc.args(["-shared", "-nostdlib", "-fPIC", "-fno-stack-protector", "-I"]).arg(out);
    cc.arg(format!("-Wl,-soname,{name},--no-as-needed,--hash-style=both,-z,nodelete,-z,noexecstack"));
    let status = cc.args(inputs).arg("-o").arg(out.join(name)).status();
    assert!(status.expect("the C compiler can be run").success(), "{name} did not build");
}
