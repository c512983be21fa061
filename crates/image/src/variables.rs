//! Finds the global variables of some code, which take device memory when the code is loaded.

use std::borrow::Cow;

use crate::bounds::ImageError;
use crate::cubin;
use crate::fatbin::{self, EntryKind};
use crate::kind::{Kind, kind_of};

/// The size of the variables that an image has on a GPU of architecture `sm`.
///
/// What cannot be read counts as nothing, since the driver refuses it or the server's audit finds it.
pub fn variable_bytes(image: &[u8], sm: u32) -> u64 {
    chosen_code(image, sm).ok().flatten().map_or(0, |code| variable_bytes_in_code(&code))
}

/// What some code keeps in device memory.
#[derive(Debug, Default, PartialEq)]
pub struct Symbols {
    /// The names of its global and constant variables.
    pub variables: Vec<String>,
    /// Whether it can call `malloc`.
    pub uses_heap: bool,
    /// Whether its function pointers are addresses. In code that is compiled as a whole, they are offsets in a kernel.
    pub has_function_addresses: bool,
}

/// The symbols that an image has on a GPU of architecture `sm`. The image may be several fatbins, to be linked.
pub fn symbols(image: &[u8], sm: u32) -> Result<Symbols, ImageError> {
    let starts = if kind_of(image) == Kind::Fatbin { fatbin::starts(image)? } else { vec![0] };
    let mut symbols = Symbols::default();
    for start in starts {
        let Some(code) = chosen_code(&image[start..], sm)? else { continue };
        if kind_of(&code) == Kind::Cubin {
            let contents = cubin::contents(&code)?;
            symbols.variables.extend(contents.globals.into_iter().map(|global| global.name));
            symbols.has_function_addresses |= contents.has_separate_functions;
            symbols.uses_heap |= contents.imports.iter().any(|name| name == "malloc");
        } else {
            let text = String::from_utf8_lossy(&code);
            symbols.variables.extend(statements_of(&text).filter_map(variable_name).map(String::from));
            symbols.uses_heap |= statements_of(&text).any(declares_malloc);
        }
    }
    symbols.variables.sort();
    symbols.variables.dedup();
    Ok(symbols)
}

/// The cubin or PTX that the driver takes from an image, if the image has any for architecture `sm`.
fn chosen_code(image: &[u8], sm: u32) -> Result<Option<Cow<'_, [u8]>>, ImageError> {
    if kind_of(image) != Kind::Fatbin {
        return Ok(Some(image.into()));
    }
    let entries = fatbin::entries(image)?;
    let usable = entries.iter().filter(|entry| entry.may_run_on(sm) && !matches!(entry.kind, EntryKind::Other(_)));
    // The driver prefers machine code to PTX, and the newest of either. Only that entry is decompressed, but all of
    // it: a cubin's section table is at its end.
    usable.max_by_key(|entry| (entry.kind == EntryKind::Cubin, entry.sm)).map(fatbin::Entry::contents).transpose()
}

fn statements_of(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.lines().flat_map(|line| without_comment(line).split([';', '}']))
}

/// The name of the variable that a PTX statement defines in global or constant memory, unless it is a reference.
fn variable_name(statement: &str) -> Option<&str> {
    let declaration = statement.split(['=', '[']).next()?;
    let mut words = declaration.split_whitespace().skip_while(|word| matches!(*word, ".visible" | ".weak" | ".common"));
    let is_reference = [".texref", ".surfref", ".samplerref"].iter().any(|kind| declaration.contains(kind));
    if matches!(words.next()?, ".global" | ".const") && !is_reference { words.last() } else { None }
}

fn declares_malloc(statement: &str) -> bool {
    let mut words = statement.split(|letter: char| letter.is_whitespace() || "()".contains(letter));
    statement.trim_start().starts_with(".extern") && words.any(|word| word == "malloc")
}

/// The size of the variables in a cubin, or of the arrays in PTX.
fn variable_bytes_in_code(code: &[u8]) -> u64 {
    if kind_of(code) == Kind::Cubin {
        return cubin::global_section_bytes(code).unwrap_or(0);
    }
    let text = String::from_utf8_lossy(code);
    statements_of(&text).filter_map(global_array_bytes).fold(0, u64::saturating_add)
}

fn without_comment(line: &str) -> &str {
    line.split_once("//").map_or(line, |(code, _comment)| code)
}

/// The size of the array that a PTX statement such as `.visible .global .align 4 .b8 table[1024]` declares.
fn global_array_bytes(statement: &str) -> Option<u64> {
    let declaration = statement.split_once('=').map_or(statement, |(declaration, _initializer)| declaration);
    let (directives, dimensions) = declaration.split_once('[')?;
    let mut words = directives.split_whitespace().skip_while(|word| matches!(*word, ".visible" | ".weak" | ".common"));
    if words.next()? != ".global" {
        return None;
    }
    let element_bytes = words.filter_map(size_factor).fold(1, u64::saturating_mul);
    let lengths = dimensions.split(['[', ']']).filter_map(|length| length.trim().parse().ok());
    Some(lengths.fold(element_bytes, u64::saturating_mul))
}

/// What a directive multiplies an element's size by: the bytes of a type such as `.f64`, or the length of a vector
/// such as `.v2`.
fn size_factor(directive: &str) -> Option<u64> {
    let (prefix, digits) = directive.split_at_checked(2)?;
    let number: u64 = digits.parse().ok()?;
    match prefix {
        ".b" | ".u" | ".s" | ".f" => Some(number / 8),
        ".v" => Some(number),
        _ => None,
    }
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
