//! The queue: waiting for memory and for whole GPUs, limits on GPUs, and a head that dies under load.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::membership::{ONE_CARD, await_state, join_as, kill, member};
use crate::world::*;

const TWO_CARDS: &str = "--simulate 2 --gpu-memory 64M";

fn waiting(head: &Server) -> Vec<Value> {
    head.outboard("queue --json").json()["jobs"].as_array().unwrap().clone()
}

/// A puppet under `run` that is in the queue.
fn queued(world: &World, head: &Server, options: &str) -> Running {
    let before = waiting(head).len();
    let client = world.run(options, "").start();
    eventually("it is in the queue", || waiting(head).len() > before);
    client
}

#[test]
fn an_exclusive_job_waits_says_why_and_then_keeps_others_off_across_a_restart() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let [ada, ben] = ["ada", "ben"].map(|name| format!("--server {}", head.token(name)));
    let plain = world.client(&ada);
    assert_has(&world.run(&format!("{ben} --exclusive --no-wait"), "").error(), &["would wait", "number 1"]);
    eventually("it has left the queue", || waiting(&head).is_empty());

    let mut exclusive = queued(&world, &head, &format!("{ben} --exclusive"));
    eventually("it shows its place", || exclusive.errors().contains("number 1 in the queue"));
    assert_has(&world.outboard(&format!("queue {ben}")).ok(), &["ben", "1 GPU, exclusive", "has that much free"]);
    let seen_by_ada = world.outboard(&format!("queue --json {ada}")).json();
    assert_eq!((&seen_by_ada["waiting"], seen_by_ada["jobs"].as_array().unwrap().len()), (&1.into(), 0));
    assert_eq!(world.run(&ada, "check").ok(), "ok\nok\n", "a plain run starts at once");

    plain.finish();
    assert_eq!(exclusive.line(), "ok");
    assert_has(&head.outboard("restart").ok(), &["Restarted"]);
    let late = world.run(&ben, "check").start();
    eventually("a plain run is told", || late.errors().contains("another job has GPU 0 exclusively"));
    assert_eq!((head.sessions().len(), exclusive.ask("check")), (1, "ok".into()));
    assert!(exclusive.finish().status.success());
    assert_eq!(late.finish().out, "ok\nok\n");
}

#[test]
fn memory_is_reserved_before_it_is_used_and_small_jobs_fill_the_gap() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    join_as(&world, &head, "ada", 1);
    let first = world.client("--memory 40M");
    let mut large = queued(&world, &head, "--memory 40M");
    assert_eq!(world.run("--memory 8M", "hold=8").ok(), "ok\nok\n");
    assert_eq!(Vec::from_iter(waiting(&head).iter().map(|job| job["memory_bytes"].clone())), [40 << 20]);
    first.finish();
    assert_eq!([large.line(), large.ask("hold=40")], ["ok", "ok"]);
}

#[test]
fn weights_decide_the_order_and_a_job_that_is_interrupted_leaves() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let [ada, ben, cleo] =
        ["ada", "ben", "cleo --weight 3"].map(|it| format!("--server {} --exclusive", head.token(it)));
    let holder = world.client(&ada);
    let [ada, mut ben, mut cleo] = [ada, ben, cleo].map(|options| queued(&world, &head, &options));
    let order = || Vec::from_iter(waiting(&head).iter().map(|job| job["tenant"].as_str().unwrap().to_owned()));
    assert_eq!(order(), ["cleo", "ben", "ada"]);
    signal(ada.pid(), Signal::INT);
    eventually("it has left", || order() == ["cleo", "ben"]);
    holder.finish();
    assert_eq!((cleo.line(), order()), ("ok".into(), vec!["ben".into()]));
    cleo.finish();
    assert_eq!(ben.line(), "ok");
}

#[test]
fn what_could_never_start_is_refused_and_a_private_server_has_a_queue_too() {
    let world = World::new();
    let head = world.serve("head", TWO_CARDS);
    join_as(&world, &head, "ada --memory 32M", 2);
    for options in ["--memory 33M", "--exclusive --gpus 3", "--exclusive --model H100", "--memory 1M --min-memory 1G"] {
        assert_has(&world.run(options, "").error(), &["could never start", "2 x Simulated", "32 MiB"]);
    }
    head.outboard("token update ada --gpus 1").ok();
    assert_has(&world.run("--exclusive --gpus 2", "").error(), &["may use 1 GPUs at once"]);
    assert_has(&world.run("--exclusive --gpus all", "").error(), &["give --gpus N"]);
    assert_has(&world.run("--exclusive", "").env("CUDA_VISIBLE_DEVICES", "0").error(), &["unset CUDA_VISIBLE"]);
    for options in ["--no-wait", "--memory 50%", "--memory -1"] {
        assert_eq!(world.run(options, "").end().status.code(), Some(2), "{options}");
    }
    assert!(waiting(&head).is_empty());
    assert_eq!(world.run("--simulate 1 --exclusive", "check").ok(), "ok\nok\n");
}

