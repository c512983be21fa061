//! The tensor cores' warp-wide instructions: `mma`, `wmma`, and the loads and stores that feed them.

use super::access::state_space;
use super::body::Body;
use super::line::{Class, Line, Type, U32};
use super::{Error, Result};
use crate::program::*;

/// Takes a modifier such as `m16n8k16`.
fn shape(line: &mut Line) -> Result<[usize; 3]> {
    let parse = |modifier: &str| {
        let (m, rest) = modifier.strip_prefix('m')?.split_once('n')?;
        let (n, k) = rest.split_once('k').unwrap_or((rest, "1"));
        Some([m.parse::<u8>().ok()?, n.parse().ok()?, k.parse().ok()?].map(usize::from))
    };
    line.take(parse).filter(|shape| !shape.contains(&0)).ok_or(Error::Lacking)
}

/// Gives the row and column of an element from its lane, its index there, and the number of elements in a register.
type Layout<'a> = &'a dyn Fn(usize, usize, usize) -> (usize, usize);

/// The operand at `index`, as a matrix of the given size, which it must cover.
fn fragment<'a>(
    body: &mut Body<'_, 'a>,
    (line, index): (&Line<'a>, usize),
    ty: Type,
    [rows, columns]: [usize; 2],
    layout: Option<Layout>,
) -> Result<Fragment> {
    if ty.packed || !(8..=64).contains(&ty.bits) {
        return Err(Error::Lacking);
    }
    let registers: Vec<Src> = line.elements(index)?.iter().map(|it| body.source(it, ty)).collect::<Result<_>>()?;
    let per_register = (32 / ty.bits as usize).max(1);
    let per_lane = registers.len() * per_register;
    // How `wmma` spreads a matrix is unspecified. Here the elements go in order, and repeat if there is room.
    let place = |at: usize| match layout.map(|layout| layout(at / per_lane, at % per_lane, per_register)) {
        Some((row, column)) => (row < rows && column < columns).then_some(row * columns + column),
        None => Some(at % (rows * columns)),
    };
    let places: Option<Vec<usize>> = (0..WARP_SIZE * per_lane).map(place).collect();
    let places = places.filter(|places| places.len() >= rows * columns).ok_or(Error::Lacking)?;
    let element = Element { bits: ty.bits, signed: ty.class == Class::Signed, format: ty.format() };
    Ok(Fragment { registers, element, rows, columns, places })
}

fn left(lane: usize, index: usize, per_register: usize) -> (usize, usize) {
    let register = index / per_register;
    (lane / 4 + 8 * (register % 2), (register / 2 * 4 + lane % 4) * per_register + index % per_register)
}

fn right(lane: usize, index: usize, per_register: usize) -> (usize, usize) {
    ((index / per_register * 4 + lane % 4) * per_register + index % per_register, lane / 4)
}

fn accumulator(lane: usize, index: usize, _: usize) -> (usize, usize) {
    (lane / 4 + 8 * (index / 2), lane % 4 * 2 + index % 2)
}

fn transposed(lane: usize, index: usize, per_register: usize) -> (usize, usize) {
    let (row, column) = accumulator(lane, index % 2, per_register);
    (column + 8 * (index / 2), row)
}

pub fn decode<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    line.modifiers.retain(|it| !["sync", "aligned"].contains(it));
    let [m, n, k] = shape(line)?;
    let action = if line.opcode == "wmma" { line.choice(&["load", "store", "mma"]) } else { Some(line.opcode) };
    let matrix = match action.ok_or(Error::Lacking)? {
        "mma" => multiply(body, line, [m, n, k])?,
        action @ ("load" | "store") => {
            let size = match line.choice(&["a", "b", "c", "d"]) {
                Some("a") => [m, k],
                Some("b") => [k, n],
                _ => [m, n],
            };
            let (store, by_columns) = (action == "store", line.choice(&["row", "col"]) == Some("col"));
            let (space, ty) = (state_space(line), line.ty()?);
            let fragment = fragment(body, (line, store.into()), ty, size, None)?;
            let stride = match line.operands.get(2) {
                Some(stride) => body.source(stride, U32)?,
                None => body.value(size[usize::from(!by_columns)] as u64),
            };
            let at = body.address(line.operand((!store).into())?, space)?;
            Matrix::Transfer { fragment, at, stride: Some(stride), by_columns, store }
        }
        action => {
            let (ty, space) = (line.ty()?, state_space(line));
            let layout: Layout = if line.flag("trans") { &transposed } else { &accumulator };
            let count = line.choice(&["x1", "x2", "x4"]).map_or(1, |it| usize::from(it.as_bytes()[1] - b'0'));
            if (m, n, ty.bits) != (8, 8, 16) {
                return Err(Error::Lacking);
            }
            let store = action == "stmatrix";
            let first = fragment(body, (line, store.into()), ty, [8 * count, 8], Some(layout))?;
            if action == "movmatrix" {
                Matrix::Move { to: first, from: fragment(body, (line, 1), ty, [8, 8], Some(&accumulator))? }
            } else {
                let at = body.address(line.operand((!store).into())?, space)?;
                Matrix::Transfer { fragment: first, at, stride: None, by_columns: false, store }
            }
        }
    };
    // The whole warp gathers first.
    let all = body.value(u32::MAX.into());
    body.flow(Flow::Collective { kind: Collective::Sync, to: [SINK; 2], from: [all; 3], members: Some(all) });
    body.emit(Op::Matrix(Box::new(matrix)));
    Ok(())
}

fn multiply<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>, [m, n, k]: [usize; 3]) -> Result<Matrix> {
    // `mma` has only one order in the shapes built here, and `wmma`'s loads have already dealt with theirs.
    line.modifiers.retain(|it| !["row", "col", "rn"].contains(it));
    let half = Type::parse("f16").ok_or(Error::Lacking)?;
    let [d, a, b, c] = match std::iter::from_fn(|| line.take(Type::parse)).collect::<Vec<_>>()[..] {
        [d, a, b, c] => [d, a, b, c],
        [d, c] => [d, half, half, c],
        _ => return Err(Error::Lacking),
    };
    let saturate = d.format().is_none() && line.flag("satfinite");
    let mut operand = |index, ty, size, layout: Layout| {
        fragment(body, (line, index), ty, size, (line.opcode == "mma").then_some(layout))
    };
    Ok(Matrix::Multiply {
        to: operand(0, d, [m, n], &accumulator)?,
        from: [operand(1, a, [m, k], &left)?, operand(2, b, [k, n], &right)?, operand(3, c, [m, n], &accumulator)?],
        saturate,
    })
}
