//! What a session has been granted of each device, what it has spent, and how much of that is on the card.

use outboard_abi::cuda::*;
use outboard_protocol::supervisor::{Directive, Usage};
use serde::{Deserialize, Serialize};

use crate::connection::ServerChannel;
use crate::driver::{CardMemory, CudaResult, Driver};
use crate::objects::{Contexts, Devices};

/// The most that is left free on a card for what the driver allocates on its own: code, stacks and graphs.
const HEADROOM_BYTES: u64 = 128 << 20;

/// How far a session has got with its first context on a device.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ContextState {
    #[default]
    Absent,
    /// The server has agreed to a context.
    Reserved,
    Created,
}

/// The session's memory on one device.
#[derive(Default)]
struct Account {
    granted_bytes: u64,
    spent_bytes: u64,
    /// The part of what is spent that is off the card.
    swapped_out_bytes: u64,
    /// The part of what is spent that is on the card again, and still being filled.
    arriving_bytes: u64,
    /// The part of what is spent that can never leave the card.
    fixed_bytes: u64,
    /// What the card turned out to lack, although the allowance covers it.
    short_bytes: u64,
    context: ContextState,
    /// What the driver is taken to need for a context.
    context_bytes: u64,
    /// Whether some of the credit counts on memory that other sessions must first give up.
    relies_on_eviction: bool,
}

impl Account {
    fn unspent_bytes(&self) -> u64 {
        self.granted_bytes - self.spent_bytes
    }

    /// Returns what must be on the card for the session to run.
    fn need_bytes(&self) -> u64 {
        match self.context {
            ContextState::Absent => self.spent_bytes,
            ContextState::Reserved | ContextState::Created => self.spent_bytes + self.context_bytes,
        }
    }

    fn resident_bytes(&self) -> u64 {
        let context_bytes = if self.context == ContextState::Created { self.context_bytes } else { 0 };
        self.spent_bytes + context_bytes - self.swapped_out_bytes
    }
}

/// What a session's client counts on having of one device.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Credit {
    /// All that has been granted.
    pub granted_bytes: u64,
    /// The part that pays for what the driver allocates itself.
    pub charged_bytes: u64,
}

/// One account for each of the session's devices.
pub struct Accounts {
    driver: &'static Driver,
    server: ServerChannel,
    accounts: Vec<Account>,
}

impl Accounts {
    /// Starts with no credit.
    pub fn new(driver: &'static Driver, server: ServerChannel, devices: &Devices) -> Accounts {
        let accounts =
            devices.all().iter().map(|device| Account { context_bytes: device.context_bytes, ..Account::default() });
        Accounts { driver, server, accounts: accounts.collect() }
    }

