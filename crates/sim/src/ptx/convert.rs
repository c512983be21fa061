//! Moves, conversions, comparisons and selections.

use std::cmp::Ordering;

use super::body::Body;
use super::float::Finish;
use super::lex::Operand;
use super::line::{Line, SINGLE, Type, U32, U64};
use super::{Error, Result};
use crate::number::{Exact, F32, F64, Rounding, TF32};
use crate::program::{Alu, SINK, Src, alu};

pub fn mov<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = line.ty()?;
    let (to, from) = (line.elements(0)?, line.elements(1)?);
    if ty.bits == 128 {
        let to = match to {
            [low, high] => [body.destination(low)?, body.destination(high)?],
            _ => body.halves(line.operand(0)?)?,
        };
        let from = match from {
            [low, high] => [body.source(low, U64)?, body.source(high, U64)?],
            _ => body.halves(line.operand(1)?)?.map(Src::Reg),
        };
        to.into_iter().zip(from).for_each(|(to, from)| body.copy(to, from));
        return Ok(());
    }
    let part = Type { bits: ty.bits / to.len().max(from.len()).max(1) as u32, ..U32 };
    match (to, from) {
        ([to], [from]) => {
            let (to, from) = (body.destination(to)?, body.source(from, ty)?);
            body.copy(to, from);
        }
        ([to], [_, _] | [_, _, _, _]) if part.bits >= 8 => {
            let (to, count) = (body.destination(to)?, from.len());
            let from = from.iter().map(|it| body.source(it, part)).collect::<Result<Vec<_>>>()?;
            let pack = move |parts: &[u64]| parts.iter().rev().fold(0, |all, it| all << part.bits | it & part.mask());
            body.assign(to, &from, alu(move |a, b, c, d| pack(&[a, b, c, d][..count])));
        }
        ([_, _] | [_, _, _, _], [from]) => {
            let from = body.source(from, ty)?;
            for (to, index) in to.iter().zip(0..) {
                let to = body.destination(to)?;
                body.assign(to, &[from], alu(move |a, _, _, _| a >> (index * part.bits)));
            }
        }
        _ => return Err(Error::Lacking),
    }
    Ok(())
}

fn round_to_integer(value: f64, rounding: Rounding) -> f64 {
    match rounding {
        Rounding::Nearest => value.round_ties_even(),
        Rounding::NearestAway => value.round(),
        Rounding::Zero => value.trunc(),
        Rounding::Down => value.floor(),
        Rounding::Up => value.ceil(),
    }
}

pub fn cvt<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let (to, from) = (line.ty()?, line.ty()?);
    if to.bits > 64 || from.bits > 64 {
        return Err(Error::Lacking);
    }
    if to.bits <= 16 && line.flag("pack") && line.flag("sat") {
        let part = move |value| to.saturate(from.integer(value)) & to.mask();
        let count = 2 + usize::from(line.flag("b32"));
        return body.simple(line, count, from, alu(move |a, b, c, _| (c << to.bits | part(a)) << to.bits | part(b)));
    }
    let whole = line.rounding("i");
    let saturate = line.modifiers.contains(&"sat");
    let finish = Finish::take(line);
    // Here flushing applies to single precision alone.
    let [reading, writing] = [from, to].map(|ty| {
        let mut finish = finish;
        finish.flush &= ty.format() == Some(F32);
        finish
    });
    let f = match (to.format(), from.format()) {
        (None, None) if saturate => alu(move |a, _, _, _| to.saturate(from.integer(a))),
        (None, None) => alu(move |a, _, _, _| to.extend(from.extend(a))),
        (None, Some(format)) => {
            let rounding = whole.ok_or(Error::Lacking)?;
            // NaN gives zero, except that where 64 bits are involved it gives the top bit alone.
            let nan = if format == F64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
            alu(move |a, _, _, _| match reading.read(format, a) {
                value if value.is_nan() => nan,
                value => to.saturate(round_to_integer(value, rounding) as i128),
            })
        }
        (Some(F32), None) if finish.is_plain() && from.bits < 64 => {
            alu(move |a, _, _, _| (from.extend(a) as i64 as f32).to_bits().into())
        }
        (Some(format), None) => alu(move |a, _, _, _| {
            let value = if saturate { from.integer(a).clamp(0, 1) } else { from.integer(a) };
            format.encode_scaled(value < 0, value.unsigned_abs() as u64, 0, finish.rounding)
        }),
        (Some(target), Some(source)) => {
            let element = move |a| {
                let value = reading.read(source, a);
                let value = whole.map_or(value, |rounding| round_to_integer(value, rounding));
                writing.write(target, Exact(value, 0.0)) << if target == TF32 { 13 } else { 0 }
            };
            if to.packed && !from.packed {
                return body.simple(line, 2, from, alu(move |a, b, _, _| element(a) << to.bits | element(b)));
            }
            alu(move |a, _, _, _| element(a) | if to.packed { element(a >> from.bits) << to.bits } else { 0 })
        }
    };
    body.simple(line, 1, from, f)
}

