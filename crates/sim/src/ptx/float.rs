//! Decodes floating-point arithmetic. An approximate instruction gives the nearest result, which is within its bounds.

use std::num::FpCategory;

use super::body::Body;
use super::line::{Line, Type};
use super::{Error, Result};
use crate::number::{self, F32, F64, Format, Rounding, Unrounded};
use crate::program::{Alu, alu};

/// The modifiers that change how a floating-point instruction reads its operands and writes its result.
#[derive(Clone, Copy)]
pub struct FloatModifiers {
    /// The rounding mode.
    pub rounding: Rounding,
    /// `.ftz`: subnormal operands and results become zero.
    flushes: bool,
    /// `.sat`: the result is clamped between 0 and 1, and NaN becomes 0.
    saturates: bool,
    /// `.relu`: a negative result becomes 0.
    is_relu: bool,
    /// `.satfinite`: a result that is too large becomes the largest finite number.
    stays_finite: bool,
}

impl FloatModifiers {
    /// Takes the modifiers from an instruction.
    pub fn take(line: &mut Line) -> FloatModifiers {
        FloatModifiers {
            rounding: line.take_rounding().unwrap_or(Rounding::Nearest),
            flushes: line.take_flag("ftz"),
            saturates: line.take_flag("sat"),
            is_relu: line.take_flag("relu"),
            stays_finite: line.take_flag("satfinite"),
        }
    }

    /// Returns the modifiers for one end of a conversion, where flushing applies only to single precision.
    pub fn for_conversion_of(self, ty: Type) -> FloatModifiers {
        FloatModifiers { flushes: self.flushes && ty.format() == Some(F32), ..self }
    }

    /// Returns whether the instruction rounds to nearest and does nothing else, as the processor's own arithmetic does.
    pub fn are_default(self) -> bool {
        self.rounding == Rounding::Nearest && !(self.flushes || self.saturates || self.is_relu || self.stays_finite)
    }

    fn flush(self, format: Format, bits: u64) -> u64 {
        if self.flushes { format.flush(bits) } else { bits }
    }

    /// Returns the value of an operand.
    pub fn read(self, format: Format, bits: u64) -> f64 {
        format.decode(self.flush(format, bits))
    }

    /// Returns the bits of a result.
    pub fn write(self, format: Format, mut result: Unrounded) -> u64 {
        let value = result.nearest;
        if (self.saturates && value.is_nan()) || ((self.saturates || self.is_relu) && value <= 0.0) {
            return 0;
        }
        if self.stays_finite && value.abs() > format.largest() {
            result = Unrounded::exact(format.largest().copysign(value));
        }
        let bits = format.encode(result, self.rounding);
        if self.saturates && format.decode(bits) > 1.0 {
            return format.nearest(1.0);
        }
        self.flush(format, bits)
    }
}

/// An operation on up to three numbers.
type Operation = fn(f64, f64, f64, Rounding) -> Unrounded;

/// Decodes every floating-point instruction but comparisons and conversions.
pub fn arithmetic<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = line.take_type()?;
    let format = ty.format().filter(|_| ty.bits >= 16).ok_or(Error::Unsupported)?;
    let modifiers = FloatModifiers::take(line);
    line.take_one_of(&["approx", "full"]);
    let keeps_nan = line.take_flag("NaN");
    let (count, operation): (usize, Operation) = match line.opcode {
        "add" => (2, |a, b, _, rounding| number::add(a, b, rounding)),
        "sub" => (2, |a, b, _, rounding| number::add(a, -b, rounding)),
        "mul" => (2, |a, b, _, _| number::multiply(a, b)),
        "fma" | "mad" => (3, number::multiply_add),
        "div" => (2, |a, b, _, _| number::divide(a, b)),
        "rcp" => (1, |a, _, _, _| number::divide(1.0, a)),
        "sqrt" => (1, |a, _, _, _| number::square_root(a)),
        "rsqrt" => (1, |a, _, _, _| Unrounded::exact(1.0 / a.sqrt())),
        "sin" => (1, |a, _, _, _| Unrounded::exact(a.sin())),
        "cos" => (1, |a, _, _, _| Unrounded::exact(a.cos())),
        "lg2" => (1, |a, _, _, _| Unrounded::exact(a.log2())),
        "ex2" => (1, |a, _, _, _| Unrounded::exact(a.exp2())),
        "tanh" => (1, |a, _, _, _| Unrounded::exact(a.tanh())),
        "min" if keeps_nan => {
            (2, |a, b, _, _| Unrounded::exact(if a.is_nan() || b.is_nan() { a + b } else { min(a, b) }))
        }
        "max" if keeps_nan => {
            (2, |a, b, _, _| Unrounded::exact(if a.is_nan() || b.is_nan() { a + b } else { max(a, b) }))
        }
        "min" => (2, |a, b, _, _| Unrounded::exact(min(a, b))),
        "max" => (2, |a, b, _, _| Unrounded::exact(max(a, b))),
        _ => return without_rounding(body, line, ty, format, modifiers),
    };
    if modifiers.are_default()
        && !ty.is_packed
        && let Some(compute) = native(line.opcode, format)
    {
        return body.emit_simple(line, count, ty, compute);
    }
    let element = move |a, b, c| {
        let [a, b, c] = [a, b, c].map(|bits| modifiers.read(format, bits));
        modifiers.write(format, operation(a, b, c, modifiers.rounding))
    };
    body.emit_simple(line, count, ty, alu(move |a, b, c, _| ty.per_element(a, b, c, element)))
}

