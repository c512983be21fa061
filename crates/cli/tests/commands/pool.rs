//! Many servers as one pool: `join`, `servers`, `leave`, choosing, and the pool file.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::world::*;

fn saved(world: &World) -> Vec<(String, String)> {
    let rows = world.outboard("servers --json").json()["servers"].as_array().unwrap().clone();
    rows.iter().map(|row| (row["server"].as_str().unwrap().into(), row["state"].as_str().unwrap().into())).collect()
}

fn join_input(world: &World, input: &[u8]) -> Ended {
    fs::write(world.path("input"), input).unwrap();
    world.command("sh").args(["-c", "\"$0\" join - < input", OUTBOARD]).end()
}

#[test]
fn join_reads_every_address_on_its_input() {
    let world = World::new();
    let servers = ["1", "2", "3"].map(|name| world.serve(name, "--simulate 1"));
    let [one, two, three] = servers.each_ref().map(|server| server.token("ada"));
    for (input, part) in [("\n".into(), "holds no address"), (format!("{one}\n{}\n", &two[..40]), "address 2 on")] {
        let ended = join_input(&world, input.as_bytes());
        assert_has(&ended.err, &[part]);
        assert!(!ended.status.success() && !world.pool_file().exists());
    }
    let (port, _held) = dead_port();
    let dead = one.replace(&servers[0].endpoint, &format!("127.0.0.1:{port}"));
    // As PowerShell writes a file.
    let list = format!("\u{feff}{dead}\r\n\r\n{one}, {two}\r\n{three}");
    let ended = join_input(&world, &list.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert_has(&ended.err, &[&format!("127.0.0.1:{port}"), "nothing listens"]);
    assert_eq!(ended.status.code(), Some(1));
    assert_eq!(saved(&world), servers.each_ref().map(|server| (server.endpoint.clone(), "up".into())));
}

#[test]
fn on_a_terminal_join_reads_what_was_pasted_and_needs_no_end_of_input() {
    use rustix::pty::{self, OpenptFlags};
    let world = World::new();
    let servers = ["1", "2"].map(|name| world.serve(name, "--simulate 1"));
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = pty::openpt(flags).unwrap();
    pty::unlockpt(&terminal).unwrap();
    let input = pty::ioctl_tiocgptpeer(&terminal, flags).unwrap();
    let pasted = servers.each_ref().map(|server| server.token("ada") + "\n").concat();
    assert_eq!(rustix::io::write(&terminal, pasted.as_bytes()), Ok(pasted.len()));
    let mut join = world.outboard("join -").stdin(input).stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("join ends", || join.try_wait().unwrap().is_some());
    assert!(join.wait().unwrap().success());
    assert_eq!(saved(&world).len(), 2);
}

#[test]
fn servers_are_joined_listed_and_left() {
    let world = World::new();
    let (one, two) = (world.serve("1", "--simulate 1"), world.serve("2", "--simulate 2"));
    assert_has(&world.outboard("servers").ok(), &["empty"]);
    let address = one.token("ada");
    let joined = world.outboard("join").arg(format!(" \"{address}\"\r\n")).ok();
    assert_has(&joined, &[&format!("Joined {}", one.endpoint), "Simulated GPU"]);
    assert_has(&join_input(&world, two.token("ada").as_bytes()).out, &["Joined"]);
    world.outboard(&format!("join {}", two.token("ada --replace"))).ok();
    assert_eq!(saved(&world), [&one, &two].map(|server| (server.endpoint.clone(), "up".into())));
    assert_eq!(fs::metadata(world.pool_file()).unwrap().permissions().mode() & 0o777, 0o600);
    let table = world.outboard("servers").ok();
    assert_has(&table, &[&one.endpoint, "ada", env!("CARGO_PKG_VERSION")]);
    assert!(!(table + &joined).contains(token_of(&address)));

    assert_has(&world.outboard("leave 127.0.0.1").error(), &["2 servers", "port"]);
    world.outboard(&format!("leave {}", two.endpoint)).ok();
    assert_has(&world.outboard(&format!("leave {}", two.endpoint)).error(), &["no such server"]);
    assert_eq!(uuids_seen(&world.run("--gpus all", "ids").ok()), uuids_listed(&one.gpus()));
    world.outboard(&format!("leave {address}")).ok();
    assert_eq!(saved(&world), []);
}

#[test]
fn one_process_uses_several_servers_and_a_dead_one_is_skipped() {
    let world = World::new();
    let servers = ["1", "2", "3"].map(|name| world.serve(name, "--simulate 1"));
    let joins = servers.each_ref().map(|server| world.outboard(&format!("join {}", server.token("ada"))).start());
    assert!(joins.map(|join| join.finish().status.success()).iter().all(|&joined| joined));
    assert_eq!(saved(&world).len(), 3, "joining at once loses nothing");
    let [one, two, dead] = servers;
    dead.outboard("stop").ok();

    let ended = world.run("--gpus all", "ids check use=1 check").end();
    let (mut seen, mut listed) = (uuids_seen(&ended.out), uuids_listed(&[one.gpus(), two.gpus()].concat()));
    [&mut seen, &mut listed].into_iter().for_each(|uuids| uuids.sort());
    assert_eq!(seen, listed);
    assert!(ended.out.ends_with(" ok\nok\nok\nok\n"), "{}", ended.out);
    assert_eq!(ended.err.lines().count(), 1, "{}", ended.err);
    assert_has(&ended.err, &["skipping", &dead.endpoint]);

    let listing = world.outboard("gpus --json").json();
    assert_eq!(
        (listing["gpus"].as_array().unwrap().len(), &listing["unreachable"][0]["server"]),
        (2, &dead.endpoint.as_str().into())
    );
    assert_has(listing["unreachable"][0]["error"].as_str().unwrap(), &["nothing listens"]);
    assert!(saved(&world).contains(&(dead.endpoint.clone(), "unreachable".into())));
}

#[test]
fn servers_are_asked_at_once() {
    let world = World::new();
    let listeners = [(); 3].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses =
        listeners.each_ref().map(|it| format!("outboard://t@{}/{}", it.local_addr().unwrap(), "0".repeat(64)));
    let _run = world.run(&format!("--server {}", addresses.join(",")), "check").start();
    let sockets = listeners.map(|listener| {
        listener.set_nonblocking(true).unwrap();
        let mut socket = None;
        eventually("it dials", || listener.accept().map(|(accepted, _)| socket = Some(accepted)).is_ok());
        socket.unwrap()
    });
    // Asked in turn, the first would have been given up and closed before the last was dialled.
    sockets[0].set_nonblocking(true).unwrap();
    assert_eq!(
        std::io::copy(&mut &sockets[0], &mut std::io::sink()).unwrap_err().kind(),
        std::io::ErrorKind::WouldBlock
    );
}

#[test]
fn gpus_are_chosen_by_load_model_memory_or_server() {
    let world = World::new();
    let (small, large) =
        (world.serve("1", "--simulate 1 --gpu-memory 1G"), world.serve("2", "--simulate 1 --gpu-memory 2G"));
    for server in [&small, &large] {
        world.outboard(&format!("join {}", server.token("ada"))).ok();
    }
    let chosen = |options: &str| uuids_seen(&world.run(options, "ids").ok());
    let mut busy = world.client("");
    assert_eq!(uuids_seen(&busy.ask("ids")), uuids_listed(&large.gpus()));
    assert_eq!(chosen("--model simulated"), uuids_listed(&small.gpus()));
    assert_eq!(chosen("--min-memory 1.5G"), uuids_listed(&large.gpus()));
    assert_eq!(chosen(&format!("--server {}", large.endpoint)), uuids_listed(&large.gpus()));
    assert_eq!(uuids_seen(&world.run("", "ids").env("OUTBOARD_SERVER", &large.unix).ok()), uuids_listed(&large.gpus()));
    assert_has(
        &world.run("--model H100", "").error(),
        &["named \"H100\"", "1 x Simulated GPU (1 GiB), 1 x Simulated GPU (2 GiB)"],
    );
    assert_has(&world.run("--gpus 3", "").error(), &["asked for 3 GPUs"]);
}

#[test]
fn a_server_that_is_listed_twice_counts_once() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let address = server.token("ada --operator");
    let pool = format!("{address},{},{}", address.replace("127.0.0.1", "localhost"), server.unix);
    let all = uuids_listed(&server.gpus());
    assert_eq!(uuids_seen(&world.run(&format!("--gpus all --server {pool}"), "ids").ok()), all);
    assert_eq!(uuids_seen(&world.bare(&pool, "ids").env("OUTBOARD_GPUS", "all").ok()), all);
    assert_eq!(world.outboard(&format!("each --no-tag --server {pool} -- printenv WORLD_SIZE")).ok(), "2\n2\n");

    let _client = world.client(&format!("--server {pool}"));
    let rows = |command: &str, key: &str| {
        world.outboard(&format!("{command} --json --server {pool}")).json()[key].as_array().unwrap().clone()
    };
    assert_eq!([rows("gpus", "gpus").len(), rows("top", "servers").len(), rows("ps", "sessions").len()], [2, 1, 1]);
    let same_as: Vec<_> = rows("servers", "servers").iter().map(|row| row["same_as"].clone()).collect();
    assert_eq!(same_as, [None, Some(&*server.endpoint), Some(&*server.endpoint)].map(|it| serde_json::json!(it)));
    let session = rows("ps", "sessions")[0]["id"].as_str().unwrap().to_owned();
    world.outboard(&format!("kill {session} --server {pool}")).ok();

    world.outboard(&format!("join {address}")).ok();
    let joined = world.outboard(&format!("join {}", address.replace("127.0.0.1", "localhost"))).ok();
    assert_has(&joined, &[&format!("in place of {}", server.endpoint)]);
    assert_eq!(saved(&world).len(), 1);
}

