//! What both transports promise.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use outboard_link::*;

use crate::support::*;

/// Over each transport, with each end in each role.
fn on_every_link(test: fn(Link, Link)) {
    in_time(move || {
        for pair in [shared_pair, tls_pair] {
            let (client, worker) = pair();
            test(client, worker);
            let (client, worker) = pair();
            test(worker, client);
        }
    });
}

#[test]
fn frames_of_all_sizes_go_round_the_rings_unchanged() {
    // About 150 MiB each way, which is twice round the largest ring.
    on_every_link(|mut near, mut far| checked_traffic(&mut near, &mut far, 7, 5000));
}

#[test]
fn no_wake_up_is_lost() {
    on_every_link(|mut near, mut far| {
        let echo = std::thread::spawn(move || {
            while let Ok(frame) = receive(&mut far.reader, &far.handle) {
                far.writer.send(&[&frame]).unwrap();
            }
        });
        for round in 0..3000u32 {
            near.writer.send(&[&round.to_le_bytes()]).unwrap();
            assert_eq!(next(&mut near), round.to_le_bytes());
        }
        drop(near);
        echo.join().unwrap();
    });
}

#[test]
fn an_unread_direction_stops_its_writer_and_nothing_else() {
    on_every_link(|mut near, mut far| {
        let sent = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for index in 0..100u8 {
                    near.writer.send(&[&vec![index; 1 << 20]]).unwrap();
                    sent.fetch_add(1, SeqCst);
                }
            });
            // The other direction needs acknowledgements to get more than a ring's worth through.
            scope.spawn(|| (0..80u8).for_each(|index| far.writer.send(&[&vec![index; 1 << 20]]).unwrap()));
            for index in 0..80u8 {
                assert!(receive(&mut near.reader, &near.handle).unwrap() == vec![index; 1 << 20]);
            }
            until(|| sent.load(SeqCst) >= 7);
            assert!(sent.load(SeqCst) <= 64 + 8);
            for index in 0..100u8 {
                assert!(receive(&mut far.reader, &far.handle).unwrap() == vec![index; 1 << 20]);
            }
        });
    });
}

#[test]
fn closing_delivers_what_was_sent_and_ends_both_sides() {
    on_every_link(|mut near, mut far| {
        exchange(&mut near, &mut far);
        for len in [0, 5, MAX_FRAME_BYTES, MAX_FRAME_BYTES, 9] {
            near.writer.send(&[&vec![len as u8; len]]).unwrap();
        }
        near.handle.close(PATIENCE);
        assert!(near.writer.send(&[]).is_err() && near.handle.has_frames());
        assert!(ending(&mut near).contains("this process has closed"));
        until(|| far.writer.send(&[]).is_err());
        for len in [0, 5, MAX_FRAME_BYTES, MAX_FRAME_BYTES, 9] {
            assert!(next(&mut far) == vec![len as u8; len]);
        }
        assert!(far.reader.try_next().is_err());
    });
}

#[test]
fn dropping_a_link_says_goodbye_and_frees_a_blocked_writer() {
    on_every_link(|mut near, mut far| {
        exchange(&mut near, &mut far);
        let frame = vec![1; MAX_FRAME_BYTES];
        let writer = std::thread::spawn(move || (0..).find_map(|_| far.writer.send(&[&frame]).err()).unwrap());
        near.handle.sleep(None);
        drop(near);
        let reason = writer.join().unwrap().to_string();
        assert!(reason.contains("closed the link"), "{reason}");
    });
}

#[test]
fn a_frame_past_the_limit_ends_the_link() {
    on_every_link(|mut near, mut far| {
        exchange(&mut near, &mut far);
        let reason = near.writer.send(&[&vec![0; MAX_FRAME_BYTES], &[0]]).unwrap_err();
        assert!(reason.to_string().contains("2097153 bytes passes the limit of 2097152"));
        assert!(ending(&mut far).contains("closed the link"));
    });
}

#[test]
fn the_bell_rings_times_out_and_hands_over_from_a_poller() {
    on_every_link(|mut near, mut far| {
        near.handle.wake();
        near.handle.sleep(None);
        near.handle.sleep(Some(Duration::from_millis(1)));
        assert!(!near.handle.has_frames());

        let handle = near.handle.clone();
        let sleeper = std::thread::spawn(move || {
            handle.sleep(Some(Duration::MAX));
            handle.has_frames()
        });
        let polling = near.handle.start_polling();
        std::thread::sleep(Duration::from_millis(20));
        far.writer.send(&[b"abc", b"def"]).unwrap();
        until(|| near.handle.has_frames());
        drop(polling);
        assert!(sleeper.join().unwrap());

        let mut middle = [0; 2];
        near.reader.try_next().unwrap().unwrap().read(2, &mut middle);
        assert_eq!((&middle, near.handle.has_frames()), (b"cd", false));
    });
}

#[test]
fn only_one_host_shares_a_file_and_it_cannot_be_resized() {
    let (client, worker) = shared_pair();
    let [near, far] = [client.shared_file, worker.shared_file].map(|file| File::from(file.unwrap()));
    near.write_all_at(b"far out", SHARED_FILE_BYTES - 7).unwrap();
    let mut bytes = [0; 7];
    far.read_exact_at(&mut bytes, SHARED_FILE_BYTES - 7).unwrap();
    assert_eq!(&bytes, b"far out");
    assert!(near.set_len(0).is_err() && near.set_len(SHARED_FILE_BYTES + 1).is_err());
    assert!(tls_pair().0.shared_file.is_none());
}

#[test]
fn a_client_refuses_a_worker_that_is_late_gone_newer_or_sends_unsealed_memory() {
    use std::os::fd::AsFd;
    let failure = |worker: &dyn Fn(&UnixStream)| {
        let (near, far) = UnixStream::pair().unwrap();
        worker(&far);
        Link::shared_memory_client(near.into(), Duration::from_millis(10)).err().unwrap().to_string()
    };
    let file = tempfile::tempfile().unwrap();
    let greet = |far: &UnixStream, version: u16| {
        send_with_descriptors(far, &version.to_le_bytes(), &[file.as_fd(), file.as_fd()]).unwrap();
    };
    assert!(failure(&|_| {}).contains("did not start in time"));
    assert!(failure(&|far| far.shutdown(std::net::Shutdown::Both).unwrap()).contains("ended before"));
    assert!(failure(&|far| greet(far, 9)).contains("link version 9 and this one 1"));
    assert!(failure(&|far| greet(far, LINK_VERSION)).contains("not sealed"));
}
