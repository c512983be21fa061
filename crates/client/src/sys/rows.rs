//! One side of a copy, and access to its bytes where they are host memory.

use std::ops::Range;
use std::sync::Arc;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MemoryRef, Side, Transfer};

use crate::errors::{Outcome, require};
use crate::sys::pages::HostPages;

/// What keeps the memory of some rows valid.
#[derive(Clone)]
enum Owner {
    /// The program, which named the rows in a copy.
    Program,
    Pages(Arc<HostPages>),
    /// A buffer that is reached only through the rows.
    Buffer(#[expect(dead_code, reason = "it is only kept alive")] Arc<Vec<u8>>),
}

/// The source or the destination of a copy: layers of rows of bytes.
///
/// The rows may be on a device, where this process cannot reach them. Only the tables of allocations can tell. A
/// session's device addresses are inaccessible here, so access to such rows ends in a fault and changes nothing.
#[derive(Clone)]
pub struct Rows {
    side: Side,
    extent: [u64; 3],
    owner: Owner,
}

/// The two sides of a copy, which have the same extent.
#[derive(Clone)]
pub struct RowCopy {
    /// The source.
    pub from: Rows,
    /// The destination.
    pub to: Rows,
}

/// Splits an extent into parts of at most `max_bytes`, and returns the position and the extent of each.
pub fn split_extent(extent: [u64; 3], max_bytes: u64) -> impl Iterator<Item = ([u64; 3], [u64; 3])> {
    let width = extent[0].min(max_bytes);
    let height = extent[1].min(max_bytes / width);
    let depth = if height == extent[1] { extent[2].min(max_bytes / (width * height)) } else { 1 };
    let step = [width, height, depth];
    let along = move |axis: usize| (0..extent[axis]).step_by(step[axis] as usize);
    let starts = along(2).flat_map(move |z| along(1).flat_map(move |y| along(0).map(move |x| [x, y, z])));
    starts.map(move |at| (at, [0, 1, 2].map(|axis| step[axis].min(extent[axis] - at[axis]))))
}

/// Moves a side's origin.
pub fn shift(side: Side, by: [u64; 3]) -> Side {
    Side { origin: [0, 1, 2].map(|axis| side.origin[axis].saturating_add(by[axis])), ..side }
}

impl Rows {
    /// Makes rows of zeros in a buffer of their own.
    pub fn zeroed(extent: [u64; 3]) -> Rows {
        let len_bytes = extent.into_iter().fold(1, u64::saturating_mul);
        let mut buffer = vec![0; len_bytes as usize];
        Rows { side: Side::packed(buffer.as_mut_ptr() as u64, extent), extent, owner: Owner::Buffer(Arc::new(buffer)) }
    }

    /// Makes rows in some pages. Fails unless the rows lie within those pages.
    pub fn in_pages(pages: &Arc<HostPages>, side: Side, extent: [u64; 3]) -> Outcome<Rows> {
        let span = side.span(extent).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        require(pages.range().start <= span.start && span.end <= pages.range().end)?;
        Ok(Rows { side, extent, owner: Owner::Pages(pages.clone()) })
    }

    /// Returns where the rows are.
    pub fn side(&self) -> Side {
        self.side
    }

    /// Returns the bytes in a row, the rows in a layer, and the layers.
    pub fn extent(&self) -> [u64; 3] {
        self.extent
    }

    /// Returns the size of all rows together.
    pub fn len_bytes(&self) -> u64 {
        self.extent.into_iter().fold(1, u64::saturating_mul)
    }

    /// Returns the addresses from the first byte to the last. Fails for an array.
    pub fn span(&self) -> Outcome<Range<u64>> {
        self.side.span(self.extent).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Returns the part at a position, cut off where the rows end.
    pub fn part(&self, at: [u64; 3], extent: [u64; 3]) -> Rows {
        let extent = [0, 1, 2].map(|axis| extent[axis].min(self.extent[axis].saturating_sub(at[axis])));
        Rows { side: shift(self.side, at), extent, owner: self.owner.clone() }
    }

    /// Returns the address of each row. An array has none.
    fn starts(&self) -> impl Iterator<Item = *mut u8> + use<> {
        let Rows { side, extent, .. } = *self;
        let (base, layers) = match side.base {
            MemoryRef::Host(base) | MemoryRef::Device(base) => (base, extent[2]),
            MemoryRef::Array(_) => (0, 0),
        };
        let rows_of = move |layer| (0..extent[1]).filter_map(move |row| side.offset([0, row, layer]));
        (0..layers).flat_map(rows_of).map(move |offset| (base + offset) as *mut u8)
    }

    /// Runs `access` while the memory is valid. Does nothing if the memory has been released.
    fn while_valid<T>(&self, access: impl FnOnce() -> T) -> Option<T> {
        let _valid = match &self.owner {
            Owner::Pages(pages) => Some(pages.keep_valid()?),
            Owner::Program | Owner::Buffer(_) => None,
        };
        Some(access())
    }

    /// Returns the rows' bytes with no gaps. They are gathered in `buffer`, unless they are one row of the program's.
    pub fn read<'a>(&'a self, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        // SAFETY: the owner keeps each row valid for as long as the slice is used.
        let row = |start: *mut u8| unsafe { std::slice::from_raw_parts(start, self.extent[0] as usize) };
        if matches!(self.owner, Owner::Program) && self.extent[1..] == [1, 1] {
            return self.starts().next().map(row).unwrap_or_default();
        }
        buffer.clear();
        self.while_valid(|| {
            for start in self.starts() {
                buffer.extend_from_slice(row(start));
            }
        });
        buffer
    }

