//! Executes the tensor cores' instructions, whose matrices are spread over the registers of a warp.
//!
//! Products are summed in double precision and rounded once, which PTX allows. A real GPU's last bits may differ.

use super::Fault;
use super::env::Env;
use super::warp::{Frame, Warp};
use crate::number::{TF32, TF32_SHIFT};
use crate::program::*;
use crate::raw::Access;

impl Element {
    fn decode(self, bits: u64) -> f64 {
        let unused_bits = 64 - self.bits;
        match self.format {
            Some(TF32) => TF32.decode(bits >> TF32_SHIFT),
            Some(format) => format.decode(bits),
            None if self.is_signed => ((bits << unused_bits) as i64 >> unused_bits) as f64,
            None => bits as f64,
        }
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }
}

/// Where one element of a matrix lies in a warp's registers.
struct ElementLocation {
    lane: usize,
    register: Src,
    /// The element's position in the register, in bits.
    shift: u32,
    /// The element's index in the matrix, counting row after row.
    position: usize,
}

impl Fragment {
    fn locations(&self) -> impl Iterator<Item = ElementLocation> {
        let per_lane = self.positions.len() / WARP_SIZE;
        let per_register = per_lane / self.registers.len();
        self.positions.iter().enumerate().map(move |(index, &position)| ElementLocation {
            lane: index / per_lane,
            register: self.registers[index % per_lane / per_register],
            shift: (index % per_register) as u32 * self.element.bits,
            position,
        })
    }
}

impl Warp {
    /// Returns the bits of each element of a matrix, row after row.
    fn read_matrix(&self, env: &Env, frame: Frame, fragment: &Fragment) -> Vec<u64> {
        let mut matrix = vec![0; fragment.rows * fragment.columns];
        for ElementLocation { lane, register, shift, position } in fragment.locations() {
            matrix[position] = (self.read(env, frame, register)[lane] >> shift) & fragment.element.mask();
        }
        matrix
    }

    fn write_matrix(&mut self, frame: Frame, fragment: &Fragment, matrix: &[u64]) {
        for ElementLocation { lane, register, shift, position } in fragment.locations() {
            let Src::Reg(register) = register else { continue };
            let value = &mut self.registers[frame.index_of(register)][lane];
            // A register's lowest element comes first.
            if shift == 0 {
                *value = 0;
            }
            *value |= (matrix[position] & fragment.element.mask()) << shift;
        }
    }

    /// Executes an instruction of the tensor cores, in all lanes.
    pub fn execute_matrix(&mut self, env: &mut Env, frame: Frame, op: &MatrixOp) -> Result<(), Fault> {
        match op {
            MatrixOp::Move { to, from } => {
                let matrix = self.read_matrix(env, frame, from);
                self.write_matrix(frame, to, &matrix);
            }
            MatrixOp::Multiply { to, from, saturates } => {
                let encode = |value: f64| match to.element.format {
                    Some(format) => format.nearest(value),
                    None if *saturates => value as i32 as u64,
                    None => value as i64 as u64,
                };
                let result: Vec<u64> = self.multiply_add(env, frame, from).into_iter().map(encode).collect();
                self.write_matrix(frame, to, &result);
            }
            MatrixOp::Transfer { fragment, at, layout, access } => {
                self.transfer_matrix(env, frame, fragment, at, *layout, *access)?;
            }
        }
        Ok(())
    }

    /// Returns `a * b + c` for three matrices, row after row.
    fn multiply_add(&self, env: &Env, frame: Frame, operands: &[Fragment; 3]) -> Vec<f64> {
        let numbers = |fragment: &Fragment| -> Vec<f64> {
            self.read_matrix(env, frame, fragment).into_iter().map(|bits| fragment.element.decode(bits)).collect()
        };
        let [a, b, mut sums] = operands.each_ref().map(numbers);
        let terms = operands[0].columns;
        let columns = operands[2].columns;
        for (position, sum) in sums.iter_mut().enumerate() {
            let row = position / columns;
            let column = position % columns;
            for term in 0..terms {
                *sum = a[row * terms + term].mul_add(b[term * columns + column], *sum);
            }
        }
        sums
    }

    fn transfer_matrix(
        &mut self,
        env: &mut Env,
        frame: Frame,
        fragment: &Fragment,
        at: &Address,
        layout: MatrixLayout,
        access: Access,
    ) -> Result<(), Fault> {
        let starts = self.addresses(env, frame, at);
        let element_bytes = fragment.element.bits as usize / 8;
        let stride = match layout {
            MatrixLayout::RowPerLane => 0,
            MatrixLayout::RowMajor { stride } | MatrixLayout::ColumnMajor { stride } => {
                self.read(env, frame, stride)[0] as u32 as usize
            }
        };
        let mut matrix = self.read_matrix(env, frame, fragment);
        for (position, value) in matrix.iter_mut().enumerate() {
            let row = position / fragment.columns;
            let column = position % fragment.columns;
            let (start, index) = match layout {
                MatrixLayout::RowPerLane => (starts[row], column),
                MatrixLayout::RowMajor { .. } => (starts[0], row * stride + column),
                MatrixLayout::ColumnMajor { .. } => (starts[0], column * stride + row),
            };
            let address = start.wrapping_add((index * element_bytes) as u64);
            let bytes = env.memory.locate(&mut self.local[0], at.space, address, element_bytes, access)?;
            match access {
                Access::Read => *value = bytes.load(0, element_bytes),
                Access::Write => bytes.store(0, element_bytes, *value),
            }
        }
        match access {
            Access::Read => self.write_matrix(frame, fragment, &matrix),
            Access::Write => env.activity.has_stored = true,
        }
        Ok(())
    }
}
