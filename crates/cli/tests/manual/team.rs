//! Follows `docs/team-server.md` from its first line to its last, with a home folder for each machine.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;

use crate::habits::Detached;
use crate::pages;
use crate::world::{OUTBOARD, Run, Running, World, eventually, puppet};

const USER: &str = "a user's machine";

/// What every block may take for granted. Servers get simulated GPUs, and stay on loopback.
const STAGE: &str = r#"
set -euo pipefail
outboard() {
  if [[ $* == serve* && $* != "serve --detach" || $* == "restart -- "* ]]; then
    set -- "${@/0.0.0.0:7462/127.0.0.1:0}" --simulate 2
  fi
  if [ "$1" = serve ] && [[ $* == *--join* ]]; then set -- "$@" --listen 127.0.0.1:0; fi
  if [ "$1" = run ]; then set -- "${@:1:$#-2}" "$PUPPET" check; fi
  "$OUTBOARD" "$@"
}
"#;

/// Starts an etcd of one node on loopback, if etcd is installed. Returns it with its address.
fn start_etcd(world: &World) -> Option<(Running, String)> {
    world.command("sh").args(["-c", "command -v etcd"]).end().status.success().then_some(())?;
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [clients, peers] = listeners.map(|listener| listener.local_addr().unwrap());
    let options = format!(
        "--listen-client-urls http://{clients} --advertise-client-urls http://{clients} --listen-peer-urls http://{peers}"
    );
    let etcd = world.command("etcd").args(options.split(' ')).env("ETCD_UNSUPPORTED_ARCH", "arm64").start();
    eventually("etcd is ready", || etcd.errors().contains("ready to serve client"));
    Some((etcd, clients.to_string()))
}

#[test]
fn the_guide_for_a_team_makes_a_pool_of_three_servers_for_twelve_people() {
    let page = pages::all().into_iter().find(|page| page.name == "docs/team-server.md").unwrap();
    let machines = BTreeMap::from(["gpu1", "gpu2", "gpu3", USER].map(|name| (name, Detached(World::new()))));
    let (head, user) = (&machines["gpu1"].0, &machines[USER].0);
    let people: String = (1..=12).map(|number| format!("person{number}\n")).collect();
    fs::write(head.path("people.csv"), format!("name\n{people}")).unwrap();
    let gpu_count = || user.outboard("gpus --json").json()["gpus"].as_array().unwrap().len();

    let etcd = start_etcd(user);

    let mut commands_before_use = 0;
    let mut has_user_joined = false;
    for script in &page.scripts {
        let name = script.lines().next().unwrap().strip_prefix("# On ").expect("each block names its machine");
        let machine = &machines[name].0;
        // The reader carries invitations and addresses from the head.
        if let Ok(invitation) = fs::read(head.path(&format!("{name}.txt"))) {
            fs::write(machine.path(&format!("{name}.txt")), invitation).unwrap();
        }
        if name == USER && !std::mem::replace(&mut has_user_joined, true) {
            let addresses = fs::read_to_string(head.path("addresses.csv")).unwrap();
            let address = addresses.lines().nth(12).unwrap().split_once(',').unwrap().1;
            fs::write(user.path("address.txt"), address).unwrap();
            let listing = || user.outboard(&format!("gpus --json --server {address}")).json();
            eventually("the members have the tokens", || listing()["gpus"].as_array().unwrap().len() == 6);
        }
        if !has_user_joined {
            commands_before_use += script.lines().filter(|line| line.starts_with("outboard ")).count();
        }
        let mut script =
            script.replace(" && ", "; ").replace("python3 train.py ::: 0.1 0.01", "$PUPPET ::: check check");
        match &etcd {
            Some((_, address)) => script = script.replace("etcd1:2379,etcd2:2379,etcd3:2379", address),
            None if script.contains("etcd://") => continue,
            None => {}
        }
        let mut running = None;
        if script.contains("SESSION") {
            running = Some(user.client(""));
            let sessions = head.outboard("ps --json").json();
            let own = |it: &&serde_json::Value| it["process"]["pid"] == running.as_ref().unwrap().pid();
            let session = sessions["sessions"].as_array().unwrap().iter().find(own).unwrap();
            script = script.replace("SESSION", session["id"].as_str().unwrap());
        }
        let mut bash = machine.command("bash");
        bash.args(["-c", &format!("{STAGE}{script}")]).envs([("OUTBOARD", OUTBOARD), ("PUPPET", puppet())]);
        let ended = bash.end();
        assert!(ended.status.success(), "{script}{}{}", ended.out, ended.err);
        let program_count = script.matches("outboard run").count() + script.matches(" check").count();
        assert_eq!(ended.out.matches("ok\nok\n").count(), program_count, "{}", ended.out);
        drop(running);
    }
    assert_eq!((commands_before_use, gpu_count()), (6, 6));
    if etcd.is_some() {
        head.outboard("stop").ok();
        let queued = user.outboard("run --exclusive --").args([puppet(), "check"]).end();
        assert_eq!(queued.out, "ok\nok\n", "{}", queued.err);
    }
}
