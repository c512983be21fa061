//! The scheduler among model workers, on a clock of milliseconds. Every step checks that no card is overcommitted.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_protocol::control::Class;
use outboard_protocol::supervisor::{Directive, RunState, Status, Usage};
use outboard_sched::*;

const POOL: u64 = 1000;
const CONTEXT: u64 = 20;
const SETTINGS: Settings = Settings { longest_turn: Duration::from_secs(2), deadline: Duration::from_secs(30) };

/// Sizes are in units of which `SPEED` move in a millisecond, in each direction.
#[derive(Default)]
struct Worker {
    gpus: Vec<usize>,
    need: Vec<u64>,
    resident: Vec<u64>,
    /// What it has ever had on the card, and so must restore.
    made: Vec<u64>,
    directive: Directive,
    told: Option<Status>,
    /// Kernels that are yet to start, the milliseconds of each, and what is left of the one that runs.
    kernels: u64,
    kernel_ms: f64,
    running_ms: f64,
    started: u64,
    /// Its kernel cannot end before this peer has started as many.
    peer: Option<u64>,
    served_ms: f64,
    evicted: u64,
    /// It gets one more kernel this often, if that is not 0.
    request_every_ms: u64,
    /// How long it has given way for, and how long it has had work in the driver in this tenth of a second.
    held_ms: u64,
    busy_ms: u8,
    busy_percent: u8,
    /// Until when it counts as having work.
    work_until_ms: u64,
}

const SPEED: u64 = 20;

struct World {
    scheduler: Scheduler,
    workers: BTreeMap<u64, Worker>,
    now_ms: u64,
    ended: Vec<u64>,
    /// Directives on their way, with when they arrive.
    post: Vec<(u64, u64, Directive)>,
    seed: u64,
    /// Whether directives are late, out of order, and sometimes lost.
    rough: bool,
    changed: bool,
}

impl World {
    fn new(gpus: usize) -> World {
        let (workers, ended, post) = Default::default();
        let scheduler = Scheduler::new(vec![POOL; gpus], SETTINGS);
        World { scheduler, workers, now_ms: 0, ended, post, seed: 1, rough: false, changed: false }
    }

