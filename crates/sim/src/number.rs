//! Floating-point formats, and correctly rounded arithmetic in each of them in every rounding mode.
//!
//! Each operation returns an [`Unrounded`]: the nearest `f64`, and the side of it on which the true result lies. That
//! is enough to round to any format that is no wider, so the processor's own rounding mode is never changed.

/// A rounding mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// To the nearest number, and on a tie to the even one.
    Nearest,
    /// To the nearest number, and on a tie away from zero.
    NearestAway,
    /// Towards zero.
    Zero,
    /// Towards minus infinity.
    Down,
    /// Towards plus infinity.
    Up,
}

/// A binary floating-point format: a sign bit, an exponent and a mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    mantissa_bits: u32,
}

/// Double precision.
pub const F64: Format = Format { exponent_bits: 11, mantissa_bits: 52 };
/// Single precision.
pub const F32: Format = Format { exponent_bits: 8, mantissa_bits: 23 };
/// The tensor cores' shortened single precision. A register holds it [`TF32_SHIFT`] bits up.
pub const TF32: Format = Format { exponent_bits: 8, mantissa_bits: 10 };
/// The "brain" format, with the range of single precision.
pub const BF16: Format = Format { exponent_bits: 8, mantissa_bits: 7 };
/// Half precision.
pub const F16: Format = Format { exponent_bits: 5, mantissa_bits: 10 };
/// The 8-bit format with the range of half precision.
pub const E5M2: Format = Format { exponent_bits: 5, mantissa_bits: 2 };
/// The more precise 8-bit format. It has no infinities, and one NaN of each sign.
pub const E4M3: Format = Format { exponent_bits: 4, mantissa_bits: 3 };

/// How far a `tf32` is shifted left in its register, so that it reads as an `f32` too.
pub const TF32_SHIFT: u32 = F32.mantissa_bits - TF32.mantissa_bits;

/// The result of an operation before it is rounded to its format.
#[derive(Clone, Copy, Debug)]
pub struct Unrounded {
    /// The `f64` that is nearest to the true result.
    pub nearest: f64,
    /// A number with the sign of the true result minus `nearest`. Its size means nothing.
    error: f64,
}

impl Unrounded {
    /// Takes a number as the true result.
    pub fn exact(value: f64) -> Unrounded {
        Unrounded { nearest: value, error: 0.0 }
    }

    /// Describes an operation's result. An infinity from finite operands is marked as too large, so that directed
    /// rounding can turn it into the largest finite number.
    fn of(nearest: f64, error: f64, operands: &[f64]) -> Unrounded {
        if nearest.is_finite() {
            Unrounded { nearest, error }
        } else if operands.iter().all(|operand| operand.is_finite()) {
            Unrounded { nearest, error: -nearest }
        } else {
            Unrounded::exact(nearest)
        }
    }
}

impl Format {
    /// Returns the bit that holds the sign.
    pub fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// Returns the exponent of the smallest normal number.
    fn min_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// Returns the bits of the lowest magnitude that is not finite.
    fn infinity(self) -> u64 {
        if self == E4M3 { 0x7F } else { ((1 << self.exponent_bits) - 1) << self.mantissa_bits }
    }

    /// Returns the largest finite number.
    pub fn largest(self) -> f64 {
        self.decode(self.infinity() - 1)
    }

    /// Turns a subnormal number into a zero of the same sign.
    pub fn flush(self, bits: u64) -> u64 {
        if (bits & (self.sign_bit() - 1)) >> self.mantissa_bits == 0 { bits & self.sign_bit() } else { bits }
    }

