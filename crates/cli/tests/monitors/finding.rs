//! `run`'s settings, the stand-in for nvidia-smi, `env` and `install`. Everything is installed in temporary folders.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::world::*;
use crate::{python, under};

const LOADS: &str =
    "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0), ctypes.CDLL('libnvidia-ml.so.1').nvmlInit())";

fn tree(world: &World, folder: &str) -> String {
    world
        .command("sh")
        .args(["-c", "find $0 ! -path '*__pycache__*' ! -name ld.so.cache ! -path '*/var*' | sort", folder])
        .ok()
}

/// Makes the root folder `image`, whose loader searches `/usr/local/lib` early, as Debian's does.
fn make_image(world: &World) {
    for folder in ["etc/ld.so.conf.d", "usr/lib64", "usr/local/lib/python3.12/site-packages"] {
        fs::create_dir_all(world.path(&format!("image/{folder}"))).unwrap();
    }
    fs::write(world.path("image/etc/ld.so.conf"), "include /etc/ld.so.conf.d/*.conf\n").unwrap();
    fs::write(world.path("image/etc/ld.so.conf.d/libc.conf"), "/usr/local/lib\n").unwrap();
}

/// The file that the image's loader takes for `name`.
fn first_in_cache(world: &World, name: &str) -> Option<String> {
    let cache = world.command("/sbin/ldconfig").args(["-r", "image", "-p"]).ok();
    let line = cache.lines().find(|line| line.starts_with(&format!("\t{name} ")))?;
    Some(line.rsplit(' ').next().unwrap().into())
}

#[test]
fn programs_link_against_the_libraries_and_keep_their_own_settings() {
    let world = World::new();
    fs::write(world.path("a.c"), "int cuInit(int), nvmlInit(void); int main() { return cuInit(0) + nvmlInit(); }")
        .unwrap();
    let script = "cc a.c -lcuda -lnvidia-ml && ./a.out && test -e $TRITON_LIBCUDA_PATH/libcuda.so.1";
    under(&world, "--simulate 1", &["sh", "-c", script]).ok();
    fs::write(world.path("sitecustomize.py"), "print('mine')").unwrap();
    let mut own = under(&world, "--simulate 1", &[&python(), "-c", "import jax_plugins.outboard"]);
    assert_eq!(own.env("PYTHONPATH", world.path("")).ok(), "mine\n");
}

#[test]
fn the_stand_in_answers_where_there_is_no_nvidia_smi() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G");
    let options = format!("--server {}", server.unix);
    let mut client = world.client(&options);
    assert_eq!(client.ask("hold=256"), "ok");
    server.await_used_mib(256);
    let smi = |arguments: &str| {
        let mut command = under(&world, &options, &["nvidia-smi"]);
        command.args(arguments.split_whitespace()).env("PATH", world.path("tmp"));
        command
    };
    assert_has(&smi("").ok(), &["CUDA Version: 1", "256MiB / 1024MiB", &client.pid().to_string()]);
    let uuid = server.gpus()[0]["uuid"].as_str().unwrap().to_owned();
    assert_eq!(smi("-L").ok(), format!("GPU 0: Simulated GPU (UUID: {uuid})\n"));
    let csv = smi(&format!("--query-gpu=index,memory.free,temperature.gpu --format=csv -i {uuid}")).ok();
    assert_eq!(csv, "index, memory.free [MiB], temperature.gpu\n0, 768 MiB, [N/A]\n");
    let programs = smi("--query-compute-apps=pid,used_memory --format=csv,noheader,nounits").ok();
    assert_eq!(programs, format!("{}, 256\n", client.pid()));
    assert_has(&smi("--query-gpu=colour --format=csv").error(), &["no field \"colour\""]);
    assert_has(&smi("-i 1").error(), &["no GPU \"1\""]);
    let looped = format!("{OUTBOARD} smi --query-gpu=index --format=csv -l 1 | head -3");
    assert_eq!(under(&world, &options, &["sh", "-c", &looped]).ok(), "index\n0\n0\n");
    symlink("/bin/echo", world.path("tmp/nvidia-smi")).unwrap();
    assert_eq!(smi("theirs").ok(), "theirs\n");
}

#[test]
fn env_sets_up_a_shell_and_prints_no_token_that_is_saved() {
    let world = World::new();
    assert_has(&world.outboard("env").error(), &["pool is empty"]);
    let server = world.serve("s", "--simulate 3");
    let address = server.token("ada");
    let ids = |options: &str| {
        let script = format!("eval \"$({OUTBOARD} env {options})\" && $0 ids && $0 ids");
        let mut shell = world.command("sh");
        uuids_seen(&shell.args(["-c", &script, puppet()]).env("OUTBOARD_CACHE_DIR", world.path("it's")).ok())
    };
    let seen = ids(&format!("--server {address} --gpus 2"));
    assert_eq!((seen.len(), &seen[..2]), (4, &seen[2..]));
    world.outboard(&format!("join {address}")).ok();
    assert!(!world.outboard("env").ok().contains(token_of(&address)));
    assert_eq!(ids("").len(), 2);
}

