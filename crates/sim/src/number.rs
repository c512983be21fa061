//! Floating-point formats, and correctly rounded arithmetic in each of them in every rounding mode.
//!
//! An operation gives the nearest `f64` and the sign of what that left out, which is enough to round it to any
//! format no wider. The processor's own rounding mode is never changed.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    NearestAway,
    Zero,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    mantissa_bits: u32,
}

pub const F64: Format = Format { exponent_bits: 11, mantissa_bits: 52 };
pub const F32: Format = Format { exponent_bits: 8, mantissa_bits: 23 };
pub const TF32: Format = Format { exponent_bits: 8, mantissa_bits: 10 };
pub const BF16: Format = Format { exponent_bits: 8, mantissa_bits: 7 };
pub const F16: Format = Format { exponent_bits: 5, mantissa_bits: 10 };
pub const E5M2: Format = Format { exponent_bits: 5, mantissa_bits: 2 };
/// Has no infinities, and one NaN of each sign.
pub const E4M3: Format = Format { exponent_bits: 4, mantissa_bits: 3 };

/// The nearest `f64` to a result, and a number with the sign of the true result less that.
#[derive(Clone, Copy, Debug)]
pub struct Exact(pub f64, pub f64);

impl Format {
    pub fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    fn min_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The first magnitude that is not finite.
    fn infinity(self) -> u64 {
        if self == E4M3 { 0x7F } else { ((1 << self.exponent_bits) - 1) << self.mantissa_bits }
    }

    pub fn largest(self) -> f64 {
        self.decode(self.infinity() - 1)
    }

    /// Makes a subnormal number a zero of the same sign.
    pub fn flush(self, bits: u64) -> u64 {
        if (bits & (self.sign_bit() - 1)) >> self.mantissa_bits == 0 { bits & self.sign_bit() } else { bits }
    }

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

    pub fn encode(self, Exact(value, rest): Exact, rounding: Rounding) -> u64 {
        let negative = value.is_sign_negative();
        let sign = if negative { self.sign_bit() } else { 0 };
        let inexact = rest.abs() > 0.0;
        if value.is_nan() {
            return if self == F64 { 0xFFF8 << 48 } else { self.sign_bit() - 1 };
        } else if value.is_infinite() && !inexact {
            return sign | self.infinity();
        }
        let magnitude = value.abs().to_bits();
        let binade = (magnitude >> 52).saturating_sub(1);
        // Three more bits put the remainder strictly between this number and any point where rounding turns.
        let mantissa = (magnitude - (binade << 52)) << 3;
        let mantissa = match (inexact, (rest < 0.0) == negative) {
            (false, _) => mantissa,
            (true, true) => mantissa + 1,
            (true, false) => mantissa.saturating_sub(1),
        };
        self.encode_scaled(negative, mantissa, binade as i32 - 1074 - 3, rounding)
    }

    /// Rounds `mantissa` times two to the power of `scale`.
    pub fn encode_scaled(self, negative: bool, mantissa: u64, scale: i32, rounding: Rounding) -> u64 {
        let sign = if negative { self.sign_bit() } else { 0 };
        let Some(top) = mantissa.checked_ilog2() else { return sign };
        let exponent = (scale + top as i32).max(self.min_exponent());
        let dropped = exponent - self.mantissa_bits as i32 - scale;
        let outward = rounding == if negative { Rounding::Down } else { Rounding::Up };
        let kept = if dropped <= 0 {
            mantissa << -dropped
        } else {
            let (mantissa, half) = (u128::from(mantissa), 1u128 << (dropped.min(100) - 1));
            let (kept, rest) = ((mantissa >> dropped.min(100)) as u64, mantissa & (2 * half - 1));
            kept + u64::from(match rounding {
                Rounding::Nearest => rest > half || rest == half && kept & 1 == 1,
                Rounding::NearestAway => rest >= half,
                _ => outward && rest != 0,
            })
        };
        let magnitude = (((exponent - self.min_exponent()) as u64) << self.mantissa_bits) + kept;
        let may_overflow = outward || matches!(rounding, Rounding::Nearest | Rounding::NearestAway);
        sign | magnitude.min(self.infinity() - u64::from(!may_overflow))
    }

