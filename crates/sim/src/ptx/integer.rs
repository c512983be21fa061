//! Integer arithmetic and operations on bits.

use super::body::Body;
use super::line::{Line, Type, U32};
use super::{Error, Result};
use crate::program::{CARRY, Src, alu};

fn integer_type(line: &mut Line) -> Result<Type> {
    Some(line.ty()?).filter(|ty| ty.format().is_none() && ty.bits <= 64).ok_or(Error::Lacking)
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits) as u64
}

pub fn arithmetic<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = integer_type(line)?;
    let part = line.choice(&["lo", "hi", "wide"]).unwrap_or("lo");
    if matches!(line.opcode, "addc" | "subc" | "madc") || line.modifiers.contains(&"cc") {
        return with_carry(body, line, ty, part == "hi");
    }
    let narrow = Type { bits: 24, ..ty };
    let product24 = move |a, b, shift: u32| ((narrow.integer(a) * narrow.integer(b)) >> shift) as u64;
    let shift24 = if part == "hi" { 16 } else { 0 };
    let (count, f) = match (line.opcode, part) {
        ("min" | "max", _) => {
            let (is_max, floor) = (line.opcode == "max", if line.flag("relu") { 0 } else { i128::MIN });
            let pick = move |a: i128, b| if is_max { a.max(b) } else { a.min(b) }.max(floor) as u64;
            (2, alu(move |a, b, _, _| ty.each(a, b, 0, |a, b, _| pick(ty.integer(a), ty.integer(b)))))
        }
        ("add", _) if ty.packed => (2, alu(move |a, b, _, _| ty.each(a, b, 0, |a, b, _| a.wrapping_add(b)))),
        _ if ty.packed => return Err(Error::Lacking),
        ("add", _) if line.flag("sat") => (2, alu(move |a, b, _, _| ty.saturate(ty.integer(a) + ty.integer(b)))),
        ("sub", _) if line.flag("sat") => (2, alu(move |a, b, _, _| ty.saturate(ty.integer(a) - ty.integer(b)))),
        ("add", _) => (2, alu(|a, b, _, _| a.wrapping_add(b))),
        ("sub", _) => (2, alu(|a, b, _, _| a.wrapping_sub(b))),
        ("mul", "lo") => (2, alu(|a, b, _, _| a.wrapping_mul(b))),
        ("mul", "hi") => (2, alu(move |a, b, _, _| high_product(ty, a, b))),
        ("mul", _) => (2, alu(move |a, b, _, _| ty.extend(a).wrapping_mul(ty.extend(b)))),
        ("mad", "lo") => (3, alu(|a, b, c, _| a.wrapping_mul(b).wrapping_add(c))),
        ("mad", "hi") => (3, alu(move |a, b, c, _| high_product(ty, a, b).wrapping_add(c))),
        ("mad", _) => (3, alu(move |a, b, c, _| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c))),
        ("mul24", _) => (2, alu(move |a, b, _, _| product24(a, b, shift24))),
        ("mad24", _) => (3, alu(move |a, b, c, _| product24(a, b, shift24).wrapping_add(c))),
        ("div" | "rem", _) => {
            let is_div = line.opcode == "div";
            let divide = move |a, b| match (ty.extend(a), ty.extend(b), ty.is_signed(), is_div) {
                // Dividing by zero is no fault on a GPU.
                (_, 0, ..) => u64::MAX,
                (a, b, true, true) => (a as i64).wrapping_div(b as i64) as u64,
                (a, b, true, false) => (a as i64).wrapping_rem(b as i64) as u64,
                (a, b, false, true) => a / b,
                (a, b, false, false) => a % b,
            };
            (2, alu(move |a, b, _, _| divide(a, b)))
        }
        ("abs", _) => (1, alu(move |a, _, _, _| (ty.extend(a) as i64).unsigned_abs())),
        ("neg", _) => (1, alu(|a, _, _, _| a.wrapping_neg())),
        ("sad", _) => (3, alu(move |a, b, c, _| c.wrapping_add(ty.integer(a).abs_diff(ty.integer(b)) as u64))),
        _ => {
            let terms = if line.opcode == "dp4a" { 4 } else { 2 };
            let (left, right) = (Type { bits: 32 / terms, ..ty }, Type { bits: 8, ..integer_type(line)? });
            let term = move |a: u64, b: u64, i: u32| {
                left.extend(a >> (i * left.bits)).wrapping_mul(right.extend(b >> (shift24 + i * 8)))
            };
            (3, alu(move |a, b, c, _| (0..terms).fold(c, |sum, i| sum.wrapping_add(term(a, b, i)))))
        }
    };
    body.simple(line, count, ty, f)
}