    /// Shows each row to `visit`, without copying it.
    pub fn for_each_row(&self, mut visit: impl FnMut(&[u8])) {
        self.while_valid(|| {
            for start in self.starts() {
                // SAFETY: the owner keeps the row valid.
                visit(unsafe { std::slice::from_raw_parts(start, self.extent[0] as usize) });
            }
        });
    }

    /// Has `fill` write each row. Its first argument is the row's offset among all the bytes.
    pub fn write(&self, fill: impl Fn(usize, &mut [u8])) {
        let row_bytes = self.extent[0] as usize;
        self.while_valid(|| {
            for (index, start) in self.starts().enumerate() {
                // SAFETY: the owner keeps the row valid, and a copy has its destination to itself.
                fill(index * row_bytes, unsafe { std::slice::from_raw_parts_mut(start, row_bytes) });
            }
        });
    }
}

impl RowCopy {
    /// Stands for a copy that the program has asked for.
    ///
    /// # Safety
    /// Each side that is host memory must be valid, and left alone, whenever CUDA may make the copy.
    pub unsafe fn of_program(Transfer { from, to, extent }: Transfer) -> RowCopy {
        let rows = |side| Rows { side, extent, owner: Owner::Program };
        RowCopy { from: rows(from), to: rows(to) }
    }

    /// Returns the copy's description.
    pub fn transfer(&self) -> Transfer {
        Transfer { from: self.from.side, to: self.to.side, extent: self.from.extent }
    }

    /// Splits the copy into parts of at most `max_bytes`.
    pub fn parts(&self, max_bytes: u64) -> impl Iterator<Item = RowCopy> {
        let part = |(at, extent)| RowCopy { from: self.from.part(at, extent), to: self.to.part(at, extent) };
        split_extent(self.from.extent, max_bytes).map(part)
    }

    /// Makes the copy with the CPU. Both sides are host memory, and may overlap.
    pub fn run_on_cpu(&self) {
        let row_bytes = self.from.extent[0].min(self.to.extent[0]) as usize;
        let copy_rows = || {
            for (from, to) in self.from.starts().zip(self.to.starts()) {
                // SAFETY: the owners keep both rows valid, and neither is shorter than this.
                unsafe { std::ptr::copy(from, to, row_bytes) };
            }
        };
        self.from.while_valid(|| self.to.while_valid(copy_rows));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_an_extent_exactly_once() {
        for extent in [[250, 1, 1], [250, 3, 2], [30, 7, 3], [10, 3, 8], [1, 1, 1], [100, 1, 4]] {
            let mut seen = std::collections::HashSet::new();
            for (at, part) in split_extent(extent, 100) {
                assert!(part.iter().product::<u64>() <= 100);
                for index in 0..part.iter().product::<u64>() {
                    let point =
                        [at[0] + index % part[0], at[1] + index / part[0] % part[1], at[2] + index / part[0] / part[1]];
                    assert!((0..3).all(|axis| point[axis] < extent[axis]) && seen.insert(point));
                }
            }
            assert_eq!(seen.len() as u64, extent.iter().product::<u64>());
        }
    }

    #[test]
    fn a_part_never_reaches_beyond_its_rows() {
        let whole = Rows::zeroed([4, 3, 1]);
        whole.part([2, 1, 0], [100, 100, 100]).write(|_, row| row.fill(7));
        whole.part([9, 0, 0], [1, 1, 1]).write(|_, row| row.fill(8));
        assert_eq!(whole.read(&mut Vec::new()), [0, 0, 0, 0, 0, 0, 7, 7, 0, 0, 7, 7]);
    }

    #[test]
    fn released_pages_are_not_touched() {
        let mut memory = [1u8; 8];
        let start = memory.as_mut_ptr() as u64;
        // SAFETY: the memory outlives the pages.
        let pages = unsafe { HostPages::of_program(start..start + 8) };
        assert!(Rows::in_pages(&pages, Side::packed(start + 1, [8, 1, 1]), [8, 1, 1]).is_err());
        let rows = Rows::in_pages(&pages, Side::packed(start, [8, 1, 1]), [8, 1, 1]).unwrap();
        rows.write(|_, row| row.fill(2));
        pages.release().unwrap();
        rows.write(|_, row| row.fill(3));
        assert_eq!(memory, [2; 8]);
    }
}
