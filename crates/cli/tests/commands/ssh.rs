//! `join ssh://`, against an sshd of the test's own on loopback.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use serde_json::json;

use crate::world::*;

const SSHD: &str = "/usr/sbin/sshd";

/// The other machine: an sshd, and a folder for what is installed there.
struct Remote<'a> {
    world: &'a World,
    sshd: Option<Running>,
    port: u16,
}

impl Remote<'_> {
    fn start(world: &World) -> Option<Remote<'_>> {
        if !Path::new(SSHD).exists() {
            assert!(std::env::var_os("CI").is_none(), "CI needs {SSHD}; install openssh-server");
            eprintln!("skipped: there is no {SSHD}; install openssh-server");
            return None;
        }
        // Run by root, sshd insists on this folder, which its service would have made.
        let _ = fs::create_dir("/run/sshd");
        for key in ["host_key", "user_key"] {
            world.command("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", key]).ok();
        }
        let (home, port) = (world.path(""), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        let server = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {home}host_key\nAuthorizedKeysFile {home}user_key.pub\n\
             PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        );
        let client = format!(
            "IdentityFile {home}user_key\nIdentitiesOnly yes\nUserKnownHostsFile {home}known_hosts\n\
             StrictHostKeyChecking accept-new\nBatchMode yes\nLogLevel error\n"
        );
        fs::write(world.path("sshd_config"), server)
            .and_then(|()| fs::write(world.path("ssh config"), client))
            .unwrap();
        let mut remote = Remote { world, sshd: None, port };
        remote.start_sshd();
        Some(remote)
    }

    fn start_sshd(&mut self) {
        self.sshd = Some(self.world.command(SSHD).args(["-D", "-e", "-f", &self.world.path("sshd_config")]).start());
        eventually("sshd listens", || TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }

    /// Joins a server that only a tunnel reaches, and returns the tunnel's near end.
    fn join_by_tunnel(&self) -> String {
        let (closed, _held) = dead_port();
        let joined = self.join(&format!("--simulate 1 --advertise 127.0.0.1:{closed}")).ok();
        assert_has(&joined, &["a tunnel through ssh://"]);
        self.world.outboard("servers --json").json()["servers"][0]["server"].as_str().unwrap().into()
    }

    fn tunnel_file(&self, near_end: &str, extension: &str) -> String {
        self.world.path(&format!(".config/outboard/ssh-{}{extension}", near_end.split_once(':').unwrap().1))
    }

    fn drop_tunnel(&self, near_end: &str) {
        let socket = self.tunnel_file(near_end, "");
        self.world.command("ssh").args(["-F", "none", "-S", &socket, "-O", "exit", "127.0.0.1"]).ok();
    }

    fn destination(&self) -> String {
        format!("ssh://{}@127.0.0.1:{}", self.world.command("id").arg("-un").ok().trim(), self.port)
    }

    fn join(&self, serve_options: &str) -> std::process::Command {
        let mut command = self.world.outboard(&format!("join {}", self.destination()));
        command.args(["--ssh", "ssh -F 'ssh config'"]);
        command.args(["--remote-dir", &self.world.path("it's far"), "--", "--state-dir", &self.world.path("far")]);
        command.args(["--listen", "127.0.0.1:0"]).args(serve_options.split_whitespace());
        command
    }

    fn token_names(&self) -> Vec<String> {
        let list = self.world.outboard("token list --json --state-dir far").json();
        list["tokens"].as_array().unwrap().iter().map(|token| token["name"].as_str().unwrap().into()).collect()
    }

    fn listens_on(&self) -> String {
        let record: serde_json::Value =
            serde_json::from_slice(&fs::read(self.world.path("far/server.json")).unwrap()).unwrap();
        record["listen"].as_str().unwrap().into()
    }
}

impl Drop for Remote<'_> {
    fn drop(&mut self) {
        self.world.outboard("stop --state-dir far").end();
        self.world.outboard(&format!("leave {}", self.destination())).end();
    }
}

