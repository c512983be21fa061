//! Instructions that reach memory: loads, stores, atomics, textures and surfaces.

use super::body::Body;
use super::lex::Operand;
use super::line::{Line, SINGLE, Type, U32, U64};
use super::{Error, Result, invalid};
use crate::number::{self, F32, Rounding};
use crate::program::*;

pub fn state_space(line: &mut Line) -> StateSpace {
    let space = line.take(|modifier| match modifier.split("::").next()? {
        "global" | "const" => Some(StateSpace::Global),
        "shared" => Some(StateSpace::Shared),
        "local" => Some(StateSpace::Local),
        "param" => Some(StateSpace::Param),
        _ => None,
    });
    space.unwrap_or(StateSpace::Generic)
}

/// Drops orderings and cache hints, as every access here is ordered and uncached. True if there was an ordering.
pub fn drop_hints(line: &mut Line) -> bool {
    const ORDERINGS: [&str; 7] = ["volatile", "relaxed", "acquire", "release", "acq_rel", "mmio", "cv"];
    const HINTS: [&str; 12] = ["weak", "cta", "cluster", "gpu", "sys", "nc", "ca", "cg", "cs", "lu", "wb", "wt"];
    if line.flag("L2::cache_hint") {
        line.operands.pop();
    }
    let ordered = line.modifiers.iter().any(|it| ORDERINGS.contains(it));
    line.modifiers.retain(|it| !(ORDERINGS.contains(it) || HINTS.contains(it) || it.starts_with(['L'])));
    ordered
}

/// The operand at `index`, which must have as many elements as the instruction's vector modifier says.
fn vector<'a>(line: &mut Line<'a>, index: usize) -> Result<Vec<Operand<'a>>> {
    let count = line.choice(&["v2", "v4", "v8"]).map_or(1, |it| usize::from(it.as_bytes()[1] - b'0'));
    match line.elements(index)? {
        elements if elements.len() == count => Ok(elements.to_vec()),
        [_] => Err(Error::Lacking),
        _ => invalid("a vector has the wrong number of elements"),
    }
}

pub fn load_or_store<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let is_store = line.opcode == "st";
    let (polls, space, ty) = (drop_hints(line), state_space(line), line.ty()?);
    let data = vector(line, usize::from(is_store))?;
    let at = body.address(line.operand(usize::from(!is_store))?, space)?;
    let halves = if ty.bits == 128 { Some(body.halves(&data[0])?) } else { None };
    let bytes = ty.bytes().min(8);
    let op = if is_store {
        let from = match halves {
            Some(halves) => halves.map(Src::Reg).into(),
            None => data.iter().map(|it| body.source(it, ty)).collect::<Result<_>>()?,
        };
        Op::Store { at, bytes, from }
    } else {
        let to = match halves {
            Some(halves) => halves.into(),
            None => data.iter().map(|it| body.destination(it)).collect::<Result<_>>()?,
        };
        Op::Load { at, bytes, signed: ty.is_signed(), to, polls }
    };
    body.emit(op);
    Ok(())
}

fn update(operation: &str, ty: Type, flush: bool) -> Option<Update> {
    Some(match (operation, ty.format()) {
        ("add", Some(format)) => {
            let tidy = move |bits| if flush { format.flush(bits) } else { bits };
            let sum = move |a, b| number::add(format.decode(tidy(a)), format.decode(tidy(b)), Rounding::Nearest);
            Box::new(move |old, b, _| ty.each(old, b, 0, |a, b, _| tidy(format.encode(sum(a, b), Rounding::Nearest))))
        }
        ("exch", _) => Box::new(|_, b, _| b),
        (_, Some(_)) => return None,
        ("add", _) => Box::new(|old, b, _| old.wrapping_add(b)),
        ("and", _) => Box::new(|old, b, _| old & b),
        ("or", _) => Box::new(|old, b, _| old | b),
        ("xor", _) => Box::new(|old, b, _| old ^ b),
        ("min", _) => Box::new(move |old, b, _| ty.integer(old).min(ty.integer(b)) as u64),
        ("max", _) => Box::new(move |old, b, _| ty.integer(old).max(ty.integer(b)) as u64),
        ("inc", _) => Box::new(move |old, b, _| if old >= b & ty.mask() { 0 } else { old + 1 }),
        ("dec", _) => Box::new(move |old, b, _| if old == 0 || old > b & ty.mask() { b } else { old - 1 }),
        _ => Box::new(move |old, b, c| if old == b & ty.mask() { c } else { old }),
    })
}

