//! Links over TLS on a bad network, and with the wrong peer.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use outboard_link::*;

use crate::relay::Relay;
use crate::support::*;

fn relayed(client_grace: Duration, worker_grace: Duration) -> (Link, Link, Relay) {
    let (mut worker, address, credentials) = serve_worker(worker_grace);
    let relay = Relay::to(address);
    let mut client = Link::tls_client(&relay.address.into(), &credentials, client_grace).unwrap();
    exchange(&mut client, &mut worker);
    (client, worker, relay)
}

#[test]
fn every_byte_arrives_once_through_a_hundred_cuts_and_damaged_records() {
    in_time(|| {
        let grace = Duration::from_secs(16);
        let (mut client, mut worker, relay) = relayed(grace, grace);
        relay.faults().random = Some(Random(2026));
        let enough = || matches!(&*relay.faults(), faults if faults.cuts >= 100 && faults.damages >= 5);
        for seed in (0..).take_while(|_| !enough()) {
            checked_traffic(&mut client, &mut worker, seed, 2000);
        }
        relay.faults().random = None;
        exchange(&mut client, &mut worker);
    });
}

#[test]
fn the_clients_ring_grows_while_it_limits_the_rate_and_keeps_every_byte() {
    in_time(|| {
        let (mut worker, address, credentials) = serve_worker(LONG_GRACE);
        let relay = Relay::to(address);
        relay.faults().answer_delay = Duration::from_millis(10);
        let mut client = Link::tls_client(&relay.address.into(), &credentials, LONG_GRACE).unwrap();
        let frame = |number: u64| number.to_le_bytes().repeat(1 << 17);
        let mut sent_count = 0;
        let mut capacities_mib = Vec::new();
        exchange(&mut client, &mut worker);
        client.writer.send(&[&frame(0)]).unwrap();
        assert!(next(&mut worker) == frame(0));
        until(|| relay.faults().connections == 5);
        std::thread::sleep(Duration::from_millis(200));
        while capacities_mib.last() != Some(&128) {
            // Acknowledgements come late, as on a long path. So the ring fills, though all of it arrives.
            relay.faults().holds_answers = true;
            let first = sent_count;
            let Link { reader, handle, .. } = &mut worker;
            while client.writer.wait_for_room(1 << 20, Duration::ZERO) {
                client.writer.send(&[&frame(sent_count)]).unwrap();
                assert!(receive(reader, handle).unwrap() == frame(sent_count), "frame {sent_count} differs");
                sent_count += 1;
            }
            assert!(sent_count - first <= client.handle.outbound_capacity() >> 20);
            capacities_mib.push(client.handle.outbound_capacity() >> 20);
            relay.faults().holds_answers = false;
            exchange(&mut client, &mut worker);
        }
        capacities_mib.dedup();
        assert_eq!(capacities_mib, [32, 64, 128]);
        relay.faults().answer_delay = Duration::ZERO;
        relay.faults().random = Some(Random(7));
        checked_traffic(&mut client, &mut worker, 2, 10_000);
        assert_eq!([&client, &worker].map(|link| link.handle.outbound_capacity() >> 20), [128, 64]);
    });
}

#[test]
fn small_traffic_takes_one_connection_and_bulk_in_either_direction_five() {
    in_time(|| {
        for upload in [true, false] {
            let (mut client, mut worker, relay) = relayed(LONG_GRACE, LONG_GRACE);
            (0..100).for_each(|_| exchange(&mut client, &mut worker));
            assert_eq!(relay.faults().connections, 1);
            let (from, to) = if upload { (&mut client, &mut worker) } else { (&mut worker, &mut client) };
            for index in 0..40 {
                from.writer.send(&[&vec![index; MAX_FRAME_BYTES]]).unwrap();
                assert!(next(to) == vec![index; MAX_FRAME_BYTES]);
                until(|| relay.faults().connections >= 5);
            }
            assert_eq!(relay.faults().connections, 5);
        }
    });
}

#[test]
fn a_path_that_allows_one_connection_still_carries_bulk() {
    in_time(|| {
        let (mut client, mut worker, relay) = relayed(LONG_GRACE, LONG_GRACE);
        relay.faults().closed_from = Some(1);
        checked_traffic(&mut client, &mut worker, 3, 3000);
    });
}

#[test]
fn a_silent_connection_is_replaced() {
    in_time(|| {
        let (mut client, mut worker, relay) = relayed(Duration::from_secs(8), LONG_GRACE);
        relay.faults().silent_below = 1;
        checked_traffic(&mut client, &mut worker, 5, 500);
    });
}

#[test]
fn a_worker_that_is_reset_waits_for_a_client_that_hears_only_silence() {
    in_time(|| {
        let (mut client, mut worker, relay) = relayed(LONG_GRACE, LONG_GRACE);
        relay.reset_far_side();
        exchange(&mut client, &mut worker);
        assert_eq!(relay.faults().connections, 2);
    });
}

