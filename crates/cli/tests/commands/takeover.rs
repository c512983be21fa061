//! Pools whose records are in a real etcd, where another member takes over from a lost head. Each machine is a network
//! namespace with an address of its own.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::membership::{ONE_CARD, kill};
use crate::network::{Machine, has_namespaces};
use crate::world::*;

/// The servers' machines, at 192.0.2.1 and up, and a user's machine that is also their switch.
struct Lab<'a> {
    world: &'a World,
    user: Machine<'a>,
    machines: Vec<Machine<'a>>,
    /// The value of `--store`.
    store: String,
}

impl<'a> Lab<'a> {
    /// Returns three machines, of which the first `etcd_nodes` run etcd, and those processes.
    fn new(world: &'a World, etcd_nodes: usize) -> Option<(Lab<'a>, Vec<Running>)> {
        if !world.command("sh").args(["-c", "command -v etcd && command -v curl"]).end().status.success() {
            assert!(std::env::var_os("CI").is_none(), "CI needs etcd and curl; install them");
            eprintln!("skipped: there is no etcd, or no curl");
            return None;
        }
        if !has_namespaces(world) {
            return None;
        }
        let user = Machine::new(world);
        for order in ["link add switch type bridge", "address add 192.0.2.100/24 dev switch", "link set switch up"] {
            user.ip(order);
        }
        let machines = Vec::from_iter((0..3).map(|_| Machine::new(world)));
        for (index, machine) in machines.iter().enumerate() {
            user.connect(&format!("port{index}"), machine, "cable");
            user.ip(&format!("link set port{index} master switch up"));
            machine.ip(&format!("address add {}/24 dev cable", host(index)));
            machine.ip("link set cable up");
            machine.ip("link set lo up");
        }
        let nodes = Vec::from_iter((0..etcd_nodes).map(|index| format!("{}:2379", host(index))));
        let lab = Lab { world, user, machines, store: format!("etcd://{}", nodes.join(",")) };
        let etcd = lab.start_etcd("etcd", etcd_nodes);
        Some((lab, etcd))
    }

    /// Starts one node of a cluster of `count`, with its data in a folder whose name begins with `folder`.
    fn etcd_node(&self, folder: &str, index: usize, count: usize) -> Running {
        let cluster = Vec::from_iter((0..count).map(|index| format!("n{index}=http://{}:2380", host(index)))).join(",");
        let host = host(index);
        let options = format!(
            "--name n{index} --data-dir {folder}{index} --initial-cluster {cluster} \
             --listen-client-urls http://{host}:2379 --advertise-client-urls http://{host}:2379 \
             --listen-peer-urls http://{host}:2380 --initial-advertise-peer-urls http://{host}:2380"
        );
        self.machines[index].command("etcd", &options).env("ETCD_UNSUPPORTED_ARCH", "arm64").start()
    }

    fn start_etcd(&self, folder: &str, count: usize) -> Vec<Running> {
        let nodes = Vec::from_iter((0..count).map(|index| self.etcd_node(folder, index, count)));
        eventually("etcd is ready", || nodes.iter().all(|node| node.errors().contains("ready to serve client")));
        nodes
    }

    fn serve(&self, index: usize, folder: &str, options: &str) -> Server<'a> {
        let arguments = format!("serve {ONE_CARD} --listen {} {options}", endpoint(index));
        self.world.started(folder, &mut self.machines[index].command(OUTBOARD, &arguments))
    }

    /// A command on the user's machine.
    fn outboard(&self, arguments: &str) -> Command {
        self.user.command(OUTBOARD, arguments)
    }

    /// Waits until a head sees exactly the machines in `up` as up, and returns the head's machine.
    #[track_caller]
    fn await_head(&self, servers: &[&Server], up: &[usize]) -> usize {
        let mut head = None;
        eventually(&format!("a head has the members {up:?}"), || {
            let list = |server: &&Server| {
                serde_json::from_str::<Value>(&server.outboard("pool members --json").end().out).ok()
            };
            let Some(listed) = servers.iter().find_map(list) else { return false };
            let members = listed["members"].as_array().unwrap();
            let is_up =
                |index: &usize| members.iter().any(|it| it["server"] == endpoint(*index) && it["state"] == "up");
            head = (0..3).find(|index| members[0]["server"] == endpoint(*index));
            (0..3).filter(is_up).eq(up.iter().copied())
        });
        head.unwrap()
    }

    fn takes(&self, address: &str) -> bool {
        self.outboard(&format!("gpus --server {address}")).end().status.success()
    }
}