pub fn atomic<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    drop_hints(line);
    line.flag("noftz");
    let (space, ty) = (state_space(line), line.ty()?);
    let operation = line.choice(&["add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas"]);
    let (operation, bytes) = (operation.filter(|_| matches!(ty.bytes(), 2..=8)).ok_or(Error::Lacking)?, ty.bytes());
    let first = usize::from(line.opcode == "atom");
    let mut at = body.address(line.operand(first)?, space)?;
    let values = vector(line, first + 1)?;
    // Only the adder beside global memory flushes subnormal numbers.
    let flush = ty.format() == Some(F32) && space != StateSpace::Shared;
    for (index, value) in values.iter().enumerate() {
        let result = line.elements(0)?.get(index).filter(|_| first == 1);
        let to = result.map_or(Ok(SINK), |result| body.destination(result))?;
        let value = body.source(value, ty)?;
        let from = [value, if operation == "cas" { body.source(line.operand(first + 2)?, ty)? } else { value }];
        body.emit(Op::Atomic { at, bytes, update: update(operation, ty, flush).ok_or(Error::Lacking)?, to, from });
        at.offset = at.offset.wrapping_add(bytes as u64);
    }
    Ok(())
}

pub fn address<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let any_block = line.modifiers.contains(&"shared::cluster");
    let is_constant = line.modifiers.contains(&"const");
    let window = match state_space(line) {
        StateSpace::Shared => SHARED_WINDOW,
        StateSpace::Local => LOCAL_WINDOW,
        StateSpace::Param if line.opcode == "isspacep" => PARAM_WINDOW,
        _ => 0,
    };
    line.choice(&["u32", "u64"]);
    let to_space = line.flag("to");
    let rank_bits = 0xFF << SHARED_RANK_SHIFT;
    if line.opcode == "getctarank" {
        let (to, own) = (body.destination(line.operand(0)?)?, body.temporary());
        body.emit(Op::Special { to: own, which: Special::ClusterRank });
        let from = [body.source(line.operand(1)?, U64)?, Src::Reg(own)];
        body.assign(
            to,
            &from,
            alu(move |a, own, _, _| ((a & rank_bits) >> SHARED_RANK_SHIFT).checked_sub(1).unwrap_or(own)),
        );
        return Ok(());
    }
    let (count, f) = match line.opcode {
        "mapa" => (2, alu(move |a, rank, _, _| a & !rank_bits | ((rank & 0x7F) + 1) << SHARED_RANK_SHIFT)),
        // Constant memory has no addresses of its own here.
        "isspacep" if is_constant => return Err(Error::Lacking),
        "isspacep" if window == 0 => (1, alu(|a, _, _, _| u64::from(a < SHARED_WINDOW))),
        "isspacep" => {
            let shift = if any_block { 32 } else { SHARED_RANK_SHIFT };
            (1, alu(move |a, _, _, _| u64::from(a >> shift == window >> shift)))
        }
        _ if to_space => (1, alu(move |a, _, _, _| a.wrapping_sub(window))),
        _ if window == 0 => (1, alu(|a, _, _, _| a)),
        _ => (1, alu(move |a, _, _, _| window | U32.extend(a))),
    };
    body.simple(line, count, U64, f)
}

pub fn image<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    drop_hints(line);
    let geometry = line.choice(&["1d", "2d", "3d", "a1d", "a2d"]).ok_or(Error::Lacking)?;
    let dimensions = usize::from(geometry.as_bytes()[geometry.len() - 2] - b'0');
    let is_store = line.opcode == "sust";
    let (data, ty) = (vector(line, usize::from(is_store))?, line.ty()?);
    let mut coordinate_type = U32;
    let mut registers = || data.iter().map(|it| body.destination(it)).collect::<Result<Vec<_>>>();
    let kind = if line.opcode == "tex" {
        coordinate_type = line.ty()?;
        // There are no mipmaps, so every level of detail is the first.
        if line.flag("level") {
            line.operands.pop();
        }
        if ty.bits != 32 || line.operands.len() != 2 {
            return Err(Error::Lacking);
        }
        ImageOp::Sample { to: registers()?, float_coordinates: coordinate_type == SINGLE }
    } else {
        let boundary = match (line.flag("b") && ty.bits <= 64, line.choice(&["trap", "clamp", "zero"])) {
            (false, _) => return Err(Error::Lacking),
            (_, Some("clamp")) => Boundary::Clamp,
            (_, Some("zero")) => Boundary::Zero,
            _ => Boundary::Trap,
        };
        if is_store {
            let from = data.iter().map(|it| body.source(it, ty)).collect::<Result<_>>()?;
            ImageOp::Store { from, bytes: ty.bytes(), boundary }
        } else {
            ImageOp::Load { to: registers()?, bytes: ty.bytes(), boundary }
        }
    };
    let Operand::Address(inner) = line.operand(usize::from(!is_store))? else { return Err(Error::Lacking) };
    let [object, Operand::List(position)] = &inner[..] else { return Err(Error::Lacking) };
    let object = body.source(object, U64).map_err(|_| Error::Lacking)?;
    let (layer, position) = position.split_at_checked(usize::from(geometry.len() == 3)).ok_or(Error::Lacking)?;
    let layer = layer.first().map(|it| body.source(it, U32)).transpose()?;
    let position = position.get(..dimensions).ok_or(Error::Lacking)?;
    let coordinates = position.iter().map(|it| body.source(it, coordinate_type)).collect::<Result<_>>()?;
    body.emit(Op::Image(Box::new(ImageAccess { object, layer, coordinates, kind })));
    Ok(())
}