/// The extended-precision forms, which read or write the carry flag.
fn with_carry<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>, ty: Type, high: bool) -> Result<()> {
    let to = body.destination(line.operand(0)?)?;
    let mut from = body.sources(line, if line.opcode.starts_with("mad") { 3 } else { 2 }, ty)?;
    if from.len() == 3 {
        let product = alu(move |a, b, _, _| if high { high_product(ty, a, b) } else { a.wrapping_mul(b) });
        from = vec![body.compute(&from[..2], product), from[2]];
    }
    from.push(if line.opcode.ends_with('c') { Src::Reg(CARRY) } else { body.value(0) });
    let sign = if line.opcode.starts_with("sub") { -1 } else { 1 };
    let total = move |a: u64, b: u64, carry: u64| {
        i128::from(a & ty.mask()) + sign * (i128::from(b & ty.mask()) + i128::from(carry & 1))
    };
    let result = body.compute(&from, alu(move |a, b, c, _| total(a, b, c) as u64));
    if line.flag("cc") {
        body.assign(CARRY, &from, alu(move |a, b, c, _| (total(a, b, c) >> ty.bits) as u64));
    }
    body.copy(to, result);
    Ok(())
}

/// The video instructions that work on two halves or four bytes at once, in the forms that select nothing.
pub fn in_parallel<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let (name, count) = line.opcode.split_at(line.opcode.len() - 1);
    let bits = if count == "2" { 16 } else { 8 };
    let mut part = || integer_type(line).map(|ty| Type { bits, ..ty });
    let (result, left, right) = (if name == "vset" { Type { bits, ..U32 } } else { part()? }, part()?, part()?);
    let f: fn(i128, i128) -> i128 = match name {
        "vadd" => |a, b| a + b,
        "vsub" => |a, b| a - b,
        "vavrg" => |a, b| (a + b + i128::from(a + b >= 0)) >> 1,
        "vabsdiff" => |a, b| (a - b).abs(),
        "vmin" => i128::min,
        "vmax" => i128::max,
        "vset" => |a, b| a.cmp(&b) as i128 + 1,
        _ => return Err(Error::Lacking),
    };
    let (outcomes, saturate, sums) = (line.take(super::convert::outcomes), line.flag("sat"), line.flag("add"));
    let one = move |a, b| match (f(left.integer(a), right.integer(b)), outcomes) {
        (order, Some(outcomes)) => outcomes >> (order & 3) & 1,
        (value, None) if saturate => result.saturate(value),
        (value, None) => value as u64,
    };
    let join = move |all: u64, value: u64, shift: u32| {
        if sums { all.wrapping_add(value) } else { all & !(result.mask() << shift) | (value & result.mask()) << shift }
    };
    let shifts = move || (0..32).step_by(bits as usize);
    body.simple(line, 3, U32, alu(move |a, b, c, _| shifts().fold(c, |all, at| join(all, one(a >> at, b >> at), at))))
}

