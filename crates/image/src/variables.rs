//! Measures the global variables of some code, which take device memory when it is loaded.

use crate::fatbin::{self, Entry, EntryKind};
use crate::{Kind, cubin, kind_of};

/// The size of the variables that an image has on a GPU of architecture `sm`.
///
/// What cannot be read counts as nothing, since the driver refuses it or the server's audit finds it.
pub fn variable_bytes(image: &[u8], sm: u32) -> u64 {
    if kind_of(image) != Kind::Fatbin {
        return in_cubin_or_ptx(image);
    }
    let entries = fatbin::entries(image).unwrap_or_default();
    let suitable = entries.iter().filter(|entry| entry.may_run_on(sm) && !matches!(entry.kind, EntryKind::Other(_)));
    // The driver prefers machine code to PTX, and the newest of either.
    let chosen = suitable.max_by_key(|entry| (entry.kind != EntryKind::Ptx, entry.sm));
    match chosen.map(Entry::contents) {
        Some(Ok(contents)) => in_cubin_or_ptx(&contents),
        _ => 0,
    }
}

fn in_cubin_or_ptx(code: &[u8]) -> u64 {
    if kind_of(code) == Kind::Cubin {
        return cubin::global_section_bytes(code).unwrap_or(0);
    }
    let text = String::from_utf8_lossy(code);
    let statements = text.lines().flat_map(|line| line.split("//").next().unwrap_or_default().split([';', '}']));
    statements.filter_map(declared_bytes).fold(0, u64::saturating_add)
}

/// The size of the array that a PTX statement such as `.visible .global .align 4 .b8 table[1024]` declares.
fn declared_bytes(statement: &str) -> Option<u64> {
    let (directives, dimensions) = statement.split('=').next()?.split_once('[')?;
    let mut words = directives.split_whitespace().skip_while(|word| matches!(*word, ".visible" | ".weak" | ".common"));
    if words.next()? != ".global" {
        return None;
    }
    let mut bytes = 1u64;
    for word in words {
        let number =
            |prefixes: &[&str]| prefixes.iter().find_map(|prefix| word.strip_prefix(prefix)?.parse::<u64>().ok());
        let element_bytes = number(&[".b", ".u", ".s", ".f"]).map(|bits| bits / 8);
        bytes = bytes.saturating_mul(element_bytes.or(number(&[".v"])).unwrap_or(1));
    }
    let lengths = dimensions.split(['[', ']']).filter_map(|length| length.trim().parse::<u64>().ok());
    Some(lengths.fold(bytes, u64::saturating_mul))
}

#[cfg(test)]
mod tests {
    #[test]
    fn arrays_in_the_global_space_of_ptx_are_summed() {
        let ptx = b".version 8.0
            .target sm_90
            .visible .global .align 4 .b8 table[1000]; .global .v2 .f64 grid[10][3] = {};
            .extern .global .b8 elsewhere[7];
            .const .b8 small[64]; // .global .b8 remark[9];
            .entry kernel() { ld.global.u32 %r, [%a+16]; }";
        assert_eq!(super::variable_bytes(ptx, 90), 1000 + 2 * 8 * 30);
    }
}
