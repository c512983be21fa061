//! Several servers as one pool: joining, one token for all, removal, a head that is away, and backups.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::world::*;

pub const ONE_CARD: &str = "--simulate 1 --gpu-memory 64M --max-turn 1s";

/// A server that has joined the pool of `head`, and has reported to it.
pub fn member<'a>(world: &'a World, head: &Server, name: &str, options: &str) -> Server<'a> {
    let invitation = head.outboard("pool invite").ok();
    let member = world.serve(name, &format!("{options} --join {invitation}"));
    await_state(head, &member, "up");
    member
}

pub fn await_state(head: &Server, member: &Server, state: &str) {
    let has_state = |row: &Value| row["server"] == member.endpoint && row["state"] == state;
    eventually(&format!("the member is {state}"), || members(head).iter().any(has_state));
}

fn members(head: &Server) -> Vec<Value> {
    head.outboard("pool members --json").json()["members"].as_array().unwrap().clone()
}

/// Returns the servers that list a GPU for the saved pool.
fn servers_with_gpus(world: &World) -> Vec<String> {
    let listed: Value = serde_json::from_str(&world.outboard("gpus --json").end().out).unwrap();
    listed["gpus"].as_array().unwrap().iter().map(|gpu| gpu["server"].as_str().unwrap().into()).collect()
}

/// Saves a new token as the user's pool, and waits until `count` servers take it.
pub fn join_as(world: &World, head: &Server, name_and_options: &str, count: usize) -> String {
    let address = head.token(name_and_options);
    world.outboard(&format!("join {address}")).ok();
    eventually("all servers take the token", || servers_with_gpus(world).len() == count);
    address
}

/// Kills a server, and returns where it listened.
pub fn kill(server: Server) -> String {
    signal(server.process.pid(), Signal::KILL);
    let Server { process, endpoint, .. } = server;
    process.wait();
    endpoint
}

fn failure(ended: Ended) -> String {
    assert!(!ended.status.success(), "{}", ended.out);
    ended.err
}

#[test]
fn one_address_leads_to_every_member_and_a_revocation_reaches_them_all() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let first = member(&world, &head, "first", ONE_CARD);
    let address = join_as(&world, &head, "ada --memory 32M", 2);
    let second = member(&world, &head, "second", ONE_CARD);
    assert_eq!(servers_with_gpus(&world), [&*head.endpoint, &first.endpoint, &second.endpoint]);

    let mut clients = [world.client(""), world.client(&format!("--server {address}")), world.client("")];
    for server in [&head, &first, &second] {
        assert_eq!(Vec::from_iter(server.sessions().iter().map(|it| it["tenant"].clone())), ["ada"]);
    }
    for client in &mut clients {
        assert_eq!([client.ask("check"), client.ask("hold=40")], ["ok", "error 2"]);
    }
    assert_eq!(world.bare(&address, "ids").env("OUTBOARD_GPUS", "3").ok().matches('/').count(), 3);
    let of_one = world.outboard(&format!("ps --json --server {}", first.endpoint)).json();
    assert_eq!(of_one["sessions"].as_array().unwrap().len(), 1);
    // The head's own user has no token, and sees the whole pool too.
    let as_operator = world.outboard("ps --json").env("OUTBOARD_SERVER", &head.unix).json();
    assert_eq!(as_operator["sessions"].as_array().unwrap().len(), 3);

    head.outboard("token revoke ada").ok();
    eventually("all sessions have ended", || [&head, &first, &second].iter().all(|it| it.sessions().is_empty()));
}

#[test]
fn an_invitation_works_once_expires_and_is_no_token() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let serve = |name: &str, invitation: &str| {
        failure(
            world
                .outboard(&format!("serve {ONE_CARD} --listen 127.0.0.1:0 --state-dir {name} --join {invitation}"))
                .end(),
        )
    };
    let [invitation, brief] = ["", "--expires 1s"].map(|it| head.outboard(&format!("pool invite {it}")).ok());
    assert_has(&world.outboard(&format!("join {invitation}")).error(), &["serve --join"]);
    let joined = world.serve("first", &format!("{ONE_CARD} --join {invitation}"));
    let refusal = serve("second", &invitation);
    assert_has(&refusal, &["wrong, used or expired", "pool invite"]);
    assert!(!refusal.contains(token_of(&invitation)));
    let has_expired = || world.outboard(&format!("join {brief}")).error().contains("wrong, used or expired");
    eventually("the brief one has expired", has_expired);

    let ada = head.token("ada");
    assert_has(&serve("second", &ada), &["--join needs an invitation"]);
    assert_has(&serve("second", "nonsense"), &["--join needs an invitation"]);
    for command in ["pool invite".into(), format!("pool remove {}", joined.endpoint)] {
        assert_has(&world.outboard(&format!("{command} --server {ada}")).error(), &["only an operator"]);
    }
    assert_has(&joined.outboard("pool invite").error(), &["needs the pool's head", &head.endpoint]);
    assert_has(&head.outboard("pool remove 127.0.0.1:1").error(), &["no such member"]);
    assert_has(&head.outboard(&format!("pool remove {}", head.endpoint)).error(), &["that is the head"]);

    // The same command line starts the member again, as a service's does. Another pool's invitation does not.
    kill(joined);
    let other = world.serve("other", ONE_CARD);
    let foreign = other.outboard("pool invite").ok();
    assert_has(&serve("first", &foreign), &["is a member of the pool of", &head.endpoint]);
    let joined = world.serve("first", &format!("{ONE_CARD} --join {invitation}"));
    await_state(&head, &joined, "up");
    assert_eq!(members(&head).len(), 2);
    assert!(!std::fs::read_to_string(world.path("first/options.json")).unwrap().contains("invitation"));
    kill(head);
    assert_has(&serve("head", &foreign), &["is the head of a pool"]);
}