#[test]
fn join_sets_up_a_server_and_dials_it_directly_if_it_can() {
    let world = World::new();
    let Some(remote) = Remote::start(&world) else { return };
    assert_has(&remote.join("--simulate 99").end().err, &["--simulate", "cannot start a server on ssh://"]);
    assert!(!world.pool_file().exists());
    let joined = remote.join("--simulate 2 --advertise 127.0.0.1").ok();
    assert_has(&joined, &[&format!("Joined {}\n", remote.listens_on()), "GPU 1: Simulated GPU"]);
    assert!(fs::read(world.path("it's far/outboard")).unwrap() == fs::read(OUTBOARD).unwrap());
    let mut client = world.client("");

    // Joining again neither restarts the server nor lists it twice.
    remote.join("--advertise 127.0.0.1").ok();
    assert_eq!(client.ask("check"), "ok");
    assert_eq!(world.outboard("gpus --json").json()["gpus"].as_array().unwrap().len(), 2);
    let names = remote.token_names();
    assert_eq!(names.len(), 1);

    // A token whose secret is lost is replaced.
    fs::remove_file(world.pool_file()).unwrap();
    remote.join("--advertise 127.0.0.1").ok();
    assert_eq!(remote.token_names(), names);
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");

    assert_eq!(world.run("", "weights=4").ok(), "ok\nok\n");
    world.outboard(&format!("stop --server {}", remote.listens_on())).ok();
    let caches = || fs::read_dir(world.path("far/caches")).unwrap().count();
    assert_eq!(caches(), 1);
    assert_has(&world.outboard(&format!("leave {}", remote.destination())).ok(), &["Revoked the token of ssh/"]);
    assert_eq!((remote.token_names().len(), caches()), (0, 0));
}

#[test]
fn joining_again_keeps_the_token_the_tunnel_and_the_programs_and_leaving_waits_for_them() {
    let world = World::new();
    let Some(remote) = Remote::start(&world) else { return };
    let near_end = remote.join_by_tunnel();
    let read_pool = || serde_json::from_slice::<serde_json::Value>(&fs::read(world.pool_file()).unwrap()).unwrap();
    let entry = read_pool()["servers"][0].clone();
    // The entry as release 0.1.0 saved it, whose tunnel must open.
    let ssh = ["ssh", "-F", &world.path("ssh config")];
    let tunnel = json!({ "ssh": ssh, "destination": remote.destination(), "far_end": remote.listens_on() });
    let released = json!({ "address": entry["address"], "tunnel": tunnel, "origin": remote.destination() });
    fs::write(world.pool_file(), json!({ "format": 1, "servers": [released] }).to_string()).unwrap();
    fs::remove_file(world.path(".config/outboard/client.json")).unwrap();
    remote.drop_tunnel(&near_end);
    eventually("the tunnel opens", || world.outboard("gpus").end().status.success());
    let mut client = world.client("");

    // The second would not need the tunnel, if no program did.
    let advertise = format!("--advertise {}", remote.listens_on());
    for options in ["", &advertise] {
        assert_has(&remote.join(options).ok(), &[&format!("Joined {near_end}, a tunnel")]);
    }
    assert_eq!((&read_pool()["servers"], remote.token_names().len()), (&json!([entry]), 1));
    let direct = world.outboard(&format!("token create ada --state-dir far {advertise}")).ok();
    assert_has(&world.outboard(&format!("join {direct}")).error(), &["through the tunnel"]);
    let leave = || world.outboard(&format!("leave {near_end}"));
    assert_has(&leave().error(), &["would end 1 program", "outboard kill"]);
    assert_eq!(client.ask("check"), "ok");

    assert!(client.finish().status.success());
    eventually("it can leave", || leave().end().status.success());
    assert_eq!(remote.token_names(), ["ada"]);
}

#[test]
fn a_configuration_for_interactive_logins_does_not_get_in_the_way() {
    let world = World::new();
    let Some(remote) = Remote::start(&world) else { return };
    // One port is held by the user's own login, and the other must stay free for it.
    let held = TcpListener::bind("127.0.0.1:0").unwrap();
    let [held_port, free_port] =
        [&held, &TcpListener::bind("127.0.0.1:0").unwrap()].map(|listener| listener.local_addr().unwrap().port());
    let settings = format!(
        "LocalForward 127.0.0.1:{held_port} 127.0.0.1:{0}\nRemoteForward 127.0.0.1:{held_port} 127.0.0.1:{0}\n\
         DynamicForward 127.0.0.1:{free_port}\nExitOnForwardFailure yes\nRemoteCommand sleep 600\nRequestTTY force\n\
         ControlMaster auto\nControlPath {1}master\nControlPersist 60\nSessionType none\nStdinNull yes\n\
         ForkAfterAuthentication yes\nPermitLocalCommand yes\nLocalCommand touch {1}ran\nLogLevel quiet\n",
        remote.port,
        world.path("")
    );
    let path = world.path("ssh config");
    fs::write(&path, settings + &fs::read_to_string(&path).unwrap()).unwrap();
    let near_end = remote.join_by_tunnel();
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");
    assert!(TcpStream::connect(("127.0.0.1", free_port)).is_err());
    assert!(["master", "ran"].iter().all(|name| !Path::new(&world.path(name)).exists()));

    // The path in --ssh is relative, and this command runs in another folder.
    assert_has(&world.outboard(&format!("leave {near_end}")).current_dir(world.path("tmp")).ok(), &["Revoked"]);
}

