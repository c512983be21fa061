//! GPU architectures, and how each build system spells a set of them.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// The numbers that are taken for an architecture when one is parsed.
const PLAUSIBLE_NUMBERS: Range<u32> = 20..1000;

/// The families that Kokkos has names for, the oldest first, each with its architectures' numbers.
const KOKKOS_FAMILIES: [(&str, &[u32]); 9] = [
    ("KEPLER", &[30, 32, 35, 37]),
    ("MAXWELL", &[50, 52, 53]),
    ("PASCAL", &[60, 61]),
    ("VOLTA", &[70, 72]),
    ("TURING", &[75]),
    ("AMPERE", &[80, 86]),
    ("ADA", &[89]),
    ("HOPPER", &[90]),
    ("BLACKWELL", &[100, 120]),
];

/// A compute capability, such as 8.6. It is displayed as in nvcc's names, such as `86` or `90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arch {
    number: u32,
    /// `a` or `f`, for code that only this architecture or only its family can run.
    suffix: Option<char>,
}

/// A set of architectures, the oldest first.
pub type Archs = BTreeSet<Arch>;

impl Arch {
    /// Makes the architecture of a GPU that has this compute capability.
    pub fn new((major, minor): (i32, i32)) -> Arch {
        Arch { number: (major * 10 + minor).max(0) as u32, suffix: None }
    }

    /// Returns ten times the major version, plus the minor.
    pub fn number(self) -> u32 {
        self.number
    }

    /// Returns the spelling with a dot, such as `8.6`.
    pub fn dotted(self) -> String {
        format!("{}.{}{}", self.number / 10, self.number % 10, String::from_iter(self.suffix))
    }

    /// Returns nvcc's flags for machine code, and for PTX that later GPUs can compile.
    pub fn gencode_flags(self) -> [String; 2] {
        ["sm", "compute"].map(|code| format!("-gencode=arch=compute_{self},code={code}_{self}"))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.number, String::from_iter(self.suffix))
    }
}

impl FromStr for Arch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Arch, Self::Err> {
        let text = text.trim().trim_start_matches("sm_").trim_start_matches("compute_");
        let (version, suffix) = match text.strip_suffix(['a', 'f']) {
            Some(version) => (version, text.chars().last()),
            None => (text, None),
        };
        let digits = match version.split_once('.') {
            Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}"),
            _ => version.into(),
        };
        match digits.parse() {
            Ok(number) if PLAUSIBLE_NUMBERS.contains(&number) => Ok(Arch { number, suffix }),
            _ => Err("write it like 8.6, 86 or sm_86"),
        }
    }
}

/// Spells each of `archs`, with `separator` between them.
pub fn join(archs: &Archs, separator: &str, spell: impl Fn(Arch) -> String) -> String {
    archs.iter().copied().map(spell).collect::<Vec<_>>().join(separator)
}

/// Returns nvcc's flags for `archs`, as one line.
pub fn for_nvcc(archs: &Archs) -> String {
    join(archs, " ", |arch| arch.gencode_flags().join(" "))
}

/// Returns a value for `CMAKE_CUDA_ARCHITECTURES`, where a bare number means machine code and PTX.
pub fn for_cmake(archs: &Archs) -> String {
    join(archs, ";", |arch| arch.to_string())
}

/// Returns a value for `TORCH_CUDA_ARCH_LIST`.
pub fn for_pytorch(archs: &Archs) -> String {
    join(archs, ";", |arch| arch.dotted() + "+PTX")
}

/// Returns a CMake flag for Kokkos, which builds for one architecture: the newest whose PTX runs on all of `archs`.
pub fn for_kokkos(archs: &Archs) -> Option<String> {
    let oldest = archs.first()?.number;
    KOKKOS_FAMILIES.iter().rev().find_map(|(family, numbers)| {
        let number = numbers.iter().rfind(|number| **number <= oldest)?;
        Some(format!("-DKokkos_ARCH_{family}{number}=ON"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_read() {
        for text in ["8.6", "86", "sm_86", "compute_86", " 8.6 "] {
            assert_eq!(text.parse(), Ok(Arch::new((8, 6))), "{text}");
        }
        assert_eq!(
            "12.0a".parse::<Arch>().map(|arch| (arch.to_string(), arch.dotted())),
            Ok(("120a".into(), "12.0a".into()))
        );
        for text in ["", "a", "8", "8.66", "hopper", "-86"] {
            assert!(text.parse::<Arch>().is_err(), "{text}");
        }
    }

    #[test]
    fn kokkos_gets_what_every_gpu_can_run() {
        let archs = [Arch::new((12, 0)), Arch::new((8, 8))].into();
        assert_eq!(for_kokkos(&archs).unwrap(), "-DKokkos_ARCH_AMPERE86=ON");
    }
}
