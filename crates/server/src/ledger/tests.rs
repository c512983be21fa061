//! The ledger's promises, shown on two GPUs of 1100 MiB.

use super::*;

const MIB: u64 = 1 << 20;
const A: SessionKey = SessionKey(1);
const B: SessionKey = SessionKey(2);
const C: SessionKey = SessionKey(3);
const GPU_0: GpuIndex = GpuIndex(0);
const GPU_1: GpuIndex = GpuIndex(1);
const DEVICE_0: DeviceIndex = DeviceIndex(0);

fn ledger() -> Ledger {
    Ledger::new(vec![Budget { pool_bytes: 1100 * MIB, context_bytes: 100 * MIB }; 2])
}

#[test]
fn a_lone_session_gets_all_that_it_sees_and_each_context_is_counted() {
    let mut ledger = ledger();
    ledger.open(A, "a", None, &[GPU_0, GPU_1]);
    ledger.open(B, "b", None, &[GPU_1, GPU_0]);
    assert_eq!(ledger.visible_bytes(GPU_0, None), 1000 * MIB);
    assert_eq!(ledger.request(A, DEVICE_0, 1000 * MIB + 1, u64::MAX), 0);
    assert_eq!(ledger.request(A, DEVICE_0, 1000 * MIB, u64::MAX), 1000 * MIB);
    ledger.give_back(A, DEVICE_0, 400 * MIB);
    assert_eq!([0, 1].map(|device| ledger.available_bytes(B, DeviceIndex(device))), [1000 * MIB, 300 * MIB]);
}

#[test]
fn a_limit_covers_all_of_a_tenants_sessions() {
    let mut ledger = ledger();
    let limit = Some(Size::Percent(30.0));
    ledger.open(A, "a", limit, &[GPU_0]);
    ledger.open(B, "a", limit, &[GPU_0]);
    ledger.open(C, "c", None, &[GPU_0]);
    assert_eq!(ledger.request(A, DEVICE_0, 200 * MIB, 0), 200 * MIB);
    assert_eq!(ledger.request(B, DEVICE_0, 101 * MIB, 0), 0);
    assert_eq!(ledger.request(B, DEVICE_0, 100 * MIB, 0), 100 * MIB);
    assert_eq!(ledger.available_bytes(C, DEVICE_0), 500 * MIB);
}

#[test]
fn a_changed_limit_holds_for_new_grants_and_the_highest_is_remembered() {
    let mut ledger = ledger();
    ledger.open(A, "a", Some(Size::Percent(30.0)), &[GPU_0]);
    ledger.set_limit(A, Some(Size::Percent(50.0)));
    assert_eq!(ledger.request(A, DEVICE_0, 400 * MIB, 0), 400 * MIB);
    ledger.set_limit(A, Some(Size::Bytes(100 * MIB)));
    assert_eq!((ledger.granted_on(A, GPU_0), ledger.available_bytes(A, DEVICE_0)), (400 * MIB, 0));
    assert_eq!(ledger.highest_limit(A), Some(Size::Bytes(500 * MIB)));
    ledger.give_back(A, DEVICE_0, 350 * MIB);
    assert_eq!(ledger.available_bytes(A, DEVICE_0), 50 * MIB);
    ledger.set_limit(A, None);
    ledger.set_limit(A, Some(Size::Percent(10.0)));
    assert_eq!(ledger.highest_limit(A), None);
}

#[test]
fn with_swap_each_gets_the_card_less_what_the_others_cannot_take_off_it() {
    let mut ledger = Ledger { swap_bytes: 2000 * MIB, ..ledger() };
    for session in [A, B, C] {
        ledger.open(session, "a", None, &[GPU_0]);
    }
    assert_eq!(ledger.request(A, DEVICE_0, 700 * MIB, 0), 700 * MIB);
    assert!(ledger.fix(A, DEVICE_0, 50 * MIB));
    assert_eq!(ledger.available_bytes(B, DEVICE_0), 850 * MIB);
    assert_eq!(ledger.request(B, DEVICE_0, 750 * MIB, 0), 750 * MIB);
    assert_eq!(Vec::from_iter(ledger.swap_by_session().into_values()), [550 * MIB, 550 * MIB, 0]);
    // A and B would then go out whole, which leaves 600 MiB of swap.
    assert_eq!(ledger.available_bytes(C, DEVICE_0), 600 * MIB);
    assert!(ledger.fix(C, DEVICE_0, 0));
    assert!(!ledger.fix(A, DEVICE_0, 51 * MIB), "B would no longer fit");
}

