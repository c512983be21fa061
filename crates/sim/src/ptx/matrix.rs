//! Decodes the tensor cores' warp-wide instructions: `mma`, `wmma`, and the loads and stores that feed them.

use super::access::take_state_space;
use super::body::Body;
use super::lex::Operand;
use super::line::{Line, Type, U32};
use super::{Error, Result, supported};
use crate::program::*;
use crate::raw::Access;

/// The sizes in a product: `a` has `m` rows and `k` columns, and `b` has `k` rows and `n` columns.
#[derive(Clone, Copy)]
struct Shape {
    m: usize,
    n: usize,
    k: usize,
}

/// Returns the shape that a modifier such as `m16n8k16` names.
fn parse_shape(modifier: &str) -> Option<Shape> {
    let (m, rest) = modifier.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k').unwrap_or((rest, "1"));
    let size = |digits: &str| digits.parse::<u8>().ok().filter(|&size| size > 0).map(usize::from);
    Some(Shape { m: size(m)?, n: size(n)?, k: size(k)? })
}

/// How a matrix is spread over the lanes of a warp.
#[derive(Clone, Copy)]
enum Arrangement {
    /// As `mma` takes its `a`.
    Left,
    /// As `mma` takes its `b`.
    Right,
    /// As `mma` takes its `c` and gives its `d`, and as `ldmatrix` gives its matrices.
    Accumulator,
    /// As `ldmatrix.trans` gives its matrices.
    Transposed,
    /// As `wmma` has all its matrices. PTX leaves that unspecified: here the elements go in order, and then repeat.
    Opaque,
}

impl Arrangement {
    /// Returns the row and the column of one of a lane's elements, unless the arrangement is opaque.
    fn row_and_column(self, lane: usize, index: usize, per_register: usize) -> Option<(usize, usize)> {
        // PTX describes the arrangements by groups of four lanes.
        let group = lane / 4;
        let member = lane % 4;
        let register = index / per_register;
        let in_register = index % per_register;
        Some(match self {
            Arrangement::Left => (group + 8 * (register % 2), (register / 2 * 4 + member) * per_register + in_register),
            Arrangement::Right => ((register * 4 + member) * per_register + in_register, group),
            Arrangement::Accumulator => (group + 8 * (index / 2), member * 2 + index % 2),
            Arrangement::Transposed => (member * 2 + index % 2 + 8 * (index / 2), group),
            Arrangement::Opaque => return None,
        })
    }
}

/// Returns some registers as a matrix of a size, which they must cover.
fn fragment<'a>(
    body: &mut Body<'_, 'a>,
    operands: &[Operand<'a>],
    ty: Type,
    [rows, columns]: [usize; 2],
    arrangement: Arrangement,
) -> Result<Fragment> {
    supported(!ty.is_packed && (8..=64).contains(&ty.bits))?;
    let registers = body.source_list(operands, ty)?;
    let per_register = (32 / ty.bits as usize).max(1);
    let mut positions = Vec::new();
    for lane in 0..WARP_SIZE {
        for index in 0..registers.len() * per_register {
            let position = match arrangement.row_and_column(lane, index, per_register) {
                Some((row, column)) if row < rows && column < columns => row * columns + column,
                Some(_) => return Err(Error::Unsupported),
                None => positions.len() % (rows * columns),
            };
            positions.push(position);
        }
    }
    supported(positions.len() >= rows * columns)?;
    let element = Element { bits: ty.bits, is_signed: ty.is_signed(), format: ty.format() };
    Ok(Fragment { registers, element, rows, columns, positions })
}

/// Decodes any instruction of the tensor cores.
pub fn decode<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    line.ignore(&["sync", "aligned"]);
    let shape = line.take(parse_shape).ok_or(Error::Unsupported)?;
    let action = match line.opcode {
        "wmma" => line.take_one_of(&["load", "store", "mma"]).ok_or(Error::Unsupported)?,
        opcode => opcode,
    };
    let op = match action {
        "mma" => multiply(body, line, shape)?,
        "load" => wmma_transfer(body, line, shape, Access::Read)?,
        "store" => wmma_transfer(body, line, shape, Access::Write)?,
        _ => move_tiles(body, line, shape)?,
    };
    // The instruction needs the registers of all lanes, so the warp first waits for all of them.
    let all_lanes = body.constant(ALL_LANES.into());
    body.emit_flow(Flow::sync_lanes(all_lanes));
    body.emit(Op::Matrix(Box::new(op)));
    Ok(())
}

