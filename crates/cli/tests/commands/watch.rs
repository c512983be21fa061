//! `top` and `usage`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::sync::{Arc, Mutex};

use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};

use crate::world::*;

/// A program of a new tenant that holds so many MiB, and the tenant's address.
pub fn holder(world: &World, server: &Server, tenant: &str, mib: u32, name: &str) -> (Running, String) {
    let address = server.token(tenant);
    let mut client = world.bare(&address, "").arg0(name).start();
    assert_eq!([client.line(), client.ask(&format!("hold={mib}"))], ["ok", "ok"]);
    eventually("the server has seen its memory", || {
        let usage = world.outboard(&format!("usage --json --server {address}")).json();
        usage["usage"]
            .as_array()
            .unwrap()
            .iter()
            .any(|row| row["peak_memory_bytes"].as_u64() >= Some(u64::from(mib) << 20))
    });
    (client, address)
}

/// Over all days, as a test may run through midnight.
fn total(report: &Value, tenant: &str, field: &str) -> f64 {
    let rows = report["usage"].as_array().unwrap().iter().filter(|row| row["tenant"] == tenant);
    rows.map(|row| row[field].as_f64().unwrap()).sum()
}

#[test]
fn top_shows_an_operator_everything_and_a_tenant_its_own_as_text() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 256M");
    let (_ada, address) = holder(&world, &server, "ada", 64, "train\n\u{1b}[2J");
    let (_ben, _) = holder(&world, &server, "ben", 64, "infer");
    let all = server.outboard("top --once").ok();
    assert_has(&all, &["1 GPU, 2 sessions", "[||||||||||          ] 128 MiB of 256 MiB", "ben", "train\\n\\u{1b}[2J"]);
    let own = world.outboard(&format!("top --server {address}")).ok();
    assert_has(&own, &["1 GPU, 1 session\n", "64 MiB of 256 MiB", "ada"]);
    assert!(!own.contains("ben") && !own.contains("infer") && !all.contains('\u{1b}'));
    assert_has(&server.outboard("top --interval 0").end().err, &["above 0"]);
}

#[test]
fn top_follows_the_pool_on_a_terminal_and_leaves_it_as_it_was() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let near = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&near).unwrap();
    let far = pty::ioctl_tiocgptpeer(&near, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    let (mut keyboard, far) = (File::from(near), || far.try_clone().unwrap());
    let settings = || world.command("stty").arg("-g").stdin(far()).output().unwrap().stdout;
    let (before, shown) = (settings(), Arc::new(Mutex::new(String::new())));
    let (mut display, sink) = (keyboard.try_clone().unwrap(), shown.clone());
    std::thread::spawn(move || {
        let mut piece = [0; 4096];
        while let Ok(count @ 1..) = display.read(&mut piece) {
            *sink.lock().unwrap() += &String::from_utf8_lossy(&piece[..count]);
        }
    });
    let sees = |text: &str| eventually(text, || shown.lock().unwrap().contains(text));

    let mut top = server.outboard("top --interval 1s").stdin(far()).stdout(far()).spawn().unwrap();
    sees("1 GPU, 0 sessions");
    assert_ne!(settings(), before);
    let _ada = holder(&world, &server, "ada", 64, "train");
    sees("64 MiB");
    server.outboard("stop").ok();
    sees("cannot reach");
    keyboard.write_all(b"q").unwrap();
    eventually("top ends", || top.try_wait().unwrap().is_some());
    assert!(top.wait().unwrap().success());
    sees("\x1b[?1049l");
    assert_eq!(settings(), before);
}

#[test]
fn usage_is_counted_by_tenant_and_survives_a_killed_server() {
    let (world, start) = (World::new(), std::time::Instant::now());
    let server = world.serve("s", "--simulate 1");
    let (_ada, address) = holder(&world, &server, "ada", 512, "train");
    let (_ben, _) = holder(&world, &server, "ben", 64, "infer");
    let own = world.outboard(&format!("usage --json --server {address}")).json();
    assert!(total(&own, "ada", "held_seconds") > 0.0 && !own.to_string().contains("\"ben\""));

    let before = server.outboard("usage --json").json();
    let [ran, held, memory] = ["gpu_seconds", "held_seconds", "memory_gib_seconds"].map(|it| total(&before, "ada", it));
    assert!(ran <= held && held <= start.elapsed().as_secs_f64() && 0.0 < memory && memory <= held * 0.51, "{before}");
    // With nobody asking, the server saves by itself.
    let file = format!(
        "{}/usage/{}.json",
        server.state,
        before["usage"].as_array().unwrap().last().unwrap()["day"].as_str().unwrap()
    );
    let stamp = || fs::metadata(&file).unwrap().modified().unwrap();
    let saved = stamp();
    eventually("the record is saved again", || stamp() != saved);
    signal(server.process.pid(), Signal::KILL);
    server.process.wait();

    assert_eq!(serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap()["format"], 1);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let after = world.serve("s", "--simulate 1").outboard("usage --json").json();
    for tenant in ["ada", "ben"] {
        assert!(total(&after, tenant, "held_seconds") > total(&before, tenant, "held_seconds"), "{after}");
    }
}

