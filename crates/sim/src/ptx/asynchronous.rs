//! Decodes `cp.async`, whose copies here finish at once, and `mbarrier`, the barriers in memory that count such copies.

use super::access::{ignore_hints, take_state_space};
use super::body::Body;
use super::lex::Operand;
use super::line::{Line, U32};
use super::{Error, Result, invalid, supported};
use crate::program::*;

// An mbarrier is one word. From the bottom it has three fields: the arrivals that this phase still needs, the arrivals
// that each phase needs, and the bytes that this phase still needs. The top bit is the phase's parity.
const FIELD_BITS: u32 = 21;
const PHASE_SHIFT: u32 = 63;

/// A change to an mbarrier.
#[derive(Default)]
struct Change {
    arrivals: u64,
    /// How many fewer arrivals later phases need.
    dropped_arrivals: u64,
    /// How many more bytes this phase needs. Bytes that have come are added as a negative number.
    expected_bytes: u64,
}

impl Change {
    /// Returns an mbarrier's word after this change, which may complete the phase and start the next.
    fn apply(self, word: u64) -> u64 {
        let field = |index: u32, addend: u64| (word >> (index * FIELD_BITS)).wrapping_add(addend) % (1 << FIELD_BITS);
        let mut pending_arrivals = field(0, self.arrivals.wrapping_neg());
        let arrivals_per_phase = field(1, self.dropped_arrivals.wrapping_neg());
        let pending_bytes = field(2, self.expected_bytes);
        let mut phase = word >> PHASE_SHIFT;
        if pending_arrivals == 0 && pending_bytes == 0 {
            phase ^= 1;
            pending_arrivals = arrivals_per_phase;
        }
        phase << PHASE_SHIFT | pending_bytes << (2 * FIELD_BITS) | arrivals_per_phase << FIELD_BITS | pending_arrivals
    }
}

/// Emits an atomic change to an mbarrier. `change` makes it from the value of `amount`, and `to` gets the old word.
fn emit_change(
    body: &mut Body,
    at: Address,
    to: Reg,
    amount: Src,
    change: impl Fn(u64) -> Change + Send + Sync + 'static,
) {
    let update = Box::new(move |word, amount, _| change(amount).apply(word));
    body.emit(Op::Atomic { at, element_bytes: 8, update, to, from: [amount, UNUSED] });
}

/// Emits the change that tells an mbarrier that some bytes have come.
fn emit_completed_bytes(body: &mut Body, at: Address, len_bytes: Src) {
    emit_change(body, at, SINK, len_bytes, |bytes| Change {
        expected_bytes: bytes.wrapping_neg(),
        ..Change::default()
    });
}

/// Decodes `mbarrier`.
pub fn mbarrier<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    ignore_hints(line);
    line.ignore(&["b64", "noComplete"]);
    let space = take_state_space(line);
    let action = line.take_first().ok_or(Error::Unsupported)?;
    let has_result = !matches!(line.operand(0)?, Operand::Address(_));
    let to = if has_result { body.destination(line.operand(0)?)? } else { SINK };
    let address_index = usize::from(has_result);
    let at = body.address(line.operands.get(address_index).ok_or(Error::Unsupported)?, space)?;
    let amount = body.source(line.operands.get(address_index + 1).unwrap_or(&Operand::Integer(1)), U32)?;
    match action {
        "init" => {
            let update = Box::new(|_, count, _| U32.extend(count) + (U32.extend(count) << FIELD_BITS));
            body.emit(Op::Atomic { at, element_bytes: 8, update, to, from: [amount, UNUSED] });
        }
        "inval" => {}
        "expect_tx" => emit_change(body, at, to, amount, |bytes| Change { expected_bytes: bytes, ..Change::default() }),
        "complete_tx" => emit_completed_bytes(body, at, amount),
        "arrive" | "arrive_drop" => {
            let amount_is_bytes = line.take_flag("expect_tx");
            let drops = action == "arrive_drop";
            emit_change(body, at, to, amount, move |amount| {
                let arrivals = if amount_is_bytes { 1 } else { amount };
                Change {
                    arrivals,
                    dropped_arrivals: if drops { arrivals } else { 0 },
                    expected_bytes: if amount_is_bytes { amount } else { 0 },
                }
            });
        }
        "test_wait" | "try_wait" => {
            // The operand is a phase's parity, or an older word. The phase is complete if the parity differs from it.
            let shift = if line.take_flag("parity") { 0 } else { PHASE_SHIFT };
            let word = body.temporary();
            body.emit(Op::Load(Load { at, element_bytes: 8, is_signed: false, to: [word].into(), may_poll: true }));
            let differs = alu(move |word, waited_for, _, _| (word >> PHASE_SHIFT) ^ (waited_for >> shift));
            body.emit_alu(to, &[Src::Reg(word), amount], differs);
        }
        _ => return Err(Error::Unsupported),
    }
    Ok(())
}

/// Decodes `cp.async` and `cp.async.bulk`.
pub fn copy<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    supported(line.take_flag("async"))?;
    supported(!["tensor", "reduce", "prefetch", "multicast::cluster"].iter().any(|form| line.has(form)))?;
    let is_bulk = line.take_flag("bulk");
    line.ignore(&["read", "bulk_group", "b64"]);
    // Every copy has finished already, so there is nothing to wait for.
    if line.take_one_of(&["commit_group", "wait_group", "wait_all"]).is_some() {
        return Ok(());
    }
    ignore_hints(line);
    let to_space = take_state_space(line);
    let from_space = take_state_space(line);
    let to = body.address(line.operand(0)?, to_space)?;
    if line.take_flag("mbarrier") && line.take_flag("arrive") {
        // Without `.noinc`, the instruction adds a pending arrival and then makes it, which changes nothing.
        if line.take_flag("noinc") {
            emit_change(body, to, SINK, UNUSED, |_| Change { arrivals: 1, ..Change::default() });
        }
        return Ok(());
    }
    let from = body.address(line.operand(1)?, from_space)?;
    let len_bytes = body.source(line.operand(2)?, U32)?;
    if is_bulk {
        body.emit(Op::Copy(Box::new(AsyncCopy { to, from, piece_bytes: 16, len_bytes, source_bytes: len_bytes })));
        if line.take_flag("mbarrier::complete_tx::bytes") {
            let barrier = body.address(line.operand(3)?, StateSpace::Shared)?;
            emit_completed_bytes(body, barrier, len_bytes);
        }
        return Ok(());
    }
    let &Operand::Integer(size @ (4 | 8 | 16)) = line.operand(2)? else { return invalid("bad size for 'cp.async'") };
    // A fourth operand is the number of bytes to read, or a predicate that says to read none.
    let mut source_bytes = len_bytes;
    if let Some(operand) = line.operands.get(3) {
        source_bytes = body.source(operand, U32)?;
        if body.names_predicate(operand) {
            let unless_ignored = alu(move |ignores, _, _, _| if ignores & 1 == 1 { 0 } else { size as u64 });
            source_bytes = body.compute(&[source_bytes], unless_ignored);
        }
    }
    body.emit(Op::Copy(Box::new(AsyncCopy { to, from, piece_bytes: size as usize, len_bytes, source_bytes })));
    Ok(())
}
