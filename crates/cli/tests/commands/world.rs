//! What every test stands on: a home folder of its own, and processes that have time limits and end with the test.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use serde_json::Value;

pub const OUTBOARD: &str = env!("CARGO_BIN_EXE_outboard");
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
/// For what takes well under a second on an idle machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// The path of `puppet.c`, compiled.
pub fn puppet() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let (path, source) =
            (format!("{SCRATCH}/puppet"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands/puppet.c"));
        let fresh = format!("{path}.{}", std::process::id());
        assert!(Command::new("cc").args([source, "-ldl", "-o", &fresh]).status().unwrap().success());
        fs::rename(fresh, &path).unwrap();
        path
    });
    &PATH
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A line of a process's status, or nothing if it is gone.
pub fn status_of(pid: u32, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap_or_default().trim().into()
}

pub fn is_running(pid: u32) -> bool {
    !matches!(status_of(pid, "State").chars().next(), None | Some('Z' | 'X'))
}

/// With those that have died and not been reaped.
pub fn children_of(parent: u32) -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(|&pid| status_of(pid, "PPid") == parent.to_string()).collect()
}

/// A port on which nothing listens while the result is held: it is bound, so no other test can be given it.
pub fn dead_port() -> (u16, std::os::fd::OwnedFd) {
    use rustix::net::{AddressFamily, SocketFlags, SocketType};
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    (TcpListener::from(socket.try_clone().unwrap()).local_addr().unwrap().port(), socket)
}

pub struct Ended {
    pub status: ExitStatus,
    pub out: String,
    pub err: String,
}

/// A process with a pipe to it, and its output by lines.
pub struct Running {
    child: Child,
    lines: mpsc::Receiver<String>,
    errors: tempfile::NamedTempFile,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn errors(&self) -> String {
        fs::read_to_string(self.errors.path()).unwrap()
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        self.lines.recv_timeout(PATIENCE).unwrap_or_else(|error| panic!("no line ({error}):\n{}", self.errors()))
    }

    pub fn say(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn ask(&mut self, order: &str) -> String {
        self.say(order);
        self.line()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits with its input still open.
    #[track_caller]
    pub fn wait(mut self) -> Ended {
        eventually("the process ends", || self.has_ended());
        let out = std::iter::from_fn(|| self.lines.recv_timeout(PATIENCE).ok()).map(|line| line + "\n").collect();
        Ended { status: self.child.wait().unwrap(), out, err: self.errors() }
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        self.child.stdin = None;
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("process {} said:\n{}", self.pid(), self.errors());
        }
    }
}

pub trait Run {
    fn start(&mut self) -> Running;

    #[track_caller]
    fn end(&mut self) -> Ended {
        self.start().finish()
    }

    /// Its output, after it has succeeded.
    #[track_caller]
    fn ok(&mut self) -> String {
        let Ended { status, out, err } = self.end();
        assert!(status.success(), "{status}:\n{out}{err}");
        out
    }