    fn random(&mut self, below: u64) -> u64 {
        self.seed = self.seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.seed >> 33) % below
    }

    /// A worker that is busy for ever, with kernels of 5 ms.
    fn add(&mut self, id: u64, tenant: &str, weight: u32, gpus: &[usize], size: u64) -> &mut Worker {
        self.scheduler.open(SessionId(id), tenant, weight, gpus);
        (0..gpus.len()).for_each(|device| self.scheduler.promise(SessionId(id), device, size + CONTEXT + 10, CONTEXT));
        let (need, none) = (vec![size + CONTEXT; gpus.len()], vec![0; gpus.len()]);
        let directive = Directive { allowed_bytes: none.clone(), ..Directive::default() };
        let (gpus, resident, made) = (gpus.into(), none.clone(), none);
        let worker =
            Worker { gpus, need, resident, made, directive, kernels: u64::MAX, kernel_ms: 5.0, ..Worker::default() };
        self.workers.entry(id).or_insert(worker)
    }

    fn add_of_class(&mut self, id: u64, tenant: &str, weight: u32, class: Class, size: u64) -> &mut Worker {
        self.add(id, tenant, weight, &[0], size);
        self.scheduler.set_class(SessionId(id), class);
        self.worker(id)
    }

    fn remove(&mut self, id: u64) {
        self.workers.remove(&id);
        self.scheduler.close(SessionId(id));
        self.changed = true;
    }

    fn worker(&mut self, id: u64) -> &mut Worker {
        self.workers.get_mut(&id).unwrap()
    }

    fn run(&mut self, milliseconds: u64) {
        (0..milliseconds).for_each(|_| self.step());
    }

    fn step(&mut self) {
        self.now_ms += 1;
        let now = Duration::from_millis(self.now_ms);
        for (_, id, directive) in self.post.extract_if(.., |(due, ..)| *due <= self.now_ms) {
            let worker = self.workers.get_mut(&id).filter(|worker| worker.directive.serial < directive.serial);
            worker.into_iter().for_each(|worker| worker.directive = directive.clone());
        }
        let (mut busy, mut taken) = ([0.0; 4], [0; 4]);
        self.workers
            .values()
            .filter(|it| it.running_ms > 0.0)
            .flat_map(|it| &it.gpus)
            .for_each(|gpu| busy[*gpu] += 1.0);
        let started = BTreeMap::from_iter(self.workers.iter().map(|(id, worker)| (*id, worker.started)));
        let running = self.workers.values().filter(|worker| worker.running_ms > 0.0);
        let set_words = Vec::from_iter(running.filter_map(|worker| worker.directive.own_word));
        for (id, worker) in &mut self.workers {
            let gives_way = worker.directive.gives_way_to.iter().any(|word| set_words.contains(word));
            worker.held_ms = if gives_way { worker.held_ms + 1 } else { 0 };
            let blocked = worker.peer.is_some_and(|peer| started[&peer] < worker.started);
            let sharers = worker.gpus.iter().map(|gpu| busy[*gpu]).fold(1.0, f64::max);
            let status = worker.step(self.now_ms, sharers, blocked);
            worker.gpus.iter().zip(&worker.resident).for_each(|(gpu, size)| taken[*gpu] += size);
            if worker.told.replace(status.clone()).is_none_or(|told| told != status) {
                self.scheduler.receive_status(SessionId(*id), &status, now);
                self.changed = true;
            }
        }
        assert!(taken.iter().all(|size| *size <= POOL), "overcommitted at {now:?}, seed {}: {taken:?}", self.seed);
        if !std::mem::take(&mut self.changed) && self.scheduler.next_decision().is_none_or(|next| next > now) {
            return;
        }
        for action in self.scheduler.decide(now) {
            match action {
                Action::Send(..) if self.rough && self.random(100) == 0 => {}
                Action::Send(SessionId(id), directive) => {
                    let due = self.now_ms + if self.rough { self.random(5) } else { 0 };
                    self.post.push((due, id, directive));
                }
                Action::End(SessionId(id)) => (self.ended.push(id), self.remove(id)).1,
            }
        }
    }

    /// How the GPU's time goes to these workers in the next while, in percent.
    fn shares<const N: usize>(&mut self, ids: [u64; N], milliseconds: u64) -> [u64; N] {
        self.workers.values_mut().for_each(|worker| worker.served_ms = 0.0);
        self.run(milliseconds);
        ids.map(|id| (self.workers[&id].served_ms * 100.0 / milliseconds as f64).round() as u64)
    }

    fn time_to_finish(&mut self, id: u64, kernels: u64) -> u64 {
        let start = self.now_ms;
        self.worker(id).kernels = kernels;
        while self.worker(id).wants() {
            assert!(self.now_ms - start < 100_000);
            self.step();
        }
        self.now_ms - start
    }
}

impl Worker {
    fn wants(&self) -> bool {
        self.kernels > 0 || self.running_ms > 0.0
    }

    fn step(&mut self, now_ms: u64, sharers: f64, blocked: bool) -> Status {
        if self.request_every_ms > 0 {
            self.kernels += u64::from(now_ms.is_multiple_of(self.request_every_ms));
            self.work_until_ms = now_ms + 25;
        }
        self.busy_ms += u8::from(self.running_ms > 0.0 && self.directive.own_word.is_some());
        if now_ms.is_multiple_of(100) {
            self.busy_percent = std::mem::take(&mut self.busy_ms);
        }
        if self.running_ms > 0.0 && !blocked {
            self.running_ms -= 1.0 / sharers;
            self.served_ms += 1.0 / sharers;
        }
        for (device, resident) in self.resident.iter_mut().enumerate() {
            let (allowed, made) = (self.directive.allowed_bytes[device], &mut self.made[device]);
            if self.directive.run_state == RunState::Evicting && self.running_ms <= 0.0 && *resident > allowed {
                let size = (*resident - allowed).min(SPEED);
                (*resident, self.evicted) = (*resident - size, self.evicted + size);
            } else if self.directive.run_state != RunState::Evicting && *resident < allowed.min(*made) {
                *resident = (*resident + SPEED).min(allowed).min(*made);
            } else if resident == made && self.kernels > 0 && self.need[device] <= allowed {
                (*resident, *made) = (self.need[device], self.need[device]);
            }
        }
        let open =
            matches!(self.directive.run_state, RunState::Running | RunState::Stepping(_)) && self.resident == self.need;
        let is_held = self.held_ms > 0 && self.held_ms % 1000 < 950;
        if open && !is_held && self.running_ms <= 0.0 && self.kernels > 0 {
            (self.kernels, self.started, self.running_ms) = (self.kernels - 1, self.started + 1, self.kernel_ms);
        }
        let usage = |device: usize| Usage {
            swapped_bytes: self.made[device] - self.resident[device],
            resident_bytes: self.resident[device],
            need_bytes: if self.kernels > 0 { self.need[device] } else { self.made[device] },
            ..Usage::default()
        };
        let (working, devices) =
            (self.running_ms > 0.0 && self.directive.run_state != RunState::Running, (0..self.gpus.len()).map(usage));
        Status {
            serial: self.directive.serial,
            has_work: self.wants() || now_ms < self.work_until_ms,
            busy_percent: self.busy_percent,
            has_work_in_driver: working,
            devices: devices.collect(),
        }
    }
}