#[test]
fn several_gpus_come_at_once_from_the_member_that_has_them() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let large = member(&world, &head, "member", TWO_CARDS);
    join_as(&world, &head, "ada", 3);
    let holder = world.client(&format!("--server {}", large.endpoint));
    let mut pair = queued(&world, &head, "--exclusive --gpus 2");
    assert_has(&world.run(&format!("--exclusive --gpus 2 --server {}", head.unix), "").error(), &["could never start"]);
    holder.finish();
    assert_eq!(pair.line(), "ok");
    assert_eq!(uuids_seen(&pair.ask("ids")), uuids_listed(&large.gpus()));
    let _plain = [world.client(""), world.client("")];
    assert_eq!([head.sessions().len(), large.sessions().len()], [2, 1]);
}

#[test]
fn a_limit_on_gpus_holds_across_the_pool_and_follows_an_update() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let other = member(&world, &head, "member", ONE_CARD);
    join_as(&world, &head, "ada --gpus 1", 2);
    assert_eq!(head.outboard("token list --json").json()["tokens"][0]["max_gpus"], 1);
    let _first = world.client("--memory 1M");
    let mut second = queued(&world, &head, "--exclusive");
    assert_has(waiting(&head)[0]["reason"].as_str().unwrap(), &["limit"]);

    let idle = if head.sessions().is_empty() { &head } else { &other };
    let is_told = || {
        let mut plain = world.run(&format!("--server {}", idle.endpoint), "check").start();
        eventually("it ends or waits", || plain.has_ended() || !plain.errors().is_empty());
        plain.errors().contains("may use 1 GPUs at once")
    };
    eventually("a plain run waits too", is_told);
    head.outboard("token update ada --gpus all").ok();
    assert_eq!(second.line(), "ok");
}

#[test]
fn a_sweep_keeps_off_a_held_gpu_and_gives_way_to_the_queue() {
    let world = World::new();
    let head = world.serve("head", TWO_CARDS);
    join_as(&world, &head, "ada", 2);
    let holder = world.client("--exclusive");
    let free_gpu = 1 - head.sessions()[0]["gpus"][0]["index"].as_u64().unwrap();
    // Each task has a session for a while, and the sweep cannot end before the queued job has run.
    let task = format!("(echo check; sleep 0.3) | {} >/dev/null && test -e done", puppet());
    let mut sweep = world.outboard("map --retries 1000 -- sh -c");
    let sweep = sweep.args([&task, "sh", ":::", "a", "b"]).start();
    eventually("a task runs", || head.sessions().len() == 2);
    world.outboard("run --exclusive -- touch done").ok();
    let ended = sweep.finish();
    assert!(ended.status.success(), "{}", ended.err);
    let shown = world.outboard("jobs show --json").json();
    let gpus = Vec::from_iter(shown["tasks"].as_array().unwrap().iter().map(|task| task["gpu"]["index"].clone()));
    assert_eq!(gpus, [free_gpu; 2], "{shown}");
    drop(holder);
}

/// A task that notes its start in the file `log`, uses its GPU, and ends once the file `gate-INPUT` is there.
fn gated_sweep(world: &World, options: &str, inputs: &str) -> Running {
    let task = format!("echo $1 >>log; (echo check; until [ -e gate-$1 ]; do sleep 0.1; done) | {}", puppet());
    let mut sweep = world.outboard(&format!("map {options} -- sh -c"));
    sweep.args([&task, "sh", ":::"]).args(inputs.split(' ')).start()
}

fn started_tasks(world: &World) -> Vec<String> {
    std::fs::read_to_string(world.path("log")).unwrap_or_default().lines().map(String::from).collect()
}

fn open_gates(world: &World, inputs: &str) {
    inputs.split(' ').for_each(|input| std::fs::write(world.path(&format!("gate-{input}")), "").unwrap());
}