#[test]
fn usage_gives_every_row_of_a_report_that_is_longer_than_a_control_message() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let address = server.token("ada");
    // One day alone is over the limit, and the last has more than one page.
    let days = [("2024-04-01", 30_000), ("2024-04-02", 1), ("2024-04-04", 10_000)];
    let mut expected = Vec::new();
    fs::create_dir_all(world.path("s/usage")).unwrap();
    for (day, count) in days {
        let pods = (0..count).map(|number| format!("pod{number:0>500}"));
        let names = Vec::from_iter(["ada".to_owned()].into_iter().chain(pods));
        let entries = Vec::from_iter(names.iter().map(|name| format!(r#""{name}":{{"gpu_seconds":{count}}}"#)));
        let record = format!(r#"{{"format":1,"tenants":{{{}}}}}"#, entries.join(","));
        fs::write(world.path(&format!("s/usage/{day}.json")), record).unwrap();
        expected.extend(names.iter().map(|name| format!("{day},{name},{count}.000")));
    }
    let rows = |address: &str| {
        let csv = world.outboard(&format!("usage --csv --from 2024-04-01 --to 2024-04-30 --server {address}")).ok();
        let rows = csv.lines().skip(1).map(|line| Vec::from_iter(line.split(',')));
        Vec::from_iter(rows.map(|cells| [cells[0], cells[1], cells[3]].join(",")))
    };
    assert!(rows(&server.unix) == expected);
    expected.retain(|row| row.contains(",ada,"));
    assert_eq!(rows(&address), expected);
}

#[test]
fn the_timeline_shows_tenants_taking_turns_and_only_work_counts_as_gpu_time() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 256M");
    let mut clients = ["ada", "ben"].map(|tenant| holder(&world, &server, tenant, 160, "train").0);
    eventually("each has run, and has made way for the other", || {
        for client in &mut clients {
            (0..20).for_each(|_| assert_eq!(client.ask("check"), "ok"));
        }
        let mut operator = outboard_pool::Connection::open(&server.unix.parse().unwrap()).unwrap();
        let spans = operator.ask(&outboard_protocol::control::history::GetTimeline { seconds: 900 }).unwrap().spans;
        let was = |tenant, state| spans.iter().any(|span| span.tenant == tenant && span.state == state);
        ["ada", "ben"].iter().all(|&tenant| was(tenant, "running") && was(tenant, "swapped"))
    });
    let usage = server.outboard("usage --json").json();
    for tenant in ["ada", "ben"] {
        let [ran, held] = ["gpu_seconds", "held_seconds"].map(|field| total(&usage, tenant, field));
        assert!(0.0 < ran && ran < held, "{usage}");
    }
}

#[test]
fn usage_prints_stored_days_in_three_forms_and_reports_a_damaged_one() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let store = |day: &str, content: &str| fs::write(format!("{}/usage/{day}.json", server.state), content).unwrap();
    fs::create_dir(format!("{}/usage", server.state)).unwrap();
    let ada = json!({
        "gpu_seconds": 3725.0, "held_seconds": 7200.0, "waiting_seconds": 61.0,
        "memory_gib_seconds": 9000.0, "peak_memory_bytes": 3u64 << 30,
    });
    store("2024-02-28", &json!({ "format": 1, "tenants": { "=SUM(1,\"2\")\n": {} } }).to_string());
    store("2024-02-29", &json!({ "format": 1, "tenants": { "ada": ada } }).to_string());
    store("2024-03-01", "{\"format\":1,");
    store("2024-03-02", "{\"format\":2}");

    let table = server.outboard("usage --from 2024-02-29 --to 2024-02-29").ok();
    let row = table.lines().last().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(
        (table.lines().count(), row),
        (2, format!("2024-02-29 ada {} 1:02:05 2:00:00 0:01:01 2.50 3 GiB", server.unix))
    );
    let csv = [
        "day,tenant,server,gpu_seconds,held_seconds,waiting_seconds,memory_gib_seconds,peak_memory_bytes\n",
        "2024-02-28,\"'=SUM(1,\"\"2\"\")\\n\",SERVER,0.000,0.000,0.000,0.000,0\n",
        "2024-02-29,ada,SERVER,3725.000,7200.000,61.000,9000.000,3221225472\n",
    ];
    assert_eq!(server.outboard("usage --csv --to 2024-02-29").ok(), csv.concat().replace("SERVER", &server.unix));
    assert_eq!(server.outboard("usage --json --to 2024-02-29").json()["usage"][1]["gpu_seconds"], 3725.0);
    assert_eq!(server.outboard("usage --json").json()["usage"], json!([]));

    let holed = server.outboard("usage --from 2024-01-01").end();
    assert_eq!(holed.status.code(), Some(1));
    assert_has(&(holed.out + &holed.err), &["ada", "2024-03-01.json is damaged", "2024-03-02.json has format 2"]);
    let told = world.outboard(&format!("usage --from 2024-01-01 --server {}", server.token("ada"))).error();
    assert!(told.contains("tell the server's operator") && !told.contains(&server.state));
    assert_has(&server.outboard("usage --from yesterday").error(), &["\"from\" is not a day"]);
    assert_has(&server.outboard("usage --from 2024-03-01 --to 2024-02-01").error(), &["2024-03-01 is after"]);
}