#[track_caller]
fn assert_near<const N: usize>(shares: [u64; N], expected: [u64; N]) {
    assert!(shares.iter().zip(expected).all(|(a, b)| a.abs_diff(b) <= 2), "{shares:?} is not near {expected:?}");
}

#[test]
fn a_lone_session_and_equals_that_fit_are_left_in_peace() {
    let mut world = World::new(1);
    world.add(1, "a", 1, &[0], 400);
    assert_eq!(world.shares([1], 1000), [100]);
    assert_eq!(world.scheduler.next_decision(), None);
    world.add(2, "b", 1, &[0], 400);
    assert_eq!(world.shares([1, 2], 10_000), [50, 50]);
    assert!(world.workers.values().all(|worker| worker.directive.serial == 1 && !worker.directive.is_paced));
}

#[test]
fn time_goes_by_weight_to_tenants_and_not_to_processes() {
    for size in [100, 700] {
        let mut world = World::new(1);
        world.add(1, "a", 1, &[0], size);
        world.add(2, "b", 3, &[0], size);
        assert_near(world.shares([1, 2], 120_000), [25, 74]);
        let mut world = World::new(1);
        [(1, "a"), (2, "a"), (3, "b")].into_iter().for_each(|(id, tenant)| _ = world.add(id, tenant, 1, &[0], size));
        assert_near(world.shares([1, 2, 3], 120_000), [25, 25, 49]);
    }
}

#[test]
fn sessions_under_one_mps_are_charged_as_one_process() {
    let mut world = World::new(1);
    for (id, tenant) in [(1, "a"), (2, "a"), (3, "a"), (4, "b")] {
        world.add(id, tenant, 1, &[0], 100);
        world.scheduler.note_mps(SessionId(id));
    }
    // The model's driver knows no MPS, so all get the same only if nobody is paused.
    assert_near(world.shares([1, 2, 3, 4], 60_000), [25, 25, 25, 25]);
}

#[test]
fn switching_overlaps_and_costs_little() {
    let mut world = World::new(1);
    [(1, "a"), (2, "b")].into_iter().for_each(|(id, tenant)| _ = world.add(id, tenant, 1, &[0], 900));
    assert!(world.shares([1, 2], 60_000).iter().sum::<u64>() >= 96);
    let swap_in = world.scheduler.last_swap_in(SessionId(1));
    assert_eq!(swap_in.bytes, 2 * (900 + CONTEXT) - POOL);
    assert!(swap_in.time.as_millis() as u64 <= swap_in.bytes / SPEED + 4, "{swap_in:?}");
}

#[test]
fn idle_sessions_go_first_and_only_as_far_as_needed() {
    let mut world = World::new(1);
    world.add(1, "a", 1, &[0], 400).kernels = 1;
    world.add(2, "b", 1, &[0], 300);
    world.run(1000);
    world.add(3, "c", 1, &[0], 400);
    world.run(5000);
    assert_eq!([1, 2, 3].map(|id| world.worker(id).evicted), [160, 0, 0]);
    assert_eq!([1, 2].map(|id| world.scheduler.state(SessionId(id))), [State::Swapped, State::Running].map(Some));
    world.remove(3);
    world.run(100);
    assert_eq!(world.scheduler.state(SessionId(1)), Some(State::Idle));
}

