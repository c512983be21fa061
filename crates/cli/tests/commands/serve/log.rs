//! What the server's log holds, and what happens when nobody reads it.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use crate::world::*;

#[test]
fn the_log_names_a_program_and_none_of_its_arguments() {
    let world = World::new();
    let mut command = world.outboard("serve --simulate 1 --listen 127.0.0.1:0");
    let server = world.started("s", command.env("OUTBOARD_LOG", "trace"));
    assert_eq!(world.run(&format!("--server {}", server.token("ada")), "graphs=1,secret").ok(), "ok\nok\n");
    let log = server.process.errors();
    assert!(log.contains("GPUs [0]: puppet\n") && !log.contains("graphs=1"), "{log}");
}

#[test]
fn a_stalled_reader_of_the_log_stops_neither_the_server_nor_its_workers() {
    let world = World::new();
    let (reader, writer) = std::io::pipe().unwrap();
    // Opened anew, so that the server's end still blocks.
    let pipe = format!("/proc/{}/fd/{}", std::process::id(), writer.as_raw_fd());
    let mut filler = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&pipe).unwrap();
    let full = std::iter::repeat_with(|| filler.write(b"\n")).find_map(Result::err).unwrap();
    assert_eq!(full.kind(), ErrorKind::WouldBlock);

    let mut command = world.command("sh");
    command.args(["-c", r#"exec "$@" >"$0" 2>&1"#, &pipe, OUTBOARD]);
    command.args("serve --simulate 1 --listen 127.0.0.1:0 --state-dir s".split(' '));
    let server = command.env("OUTBOARD_LOG", "debug").start();
    eventually("the server answers", || world.outboard("gpus --state-dir s").end().status.success());
    let address = world.outboard("token create ada --state-dir s").ok();
    let mut client = world.client(&format!("--server {address}"));
    assert_eq!(client.ask("check"), "ok");
    world.outboard("token revoke ada --state-dir s").ok();
    eventually("its session ends", || client.ask("check") != "ok");

    let lines = lines_of(reader);
    for awaited in ["opened by ada", "the client connected", "its token was revoked"] {
        while !lines.recv_timeout(PATIENCE).unwrap().contains(awaited) {}
    }
    signal(server.pid(), Signal::TERM);
    assert!(server.wait().status.success());
}