/// Returns the smaller number. It ignores a NaN, and takes minus zero as less than zero.
fn min(a: f64, b: f64) -> f64 {
    if a < b || b.is_nan() || (a == b && a.is_sign_negative()) { a } else { b }
}

fn max(a: f64, b: f64) -> f64 {
    -min(-a, -b)
}

/// Returns fast code for one of the commonest instructions, which uses the processor's own arithmetic.
fn native(opcode: &str, format: Format) -> Option<Alu> {
    fn single(f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Alu {
        alu(move |a, b, c, _| {
            let result = f(f32::from_bits(a as u32), f32::from_bits(b as u32), f32::from_bits(c as u32));
            // A GPU gives this one NaN, whatever the operands were.
            if result.is_nan() { 0x7FFF_FFFF } else { result.to_bits().into() }
        })
    }
    fn double(f: impl Fn(f64, f64, f64) -> f64 + Send + Sync + 'static) -> Alu {
        alu(move |a, b, c, _| f(f64::from_bits(a), f64::from_bits(b), f64::from_bits(c)).to_bits())
    }
    Some(match (opcode, format) {
        ("add", F32) => single(|a, b, _| a + b),
        ("sub", F32) => single(|a, b, _| a - b),
        ("mul", F32) => single(|a, b, _| a * b),
        ("div", F32) => single(|a, b, _| a / b),
        ("fma", F32) => single(f32::mul_add),
        ("sqrt", F32) => single(|a, _, _| a.sqrt()),
        ("add", F64) => double(|a, b, _| a + b),
        ("sub", F64) => double(|a, b, _| a - b),
        ("mul", F64) => double(|a, b, _| a * b),
        ("div", F64) => double(|a, b, _| a / b),
        ("fma", F64) => double(f64::mul_add),
        _ => return None,
    })
}

/// Decodes `copysign`, `testp`, `abs` and `neg`, which only look at bits.
fn without_rounding<'a>(
    body: &mut Body<'_, 'a>,
    line: &mut Line<'a>,
    ty: Type,
    format: Format,
    modifiers: FloatModifiers,
) -> Result<()> {
    let sign = format.sign_bit();
    let (count, compute) = match line.opcode {
        "copysign" => (2, alu(move |a, b, _, _| (a & sign) | (b & !sign))),
        "testp" => {
            use FpCategory::*;
            let wanted = line.take(|test| match test {
                "finite" => Some(&[Zero, Subnormal, Normal][..]),
                "infinite" => Some(&[Infinite]),
                "number" => Some(&[Zero, Subnormal, Normal, Infinite]),
                "notanumber" => Some(&[Nan]),
                "normal" => Some(&[Zero, Normal]),
                "subnormal" => Some(&[Subnormal]),
                _ => None,
            });
            let wanted = wanted.ok_or(Error::Unsupported)?;
            let classify =
                move |a| if format == F64 { f64::from_bits(a).classify() } else { f32::from_bits(a as u32).classify() };
            (1, alu(move |a, _, _, _| wanted.contains(&classify(a)).into()))
        }
        "abs" => (1, alu(move |a, _, _, _| ty.per_element(a, 0, 0, |a, _, _| modifiers.flush(format, a) & !sign))),
        "neg" => (1, alu(move |a, _, _, _| ty.per_element(a, 0, 0, |a, _, _| modifiers.flush(format, a) ^ sign))),
        _ => return Err(Error::Unsupported),
    };
    body.emit_simple(line, count, ty, compute)
}
