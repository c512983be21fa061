//! `run`'s settings, the stand-in for nvidia-smi, `env` and `install`. Everything is installed in temporary folders.

use std::fs;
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
    std::os::unix::fs::symlink("/bin/echo", world.path("tmp/nvidia-smi")).unwrap();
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
    for folder in ["etc", "usr/lib64", "usr/local/lib/python3.12/site-packages"] {
        fs::create_dir_all(world.path(&format!("image/{folder}"))).unwrap();
    }
    fs::write(world.path("image/etc/ld.so.conf"), "include /etc/ld.so.conf.d/*.conf\n").unwrap();
    let before = tree(&world, "image");
    let first_listed = || {
        let cache = world.command("/sbin/ldconfig").args(["-r", "image", "-p"]).ok();
        cache
            .lines()
            .find(|line| line.contains("\tlibcuda.so.1"))
            .map(|line| line.rsplit(' ').next().unwrap().to_owned())
    };
    for _ in 0..2 {
        world.outboard("install --root image").ok();
    }
    assert_eq!(first_listed().unwrap(), "/opt/outboard/lib/libcuda.so.1");
    assert_has(&tree(&world, "image"), &["local/bin/nvidia-smi", "local/lib/libcuda.so", "jax_plugins/outboard.py"]);

    // A driver that comes later is not hidden, until that is asked for.
    fs::copy(world.path("image/opt/outboard/lib/libcuda.so.1"), world.path("image/usr/lib64/libcuda.so.1")).unwrap();
    world.command("/sbin/ldconfig").args(["-r", "image"]).ok();
    assert_eq!(first_listed().unwrap(), "/usr/lib64/libcuda.so.1");
    assert_has(&world.outboard("install --root image").error(), &["usr/lib64/libcuda.so.1", "--hide-driver"]);
    world.outboard("install --root image --hide-driver").ok();
    assert_eq!(first_listed().unwrap(), "/opt/outboard/lib/libcuda.so.1");

    fs::remove_file(world.path("image/usr/lib64/libcuda.so.1")).unwrap();
    world.outboard("install --root image --undo").ok();
    assert_eq!((tree(&world, "image"), first_listed()), (before, None));
    assert_has(&world.outboard("install --root image --undo").error(), &["not installed"]);
    assert_has(&world.outboard("install --root tmp").error(), &["not a root folder"]);
    std::os::unix::fs::symlink(world.path("tmp"), world.path("image/opt")).unwrap();
    assert_has(&world.outboard("install --root image").error(), &["leads out of"]);
    assert!(!Path::new(&world.path("tmp/outboard")).exists());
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
    world.outboard("install --python venv/bin/python --undo").ok();
    assert_eq!(tree(&world, "venv"), before);
    assert_has(&world.outboard("install --python tmp").error(), &["not a Python interpreter"]);
}