fn host(index: usize) -> String {
    format!("192.0.2.{}", index + 1)
}

fn endpoint(index: usize) -> String {
    format!("{}:7462", host(index))
}

fn waiting_count(head: &Server) -> Option<u64> {
    serde_json::from_str::<Value>(&head.outboard("queue --json").end().out).ok()?["waiting"].as_u64()
}

#[test]
fn heads_are_killed_and_cut_off_under_load_and_no_job_is_lost_started_twice_or_given_a_held_gpu() {
    const JOBS: usize = 12;
    let world = World::new();
    let Some((lab, mut etcd)) = Lab::new(&world, 3) else { return };
    let store = format!("--store {}", lab.store);
    let first = lab.serve(0, "s0", &store);
    let address = lab.machines[0].command(OUTBOARD, "token create ada --state-dir s0").ok();
    let join = |index: usize| {
        lab.serve(index, &format!("s{index}"), &format!("{store} --join {}", first.outboard("pool invite").ok()))
    };
    let others = [join(1), join(2)];
    assert_eq!(lab.await_head(&[&first], &[0, 1, 2]), 0);
    let gpu_count = || lab.outboard("gpus --json").json()["gpus"].as_array().unwrap().len();
    eventually("her address works", || lab.outboard(&format!("join {address}")).end().status.success());
    eventually("she sees all servers", || gpu_count() == 3);

    // A job notes its start, fails if another job has its GPU, and holds that GPU until its server's gate opens.
    let script = format!(
        r#"server=$(echo "$OUTBOARD_SERVER" | grep -o '192\.0\.2\.[0-9]*'); echo $1 >>started; mkdir held-$server || exit 1
           (echo check; until rm gate-$server 2>/dev/null || [ -e gate ]; do sleep 0.2; done; echo check) | {} &&
           rmdir held-$server"#,
        puppet()
    );
    let start = |job: usize| lab.outboard("run --exclusive -- sh -c").args([&script, "sh", &job.to_string()]).start();
    let started = || fs::read_to_string(world.path("started")).unwrap_or_default();
    let let_one_end = |index: usize| {
        let before = started().lines().count();
        fs::write(world.path(&format!("gate-{}", host(index))), "").unwrap();
        eventually("the next job has started", || started().lines().count() == before + 1);
    };
    let mut jobs = Vec::from_iter((0..JOBS - 1).map(start));
    let have_sessions = |servers: &[&Server]| servers.iter().all(|server| server.sessions().len() == 1);
    eventually("three run and the rest wait", || {
        have_sessions(&[&first, &others[0], &others[1]]) && waiting_count(&first) == Some(8)
    });

    // The head and its node of etcd are killed. A job that comes meanwhile waits for the next head.
    kill(first);
    drop(etcd.remove(0));
    jobs.push(start(JOBS - 1));
    let second = lab.await_head(&[&others[0], &others[1]], &[1, 2]);
    eventually("all jobs wait at the new head", || waiting_count(&others[second - 1]) == Some(9));
    let_one_end(1);
    let_one_end(2);

    // The old head comes back as a member, and adopts its job.
    etcd.push(lab.etcd_node("etcd", 0, 3));
    let first = lab.serve(0, "s0", &store);
    let all = [&first, &others[0], &others[1]];
    assert_eq!(lab.await_head(&all, &[0, 1, 2]), second);
    eventually("each server has its job", || have_sessions(&all));

    // The second head is cut off while it runs a job, and so misses a revocation.
    let ben = lab.machines[second].command(OUTBOARD, &format!("token create ben --state-dir s{second}")).ok();
    eventually("his address works", || lab.takes(&ben));
    lab.user.ip(&format!("link set port{second} down"));
    let rest = Vec::from_iter((0..3).filter(|index| *index != second));
    let third = lab.await_head(&Vec::from_iter(rest.iter().map(|index| all[*index])), &rest);
    assert_has(&all[second].outboard("queue").error(), &["needs the pool's head"]);
    lab.machines[third].command(OUTBOARD, &format!("token revoke ben --state-dir s{third}")).ok();
    rest.iter().for_each(|index| let_one_end(*index));
    lab.user.ip(&format!("link set port{second} up"));
    assert_eq!(lab.await_head(&all, &[0, 1, 2]), third);
    eventually("the revocation has reached it", || !lab.takes(&ben));
    assert_eq!((started().lines().count(), all[second].sessions().len()), (7, 1));

    // A member is cut off, and the queue goes on without it.
    eventually("each server has its job", || have_sessions(&all));
    let member = rest[0] + rest[1] - third;
    lab.user.ip(&format!("link set port{member} down"));
    let reachable = Vec::from_iter((0..3).filter(|index| *index != member));
    lab.await_head(&[all[third]], &reachable);
    let_one_end(second);
    lab.user.ip(&format!("link set port{member} up"));

    fs::write(world.path("gate"), "").unwrap();
    for job in jobs {
        let ended = job.finish();
        assert_eq!((ended.status.code(), &*ended.out), (Some(0), "ok\nok\nok\n"), "{}", ended.err);
    }
    let mut starts = BTreeMap::<usize, usize>::new();
    for line in started().lines() {
        *starts.entry(line.parse().unwrap()).or_default() += 1;
    }
    assert_eq!(starts, BTreeMap::from_iter((0..JOBS).map(|job| (job, 1))));
}