/// Whether a process holds the lock of a tunnel's keeper.
fn is_held(lock: &fs::File) -> bool {
    lock.try_lock().map(|()| lock.unlock().unwrap()).is_err()
}

#[test]
fn with_no_open_port_join_tunnels_and_the_tunnel_comes_back() {
    let world = World::new();
    let Some(mut remote) = Remote::start(&world) else { return };
    let near_end = remote.join_by_tunnel();
    assert_ne!(near_end, remote.listens_on());
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");

    // While no program needs it, nothing goes on trying a machine that is down. The next command does.
    let keeper = fs::File::open(remote.tunnel_file(&near_end, ".keeper")).unwrap();
    eventually("the tunnel has a keeper", || is_held(&keeper));
    remote.sshd = None;
    remote.drop_tunnel(&near_end);
    eventually("the keeper gives up", || !is_held(&keeper));
    remote.start_sshd();
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");
    assert!(is_held(&keeper));

    world.outboard(&format!("leave {}", remote.destination())).ok();
    eventually("the tunnel is closed for good", || !is_held(&keeper) && TcpStream::connect(&near_end).is_err());
}

#[test]
fn a_running_program_outlives_its_tunnel() {
    let world = World::new();
    let Some(mut remote) = Remote::start(&world) else { return };
    let near_end = remote.join_by_tunnel();
    let mut client = world.client("");
    assert_eq!([client.ask("hold=64"), client.ask("check")], ["ok", "ok"]);
    remote.drop_tunnel(&near_end);
    assert_eq!(client.ask("check"), "ok");

    // For longer than either end would wait after a hang-up with no tunnel in between.
    remote.sshd = None;
    remote.drop_tunnel(&near_end);
    eventually("the tunnel is closed", || TcpStream::connect(&near_end).is_err());
    client.say("check");
    std::thread::sleep(std::time::Duration::from_secs(10));
    remote.start_sshd();
    assert_eq!([client.line(), client.ask("check")], ["ok", "ok"]);
    assert_eq!(client.finish().err, "");
    eventually("the session ends", || world.outboard("ps --json").json()["sessions"] == serde_json::json!([]));

    // A login that is refused is not tried again and again.
    let (_client, keeper) = (world.client(""), fs::File::open(remote.tunnel_file(&near_end, ".keeper")).unwrap());
    assert!(is_held(&keeper));
    fs::remove_file(world.path("user_key.pub")).unwrap();
    remote.drop_tunnel(&near_end);
    eventually("the keeper gives up", || !is_held(&keeper));
}

#[test]
fn a_machine_with_musl_is_refused_by_name() {
    let world = World::new();
    // In place of ssh, the last argument runs here, where `ldd` answers as Alpine's does.
    fs::write(world.path("ssh"), "for script; do :; done; PATH=$PWD:$PATH sh -c \"$script\"").unwrap();
    fs::write(world.path("ldd"), "echo 'musl libc' >&2").unwrap();
    world.command("chmod").args(["+x", "ldd"]).ok();
    let ended = world.outboard("join ssh://me@host.invalid").env("OUTBOARD_SSH", "sh ssh").end();
    assert_has(&ended.err, &["has musl", "needs glibc"]);
    assert!(!ended.status.success() && !Path::new(&world.path(".local")).exists());
}

#[test]
fn a_machine_that_cannot_be_reached_is_named() {
    let (world, (port, _held)) = (World::new(), dead_port());
    let join =
        |ssh: &str| world.outboard(&format!("join ssh://me@127.0.0.1:{port}")).env("OUTBOARD_SSH", ssh).end().err;
    assert_has(&join("ssh -i 'key"), &["--ssh", "quote"]);
    assert_has(&join("./absent"), &["cannot run ssh", "--ssh"]);
    if Path::new(SSHD).exists() {
        assert_has(&join("ssh -F none"), &[&format!("cannot log in to ssh://me@127.0.0.1:{port}")]);
    }
}
