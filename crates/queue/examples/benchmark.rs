//! Measures the head's decisions on modelled servers: the time of a pass over a long queue, and a lab's week with and
//! without the queue. `docs/queue.md` has the results.

#[path = "../tests/decisions/model.rs"]
mod model;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use model::{CARD_BYTES, Pool, Random, job};
use outboard_queue::{Submission, Terms};

const MINUTE: Duration = Duration::from_secs(60);
const WEEK_MINUTES: u64 = 7 * 24 * 60;
const LAB: [u32; 3] = [4, 4, 4];

fn main() {
    time_passes();
    println!("\nA lab's week: 12 people, 3 servers of 4 GPUs, seeds 1 to 10. Times are in minutes.");
    println!(
        "{:16} {:>6} {:>12} {:>12} {:>12} {:>24}",
        "", "jobs", "mean delay", "median", "95%", "GPU-hours idle in need"
    );
    for (name, simulate) in [("plain run", week_of_plain_runs as fn(&[Work]) -> Outcome), ("queue", week_with_queue)] {
        let weeks = Vec::from_iter((1..=10).map(|seed| simulate(&trace(seed))));
        let mut delays = Vec::from_iter(weeks.iter().flat_map(|week| week.delays.iter().copied()));
        delays.sort_unstable();
        let count = delays.len();
        let mean = delays.iter().sum::<u64>() / count as u64;
        let idle_hours = weeks.iter().map(|week| week.idle_minutes).sum::<u64>() / 60 / weeks.len() as u64;
        let (median, high) = (delays[count / 2], delays[count * 95 / 100]);
        println!("{name:16} {:>6} {mean:>12} {median:>12} {high:>12} {idle_hours:>24}", count / weeks.len());
    }
}

/// Ends one job at a time in a full pool, and times the pass that gives its GPUs away.
fn time_passes() {
    let mut random = Random(1);
    let mut pool = Pool::new(&[8; 1000]);
    let new_job = |random: &mut Random| {
        let tenant = random.below(200);
        let terms =
            Terms { weight: 1 + tenant as u32 % 3, max_gpus: tenant.is_multiple_of(4).then_some(32), memory: None };
        let gpus = [1, 1, 1, 2, 4, 8][random.below(6) as usize];
        Submission { terms, ..job(&format!("person{tenant}"), gpus, random.below(2) * (1 + random.below(80))) }
    };
    let mut times = Vec::new();
    let mut placed = 0;
    // The first rounds fill the pool.
    for round in 0..520 {
        while pool.waiting.len() < 10_000 {
            pool.submit(new_job(&mut random));
        }
        pool.advance(Duration::from_secs(1));
        let start = Instant::now();
        let granted = pool.decide();
        if round >= 20 {
            times.push(start.elapsed());
            placed += granted.len();
        }
        granted.into_iter().for_each(|(ticket, place)| pool.start(ticket, place));
        let ending = pool.running.keys().nth(random.below(pool.running.len() as u64) as usize);
        pool.finish(*ending.expect("the pool is not empty"));
    }
    times.sort_unstable();
    println!(
        "1,000 servers of 8 GPUs, 10,000 waiting jobs of 200 tenants: {} passes placed {placed} jobs",
        times.len()
    );
    let [median, high, most] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    println!("one pass: median {median:.2?}, 99% {high:.2?}, longest {most:.2?}");
}

/// One job of a trace. It keeps its GPUs busy, so it asks the queue to have them to itself.
struct Work {
    arrival: u64,
    minutes: u64,
    tenant: u64,
    gpus: u32,
    bytes: u64,
}

/// How a week went.
#[derive(Default)]
struct Outcome {
    /// For each job, how much later it ended than it would have with the pool to itself.
    delays: Vec<u64>,
    /// The time for which GPUs were idle while a job was waiting or taking turns.
    idle_minutes: u64,
}