#[test]
fn a_joining_servers_tokens_go_on_there_until_the_pool_revokes_their_names() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let alone = world.serve("member", ONE_CARD);
    let [old_ada, old_ben] = ["ada", "ben"].map(|name| alone.token(name));
    head.token("ada");
    let endpoint = kill(alone);
    let joined = member(&world, &head, "member", &format!("{ONE_CARD} --listen {endpoint}"));
    for address in [&old_ada, &old_ben] {
        assert_eq!(world.run(&format!("--server {address}"), "check").ok(), "ok\nok\n");
        let listed = world.outboard(&format!("gpus --json --server {address}")).json();
        assert_eq!((listed["gpus"].as_array().unwrap().len(), &listed["unreachable"]), (1, &Value::Array(vec![])));
    }
    assert_has(&joined.outboard("token list").end().err, &["this server's alone", &head.endpoint]);

    head.outboard("token revoke ada").ok();
    let works = |address: &str| world.outboard(&format!("gpus --server {address}")).end().status.success();
    eventually("the old token is revoked too", || !works(&old_ada));
    assert!(works(&old_ben));
}

#[test]
fn a_removed_member_loses_the_pools_tokens_and_its_users() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let removed = member(&world, &head, "member", ONE_CARD);
    join_as(&world, &head, "ada", 2);
    let mut client = world.client(&format!("--server {}", removed.endpoint));
    let kept = std::fs::read(world.path("member/membership.json")).unwrap();

    head.outboard(&format!("pool remove {}", removed.endpoint)).ok();
    assert_eq!(servers_with_gpus(&world), [&*head.endpoint]);
    eventually("its session has ended", || removed.sessions().is_empty());
    assert_has(&client.ask("check"), &["error"]);

    // Its old secret does not bring it back.
    kill(removed);
    std::fs::write(world.path("member/membership.json"), kept).unwrap();
    let removed = world.serve("member", ONE_CARD);
    eventually("it is told again", || removed.process.errors().contains("has removed this server"));
    assert_eq!(members(&head).len(), 1);
}

#[test]
fn with_the_head_away_programs_run_until_the_limit_and_a_revocation_follows_its_return() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let patient = member(&world, &head, "patient", ONE_CARD);
    let strict = member(&world, &head, "strict", &format!("{ONE_CARD} --max-isolation 2s"));
    join_as(&world, &head, "ada", 3);
    let on_strict = format!("--server {}", strict.endpoint);
    let on_patient = format!("--server {}", patient.endpoint);
    let mut running = world.client(&on_patient);
    let endpoint = kill(head);

    assert_has(&patient.outboard("restart").ok(), &["Restarted"]);
    assert_eq!(running.ask("check"), "ok");
    eventually("the strict member refuses", || !world.run(&on_strict, "check").end().status.success());
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");
    for command in ["queue", "pool members", "run --exclusive -- true"] {
        assert_has(&world.outboard(command).error(), &["needs the pool's head", &endpoint, "cannot reach"]);
    }

    world.outboard("token revoke ada --state-dir head").ok();
    assert_eq!(running.ask("check"), "ok");
    let head = world.serve("head", &format!("{ONE_CARD} --listen {endpoint}"));
    eventually("the revoked session has ended", || patient.sessions().is_empty());
    join_as(&world, &head, "ben", 3);
    eventually("the strict member takes programs again", || world.run(&on_strict, "check").end().status.success());
}

