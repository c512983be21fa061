//! GPU architectures, and how each build system spells a set of them.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

/// A compute capability, such as 8.6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arch {
    /// Ten times the major version, plus the minor.
    number: u32,
    /// `a` or `f`, for code that only this architecture or its family can run.
    suffix: Option<char>,
}

impl Arch {
    pub fn new((major, minor): (i32, i32)) -> Arch {
        Arch { number: (major * 10 + minor).max(0) as u32, suffix: None }
    }

    pub fn number(self) -> u32 {
        self.number
    }

    /// "8.6".
    pub fn dotted(self) -> String {
        format!("{}.{}{}", self.number / 10, self.number % 10, String::from_iter(self.suffix))
    }

    /// nvcc's flags for machine code, and for PTX that later GPUs can compile.
    pub fn gencode(self) -> [String; 2] {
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
        let suffix = text.chars().last().filter(|last| matches!(last, 'a' | 'f'));
        let digits = &text[..text.len() - usize::from(suffix.is_some())];
        let digits = match digits.split_once('.') {
            Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}"),
            _ => digits.into(),
        };
        let number = digits.parse().ok().filter(|number| (20..1000).contains(number));
        number.map(|number| Arch { number, suffix }).ok_or("write it like 8.6, 86 or sm_86")
    }
}

pub type Archs = BTreeSet<Arch>;

pub fn join(archs: &Archs, separator: &str, spell: impl Fn(Arch) -> String) -> String {
    archs.iter().copied().map(spell).collect::<Vec<_>>().join(separator)
}

pub fn for_nvcc(archs: &Archs) -> String {
    join(archs, " ", |arch| arch.gencode().join(" "))
}

/// For `CMAKE_CUDA_ARCHITECTURES`, where a bare number means machine code and PTX.
pub fn for_cmake(archs: &Archs) -> String {
    join(archs, ";", |arch| arch.to_string())
}

/// For `TORCH_CUDA_ARCH_LIST`.
pub fn for_pytorch(archs: &Archs) -> String {
    join(archs, ";", |arch| arch.dotted() + "+PTX")
}

/// Kokkos builds for one architecture. This is the newest it knows whose PTX runs on all of `archs`.
pub fn for_kokkos(archs: &Archs) -> Option<String> {
    const FAMILIES: [(&str, &[u32]); 9] = [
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
    let oldest = archs.first()?.number;
    let mut known = FAMILIES.iter().flat_map(|(family, numbers)| numbers.iter().map(move |number| (family, *number)));
    known.rfind(|(_, number)| *number <= oldest).map(|(family, number)| format!("-DKokkos_ARCH_{family}{number}=ON"))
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
