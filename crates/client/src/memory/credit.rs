//! The credit from which all of a device's memory is paid.
//!
//! The server grants credit ahead. So an allocation seldom waits, and yet reports out-of-memory itself.

use outboard_protocol::calls;

use crate::errors::Outcome;
use crate::process::context::Context;
use crate::process::device::Device;
use crate::queue::send::HasQueue;
use crate::stats::WaitCost;
use crate::transport::session::{Session, Ticket};

/// The page of NVIDIA's GPUs, and the granularity of the virtual memory calls.
pub const GRANULE_BYTES: u64 = 2 << 20;

/// The credit for one device.
pub struct Credit {
    /// What has been granted and not spent.
    pub bytes: u64,
    device: &'static Device,
    /// How much is kept at hand.
    slack_bytes: u64,
    /// A request for more, whose reply has not been taken.
    refill: Option<Ticket>,
    /// Whether the server granted less than was last wanted.
    is_short: bool,
}

/// The credit for each device, by its ordinal.
#[derive(Default)]
pub struct Credits(Vec<Credit>);

/// The client's lock, held, with access to the [`Credits`].
pub trait HasCredits: HasQueue {
    /// Returns the credits.
    fn credits(&mut self) -> &mut Credits;
}

impl Credits {
    /// Adds the next device, whose heap has chunks of up to `chunk_bytes`.
    pub fn add_device(&mut self, device: &'static Device, chunk_bytes: u64) {
        let slack_bytes = (device.info.memory_bytes / 32).clamp(2 * chunk_bytes, 1 << 30);
        self.0.push(Credit { bytes: 0, device, slack_bytes, refill: None, is_short: false });
    }

    /// Returns a device's credit.
    pub fn of(&mut self, device: &Device) -> &mut Credit {
        &mut self.0[device.ordinal as usize]
    }

    /// Whether some device of a session is nearly full, so that the driver may find no room even for code.
    pub fn is_short(&self, session: &Session) -> bool {
        self.0.iter().any(|credit| credit.is_short && credit.device.session.number == session.number)
    }
}

/// Adds the price of memory that the worker has been told to release. A large surplus goes back to the server.
pub fn refund(lock: &mut impl HasCredits, device: &Device, bytes: u64) -> Outcome {
    let credit = lock.credits().of(device);
    credit.bytes += bytes;
    if credit.bytes <= 2 * credit.slack_bytes {
        return Ok(());
    }
    credit.is_short = false;
    let surplus_bytes = credit.bytes - credit.slack_bytes;
    give_back(lock, device, surplus_bytes)
}

/// As [`refund`], for memory that the driver allocated by itself and has freed.
pub fn refund_fixed(lock: &mut impl HasCredits, context: &Context, bytes: u64) -> Outcome {
    lock.queue().send(context.target(), calls::Charge { device: context.device.index, bytes: -(bytes as i64) })?;
    refund(lock, context.device, bytes)
}

/// Returns unspent credit to the server.
pub fn give_back(lock: &mut impl HasCredits, device: &Device, bytes: u64) -> Outcome {
    lock.credits().of(device).bytes -= bytes;
    lock.queue().send(device.session.target(), calls::ReturnCredit { device: device.index, bytes })?;
    Ok(())
}

/// Asks for more credit if it is running low, without waiting for the answer.
pub fn refill(lock: &mut impl HasCredits, device: &Device) -> Outcome {
    if lock.credits().of(device).refill.is_some_and(|refill| refill.is_answered()) {
        collect_refill(lock, device, WaitCost::NoRoundTrip)?;
    }
    let credit = lock.credits().of(device);
    if credit.refill.is_some() || credit.bytes >= credit.slack_bytes {
        return Ok(());
    }
    let request = calls::AskCredit { device: device.index, need_bytes: GRANULE_BYTES, want_bytes: credit.slack_bytes };
    let call = lock.queue().send(device.session.target().replying(), request)?;
    lock.credits().of(device).refill = Some(call);
    Ok(())
}

/// Waits for the answer to a [`refill`], if one is under way. Returns whether that brought any credit.
///
/// `cost` is that of the wait, if the answer has not come. It is no round trip if the caller has just made one.
pub fn collect_refill(lock: &mut impl HasCredits, device: &Device, cost: WaitCost) -> Outcome<bool> {
    let Some(call) = lock.credits().of(device).refill.take() else { return Ok(false) };
    let cost = if call.is_answered() { WaitCost::NoRoundTrip } else { cost };
    let granted_bytes = lock.unlocked(|| call.reply(cost))?.into_answer::<calls::AskCredit>()?.granted_bytes;
    let credit = lock.credits().of(device);
    credit.bytes += granted_bytes;
    credit.is_short = granted_bytes < credit.slack_bytes;
    Ok(granted_bytes > 0)
}

/// Asks the server to bring the credit up to `bytes`. Returns whether the credit has grown at all.
pub fn ask_for(lock: &mut impl HasCredits, device: &Device, bytes: u64) -> Outcome<bool> {
    if collect_refill(lock, device, WaitCost::RoundTrip)? {
        return Ok(true);
    }
    let credit = lock.credits().of(device);
    let need_bytes = bytes.saturating_sub(credit.bytes).max(1);
    let want_bytes = need_bytes.saturating_add(credit.slack_bytes);
    let request = calls::AskCredit { device: device.index, need_bytes, want_bytes };
    let granted_bytes = lock.ask(device.session.target(), request)?.granted_bytes;
    let credit = lock.credits().of(device);
    credit.bytes += granted_bytes;
    credit.is_short = granted_bytes < want_bytes;
    Ok(granted_bytes > 0)
}
