//! Decodes integer arithmetic and operations on bits.
//!
//! Each instruction becomes a closure over its operands `a` to `d`, as PTX names them, with the number that it has. The
//! bits of a result above its type may be anything.

use super::body::Body;
use super::compare::Comparison;
use super::line::{Line, Type, U32};
use super::{Error, Result, supported};
use crate::program::{Alu, CARRY, Src, alu};

fn take_integer_type(line: &mut Line) -> Result<Type> {
    let ty = line.take_type()?;
    supported(ty.format().is_none() && ty.bits <= 64)?;
    Ok(ty)
}

/// The part of a product that an instruction uses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Low,
    High,
    Whole,
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits) as u64
}

/// Decodes the integer forms of `add`, `mul`, `div`, `min` and the like.
pub fn arithmetic<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = take_integer_type(line)?;
    let part = match line.take_one_of(&["lo", "hi", "wide"]) {
        Some("hi") => Part::High,
        Some("wide") => Part::Whole,
        _ => Part::Low,
    };
    if matches!(line.opcode, "addc" | "subc" | "madc") || line.has("cc") {
        return with_carry(body, line, ty, part);
    }
    // In the 24-bit products and in `dp2a`, the high part starts 16 bits up.
    let part_shift = if part == Part::High { 16 } else { 0 };
    let narrow = Type { bits: 24, ..ty };
    let product24 = move |a, b| ((narrow.integer(a) * narrow.integer(b)) >> part_shift) as u64;
    let (count, compute) = match (line.opcode, part) {
        ("min" | "max", _) => {
            let is_max = line.opcode == "max";
            let floor = if line.take_flag("relu") { 0 } else { i128::MIN };
            let pick = move |a, b, _| {
                let [a, b] = [ty.integer(a), ty.integer(b)];
                let picked = if is_max { a.max(b) } else { a.min(b) };
                picked.max(floor) as u64
            };
            (2, alu(move |a, b, _, _| ty.per_element(a, b, 0, pick)))
        }
        ("add", _) if ty.is_packed => (2, alu(move |a, b, _, _| ty.per_element(a, b, 0, |a, b, _| a.wrapping_add(b)))),
        _ if ty.is_packed => return Err(Error::Unsupported),
        ("add", _) if line.take_flag("sat") => (2, alu(move |a, b, _, _| ty.saturate(ty.integer(a) + ty.integer(b)))),
        ("sub", _) if line.take_flag("sat") => (2, alu(move |a, b, _, _| ty.saturate(ty.integer(a) - ty.integer(b)))),
        ("add", _) => (2, alu(|a, b, _, _| a.wrapping_add(b))),
        ("sub", _) => (2, alu(|a, b, _, _| a.wrapping_sub(b))),
        ("mul", Part::Low) => (2, alu(|a, b, _, _| a.wrapping_mul(b))),
        ("mul", Part::High) => (2, alu(move |a, b, _, _| high_product(ty, a, b))),
        ("mul", Part::Whole) => (2, alu(move |a, b, _, _| ty.extend(a).wrapping_mul(ty.extend(b)))),
        ("mad", Part::Low) => (3, alu(|a, b, c, _| a.wrapping_mul(b).wrapping_add(c))),
        ("mad", Part::High) => (3, alu(move |a, b, c, _| high_product(ty, a, b).wrapping_add(c))),
        ("mad", Part::Whole) => (3, alu(move |a, b, c, _| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c))),
        ("mul24", _) => (2, alu(move |a, b, _, _| product24(a, b))),
        ("mad24", _) => (3, alu(move |a, b, c, _| product24(a, b).wrapping_add(c))),
        ("div", _) => (2, division(ty, i64::wrapping_div, u64::wrapping_div)),
        ("rem", _) => (2, division(ty, i64::wrapping_rem, u64::wrapping_rem)),
        ("abs", _) => (1, alu(move |a, _, _, _| (ty.extend(a) as i64).unsigned_abs())),
        ("neg", _) => (1, alu(|a, _, _, _| a.wrapping_neg())),
        ("sad", _) => (3, alu(move |a, b, c, _| c.wrapping_add(ty.integer(a).abs_diff(ty.integer(b)) as u64))),
        ("dp4a", _) => (3, dot_product(4, ty, take_integer_type(line)?, part_shift)),
        ("dp2a", _) => (3, dot_product(2, ty, take_integer_type(line)?, part_shift)),
        _ => return Err(Error::Unsupported),
    };
    body.emit_simple(line, count, ty, compute)
}

