//! `arch` and `build`.

use std::os::unix::fs::{MetadataExt, symlink};

use crate::support::*;

#[test]
fn arch_spells_the_pools_architectures_for_each_tool() {
    let world = World::new();
    let [_a, ampere, _c] = world.mixed_pool();
    let flags = "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80 \
                 -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_90,code=compute_90";
    let (table, json) = (world.outboard("arch").ok(), world.outboard("arch --json").json());
    for (tool, expected) in
        [("nvcc", flags), ("cmake", "80;90"), ("pytorch", "8.0+PTX;9.0+PTX"), ("kokkos", "-DKokkos_ARCH_AMPERE80=ON")]
    {
        assert_eq!(world.outboard(&format!("arch {tool}")).ok(), format!("{expected}\n"));
        assert_eq!(json[tool], expected);
        assert_has(&table, &[expected]);
    }
    assert_eq!(json["architectures"], serde_json::json!(["8.0", "9.0"]));
    assert_eq!(world.outboard(&format!("arch cmake --server {}", ampere.endpoint)).ok(), "80\n");

    let endpoint = ampere.endpoint.clone();
    drop(ampere);
    let Ended { out, err, .. } = world.outboard("arch cmake").end();
    assert_eq!(out, "90\n");
    assert_has(&err, &["leaving out", &endpoint]);
}

#[test]
fn one_build_runs_on_every_gpu_with_that_gpus_own_code() {
    let world = World::new();
    let _pool = world.mixed_pool();
    world.write("probe.cu", include_str!("probe.cu"));
    assert_eq!(world.build("probe.cu").ok(), "Built probe for sm_80, sm_90\n");
    let out = world.outboard("each --no-tag -- ./probe 7").ok();
    assert_eq!(sorted(&out), ["800 1 49", "900 1 49", "900 1 49", "900 1 49"]);
}

#[test]
fn it_compiles_again_only_when_something_that_matters_has_changed() {
    let world = World::new();
    std::fs::create_dir(world.path("my headers")).unwrap();
    world.write("my headers/value.h", "#define VALUE 1\n");
    world.write("hopper.h", "");
    let source = "#include \"my headers/value.h\"\n#if __CUDA_ARCH__ == 900\n#include \"hopper.h\"\n#endif\n";
    world.write("main.cu", format!("{source}int main() {{ return VALUE + EXTRA; }}\n"));
    let build = |options: &str, extra: u32| {
        let built = world.build(&format!("main.cu -o out/main {options} -- -DEXTRA={extra}")).ok().starts_with("Built");
        (built, world.command(&world.path("out/main")).end().status.code().unwrap())
    };
    let changed = || std::fs::metadata(world.path("out/main")).map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
    assert_eq!(build("--arch 8.0,sm_90", 10), (true, 11));
    let before = changed();
    world.write("my headers/value.h", "#define VALUE 1\n");
    assert_eq!((build("--arch 90,80", 10), changed()), ((false, 11), before));
    world.write("hopper.h", "// changed\n");
    assert_eq!(build("--arch 80,90", 10), (true, 11));
    assert_eq!(build("--arch 80", 10), (true, 11));
    world.write("my headers/value.h", "#define VALUE 2\n");
    assert_eq!(build("--arch 80", 10), (true, 12));
    assert_eq!(build("--arch 80", 20), (true, 22));
    world.write("out/main", "");
    assert_eq!(build("--arch 80", 20), (true, 22));
    assert_eq!(build("--arch 80 --force", 20), (true, 22));
}

#[test]
fn a_changed_static_library_is_linked_again() {
    let world = World::new();
    world.write("main.cu", "extern \"C\" int value();\nint main() { return value(); }\n");
    for value in [3, 4] {
        world.write("value.c", format!("int value(void) {{ return {value}; }}\n"));
        world.command("sh").args(["-c", "cc -c value.c && ar rc libvalue.a value.o"]).ok();
        world.build("main.cu --arch 90 -- -L . -lvalue").ok();
        assert_eq!(world.command(&world.path("main")).end().status.code(), Some(value));
    }
}

#[test]
fn a_header_that_hides_another_and_a_new_host_compiler_are_changes() {
    let world = World::new();
    for folder in ["first", "second"] {
        std::fs::create_dir(world.path(folder)).unwrap();
    }
    world.write("main.cu", "#include <value.h>\nint main() { return VALUE + EXTRA; }\n");
    let set_compiler = |extra: u32| {
        world.write("host-g++", format!("#!/bin/sh\nexec g++ -DEXTRA={extra} \"$@\"\n"));
        world.command("chmod").args(["+x", "host-g++"]).ok();
    };
    let result = || {
        world.build(&format!("main.cu --arch 90 -- -Ifirst -Isecond -ccbin {}", world.path("host-g++"))).ok();
        world.command(&world.path("main")).end().status.code().unwrap()
    };
    set_compiler(10);
    world.write("second/value.h", "#define VALUE 1\n");
    assert_eq!(result(), 11);
    world.write("first/value.h", "#define VALUE 2\n");
    assert_eq!(result(), 12);
    set_compiler(20);
    assert_eq!(result(), 22);
}

#[test]
fn the_compiler_is_found_by_flag_or_by_cuda_home() {
    let world = World::new();
    world.write("a.cu", "extern \"C\" int answer() { return 42; }\n");
    let home = std::fs::canonicalize(nvcc()).unwrap().ancestors().nth(2).unwrap().to_owned();
    let built = world.outboard("build a.cu -o a.so --arch 90").env("CUDA_HOME", &home).ok();
    assert_eq!(built, "Built a.so for sm_90\n");
    let again = world.outboard("build a.cu -o a.so --arch 90 --nvcc").arg(&home).ok();
    assert_eq!(again, "a.so is up to date for sm_90\n");
    let call = "import ctypes; print(ctypes.CDLL('./a.so').answer())";
    assert_eq!(world.command("python3").args(["-c", call]).ok(), "42\n");
}

#[test]
fn each_fault_says_what_to_do() {
    let world = World::new();
    world.write("bad.cu", "int main() { return undeclared; }\n");
    symlink("bad.cu", world.path("alias")).unwrap();
    for (arguments, parts) in [
        ("bad.cu", &["your pool is empty", "outboard join"][..]),
        ("bad.cu --nvcc /nowhere/nvcc", &["/nowhere/nvcc is not a program"]),
        ("bad.cu --arch 90 --nvcc false", &["is it nvcc?"]),
        ("gone.cu --arch 90", &["cannot read gone.cu"]),
        ("bad.cu --arch 99.0", &["cannot build for sm_990", "a newer toolkit"]),
        ("bad.cu --arch 90 -o alias", &["would overwrite bad.cu"]),
        ("bad.cu --arch 90 -- -arch=sm_80", &["--arch before the --"]),
    ] {
        assert_has(&world.build(arguments).error(), parts);
    }
    if !["/usr/local/cuda", "/opt/cuda"].iter().any(|home| std::path::Path::new(home).exists()) {
        assert_has(&world.outboard("build bad.cu").env("PATH", "/nowhere").error(), &["cannot find nvcc", "--nvcc"]);
    }
    let Ended { status, err, .. } = world.build("bad.cu --arch 90").end();
    assert_eq!(status.code(), Some(1));
    assert_has(&err, &["bad.cu(1)", "undeclared", "nvcc could not build bad"]);

    let _pool = world.pool(["--simulate 1 --simulate-arch 6.1"]);
    assert_has(&world.build("bad.cu").error(), &["cannot build for sm_61", "an older toolkit", "--nvcc"]);
}
