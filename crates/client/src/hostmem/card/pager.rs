//! The thread that fetches a block of managed memory when the program touches it.
//!
//! The touching thread may hold any lock of the client's but three: the scratch, a table of mirrors and a link's
//! sender. So the pager takes only those.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{BLOCK_LEN, CardMessage};
use parking_lot::RwLock;

use crate::errors::{self, Outcome};
use crate::hostmem::table::SessionMirrors;
use crate::stats::{self, WaitCost};
use crate::sys::os;
use crate::sys::paging::{PAGING, Paging, Scratch};
use crate::threads;

/// While a thread waits for a block, the pager looks this often whether the block can still come.
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// How long the pager itself polls for a single block, which saves waking the thread that receives.
const POLL_FOR: Duration = Duration::from_micros(300);
/// How often [`prefetch`] looks whether its blocks have come.
const LOOK_EVERY: Duration = Duration::from_micros(200);
/// How many fetches [`prefetch`] has under way.
const FETCHES_AHEAD: usize = 2;

/// The sessions that have had a paged mirror.
static SESSIONS: RwLock<Vec<SessionMirrors>> = RwLock::new(Vec::new());

/// Has the pager serve a session. This starts the pager if need be.
pub fn serve(paging: &'static Paging, mirrors: SessionMirrors) -> Outcome {
    static STARTED: OnceLock<Outcome> = OnceLock::new();
    (*STARTED.get_or_init(|| threads::spawn("outboard-pager", move || run(paging))))?;
    let is_known = SESSIONS.read().iter().any(|known| known.session.number == mirrors.session.number);
    if !is_known {
        SESSIONS.write().push(mirrors);
    }
    Ok(())
}

/// A block that some thread is waiting for.
struct Awaited {
    mirrors: SessionMirrors,
    block: u64,
}

fn run(paging: &'static Paging) {
    stats::set_current_call("page fault");
    let mut awaited = Vec::<Awaited>::new();
    loop {
        if let Some(block) = paging.next_fault((!awaited.is_empty()).then_some(CHECK_EVERY)) {
            let is_owner = |mirrors: &&SessionMirrors| mirrors.table.lock().find_card_mirror(block).is_some();
            let owner = SESSIONS.read().iter().find(is_owner).copied();
            if let Some(mirrors) = owner {
                handle_fault(paging, mirrors, block);
                awaited.push(Awaited { mirrors, block });
            } else {
                // The memory has been freed, and the thread is to find that out.
                paging.wake(&(block..block + BLOCK_LEN));
            }
        }
        awaited.retain(|Awaited { mirrors, block }| match is_coming(*mirrors, &(*block..block + BLOCK_LEN)) {
            Ok(is_coming) => is_coming,
            // The thread can neither go on nor be given an error.
            Err(error) => os::end_process(format_args!(
                "the program needs managed memory that was lost with the GPU at {} ({}), and has to end",
                mirrors.session.server(),
                errors::name_of(error)
            )),
        });
    }
}

fn handle_fault(paging: &Paging, mirrors: SessionMirrors, block: u64) {
    let blocks = block..block + BLOCK_LEN;
    let scratch = paging.scratch.lock();
    let mut table = mirrors.table.lock();
    let Some((mirror, _)) = table.find_card_mirror(block) else { return paging.wake(&blocks) };
    if mirror.shadows.contains_key(&block) {
        mirror.fill_holes(block);
        return paging.wake(&blocks);
    }
    let Some(paged) = &mut mirror.paged else { return };
    let Some(wanted) = paged.residence.plan_fetch(block, &mirror.range) else { return };
    paged.requested.insert(wanted.clone());
    table.note_fetch_start();
    drop(table);
    let start = Instant::now();
    let is_single = wanted == blocks;
    // A link that has ended is noticed by the pager's next check.
    let _ = mirrors.session.send_card_message(&CardMessage::Fetch(wanted), &[]);
    drop(scratch);
    if is_single {
        mirrors.session.poll_until(POLL_FOR, || is_coming(mirrors, &blocks) != Ok(true));
    }
    stats::count_wait(start.elapsed(), WaitCost::RoundTrip);
}

/// Whether some blocks of a range in one mirror are still on their way. An error means that they will never come.
fn is_coming(mirrors: SessionMirrors, range: &Range<u64>) -> Outcome<bool> {
    let mut table = mirrors.table.lock();
    let paged = table.find_card_mirror(range.start).and_then(|(mirror, _)| mirror.paged.as_ref());
    let Some(paged) = paged.filter(|paged| paged.requested.overlaps(range)) else { return Ok(false) };
    paged.loss.map_or(mirrors.session.check(), Err)?;
    Ok(true)
}

/// Fetches all absent blocks of a range in one mirror, and waits for them.
pub fn prefetch(mirrors: SessionMirrors, range: &Range<u64>) -> Outcome {
    let Some(paging) = PAGING.as_ref() else { return Ok(()) };
    fetch_with(mirrors, range, |rest| ask_for_first_absent(&paging.scratch.lock(), mirrors, rest))
}

/// As [`prefetch`], for a caller that holds the scratch, so that no block is given up again meanwhile.
pub fn fetch_all(scratch: &Scratch, mirrors: SessionMirrors, range: &Range<u64>) -> Outcome {
    fetch_with(mirrors, range, |rest| ask_for_first_absent(scratch, mirrors, rest))
}

fn fetch_with(
    mirrors: SessionMirrors,
    range: &Range<u64>,
    ask: impl Fn(&Range<u64>) -> Outcome<Option<Range<u64>>>,
) -> Outcome {
    let mut asked = Vec::new();
    let mut next = range.start;
    while next < range.end {
        let Some(wanted) = ask(&(next..range.end))? else { break };
        next = wanted.end;
        asked.push(wanted);
        if let Some(oldest) = asked.len().checked_sub(FETCHES_AHEAD) {
            wait_for(mirrors, &asked[oldest])?;
        }
    }
    wait_for(mirrors, range)
}

fn ask_for_first_absent(_: &Scratch, mirrors: SessionMirrors, range: &Range<u64>) -> Outcome<Option<Range<u64>>> {
    let mut table = mirrors.table.lock();
    let (mirror, _) = table.find_card_mirror(range.start).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let inside = range.start..range.end.min(mirror.range.end);
    let Some(paged) = mirror.paged.as_mut().filter(|paged| paged.is_registered) else { return Ok(None) };
    let Some(wanted) = paged.residence.take_first_absent(&inside) else { return Ok(None) };
    paged.requested.insert(wanted.clone());
    table.note_fetch_start();
    drop(table);
    mirrors.session.send_card_message(&CardMessage::Fetch(wanted.clone()), &[])?;
    Ok(Some(wanted))
}

fn wait_for(mirrors: SessionMirrors, range: &Range<u64>) -> Outcome {
    while is_coming(mirrors, range)? {
        std::thread::sleep(LOOK_EVERY);
    }
    Ok(())
}