/// Returns the code of `div` or `rem`, from the operation on each kind of integer.
fn division(
    ty: Type,
    signed: impl Fn(i64, i64) -> i64 + Send + Sync + 'static,
    unsigned: impl Fn(u64, u64) -> u64 + Send + Sync + 'static,
) -> Alu {
    alu(move |a, b, _, _| match (ty.extend(a), ty.extend(b)) {
        // Dividing by zero is no fault on a GPU.
        (_, 0) => u64::MAX,
        (a, b) if ty.is_signed() => signed(a as i64, b as i64) as u64,
        (a, b) => unsigned(a, b),
    })
}

/// Returns the code that adds to `c` the products of the `terms` parts of `a` with the bytes of `b` from `b_shift` up.
fn dot_product(terms: u32, a_type: Type, b_type: Type, b_shift: u32) -> Alu {
    let a_part = Type { bits: 32 / terms, ..a_type };
    let b_part = Type { bits: 8, ..b_type };
    alu(move |a, b, c, _| {
        let mut sum = c;
        for index in 0..terms {
            let left = a_part.extend(a >> (index * a_part.bits));
            let right = b_part.extend(b >> (b_shift + index * b_part.bits));
            sum = sum.wrapping_add(left.wrapping_mul(right));
        }
        sum
    })
}

/// Decodes the extended-precision forms. Those whose name ends in `c` read the carry flag, and `.cc` writes it.
fn with_carry<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>, ty: Type, part: Part) -> Result<()> {
    let to = body.destination(line.operand(0)?)?;
    let mut from = body.sources(line, if line.opcode.starts_with("mad") { 3 } else { 2 }, ty)?;
    if let [a, b, addend] = from[..] {
        let product = match part {
            Part::High => alu(move |a, b, _, _| high_product(ty, a, b)),
            Part::Low | Part::Whole => alu(|a, b, _, _| a.wrapping_mul(b)),
        };
        from = vec![body.compute(&[a, b], product), addend];
    }
    from.push(if line.opcode.ends_with('c') { Src::Reg(CARRY) } else { body.constant(0) });
    let sign = if line.opcode.starts_with("sub") { -1 } else { 1 };
    let total = move |a: u64, b: u64, carry: u64| {
        i128::from(a & ty.mask()) + sign * (i128::from(b & ty.mask()) + i128::from(carry & 1))
    };
    // The destination is written last, since it may be one of the operands from which the carry is computed.
    let result = body.compute(&from, alu(move |a, b, carry, _| total(a, b, carry) as u64));
    if line.take_flag("cc") {
        body.emit_alu(CARRY, &from, alu(move |a, b, carry, _| (total(a, b, carry) >> ty.bits) as u64));
    }
    body.emit_move(to, result);
    Ok(())
}

/// Decodes the video instructions that work on two halves or four bytes at once, such as `vadd4`. The forms with
/// selectors are unsupported.
pub fn packed_video<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let (name, part_count) = line.opcode.split_at(line.opcode.len() - 1);
    let bits = if part_count == "2" { 16 } else { 8 };
    let result_part = Type { bits, ..if name == "vset" { U32 } else { take_integer_type(line)? } };
    let a_part = Type { bits, ..take_integer_type(line)? };
    let b_part = Type { bits, ..take_integer_type(line)? };
    let operation: Box<dyn Fn(i128, i128) -> i128 + Send + Sync> = match name {
        "vadd" => Box::new(|a, b| a + b),
        "vsub" => Box::new(|a, b| a - b),
        // The average is rounded away from zero.
        "vavrg" => Box::new(|a, b| (a + b + i128::from(a + b >= 0)) >> 1),
        "vabsdiff" => Box::new(|a, b| (a - b).abs()),
        "vmin" => Box::new(i128::min),
        "vmax" => Box::new(i128::max),
        "vset" => {
            let comparison = line.take(Comparison::parse).ok_or(Error::Unsupported)?;
            Box::new(move |a, b| comparison.test(Some(a.cmp(&b))).into())
        }
        _ => return Err(Error::Unsupported),
    };
    let saturates = line.take_flag("sat");
    // With `.add`, the parts' results are added to `c`. Otherwise they are packed.
    let sums = line.take_flag("add");
    let compute = alu(move |a, b, c, _| {
        let mut result = c;
        for shift in (0..32).step_by(bits as usize) {
            let value = operation(a_part.integer(a >> shift), b_part.integer(b >> shift));
            let value = if saturates { result_part.saturate(value) } else { value as u64 };
            let mask = result_part.mask() << shift;
            result = if sums { result.wrapping_add(value) } else { (result & !mask) | ((value << shift) & mask) };
        }
        result
    });
    body.emit_simple(line, 3, U32, compute)
}

