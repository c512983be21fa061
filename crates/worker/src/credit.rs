//! What a session has been granted of each device, what it has spent, and how much of that is on the card.

pub mod overhead;

use outboard_abi::cuda::*;
use outboard_protocol::calls;
use outboard_protocol::calls::{Available, CreditGrant};
use outboard_protocol::supervisor::Usage;

use crate::id::Id;
use crate::memory::{Memory, Physical, Piece};
use crate::worker::{Outcome, Worker};

/// Left free on the card for what the driver allocates on its own: code, stacks and graphs.
const HEADROOM_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Presence {
    #[default]
    Absent,
    /// The server has agreed to a context.
    Claimed,
    Made,
}

#[derive(Clone, Default)]
pub struct Account {
    granted_bytes: u64,
    spent_bytes: u64,
    /// Of what is spent: what is off the card, what is on its way back, and what can never leave.
    pub away_bytes: u64,
    pub arriving_bytes: u64,
    fixed_bytes: u64,
    short_bytes: u64,
    context: Presence,
    context_bytes: u64,
    /// Some of the credit counts on memory that others must first give up.
    borrows: bool,
    pub exportable: bool,
    /// The device itself, and those that can reach its memory.
    pub reached_by: Vec<u32>,
}

impl Account {
    pub fn new(context_bytes: u64) -> Account {
        Account { context_bytes, ..Account::default() }
    }

    fn with_context(&self, from: Presence) -> u64 {
        self.spent_bytes + if self.context >= from { self.context_bytes } else { 0 }
    }
}

impl Memory {
    pub fn resident_bytes(&self, device: u32) -> u64 {
        self.accounts.get(device as usize).map_or(0, |it| it.with_context(Presence::Made) - it.away_bytes)
    }

    /// What the session needs of the card with `more_bytes` spent, unless its credit does not cover them.
    pub fn need_with(&self, device: u32, more_bytes: u64) -> Option<u64> {
        let account = self.accounts.get(device as usize)?;
        (more_bytes <= account.granted_bytes - account.spent_bytes)
            .then(|| account.with_context(Presence::Claimed) + more_bytes)
    }

    pub fn usage(&self, device: u32, asked_bytes: u64) -> Usage {
        let account = &self.accounts[device as usize];
        Usage {
            used_bytes: account.spent_bytes,
            swapped_bytes: account.away_bytes + account.arriving_bytes,
            resident_bytes: self.resident_bytes(device),
            need_bytes: account.with_context(Presence::Claimed) + asked_bytes,
            short_bytes: account.short_bytes,
        }
    }

    pub fn arrived(&mut self, device: u32, bytes: u64) {
        self.accounts[device as usize].arriving_bytes -= bytes;
    }

    /// Asks for some more than is lacking, since whatever took it may go on growing.
    pub fn note_shortage(&mut self, device: u32, bytes: u64) {
        let account = &mut self.accounts[device as usize];
        account.short_bytes = if bytes == 0 { 0 } else { bytes + account.context_bytes / 4 };
    }

    pub fn admit_context(&mut self, device: u32) -> Outcome {
        let account = self.account(device)?;
        if account.context == Presence::Absent {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        account.context = Presence::Made;
        Ok(())
    }
}

impl Worker {
    pub fn context_on(&self, device: u32) -> Option<Id> {
        self.contexts.iter().filter(|(_, context)| context.device == device).map(|(id, _)| *id).min_by_key(|id| id.0)
    }

    /// The card's free and total memory, if there is a context to ask with.
    fn measure_card(&mut self, device: u32) -> Outcome<Option<(u64, u64)>> {
        let Some(context) = self.context_on(device) else { return Ok(None) };
        self.enter(context)?;
        let mut total = 0;
        let free: usize = made!(self.driver, cuMemGetInfo_v2(_, &raw mut total))?;
        Ok(Some((free as u64, total as u64)))
    }

    /// What the card really has left for this session's new credit, if others give up `evictable_bytes`. Programs
    /// outside the pool may have taken some of what the server counts on.
    fn room_on_card(&mut self, device: u32, evictable_bytes: u64) -> Outcome<u64> {
        let Some((free, total)) = self.measure_card(device)? else { return Ok(u64::MAX) };
        let account = self.memory.account(device)?;
        let owed_bytes = account.granted_bytes - account.spent_bytes + account.away_bytes;
        Ok(free.saturating_add(evictable_bytes).saturating_sub(HEADROOM_BYTES.min(total / 256) + owed_bytes))
    }

