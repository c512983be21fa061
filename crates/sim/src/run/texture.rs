//! Reading textures, and reading and writing surfaces.
#![forbid(unsafe_code)]

use outboard_abi::cuda::*;

use super::Fault;
use super::grid::Env;
use super::warp::{Frame, Warp};
use crate::number::F16;
use crate::program::{Boundary, ImageAccess, ImageOp};

/// Elements laid out in rows, and rows in slices or layers.
#[derive(Clone, Copy)]
pub struct Texture {
    pub address: u64,
    pub pitch_bytes: u64,
    pub size: [u64; 3],
    pub format: CUarray_format,
    pub channels: usize,
    pub address_modes: [CUaddress_mode; 3],
    pub filter: CUfilter_mode,
    pub flags: u32,
    pub border: [f32; 4],
}

/// The size of one channel, in the formats that the simulator has.
pub fn element_bytes(format: CUarray_format) -> Option<usize> {
    match format {
        CU_AD_FORMAT_UNSIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT8 => Some(1),
        CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => Some(2),
        CU_AD_FORMAT_UNSIGNED_INT32 | CU_AD_FORMAT_SIGNED_INT32 | CU_AD_FORMAT_FLOAT => Some(4),
        _ => None,
    }
}

type Texel = [u32; 4];

impl Texture {
    fn channel_bytes(&self) -> usize {
        element_bytes(self.format).unwrap_or(1)
    }

    fn texel_bytes(&self) -> u64 {
        (self.channel_bytes() * self.channels) as u64
    }

    fn address_of(&self, x_bytes: u64, y: u64, z: u64) -> u64 {
        self.address + (z * self.size[1] + y) * self.pitch_bytes + x_bytes
    }

    /// A channel as a register holds it.
    fn widen(&self, raw: u64) -> u32 {
        let bits = 8 * self.channel_bytes() as u32;
        let signed = (raw as i32) << (32 - bits) >> (32 - bits);
        let promoted = self.flags & CU_TRSF_READ_AS_INTEGER == 0 && bits < 32;
        match (self.format, promoted) {
            (CU_AD_FORMAT_HALF, _) => (F16.decode(raw) as f32).to_bits(),
            (CU_AD_FORMAT_SIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT16, false) => signed as u32,
            (CU_AD_FORMAT_SIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT16, true) => {
                (signed as f32 / ((1 << (bits - 1)) - 1) as f32).max(-1.0).to_bits()
            }
            (_, true) => (raw as f32 / ((1 << bits) - 1) as f32).to_bits(),
            (_, false) => raw as u32,
        }
    }

    /// Brings an index inside, or gives nothing where the border's colour applies.
    fn fold(&self, axis: usize, index: i64) -> Option<u64> {
        let (size, normalized) = (self.size[axis] as i64, self.flags & CU_TRSF_NORMALIZED_COORDINATES != 0);
        Some(match self.address_modes[axis] {
            CU_TR_ADDRESS_MODE_BORDER => Some(index).filter(|index| (0..size).contains(index))?,
            CU_TR_ADDRESS_MODE_WRAP if normalized => index.rem_euclid(size),
            CU_TR_ADDRESS_MODE_MIRROR if normalized => index.rem_euclid(2 * size).min((!index).rem_euclid(2 * size)),
            _ => index.clamp(0, size - 1),
        } as u64)
    }

    fn fetch(&self, env: &mut Env, position: &[i64], layer: u64) -> Result<Texel, Fault> {
        let mut at = [0, 0, layer];
        for (axis, &index) in position.iter().enumerate() {
            let Some(index) = self.fold(axis, index) else { return Ok(self.border.map(f32::to_bits)) };
            at[axis] = index;
        }
        let (start, bytes) = (self.address_of(at[0] * self.texel_bytes(), at[1], at[2]), self.channel_bytes());
        let mut texel = [0; 4];
        for (channel, value) in texel.iter_mut().enumerate().take(self.channels) {
            *value = self.widen(env.memory.read(&mut Vec::new(), start + (channel * bytes) as u64, bytes)?);
        }
        Ok(texel)
    }

