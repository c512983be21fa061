//! Floating-point arithmetic. Approximate instructions give the nearest result, which is within their bounds.

use std::num::FpCategory;

use super::body::Body;
use super::line::{Line, Type};
use super::{Error, Result};
use crate::number::{self, Exact, F32, F64, Format, Rounding};
use crate::program::{Alu, alu};

/// What the modifiers of an instruction do to its result.
#[derive(Clone, Copy)]
pub struct Finish {
    pub rounding: Rounding,
    pub flush: bool,
    saturate: bool,
    relu: bool,
    finite: bool,
}

impl Finish {
    pub fn take(line: &mut Line) -> Finish {
        Finish {
            rounding: line.rounding("").unwrap_or(Rounding::Nearest),
            flush: line.flag("ftz"),
            saturate: line.flag("sat"),
            relu: line.flag("relu"),
            finite: line.flag("satfinite"),
        }
    }

    pub fn is_plain(self) -> bool {
        self.rounding == Rounding::Nearest && !(self.flush || self.saturate || self.relu || self.finite)
    }

    pub fn read(self, format: Format, bits: u64) -> f64 {
        format.decode(if self.flush { format.flush(bits) } else { bits })
    }

    pub fn write(self, format: Format, mut exact: Exact) -> u64 {
        if self.saturate && exact.0.is_nan() || (self.saturate || self.relu) && exact.0 <= 0.0 {
            return 0;
        }
        if self.finite && exact.0.abs() > format.largest() {
            exact = Exact(format.largest().copysign(exact.0), 0.0);
        }
        let bits = format.encode(exact, self.rounding);
        if self.saturate && format.decode(bits) > 1.0 {
            return format.nearest(1.0);
        }
        if self.flush { format.flush(bits) } else { bits }
    }
}

type Operation = fn(f64, f64, f64, Rounding) -> Exact;

pub fn arithmetic<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let ty = line.ty()?;
    let format = ty.format().filter(|_| ty.bits >= 16).ok_or(Error::Lacking)?;
    let finish = Finish::take(line);
    line.choice(&["approx", "full"]);
    let keeps_nan = line.flag("NaN");
    let (count, operation): (usize, Operation) = match line.opcode {
        "add" => (2, |a, b, _, rounding| number::add(a, b, rounding)),
        "sub" => (2, |a, b, _, rounding| number::add(a, -b, rounding)),
        "mul" => (2, |a, b, _, _| number::multiply(a, b)),
        "fma" | "mad" => (3, number::multiply_add),
        "div" => (2, |a, b, _, _| number::divide(a, b)),
        "rcp" => (1, |a, _, _, _| number::divide(1.0, a)),
        "sqrt" => (1, |a, _, _, _| number::square_root(a)),
        "rsqrt" => (1, |a, _, _, _| Exact(1.0 / a.sqrt(), 0.0)),
        "sin" => (1, |a, _, _, _| Exact(a.sin(), 0.0)),
        "cos" => (1, |a, _, _, _| Exact(a.cos(), 0.0)),
        "lg2" => (1, |a, _, _, _| Exact(a.log2(), 0.0)),
        "ex2" => (1, |a, _, _, _| Exact(a.exp2(), 0.0)),
        "tanh" => (1, |a, _, _, _| Exact(a.tanh(), 0.0)),
        "min" if keeps_nan => (2, |a, b, _, _| Exact(if a.is_nan() || b.is_nan() { a + b } else { min(a, b) }, 0.0)),
        "max" if keeps_nan => (2, |a, b, _, _| Exact(if a.is_nan() || b.is_nan() { a + b } else { max(a, b) }, 0.0)),
        "min" => (2, |a, b, _, _| Exact(min(a, b), 0.0)),
        "max" => (2, |a, b, _, _| Exact(max(a, b), 0.0)),
        _ => return on_bits(body, line, ty, format, finish),
    };
    let quick = if finish.is_plain() && !ty.packed { native(line.opcode, format) } else { None };
    let element = move |a, b, c| {
        let [a, b, c] = [a, b, c].map(|bits| finish.read(format, bits));
        finish.write(format, operation(a, b, c, finish.rounding))
    };
    body.simple(line, count, ty, quick.unwrap_or_else(|| alu(move |a, b, c, _| ty.each(a, b, c, element))))
}

/// Ignores a NaN, and takes minus zero as less than zero.
fn min(a: f64, b: f64) -> f64 {
    if a == b && a.is_sign_negative() || a < b || b.is_nan() { a } else { b }
}

fn max(a: f64, b: f64) -> f64 {
    -min(-a, -b)
}

/// The processor's own form of the commonest instructions.
fn native(opcode: &str, format: Format) -> Option<Alu> {
    fn single(f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Alu {
        alu(move |a, b, c, _| {
            let result = f(f32::from_bits(a as u32), f32::from_bits(b as u32), f32::from_bits(c as u32));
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

/// Instructions that round nothing.
fn on_bits<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>, ty: Type, format: Format, finish: Finish) -> Result<()> {
    let sign = format.sign_bit();
    let (count, f) = match line.opcode {
        "copysign" => (2, alu(move |a, b, _, _| a & sign | b & !sign)),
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
            let wanted = wanted.ok_or(Error::Lacking)?;
            let classify =
                move |a| if format == F64 { f64::from_bits(a).classify() } else { f32::from_bits(a as u32).classify() };
            (1, alu(move |a, _, _, _| wanted.contains(&classify(a)).into()))
        }
        opcode => {
            let (clear, flip) = if opcode == "abs" { (sign, 0) } else { (0, sign) };
            let element = move |a, _, _| (if finish.flush { format.flush(a) } else { a }) & !clear ^ flip;
            (1, alu(move |a, _, _, _| ty.each(a, 0, 0, element)))
        }
    };
    body.simple(line, count, ty, f)
}
