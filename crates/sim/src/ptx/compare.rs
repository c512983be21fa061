//! Decodes comparisons and selections. A predicate is the lowest bit of its register.

use std::cmp::Ordering;

use super::body::Body;
use super::float::FloatModifiers;
use super::lex::Operand;
use super::line::{FLOAT32, Line, Type, U32};
use super::{Error, Result, supported};
use crate::number::F32;
use crate::program::{Alu, SINK, alu};

/// A comparison such as `.le`: the set of outcomes for which it holds.
#[derive(Clone, Copy)]
pub struct Comparison(u64);

impl Comparison {
    const LESS: u64 = 0b0001;
    const EQUAL: u64 = 0b0010;
    const GREATER: u64 = 0b0100;
    const UNORDERED: u64 = 0b1000;

    /// Returns the comparison that a modifier names.
    pub fn parse(modifier: &str) -> Option<Comparison> {
        Some(Comparison(match modifier {
            "lt" | "lo" => Self::LESS,
            "eq" => Self::EQUAL,
            "le" | "ls" => Self::LESS | Self::EQUAL,
            "gt" | "hi" => Self::GREATER,
            "ne" => Self::LESS | Self::GREATER,
            "ge" | "hs" => Self::GREATER | Self::EQUAL,
            "num" => Self::LESS | Self::EQUAL | Self::GREATER,
            "nan" => Self::UNORDERED,
            other => Self::UNORDERED | Comparison::parse(other.strip_suffix('u')?)?.0,
        }))
    }

    fn negated(self) -> Comparison {
        Comparison(!self.0)
    }

    /// Returns 1 if the comparison holds for an outcome, and otherwise 0. No order means that an operand is NaN.
    pub fn test(self, order: Option<Ordering>) -> u64 {
        let bit = order.map_or(3, |order| order as i32 + 1);
        (self.0 >> bit) & 1
    }

    /// Returns the code that compares two operands. For a packed type, it compares the elements `shift` bits up.
    fn code(self, ty: Type, modifiers: FloatModifiers, shift: u32) -> Alu {
        let Some(format) = ty.format() else {
            // Flipping the sign bit makes signed integers compare as unsigned ones do.
            let mask = ty.mask();
            let sign_bit = u64::from(ty.is_signed()) << (ty.bits - 1);
            let key = move |value: u64| (value & mask) ^ sign_bit;
            return alu(move |a, b, _, _| self.test(Some(key(a).cmp(&key(b)))));
        };
        let number = move |bits: u64| modifiers.read(format, bits >> shift);
        alu(move |a, b, _, _| self.test(number(a).partial_cmp(&number(b))))
    }
}

/// Decodes `selp` and `slct`.
pub fn select<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = line.take_type()?;
    let (selector_type, compute) = match (line.opcode, line.take(Type::parse)) {
        ("selp", None) => (U32, alu(|a, b, c, _| if c & 1 == 1 { a } else { b })),
        ("slct", Some(FLOAT32)) => {
            let modifiers = FloatModifiers::take(line);
            (FLOAT32, alu(move |a, b, c, _| if modifiers.read(F32, c) >= 0.0 { a } else { b }))
        }
        ("slct", Some(_)) => (U32, alu(|a, b, c, _| if c as i32 >= 0 { a } else { b })),
        _ => return Err(Error::Unsupported),
    };
    let to = body.destination(line.operand(0)?)?;
    let mut source = |index, ty| body.source(line.operand(index)?, ty);
    let from = [source(1, ty)?, source(2, ty)?, source(3, selector_type)?];
    body.emit_alu(to, &from, compute);
    Ok(())
}

/// Returns the operation by which a comparison's result is joined with another predicate.
fn parse_join(modifier: &str) -> Option<fn(u64, u64) -> u64> {
    match modifier {
        "and" => Some(|a, b| a & b),
        "or" => Some(|a, b| a | b),
        "xor" => Some(|a, b| a ^ b),
        _ => None,
    }
}

/// Decodes `setp`, which gives one or two predicates, and `set`, which gives a number.
pub fn compare<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let result_type = if line.opcode == "set" { Some(line.take_type()?) } else { None };
    let ty = line.take_type()?;
    let comparison = line.take(Comparison::parse).ok_or(Error::Unsupported)?;
    supported(ty.bits <= 64 && (!ty.is_packed || ty.format().is_some()))?;
    let modifiers = FloatModifiers::take(line);
    let join = line.take(parse_join);
    // The common form is a single instruction.
    if result_type.is_none() && join.is_none() && !matches!(line.operand(0)?, Operand::Pair(..)) {
        return body.emit_simple(line, 2, ty, comparison.code(ty, modifiers, 0));
    }
    let to = body.destination_pair(line.operand(0)?)?;
    let from = body.sources(line, if join.is_some() { 3 } else { 2 }, ty)?;
    let mut predicate = |comparison: Comparison, shift| {
        let compared = body.compute(&from, comparison.code(ty, modifiers, shift));
        match join {
            Some(join) => body.compute(&[compared, from[2]], alu(move |a, b, _, _| join(a, b))),
            None => compared,
        }
    };
    let first = predicate(comparison, 0);
    // The second predicate is about the upper elements if there are any, and otherwise from the opposite comparison.
    let second = if ty.is_packed { predicate(comparison, ty.bits) } else { predicate(comparison.negated(), 0) };
    if let Some(result_type) = result_type {
        let if_true = match result_type.format() {
            Some(format) => format.nearest(1.0),
            None if ty.is_packed => 0xFFFF,
            None => u64::MAX,
        };
        let if_upper_true = if ty.is_packed { if_true << 16 } else { 0 };
        body.emit_alu(to[0], &[first, second], alu(move |a, b, _, _| ((a & 1) * if_true) | ((b & 1) * if_upper_true)));
        return Ok(());
    }
    let mut moves = [(to[0], first), (to[1], second)];
    // Both moves are guarded, so a result that is also the guard must be written last.
    if body.guard.is_some_and(|guard| guard.predicate == to[0]) {
        moves.reverse();
    }
    for (to, from) in moves {
        if to != SINK {
            body.emit_move(to, from);
        }
    }
    Ok(())
}