#[test]
fn the_tasks_of_a_sweep_wait_in_the_queue_and_let_another_tenant_go_between_them() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let ben = head.token("ben --weight 10");
    let other = member(&world, &head, "member", ONE_CARD);
    join_as(&world, &head, "ada", 2);
    let holders = [world.client(""), world.client("")];
    let sweep = gated_sweep(&world, "--exclusive", "a b c d");
    eventually("it says that it waits", || sweep.errors().contains("in the queue"));
    eventually("it waits for each GPU", || waiting(&head).len() == 2);
    assert_has(waiting(&head)[0]["command"].as_str().unwrap(), &["map sh"]);
    assert_eq!(started_tasks(&world).len(), 0);
    holders.into_iter().for_each(|holder| drop(holder.finish()));
    eventually("two tasks run", || {
        started_tasks(&world).len() == 2 && head.sessions().len() + other.sessions().len() == 2
    });

    let mut between = queued(&world, &head, &format!("--server {ben} --exclusive"));
    open_gates(&world, "a");
    assert_eq!((between.line(), started_tasks(&world).len()), ("ok".into(), 2));
    between.finish();
    open_gates(&world, "b c d");
    let ended = sweep.finish();
    assert_eq!((ended.status.code(), ended.out), (Some(0), "ok\nok\n".repeat(4)), "{}", ended.err);
    assert_eq!(started_tasks(&world).len(), 4);
    eventually("it has left the queue", || waiting(&head).is_empty());
}

#[test]
fn a_sweep_runs_as_many_tasks_as_their_memory_lets_fit_and_says_what_the_queue_refuses() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let sweep = gated_sweep(&world, &format!("--state-dir {} --memory 24M --per-gpu 4", head.state), "a b c");
    eventually("two run and the other slots wait", || head.sessions().len() == 2 && waiting(&head).len() == 2);
    assert_eq!(started_tasks(&world).len(), 2);
    open_gates(&world, "a b c");
    assert_eq!(sweep.finish().out, "ok\nok\n".repeat(3));

    let other = member(&world, &head, "member", ONE_CARD);
    join_as(&world, &head, "ada", 2);
    let refusal = |options: &str| world.outboard(&format!("map {options} -- true ::: a")).error();
    assert_has(&refusal("--memory 1G"), &["1 GiB"]);
    assert_has(&refusal("--exclusive --gpus-per-task 2"), &["GPUs of one server"]);
    assert_has(&refusal(&format!("--exclusive --server {}", other.endpoint)), &["needs the pool's head"]);
    assert_eq!(world.outboard("map --exclusive --per-gpu 2 -- true ::: a").end().status.code(), Some(2));
}

#[test]
fn a_head_that_is_killed_under_load_loses_no_job_and_gives_no_gpu_twice() {
    const JOBS: usize = 10;
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let members = ["a", "b"].map(|name| member(&world, &head, name, ONE_CARD));
    join_as(&world, &head, "ada", 3);
    // A job notes its GPU, holds it until the gate opens, and fails if another job is there.
    let script = format!(
        r#"echo "$1 $OUTBOARD_DEVICES" >>started; mkdir "$OUTBOARD_DEVICES" || exit 1
           (echo check; until [ -e gate ]; do sleep 0.1; done) | {} && rmdir "$OUTBOARD_DEVICES""#,
        puppet()
    );
    let start = |job: usize| world.outboard("run --exclusive -- sh -c").args([&script, "sh", &job.to_string()]).start();
    let jobs = Vec::from_iter((0..JOBS).map(start));
    let sessions = || head.sessions().len() + members.iter().map(|it| it.sessions().len()).sum::<usize>();
    eventually("three run and the rest wait", || sessions() == 3 && waiting(&head).len() == JOBS - 3);

    let endpoint = kill(head);
    let head = world.serve("head", &format!("{ONE_CARD} --listen {endpoint}"));
    members.iter().for_each(|member| await_state(&head, member, "up"));
    eventually("the rest wait again", || waiting(&head).len() == JOBS - 3);
    let started = || std::fs::read_to_string(world.path("started")).unwrap();
    assert_eq!(started().lines().count(), 3);

    std::fs::write(world.path("gate"), "").unwrap();
    for job in jobs {
        let ended = job.finish();
        assert_eq!((ended.status.code(), &*ended.out), (Some(0), "ok\nok\n"), "{}", ended.err);
    }
    let mut starts = BTreeMap::<usize, usize>::new();
    for line in started().lines() {
        *starts.entry(line.split(' ').next().unwrap().parse().unwrap()).or_default() += 1;
    }
    assert_eq!(starts, BTreeMap::from_iter((0..JOBS).map(|job| (job, 1))));
}
