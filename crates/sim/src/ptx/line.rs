//! [`Line`], the text of one instruction, and [`Type`], one of PTX's scalar types.

use super::lex::Operand;
use super::{Error, Result, invalid};
use crate::number::{self, Format, Rounding};

/// How the bits of a type are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// As true or false.
    Predicate,
    /// As an unsigned integer, or as untyped bits.
    Unsigned,
    /// As a signed integer.
    Signed,
    /// As a floating-point number.
    Float(Format),
}

/// A scalar type of PTX, such as `.s32` or `.f16x2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    /// How the bits of an element are read.
    pub class: Class,
    /// The width of one element.
    pub bits: u32,
    /// Whether a register holds two elements.
    pub is_packed: bool,
}

/// The type `.u32`.
pub const U32: Type = Type { class: Class::Unsigned, bits: 32, is_packed: false };
/// The type `.u64`.
pub const U64: Type = Type { bits: 64, ..U32 };
/// The type `.f32`.
pub const FLOAT32: Type = Type { class: Class::Float(number::F32), ..U32 };

impl Type {
    /// Returns the type that a modifier names.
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
        let is_packed = element != name;
        (!is_packed || bits <= 32).then_some(Type { class, bits, is_packed })
    }

    /// Returns the type's size in memory.
    pub fn bytes(self) -> usize {
        (self.bits as usize).div_ceil(8) << usize::from(self.is_packed)
    }

    /// Returns whether the type is a signed integer.
    pub fn is_signed(self) -> bool {
        self.class == Class::Signed
    }

    /// Returns the format, if the type is a floating-point one.
    pub fn format(self) -> Option<Format> {
        if let Class::Float(format) = self.class { Some(format) } else { None }
    }

    /// Returns a mask of the bits of one element.
    pub fn mask(self) -> u64 {
        u64::MAX >> 64u32.saturating_sub(self.bits)
    }

    /// Extends an element to 64 bits, by its sign or with zeros.
    pub fn extend(self, value: u64) -> u64 {
        let sign = u64::from(self.is_signed()) << (self.bits - 1).min(63);
        ((value & self.mask()) ^ sign).wrapping_sub(sign)
    }

    /// Returns the value of an integer element.
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }

    /// Returns the integer of this type that is nearest to a value.
    pub fn saturate(self, value: i128) -> u64 {
        let max = i128::from(self.mask() >> u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { -max - 1 } else { 0 }, max) as u64
    }

    /// Applies an operation on elements to registers, which hold one element each or two.
    pub fn per_element(self, a: u64, b: u64, c: u64, operation: impl Fn(u64, u64, u64) -> u64) -> u64 {
        let low = operation(a, b, c);
        if !self.is_packed {
            return low;
        }
        let high = operation(a >> self.bits, b >> self.bits, c >> self.bits);
        (low & self.mask()) | high << self.bits
    }

    /// Returns the bits of a number that is written in the text, converted to this type.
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

fn parse_rounding(modifier: &str) -> Option<Rounding> {
    match modifier {
        "rn" => Some(Rounding::Nearest),
        "rna" => Some(Rounding::NearestAway),
        "rz" => Some(Rounding::Zero),
        "rm" => Some(Rounding::Down),
        "rp" => Some(Rounding::Up),
        _ => None,
    }
}

/// The text of one instruction. Each `take_*` method removes the modifier that it finds, and the decoder must leave
/// none.
pub struct Line<'a> {
    /// The instruction's name, before its first dot.
    pub opcode: &'a str,
    /// The modifiers that have not been taken, in order and without their dots.
    pub modifiers: Vec<&'a str>,
    /// The operands.
    pub operands: Vec<Operand<'a>>,
}

impl<'a> Line<'a> {
    /// Takes the first modifier that `parse` accepts, and returns what `parse` made of it.
    pub fn take<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        for index in 0..self.modifiers.len() {
            if let Some(parsed) = parse(self.modifiers[index]) {
                self.modifiers.remove(index);
                return Some(parsed);
            }
        }
        None
    }

    /// Takes the first modifier, whatever it is.
    pub fn take_first(&mut self) -> Option<&'a str> {
        self.take(Some)
    }

    /// Takes all modifiers that are among some names, because they change nothing in the simulator.
    pub fn ignore(&mut self, names: &[&str]) {
        self.modifiers.retain(|modifier| !names.contains(modifier));
    }

    /// Returns whether the instruction has a modifier, and leaves it there.
    pub fn has(&self, name: &str) -> bool {
        self.modifiers.contains(&name)
    }

    /// Takes the first modifier that is among some names.
    pub fn take_one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|modifier| names.contains(&modifier).then_some(modifier))
    }

    /// Takes a modifier, and returns whether it was there.
    pub fn take_flag(&mut self, name: &str) -> bool {
        self.take_one_of(&[name]).is_some()
    }

    /// Takes the first modifier that is a type.
    pub fn take_type(&mut self) -> Result<Type> {
        self.take(Type::parse).ok_or(Error::Unsupported)
    }

    /// Returns whether any modifier is a floating-point type.
    pub fn is_float(&self) -> bool {
        self.modifiers.iter().any(|modifier| Type::parse(modifier).is_some_and(|ty| ty.format().is_some()))
    }

    /// Takes a mode of rounding to a floating-point number, such as `.rn`.
    pub fn take_rounding(&mut self) -> Option<Rounding> {
        self.take(parse_rounding)
    }

    /// Takes a mode of rounding to a whole number, such as `.rni`.
    pub fn take_integer_rounding(&mut self) -> Option<Rounding> {
        self.take(|modifier| parse_rounding(modifier.strip_suffix('i')?))
    }

    /// Returns the operand at an index.
    pub fn operand(&self, index: usize) -> Result<&Operand<'a>> {
        match self.operands.get(index) {
            Some(operand) => Ok(operand),
            None => invalid(format!("too few operands for '{}'", self.opcode)),
        }
    }

    /// Returns the elements of the vector operand at an index. Any other operand counts as one element.
    pub fn elements(&self, index: usize) -> Result<&[Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(elements) => elements,
            single => std::slice::from_ref(single),
        })
    }
}
