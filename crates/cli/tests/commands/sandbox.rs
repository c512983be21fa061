//! The workers' sandbox, and what a server does where the machine does not allow all of it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::world::*;

#[test]
fn by_default_workers_compute_without_privileges_or_the_operators_environment() {
    let world = World::new();
    let mut command = world.outboard("serve --simulate 1 --listen 127.0.0.1:0 --jit-cache jit");
    for name in ["CLOUD_KEY", "NVIDIA_API_KEY", "CUDA_LICENCE", "OUTBOARD_TOKEN", "RUST_REGISTRY_TOKEN", "__NV_KEY"] {
        command.env(name, "secret");
    }
    let server = world.started("s", command.env("CUDA_MODULE_LOADING", "EAGER"));
    assert_has(&server.process.errors(), &["under seccomp and "]);
    let addresses = [server.unix.clone(), server.token("ada")];
    for address in &addresses {
        assert_has(&world.outboard(&format!("doctor --server {address}")).ok(), &["points match"]);
    }
    let client = world.client(&format!("--server {}", addresses[1]));
    let worker = server.worker_of(&client);
    assert_eq!(
        ["Seccomp", "NoNewPrivs", "CapEff"].map(|field| status_of(worker, field)),
        ["2", "1", "0000000000000000"]
    );
    assert!(status_of(worker, "Uid").split_whitespace().all(|uid| uid != "0"));
    match fs::read_to_string(format!("/proc/{worker}/environ")) {
        Ok(environment) => {
            assert_has(&environment, &["CUDA_CACHE_PATH=", "CUDA_MODULE_LOADING=EAGER"]);
            assert!(!environment.contains("secret"), "{environment}");
        }
        Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied),
    }
    eventually("there is a spare too", || children_of(server.process.pid()).len() == 2);
    let spare = children_of(server.process.pid()).into_iter().find(|&pid| pid != worker).unwrap();
    signal(server.process.pid(), Signal::KILL);
    eventually("the spare dies with the server", || !is_running(spare));

    let exposed = "serve --simulate 1 --listen 127.0.0.1:0 --sandbox on --jit-cache jit2 --state-dir jit2/state";
    assert_has(&world.outboard(exposed).error(), &["state folder lies in", "--sandbox off"]);
}

/// A server on `mock_driver.c`, built with these definitions.
pub fn on_mock_driver(world: &World, definitions: &[&str], options: &str) -> Command {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands/mock_driver.c");
    fs::create_dir_all(world.path("driver")).unwrap();
    for library in ["driver/libcuda.so.1", "driver/libnvidia-ml.so.1"] {
        world.command("cc").args(["-shared", "-fPIC", source, "-o", library]).args(definitions).ok();
    }
    let mut command = world.outboard(&format!("serve --listen 127.0.0.1:0 {options}"));
    command.env("LD_LIBRARY_PATH", world.path("driver"));
    command
}

#[test]
fn only_the_layer_that_the_driver_cannot_work_under_is_given_up_and_the_log_says_so() {
    let world = World::new();
    let log = |needs: &str| world.started("s", &mut on_mock_driver(&world, &[needs], "")).process.errors();
    let whole = log("-DNOTHING");
    assert!(whole.contains("under seccomp") && !whole.contains("does not work"), "{whole}");
    // What fails outside too is not the sandbox's fault.
    assert!(!log("-DTO_COMPILE=0").contains("does not work"));

    let forks = "-DTO_START=system(\"true\")==0";
    assert_has(
        &log("-DTO_START=socket(AF_INET,SOCK_STREAM,0)>=0"),
        &["cuInit failed", "WITHOUT seccomp", "--sandbox on", "only operators"],
    );
    assert_has(&log("-DTO_START=getenv(\"HOME\")"), &["NO sandbox", "only operators"]);
    assert_has(&on_mock_driver(&world, &[forks], "--sandbox on").error(), &["cuInit failed", "--sandbox off"]);
    if !whole.contains("WITHOUT Landlock") {
        let reads = "-DTO_COMPILE=fopen(\"/etc/passwd\",\"r\")";
        assert_has(&log(reads), &["cuModuleLoadData failed", "under seccomp and WITHOUT Landlock"]);
    }
}

#[test]
fn a_root_that_cannot_become_another_user_is_confined_all_the_same() {
    let world = World::new();
    if !world.command("unshare").args(["--map-root-user", "true"]).end().status.success() {
        return eprintln!("skipped: this machine has no user namespaces");
    }
    let mut command = world.command("unshare");
    command.args(["--map-root-user", OUTBOARD, "serve", "--simulate", "1", "--listen", "127.0.0.1:0"]);
    let server = world.started("s", &mut command);
    assert_has(&server.process.errors(), &["cannot become the user nobody", "as user 0, under seccomp"]);
    let mut client = world.client(&format!("--server {}", server.token("ada")));
    assert_eq!(client.ask("check"), "ok");
    assert_eq!(
        ["Seccomp", "CapEff"].map(|field| status_of(server.worker_of(&client), field)),
        ["2", "0000000000000000"]
    );
}

/// A server whose driver makes the calls of `system_calls.h`, and does not start unless `condition` holds.
fn on_calling_driver(world: &World, condition: &str) -> Command {
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands/system_calls.h");
    on_mock_driver(world, &["-pthread", "-include", header, &format!("-DTO_START={condition}")], "")
}

