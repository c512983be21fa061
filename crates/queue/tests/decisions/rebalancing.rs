//! Which session moves where.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_protocol::control::pool::{CardStatus, MovableSession, ServerStatus};
use outboard_queue::{CONTENDED_FOR, Fleet, Move, REST_AFTER_MOVE, Rebalancer, ServerId};

const HERE: ServerId = ServerId(0);
const THERE: ServerId = ServerId(1);

fn idle() -> CardStatus {
    CardStatus { name: "A".into(), free_bytes: 10, ..CardStatus::default() }
}

/// A fleet with a GPU on which sessions of these sizes take turns, and `target` on another server.
fn fleet(sizes: &[u64], reaches: &str, target: CardStatus) -> Fleet {
    let session = |&bytes: &u64| MovableSession { id: format!("s{bytes}"), bytes, reaches: vec![reaches.into()] };
    let crowded = CardStatus { jobs: 2, movable: sizes.iter().map(session).collect(), ..idle() };
    let mut fleet = Fleet::default();
    for (server, card) in [(HERE, crowded), (THERE, target)] {
        fleet.report(server, ServerStatus { is_open: true, cards: vec![card], ..ServerStatus::default() });
    }
    fleet
}

fn next(rebalancer: &mut Rebalancer, fleet: &Fleet, is_awaited: bool, now: Duration) -> Option<Move> {
    rebalancer.observe(fleet, now);
    rebalancer.next_move(fleet, &BTreeMap::from([(HERE, "here"), (THERE, "there")]), |_, _| is_awaited, now)
}

#[test]
fn the_smallest_session_is_tried_first_and_none_again_for_a_while() {
    let fleet = fleet(&[9, 5], "there", idle());
    let mut rebalancer = Rebalancer::default();
    let mut attempts = Vec::new();
    for second in 0..REST_AFTER_MOVE.as_secs() + 15 {
        let planned = next(&mut rebalancer, &fleet, false, Duration::from_secs(second));
        attempts.extend(planned.map(|planned| (second, planned.session, planned.to)));
    }
    let to = (THERE, 0);
    assert_eq!(attempts, [(10, "s5".into(), to), (21, "s9".into(), to), (610, "s5".into(), to)]);
}

#[test]
fn nothing_moves_to_a_gpu_that_is_used_awaited_small_different_or_out_of_reach() {
    let mut cut_off = fleet(&[5], "there", idle());
    cut_off.mark_unreachable(THERE);
    for (fleet, is_awaited) in [
        (fleet(&[5], "there", CardStatus { jobs: 1, ..idle() }), false),
        (fleet(&[5], "there", idle()), true),
        (fleet(&[11], "there", idle()), false),
        (fleet(&[5], "there", CardStatus { name: "B".into(), ..idle() }), false),
        (fleet(&[5], "elsewhere", idle()), false),
        (cut_off, false),
    ] {
        let mut rebalancer = Rebalancer::default();
        assert_eq!(
            [Duration::ZERO, CONTENDED_FOR].map(|now| next(&mut rebalancer, &fleet, is_awaited, now)),
            [None, None]
        );
    }
}

#[test]
fn contention_that_pauses_starts_the_wait_anew() {
    let (crowded, calm) = (fleet(&[5], "there", idle()), fleet(&[], "there", idle()));
    let mut rebalancer = Rebalancer::default();
    for second in 0..100 {
        let fleet = if second % 8 == 0 { &calm } else { &crowded };
        assert_eq!(next(&mut rebalancer, fleet, false, Duration::from_secs(second)), None);
    }
}