#[test]
fn an_image_is_set_up_and_put_back() {
    let world = World::new();
    make_image(&world);
    let before = tree(&world, "image");
    let first_listed = || first_in_cache(&world, "libcuda.so.1");
    for _ in 0..2 {
        world.outboard("install --root image").ok();
    }
    assert_eq!(first_listed().unwrap(), "/opt/outboard/lib/libcuda.so.1");
    assert_has(&tree(&world, "image"), &["local/bin/nvidia-smi", "jax_plugins/outboard.py"]);

    // A driver that comes later is not hidden, until that is asked for.
    fs::copy(world.path("image/opt/outboard/lib/libcuda.so.1"), world.path("image/usr/lib64/libcuda.so.1")).unwrap();
    symlink("libcuda.so.1", world.path("image/usr/lib64/libcuda.so")).unwrap();
    world.command("/sbin/ldconfig").args(["-r", "image"]).ok();
    assert_eq!(first_in_cache(&world, "libcuda.so").unwrap(), "/usr/lib64/libcuda.so");
    assert_eq!(first_listed().unwrap(), "/usr/lib64/libcuda.so.1");
    assert_has(&world.outboard("install --root image").error(), &["usr/lib64/libcuda.so.1", "--hide-driver"]);
    world.outboard("install --root image --hide-driver").ok();
    assert_eq!(first_listed().unwrap(), "/opt/outboard/lib/libcuda.so.1");

    for name in ["libcuda.so", "libcuda.so.1"] {
        fs::remove_file(world.path(&format!("image/usr/lib64/{name}"))).unwrap();
    }
    world.outboard("install --root image --undo").ok();
    assert_eq!((tree(&world, "image"), first_listed()), (before, None));
    assert_has(&world.outboard("install --root image --undo").error(), &["not installed"]);
    assert_has(&world.outboard("install --root tmp").error(), &["not a root folder"]);
    symlink(world.path("tmp"), world.path("image/opt")).unwrap();
    assert_has(&world.outboard("install --root image").error(), &["leads out of"]);
    assert!(!Path::new(&world.path("tmp/outboard")).exists());
}

#[test]
fn in_an_image_the_unversioned_names_load_and_link() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    make_image(&world);
    world.outboard("install --root image").ok();
    for (name, call) in [("libcuda.so", "cuInit(0)"), ("libnvidia-ml.so", "nvmlInit()")] {
        let path = format!("image{}", first_in_cache(&world, name).unwrap());
        assert_eq!(world.command("find").args(["image", "-name", name]).ok(), format!("{path}\n"));
        let script = format!("import ctypes; print(ctypes.CDLL('{path}').{call})");
        assert_eq!(world.command(&python()).args(["-c", &script]).env("OUTBOARD_SERVER", &server.unix).ok(), "0\n");
    }

    fs::write(world.path("a.c"), "int cuInit(int), nvmlInit(void); int main() { return cuInit(0) + nvmlInit(); }")
        .unwrap();
    // Only the linker is given the image as its root, since that has no C library.
    let link = "cc -fPIC -c a.c && ld --sysroot=$PWD/image -shared a.o -L=/usr/local/lib -lcuda -lnvidia-ml -o a.so \
                && readelf --dynamic a.so";
    assert_has(&world.command("sh").args(["-c", link]).ok(), &["[libcuda.so.1]", "[libnvidia-ml.so.1]"]);
}

#[test]
fn the_first_releases_installation_is_upgraded_and_removed() {
    for command in ["install --root image", "install --root image --undo"] {
        let world = World::new();
        make_image(&world);
        let before = tree(&world, "image");
        world.outboard("lib image/opt/outboard/lib").ok();
        let files = [
            ("etc/ld.so.conf.d/zz-outboard.conf", "/opt/outboard/lib\n"),
            ("usr/local/lib/libcuda.so", "INPUT(/opt/outboard/lib/libcuda.so.1)\n"),
            ("usr/local/lib/libnvidia-ml.so", "INPUT(/opt/outboard/lib/libnvidia-ml.so.1)\n"),
        ];
        for (path, text) in files {
            fs::write(world.path(&format!("image/{path}")), text).unwrap();
        }
        let paths = files.map(|(path, _)| path);
        let record = serde_json::json!({ "format": 1, "files": paths, "folders": ["opt", "opt/outboard"] });
        fs::write(world.path("image/opt/outboard/installed.json"), record.to_string()).unwrap();

        world.outboard(command).ok();
        assert!(!Path::new(&world.path("image/usr/local/lib/libcuda.so")).exists());
        if !command.ends_with("--undo") {
            assert_eq!(first_in_cache(&world, "libcuda.so").unwrap(), "/opt/outboard/lib/libcuda.so");
            world.outboard("install --root image --undo").ok();
        }
        assert_eq!(tree(&world, "image"), before);
    }
}

#[test]
fn a_python_environment_is_set_up_and_put_back() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    world.command(&python()).args(["-m", "venv", "--without-pip", "venv"]).ok();
    let before = tree(&world, "venv");
    // With the flag, so that it also passes on a machine that has a driver.
    world.outboard("install --python venv --hide-driver").ok();
    let mut program = world.command(&world.path("venv/bin/python"));
    program.args(["-c", &format!("{LOADS}; import jax_plugins.outboard")]).env("OUTBOARD_SERVER", &server.unix);
    assert_eq!(program.ok(), "0 0\n");
    // Both names must lead to one copy of a library, which alone knows the program's contexts.
    let unversioned = "from ctypes import *
for name, call in ('libcuda.so', 'cuInit'), ('libnvidia-ml.so', 'nvmlInitWithFlags'):
    short, long = (CDLL(name + version)[call] for version in ('', '.1'))
    print(short(0), cast(short, c_void_p).value == cast(long, c_void_p).value)";
    let mut program = world.command(&world.path("venv/bin/python"));
    assert_eq!(program.args(["-c", unversioned]).env("OUTBOARD_SERVER", &server.unix).ok(), "0 True\n0 True\n");
    world.outboard("install --python venv/bin/python --undo").ok();
    assert_eq!(tree(&world, "venv"), before);
    assert_has(&world.outboard("install --python tmp").error(), &["not a Python interpreter"]);
}
