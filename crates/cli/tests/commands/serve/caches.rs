//! What a server keeps of its tenants on disk, for how long, and what happens when that disk is small or full.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::CapabilitySet;
use serde_json::Value;

use crate::world::*;

const MIB: u64 = 1 << 20;

#[track_caller]
fn upload(world: &World, address: &str, mib: u64) {
    assert_eq!(world.run(&format!("--server {address}"), &format!("weights={mib}")).ok(), "ok\nok\n");
}

/// The files of pieces and the folders of compiled code whose names start with `tenant`, in that order.
fn caches_of(state: &str, tenant: &str) -> Vec<PathBuf> {
    let prefix = outboard_base::units::hex(tenant.as_bytes());
    let entries = ["caches", "jit"].into_iter().flat_map(|it| fs::read_dir(Path::new(state).join(it)).unwrap());
    entries.flatten().filter(|it| it.file_name().to_str().unwrap().starts_with(&prefix)).map(|it| it.path()).collect()
}

fn bytes_of_pieces(state: &str, tenant: &str) -> u64 {
    let all = caches_of(state, tenant).into_iter().filter_map(|path| path.metadata().ok());
    all.filter(|metadata| metadata.is_file()).map(|metadata| metadata.blocks() * 512).sum()
}

/// Gives a new tenant both caches, and returns the file that stands for its compiled code.
fn fill_caches(world: &World, server: &Server, tenant: &str) -> PathBuf {
    upload(world, &server.token(tenant), 4);
    eventually("the pieces are written", || server.sessions().is_empty());
    let [_, jit] = &caches_of(&server.state, tenant)[..] else { panic!("{tenant} lacks a cache") };
    fs::create_dir(jit.join("a")).unwrap();
    fs::write(jit.join("a/code"), "code").unwrap();
    jit.join("a/code")
}

fn expire(state: &str, tenant: &str) {
    let path = Path::new(state).join("tokens.json");
    let mut file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let entry = file["tokens"].as_array_mut().unwrap().iter_mut().find(|entry| entry["name"] == tenant);
    entry.unwrap()["expires"] = 1.into();
    outboard_base::files::write_private(&path, file.to_string().as_bytes()).unwrap();
}

#[test]
fn uploads_are_stored_encrypted_and_caches_go_with_their_token() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [.., kept] = ["ada", "ben", "cy", "dee"].map(|tenant| fill_caches(&world, &server, tenant));
    let pieces = fs::read(&caches_of(&server.state, "ada")[0]).unwrap();
    assert!(pieces.len() as u64 > 4 * MIB && !pieces.windows(8).any(|window| window == b"weights!"));

    server.outboard("token revoke ada").ok();
    expire(&server.state, "ben");
    server.token("cy --replace");
    for tenant in ["ada", "ben", "cy"] {
        eventually(&format!("{tenant}'s caches are gone"), || caches_of(&server.state, tenant).is_empty());
    }
    assert!(bytes_of_pieces(&server.state, "dee") >= 4 * MIB && kept.exists());
    eventually("one spare's folder is left beside it", || fs::read_dir(world.path("s/jit")).unwrap().count() == 2);
}

#[test]
fn a_server_starts_by_deleting_the_caches_of_tokens_that_went_meanwhile_and_unencrypted_ones() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [.., kept] = ["ada", "ben", "cy"].map(|tenant| fill_caches(&world, &server, tenant));
    server.outboard("stop").ok();
    let state = server.state.clone();
    server.process.wait();
    world.outboard("token revoke ada --state-dir s").ok();
    expire(&state, "ben");
    // As release 0.1.0 named those of the tenant "cy".
    fs::write(world.path("s/caches/6379"), "OBCACHE1 weights!").unwrap();
    fs::create_dir_all(world.path("s/jit/6379-000102030405060708090a0b0c0d0e0f/a")).unwrap();

    let _server = world.serve("s", "--simulate 1");
    assert_eq!(["ada", "ben", "cy"].map(|tenant| caches_of(&state, tenant).len()), [0, 0, 2]);
    assert!(bytes_of_pieces(&state, "cy") >= 4 * MIB && kept.exists());
}

#[test]
fn a_root_that_may_not_override_permissions_still_deletes_what_workers_compiled() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root's workers are another user");
    }
    let world = World::new();
    let mut command = world.outboard("serve --simulate 1 --listen 127.0.0.1:0");
    let drop_capabilities = || {
        let overriding = [CapabilitySet::DAC_OVERRIDE, CapabilitySet::DAC_READ_SEARCH, CapabilitySet::FOWNER];
        Ok(overriding.into_iter().try_for_each(rustix::thread::remove_capability_from_bounding_set)?)
    };
    // SAFETY: the closure makes three system calls, and does not allocate.
    let server = world.started("s", unsafe { command.pre_exec(drop_capabilities) });
    let code = fill_caches(&world, &server, "ada");
    for path in code.ancestors().take(2) {
        std::os::unix::fs::chown(path, Some(outboard_server::WORKER_USER), None).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o000)).unwrap();
    }
    server.outboard("token revoke ada").ok();
    eventually("the caches are gone", || caches_of(&server.state, "ada").is_empty());
}

