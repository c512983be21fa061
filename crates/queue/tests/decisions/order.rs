//! Which job starts when.

use std::time::Duration;

use outboard_base::units::Size;
use outboard_queue::{JobState, MAX_OVERTAKES, OVERDUE_AFTER, Obstacle, ServerId, Submission, Terms};

use crate::model::{GIB, Pool, Random, job};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn busy_tenants_get_time_by_their_weights() {
    let mut pool = Pool::new(&[4]);
    for _ in 0..500 {
        pool.submit(Submission { terms: Terms { weight: 3, ..Terms::default() }, ..job("ada", 1, 0) });
        pool.submit(job("ben", 1, 0));
    }
    let mut adas = 0;
    for _ in 0..100 {
        let started = pool.step();
        adas += started.iter().filter(|ticket| pool.running[ticket].0.tenant == "ada").count();
        pool.advance(HOUR);
        started.into_iter().for_each(|ticket| pool.finish(ticket));
    }
    assert!((295..=305).contains(&adas), "{adas} of 400");
}

#[test]
fn recent_use_counts_against_a_tenant_and_fades() {
    for (rest, first) in [(HOUR, "ben"), (60 * 24 * HOUR, "ada")] {
        let mut pool = Pool::new(&[1]);
        let past = pool.submit(job("ada", 1, 0));
        pool.step();
        pool.advance(HOUR);
        pool.finish(past);
        pool.advance(rest);
        pool.submit(job("ada", 1, 0));
        pool.submit(job("ben", 1, 0));
        let [started] = pool.step().try_into().unwrap();
        assert_eq!(pool.running[&started].0.tenant, first);
    }
}

#[test]
fn small_jobs_overtake_a_large_one_only_so_often() {
    let mut pool = Pool::new(&[2]);
    let mut last = pool.submit(job("ada", 1, 0));
    pool.step();
    let large = pool.submit(job("ben", 2, 0));
    for _ in 0..MAX_OVERTAKES {
        let small = pool.submit(job("ada", 1, 0));
        assert_eq!(pool.step(), [small]);
        pool.finish(std::mem::replace(&mut last, small));
    }
    let small = pool.submit(job("ada", 1, 0));
    assert_eq!(pool.step(), []);
    assert_eq!(pool.queue.job("ada", small).unwrap().state, JobState::Waiting(Obstacle::Earmarked));
    assert_eq!(pool.queue.awaited_on(ServerId(0)), [0, 1]);
    pool.finish(last);
    assert_eq!(pool.step(), [large]);
}

#[test]
fn a_large_job_of_a_light_tenant_starts_though_heavier_tenants_never_pause() {
    let mut pool = Pool::new(&[4]);
    let heavy = Submission { terms: Terms { weight: 10_000, ..Terms::default() }, ..job("ada", 1, 50) };
    for _ in 0..100 {
        pool.submit(heavy.clone());
    }
    let large = pool.submit(job("ben", 4, 0));
    while !pool.step().contains(&large) {
        assert!(pool.now <= OVERDUE_AFTER + 4 * HOUR, "it starves");
        pool.advance(HOUR);
        pool.finish(*pool.running.keys().next().unwrap());
    }
    assert!(pool.now >= OVERDUE_AFTER && pool.waiting.len() > 80);
}

#[test]
fn a_job_at_its_tenants_limit_holds_nobody_up() {
    let mut pool = Pool::new(&[3]);
    let terms = Terms { max_gpus: Some(1), memory: Some(Size::Bytes(30 * GIB)), weight: 9 };
    let [first, _, shared] = [20, 20, 10].map(|gib| pool.submit(Submission { terms, ..job("ada", 1, gib) }));
    let other = pool.submit(job("ben", 2, 0));
    assert_eq!(pool.step(), [first, shared, other]);
    assert_eq!(pool.running[&first].1, pool.running[&shared].1);
    assert!(!Submission { terms, ..job("ada", 1, 31) }.is_possible(&pool.fleet));
    assert!(!Submission { terms, ..job("ada", 2, 1) }.is_possible(&pool.fleet));
    assert!(!job("ben", 4, 0).is_possible(&pool.fleet) && job("ben", 3, 80).is_possible(&pool.fleet));
}

/// The model checks that no GPU is overfull or shared with an exclusive job, and that no job starts twice.
#[test]
fn whatever_happens_limits_hold_and_every_possible_job_starts_once() {
    let terms_of = |tenant: u64| Terms {
        weight: 1 + tenant as u32,
        memory: (tenant == 1).then_some(Size::Percent(50.0)),
        max_gpus: (tenant < 3).then_some(2 + tenant as u32),
    };
    for seed in 0..150 {
        let mut random = Random(seed);
        let sizes = Vec::from_iter((0..1 + random.below(4)).map(|_| 1 + random.below(4) as u32));
        let mut pool = Pool::new(&sizes);
        let mut granted = Vec::new();
        for round in 0.. {
            let tenant = random.below(5);
            let gib = random.below(2) * (1 + random.below(80));
            let new =
                Submission { terms: terms_of(tenant), ..job(&tenant.to_string(), 1 + random.below(4) as u32, gib) };
            if round < 100 && new.is_possible(&pool.fleet) {
                pool.submit(new);
            }
            pool.advance(Duration::from_secs(random.below(1800)));
            granted.extend(pool.decide());
            // Grants are taken up late, and some are refused by their server.
            match random.below(5) {
                0 => {}
                1 => {
                    for (ticket, _) in granted.drain(..) {
                        pool.queue.put_back(&pool.waiting[&ticket].tenant, ticket);
                    }
                }
                _ => granted.drain(..).for_each(|(ticket, place)| pool.start(ticket, place)),
            }
            for tenant in 0..3 {
                assert!(Some(pool.fleet.gpus_of(&tenant.to_string())) <= terms_of(tenant).max_gpus, "seed {seed}");
            }
            let cards = Vec::from_iter(pool.fleet.servers().flat_map(|(_, status)| &status.cards));
            assert!(cards.iter().all(|card| card.tenants.get("1") <= Some(&(40 * GIB))), "seed {seed}");
            if let Some(&ticket) = pool.running.keys().nth(random.below(3) as usize) {
                pool.finish(ticket);
            }
            if round >= 100 && pool.waiting.is_empty() {
                break;
            }
            assert!(round < 5000, "seed {seed}: {} jobs never start", pool.waiting.len());
        }
        assert!(pool.queue.is_empty());
    }
}