    fn sample(&self, env: &mut Env, position: &[f32], layer: u64) -> Result<Texel, Fault> {
        let normalized = self.flags & CU_TRSF_NORMALIZED_COORDINATES != 0;
        let scaled =
            position.iter().zip(self.size).map(|(&at, size)| f64::from(if normalized { at * size as f32 } else { at }));
        if self.filter == CU_TR_FILTER_MODE_POINT {
            return self.fetch(env, &scaled.map(|at| at.floor() as i64).collect::<Vec<_>>(), layer);
        }
        // The hardware keeps eight bits of each fraction.
        let fixed: Vec<i64> = scaled.map(|at| ((at - 0.5) * 256.0).round() as i64).collect();
        let mut sum = [0.0; 4];
        for corner in 0..1 << fixed.len() {
            let steps = fixed.iter().enumerate().map(|(axis, at)| (at, corner >> axis & 1));
            let share = |(at, step): (&i64, i64)| if step == 1 { at & 255 } else { 256 - (at & 255) } as f64 / 256.0;
            let weight: f64 = steps.clone().map(share).product();
            if weight > 0.0 {
                let texel = self.fetch(env, &steps.map(|(at, step)| (at >> 8) + step).collect::<Vec<_>>(), layer)?;
                sum.iter_mut().zip(texel).for_each(|(sum, bits)| *sum += weight * f64::from(f32::from_bits(bits)));
            }
        }
        Ok(sum.map(|value| (value as f32).to_bits()))
    }

    /// The address of `len` bytes of a surface, or nothing if the access is to be dropped.
    fn surface(&self, position: &[i64], layer: u64, len: usize, boundary: Boundary) -> Result<Option<u64>, Fault> {
        let [width, height, depth] = self.size.map(|size| size as i64);
        let last = [(width * self.texel_bytes() as i64 - len as i64).max(0), height - 1, depth - 1];
        let mut at = [0, 0, layer as i64];
        at[..position.len()].copy_from_slice(position);
        let inside: [i64; 3] = std::array::from_fn(|axis| at[axis].clamp(0, last[axis]));
        match boundary {
            Boundary::Zero if inside != at => Ok(None),
            Boundary::Trap if inside != at => {
                Err(Fault(CUDA_ERROR_ILLEGAL_ADDRESS, "an access outside a surface".into()))
            }
            _ => Ok(Some(self.address_of(inside[0] as u64, inside[1] as u64, inside[2] as u64))),
        }
    }
}

impl Warp {
    pub fn image(&mut self, env: &mut Env, frame: Frame, lane: usize, access: &ImageAccess) -> Result<(), Fault> {
        let value = |source| self.row(env, frame, source)[lane];
        let Some(&texture) = env.memory.space.textures.get(&value(access.object)) else {
            return Err(Fault(CUDA_ERROR_ILLEGAL_ADDRESS, "use of a texture or surface that does not exist".into()));
        };
        let layer = access.layer.map_or(0, |layer| u64::from(value(layer) as u32));
        let position: Vec<i64> = access.coordinates.iter().map(|&it| (value(it) as i32).into()).collect();
        match &access.kind {
            ImageOp::Sample { to, float_coordinates } => {
                let layer = layer.min(texture.size[2] - 1);
                let texel = if *float_coordinates {
                    texture.sample(
                        env,
                        &position.iter().map(|&it| f32::from_bits(it as u32)).collect::<Vec<_>>(),
                        layer,
                    )?
                } else {
                    texture.fetch(env, &position, layer)?
                };
                to.iter().zip(texel).for_each(|(&register, value)| self.set(frame, register, lane, value.into()));
            }
            ImageOp::Load { to, bytes, boundary } => {
                let start = texture.surface(&position, layer, bytes * to.len(), *boundary)?;
                for (index, &register) in to.iter().enumerate() {
                    let read = |start| env.memory.read(&mut Vec::new(), start + (index * bytes) as u64, *bytes);
                    self.set(frame, register, lane, start.map_or(Ok(0), read)?);
                }
            }
            ImageOp::Store { from, bytes, boundary } => {
                let Some(start) = texture.surface(&position, layer, bytes * from.len(), *boundary)? else {
                    return Ok(());
                };
                for (index, &source) in from.iter().enumerate() {
                    let value = self.row(env, frame, source)[lane];
                    env.memory.write(&mut Vec::new(), start + (index * bytes) as u64, *bytes, value)?;
                }
            }
        }
        Ok(())
    }
}