/// Returns a week's jobs, which arrive in the working hours of five days.
fn trace(seed: u64) -> Vec<Work> {
    let mut random = Random(seed);
    let mut jobs = Vec::new();
    for arrival in (0..WEEK_MINUTES).filter(|minute| minute / 1440 < 5 && (9 * 60..19 * 60).contains(&(minute % 1440)))
    {
        if random.below(10) == 0 {
            let longest = [30, 30, 30, 240, 240, 900][random.below(6) as usize];
            let gpus = [1, 1, 1, 1, 1, 1, 2, 4][random.below(8) as usize];
            let bytes = CARD_BYTES * (10 + random.below(80)) / 100;
            jobs.push(Work { arrival, minutes: 1 + random.below(longest), tenant: random.below(12), gpus, bytes });
        }
    }
    jobs
}

fn week_with_queue(jobs: &[Work]) -> Outcome {
    let mut pool = Pool::new(&LAB);
    let mut outcome = Outcome::default();
    let mut by_ticket = BTreeMap::new();
    let mut ends = BTreeMap::new();
    for minute in 0.. {
        ends.extract_if(.., |_, end| *end == minute).for_each(|(ticket, _)| pool.finish(ticket));
        for work in jobs.iter().filter(|work| work.arrival == minute) {
            by_ticket.insert(pool.submit(job(&work.tenant.to_string(), work.gpus, 0)), work);
        }
        for ticket in pool.step() {
            outcome.delays.push(minute - by_ticket[&ticket].arrival);
            ends.insert(ticket, minute + by_ticket[&ticket].minutes);
        }
        if outcome.delays.len() == jobs.len() {
            break;
        }
        if !pool.waiting.is_empty() {
            let cards = pool.fleet.servers().flat_map(|(_, status)| &status.cards);
            outcome.idle_minutes += cards.filter(|card| card.jobs == 0).count() as u64;
        }
        pool.advance(MINUTE);
    }
    outcome
}

/// Starts each job at once on the least busy GPUs of one server, as a plain `run` does, and never moves it. Jobs on one
/// GPU get equal parts of its time, and swapping costs nothing.
fn week_of_plain_runs(jobs: &[Work]) -> Outcome {
    let mut outcome = Outcome::default();
    let mut loads: Vec<Vec<(u32, u64)>> = LAB.iter().map(|&size| vec![(0, 0); size as usize]).collect();
    let mut running = Vec::new();
    for minute in 0.. {
        for work in jobs.iter().filter(|work| work.arrival == minute) {
            let best_of = |server: usize| {
                let mut gpus = Vec::from_iter(0..loads[server].len());
                gpus.sort_by_key(|&gpu| loads[server][gpu]);
                gpus.truncate(work.gpus as usize);
                let rivals: u32 = gpus.iter().map(|&gpu| loads[server][gpu].0).sum();
                let bytes: u64 = gpus.iter().map(|&gpu| loads[server][gpu].1).sum();
                (rivals, bytes, server, gpus)
            };
            let (.., server, gpus) = (0..LAB.len()).map(best_of).min().expect("the lab has servers");
            for &gpu in &gpus {
                loads[server][gpu].0 += 1;
                loads[server][gpu].1 += work.bytes;
            }
            running.push((work, server, gpus, work.minutes as f64));
        }
        if loads.iter().flatten().any(|(rivals, _)| *rivals > 1) {
            outcome.idle_minutes += loads.iter().flatten().filter(|(rivals, _)| *rivals == 0).count() as u64;
        }
        for (_, server, gpus, minutes_left) in &mut running {
            *minutes_left -= 1.0 / f64::from(gpus.iter().map(|&gpu| loads[*server][gpu].0).max().unwrap_or(1));
        }
        for (work, server, gpus, _) in running.extract_if(.., |(.., minutes_left)| *minutes_left <= 1e-9) {
            outcome.delays.push(minute + 1 - work.arrival - work.minutes);
            for gpu in gpus {
                loads[server][gpu].0 -= 1;
                loads[server][gpu].1 -= work.bytes;
            }
        }
        if outcome.delays.len() == jobs.len() {
            break;
        }
    }
    outcome
}
