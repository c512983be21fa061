//! Samples textures, and loads from and stores to surfaces.

use outboard_abi::cuda::*;

use super::Fault;
use super::env::Env;
use super::warp::{Frame, Warp};
use crate::number::F16;
use crate::objects::ElementFormat;
use crate::program::{Boundary, TextureAccess, TextureOp};
use crate::require;

/// A texture or a surface: elements in rows, and rows in slices or layers.
#[derive(Clone, Copy)]
pub struct Texture {
    /// The device address of the first element.
    pub address: u64,
    /// The distance between the starts of two rows.
    pub pitch_bytes: u64,
    /// The number of elements in a row, of rows in a slice, and of slices or layers. Each is at least 1.
    pub size: [u64; 3],
    /// The format of each channel.
    pub format: CUarray_format,
    /// The number of channels in an element.
    pub channels: usize,
    /// How a coordinate outside the texture is treated, along each axis.
    pub address_modes: [CUaddress_mode; 3],
    /// Whether a sample is one element, or is interpolated.
    pub filter: CUfilter_mode,
    /// The `CU_TRSF_*` flags.
    pub flags: u32,
    /// The colour outside the texture, for the border mode.
    pub border: [f32; 4],
}

/// Returns the size of one channel, if the simulator supports the format.
pub fn channel_bytes(format: CUarray_format) -> Option<usize> {
    match format {
        CU_AD_FORMAT_UNSIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT8 => Some(1),
        CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => Some(2),
        CU_AD_FORMAT_UNSIGNED_INT32 | CU_AD_FORMAT_SIGNED_INT32 | CU_AD_FORMAT_FLOAT => Some(4),
        _ => None,
    }
}

impl ElementFormat {
    /// Returns the size of one element, or fails if the format is invalid or not supported.
    pub fn element_bytes(self) -> crate::Result<usize> {
        let channel_bytes = channel_bytes(self.channel).ok_or(CUDA_ERROR_NOT_SUPPORTED)?;
        require(matches!(self.channels, 1 | 2 | 4), CUDA_ERROR_INVALID_VALUE)?;
        Ok(channel_bytes * self.channels as usize)
    }
}

/// The four channels of an element or a sample, as registers hold them.
type Texel = [u32; 4];

impl Texture {
    /// Describes rows with no gaps between them, which are read with no filter. A size of 0 counts as 1.
    pub fn packed(address: u64, size: [usize; 3], format: ElementFormat) -> crate::Result<Texture> {
        Ok(Texture {
            address,
            pitch_bytes: size[0].saturating_mul(format.element_bytes()?) as u64,
            size: size.map(|len| len.max(1) as u64),
            format: format.channel,
            channels: format.channels as usize,
            address_modes: [CU_TR_ADDRESS_MODE_CLAMP; 3],
            filter: CU_TR_FILTER_MODE_POINT,
            flags: 0,
            border: [0.0; 4],
        })
    }

    fn channel_bytes(&self) -> usize {
        channel_bytes(self.format).unwrap_or(1)
    }

    fn element_bytes(&self) -> u64 {
        (self.channel_bytes() * self.channels) as u64
    }

    fn has_normalized_coordinates(&self) -> bool {
        self.flags & CU_TRSF_NORMALIZED_COORDINATES != 0
    }

    fn address_of(&self, x_bytes: u64, y: u64, z: u64) -> u64 {
        self.address + (z * self.size[1] + y) * self.pitch_bytes + x_bytes
    }

    /// Turns a channel's bits in memory into the 32 bits that a register gets.
    fn widen(&self, raw: u64) -> u32 {
        let bits = 8 * self.channel_bytes() as u32;
        let signed = (raw as i32) << (32 - bits) >> (32 - bits);
        // A narrow integer becomes a fraction of its type's largest value, unless the flag says otherwise.
        let is_fraction = self.flags & CU_TRSF_READ_AS_INTEGER == 0 && bits < 32;
        match (self.format, is_fraction) {
            (CU_AD_FORMAT_HALF, _) => (F16.decode(raw) as f32).to_bits(),
            (CU_AD_FORMAT_SIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT16, false) => signed as u32,
            (CU_AD_FORMAT_SIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT16, true) => {
                (signed as f32 / ((1 << (bits - 1)) - 1) as f32).max(-1.0).to_bits()
            }
            (_, true) => (raw as f32 / ((1 << bits) - 1) as f32).to_bits(),
            (_, false) => raw as u32,
        }
    }

    /// Brings an index into the texture by its axis's address mode. Returns nothing where the border's colour applies.
    fn apply_address_mode(&self, axis: usize, index: i64) -> Option<u64> {
        let size = self.size[axis] as i64;
        let inside = match self.address_modes[axis] {
            CU_TR_ADDRESS_MODE_BORDER if !(0..size).contains(&index) => return None,
            CU_TR_ADDRESS_MODE_WRAP if self.has_normalized_coordinates() => index.rem_euclid(size),
            CU_TR_ADDRESS_MODE_MIRROR if self.has_normalized_coordinates() => {
                let in_period = index.rem_euclid(2 * size);
                in_period.min(2 * size - 1 - in_period)
            }
            _ => index.clamp(0, size - 1),
        };
        Some(inside as u64)
    }