#[test]
fn two_servers_that_share_a_key_both_count_and_their_cards_have_two_identities() {
    let world = World::new();
    let one = world.serve("1", "--simulate 1");
    fs::create_dir(world.path("2")).unwrap();
    fs::copy(world.path("1/key.json"), world.path("2/key.json")).unwrap();
    let two = world.serve("2", "--simulate 1");
    for server in [&one, &two] {
        world.outboard(&format!("join {}", server.token("ada"))).ok();
    }
    // Simulated cards take their ids from the key, so these are as one card that two servers offer.
    assert_eq!(uuids_listed(&one.gpus()), uuids_listed(&two.gpus()));
    let ids = world.run("--gpus 2", "ids").ok();
    let ids: Vec<_> = ids.split_whitespace().filter_map(|id| id.split_once('/')).collect();
    assert_eq!(ids[0].0, uuids_listed(&one.gpus())[0]);
    assert!(ids[0].0 != ids[1].0 && ids[0].1 != ids[1].1, "{ids:?}");
}

#[test]
fn top_shows_a_tenant_what_all_have_on_the_card_and_what_it_holds_of_its_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 256M");
    let _ben = crate::watch::holder(&world, &server, "ben", 96, "infer");
    let (_ada, address) = crate::watch::holder(&world, &server, "ada --memory 64M", 32, "train");
    let view = world.outboard(&format!("top --once --server {address}")).ok();
    assert_has(&view, &["[||||||||||          ] 128 MiB of 256 MiB  32 MiB of 64 MiB\n"]);
}