    /// Returns the number in the low bits of a register.
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            F64 => return f64::from_bits(bits),
            F32 => return f32::from_bits(bits as u32).into(),
            _ => {}
        }
        let magnitude = bits & (self.sign_bit() - 1);
        let value = if magnitude < self.infinity() {
            let binade = (magnitude >> self.mantissa_bits).saturating_sub(1);
            let scale = binade as i32 + self.min_exponent() - self.mantissa_bits as i32;
            (magnitude - (binade << self.mantissa_bits)) as f64 * f64::from_bits(((scale + 1023) as u64) << 52)
        } else if magnitude == self.infinity() && self != E4M3 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign_bit() == 0 { value } else { -value }
    }

    /// Rounds a result to this format, and returns its bits.
    pub fn encode(self, Unrounded { nearest, error }: Unrounded, rounding: Rounding) -> u64 {
        let is_negative = nearest.is_sign_negative();
        let is_inexact = error.abs() > 0.0;
        if nearest.is_nan() {
            return if self == F64 { 0xFFF8 << 48 } else { self.sign_bit() - 1 };
        }
        if nearest.is_infinite() && !is_inexact {
            return self.sign(is_negative) | self.infinity();
        }
        let magnitude = nearest.abs().to_bits();
        // The binade is the range between two powers of two. Subnormal numbers count as part of the first.
        let binade = (magnitude >> 52).saturating_sub(1);
        // With three more bits, a step of one towards the true result crosses no point at which rounding changes.
        let mut mantissa = (magnitude - (binade << 52)) << 3;
        if is_inexact {
            let is_truly_larger = (error < 0.0) == is_negative;
            mantissa = if is_truly_larger { mantissa + 1 } else { mantissa.saturating_sub(1) };
        }
        self.encode_scaled(is_negative, mantissa, binade as i32 - 1074 - 3, rounding)
    }

    fn sign(self, is_negative: bool) -> u64 {
        if is_negative { self.sign_bit() } else { 0 }
    }

    /// Rounds an integer, whose magnitude fits in 64 bits, to this format, and returns its bits.
    pub fn encode_integer(self, value: i128, rounding: Rounding) -> u64 {
        self.encode_scaled(value < 0, value.unsigned_abs() as u64, 0, rounding)
    }

    /// Rounds `mantissa` times two to the power of `scale`.
    fn encode_scaled(self, is_negative: bool, mantissa: u64, scale: i32, rounding: Rounding) -> u64 {
        let sign = self.sign(is_negative);
        let Some(top_bit) = mantissa.checked_ilog2() else { return sign };
        let exponent = (scale + top_bit as i32).max(self.min_exponent());
        let dropped_bits = exponent - self.mantissa_bits as i32 - scale;
        let rounds_outward = rounding == if is_negative { Rounding::Down } else { Rounding::Up };
        let rounded = if dropped_bits <= 0 {
            mantissa << -dropped_bits
        } else {
            // Any count above 64 drops the whole mantissa, and leaves it below the half.
            let dropped_bits = dropped_bits.min(100);
            let half = 1u128 << (dropped_bits - 1);
            let kept = (u128::from(mantissa) >> dropped_bits) as u64;
            let dropped = u128::from(mantissa) & (2 * half - 1);
            let rounds_up = match rounding {
                Rounding::Nearest => dropped > half || (dropped == half && kept & 1 == 1),
                Rounding::NearestAway => dropped >= half,
                Rounding::Zero | Rounding::Down | Rounding::Up => rounds_outward && dropped != 0,
            };
            kept + u64::from(rounds_up)
        };
        // The mantissa's leading bit, and any carry out of it, add to the exponent.
        let magnitude = (((exponent - self.min_exponent()) as u64) << self.mantissa_bits) + rounded;
        let may_overflow = rounds_outward || matches!(rounding, Rounding::Nearest | Rounding::NearestAway);
        let limit = if may_overflow { self.infinity() } else { self.infinity() - 1 };
        sign | magnitude.min(limit)
    }

    /// Returns the bits of the number in this format that is nearest to a value.
    pub fn nearest(self, value: f64) -> u64 {
        self.encode(Unrounded::exact(value), Rounding::Nearest)
    }
}

/// Returns the rounded sum of two numbers, and exactly what the rounding left out.
fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let (large, small) = if a.abs() >= b.abs() { (a, b) } else { (b, a) };
    (a + b, small - ((a + b) - large))
}

/// Returns `a + b`. The rounding mode decides only the sign of a zero.
pub fn add(a: f64, b: f64, rounding: Rounding) -> Unrounded {
    let (mut sum, error) = two_sum(a, b);
    // Opposites cancel to minus zero when rounding down, and to plus zero otherwise.
    if sum == 0.0 && rounding == Rounding::Down {
        sum = -(-a - b);
    }
    Unrounded::of(sum, error, &[a, b])
}

/// Returns a number with the sign of `a * b - c`, where `c` is close to the product. Scaling keeps a tiny difference
/// from underflowing to zero.
fn excess(a: f64, b: f64, c: f64) -> f64 {
    const SCALE: f64 = f64::from_bits((1023 + 200) << 52);
    let (large, small) = if a.abs() >= b.abs() { (a, b) } else { (b, a) };
    if c == 0.0 && a != 0.0 && b != 0.0 {
        a.signum() * b.signum()
    } else if c.abs() < 1e-200 {
        large.mul_add(small * SCALE, -c * SCALE)
    } else {
        a.mul_add(b, -c)
    }
}

