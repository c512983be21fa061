//! Asynchronous copies, which here finish at once, and the barriers in memory that count them.

use super::access::{drop_hints, state_space};
use super::body::Body;
use super::lex::Operand;
use super::line::{Line, U32};
use super::{Error, Result, invalid};
use crate::program::*;

/// A barrier's word holds, from the bottom: arrivals still due, arrivals in a phase, bytes still due; and the phase.
const FIELD_BITS: u32 = 21;
const PHASE_SHIFT: u32 = 63;

fn advance(word: u64, arrivals: u64, leavers: u64, more_bytes: u64) -> u64 {
    let field = |index: u32, change: u64| (word >> (index * FIELD_BITS)).wrapping_add(change) % (1 << FIELD_BITS);
    let (due, expected, bytes) =
        (field(0, arrivals.wrapping_neg()), field(1, leavers.wrapping_neg()), field(2, more_bytes));
    let completes = due == 0 && bytes == 0;
    let phase = word >> PHASE_SHIFT ^ u64::from(completes);
    phase << PHASE_SHIFT | bytes << (2 * FIELD_BITS) | expected << FIELD_BITS | if completes { expected } else { due }
}

fn change(body: &mut Body, at: Address, to: Reg, amount: Src, update: Update) {
    body.emit(Op::Atomic { at, bytes: 8, update, to, from: [amount; 2] });
}

fn count_bytes(body: &mut Body, at: Address, bytes: Src) {
    change(body, at, SINK, bytes, Box::new(|word, bytes, _| advance(word, 0, 0, bytes.wrapping_neg())));
}

pub fn barrier<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    drop_hints(line);
    line.modifiers.retain(|it| !["b64", "noComplete"].contains(it));
    let (space, action) = (state_space(line), line.take(Some).ok_or(Error::Lacking)?);
    let has_result = !matches!(line.operand(0)?, Operand::Address(_));
    let to = if has_result { body.destination(line.operand(0)?)? } else { SINK };
    let at = body.address(line.operand(has_result.into()).or(Err(Error::Lacking))?, space)?;
    let amount = body.source(line.operands.get(1 + usize::from(has_result)).unwrap_or(&Operand::Integer(1)), U32)?;
    match action {
        "init" => change(body, at, to, amount, Box::new(|_, count, _| U32.extend(count) * (1 + (1 << FIELD_BITS)))),
        "inval" => {}
        "expect_tx" => change(body, at, to, amount, Box::new(|word, bytes, _| advance(word, 0, 0, bytes))),
        "complete_tx" => count_bytes(body, at, amount),
        "arrive" | "arrive_drop" => {
            let (in_bytes, leaves) = (line.flag("expect_tx"), u64::from(action == "arrive_drop"));
            let update = move |word, amount, _| {
                if in_bytes {
                    advance(word, 1, leaves, amount)
                } else {
                    advance(word, amount, leaves.wrapping_mul(amount), 0)
                }
            };
            change(body, at, to, amount, Box::new(update));
        }
        "test_wait" | "try_wait" => {
            let (word, shift) = (body.temporary(), if line.flag("parity") { 0 } else { PHASE_SHIFT });
            body.emit(Op::Load { at, bytes: 8, signed: false, to: [word].into(), polls: true });
            body.assign(to, &[Src::Reg(word), amount], alu(move |word, old, _, _| word >> PHASE_SHIFT ^ old >> shift));
        }
        _ => return Err(Error::Lacking),
    }
    Ok(())
}

pub fn copy<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    if !line.flag("async") || line.choice(&["tensor", "reduce", "prefetch", "multicast::cluster"]).is_some() {
        return Err(Error::Lacking);
    }
    let is_bulk = line.flag("bulk");
    line.modifiers.retain(|it| !["read", "bulk_group", "b64"].contains(it));
    if line.choice(&["commit_group", "wait_group", "wait_all"]).is_some() {
        return Ok(());
    }
    drop_hints(line);
    let spaces = [state_space(line), state_space(line)];
    let to = body.address(line.operand(0)?, spaces[0])?;
    if line.flag("mbarrier") && line.flag("arrive") {
        // Otherwise it adds an arrival to those due, and at once takes it away again.
        if line.flag("noinc") {
            change(body, to, SINK, Src::Reg(FRAME), Box::new(|word, _, _| advance(word, 1, 0, 0)));
        }
        return Ok(());
    }
    let (from, len) = (body.address(line.operand(1)?, spaces[1])?, body.source(line.operand(2)?, U32)?);
    if is_bulk {
        body.emit(Op::Copy { to, from, piece_bytes: 16, len, valid: len });
        if line.flag("mbarrier::complete_tx::bytes") {
            body.address(line.operand(3)?, StateSpace::Shared).map(|at| count_bytes(body, at, len))?;
        }
        return Ok(());
    }
    let &Operand::Integer(bytes @ (4 | 8 | 16)) = line.operand(2)? else { return invalid("bad size for 'cp.async'") };
    let last = line.operands.get(3).unwrap_or(&line.operands[2]);
    let mut valid = body.source(last, U32)?;
    if body.is_predicate(last) {
        valid = body.compute(&[valid], alu(move |ignore, _, _, _| if ignore & 1 == 1 { 0 } else { bytes as u64 }));
    }
    body.emit(Op::Copy { to, from, piece_bytes: bytes as usize, len, valid });
    Ok(())
}