#[test]
fn a_pool_moves_its_records_to_etcd_and_is_restored_from_a_backup_when_that_is_lost() {
    let world = World::new();
    let Some((lab, etcd)) = Lab::new(&world, 1) else { return };
    let on = |index: usize, arguments: &str| {
        lab.machines[index].command(OUTBOARD, &format!("{arguments} --state-dir s{index}"))
    };
    let store = format!("--store {}", lab.store);
    let head = lab.serve(0, "s0", "");
    let [ada, root] = ["ada", "root --operator"].map(|it| head.token(it));
    let own_operator = on(1, &format!("token create keeper --operator --advertise {}", endpoint(1))).ok();
    let join = |index: usize, options: &str| {
        lab.serve(index, &format!("s{index}"), &format!("{options} --join {}", head.outboard("pool invite").ok()))
    };
    let (standby, plain) = (join(1, &store), join(2, ""));
    eventually("it says what is missing", || standby.process.errors().contains("--store has no effect"));
    lab.outboard(&format!("join {ada}")).ok();
    lab.outboard("gpus").ok();
    let mut client = lab.outboard(&format!("run --server {} --", endpoint(2))).arg(puppet()).start();
    assert_eq!(client.line(), "ok");

    let restart = |store: &str| {
        on(0, "restart").args(format!("-- {ONE_CARD} --listen {} --store {store}", endpoint(0)).split(' ')).end()
    };
    assert_has(&restart(&format!("etcd://{}:1", host(0))).err, &["cannot use etcd://", "plain HTTP"]);
    for bad in ["sqlite", "etcd://", "etcd://host", "etcd://host:1/path"] {
        assert_has(&world.outboard(&format!("serve --store {bad}")).end().err, &["etcd://HOST:PORT"]);
    }
    assert_has(&restart(&lab.store).out, &["Restarted"]);
    assert_eq!(lab.await_head(&[&head], &[0, 1, 2]), 0);
    assert!(!fs::read_to_string(world.path("s0/tokens.json")).unwrap().contains("ada"));
    eventually("the standby manages the pool's tokens", || on(1, "token list").ok().contains("ada"));
    let ben = on(1, "token create ben --memory 8M").ok();
    lab.outboard(&format!("token update ben --weight 2 --server {root}")).ok();
    let listed = on(0, "token list --json").json();
    assert_eq!((&listed["tokens"][2]["name"], &listed["tokens"][2]["weight"]), (&"ben".into(), &2.into()));
    assert_has(&lab.outboard(&format!("token revoke ben --server {own_operator}")).error(), &["no token of that name"]);
    assert_has(&on(1, "pool backup saved").ok(), &["2 other servers and 3 tokens"]);

    // A member without --store follows the new head too. The old head is removed, and old addresses go on working.
    lab.outboard(&format!("gpus --server {root}")).ok();
    let mut own_user = lab.machines[0].command(OUTBOARD, "run --gpus 3 --");
    let mut own_user = own_user.arg(puppet()).env("OUTBOARD_SERVER", &head.unix).start();
    assert_eq!(own_user.line(), "ok");
    kill(head);
    assert_eq!(lab.await_head(&[&standby], &[1, 2]), 1);
    let later = on(1, "token create later").ok();
    eventually("the new head's tokens hold everywhere", || {
        lab.outboard(&format!("gpus --server {later}")).end().out.contains(&endpoint(2))
    });
    assert_eq!([standby.sessions().len(), plain.sessions().len()], [1, 2], "the old head's own user goes on");
    assert_has(&lab.outboard(&format!("pool invite --server {own_operator}")).error(), &["this server's own"]);
    lab.outboard(&format!("pool remove {} --server {root}", endpoint(0))).ok();
    let removed = lab.serve(0, "s0", &store);
    eventually("it is told", || removed.process.errors().contains("has removed this server"));
    eventually("its own user is trusted no more", || standby.sessions().is_empty() && plain.sessions().len() == 1);
    assert_eq!(client.ask("check"), "ok");
    client.finish();
    assert_eq!(lab.outboard("run --exclusive --").args([puppet(), "check"]).ok(), "ok\nok\n");

    // A value that no server of the pool has written is not believed, and the tokens from before hold.
    let overwrite = r#"call() { curl -qsS --noproxy '*' "http://$0:2379/v3/kv/$1" -d "$2"; }
        for key in $(call range '{"key":"AA==","range_end":"AA==","keys_only":true}' | grep -o '"key":"[^"]*' | cut -c8-); do
          if echo $key | base64 -d | grep -q tokens; then call put "{\"key\":\"$key\",\"value\":\"e30=\"}"; fi
        done"#;
    lab.user.command("sh", "-c").args([overwrite, &host(0)]).ok();
    assert_has(&on(1, "token list").error(), &["tokens in etcd has been altered"]);
    assert!(lab.takes(&ben));

    drop(etcd);
    assert_has(&on(1, "token revoke ben").error(), &["cannot use etcd://"]);
    kill(standby);
    let _new_etcd = lab.start_etcd("new-etcd", 1);
    let neighbour = format!("serve {ONE_CARD} --listen {}:0 {store}", host(0));
    let neighbour = world.started("neighbour", &mut lab.machines[0].command(OUTBOARD, &neighbour));
    world.outboard("pool restore saved --state-dir restored").ok();
    let restored = world.started("restored", &mut lab.machines[1].command(OUTBOARD, "serve"));
    assert_eq!(lab.await_head(&[&restored], &[1, 2]), 1);
    assert_eq!(
        lab.outboard(&format!("run --server {} --exclusive --", ben.trim())).args([puppet(), "hold=9"]).ok(),
        "ok\nerror 2\n"
    );
    let tokens_of_neighbour =
        lab.machines[0].command(OUTBOARD, "token list --json").args(["--state-dir", &neighbour.state]).json();
    assert_eq!(tokens_of_neighbour["tokens"].as_array().unwrap().len(), 0, "pools in one etcd stay apart");
}