/// Returns the indices of the registers and of the address among the operands of a load or a store.
fn operand_indices(access: Access) -> [usize; 2] {
    match access {
        Access::Read => [0, 1],
        Access::Write => [1, 0],
    }
}

/// Decodes `wmma.load` and `wmma.store`.
fn wmma_transfer<'a>(
    body: &mut Body<'_, 'a>,
    line: &mut Line<'a>,
    Shape { m, n, k }: Shape,
    access: Access,
) -> Result<MatrixOp> {
    let [rows, columns] = match line.take_one_of(&["a", "b", "c", "d"]) {
        Some("a") => [m, k],
        Some("b") => [k, n],
        _ => [m, n],
    };
    let is_column_major = line.take_one_of(&["row", "col"]) == Some("col");
    let space = take_state_space(line);
    let ty = line.take_type()?;
    let [registers_index, address_index] = operand_indices(access);
    let fragment = fragment(body, line.elements(registers_index)?, ty, [rows, columns], Arrangement::Opaque)?;
    let stride = match line.operands.get(2) {
        Some(stride) => body.source(stride, U32)?,
        None if is_column_major => body.constant(rows as u64),
        None => body.constant(columns as u64),
    };
    let layout = if is_column_major { MatrixLayout::ColumnMajor { stride } } else { MatrixLayout::RowMajor { stride } };
    let at = body.address(line.operand(address_index)?, space)?;
    Ok(MatrixOp::Transfer { fragment, at, layout, access })
}

/// Decodes `ldmatrix`, `stmatrix` and `movmatrix`. Their tiles of 8 by 8 are taken as one tall matrix.
fn move_tiles<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>, shape: Shape) -> Result<MatrixOp> {
    let ty = line.take_type()?;
    let space = take_state_space(line);
    let arrangement = if line.take_flag("trans") { Arrangement::Transposed } else { Arrangement::Accumulator };
    let tiles = match line.take_one_of(&["x1", "x2", "x4"]) {
        Some("x4") => 4,
        Some("x2") => 2,
        _ => 1,
    };
    supported(shape.m == 8 && shape.n == 8 && ty.bits == 16)?;
    let access = if line.opcode == "stmatrix" { Access::Write } else { Access::Read };
    let [registers_index, address_index] = operand_indices(access);
    let registers = fragment(body, line.elements(registers_index)?, ty, [8 * tiles, 8], arrangement)?;
    if line.opcode == "movmatrix" {
        let from = fragment(body, line.elements(1)?, ty, [8, 8], Arrangement::Accumulator)?;
        return Ok(MatrixOp::Move { to: registers, from });
    }
    let at = body.address(line.operand(address_index)?, space)?;
    Ok(MatrixOp::Transfer { fragment: registers, at, layout: MatrixLayout::RowPerLane, access })
}

/// Decodes `mma` and `wmma.mma`, which compute `d = a * b + c`.
fn multiply<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>, Shape { m, n, k }: Shape) -> Result<MatrixOp> {
    // `mma` has only one order in the supported shapes, and `wmma`'s loads have already dealt with theirs.
    line.ignore(&["row", "col", "rn"]);
    let half = Type::parse("f16").ok_or(Error::Unsupported)?;
    let mut types = Vec::new();
    while let Some(ty) = line.take(Type::parse) {
        types.push(ty);
    }
    let [d, a, b, c] = match types[..] {
        [d, a, b, c] => [d, a, b, c],
        [d, c] => [d, half, half, c],
        _ => return Err(Error::Unsupported),
    };
    let saturates = d.format().is_none() && line.take_flag("satfinite");
    let mut operand = |index, ty, size, arrangement| {
        let arrangement = if line.opcode == "mma" { arrangement } else { Arrangement::Opaque };
        fragment(body, line.elements(index)?, ty, size, arrangement)
    };
    let to = operand(0, d, [m, n], Arrangement::Accumulator)?;
    let from = [
        operand(1, a, [m, k], Arrangement::Left)?,
        operand(2, b, [k, n], Arrangement::Right)?,
        operand(3, c, [m, n], Arrangement::Accumulator)?,
    ];
    Ok(MatrixOp::Multiply { to, from, saturates })
}
