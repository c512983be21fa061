//! Peers that die, and the manners of a guest in someone else's process.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use outboard_link::*;

use crate::support::*;

const ROLE: &str = "OUTBOARD_LINK_TEST_ROLE";

/// Runs the named test again in a new process, where [`role`] answers, with `socket` as its standard input.
fn again(test: &str, role: &str, socket: &UnixStream) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("processes::{test}"), "--nocapture"]).env(ROLE, role).stdout(Stdio::null());
    command.stdin(OwnedFd::from(socket.try_clone().unwrap())).spawn().unwrap()
}

fn role() -> Option<(String, UnixStream)> {
    Some((std::env::var(ROLE).ok()?, std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()))
}

fn say_last_words(mut link: Link) {
    link.writer.send(&[b"last words"]).unwrap();
    ending(&mut link);
}

fn kill_once_heard(mut child: Child, link: &mut Link) -> String {
    until(|| link.handle.has_frames());
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(next(link), b"last words");
    ending(link)
}

#[test]
fn a_killed_client_is_noticed_though_its_socket_stays_open() {
    in_time(|| {
        if let Some((_, socket)) = role() {
            return say_last_words(Link::shared_memory_client(socket.into(), PATIENCE).unwrap());
        }
        // `far` stays open here, as it would in a child that the client had forked.
        let (near, far) = UnixStream::pair().unwrap();
        let child = again("a_killed_client_is_noticed_though_its_socket_stays_open", "client", &far);
        let reason = kill_once_heard(child, &mut Link::shared_memory_worker(near.into()).unwrap());
        assert!(reason.contains("the client's process has ended"), "{reason}");
    });
}

#[test]
fn a_killed_worker_is_noticed_on_one_host() {
    in_time(|| {
        if let Some((_, socket)) = role() {
            return say_last_words(Link::shared_memory_worker(socket.into()).unwrap());
        }
        let (near, far) = UnixStream::pair().unwrap();
        let child = again("a_killed_worker_is_noticed_on_one_host", "worker", &far);
        drop(far);
        let reason = kill_once_heard(child, &mut Link::shared_memory_client(near.into(), PATIENCE).unwrap());
        assert!(reason.contains("the worker's process has ended"), "{reason}");
    });
}

#[test]
fn a_killed_client_over_tls_does_not_get_the_whole_grace() {
    in_time(|| {
        if let Some((endpoint, mut socket)) = role() {
            let mut bytes = Vec::new();
            socket.read_to_end(&mut bytes).unwrap();
            let credentials = postcard::from_bytes(&bytes).unwrap();
            return say_last_words(Link::tls_client(&endpoint.parse().unwrap(), &credentials, LONG_GRACE).unwrap());
        }
        let (mut worker, address, credentials) = serve_worker(LONG_GRACE);
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&postcard::to_stdvec(&credentials).unwrap()).unwrap();
        drop(near);
        let child = again("a_killed_client_over_tls_does_not_get_the_whole_grace", &address.to_string(), &far);
        assert!(kill_once_heard(child, &mut worker).contains("hung up and did not dial again"));
    });
}

/// Runs `test` in a process where no other test's threads and descriptors are.
fn alone(name: &'static str, test: fn()) {
    in_time(move || match role() {
        Some(_) => test(),
        None => assert!(again(name, "alone", &UnixStream::pair().unwrap().0).wait().unwrap().success()),
    });
}

fn open_descriptors() -> Vec<i32> {
    // SAFETY: asking for a descriptor's flags is harmless, whether or not it is open.
    (0..256).filter(|&descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } >= 0).collect()
}

/// The `status` files of the crate's threads.
fn our_threads() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let statuses = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("status")).ok());
    statuses.filter(|status| status.starts_with("Name:\toutboard-")).collect()
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim()
}

#[test]
fn a_forked_child_neither_uses_nor_ends_its_parents_link() {
    alone("a_forked_child_neither_uses_nor_ends_its_parents_link", || {
        for (pair, runs_handler) in
            [(shared_pair as fn() -> _, true), (shared_pair, false), (tls_pair, true), (tls_pair, false)]
        {
            let (mut client, mut worker): (Link, Link) = pair();
            exchange(&mut client, &mut worker);
            worker.writer.send(&[b"for the parent"]).unwrap();
            until(|| client.handle.has_frames());
            // SAFETY: the child takes no lock but the allocator's, which the C library prepares for a fork.
            let pid = unsafe { libc::fork() };
            if pid == 0 {
                let before = open_descriptors().len();
                let good = !runs_handler || {
                    forget_after_fork();
                    let closed = before - open_descriptors().len();
                    closed >= 2 && client.writer.send(&[b"child"]).is_err() && client.reader.try_next().is_err()
                };
                client.handle.close(PATIENCE);
                drop((client, worker));
                // SAFETY: it does not return.
                unsafe { libc::_exit(!good as i32) };
            }
            let mut status = -1;
            // SAFETY: `status` is writable.
            assert_eq!((unsafe { libc::waitpid(pid, &mut status, 0) }, status), (pid, 0));
            assert_eq!(next(&mut client), b"for the parent");
            exchange(&mut client, &mut worker);
        }
    });
}

#[test]
fn links_take_no_signals_rest_when_idle_and_leave_nothing_behind() {
    alone("links_take_no_signals_rest_when_idle_and_leave_nothing_behind", || {
        // SAFETY: this restores the default, under which a SIGPIPE would end the test.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let inherited = open_descriptors();
        let mut pairs = [shared_pair(), tls_pair()];
        for (client, worker) in &mut pairs {
            checked_traffic(client, worker, 1, 500);
        }
        // Two watchers, and two threads at each end of five connections.
        until(|| our_threads().len() == 22);
        let catchable = !(1 << (libc::SIGKILL - 1) | 1 << (libc::SIGSTOP - 1)) & 0x7fff_ffff;
        for status in our_threads() {
            assert_eq!(u64::from_str_radix(field(&status, "SigBlk:"), 16).unwrap() & catchable, catchable);
        }
        for descriptor in open_descriptors().into_iter().filter(|descriptor| !inherited.contains(descriptor)) {
            // SAFETY: asking for a descriptor's flags is harmless.
            assert_eq!(unsafe { libc::fcntl(descriptor, libc::F_GETFD) }, libc::FD_CLOEXEC);
        }

        let wakes = || -> Vec<String> {
            our_threads()
                .iter()
                .map(|status| [field(status, "State:"), field(status, "voluntary_ctxt_switches:")].concat())
                .collect()
        };
        until(|| {
            let before = wakes();
            std::thread::sleep(Duration::from_millis(200));
            before.iter().all(|thread| thread.starts_with('S')) && wakes() == before
        });

        drop(pairs);
        // The stand-in server still listens.
        until(|| our_threads().is_empty() && open_descriptors().len() == inherited.len() + 1);
    });
}