#[test]
fn the_filter_allows_what_a_driver_does_and_refuses_the_rest() {
    let world = World::new();
    let server = world.started("s", &mut on_calling_driver(&world, "acts_like_a_driver()&&is_refused_the_rest()"));
    let log = server.process.errors();
    assert!(log.contains("under seccomp") && !log.contains("not so") && !log.contains("refused"), "{log}");
}

#[test]
fn the_debug_log_names_each_refused_call_and_a_session_makes_none() {
    let world = World::new();
    let server = world.started("s", on_calling_driver(&world, "is_refused_the_rest()").env("OUTBOARD_LOG", "debug"));
    let log = server.process.errors();
    assert!(log.contains("under seccomp") && !log.contains("not so"), "{log}");
    for call in [libc::SYS_setxattr, libc::SYS_utimensat, libc::SYS_sendto] {
        assert_has(&log, &[&format!("refused system call {call} with")]);
    }

    let mut command = world.outboard("serve --simulate 1 --listen 127.0.0.1:0");
    let server = world.started("simulated", command.env("OUTBOARD_LOG", "debug"));
    for address in [server.unix.clone(), server.token("ada")] {
        let answers = world.run(&format!("--server {address}"), "hold=8 pin=1 managed=1 deep events=4").ok();
        assert_eq!(answers, "ok\n".repeat(6));
    }
    assert!(!server.process.errors().contains("refused system call"));
}

/// Has the command run as on a kernel that was built without Landlock.
fn without_landlock(command: &mut Command) -> &mut Command {
    let calls = BTreeMap::from([(libc::SYS_landlock_create_ruleset, Vec::new())]);
    let absent = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, absent, std::env::consts::ARCH.try_into().unwrap());
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    // SAFETY: the closure makes two system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || seccompiler::apply_filter(&program).map_err(|_| std::io::Error::last_os_error()))
    }
}

#[test]
fn without_landlock_sandbox_on_does_not_start() {
    let world = World::new();
    let mut command = world.outboard("serve --simulate 1 --listen 127.0.0.1:0 --sandbox on");
    assert_has(&without_landlock(&mut command).error(), &["no Landlock", "--sandbox auto"]);
}

#[track_caller]
fn assert_serves_only_operators(world: &World, server: &Server) {
    assert_has(&server.process.errors(), &["only operators may run programs", "the state folder"]);
    let refused = world.run(&format!("--server {}", server.token("ada")), "check").end();
    assert!(!refused.status.success());
    assert_has(&refused.err, &["only operators' programs"]);
    for address in [server.unix.clone(), server.token("ops --operator")] {
        assert_eq!(world.run(&format!("--server {address}"), "check").ok(), "ok\nok\n");
    }
}

#[test]
fn without_landlock_tenants_are_served_only_where_permissions_guard_the_state_folder() {
    let world = World::new();
    let serve = "serve --simulate 1 --listen 127.0.0.1:0";
    let server = world.started("s", without_landlock(&mut world.outboard(serve)));
    if !rustix::process::geteuid().is_root() {
        return assert_serves_only_operators(&world, &server);
    }
    assert_has(&server.process.errors(), &["as user 65534, under seccomp and WITHOUT Landlock"]);
    assert_eq!(world.run(&format!("--server {}", server.token("ada")), "check").ok(), "ok\nok\n");

    fs::create_dir(world.path("open")).unwrap();
    for (folder, mode) in [("", 0o755), ("open", 0o777)] {
        fs::set_permissions(world.path(folder), fs::Permissions::from_mode(mode)).unwrap();
    }
    assert_serves_only_operators(&world, &world.started("open", without_landlock(&mut world.outboard(serve))));

    // A root that has no other user to become stays the owner of the folder.
    if world.command("unshare").args(["--map-root-user", "true"]).end().status.success() {
        let mut command = world.command("unshare");
        command.args(["--map-root-user", OUTBOARD]).args(serve.split(' '));
        assert_serves_only_operators(&world, &world.started("own", without_landlock(&mut command)));
    }
}

#[test]
fn with_the_sandbox_off_a_worker_is_as_its_server() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --sandbox off");
    let client = world.client(&format!("--server {}", server.unix));
    let rights = |pid| ["Uid", "Seccomp_filters", "CapEff"].map(|field| status_of(pid, field));
    assert_eq!(rights(server.worker_of(&client)), rights(server.process.pid()));
}

#[test]
fn each_tenant_has_a_folder_of_its_own_for_compiled_code_which_outlasts_the_server() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can look into a sandboxed worker");
    }
    let world = World::new();
    let mut tokens = BTreeMap::new();
    let mut folders_of = |options: &str, tenant: &'static str| {
        let server = world.serve("s", &format!("--simulate 1 {options}"));
        let (address, endpoint) =
            tokens.entry(tenant).or_insert_with(|| (server.token(tenant), server.endpoint.clone()));
        let client = world.client(&format!("--server {}", address.replace(&*endpoint, &server.endpoint)));
        let open = fs::read_dir(format!("/proc/{}/fd", server.worker_of(&client))).unwrap();
        let open = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        Vec::from_iter(open.filter(|path| path.starts_with(world.path("s/jit"))))
    };
    let [ada, ben, again] = ["ada", "ben", "ada"].map(|tenant| folders_of("", tenant));
    assert!(ada.len() == 1 && ben.len() == 1 && ada != ben && ada == again, "{ada:?} {ben:?} {again:?}");
    assert!(folders_of("--cache 0", "ada").is_empty());
}