#[test]
fn credit_leaves_room_for_others() {
    let mut ledger = ledger();
    ledger.open(A, "a", None, &[GPU_0]);
    assert_eq!(ledger.request(A, DEVICE_0, 8 * MIB, 64 * MIB), 64 * MIB);
    assert_eq!(ledger.request(A, DEVICE_0, 136 * MIB, u64::MAX), 536 * MIB);
}

#[test]
fn a_crowds_credit_does_not_fill_the_card() {
    let mut ledger = Ledger::new(vec![Budget { pool_bytes: 1000 * MIB, context_bytes: 0 }]);
    for session in (0..200).map(SessionKey) {
        ledger.open(session, "a", None, &[GPU_0]);
        assert!(ledger.request(session, DEVICE_0, 4 * MIB, 32 * MIB) >= 4 * MIB);
        ledger.report(session, DEVICE_0, 4 * MIB, 0);
    }
    assert_eq!(ledger.free_bytes(GPU_0, "a", None), (1000 - 200 * 4 - 5 * 28) * MIB);
}

#[test]
fn an_ending_sessions_memory_is_promised_but_not_granted_until_it_has_gone() {
    let mut ledger = ledger();
    ledger.open(A, "a", None, &[GPU_0]);
    ledger.open(B, "b", None, &[GPU_0]);
    ledger.request(A, DEVICE_0, 900 * MIB, 0);
    assert!(!ledger.is_worth_waiting(B, DEVICE_0, 900 * MIB) && ledger.in_the_way(GPU_0).is_empty());
    ledger.begin_closing(A);
    assert!(
        ledger.is_worth_waiting(B, DEVICE_0, 900 * MIB)
            && ledger.in_the_way(GPU_0) == [A]
            && ledger.in_the_way(GPU_1).is_empty()
    );
    assert_eq!(ledger.request(B, DEVICE_0, 900 * MIB, 0), 0);
    ledger.close(A);
    assert_eq!(ledger.request(B, DEVICE_0, 900 * MIB, 0), 900 * MIB);
}

#[test]
fn a_context_and_stacks_wait_for_a_doubtful_session_which_loses_nothing_if_it_stays() {
    let mut ledger = ledger();
    for session in [A, B] {
        ledger.open(session, "a", None, &[GPU_0]);
    }
    ledger.request(A, DEVICE_0, 1000 * MIB, 0);
    let fits = |ledger: &Ledger, counted| {
        [ledger.could_fix(B, DEVICE_0, 0, counted), ledger.could_declare_overhead(B, DEVICE_0, MIB, counted)]
    };
    assert!(ledger.mark_doubtful(A) && !ledger.mark_doubtful(A));
    assert_eq!([fits(&ledger, Counted::Staying), fits(&ledger, Counted::All)], [[true; 2], [false; 2]]);
    assert!(
        ledger.in_the_way(GPU_0) == [A] && !ledger.fix(B, DEVICE_0, 0) && !ledger.declare_overhead(B, DEVICE_0, MIB)
    );
    assert!(ledger.mark_staying(A));
    assert_eq!((fits(&ledger, Counted::Staying), ledger.granted_on(A, GPU_0)), ([false; 2], 1000 * MIB));
    ledger.begin_closing(A);
    assert!(!ledger.mark_staying(A) && ledger.is_leaving(A));
}

#[test]
fn on_a_nearly_full_card_even_a_small_session_that_leaves_is_in_the_way() {
    let mut ledger = ledger();
    for session in [A, B] {
        ledger.open(session, "a", None, &[GPU_0]);
    }
    ledger.request(A, DEVICE_0, 2 * MIB, 0);
    ledger.begin_closing(A);
    assert_eq!(ledger.in_the_way(GPU_0), []);
    ledger.request(B, DEVICE_0, 700 * MIB, 0);
    assert_eq!(ledger.in_the_way(GPU_0), [A]);
}

