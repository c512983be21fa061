//! The dashboard, in a headless Chromium that can reach only loopback. Screenshots go to `target/tmp`.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::membership::{ONE_CARD, kill, member};
use crate::watch::holder;
use crate::world::*;

const FLAGS: &str = "--headless --remote-debugging-pipe --user-data-dir=chromium --no-first-run --no-sandbox \
    --disable-gpu --disable-dev-shm-usage --disable-background-networking --disable-component-update --disable-sync \
    --disable-breakpad --no-proxy-server --ignore-certificate-errors";
const ONLY_LOOPBACK: &str = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";

/// One tab, driven by the DevTools protocol.
struct Browser {
    process: Child,
    pipe: BufReader<UnixStream>,
    tab: Value,
    /// Exceptions, and what the page was not allowed to do.
    faults: Vec<Value>,
}

impl Browser {
    fn start(world: &World) -> Option<Browser> {
        if !world.command("sh").args(["-c", "command -v chromium"]).end().status.success() {
            assert!(std::env::var_os("CI").is_none(), "CI needs chromium; install it");
            eprintln!("skipped: there is no chromium");
            return None;
        }
        let (near, far) = UnixStream::pair().unwrap();
        near.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut command = world.command("sh");
        command.args(["-c", "exec chromium \"$@\" 3<&0 4<&0 </dev/null", "sh", ONLY_LOOPBACK]).args(FLAGS.split(' '));
        command.process_group(0).stdin(OwnedFd::from(far)).stdout(Stdio::null()).stderr(Stdio::null());
        let (process, pipe) = (command.spawn().unwrap(), BufReader::new(near));
        let mut browser = Browser { process, pipe, tab: Value::Null, faults: Vec::new() };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        browser.tab =
            browser.call("Target.attachToTarget", json!({ "targetId": target, "flatten": true }))["sessionId"].take();
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        Some(browser)
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut message = json!({ "id": 1, "method": method, "params": params });
        if !self.tab.is_null() {
            message["sessionId"] = self.tab.clone();
        }
        self.pipe.get_mut().write_all(format!("{message}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            assert_ne!(self.pipe.read_until(0, &mut bytes).unwrap(), 0, "chromium has ended");
            let mut message: Value = serde_json::from_slice(&bytes[..bytes.len() - 1]).unwrap();
            if message["id"] == 1 {
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown" || message["params"]["entry"]["source"] == "security" {
                self.faults.push(message);
            }
        }
    }

    fn evaluate(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }))["result"]["value"].take()
    }

    /// All the visible text, once it holds `parts`.
    #[track_caller]
    fn sees(&mut self, parts: &[&str]) -> String {
        let mut text = String::new();
        eventually(&format!("the page shows {parts:?}"), || {
            text = self.evaluate("document.body.innerText").as_str().unwrap_or_default().into();
            parts.iter().all(|part| text.contains(part))
        });
        text
    }

    fn sign_in(&mut self, text: &str) {
        self.sees(&["Your address or token"]);
        self.call("Input.insertText", json!({ "text": text }));
        self.evaluate("document.querySelector('form button').click()");
    }

    /// Clicks the button with this label, in the row, heading or dialog that has the text `beside`.
    #[track_caller]
    fn click(&mut self, label: &str, beside: &str) {
        let script = format!(
            "{{ const found = [...document.querySelectorAll('button')].find(it => it.innerText === {} && !it.disabled
                   && it.checkVisibility() && it.closest('tr, .heading, dialog')?.innerText.includes({}));
               found?.click(); Boolean(found) }}",
            json!(label),
            json!(beside)
        );
        eventually(&format!("there is a button {label} beside {beside}"), || self.evaluate(&script) == true);
    }

    /// Gives a field or a menu a value.
    fn set(&mut self, selector: &str, value: &str) {
        let script = format!(
            "{{ const it = document.querySelector({}); it.value = {};
               it.dispatchEvent(new Event('change', {{ bubbles: true }})); it.value }}",
            json!(selector),
            json!(value)
        );
        assert_eq!(self.evaluate(&script), value);
    }

    fn photograph(&mut self, world: &World, name: &str, width: u32, scheme: &str) {
        let screen = json!({ "width": width, "height": 1480, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen);
        self.call(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
        assert_eq!(self.evaluate("document.documentElement.scrollWidth <= innerWidth"), true, "{name} is too wide");
        let picture = self.call("Page.captureScreenshot", json!({}));
        std::fs::write(world.path("picture"), picture["data"].as_str().unwrap()).unwrap();
        let path = format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR"));
        world.command("sh").args(["-c", "base64 -d picture >\"$0\"", &path]).ok();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(rustix::process::Pid::from_child(&self.process), Signal::KILL);
        let _ = self.process.wait();
    }
}

#[test]
fn the_dashboard_shows_each_token_what_it_may_see_and_names_stay_text() {
    const MARKUP: &str = "<img src=x onerror=alert(1)></table><b>train";
    let world = World::new();
    let Some(mut browser) = Browser::start(&world) else { return };
    let server = world.serve("s", "--simulate 2 --gpu-memory 1G");
    let (_ada, ada) = holder(&world, &server, "ada", 512, MARKUP);
    let (ben, _) = holder(&world, &server, "ben", 64, "infer");
    let lanes = "[...document.querySelectorAll('.lane:has(i) > span')].map(it => it.innerText.slice(0, 3)).sort()";

    browser.call("Page.navigate", json!({ "url": format!("https://{}/", server.endpoint) }));
    browser.sign_in("wrong");
    assert!(!browser.sees(&["wrong or revoked"]).contains("GPU"));
    browser.photograph(&world, "dashboard-sign-in", 1100, "light");

    browser.sign_in(token_of(&server.token("root --operator")));
    browser.sees(&["root (operator)", "GPU 1 · Simulated GPU", "Programs hold 512 MiB of 1 GiB", MARKUP, "infer"]);
    assert_eq!(browser.evaluate(lanes), json!(["ada", "ben"]));
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b').length"), 0);
    assert_eq!(
        browser.evaluate("[...usage.rows].map(row => row.cells[0].innerText).sort()"),
        json!(["Total", "ada", "ben"])
    );
    ben.finish();
    eventually("the ended session leaves the page", || !browser.sees(&[MARKUP]).contains("infer"));
    browser.evaluate("document.querySelector('#sign-out').click()");
    assert_eq!(browser.evaluate("sessionStorage.length + document.querySelectorAll('td').length"), 0);

    let url = server.outboard("dashboard").ok();
    assert_eq!(url, format!("http://{}/\n", server.endpoint));
    browser.call("Page.navigate", json!({ "url": url.trim() }));
    browser.sign_in(&format!(" '{ada}' "));
    assert!(!browser.sees(&["You hold 512 MiB of 1 GiB", MARKUP]).contains("ben"));
    assert_eq!(browser.evaluate(lanes), json!(["ada"]));
    server.outboard("token revoke ada").ok();
    assert!(!browser.sees(&["wrong or revoked"]).contains("GPU"));

    let _dee = holder(&world, &server, "dee", 64, "infer");
    browser.sign_in(&server.token("cy"));
    browser.sees(&["You hold 0 B", "64 MiB in use on the card"]);
    server.outboard("stop").ok();
    browser.sees(&["The server does not answer"]);
    assert_eq!(browser.faults, [] as [Value; 0]);
}

#[test]
fn an_operator_runs_a_pool_from_its_dashboard_and_a_user_sees_their_queue_and_usage() {
    let world = World::new();
    let Some(mut browser) = Browser::start(&world) else { return };
    let head = world.serve("head", ONE_CARD);
    let root = head.token("root --operator");
    let other = member(&world, &head, "member", ONE_CARD);
    let yesterday = world.command("date").args(["-u", "-d", "yesterday", "+%F"]).ok().trim().to_owned();
    for (folder, ada_hours, ben_hours) in [("head", 2, 1), ("member", 4, 2)] {
        let used = |hours: u32| json!({ "gpu_seconds": hours * 3600, "held_seconds": hours * 3600 });
        let day = json!({ "format": 1, "tenants": { "ada": used(ada_hours), "ben": used(ben_hours) } });
        std::fs::create_dir_all(world.path(&format!("{folder}/usage"))).unwrap();
        std::fs::write(world.path(&format!("{folder}/usage/{yesterday}.json")), day.to_string()).unwrap();
    }
    let columns =
        format!("[...document.querySelectorAll('.plot [title=\"{yesterday}\"] i')].map(it => it.title.slice(13))");

    // A member has the same page as the head.
    browser.call("Page.navigate", json!({ "url": format!("https://{}/", other.endpoint) }));
    browser.sign_in(&root);
    browser.sees(&["2 servers · 2 GPUs · 2 idle", &head.endpoint, &other.endpoint, "No job waits"]);
    assert_eq!(browser.evaluate(&columns), json!(["ada · 6 h", "ben · 3 h"]));
    browser.click("Add a person", "People");
    browser.set("[name=name]", "ada");
    browser.set("[name=memory]", "lots");
    browser.click("Add", "Add a person");
    browser.sees(&["\"memory\": "]);
    browser.set("[name=memory]", "32M");
    browser.click("Add", "Add a person");
    let text = browser.sees(&["It cannot be shown again", "32 MiB"]);
    let ada = text.split_whitespace().find(|word| word.starts_with("outboard://")).unwrap();
    eventually("her address works", || world.outboard(&format!("join {ada}")).end().status.success());
    browser.click("Edit", "ada");
    browser.set("[name=weight]", "3");
    browser.set("[name=class]", "batch");
    browser.click("Save", "ada");
    browser.sees(&["Changed the limits of ada"]);
    let listed = head.outboard("token list --json").json();
    assert_eq!([&listed["tokens"][1]["weight"], &listed["tokens"][1]["memory"]["bytes"]], [3, 32 << 20]);
    assert_eq!(listed["tokens"][1]["class"], "batch");

    browser.click("Drain", &other.endpoint);
    browser.sees(&["· draining"]);
    // The manual shows a picture of this page, so the commands have no long paths.
    std::os::unix::fs::symlink(puppet(), world.path("train")).unwrap();
    let mut client = world.outboard("run -- ./train").start();
    assert_eq!(client.line(), "ok");
    assert_eq!([client.ask("hold=20"), client.ask("check")], ["ok", "ok"]);
    let id = head.sessions()[0]["id"].as_str().unwrap().to_owned();
    let queued = world.outboard("run --exclusive -- ./train check").arg0("outboard").start();
    browser.sees(&[&id, "1 GPU, exclusive", "has that much free"]);
    browser.evaluate("document.querySelector('#outcome button').click()");
    browser.photograph(&world, "dashboard", 1100, "light");
    browser.photograph(&world, "dashboard-narrow", 400, "dark");

    browser.evaluate("document.querySelector('#sign-out').click()");
    browser.sign_in(ada);
    let text = browser.sees(&["You hold 22 MiB of 32 MiB", "1 GPU, exclusive"]);
    assert!(["ben", "People", "Drain", "Resume", "outboard://"].iter().all(|it| !text.contains(it)), "{text}");
    assert_eq!(browser.evaluate(&columns), json!(["ada · 6 h"]));
    browser.set("#grouping", "server");
    let by_server = json!([format!("{} · 4 h", other.endpoint), format!("{} · 2 h", head.endpoint)]);
    eventually("the chart is by server", || browser.evaluate(&columns) == by_server);
    browser.set("#grouping", "gpu");
    browser.sees(&[&format!("{}/0", head.endpoint), "(not recorded)"]);

    browser.evaluate("document.querySelector('#sign-out').click()");
    browser.sign_in(&root);
    browser.click("Resume", &other.endpoint);
    assert_eq!(queued.finish().out, "ok\nok\n");
    browser.click("Park", &id);
    browser.sees(&["Parked session"]);
    assert_eq!((head.sessions()[0]["state"].clone(), client.ask("check")), ("parked".into(), "ok".into()));
    browser.click("Move", &id);
    browser.set("[name=target]", &format!(r#"{{"to":"{}","gpu":0}}"#, other.endpoint));
    browser.click("Move", "Move session");
    browser.sees(&[&format!("Moved session {id} to GPU 0 of {}", other.endpoint)]);
    assert_eq!((head.sessions().len(), client.ask("check")), (0, "ok".into()));
    eventually("the page has followed", || browser.evaluate("sessions.rows[0].cells[2]?.innerText") == other.endpoint);
    browser.click("End", &id);
    browser.click("Cancel", "End session");
    assert_eq!(client.ask("check"), "ok");
    browser.click("End", &id);
    browser.click("End", "End session");
    browser.sees(&["Ended session"]);
    assert!(other.sessions().iter().all(|session| session["id"] != id));
    browser.click("Revoke", "ada");
    browser.click("Revoke", "Revoke the token of ada");
    browser.sees(&["Revoked the token of ada"]);
    assert_eq!(head.outboard("token list --json").json()["tokens"].as_array().unwrap().len(), 1);

    let endpoint = kill(head);
    browser.sees(&["1 server · 1 GPU", &format!("{endpoint} is unreachable"), "Not available"]);
    assert_eq!(browser.faults, [] as [Value; 0]);
}