    fn get(&self, device: u32) -> CudaResult<&Account> {
        self.accounts.get(device as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    fn get_mut(&mut self, device: u32) -> CudaResult<&mut Account> {
        self.accounts.get_mut(device as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    /// Returns what the session has on a card, its context included.
    pub fn resident_bytes(&self, device: u32) -> u64 {
        self.get(device).map_or(0, Account::resident_bytes)
    }

    /// Returns what the session would need of a card with `more_bytes` spent, or `None` if it lacks the credit.
    pub fn need_after_spending(&self, device: u32, more_bytes: u64) -> Option<u64> {
        let account = self.get(device).ok()?;
        (more_bytes <= account.unspent_bytes()).then(|| account.need_bytes() + more_bytes)
    }

    /// Whether a directive's allowances cover all that the session needs.
    pub fn is_covered_by(&self, directive: &Directive) -> bool {
        let mut allowances = self.accounts.iter().zip(&directive.allowed_bytes);
        allowances.all(|(account, allowed_bytes)| account.need_bytes() <= *allowed_bytes)
    }

    /// Whether some card has turned out to lack memory that the allowance covers.
    pub fn has_shortage(&self) -> bool {
        self.accounts.iter().any(|account| account.short_bytes > 0)
    }

    /// Returns the session's memory on a device, as the scheduler is told of it.
    pub fn usage(&self, device: u32) -> CudaResult<Usage> {
        let account = self.get(device)?;
        Ok(Usage {
            used_bytes: account.spent_bytes,
            swapped_bytes: account.swapped_out_bytes + account.arriving_bytes,
            resident_bytes: account.resident_bytes(),
            need_bytes: account.need_bytes(),
            short_bytes: account.short_bytes,
        })
    }

    /// Returns the credit on a device, of a session that shares no memory.
    pub fn credit(&self, device: u32) -> Credit {
        let of =
            |account: &Account| Credit { granted_bytes: account.granted_bytes, charged_bytes: account.fixed_bytes };
        self.get(device).map(of).unwrap_or_default()
    }

    /// Asks for credit or gives some back, so that exactly `granted_bytes` are granted.
    pub fn set_grant(&mut self, device: u32, granted_bytes: u64, contexts: &mut Contexts) -> CudaResult {
        let before_bytes = self.get(device)?.granted_bytes;
        match granted_bytes.checked_sub(before_bytes) {
            Some(0) => Ok(()),
            Some(more_bytes) if self.ask_credit(device, more_bytes, more_bytes, contexts)? > 0 => Ok(()),
            Some(_) => Err(CUDA_ERROR_OUT_OF_MEMORY),
            None => self.return_credit(device, before_bytes - granted_bytes),
        }
    }

    /// Spends or gets back credit, so that exactly `charged_bytes` pay for what the driver allocates itself.
    pub fn set_charge(&mut self, device: u32, charged_bytes: u64) -> CudaResult {
        match charged_bytes.wrapping_sub(self.get(device)?.fixed_bytes) as i64 {
            0 => Ok(()),
            more_bytes => self.spend_fixed(device, more_bytes),
        }
    }

    /// Asks the server for more credit. Returns between `need_bytes` and `want_bytes`, or 0.
    pub fn ask_credit(
        &mut self,
        device: u32,
        need_bytes: u64,
        want_bytes: u64,
        contexts: &mut Contexts,
    ) -> CudaResult<u64> {
        self.get(device)?;
        let mut room_bytes = self.room_on_card(device, 0, contexts)?;
        let needs_eviction = room_bytes < need_bytes;
        if needs_eviction {
            let evictable_bytes = self.server.evictable_memory(device);
            room_bytes = self.room_on_card(device, evictable_bytes, contexts)?;
        }
        if room_bytes < need_bytes {
            return Ok(0);
        }
        let granted_bytes = self.server.request_memory(device, need_bytes, want_bytes.clamp(need_bytes, room_bytes));
        let account = self.get_mut(device)?;
        account.granted_bytes += granted_bytes;
        account.relies_on_eviction |= needs_eviction && granted_bytes > 0;
        Ok(granted_bytes)
    }

    /// Gives up to `bytes` of unspent credit back to the server.
    pub fn return_credit(&mut self, device: u32, bytes: u64) -> CudaResult {
        let account = self.get_mut(device)?;
        let bytes = bytes.min(account.unspent_bytes());
        account.granted_bytes -= bytes;
        self.server.return_memory(device, bytes);
        Ok(())
    }

    /// Returns the most credit that [`Accounts::ask_credit`] could get now.
    pub fn available_bytes(&self, device: u32, contexts: &mut Contexts) -> CudaResult<u64> {
        let evictable_bytes = self.server.evictable_memory(device);
        let room_bytes = self.room_on_card(device, evictable_bytes, contexts)?;
        Ok(room_bytes.min(self.server.available_memory(device)))
    }

    /// Returns what a card really has left for new credit, if other sessions give up `evictable_bytes`.
    ///
    /// Programs outside the pool may have taken some of what the server counts on.
    fn room_on_card(&self, device: u32, evictable_bytes: u64, contexts: &mut Contexts) -> CudaResult<u64> {
        let Some(card) = self.measure_card(device, contexts)? else { return Ok(u64::MAX) };
        let account = self.get(device)?;
        let promised_bytes = account.unspent_bytes() + account.swapped_out_bytes;
        let headroom_bytes = HEADROOM_BYTES.min(card.total_bytes / 256);
        Ok(card.free_bytes.saturating_add(evictable_bytes).saturating_sub(headroom_bytes + promised_bytes))
    }

    /// Asks the driver about a card's memory, if the session has a context there to ask with.
    fn measure_card(&self, device: u32, contexts: &mut Contexts) -> CudaResult<Option<CardMemory>> {
        let Some(context) = contexts.first_on(device) else { return Ok(None) };
        contexts.enter(context)?;
        self.driver.card_memory().map(Some)
    }

    /// Finds out how much of `bytes` a crowded card lacks, and keeps that for the next report to the scheduler.
    pub fn measure_shortage(&mut self, device: u32, bytes: u64, directive: &Directive, contexts: &mut Contexts) -> u64 {
        let Ok(account) = self.get(device) else { return 0 };
        let is_crowded = account.relies_on_eviction || directive.ready_bytes > 0;
        let mut short_bytes = 0;
        if is_crowded
            && bytes <= account.unspent_bytes()
            && let Ok(Some(card)) = self.measure_card(device, contexts)
        {
            short_bytes = bytes.saturating_sub(card.free_bytes);
        }
        self.note_shortage(device, short_bytes);
        short_bytes
    }

    /// Keeps what a card lacks for the next report. That report asks for more, as whatever took it may go on growing.
    pub fn note_shortage(&mut self, device: u32, bytes: u64) {
        if let Ok(account) = self.get_mut(device) {
            account.short_bytes = if bytes == 0 { 0 } else { bytes + account.context_bytes / 4 };
        }
    }

    /// Spends credit, or gets it back if `bytes` is negative.
    pub fn spend(&mut self, device: u32, bytes: i64) -> CudaResult {
        let account = self.get_mut(device)?;
        let spent_bytes = account.spent_bytes.checked_add_signed(bytes).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        if spent_bytes > account.granted_bytes {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        account.spent_bytes = spent_bytes;
        Ok(())
    }

    /// As [`Accounts::spend`], for memory that the driver allocates itself, and that therefore cannot be swapped.
    pub fn spend_fixed(&mut self, device: u32, bytes: i64) -> CudaResult {
        self.change_fixed(device, bytes)?;
        let spent = self.spend(device, bytes);
        if spent.is_err() {
            let _ = self.change_fixed(device, bytes.saturating_neg());
        }
        spent
    }

    /// Changes how much can never leave the card, if the server agrees. The server then also agrees to a context.
    pub fn change_fixed(&mut self, device: u32, bytes: i64) -> CudaResult {
        let fixed_bytes = self.get(device)?.fixed_bytes.checked_add_signed(bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if !self.server.fix_memory(device, fixed_bytes) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        let account = self.get_mut(device)?;
        account.fixed_bytes = fixed_bytes;
        if account.context == ContextState::Absent {
            account.context = ContextState::Reserved;
        }
        Ok(())
    }

    /// Asks the server for room for a context, unless it has agreed before. If it refuses, creating the context fails.
    pub fn reserve_context(&mut self, device: u32) {
        if self.get(device).is_ok_and(|account| account.context == ContextState::Absent) {
            let _ = self.change_fixed(device, 0);
        }
    }

    /// Counts a context as being on the card, unless the server has refused room for one.
    pub fn count_context(&mut self, device: u32) -> CudaResult {
        let account = self.get_mut(device)?;
        if account.context == ContextState::Absent {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        account.context = ContextState::Created;
        Ok(())
    }

    /// Counts memory that has left the card.
    pub fn count_swapped_out(&mut self, device: u32, bytes: u64) -> CudaResult {
        self.get_mut(device)?.swapped_out_bytes += bytes;
        Ok(())
    }

    /// Counts memory that has been freed while it was off the card.
    pub fn count_freed_while_out(&mut self, device: u32, bytes: u64) -> CudaResult {
        self.get_mut(device)?.swapped_out_bytes -= bytes;
        Ok(())
    }

    /// Counts memory that is on the card again, and whose contents are on their way.
    pub fn count_arriving(&mut self, device: u32, bytes: u64) -> CudaResult {
        let account = self.get_mut(device)?;
        account.swapped_out_bytes -= bytes;
        account.arriving_bytes += bytes;
        Ok(())
    }

    /// Counts memory whose contents are back.
    pub fn count_arrived(&mut self, device: u32, bytes: u64) -> CudaResult {
        self.get_mut(device)?.arriving_bytes -= bytes;
        Ok(())
    }
}