#[test]
fn what_the_driver_takes_is_granted_afterwards_as_far_as_a_limit_and_other_promises_allow() {
    let mut ledger = ledger();
    ledger.open(A, "a", Some(Size::Bytes(500 * MIB)), &[GPU_1]);
    ledger.open(B, "b", None, &[GPU_1]);
    ledger.request(A, DEVICE_0, 300 * MIB, 0);
    assert!(ledger.audit(A, GPU_1, 600 * MIB) && !ledger.audit(A, GPU_1, 601 * MIB));
    assert_eq!([A, B].map(|session| ledger.available_bytes(session, DEVICE_0)), [0, 400 * MIB]);
    assert!(ledger.audit(A, GPU_1, 400 * MIB));
    assert_eq!(ledger.request(B, DEVICE_0, 550 * MIB, 0), 550 * MIB);
    assert!(ledger.audit(A, GPU_1, 450 * MIB) && !ledger.audit(A, GPU_1, 451 * MIB));
    assert!(!ledger.declare_overhead(B, DEVICE_0, 1) && !ledger.declare_overhead(B, DEVICE_0, u64::MAX));
}

#[test]
fn memory_that_was_freed_during_a_reading_or_is_another_sessions_is_no_excess() {
    let mut ledger = ledger();
    let limit = Some(Size::Bytes(500 * MIB));
    for session in [A, B] {
        ledger.open(session, "a", limit, &[GPU_0]);
    }
    ledger.request(A, DEVICE_0, 500 * MIB, 0);
    ledger.give_back(A, DEVICE_0, 500 * MIB);
    ledger.request(B, DEVICE_0, 500 * MIB, 0);
    assert!(ledger.audit(A, GPU_0, 600 * MIB));
    assert!(ledger.begin_audit(GPU_0) && !ledger.audit(A, GPU_0, 600 * MIB));
    ledger.fix(B, DEVICE_0, 500 * MIB);
    ledger.note_import(A, B);
    assert!(ledger.audit(A, GPU_0, 600 * MIB));
}

#[test]
fn a_driver_near_the_audits_margin_may_grow_only_while_there_is_room() {
    let mut ledger = ledger();
    ledger.open(A, "a", None, &[GPU_0]);
    assert_eq!(ledger.request(A, DEVICE_0, 900 * MIB, 900 * MIB), 900 * MIB);
    for (held_mib, may_grow) in [(1100, true), (1101, false), (1000, true)] {
        ledger.begin_audit(GPU_0);
        ledger.foresee_audit(A, GPU_0, held_mib * MIB);
        assert_eq!(ledger.driver_may_grow(A), may_grow, "{held_mib} MiB");
    }
}

#[test]
fn a_workers_false_figures_gain_it_nothing() {
    let mut ledger = ledger();
    ledger.open(A, "a", None, &[GPU_0]);
    assert_eq!(ledger.request(A, DeviceIndex(7), 1, 1), 0);
    assert_eq!(ledger.request(A, DEVICE_0, u64::MAX, u64::MAX), 0);
    ledger.give_back(A, DEVICE_0, u64::MAX);
    ledger.report(A, DEVICE_0, u64::MAX, u64::MAX);
    assert!(!ledger.fix(A, DEVICE_0, 1));
    assert_eq!((ledger.available_bytes(A, DEVICE_0), ledger.load(GPU_0).used_bytes), (1000 * MIB, 0));
}

#[test]
fn an_adopted_session_gets_no_more_than_it_could_have_been_granted() {
    let mut ledger = Ledger::new(vec![Budget { pool_bytes: 1000, context_bytes: 100 }]);
    let mut keys = (1..).map(SessionKey);
    let mut restore = |tenant, limit: Option<u64>, [granted_bytes, fixed_bytes, overhead_bytes]: [u64; 3]| {
        let key = keys.next().unwrap();
        ledger.open(key, tenant, limit.map(Size::Bytes), &[GpuIndex(0)]);
        let held = DeviceHoldings { granted_bytes, fixed_bytes, overhead_bytes, ..DeviceHoldings::default() };
        let is_restored = ledger.restore(key, DeviceIndex(0), &held, Residence::Active, false);
        assert!(!ledger.restore(key, DeviceIndex(1), &held, Residence::Active, false));
        (is_restored, ledger.granted_on(key, GpuIndex(0)))
    };
    assert_eq!(restore("ada", Some(300), [200, 200, 50]), (true, 250));
    assert_eq!(restore("ada", Some(300), [51, 0, 0]), (false, 0));
    assert_eq!(restore("ben", None, [u64::MAX, u64::MAX, u64::MAX]), (false, 0));
    // Two contexts and what ada keeps on the card leave 550.
    assert_eq!(restore("ben", None, [551, 0, 0]), (false, 0));
    assert_eq!(restore("ben", None, [550, 0, 0]), (true, 550));
}
