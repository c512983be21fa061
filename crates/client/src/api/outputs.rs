//! Giving results to the program.

/// Stores a result for which the program may have passed null.
pub fn set_optional<T>(out: Option<&mut T>, value: T) {
    if let Some(out) = out {
        *out = value;
    }
}

/// The value of an attribute, whose width depends on which attribute it is.
#[derive(Clone, Copy)]
pub enum AttributeValue {
    /// A boolean. Callers pass a byte or a zeroed word for one, so writing a byte suits both.
    Flag(bool),
    /// A value of 32 bits.
    Word(u32),
    /// A value of 64 bits.
    Long(u64),
}
