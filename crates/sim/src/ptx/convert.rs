//! Decodes `mov` and `cvt`.

use super::body::Body;
use super::float::FloatModifiers;
use super::line::{Line, Type, U32, U64};
use super::{Error, Result, supported};
use crate::number::{F32, F64, Rounding, TF32, TF32_SHIFT, Unrounded};
use crate::program::{Src, alu};

/// Decodes `mov`, which also packs two or four parts into a register, and unpacks them.
pub fn mov<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = line.take_type()?;
    if ty.bits == 128 {
        return mov_128(body, line);
    }
    let to = line.elements(0)?;
    let from = line.elements(1)?;
    let part_count = to.len().max(from.len()).max(1);
    let part = Type { bits: ty.bits / part_count as u32, ..U32 };
    match (to, from) {
        ([to], [from]) => {
            let to = body.destination(to)?;
            let from = body.source(from, ty)?;
            body.emit_move(to, from);
        }
        ([to], [_, _] | [_, _, _, _]) if part.bits >= 8 => {
            let to = body.destination(to)?;
            let from = body.source_list(from, part)?;
            // The first part goes in the lowest bits.
            let pack = move |parts: &[u64]| {
                parts.iter().rev().fold(0, |packed, value| packed << part.bits | (value & part.mask()))
            };
            body.emit_alu(to, &from, alu(move |a, b, c, d| pack(&[a, b, c, d][..part_count])));
        }
        ([_, _] | [_, _, _, _], [from]) => {
            let from = body.source(from, ty)?;
            for (to, index) in to.iter().zip(0..) {
                let to = body.destination(to)?;
                body.emit_alu(to, &[from], alu(move |a, _, _, _| a >> (index * part.bits)));
            }
        }
        _ => return Err(Error::Unsupported),
    }
    Ok(())
}

/// Decodes a move of 128 bits, each end of which is one wide register or two of 64 bits.
fn mov_128<'a>(body: &mut Body<'_, 'a>, line: &Line<'a>) -> Result<()> {
    let to = match line.elements(0)? {
        [low, high] => [body.destination(low)?, body.destination(high)?],
        _ => body.halves(line.operand(0)?)?,
    };
    let from = match line.elements(1)? {
        [low, high] => [body.source(low, U64)?, body.source(high, U64)?],
        _ => body.halves(line.operand(1)?)?.map(Src::Reg),
    };
    body.emit_move(to[0], from[0]);
    body.emit_move(to[1], from[1]);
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

/// Decodes `cvt`.
pub fn cvt<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let to = line.take_type()?;
    let from = line.take_type()?;
    supported(to.bits <= 64 && from.bits <= 64)?;
    if to.bits <= 16 && line.take_flag("pack") && line.take_flag("sat") {
        // Two saturated values go in the low bits. With `.b32`, a third operand gives the bits above them.
        let narrow = move |value| to.saturate(from.integer(value)) & to.mask();
        let count = if line.take_flag("b32") { 3 } else { 2 };
        let pack = alu(move |a, b, c, _| (c << to.bits | narrow(a)) << to.bits | narrow(b));
        return body.emit_simple(line, count, from, pack);
    }
    let integer_rounding = line.take_integer_rounding();
    let saturates = line.has("sat");
    let modifiers = FloatModifiers::take(line);
    let reading = modifiers.for_conversion_of(from);
    let writing = modifiers.for_conversion_of(to);
    let compute = match (to.format(), from.format()) {
        (None, None) if saturates => alu(move |a, _, _, _| to.saturate(from.integer(a))),
        (None, None) => alu(move |a, _, _, _| to.extend(from.extend(a))),
        (None, Some(format)) => {
            let rounding = integer_rounding.ok_or(Error::Unsupported)?;
            // NaN gives zero, except that it gives the top bit alone if either type has 64 bits.
            let result_of_nan = if format == F64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
            alu(move |a, _, _, _| match reading.read(format, a) {
                value if value.is_nan() => result_of_nan,
                value => to.saturate(round_to_integer(value, rounding) as i128),
            })
        }
        // The processor does the commonest conversion itself.
        (Some(F32), None) if modifiers.are_default() && from.bits < 64 => {
            alu(move |a, _, _, _| (from.extend(a) as i64 as f32).to_bits().into())
        }
        (Some(format), None) => alu(move |a, _, _, _| {
            let value = if saturates { from.integer(a).clamp(0, 1) } else { from.integer(a) };
            format.encode_integer(value, modifiers.rounding)
        }),
        (Some(target), Some(source)) => {
            let shift = if target == TF32 { TF32_SHIFT } else { 0 };
            let convert = move |bits| {
                let value = reading.read(source, bits);
                let value = integer_rounding.map_or(value, |rounding| round_to_integer(value, rounding));
                writing.write(target, Unrounded::exact(value)) << shift
            };
            match (to.is_packed, from.is_packed) {
                (false, _) => alu(move |a, _, _, _| convert(a)),
                (true, true) => alu(move |a, _, _, _| convert(a >> from.bits) << to.bits | convert(a)),
                (true, false) => {
                    return body.emit_simple(line, 2, from, alu(move |a, b, _, _| convert(a) << to.bits | convert(b)));
                }
            }
        }
    };
    body.emit_simple(line, 1, from, compute)
}