/// Returns `a * b`.
pub fn multiply(a: f64, b: f64) -> Unrounded {
    Unrounded::of(a * b, excess(a, b, a * b), &[a, b])
}

/// Returns `a * b + c`, with no rounding in between. The rounding mode decides only the sign of a zero.
pub fn multiply_add(a: f64, b: f64, c: f64, rounding: Rounding) -> Unrounded {
    let mut result = a.mul_add(b, c);
    // This is Boldo and Muller's exact error of a fused multiply-add.
    let product = a * b;
    let product_error = a.mul_add(b, -product);
    let (low, lowest) = two_sum(c, product_error);
    let (high, middle) = two_sum(product, low);
    let error = ((high - result) + middle) + lowest;
    if result == 0.0 && rounding == Rounding::Down {
        result = -(-a).mul_add(b, -c);
    }
    Unrounded::of(result, error, &[a, b, c])
}

/// Returns `a / b`.
pub fn divide(a: f64, b: f64) -> Unrounded {
    let quotient = a / b;
    if b == 0.0 || b.is_infinite() {
        return Unrounded::exact(quotient);
    }
    Unrounded::of(quotient, -excess(quotient, b, a) * b.signum(), &[a, b])
}

/// Returns the square root of `a`.
pub fn square_root(a: f64) -> Unrounded {
    Unrounded::of(a.sqrt(), -excess(a.sqrt(), a.sqrt(), a), &[a])
}

#[cfg(test)]
mod tests {
    use super::{Rounding::*, *};

    fn random_doubles() -> impl Iterator<Item = f64> {
        let step = |x: &u64| Some(x.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
        // Exponents around those of `f32`, so that its overflow and subnormal numbers are reached.
        let narrow = |x: u64| f64::from_bits(x & !(0x7FF << 52) | (860 + (x >> 52) % 300) << 52);
        std::iter::successors(Some(1), step).map(narrow).take(100_000)
    }

    #[test]
    fn narrowing_agrees_with_the_processor_and_directions_bracket_the_value() {
        for x in random_doubles() {
            assert_eq!(F32.nearest(x), u64::from((x as f32).to_bits()), "{x:e}");
            assert_eq!(F64.nearest(x), x.to_bits());
            let [down, up, zero] = [Down, Up, Zero].map(|mode| F32.decode(F32.encode(Unrounded::exact(x), mode)));
            assert!(down <= x && x <= up && (down == up || (down as f32).next_up() == up as f32), "{x:e}");
            assert_eq!(zero, if x < 0.0 { up } else { down });
        }
    }

    #[test]
    fn every_small_number_survives_a_round_trip() {
        for format in [F16, BF16, E5M2, E4M3] {
            for bits in (0..2 * format.sign_bit()).filter(|&bits| !format.decode(bits).is_nan()) {
                assert_eq!(format.nearest(format.decode(bits)), bits);
            }
        }
        assert_eq!([F16, E5M2, E4M3].map(Format::largest), [65504.0, 57344.0, 448.0]);
        assert_eq!(F16.decode(1), 2f64.powi(-24));
    }

    #[test]
    fn directed_rounding_of_doubles() {
        let both = |result: Unrounded| [Down, Up].map(|mode| F64.decode(F64.encode(result, mode)));
        assert_eq!(both(add(1.0, 1e-30, Up)), [1.0, 1f64.next_up()]);
        assert_eq!(both(add(1.0, -1e-30, Up)), [1f64.next_down(), 1.0]);
        assert_eq!(both(add(f64::MAX, f64::MAX, Up)), [f64::MAX, f64::INFINITY]);
        assert_eq!(both(multiply(1e-300, -1e-300)), [-5e-324, 0.0]);
        assert_eq!(both(multiply_add(1e-20, 1e-20, 2.0, Up)), [2.0, 2f64.next_up()]);
        assert_eq!(both(divide(1.0, 3.0)), [1.0 / 3.0, (1.0f64 / 3.0).next_up()]);
        assert_eq!(both(divide(1.0, 0.0)), [f64::INFINITY; 2]);
        assert_eq!(both(square_root(2.0)), [2f64.sqrt().next_down(), 2f64.sqrt()]);
        assert_eq!(both(square_root(4.0)), [2.0; 2]);
        assert!(add(1.0, -1.0, Down).nearest.is_sign_negative());
    }
}