#[test]
fn an_edited_pool_file_is_read_and_a_damaged_one_is_reported_and_kept() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let address = server.token("ada");
    fs::create_dir_all(world.pool_file().parent().unwrap()).unwrap();
    let edited = format!(
        "\u{feff}{{\"format\": 1,\r\n\"servers\": [{{\"address\": \" {address} \", \"note\": \"mine\"}}]}}\r\n"
    );
    fs::write(world.pool_file(), &edited).unwrap();
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");
    world.outboard(&format!("join {}", server.unix)).ok();
    assert_has(&fs::read_to_string(world.pool_file()).unwrap(), &["\"note\": \"mine\"", "\"format\": 1"]);

    let cases = [
        (edited[..edited.len() - 6].to_owned(), "damaged at line 2"),
        (String::new(), "damaged"),
        (edited.replace("\"format\": 1", "\"format\": 2"), "upgrade Outboard"),
        (edited.replace("@", " "), "address 1 of"),
    ];
    for (content, complaint) in cases {
        fs::write(world.pool_file(), &content).unwrap();
        for mut command in
            [world.run("", ""), world.bare("", ""), world.outboard("gpus"), world.outboard(&format!("join {address}"))]
        {
            let error = command.error();
            assert_has(&error, &["pool.json", complaint]);
            assert!(!error.contains(token_of(&address)));
        }
        assert_eq!(fs::read_to_string(world.pool_file()).unwrap(), content);
    }
}

#[test]
fn doctor_passes_a_sound_pool() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    world.outboard(&format!("join {}", server.token("ada --expires 1d"))).ok();
    let report = world.outboard("doctor").ok();
    assert_has(
        &report,
        &["ok    library", "libcuda.so.1", "ok    name", "ok    port", "ok    certificate", "ok    versions"],
    );
    assert_has(&report, &["note  token        you are ada for ", " latency ", "ok    compute", "points match"]);
    world.outboard("lib lib").ok();
    assert_has(&world.outboard("doctor").env("LD_LIBRARY_PATH", world.path("lib")).ok(), &["they load Outboard's"]);
}

#[test]
fn gpus_shows_the_load_that_nvml_gives_and_none_for_a_simulated_gpu() {
    let world = World::new();
    let mock = world.started("mock", &mut crate::sandbox::on_mock_driver(&world, &[], ""));
    let simulated = world.serve("s", "--simulate 1");
    for (server, percent, cell) in [(&mock, Some(37), " 37% "), (&simulated, None, " - ")] {
        assert_eq!(server.gpus()[0]["utilization_percent"].as_u64(), percent);
        assert_has(&world.outboard(&format!("gpus --server {}", server.unix)).ok(), &[cell]);
    }
}
