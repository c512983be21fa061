//! One instruction's text, from which decoding takes modifiers until none is left; and PTX's types.

use super::lex::Operand;
use super::{Error, Result, invalid};
use crate::number::{self, Format, Rounding};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Predicate,
    /// Untyped bits too.
    Unsigned,
    Signed,
    Float(Format),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    /// The width of one element.
    pub bits: u32,
    /// Two elements in one register.
    pub packed: bool,
}

pub const U32: Type = Type { class: Class::Unsigned, bits: 32, packed: false };
pub const U64: Type = Type { bits: 64, ..U32 };
pub const SINGLE: Type = Type { class: Class::Float(number::F32), ..U32 };

impl Type {
    pub fn parse(name: &str) -> Option<Type> {
        let element = name.strip_suffix("x2").unwrap_or(name);
        let (class, bits) = match element {
            "pred" => (Class::Predicate, 1),
            "f64" => (Class::Float(number::F64), 64),
            "f32" => (Class::Float(number::F32), 32),
            "tf32" => (Class::Float(number::TF32), 32),
            "f16" => (Class::Float(number::F16), 16),
            "bf16" => (Class::Float(number::BF16), 16),
            "e4m3" => (Class::Float(number::E4M3), 8),
            "e5m2" => (Class::Float(number::E5M2), 8),
            "b128" => (Class::Unsigned, 128),
            _ => match element.split_at_checked(1)? {
                (letter @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
                    (if letter == "s" { Class::Signed } else { Class::Unsigned }, bits.parse().ok()?)
                }
                _ => return None,
            },
        };
        let packed = element != name;
        (!packed || bits <= 32).then_some(Type { class, bits, packed })
    }

    pub fn bytes(self) -> usize {
        (self.bits as usize).div_ceil(8) << usize::from(self.packed)
    }

    pub fn is_signed(self) -> bool {
        self.class == Class::Signed
    }

    pub fn format(self) -> Option<Format> {
        if let Class::Float(format) = self.class { Some(format) } else { None }
    }

    /// The bits of one element.
    pub fn mask(self) -> u64 {
        u64::MAX >> 64u32.saturating_sub(self.bits)
    }

    /// Extends an element to 64 bits, by its sign or with zeros.
    pub fn extend(self, value: u64) -> u64 {
        let sign = u64::from(self.is_signed()) << (self.bits - 1).min(63);
        ((value & self.mask()) ^ sign).wrapping_sub(sign)
    }

    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }

    pub fn saturate(self, value: i128) -> u64 {
        let max = i128::from(self.mask() >> u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { -max - 1 } else { 0 }, max) as u64
    }

    /// Applies an operation on elements to registers of one element or two.
    pub fn each(self, a: u64, b: u64, c: u64, f: impl Fn(u64, u64, u64) -> u64) -> u64 {
        let (bits, low) = (self.bits, f(a, b, c));
        if self.packed { low & self.mask() | f(a >> bits, b >> bits, c >> bits) << bits } else { low }
    }

    /// The bits of a number written in the text, as this type.
    pub fn literal(self, operand: &Operand) -> Option<u64> {
        Some(match (operand, self.format()) {
            (&Operand::Single(bits), Some(number::F64)) => f64::from(f32::from_bits(bits)).to_bits(),
            (&Operand::Single(bits), _) => bits.into(),
            (&Operand::Double(value), _) if self.bits == 64 => value.to_bits(),
            (&Operand::Double(value), format) => format.unwrap_or(number::F32).nearest(value),
            (&Operand::Integer(value), Some(format @ (number::F32 | number::F64))) => format.nearest(value as f64),
            (&Operand::Integer(value), _) if self.class == Class::Predicate => u64::from(value != 0),
            (&Operand::Integer(value), _) => value as u64,
            _ => return None,
        })
    }
}

pub struct Line<'a> {
    pub opcode: &'a str,
    pub modifiers: Vec<&'a str>,
    pub operands: Vec<Operand<'a>>,
}

impl<'a> Line<'a> {
    /// Takes the first modifier of which `read` makes something.
    pub fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, found) = self.modifiers.iter().enumerate().find_map(|(index, it)| Some((index, read(it)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    pub fn choice(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|modifier| names.contains(&modifier).then_some(modifier))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.choice(&[name]).is_some()
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.take(Type::parse).ok_or(Error::Lacking)
    }

    pub fn is_float(&self) -> bool {
        self.modifiers.iter().any(|modifier| Type::parse(modifier).is_some_and(|ty| ty.format().is_some()))
    }

    /// Takes a rounding mode: of fractions with no suffix, to an integer with the suffix `i`.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take(|modifier| match modifier.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn operand(&self, index: usize) -> Result<&Operand<'a>> {
        self.operands.get(index).map_or_else(|| invalid(format!("too few operands for '{}'", self.opcode)), Ok)
    }

    /// The elements of a vector operand, or the operand alone.
    pub fn elements(&self, index: usize) -> Result<&[Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(elements) => elements,
            single => std::slice::from_ref(single),
        })
    }
}