#[test]
fn a_turn_is_kept_through_short_gaps_and_given_up_when_idle() {
    let mut world = World::new(1);
    world.add(1, "a", 1, &[0], 900).kernels = 1;
    world.run(100);
    world.add(2, "b", 1, &[0], 900);
    world.run(5000);
    world.time_to_finish(1, 1);
    let before = world.worker(1).evicted;
    for _ in 0..10 {
        world.run(30);
        assert!(world.time_to_finish(1, 1) <= 6);
    }
    assert_eq!(world.worker(1).evicted, before);
    world.run(200);
    assert_eq!(world.shares([2], 1000), [100]);
}

#[test]
fn an_interactive_request_does_not_wait_out_the_queue() {
    let mut world = World::new(1);
    world.add(1, "notebook", 1, &[0], 850).kernels = 1;
    (2..7).for_each(|id| _ = world.add(id, &id.to_string(), 1, &[0], 850));
    world.run(30_000);
    for pause_ms in [1000, 1700, 2300, 3100] {
        world.run(pause_ms);
        assert!(world.time_to_finish(1, 1) <= 1200);
    }
}

#[test]
fn ranks_that_wait_for_each_other_take_their_turns_together() {
    let mut world = World::new(2);
    world.add(1, "a", 1, &[0], 700).peer = Some(2);
    let slower = world.add(2, "a", 1, &[1], 700);
    (slower.peer, slower.kernel_ms) = (Some(1), 7.0);
    world.scheduler.join(SessionId(1), SessionId(2));
    world.add(3, "b", 1, &[0], 700);
    world.add(4, "c", 1, &[1], 700);
    let shares = world.shares([2, 3, 4], 100_000);
    assert!(world.ended.is_empty() && shares.iter().all(|share| *share >= 30), "{shares:?}");
}

#[test]
fn an_endless_kernel_is_ended_only_if_others_need_its_memory() {
    let mut world = World::new(1);
    world.add(1, "a", 1, &[0], 600).kernel_ms = f64::INFINITY;
    world.add(2, "b", 9, &[0], 100);
    assert_near(world.shares([2], 60_000), [50]);
    world.add(3, "c", 1, &[0], 600);
    world.run(29_000);
    assert_eq!(world.ended, [0u64; 0]);
    world.run(2000);
    assert_eq!(world.ended, [1]);
    assert_near(world.shares([2, 3], 10_000), [90, 10]);
}

#[test]
fn a_card_that_turns_out_short_has_more_evicted() {
    let mut world = World::new(1);
    world.add(1, "a", 1, &[0], 400).kernels = 1;
    world.add(2, "b", 1, &[0], 400);
    world.run(100);
    let mut status = world.worker(2).told.clone().unwrap();
    status.devices[0].short_bytes = 200;
    world.scheduler.receive_status(SessionId(2), &status, Duration::from_millis(100));
    world.changed = true;
    world.run(150);
    assert_eq!(world.worker(1).evicted, 40);
}

#[test]
fn a_lone_session_of_any_class_is_left_in_peace() {
    for class in [Class::Batch, Class::Normal, Class::Interactive] {
        let mut world = World::new(1);
        world.add_of_class(1, "a", 1, class, 400);
        assert_eq!(world.shares([1], 5000), [100]);
        assert_eq!((world.worker(1).directive.serial, world.scheduler.next_decision()), (1, None));
    }
}

#[test]
fn a_light_interactive_session_always_goes_first_and_is_never_paused() {
    let mut world = World::new(1);
    let server = world.add_of_class(1, "a", 1, Class::Interactive, 100);
    (server.kernels, server.kernel_ms, server.request_every_ms) = (1, 2.0, 20);
    world.add(2, "b", 3, &[0], 100).kernel_ms = 1.0;
    world.run(1000);
    let serials = [1, 2].map(|id| world.worker(id).directive.serial);
    // The model takes a millisecond to notice that a request has ended.
    assert_near(world.shares([1, 2], 60_000), [10, 85]);
    assert_eq!([1, 2].map(|id| world.worker(id).directive.serial), serials);
    let word = world.worker(1).directive.own_word.unwrap();
    assert_eq!(world.worker(2).directive.gives_way_to, [word]);

    world.worker(1).request_every_ms = 0;
    world.run(11_000);
    assert_eq!(world.worker(2).directive.gives_way_to, []);
}

