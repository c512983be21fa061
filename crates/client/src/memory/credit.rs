//! The credit from which all of a device's memory is paid. The server grants it ahead, so an allocation seldom waits,
//! and yet reports out-of-memory itself.

use super::GRANULE_BYTES;
use crate::client::answer_to;
use crate::prelude::*;
use crate::session::Fence;

pub struct Credit {
    pub session: &'static Session,
    /// The device's number in its session.
    pub index: u32,
    pub bytes: u64,
    /// How much is kept at hand.
    slack_bytes: u64,
    refill: Option<Ticket>,
    /// Whether the server granted less than was last wanted.
    is_short: bool,
}

impl Credit {
    pub fn new(session: &'static Session, index: u32, slack_bytes: u64) -> Credit {
        Credit { session, index, bytes: 0, slack_bytes, refill: None, is_short: false }
    }

    fn receive(&mut self, granted_bytes: u64) -> bool {
        self.bytes += granted_bytes;
        self.is_short = granted_bytes < self.slack_bytes;
        granted_bytes > 0
    }
}

/// Whether a call that finds no memory may wait for the GPU to finish with some.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    MayWait,
    MustNotWait,
}

impl Client {
    fn credit(&mut self, ordinal: CUdevice) -> Outcome<&mut Credit> {
        self.heap(ordinal).map(|heap| &mut heap.credit)
    }

    /// Whether some device of a session is nearly full, so that the driver may find no room even for code.
    pub fn is_short_of_memory(&self, session: &Session) -> bool {
        self.memory.heaps.iter().any(|heap| heap.credit.is_short && heap.credit.session.number == session.number)
    }

    /// Takes one step towards a credit of `bytes`, or reports out-of-memory if none is left.
    pub fn raise_credit(&mut self, ordinal: CUdevice, bytes: u64, patience: Patience) -> Outcome {
        if self.earn(ordinal, bytes)? { Ok(()) } else { self.reclaim(ordinal, patience) }
    }

    /// The last resort before out-of-memory, which it reports if it finds nothing.
    pub(super) fn reclaim(&mut self, ordinal: CUdevice, patience: Patience) -> Outcome {
        let mut found = self.run_due_cleanups()? || self.trim_heap(ordinal, 0)? || self.trim_graph_memory(ordinal)?;
        if !found && patience == Patience::MayWait {
            found = self.await_freed()? || self.await_cleanups()? || self.await_graph_memory(ordinal)?;
        }
        if found { Ok(()) } else { Err(CUDA_ERROR_OUT_OF_MEMORY) }
    }

    /// Takes credit for memory outside the heap.
    pub fn spend(&mut self, ordinal: CUdevice, bytes: u64) -> Outcome {
        while self.credit(ordinal)?.bytes < bytes {
            self.raise_credit(ordinal, bytes, Patience::MayWait)?;
        }
        self.credit(ordinal)?.bytes -= bytes;
        Ok(())
    }

    /// For memory that the worker has been told to release.
    pub fn refund(&mut self, ordinal: CUdevice, bytes: u64) -> Outcome {
        let credit = self.credit(ordinal)?;
        credit.bytes += bytes;
        if credit.bytes <= 2 * credit.slack_bytes {
            return Ok(());
        }
        credit.is_short = false;
        let surplus_bytes = credit.bytes - credit.slack_bytes;
        self.return_credit(ordinal, surplus_bytes)
    }

    fn return_credit(&mut self, ordinal: CUdevice, bytes: u64) -> Outcome {
        let credit = self.credit(ordinal)?;
        credit.bytes -= bytes;
        let (target, device) = (credit.session.target(), credit.index);
        self.send(target, &calls::ReturnCredit { device, bytes }.into(), &[])
    }

    /// Comes before a call for which the driver takes memory by itself, since the credit may count on that memory.
    pub fn leave_room_for_driver(&mut self, ordinal: CUdevice) -> Outcome {
        self.collect_refill(ordinal, true)?;
        self.trim_heap(ordinal, 0)?;
        let bytes = self.credit(ordinal)?.bytes;
        self.return_credit(ordinal, bytes)
    }

    /// Pays for memory that the driver allocates itself. That cannot be swapped, so the server may refuse what the
    /// credit covers.
    pub fn pay_for_fixed(&mut self, context: &'static Context, bytes: u64) -> Outcome {
        let request = calls::Charge { device: context.device()?.index, bytes: bytes as i64 };
        self.spend(context.ordinal, bytes)?;
        self.ask(context.target(), request).inspect_err(|_| _ = self.refund(context.ordinal, bytes))
    }

    pub fn refund_fixed(&mut self, context: &'static Context, bytes: u64) -> Outcome {
        self.send(
            context.target(),
            &calls::Charge { device: context.device()?.index, bytes: -(bytes as i64) }.into(),
            &[],
        )?;
        self.refund(context.ordinal, bytes)
    }

    /// Asks for more credit if it is running low, without waiting for the answer.
    pub fn refill_credit(&mut self, ordinal: CUdevice) -> Outcome {
        if self.credit(ordinal)?.refill.is_some_and(|refill| refill.is_answered()) {
            self.collect_refill(ordinal, false)?;
        }
        let credit = self.credit(ordinal)?;
        if credit.refill.is_none() && credit.bytes < credit.slack_bytes {
            let request =
                calls::AskCredit { device: credit.index, need_bytes: GRANULE_BYTES, want_bytes: credit.slack_bytes };
            let target = credit.session.target().replying();
            let ticket = self.post(target, &request.into(), &[], Fence::Plain)?;
            self.credit(ordinal)?.refill = Some(ticket);
        }
        Ok(())
    }

    /// Returns whether that brought any credit. With `waits`, the caller has not just waited for another reply.
    pub fn collect_refill(&mut self, ordinal: CUdevice, waits: bool) -> Outcome<bool> {
        let Some(ticket) = self.credit(ordinal)?.refill.take() else { return Ok(false) };
        let reply = self.unlocked(|| ticket.reply_costing(waits && !ticket.is_answered()))?;
        let granted_bytes = reply.result.and_then(|()| answer_to::<calls::AskCredit>(&reply.answer))?.granted_bytes;
        Ok(self.credit(ordinal)?.receive(granted_bytes))
    }

    /// Tries to bring the credit up to `bytes`. Returns whether it is worth looking again.
    pub fn earn(&mut self, ordinal: CUdevice, bytes: u64) -> Outcome<bool> {
        if self.collect_refill(ordinal, true)? {
            return Ok(true);
        }
        let credit = self.credit(ordinal)?;
        let need_bytes = bytes.saturating_sub(credit.bytes).max(1);
        let want_bytes = need_bytes.saturating_add(credit.slack_bytes);
        let request = calls::AskCredit { device: credit.index, need_bytes, want_bytes };
        let target = credit.session.target();
        let granted_bytes = self.ask(target, request)?.granted_bytes;
        let credit = self.credit(ordinal)?;
        let any = credit.receive(granted_bytes);
        credit.is_short = granted_bytes < want_bytes;
        Ok(any)
    }
}