#[test]
fn a_member_refuses_a_copy_of_the_tokens_that_was_altered() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    head.token("ada");
    kill(member(&world, &head, "member", ONE_CARD));
    let path = world.path("member/membership.json");
    let text = std::fs::read_to_string(&path).unwrap();
    let altered = text.replace(r#"\"operator\":false"#, r#"\"operator\":true"#);
    assert_ne!(altered, text);
    std::fs::write(&path, altered).unwrap();
    assert_has(&world.outboard("serve --state-dir member").error(), &["membership.json has been altered"]);
}

#[test]
fn a_backup_of_a_running_head_restores_its_pool_and_replaces_nothing() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let joined = member(&world, &head, "member", ONE_CARD);
    join_as(&world, &head, "ada", 2);
    let day = r#"{"format":1,"tenants":{}}"#;
    std::fs::create_dir_all(world.path("head/usage")).unwrap();
    std::fs::write(world.path("head/usage/2020-02-03.json"), day).unwrap();
    assert_has(&head.outboard("pool backup saved").ok(), &["1 other server and 1 token"]);
    assert_eq!(std::fs::metadata(world.path("saved")).unwrap().permissions().mode() & 0o077, 0);
    assert_has(&head.outboard("pool backup saved").error(), &["saved exists already"]);
    assert_has(&joined.outboard("pool backup other").error(), &["not the state folder of a pool's head"]);
    assert_has(&head.outboard("pool restore saved").error(), &["already running"]);
    let endpoint = kill(head);

    let restore = |file: &str, folder: &str| world.outboard(&format!("pool restore {file} --state-dir {folder}")).end();
    assert_has(&failure(restore("head/key.json", "new")), &["was not written by"]);
    assert_has(&failure(restore("missing", "new")), &["cannot read"]);
    world.outboard("token create ben --state-dir used").ok();
    let tokens = std::fs::read(world.path("used/tokens.json")).unwrap();
    assert_has(&failure(restore("saved", "used")), &["exists already"]);
    assert_eq!(std::fs::read(world.path("used/tokens.json")).unwrap(), tokens);

    assert_has(&restore("saved", "new").out, &["Restored", "1 other server and 1 token"]);
    assert_eq!(std::fs::read_to_string(world.path("new/usage/2020-02-03.json")).unwrap(), day);
    let head = world.started("new", &mut world.outboard("serve"));
    assert_eq!(head.endpoint, endpoint);
    await_state(&head, &joined, "up");
    assert_eq!(world.run("--gpus 2", "use=1 check").ok(), "ok\nok\nok\n");
}

#[test]
fn usage_is_added_up_over_the_pool_by_tenant_by_server_and_by_gpu() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let other = member(&world, &head, "member", "--simulate 2");
    join_as(&world, &head, "root --operator", 3);
    let days = [
        ("head", r#""ada":{"gpu_seconds":60,"held_seconds":100}"#),
        (
            "member",
            r#""ada":{"gpu_seconds":30,"held_seconds":50,"gpus":{"1":{"gpu_seconds":30,"held_seconds":50}}},
               "=ben":{"gpu_seconds":7,"held_seconds":9,"gpus":{"1":{"gpu_seconds":5,"held_seconds":6}}}"#,
        ),
    ];
    for (folder, tenants) in days {
        std::fs::create_dir_all(world.path(&format!("{folder}/usage"))).unwrap();
        let day = format!(r#"{{"format":1,"tenants":{{{tenants}}}}}"#);
        std::fs::write(world.path(&format!("{folder}/usage/2020-02-03.json")), day).unwrap();
    }
    let usage = |options: &str| world.outboard(&format!("usage --from 2020-02-03 --to 2020-02-03 {options}")).ok();
    assert_has(&usage("--by tenant --csv"), &["tenant,gpu_seconds,", "\n'=ben,7.000,9.000,", "\nada,90.000,150.000,"]);
    assert_has(usage("--by tenant").lines().last().unwrap(), &["(total)", "0:01:37", "0:02:39"]);
    assert_has(&usage("--by server --csv"), &[&format!("{},37.000,59.000,", other.endpoint)]);
    let by_gpu = usage("--by gpu --csv");
    let expected = [(&head, ",60.000,100.000"), (&other, ",2.000,3.000"), (&other, "1,35.000,56.000")];
    for (server, figures) in expected {
        assert_has(&by_gpu, &[&format!("{},{figures},", server.endpoint)]);
    }
    assert_eq!(by_gpu.lines().count(), 1 + expected.len());

    let _clients = [(); 3].map(|()| world.client(""));
    eventually("each GPU has recorded its own", || {
        let report = world.outboard("usage --by gpu --json").json();
        let mut gpus =
            Vec::from_iter(report["totals"].as_array().unwrap().iter().map(|it| it["gpu"].as_u64().unwrap()));
        gpus.sort();
        gpus == [0, 0, 1]
    });
}