#[test]
fn all_tenants_caches_keep_to_one_budget_and_the_least_recently_used_go() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --total-cache 14M");
    let held = || ["ada", "ben", "cy", "dee"].map(|tenant| bytes_of_pieces(&server.state, tenant) >= 4 * MIB);
    for tenant in ["ada", "ben", "cy", "dee"] {
        fill_caches(&world, &server, tenant);
    }
    eventually("the oldest has gone", || held() == [false, true, true, true]);

    // Compiled code counts too.
    let mut client = world.client(&format!("--server {}", server.token("eve")));
    let [_, jit] = &caches_of(&server.state, "eve")[..] else { panic!("a cache is missing") };
    fs::write(jit.join("code"), vec![1; 16 * MIB as usize]).unwrap();
    eventually("even a running program's cache goes", || !jit.exists());
    assert_eq!([client.ask("weights=4"), client.ask("check")], ["ok", "ok"]);
}

/// A tmpfs at the state folder `s`, in a mount namespace that lasts as long as the process that made it.
struct SmallDisk<'a>(&'a World, Running);

impl<'a> SmallDisk<'a> {
    fn new(world: &'a World, mib: u64) -> Option<SmallDisk<'a>> {
        if !world.command("unshare").args(["--mount", "true"]).end().status.success() {
            eprintln!("skipped: a small disk needs root and a mount namespace");
            return None;
        }
        let script = format!("mkdir s && mount -t tmpfs -o size={mib}M,mode=700 small s && echo ready && exec cat");
        let mut holder = world.command("unshare").args(["--mount", "sh", "-c", &script]).start();
        assert_eq!(holder.line(), "ready");
        Some(SmallDisk(world, holder))
    }

    /// The state folder, as the test reaches it.
    fn state(&self) -> String {
        format!("/proc/{}/root{}", self.1.pid(), self.0.path("s"))
    }

    fn outboard(&self, arguments: &str) -> Command {
        let mut command = self.0.command("nsenter");
        command.args(["--mount", "--target", &self.1.pid().to_string(), OUTBOARD]).args(arguments.split(' '));
        command.env("OUTBOARD_STATE_DIR", self.0.path("s"));
        command
    }

    fn token(&self, name: &str) -> String {
        self.outboard(&format!("token create {name}")).ok().trim_end().into()
    }

    fn fill(&self) {
        let mut filler = File::options().create(true).append(true).open(self.state() + "/filler").unwrap();
        let filled = std::io::copy(&mut std::io::repeat(1), &mut filler);
        assert_eq!(filled.unwrap_err().kind(), ErrorKind::StorageFull);
    }
}

#[test]
fn caches_leave_half_of_a_small_disk_free_and_give_way_to_other_files() {
    let world = World::new();
    let Some(disk) = SmallDisk::new(&world, 48) else { return };
    let _server = world.started("s", &mut disk.outboard("serve --simulate 1 --listen 127.0.0.1:0"));
    for tenant in ["ada", "ben"] {
        upload(&world, &disk.token(tenant), 48);
        let held_bytes = bytes_of_pieces(&disk.state(), "");
        assert!((4 * MIB..24 * MIB).contains(&held_bytes), "{held_bytes}");
    }
    let held_bytes = bytes_of_pieces(&disk.state(), "");
    disk.fill();
    eventually("they hold no more than is free", || bytes_of_pieces(&disk.state(), "") <= held_bytes / 2);
}

#[test]
fn a_server_restarts_on_a_full_disk() {
    let world = World::new();
    let Some(disk) = SmallDisk::new(&world, 16) else { return };
    let serve = |listen: &str| {
        let arguments = format!("serve --simulate 1 --listen {listen} --spill {}", world.path("s/spill"));
        world.started("s", &mut disk.outboard(&arguments))
    };
    drop(serve("127.0.0.1:0"));
    let address = disk.token("ada");
    let old_endpoint = address.split(['@', '/']).nth(3).unwrap();

    // On another port, which must be recorded.
    let _taken = std::net::TcpListener::bind(old_endpoint);
    disk.fill();
    let server = serve("127.0.0.1:0");
    let address = address.replace(old_endpoint, &server.endpoint);
    upload(&world, &address, 4);
    assert_has(&fs::read_to_string(disk.state() + "/server.json").unwrap(), &[&server.endpoint]);

    // On the same port, it does not even need the reserve.
    let endpoint = server.endpoint.clone();
    drop(server);
    fs::remove_file(disk.state() + "/reserve").unwrap();
    disk.fill();
    let _server = serve(&endpoint);
    upload(&world, &address, 4);
}
