//! Matrices that are spread over the registers of a warp. Products are summed in double precision and rounded
//! once, which PTX allows; a real card's last bits may differ.
#![forbid(unsafe_code)]

use super::Fault;
use super::grid::Env;
use super::warp::{Frame, Warp};
use crate::number::TF32;
use crate::program::*;

impl Element {
    fn decode(self, bits: u64) -> f64 {
        let unused = 64 - self.bits;
        match self.format {
            Some(TF32) => TF32.decode(bits >> 13),
            Some(format) => format.decode(bits),
            None if self.signed => ((bits << unused) as i64 >> unused) as f64,
            None => bits as f64,
        }
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }
}

impl Fragment {
    /// Each element's lane, register, shift there, and place in the matrix.
    fn elements(&self) -> impl Iterator<Item = (usize, Src, u32, usize)> {
        let per_lane = self.places.len() / WARP_SIZE;
        let per_register = per_lane / self.registers.len();
        self.places.iter().enumerate().map(move |(at, &place)| {
            let shift = (at % per_register) as u32 * self.element.bits;
            (at / per_lane, self.registers[at % per_lane / per_register], shift, place)
        })
    }
}

impl Warp {
    /// The bits of each element, row after row.
    fn gather(&self, env: &Env, frame: Frame, fragment: &Fragment) -> Vec<u64> {
        let mut matrix = vec![0; fragment.rows * fragment.columns];
        for (lane, register, shift, place) in fragment.elements() {
            matrix[place] = self.row(env, frame, register)[lane] >> shift & fragment.element.mask();
        }
        matrix
    }

    fn scatter(&mut self, frame: Frame, fragment: &Fragment, matrix: &[u64]) {
        for (lane, register, shift, place) in fragment.elements() {
            let Src::Reg(register) = register else { continue };
            let value = &mut self.registers[frame.registers + register as usize][lane];
            *value = if shift == 0 { 0 } else { *value } | (matrix[place] & fragment.element.mask()) << shift;
        }
    }

    pub fn matrix(&mut self, env: &mut Env, frame: Frame, matrix: &Matrix) -> Result<(), Fault> {
        match matrix {
            Matrix::Move { to, from } => self.scatter(frame, to, &self.gather(env, frame, from)),
            Matrix::Multiply { to, from, saturate } => {
                let values = |it: &Fragment| {
                    self.gather(env, frame, it).into_iter().map(|bits| it.element.decode(bits)).collect()
                };
                let ([a, b, c], n, k): ([Vec<f64>; 3], _, _) =
                    (from.each_ref().map(values), to.columns, from[0].columns);
                let sum = |at: usize| (0..k).fold(c[at], |sum, i| a[at / n * k + i].mul_add(b[i * n + at % n], sum));
                let encode = |value: f64| match to.element.format {
                    Some(format) => format.nearest(value),
                    None if *saturate => value as i32 as u64,
                    None => value as i64 as u64,
                };
                self.scatter(frame, to, &(0..c.len()).map(sum).map(encode).collect::<Vec<_>>());
            }
            Matrix::Transfer { fragment, at, stride, by_columns, store } => {
                let (starts, bytes) = (self.addresses(env, frame, at), fragment.element.bits as usize / 8);
                let stride = stride.map(|stride| self.row(env, frame, stride)[0] as u32 as usize);
                let mut matrix = self.gather(env, frame, fragment);
                for (place, value) in matrix.iter_mut().enumerate() {
                    let (row, column) = (place / fragment.columns, place % fragment.columns);
                    let (start, index) = match stride {
                        None => (starts[row], column),
                        Some(stride) if *by_columns => (starts[0], column * stride + row),
                        Some(stride) => (starts[0], row * stride + column),
                    };
                    let address = start.wrapping_add((index * bytes) as u64);
                    let memory = env.memory.locate(&mut self.local[0], at.space, address, bytes, *store)?;
                    if *store { memory.store(0, bytes, *value) } else { *value = memory.load(0, bytes) }
                }
                if *store { env.changed = true } else { self.scatter(frame, fragment, &matrix) }
            }
        }
        Ok(())
    }
}