    /// Whether a crowded card lacks `bytes` that the allowance covers. If so, the scheduler is told.
    pub fn is_short(&mut self, device: u32, bytes: u64) -> bool {
        let Some(account) = self.memory.accounts.get(device as usize) else { return false };
        let doubtful =
            (account.borrows || self.gate.terms.ready_bytes > 0) && self.memory.need_with(device, bytes).is_some();
        let measured = doubtful.then(|| self.measure_card(device).ok().flatten()).flatten();
        let short_bytes = measured.map_or(0, |(free, _)| bytes.saturating_sub(free));
        self.memory.note_shortage(device, short_bytes);
        short_bytes > 0
    }

    pub fn ask_credit(&mut self, device: u32, need_bytes: u64, want_bytes: u64) -> Outcome {
        self.memory.account(device)?;
        let mut room = self.room_on_card(device, 0)?;
        let borrows = room < need_bytes;
        if borrows {
            let evictable_bytes = self.supervisor.evictable_memory(device as usize);
            room = self.room_on_card(device, evictable_bytes)?;
        }
        let granted = match need_bytes <= room {
            true => self.supervisor.request_memory(device as usize, need_bytes, want_bytes.clamp(need_bytes, room)),
            false => 0,
        };
        self.gate.refresh();
        let account = self.memory.account(device)?;
        account.granted_bytes += granted;
        account.borrows |= borrows && granted > 0;
        self.answer::<calls::AskCredit>(CreditGrant { granted_bytes: granted })
    }

    pub fn return_credit(&mut self, device: u32, bytes: u64) -> Outcome {
        let account = self.memory.account(device)?;
        let bytes = bytes.min(account.granted_bytes - account.spent_bytes);
        account.granted_bytes -= bytes;
        self.supervisor.return_memory(device as usize, bytes);
        Ok(())
    }

    pub fn available_memory(&mut self, device: u32) -> Outcome {
        self.memory.account(device)?;
        // The program may ask NVML next, which must agree with this answer.
        self.report_usage(device);
        let evictable_bytes = self.supervisor.evictable_memory(device as usize);
        let bytes = self.room_on_card(device, evictable_bytes)?.min(self.supervisor.available_memory(device as usize));
        self.answer::<calls::AvailableMemory>(Available { bytes })
    }

    pub fn charge(&mut self, device: u32, bytes: i64) -> Outcome {
        let account = self.memory.account(device)?;
        let spent = account.spent_bytes.checked_add_signed(bytes).filter(|spent| *spent <= account.granted_bytes);
        account.spent_bytes = spent.ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(())
    }

    /// Asks the server for room for a context, unless there is one. Without it, creating the context fails.
    pub fn claim_context(&mut self, device: u32) {
        if self.memory.account(device).is_ok_and(|account| account.context == Presence::Absent) {
            let _ = self.change_fixed(device, 0);
        }
    }

    pub fn change_fixed(&mut self, device: u32, bytes: i64) -> Outcome {
        let account = self.memory.account(device)?;
        let fixed_bytes = account.fixed_bytes.checked_add_signed(bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if !self.supervisor.fix_memory(device as usize, fixed_bytes) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        account.fixed_bytes = fixed_bytes;
        if account.context == Presence::Absent {
            account.context = Presence::Claimed;
        }
        self.gate.refresh();
        Ok(())
    }

    /// Counts memory that the driver allocates itself, and that therefore cannot be swapped.
    pub fn charge_fixed(&mut self, device: u32, bytes: i64) -> Outcome {
        self.change_fixed(device, bytes)?;
        self.charge(device, bytes).inspect_err(|_| _ = self.change_fixed(device, bytes.saturating_neg()))
    }

    /// Keeps a piece on the card until it is freed, since another process is to map it.
    pub fn fix(&mut self, piece: Piece) -> Outcome<Physical> {
        let mut physical = self.memory.physical(piece)?;
        if let Some(device) = physical.payer().filter(|_| !physical.fixed) {
            self.change_fixed(device, physical.len_bytes as i64)?;
            physical.fixed = true;
            self.memory.pieces.insert(piece, physical);
        }
        Ok(physical)
    }
}