    /// Reads the element at an integer position.
    fn fetch(&self, env: &mut Env, position: &[i64], layer: u64) -> Result<Texel, Fault> {
        let mut inside = [0, 0, layer];
        for (axis, &index) in position.iter().enumerate() {
            let Some(index) = self.apply_address_mode(axis, index) else { return Ok(self.border.map(f32::to_bits)) };
            inside[axis] = index;
        }
        let [x, y, z] = inside;
        let start = self.address_of(x * self.element_bytes(), y, z);
        let size = self.channel_bytes();
        let mut texel = [0; 4];
        for (channel, value) in texel.iter_mut().enumerate().take(self.channels) {
            *value = self.widen(env.memory.read(&mut [], start + (channel * size) as u64, size)?);
        }
        Ok(texel)
    }

    /// Samples the texture at a floating-point position.
    fn sample(&self, env: &mut Env, position: &[f32], layer: u64) -> Result<Texel, Fault> {
        let in_elements = position.iter().zip(self.size).map(|(&coordinate, size)| {
            f64::from(if self.has_normalized_coordinates() { coordinate * size as f32 } else { coordinate })
        });
        if self.filter == CU_TR_FILTER_MODE_POINT {
            let position: Vec<i64> = in_elements.map(|coordinate| coordinate.floor() as i64).collect();
            return self.fetch(env, &position, layer);
        }
        // Linear filtering measures from the centres of elements. The hardware keeps eight bits of each fraction.
        let fixed_point: Vec<i64> = in_elements.map(|coordinate| ((coordinate - 0.5) * 256.0).round() as i64).collect();
        let mut sums = [0.0; 4];
        // Each bit of `corner` chooses the lower or the upper neighbour along one axis.
        for corner in 0..1 << fixed_point.len() {
            let mut neighbour = Vec::new();
            let mut weight = 1.0;
            for (axis, coordinate) in fixed_point.iter().enumerate() {
                let step = (corner >> axis) & 1;
                let fraction = (coordinate & 255) as f64 / 256.0;
                neighbour.push((coordinate >> 8) + step);
                weight *= if step == 1 { fraction } else { 1.0 - fraction };
            }
            if weight > 0.0 {
                let texel = self.fetch(env, &neighbour, layer)?;
                for (sum, bits) in sums.iter_mut().zip(texel) {
                    *sum += weight * f64::from(f32::from_bits(bits));
                }
            }
        }
        Ok(sums.map(|sum| (sum as f32).to_bits()))
    }

    /// Returns the address of an access to a surface, or nothing if the access is dropped. Its x counts bytes.
    fn surface_address(
        &self,
        position: &[i64],
        layer: u64,
        len_bytes: usize,
        boundary: Boundary,
    ) -> Result<Option<u64>, Fault> {
        let [width, height, depth] = self.size.map(|size| size as i64);
        let last = [(width * self.element_bytes() as i64 - len_bytes as i64).max(0), height - 1, depth - 1];
        let mut wanted = [0, 0, layer as i64];
        wanted[..position.len()].copy_from_slice(position);
        let clamped: [i64; 3] = std::array::from_fn(|axis| wanted[axis].clamp(0, last[axis]));
        match boundary {
            Boundary::Zero if clamped != wanted => Ok(None),
            Boundary::Trap if clamped != wanted => {
                Err(Fault::new(CUDA_ERROR_ILLEGAL_ADDRESS, "an access outside a surface"))
            }
            _ => Ok(Some(self.address_of(clamped[0] as u64, clamped[1] as u64, clamped[2] as u64))),
        }
    }
}

impl Warp {
    /// Executes a texture or surface instruction in one lane.
    pub fn access_texture(
        &mut self,
        env: &mut Env,
        frame: Frame,
        lane: usize,
        access: &TextureAccess,
    ) -> Result<(), Fault> {
        let value = |source| self.read(env, frame, source)[lane];
        let Some(&texture) = env.memory.space.textures.get(&value(access.object).into()) else {
            return Err(Fault::new(CUDA_ERROR_ILLEGAL_ADDRESS, "use of a texture or surface that does not exist"));
        };
        let layer = access.layer.map_or(0, |layer| u64::from(value(layer) as u32));
        let position: Vec<i64> = access.coordinates.iter().map(|&source| (value(source) as i32).into()).collect();
        match &access.op {
            TextureOp::Sample { to, has_float_coordinates } => {
                let layer = layer.min(texture.size[2] - 1);
                let texel = if *has_float_coordinates {
                    let position: Vec<f32> = position.iter().map(|&bits| f32::from_bits(bits as u32)).collect();
                    texture.sample(env, &position, layer)?
                } else {
                    texture.fetch(env, &position, layer)?
                };
                for (&register, channel) in to.iter().zip(texel) {
                    self.set(frame, register, lane, channel.into());
                }
            }
            &TextureOp::Load { ref to, element_bytes, boundary } => {
                let start = texture.surface_address(&position, layer, element_bytes * to.len(), boundary)?;
                for (index, &register) in to.iter().enumerate() {
                    let value = match start {
                        Some(start) => {
                            env.memory.read(&mut [], start + (index * element_bytes) as u64, element_bytes)?
                        }
                        None => 0,
                    };
                    self.set(frame, register, lane, value);
                }
            }
            &TextureOp::Store { ref from, element_bytes, boundary } => {
                let start = texture.surface_address(&position, layer, element_bytes * from.len(), boundary)?;
                let Some(start) = start else { return Ok(()) };
                for (index, &source) in from.iter().enumerate() {
                    let value = self.read(env, frame, source)[lane];
                    env.memory.write(&mut [], start + (index * element_bytes) as u64, element_bytes, value)?;
                }
            }
        }
        Ok(())
    }
}
