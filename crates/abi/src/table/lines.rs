//! The table of calls as data, for code that looks a call up and does not expand the table itself.

/// What a call usually costs its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// The client answers the call, even before `cuInit`.
    Early,
    /// The client answers the call.
    Local,
    /// The call takes one round trip for each distinct input.
    Remembered,
    /// The call is sent without waiting.
    Queued,
    /// The call takes one round trip.
    Waiting,
}

/// One line of the table.
pub struct Call {
    /// The name of the driver's function.
    pub name: &'static str,
    /// What the call usually costs.
    pub cost: Cost,
    /// The call's opcode, if the worker makes this very call.
    pub opcode: Option<Opcode>,
    /// The path of the client's function for the call, unless the call is forwarded as it is.
    pub handler: Option<&'static str>,
}

macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

/// Expands to its second argument. The first makes a repetition depend on an optional part of a line.
macro_rules! given {
    ($condition:tt, $value:expr) => {
        $value
    };
}

macro_rules! calls {
    ($($cost:ident $name:ident $(= $dispatch:ident $opcode:literal($($arg:ident: $ty:ty),*))? $(=> $handler:path)?;)*) => {
        /// Every line of the table.
        pub const CALLS: &[Call] = &[$(Call {
            name: stringify!($name),
            cost: Cost::$cost,
            opcode: optional!($(given!($opcode, Opcode::$name))?),
            handler: optional!($(stringify!($handler))?),
        }),*];

        /// A driver function that the worker calls for the client. The variant's value is its number on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
        #[repr(u16)]
        pub enum Opcode {
            $($(#[doc = concat!("The opcode of `", stringify!($name), "`.")] $name = $opcode,)?)*
        }

        impl Opcode {
            /// Returns the opcode with this number, if the table has one.
            pub fn from_number(number: u16) -> Option<Opcode> {
                match number {
                    $($($opcode => Some(Opcode::$name),)?)*
                    _ => None,
                }
            }

            /// Returns the name of the driver's function.
            pub fn name(self) -> &'static str {
                match self {
                    $($(Opcode::$name => given!($opcode, stringify!($name)),)?)*
                }
            }
        }

        const _: () = {
            $($(assert!($opcode >= Opcode::FIRST_NUMBER, "lower numbers are the tags of the protocol's requests");)?)*
        };
    };
}
for_each_call!(calls);

impl Opcode {
    /// The lowest number that an opcode may have.
    pub const FIRST_NUMBER: u16 = 0x100;
}

macro_rules! signatures {
    ($($name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {
        /// Every function of `cuda.h`, and the two of `cudaProfiler.h`, each with the types of its parameters.
        pub const SIGNATURES: &[(&str, &[&str])] =
            &[$((stringify!($name), &[$(stringify!($ty)),*]),)* ("cuProfilerStart", &[]), ("cuProfilerStop", &[])];
    };
}
for_each_cuda_function!(signatures);

/// Returns the name of the function whose per-thread variant `symbol` is, or `None` if the symbol is no such variant.
pub fn base_of_per_thread(symbol: &str) -> Option<&str> {
    symbol.strip_suffix("_ptsz").or(symbol.strip_suffix("_ptds"))
}

/// Returns the line that an exported symbol belongs to. A per-thread variant belongs to the line of its function.
pub fn line_of(symbol: &str) -> Option<&'static Call> {
    let name = base_of_per_thread(symbol).unwrap_or(symbol);
    CALLS.iter().find(|call| call.name == name)
}

/// Returns every name that the client exports, sorted.
pub fn symbols() -> Vec<&'static str> {
    let declared = SIGNATURES.iter().map(|(name, _)| *name);
    let mut symbols: Vec<_> = declared.chain(crate::CUDA_EXPORTS.lines()).collect();
    symbols.sort_unstable();
    symbols.dedup();
    symbols
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn names_and_opcodes_are_unique_and_in_the_header() {
        let mut names = HashSet::new();
        let mut opcodes = HashSet::new();
        for call in CALLS {
            assert!(names.insert(call.name), "{} stands twice", call.name);
            assert!(call.opcode.is_none_or(|opcode| opcodes.insert(opcode)), "{} reuses an opcode", call.name);
            assert!(call.opcode.is_some() || call.handler.is_some(), "{} does nothing", call.name);
            assert!(SIGNATURES.iter().any(|(name, _)| *name == call.name), "{} is in no header", call.name);
        }
    }

    #[test]
    fn every_version_names_a_function_of_the_header() {
        for crate::FunctionVersion { symbol, .. } in crate::VERSIONS {
            assert!(SIGNATURES.iter().any(|(name, _)| name == symbol), "{symbol}");
        }
    }
}
