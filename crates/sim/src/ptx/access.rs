//! Decodes the instructions that touch memory: loads, stores, atomics, textures and surfaces. Also address conversions.

use super::body::Body;
use super::lex::Operand;
use super::line::{FLOAT32, Line, Type, U32, U64};
use super::{Error, Result, invalid, supported};
use crate::number::{self, F32, Rounding};
use crate::program::*;

const ORDERINGS: [&str; 7] = ["volatile", "relaxed", "acquire", "release", "acq_rel", "mmio", "cv"];
const SCOPES_AND_CACHE_HINTS: [&str; 12] =
    ["weak", "cta", "cluster", "gpu", "sys", "nc", "ca", "cg", "cs", "lu", "wb", "wt"];

/// Takes the first state space that an instruction names. With none, the address is generic.
pub fn take_state_space(line: &mut Line) -> StateSpace {
    let space = line.take(|modifier| match modifier.split("::").next()? {
        "global" | "const" => Some(StateSpace::Global),
        "shared" => Some(StateSpace::Shared),
        "local" => Some(StateSpace::Local),
        "param" => Some(StateSpace::Param),
        _ => None,
    });
    space.unwrap_or(StateSpace::Generic)
}

/// Takes all orderings, scopes and cache hints, since every access here is ordered and uncached.
pub fn ignore_hints(line: &mut Line) {
    // This hint adds an operand, the cache policy.
    if line.take_flag("L2::cache_hint") {
        line.operands.pop();
    }
    line.ignore(&ORDERINGS);
    line.ignore(&SCOPES_AND_CACHE_HINTS);
    // The other hints start with `L1::` or `L2::`.
    line.modifiers.retain(|modifier| !modifier.starts_with('L'));
}

/// Takes the vector modifier, and returns the elements of the operand at an index. Their number must match it.
fn take_vector<'a>(line: &mut Line<'a>, index: usize) -> Result<Vec<Operand<'a>>> {
    let count = match line.take_one_of(&["v2", "v4", "v8"]) {
        None => 1,
        Some("v2") => 2,
        Some("v4") => 4,
        Some(_) => 8,
    };
    match line.elements(index)? {
        elements if elements.len() == count => Ok(elements.to_vec()),
        // A vector register.
        [_] => Err(Error::Unsupported),
        _ => invalid("a vector has the wrong number of elements"),
    }
}

/// Decodes `ld` and `ldu`. A 128-bit value is loaded as two elements.
pub fn load<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let may_poll = ORDERINGS.iter().any(|ordering| line.has(ordering));
    ignore_hints(line);
    let space = take_state_space(line);
    let ty = line.take_type()?;
    let elements = take_vector(line, 0)?;
    let at = body.address(line.operand(1)?, space)?;
    let to = if ty.bits == 128 { body.halves(&elements[0])?.into() } else { body.destination_list(&elements)?.into() };
    body.emit(Op::Load(Load { at, element_bytes: ty.bytes().min(8), is_signed: ty.is_signed(), to, may_poll }));
    Ok(())
}

/// Decodes `st`. A 128-bit value is stored as two elements.
pub fn store<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    ignore_hints(line);
    let space = take_state_space(line);
    let ty = line.take_type()?;
    let elements = take_vector(line, 1)?;
    let at = body.address(line.operand(0)?, space)?;
    let from = if ty.bits == 128 {
        body.halves(&elements[0])?.map(Src::Reg).into()
    } else {
        body.source_list(&elements, ty)?.into()
    };
    body.emit(Op::Store { at, element_bytes: ty.bytes().min(8), from });
    Ok(())
}

/// Returns the code of an atomic operation on a type in a state space.
fn atomic_update(operation: &str, ty: Type, space: StateSpace) -> Result<AtomicUpdate> {
    Ok(match (operation, ty.format()) {
        ("add", Some(format)) => {
            // A real GPU flushes subnormal numbers in single precision, except in shared memory.
            let flushes = format == F32 && space != StateSpace::Shared;
            let flush = move |bits| if flushes { format.flush(bits) } else { bits };
            let add = move |a, b, _| {
                let sum = number::add(format.decode(flush(a)), format.decode(flush(b)), Rounding::Nearest);
                flush(format.encode(sum, Rounding::Nearest))
            };
            Box::new(move |old, b, _| ty.per_element(old, b, 0, add))
        }
        ("exch", _) => Box::new(|_, b, _| b),
        ("add", None) => Box::new(|old, b, _| old.wrapping_add(b)),
        ("and", None) => Box::new(|old, b, _| old & b),
        ("or", None) => Box::new(|old, b, _| old | b),
        ("xor", None) => Box::new(|old, b, _| old ^ b),
        ("min", None) => Box::new(move |old, b, _| ty.integer(old).min(ty.integer(b)) as u64),
        ("max", None) => Box::new(move |old, b, _| ty.integer(old).max(ty.integer(b)) as u64),
        ("inc", None) => Box::new(move |old, b, _| if old >= (b & ty.mask()) { 0 } else { old + 1 }),
        ("dec", None) => Box::new(move |old, b, _| if old == 0 || old > (b & ty.mask()) { b } else { old - 1 }),
        ("cas", None) => Box::new(move |old, b, c| if old == (b & ty.mask()) { c } else { old }),
        _ => return Err(Error::Unsupported),
    })
}