#[test]
fn heartbeats_keep_an_idle_link_past_its_grace() {
    in_time(|| {
        let grace = Duration::from_secs(6);
        let (mut client, mut worker, relay) = relayed(grace, grace);
        std::thread::sleep(grace + Duration::from_secs(1));
        exchange(&mut client, &mut worker);
        assert_eq!(relay.faults().connections, 1);
    });
}

#[test]
fn both_ends_give_up_on_silence_after_the_grace() {
    in_time(|| {
        let grace = Duration::from_secs(3);
        let (mut client, mut worker, relay) = relayed(grace, grace);
        relay.faults().silent_below = usize::MAX;
        client.writer.send(&[b"never arrives"]).unwrap();
        assert!(ending(&mut worker).contains("nothing came from the client for 3s"));
        let reason = ending(&mut client);
        assert!(reason.contains(&relay.address.to_string()) && reason.contains("nothing answered; check"), "{reason}");
    });
}

#[test]
fn a_worker_gives_up_on_a_client_that_never_comes_and_then_says_so() {
    in_time(|| {
        let (mut worker, address, credentials) = serve_worker(Duration::from_millis(50));
        assert!(ending(&mut worker).contains("nothing came from the client"));
        let late = Link::tls_client(&address.into(), &credentials, LONG_GRACE).err().unwrap();
        assert!(matches!(late.cause, DialFailure::SessionGone), "{late}");
    });
}

#[test]
fn a_refusing_port_ends_both_sides_long_before_the_grace() {
    in_time(|| {
        let (mut client, mut worker, relay) = relayed(LONG_GRACE, LONG_GRACE);
        relay.stop_listening();
        relay.cut_all();
        assert!(ending(&mut client).contains("nothing listens there"));
        assert!(ending(&mut worker).contains("hung up and did not dial again"));
    });
}

#[test]
fn a_refusing_port_after_silence_leaves_the_client_its_whole_grace() {
    in_time(|| {
        // The silence shows after three eighths of the grace, and three seconds of refusals would end the link next.
        let grace = Duration::from_secs(8);
        let started = std::time::Instant::now();
        let (mut client, _worker, relay) = relayed(grace, grace);
        relay.stop_listening();
        relay.faults().silent_below = usize::MAX;
        assert!(ending(&mut client).contains("nothing listens there"));
        assert!(started.elapsed() >= grace);
    });
}

#[test]
fn a_client_that_finds_its_session_gone_gives_up() {
    in_time(|| {
        let (mut client, worker, relay) = relayed(LONG_GRACE, LONG_GRACE);
        relay.faults().silent_below = 1;
        drop(worker);
        relay.cut_all();
        assert!(ending(&mut client).contains("no longer has this session"));
    });
}

#[test]
fn closing_with_the_path_down_waits_only_as_long_as_asked() {
    in_time(|| {
        let (mut client, _worker, relay) = relayed(LONG_GRACE, LONG_GRACE);
        relay.faults().silent_below = usize::MAX;
        client.writer.send(&[b"never arrives"]).unwrap();
        client.handle.close(Duration::from_millis(50));
        assert!(ending(&mut client).contains("this process has closed"));
    });
}

/// Credentials with one bit flipped. They travel as 16 bytes of id, 32 of fingerprint and 32 of secret.
fn altered(credentials: &ClientCredentials, byte: usize) -> ClientCredentials {
    let mut bytes = postcard::to_stdvec(credentials).unwrap();
    bytes[byte] ^= 1;
    postcard::from_bytes(&bytes).unwrap()
}

#[test]
fn wrong_credentials_and_idle_strangers_get_nowhere_and_keep_nobody_out() {
    in_time(|| {
        let (mut worker, address, credentials) = serve_worker(LONG_GRACE);
        let connect = |credentials: &_| Link::tls_client(&address.into(), credentials, LONG_GRACE);
        assert!(matches!(connect(&altered(&credentials, 0)).err().unwrap().cause, DialFailure::SessionGone));
        assert!(matches!(connect(&altered(&credentials, 20)).err().unwrap().cause, DialFailure::WrongFingerprint));
        let mut impostor = connect(&altered(&credentials, 60)).unwrap();
        let _ = impostor.writer.send(&[b"never arrives"]);
        assert!(ending(&mut impostor).contains("rejected this session's secret"));

        let strangers: Vec<_> = (0..40).map(|_| TcpStream::connect(address).unwrap()).collect();
        for mut stranger in &strangers {
            stranger.write_all(&Preamble::Calls(credentials.session).to_bytes()).unwrap();
        }
        exchange(&mut connect(&credentials).unwrap(), &mut worker);
    });
}