pub fn select<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = line.ty()?;
    let (test, f) = match (line.opcode, line.take(Type::parse)) {
        ("selp", None) => (U32, alu(|a, b, c, _| if c & 1 == 1 { a } else { b })),
        ("slct", Some(SINGLE)) => {
            let finish = Finish::take(line);
            (SINGLE, alu(move |a, b, c, _| if finish.read(F32, c) >= 0.0 { a } else { b }))
        }
        ("slct", Some(_)) => (U32, alu(|a, b, c, _| if c as i32 >= 0 { a } else { b })),
        _ => return Err(Error::Lacking),
    };
    let to = body.destination(line.operand(0)?)?;
    let mut source = |index, ty| body.source(line.operand(index)?, ty);
    let from = [source(1, ty)?, source(2, ty)?, source(3, test)?];
    body.assign(to, &from, f);
    Ok(())
}

/// The outcomes for which a comparison holds. From the lowest bit: less, equal, greater, unordered.
pub fn outcomes(comparison: &str) -> Option<u64> {
    Some(match comparison {
        "lt" | "lo" => 0b0001,
        "eq" => 0b0010,
        "le" | "ls" => 0b0011,
        "gt" | "hi" => 0b0100,
        "ne" => 0b0101,
        "ge" | "hs" => 0b0110,
        "num" => 0b0111,
        "nan" => 0b1000,
        other => 0b1000 | outcomes(other.strip_suffix('u')?)?,
    })
}

/// Compares the elements that lie `shift` bits up.
fn comparison(ty: Type, outcomes: u64, finish: Finish, shift: u32) -> Alu {
    let holds = move |order: Option<Ordering>| outcomes >> order.map_or(3, |order| order as i32 + 1);
    let (mask, sign) = (ty.mask(), u64::from(ty.is_signed()) << (ty.bits - 1));
    match ty.format() {
        None => alu(move |a, b, _, _| holds(Some((a & mask ^ sign).cmp(&(b & mask ^ sign))))),
        Some(format) => {
            alu(move |a, b, _, _| holds(finish.read(format, a >> shift).partial_cmp(&finish.read(format, b >> shift))))
        }
    }
}

pub fn compare<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let result = if line.opcode == "set" { Some(line.ty()?) } else { None };
    let (ty, outcomes) = (line.ty()?, line.take(outcomes).ok_or(Error::Lacking)?);
    if ty.bits > 64 || ty.packed && ty.format().is_none() {
        return Err(Error::Lacking);
    }
    let finish = Finish::take(line);
    let join = line.take(|name| match name {
        "and" => Some((|a, b| a & b) as fn(u64, u64) -> u64),
        "or" => Some(|a, b| a | b),
        "xor" => Some(|a, b| a ^ b),
        _ => None,
    });
    if result.is_none() && join.is_none() && !matches!(line.operand(0)?, Operand::Pair(..)) {
        return body.simple(line, 2, ty, comparison(ty, outcomes, finish, 0));
    }
    let to = body.destinations(line.operand(0)?)?;
    let from = body.sources(line, 2 + usize::from(join.is_some()), ty)?;
    // The second answer is about the upper elements if there are any, and otherwise the opposite of the first.
    let second = if ty.packed { (outcomes, ty.bits) } else { (!outcomes, 0) };
    let answers = [(outcomes, 0), second].map(|(outcomes, shift)| {
        let answer = body.compute(&from, comparison(ty, outcomes, finish, shift));
        join.map_or(answer, |join| body.compute(&[answer, from[2]], alu(move |a, b, _, _| join(a, b))))
    });
    if let Some(result) = result {
        let yes = result.format().map_or(if ty.packed { 0xFFFF } else { u64::MAX }, |format| format.nearest(1.0));
        let upper = if ty.packed { yes << 16 } else { 0 };
        body.assign(to[0], &answers, alu(move |a, b, _, _| ((a & 1) * yes) | ((b & 1) * upper)));
    } else {
        // A result that is also the guard is written last.
        let order = if body.guard.is_some_and(|(guard, _)| guard == to[0]) { [1, 0] } else { [0, 1] };
        order.into_iter().filter(|&index| to[index] != SINK).for_each(|index| body.copy(to[index], answers[index]));
    }
    Ok(())
}