/// Decodes `atom`, and `red`, which has no result. Each element of a vector is an atomic operation of its own.
pub fn atomic<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    ignore_hints(line);
    line.take_flag("noftz");
    let space = take_state_space(line);
    let ty = line.take_type()?;
    let operations = ["add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas"];
    let operation = line.take_one_of(&operations).ok_or(Error::Unsupported)?;
    let element_bytes = ty.bytes();
    supported(matches!(element_bytes, 2..=8))?;
    let has_result = line.opcode == "atom";
    let address_index = usize::from(has_result);
    let mut at = body.address(line.operand(address_index)?, space)?;
    for (index, value) in take_vector(line, address_index + 1)?.iter().enumerate() {
        let to = match line.elements(0)?.get(index) {
            Some(result) if has_result => body.destination(result)?,
            _ => SINK,
        };
        let value = body.source(value, ty)?;
        let replacement = if operation == "cas" { body.source(line.operand(address_index + 2)?, ty)? } else { UNUSED };
        let update = atomic_update(operation, ty, space)?;
        body.emit(Op::Atomic { at, element_bytes, update, to, from: [value, replacement] });
        at.offset = at.offset.wrapping_add(element_bytes as u64);
    }
    Ok(())
}

/// Decodes `cvta`, `isspacep`, `mapa` and `getctarank`.
pub fn convert_address<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    const RANK_BITS: u64 = 0xFF << SHARED_RANK_SHIFT;
    let is_cluster_wide = line.has("shared::cluster");
    let is_constant = line.has("const");
    // The other spaces' addresses are generic as they are. So is the address of a kernel's parameter.
    let window = match take_state_space(line) {
        StateSpace::Shared => SHARED_WINDOW,
        StateSpace::Local => LOCAL_WINDOW,
        StateSpace::Param if line.opcode == "isspacep" => PARAM_WINDOW,
        _ => 0,
    };
    line.take_one_of(&["u32", "u64"]);
    let is_from_generic = line.take_flag("to");
    if line.opcode == "getctarank" {
        let to = body.destination(line.operand(0)?)?;
        let own_rank = body.temporary();
        body.emit(Op::Special { to: own_rank, which: Special::ClusterRank });
        let from = [body.source(line.operand(1)?, U64)?, Src::Reg(own_rank)];
        let rank_of =
            |address: u64, own_rank| ((address & RANK_BITS) >> SHARED_RANK_SHIFT).checked_sub(1).unwrap_or(own_rank);
        body.emit_alu(to, &from, alu(move |address, own_rank, _, _| rank_of(address, own_rank)));
        return Ok(());
    }
    let (count, compute) = match line.opcode {
        "mapa" => (2, alu(|address, rank, _, _| (address & !RANK_BITS) | ((rank & 0x7F) + 1) << SHARED_RANK_SHIFT)),
        // Constant memory cannot be told from global memory here.
        "isspacep" if is_constant => return Err(Error::Unsupported),
        "isspacep" if window == 0 => (1, alu(|address, _, _, _| u64::from(address < SHARED_WINDOW))),
        "isspacep" => {
            let shift = if is_cluster_wide { 32 } else { SHARED_RANK_SHIFT };
            (1, alu(move |address, _, _, _| u64::from(address >> shift == window >> shift)))
        }
        _ if is_from_generic => (1, alu(move |address, _, _, _| address.wrapping_sub(window))),
        _ if window == 0 => (1, alu(|address, _, _, _| address)),
        _ => (1, alu(move |address, _, _, _| window | U32.extend(address))),
    };
    body.emit_simple(line, count, U64, compute)
}

/// Takes the modifiers of a surface instruction, and returns what an access outside the surface does.
fn take_boundary(line: &mut Line, ty: Type) -> Result<Boundary> {
    // Only the unformatted forms are supported.
    supported(line.take_flag("b") && ty.bits <= 64)?;
    Ok(match line.take_one_of(&["trap", "clamp", "zero"]) {
        Some("clamp") => Boundary::Clamp,
        Some("zero") => Boundary::Zero,
        _ => Boundary::Trap,
    })
}

/// Decodes `tex`, `suld` and `sust`.
pub fn texture<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    ignore_hints(line);
    let geometry = line.take_one_of(&["1d", "2d", "3d", "a1d", "a2d"]).ok_or(Error::Unsupported)?;
    let is_layered = geometry.starts_with('a');
    let dimensions = match geometry {
        "1d" | "a1d" => 1,
        "2d" | "a2d" => 2,
        _ => 3,
    };
    let [data_index, address_index] = if line.opcode == "sust" { [1, 0] } else { [0, 1] };
    let data = take_vector(line, data_index)?;
    let ty = line.take_type()?;
    let element_bytes = ty.bytes();
    let mut coordinate_type = U32;
    let op = match line.opcode {
        "tex" => {
            coordinate_type = line.take_type()?;
            // There are no mipmaps, so every level of detail is the first.
            if line.take_flag("level") {
                line.operands.pop();
            }
            supported(ty.bits == 32 && line.operands.len() == 2)?;
            TextureOp::Sample { to: body.destination_list(&data)?, has_float_coordinates: coordinate_type == FLOAT32 }
        }
        "suld" => {
            TextureOp::Load { boundary: take_boundary(line, ty)?, to: body.destination_list(&data)?, element_bytes }
        }
        _ => TextureOp::Store { boundary: take_boundary(line, ty)?, from: body.source_list(&data, ty)?, element_bytes },
    };
    let Operand::Address(address) = line.operand(address_index)? else { return Err(Error::Unsupported) };
    let [object, Operand::List(position)] = &address[..] else { return Err(Error::Unsupported) };
    let object = body.source(object, U64).or(Err(Error::Unsupported))?;
    let (layer, position) = match &position[..] {
        [layer, rest @ ..] if is_layered => (Some(body.source(layer, U32)?), rest),
        all => (None, all),
    };
    let coordinates = body.source_list(position.get(..dimensions).ok_or(Error::Unsupported)?, coordinate_type)?;
    body.emit(Op::Texture(Box::new(TextureAccess { object, layer, coordinates, op })));
    Ok(())
}