    pub fn nearest(self, value: f64) -> u64 {
        self.encode(Exact(value, 0.0), Rounding::Nearest)
    }
}

/// Marks an infinity that finite operands gave as inexact, so that directed rounding can bring it back.
fn settle(value: f64, rest: f64, operands: &[f64]) -> Exact {
    match value.is_finite() {
        true => Exact(value, rest),
        false if operands.iter().all(|operand| operand.is_finite()) => Exact(value, -value),
        false => Exact(value, 0.0),
    }
}

fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let (large, small) = if a.abs() >= b.abs() { (a, b) } else { (b, a) };
    (a + b, small - ((a + b) - large))
}

pub fn add(a: f64, b: f64, rounding: Rounding) -> Exact {
    // Opposites cancel to minus zero when rounding down, and to plus zero otherwise.
    let (sum, rest) = two_sum(a, b);
    settle(if sum == 0.0 && rounding == Rounding::Down { -(-a - b) } else { sum }, rest, &[a, b])
}

/// The sign of `a * b - c`, where `c` is close to the product. Scaling keeps a tiny difference from vanishing.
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

pub fn multiply(a: f64, b: f64) -> Exact {
    settle(a * b, excess(a, b, a * b), &[a, b])
}

pub fn multiply_add(a: f64, b: f64, c: f64, rounding: Rounding) -> Exact {
    let result = a.mul_add(b, c);
    // Boldo and Muller's exact error of a fused multiply-add.
    let (product, product_rest) = (a * b, a.mul_add(b, -(a * b)));
    let (low, lowest) = two_sum(c, product_rest);
    let (high, middle) = two_sum(product, low);
    let rest = ((high - result) + middle) + lowest;
    let result = if result == 0.0 && rounding == Rounding::Down { -(-a).mul_add(b, -c) } else { result };
    settle(result, rest, &[a, b, c])
}

pub fn divide(a: f64, b: f64) -> Exact {
    let quotient = a / b;
    if b == 0.0 || b.is_infinite() {
        return Exact(quotient, 0.0);
    }
    settle(quotient, -excess(quotient, b, a) * b.signum(), &[a, b])
}

pub fn square_root(a: f64) -> Exact {
    settle(a.sqrt(), -excess(a.sqrt(), a.sqrt(), a), &[a])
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
            let [down, up, zero] = [Down, Up, Zero].map(|mode| F32.decode(F32.encode(Exact(x, 0.0), mode)));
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
        let both = |exact: Exact| [Down, Up].map(|mode| F64.decode(F64.encode(exact, mode)));
        assert_eq!(both(add(1.0, 1e-30, Up)), [1.0, 1f64.next_up()]);
        assert_eq!(both(add(1.0, -1e-30, Up)), [1f64.next_down(), 1.0]);
        assert_eq!(both(add(f64::MAX, f64::MAX, Up)), [f64::MAX, f64::INFINITY]);
        assert_eq!(both(multiply(1e-300, -1e-300)), [-5e-324, 0.0]);
        assert_eq!(both(multiply_add(1e-20, 1e-20, 2.0, Up)), [2.0, 2f64.next_up()]);
        assert_eq!(both(divide(1.0, 3.0)), [1.0 / 3.0, (1.0f64 / 3.0).next_up()]);
        assert_eq!(both(divide(1.0, 0.0)), [f64::INFINITY; 2]);
        assert_eq!(both(square_root(2.0)), [2f64.sqrt().next_down(), 2f64.sqrt()]);
        assert_eq!(both(square_root(4.0)), [2.0; 2]);
        assert!(add(1.0, -1.0, Down).0.is_sign_negative());
    }
}