    /// The one line with which it has failed.
    #[track_caller]
    fn error(&mut self) -> String {
        let Ended { status, out, err } = self.end();
        assert!(status.code().is_some_and(|code| code != 0), "{status}:\n{out}{err}");
        assert!(err.starts_with("outboard: ") && err.lines().count() == 1, "not one line:\n{err}");
        err
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        let errors = tempfile::NamedTempFile::new().unwrap();
        let log = File::options().append(true).open(errors.path()).unwrap();
        // In a group of its own, so that a signal to that group reaches nothing else.
        let mut child = self.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        Running { lines: lines_of(child.stdout.take().unwrap()), child, errors }
    }
}

pub fn lines_of(source: impl Read + Send + 'static) -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || BufReader::new(source).lines().map_while(Result::ok).try_for_each(|it| sender.send(it)));
    lines
}

/// One user's machine.
pub struct World(tempfile::TempDir);

impl Drop for World {
    /// A test's servers are killed, and their workers would wait for the next server.
    fn drop(&mut self) {
        for entry in fs::read_dir(self.0.path()).into_iter().flatten().flatten() {
            let _ = outboard_server::end_orphans(&outboard_server::state_dir::StateDir::new(&entry.path()));
        }
    }
}

impl World {
    pub fn new() -> World {
        // A shell starts a background job with these ignored, and every program of the tests would inherit that.
        for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
            // SAFETY: the default action needs no handler.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        let world = World(tempfile::tempdir().unwrap());
        fs::create_dir(world.path("tmp")).unwrap();
        world
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    pub fn pool_file(&self) -> PathBuf {
        self.0.path().join(".config/outboard/pool.json")
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(self.0.path());
        command.env("HOME", self.0.path()).env("TMPDIR", self.path("tmp")).env("OUTBOARD_CACHE_DIR", SCRATCH);
        command
    }

    /// The arguments are split at spaces.
    pub fn outboard(&self, arguments: &str) -> Command {
        let mut command = self.command(OUTBOARD);
        command.args(arguments.split_whitespace());
        command
    }

    /// The puppet under `run`, with these orders.
    pub fn run(&self, options: &str, orders: &str) -> Command {
        let mut command = self.outboard(&format!("run {options} --"));
        command.arg(puppet()).args(orders.split_whitespace());
        command
    }

    /// The puppet with no `run`, as after `outboard lib`.
    pub fn bare(&self, server: &str, orders: &str) -> Command {
        if !Path::new(&self.path("lib")).exists() {
            self.outboard("lib lib").ok();
        }
        let mut command = self.command(puppet());
        command.env("LD_LIBRARY_PATH", self.path("lib")).env("OUTBOARD_SERVER", server).args(orders.split_whitespace());
        command
    }

    /// A puppet that has its session, and awaits orders.
    #[track_caller]
    pub fn client(&self, options: &str) -> Running {
        let mut client = self.run(options, "").start();
        assert_eq!(client.line(), "ok");
        client
    }

    /// A [`client`](Self::client) whose managed memory stays in the server's host memory.
    #[track_caller]
    pub fn client_managing_on_host(&self, options: &str) -> Running {
        let mut client = self.run(options, "").env("OUTBOARD_MANAGED_MEMORY", "host").start();
        assert_eq!(client.line(), "ok");
        client
    }

    /// A server whose state is in the folder `name`.
    #[track_caller]
    pub fn serve(&self, name: &str, options: &str) -> Server<'_> {
        let listen = if options.contains("--listen") { "" } else { "--listen 127.0.0.1:0" };
        self.started(name, &mut self.outboard(&format!("serve {listen} {options}")))
    }

    #[track_caller]
    pub fn started(&self, name: &str, command: &mut Command) -> Server<'_> {
        let state = self.path(name);
        let mut process = command.args(["--state-dir", &state]).start();
        let listening =
            |line: String| Some(line.strip_prefix("Listening on ")?.to_owned()).filter(|it| !it.starts_with("unix:"));
        let endpoint = std::iter::repeat_with(|| process.line()).find_map(listening).unwrap();
        Server { world: self, unix: format!("unix:{state}/outboard.sock"), process, state, endpoint }
    }
}

pub struct Server<'a> {
    world: &'a World,
    pub process: Running,
    pub state: String,
    pub unix: String,
    pub endpoint: String,
}

impl Server<'_> {
    /// A command for this server, as its operator.
    pub fn outboard(&self, arguments: &str) -> Command {
        self.world.outboard(&format!("{arguments} --state-dir {}", self.state))
    }

    /// A new tenant's address.
    #[track_caller]
    pub fn token(&self, name_and_options: &str) -> String {
        self.outboard(&format!("token create {name_and_options}")).ok().trim_end().into()
    }

    pub fn sessions(&self) -> Vec<Value> {
        self.outboard("ps --json").json()["sessions"].as_array().unwrap().clone()
    }

    pub fn gpus(&self) -> Vec<Value> {
        self.outboard("gpus --json").json()["gpus"].as_array().unwrap().clone()
    }

    /// Waits until the server counts at least `mib` MiB as used on its GPUs. An allocation within a client's credit
    /// is queued, and the worker reports it later, so the server's figures lag behind the client's answer.
    #[track_caller]
    pub fn await_used_mib(&self, mib: u64) {
        eventually(&format!("the server counts {mib} MiB as used"), || {
            let used_bytes: u64 = self.gpus().iter().map(|gpu| gpu["used_bytes"].as_u64().unwrap()).sum();
            used_bytes >= mib << 20
        });
    }

    pub fn worker_of(&self, client: &Running) -> u32 {
        let session = self.sessions().into_iter().find(|session| session["process"]["pid"] == client.pid());
        session.unwrap()["worker_pid"].as_u64().unwrap() as u32
    }
}

pub fn token_of(address: &str) -> &str {
    address.strip_prefix("outboard://").unwrap().split_once('@').unwrap().0
}

/// The UUIDs in a puppet's answer to `ids`, or in a listing of GPUs, in one spelling.
pub fn uuids_seen(answer: &str) -> Vec<String> {
    answer.split_whitespace().filter_map(|id| Some(id.split_once('/')?.0.to_owned())).collect()
}

pub fn uuids_listed(gpus: &[Value]) -> Vec<String> {
    gpus.iter().map(|gpu| gpu["uuid"].as_str().unwrap()[4..].replace('-', "")).collect()
}