fn low_bits(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

pub fn bits<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = integer_type(line)?;
    let width = u64::from(ty.bits);
    let wraps = line.choice(&["wrap", "clamp"]) == Some("wrap");
    let limit = move |count: u64| if wraps { count & 31 } else { U32.extend(count).min(32) };
    let (count, f) = match line.opcode {
        "and" => (2, alu(|a, b, _, _| a & b)),
        "or" => (2, alu(|a, b, _, _| a | b)),
        "xor" => (2, alu(|a, b, _, _| a ^ b)),
        "not" => (1, alu(|a, _, _, _| !a)),
        "cnot" => (1, alu(move |a, _, _, _| u64::from(a & ty.mask() == 0))),
        "lop3" => {
            let term = |value: u64, wanted: u64| if wanted != 0 { value } else { !value };
            let row = move |a, b, c, index: u64| term(a, index & 4) & term(b, index & 2) & term(c, index & 1);
            (4, alu(move |a, b, c, table| (0..8).filter(|i| table >> i & 1 == 1).fold(0, |r, i| r | row(a, b, c, i))))
        }
        "shl" => (2, alu(|a, b, _, _| a.unbounded_shl(b as u32))),
        "shr" if ty.is_signed() => (2, alu(move |a, b, _, _| (ty.extend(a) as i64).unbounded_shr(b as u32) as u64)),
        "shr" => (2, alu(move |a, b, _, _| (a & ty.mask()).unbounded_shr(b as u32))),
        "shf" => {
            let left = line.choice(&["l", "r"]) == Some("l");
            let shift = move |c| if left { 32 - limit(c) } else { limit(c) };
            (3, alu(move |a, b, c, _| (b << 32 | U32.extend(a)) >> shift(c)))
        }
        "popc" => (1, alu(move |a, _, _, _| (a & ty.mask()).count_ones().into())),
        "clz" => (1, alu(move |a, _, _, _| u64::from((a & ty.mask()).leading_zeros()) + width - 64)),
        "brev" => (1, alu(move |a, _, _, _| a.reverse_bits() >> (64 - width))),
        "bfind" => {
            let as_shift = line.flag("shiftamt");
            let top = move |a: u64| (if ty.integer(a) < 0 { !a } else { a } & ty.mask()).checked_ilog2();
            let answer = move |top: u32| if as_shift { ty.bits - 1 - top } else { top };
            (1, alu(move |a, _, _, _| top(a).map_or(u32::MAX, answer).into()))
        }
        "bfe" => {
            let extract = move |a, start: u64, len: u64| {
                let field = (ty.integer(a) >> start.min(64)) as u64;
                if len == 0 { 0 } else { Type { bits: len.min(64) as u32, ..ty }.extend(field) }
            };
            (3, alu(move |a, b, c, _| extract(a, b & 0xFF, c & 0xFF)))
        }
        "bfi" => {
            let insert = |a: u64, b: u64, start: u32, len| {
                let mask = low_bits(len).unbounded_shl(start);
                b & !mask | a.unbounded_shl(start) & mask
            };
            (4, alu(move |a, b, c, d| insert(a, b, c as u32 & 0xFF, d & 0xFF)))
        }
        "bmsk" => (2, alu(move |a, b, _, _| low_bits(limit(b)) << limit(a))),
        "szext" => {
            let extend = move |a, bits: u32| if bits == 0 { 0 } else { Type { bits, ..ty }.extend(a) };
            (2, alu(move |a, b, _, _| extend(a, limit(b) as u32)))
        }
        "prmt" => {
            let table = line.take(permutation_table);
            let selector = move |c: u64| table.map_or(c, |table| table[c as usize & 3]);
            (3, alu(move |a, b, c, _| permute(b << 32 | U32.extend(a), selector(c))))
        }
        _ => (3, alu(|mask, base, offset, _| nth_set_bit(mask as u32, base as u32 & 31, offset as i32).into())),
    };
    body.simple(line, count, ty, f)
}

/// The four selectors of one of `prmt`'s named modes.
fn permutation_table(mode: &str) -> Option<[u64; 4]> {
    Some(match mode {
        "f4e" => [0x3210, 0x4321, 0x5432, 0x6543],
        "b4e" => [0x5670, 0x6701, 0x7012, 0x0123],
        "rc8" => [0x0000, 0x1111, 0x2222, 0x3333],
        "ecl" => [0x3210, 0x3211, 0x3222, 0x3333],
        "ecr" => [0x0000, 0x1110, 0x2210, 0x3210],
        "rc16" => [0x1010, 0x3232, 0x1010, 0x3232],
        _ => return None,
    })
}

fn permute(bytes: u64, selector: u64) -> u64 {
    (0..4).fold(0, |result, index| {
        let pick = selector >> (4 * index);
        let byte = (bytes >> (8 * (pick & 7))) as i8;
        result | u64::from(if pick & 8 == 0 { byte } else { byte >> 7 } as u8) << (8 * index)
    })
}

fn nth_set_bit(mask: u32, base: u32, offset: i32) -> u32 {
    let is_set = |bit: &u32| mask >> bit & 1 == 1;
    let found = match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(offset as usize - 1),
        _ => (0..=base).rev().filter(is_set).nth(offset.unsigned_abs() as usize - 1),
    };
    found.unwrap_or(u32::MAX)
}