/// Returns a mask of the lowest `count` bits.
fn low_bits(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

/// Decodes logical operations, shifts, and the instructions that count, find, extract or permute bits.
pub fn bitwise<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = take_integer_type(line)?;
    let width = u64::from(ty.bits);
    let wraps = line.take_one_of(&["wrap", "clamp"]) == Some("wrap");
    // Brings a bit count or position into the range of 32 bits.
    let limit = move |count: u64| if wraps { count & 31 } else { U32.extend(count).min(32) };
    let (count, compute) = match line.opcode {
        "and" => (2, alu(|a, b, _, _| a & b)),
        "or" => (2, alu(|a, b, _, _| a | b)),
        "xor" => (2, alu(|a, b, _, _| a ^ b)),
        "not" => (1, alu(|a, _, _, _| !a)),
        "cnot" => (1, alu(move |a, _, _, _| u64::from(a & ty.mask() == 0))),
        "lop3" => (4, alu(look_up_truth_table)),
        "shl" => (2, alu(|a, b, _, _| a.unbounded_shl(b as u32))),
        "shr" if ty.is_signed() => (2, alu(move |a, b, _, _| (ty.extend(a) as i64).unbounded_shr(b as u32) as u64)),
        "shr" => (2, alu(move |a, b, _, _| (a & ty.mask()).unbounded_shr(b as u32))),
        "shf" => {
            let is_left = line.take_one_of(&["l", "r"]) == Some("l");
            let shift = move |c| if is_left { 32 - limit(c) } else { limit(c) };
            (3, alu(move |a, b, c, _| (b << 32 | U32.extend(a)) >> shift(c)))
        }
        "popc" => (1, alu(move |a, _, _, _| (a & ty.mask()).count_ones().into())),
        "clz" => (1, alu(move |a, _, _, _| u64::from((a & ty.mask()).leading_zeros()) + width - 64)),
        "brev" => (1, alu(move |a, _, _, _| a.reverse_bits() >> (64 - width))),
        "bfind" => {
            let counts_from_top = line.take_flag("shiftamt");
            let find = move |a: u64| {
                // The bit that is sought is the highest that differs from the sign.
                let magnitude = if ty.integer(a) < 0 { !a } else { a };
                match (magnitude & ty.mask()).checked_ilog2() {
                    Some(bit) if counts_from_top => ty.bits - 1 - bit,
                    Some(bit) => bit,
                    None => u32::MAX,
                }
            };
            (1, alu(move |a, _, _, _| find(a).into()))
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
                (b & !mask) | (a.unbounded_shl(start) & mask)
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
        "fns" => (3, alu(|mask, base, offset, _| nth_set_bit(mask as u32, base as u32 & 31, offset as i32).into())),
        _ => return Err(Error::Unsupported),
    };
    body.emit_simple(line, count, ty, compute)
}

/// Applies any logical function of three inputs to each bit. Bit `n` of `table` is the result for the inputs that are
/// the binary digits of `n`.
fn look_up_truth_table(a: u64, b: u64, c: u64, table: u64) -> u64 {
    let mut result = 0;
    for row in (0..8).filter(|row| (table >> row) & 1 == 1) {
        let matches_digit = |input: u64, digit: u64| if row & digit != 0 { input } else { !input };
        result |= matches_digit(a, 4) & matches_digit(b, 2) & matches_digit(c, 1);
    }
    result
}

/// Returns the four selectors of one of `prmt`'s named modes.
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

/// Picks four of eight bytes, each by one hexadecimal digit of the selector. A digit's top bit asks for the byte's
/// sign.
fn permute(bytes: u64, selector: u64) -> u64 {
    let mut result = 0;
    for index in 0..4 {
        let digit = selector >> (4 * index);
        let byte = (bytes >> (8 * (digit & 7))) as i8;
        let picked = if digit & 8 == 0 { byte } else { byte >> 7 };
        result |= u64::from(picked as u8) << (8 * index);
    }
    result
}

/// Returns the position of the `offset`th set bit, counting up or down from `base`, or all ones if there is none.
fn nth_set_bit(mask: u32, base: u32, offset: i32) -> u32 {
    let is_set = |bit: &u32| mask >> bit & 1 == 1;
    let found = match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(offset as usize - 1),
        _ => (0..=base).rev().filter(is_set).nth(offset.unsigned_abs() as usize - 1),
    };
    found.unwrap_or(u32::MAX)
}