#[test]
fn an_interactive_session_that_never_pauses_gets_its_share_and_no_more() {
    for (size, weight, expected) in [(100, 1, [33, 67]), (100, 2, [50, 50]), (100, 6, [75, 25]), (700, 2, [49, 49])] {
        let mut world = World::new(1);
        world.add_of_class(1, "a", weight, Class::Interactive, size);
        world.add(2, "b", 2, &[0], size);
        assert_near(world.shares([1, 2], 100_000), expected);
    }
}

#[test]
fn batch_sessions_get_little_beside_others_and_share_the_rest_by_weight() {
    for size in [100, 700] {
        let mut world = World::new(1);
        world.add_of_class(1, "a", 100, Class::Batch, size);
        world.add_of_class(2, "b", 300, Class::Batch, size);
        world.add(3, "c", 1, &[0], size);
        world.add(4, "d", 3, &[0], size);
        let [a, b, c, d] = world.shares([1, 2, 3, 4], 200_000);
        assert!(a > 0 && b > 0 && a + b <= 20 && (2 * c..=4 * c).contains(&d), "{:?}", [a, b, c, d]);

        let mut world = World::new(1);
        world.add_of_class(1, "a", 1, Class::Batch, size);
        world.add_of_class(2, "b", 3, Class::Batch, size);
        assert_near(world.shares([1, 2], 120_000), [25, 74]);
    }
}

#[test]
fn sessions_of_one_gang_never_give_way_to_each_other() {
    let mut world = World::new(1);
    world.add_of_class(1, "a", 1, Class::Batch, 100);
    world.add_of_class(2, "a", 1, Class::Interactive, 100);
    world.scheduler.join(SessionId(1), SessionId(2));
    assert_near(world.shares([1, 2], 10_000), [50, 50]);
}

#[test]
fn random_crowds_never_overcommit_starve_or_deadlock() {
    for seed in 0..300 {
        let gpus = 1 + seed as usize % 3;
        let mut world = World { seed, rough: true, ..World::new(gpus) };
        for id in 0..8 {
            let (tenant, first, count) = (world.random(4), world.random(gpus as u64), 1 + world.random(gpus as u64));
            let used = Vec::from_iter((first..first + count).map(|gpu| gpu as usize % gpus));
            let (size, kernels, kernel_ms) =
                (1 + world.random(POOL - 9 * CONTEXT), world.random(100), 1 + world.random(30));
            let worker = world.add(id, &tenant.to_string(), 1 + tenant as u32, &used, size);
            (worker.kernels, worker.kernel_ms) = (if id % 2 == 0 { u64::MAX } else { kernels }, kernel_ms as f64);
            let class = [Class::Batch, Class::Normal, Class::Interactive][world.random(3) as usize];
            world.scheduler.set_class(SessionId(id), if seed < 100 { Class::Normal } else { class });
            let other = world.random(8);
            match world.random(4) {
                0 => world.remove(other.min(id)),
                1 => world.scheduler.join(SessionId(id), SessionId(other)),
                _ => {
                    world.workers.get_mut(&other).into_iter().for_each(|worker| worker.kernels = worker.kernels.max(20))
                }
            }
            let pause_ms = world.random(700);
            world.run(pause_ms);
        }
        // Beside neighbours that never finish, everybody gets on.
        world.workers.values_mut().for_each(|worker| worker.started = 0);
        let give_up_ms = world.now_ms + 60_000;
        while let Some((id, _)) = world.workers.iter().find(|(_, worker)| worker.started < 2 && worker.wants()) {
            assert!(world.now_ms < give_up_ms, "seed {seed}: session {id} starves");
            world.run(100);
        }
        assert_eq!(world.ended, [0u64; 0], "seed {seed}");
    }
}
