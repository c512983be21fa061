//! Sends and stores the contents of a session's arrays, which only copies of rows can reach.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ArrayId, ContextId, Kind, TypedId};

use super::card::{self, failed, on_card};
use super::contents::PIECE_BYTES;
use super::messages::{Message, Rows, Verdict};
use super::stream::MoveStream;
use crate::driver::{ArrayRows, ArrayShape, CudaResult, HandleTable, StreamHandle};
use crate::main::errands::Errands;
use crate::main::worker::Worker;

/// Sends the contents of all arrays. The session must be stopped.
pub fn send_all(errands: &Errands, stream: &mut MoveStream) -> Result<(), String> {
    for (array, plane, shape) in errands.once(describe_planes).map_err(failed("describing an array"))? {
        let shape = shape.ok_or("it has an array that is sparse or has an unknown format, which cannot be copied")?;
        let rows_per_piece = (PIECE_BYTES as usize / shape.row_bytes.max(1)).max(1);
        for layer in 0..shape.layers {
            for first in (0..shape.rows).step_by(rows_per_piece) {
                let rows = Rows { array, plane, layer, range: first..shape.rows.min(first + rows_per_piece) };
                let bytes = read(errands, rows.clone(), shape.row_bytes)?;
                stream.send(&Message::Rows(rows), &bytes)?;
            }
        }
    }
    Ok(())
}

/// Stores rows that the source has sent.
pub fn store(errands: &Errands, rows: Rows, bytes: Vec<u8>) -> Verdict {
    let stored = on_card(errands, move |worker| {
        at_rows(worker, rows, |worker, stream, target| worker.driver.write_array(stream, target, &bytes))
    });
    stored.map_err(failed("storing an array"))
}

fn read(errands: &Errands, rows: Rows, row_bytes: usize) -> Result<Vec<u8>, String> {
    let read = errands.once(move |worker| {
        let mut bytes = vec![0; rows.range.len() * row_bytes];
        at_rows(worker, rows, |worker, stream, source| worker.driver.read_array(stream, source, &mut bytes))?;
        Ok(bytes)
    });
    read.map_err(failed("reading an array"))
}

/// Returns the array, the number and the shape of every plane.
fn describe_planes(worker: &mut Worker) -> CudaResult<Vec<(ArrayId, usize, Option<ArrayShape>)>> {
    let handles = &worker.objects.handles;
    // A plane that the program has asked for is an array too, but is sent as a part of the whole.
    let is_whole = |array: &ArrayId| !handles.parent(*array).is_some_and(|parent| parent.is(Kind::Array));
    let mut all = Vec::new();
    for array in Vec::from_iter(handles.all::<ArrayId>().filter(is_whole)) {
        worker.objects.contexts.enter(context_of(worker, array)?)?;
        let planes = worker.driver.array_planes(worker.objects.handles.get(array)?)?;
        for (number, plane) in planes.into_iter().enumerate() {
            all.push((array, number, worker.driver.array_shape(plane)?));
        }
    }
    Ok(all)
}

fn context_of(worker: &Worker, array: ArrayId) -> CudaResult<ContextId> {
    let owner = worker.objects.handles.outermost_parent(array);
    ContextId::from_any(owner).ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

/// Runs `copy` with a private stream of the array's context, and with the rows as the driver names them.
fn at_rows(
    worker: &mut Worker,
    rows: Rows,
    copy: impl FnOnce(&mut Worker, StreamHandle, &ArrayRows) -> CudaResult,
) -> CudaResult {
    let context = context_of(worker, rows.array)?;
    card::in_context(worker, context, |worker, stream| {
        let planes = worker.driver.array_planes(worker.objects.handles.get(rows.array)?)?;
        let array = *planes.get(rows.plane).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        copy(worker, stream, &ArrayRows { array, layer: rows.layer, rows: rows.range })
    })
}
