//! Images made by hand, whole and damaged.

use outboard_image::*;

fn put(bytes: &mut [u8], at: usize, len: usize, value: u64) {
    bytes[at..at + len].copy_from_slice(&value.to_le_bytes()[..len]);
}

/// A cubin whose program headers come after its section headers, as nvcc's do.
fn cubin(sm: u8) -> Vec<u8> {
    let mut elf = vec![0; 64 + 2 * 64 + 56];
    elf[..9].copy_from_slice(b"\x7fELF\x02\x01\x01\x33\x07");
    for (at, len, value) in [(18, 2, 190), (32, 8, 192), (40, 8, 64), (54, 2, 56), (56, 2, 1), (58, 2, 64), (60, 2, 2)]
    {
        put(&mut elf, at, len, value);
    }
    elf[48] = sm;
    // A large section that takes no room in the file.
    put(&mut elf, 128 + 4, 4, 8);
    put(&mut elf, 128 + 32, 8, 1 << 20);
    elf
}

fn fatbin(entries: &[(u64, u8)]) -> Vec<u8> {
    let mut image = b"\x50\xED\x55\xBA\x01\0\x10\0\0\0\0\0\0\0\0\0".to_vec();
    for &(kind, sm) in entries {
        let payload = if kind == 2 { cubin(sm) } else { b"// text\0".to_vec() };
        let mut header = [0; 64];
        for (at, len, value) in [(0, 2, kind), (4, 4, 64), (8, 8, payload.len() as u64), (24, 2, 7), (26, 2, 8)] {
            put(&mut header, at, len, value);
        }
        header[28] = sm;
        image.extend(header.into_iter().chain(payload));
    }
    let body = image.len() as u64 - 16;
    put(&mut image, 8, 8, body);
    image
}

fn measured(memory: &[u8]) -> Result<usize, ImageError> {
    measure(|at, buffer| memory.get(at..at + buffer.len()).map(|bytes| buffer.copy_from_slice(bytes)).is_some())
}

#[test]
fn length_is_found_without_running_into_the_next_image() {
    for image in [cubin(90), fatbin(&[(2, 80), (1, 80)])] {
        assert_eq!(measured(&[image.clone(), image.clone()].concat()), Ok(image.len()));
    }
    assert_eq!(measured(b".version 8.0"), Err(ImageError::WrongKind(Kind::Ptx)));
}

#[test]
fn every_truncation_is_an_error() {
    for image in [cubin(90), fatbin(&[(2, 80), (1, 80)]), b".version 8.0\0".to_vec()] {
        assert_eq!(validate(&image), Ok(()));
        for len in 0..image.len() {
            assert!(validate(&image[..len]).is_err(), "{len} of {} bytes", image.len());
            assert!(measured(&image[..len]).is_err());
        }
    }
}

#[test]
fn a_damaged_image_is_refused_or_stays_within_its_bytes() {
    for image in [cubin(90), fatbin(&[(2, 80), (2, 90), (1, 80)])] {
        for (at, value) in (0..image.len()).flat_map(|at| [0, 1, 0x7F, 0xFF].map(|value| (at, value))) {
            let mut damaged = image.clone();
            damaged[at] = value;
            assert!(measured(&damaged).unwrap_or(0) <= damaged.len());
            assert!(!describe(&damaged).is_empty());
            assert!(cubin::contents(&damaged).unwrap_or_default().kernels.is_empty());
            if let Ok(slim) = for_architecture(&damaged, 90) {
                assert_eq!(validate(&slim), Ok(()));
            }
        }
    }
}

#[test]
fn only_entries_that_a_gpu_can_use_are_kept() {
    let all = fatbin(&[(2, 75), (2, 80), (2, 86), (2, 89), (2, 90), (1, 80), (1, 90), (8, 120)]);
    assert_eq!(*for_architecture(&all, 86).unwrap(), fatbin(&[(2, 80), (2, 86), (1, 80), (8, 120)]));
    let none = fatbin(&[(2, 75), (1, 100)]);
    assert_eq!(*for_architecture(&none, 90).unwrap(), none);
    assert_eq!(*for_architecture(&cubin(75), 90).unwrap(), cubin(75));
}

#[test]
fn descriptions_name_every_architecture() {
    assert_eq!(describe(&fatbin(&[(1, 80), (2, 86), (2, 80)])), "sm_80, sm_86 and PTX 8.7 for compute_80");
    assert_eq!(describe(&cubin(90)), "sm_90");
    assert_eq!(describe(b"// a\n/* b */ .version 9.0\n.target sm_90a, debug\n\0"), "PTX 9.0 for compute_90");
    assert_eq!(describe(b"hello\0"), "nothing that can be read as code");
}

#[test]
fn code_is_taken_to_use_the_device_runtime_if_it_names_that_or_cannot_be_searched() {
    let ptx = |body: &str| format!(".version 8.0\n.target sm_90\n{body}\0").into_bytes();
    let plain = fatbin(&[(1, 80), (2, 80)]);
    for image in [cubin(90), plain.clone(), ptx(".extern .func vprintf")] {
        assert!(!may_use_device_runtime(&image));
    }
    let mut second_imports = [plain.clone(), plain].concat();
    let end = second_imports.len();
    second_imports[end - 9..].copy_from_slice(b"__cudaCDP");
    for image in [second_imports, ptx(".extern .func cudaGraphLaunch"), fatbin(&[(8, 80)]), b"BC\xC0\xDE\0".to_vec()] {
        assert!(may_use_device_runtime(&image));
    }
}

#[test]
fn code_is_taken_to_print_unless_all_of_it_was_searched() {
    let ptx = |body: &str| format!(".version 8.0\n.target sm_90\n{body}\0").into_bytes();
    for silent in [cubin(90), fatbin(&[(2, 80), (1, 80)]), ptx("")] {
        assert!(!may_print(&silent, 1024));
        assert!(may_print(&silent, 16));
    }
    let mut imports = fatbin(&[(1, 80), (2, 80)]);
    let end = imports.len();
    imports[end - 7..].copy_from_slice(b"vprintf");
    let second_imports = [fatbin(&[(2, 80)]), imports.clone()].concat();
    for image in [imports, second_imports, ptx(".extern .func vprintf"), fatbin(&[(8, 80)]), b"BC\xC0\xDE\0".to_vec()] {
        assert!(may_print(&image, 1024));
    }
}

/// A cubin with a `.nv.global.init` section of `data_bytes`, and `symbols` variables that each cover all of it.
fn cubin_with_variables(data_bytes: usize, symbols: usize) -> Vec<u8> {
    const SECTIONS: usize = 4;
    let names = b"\0.nv.global.init\0table\0";
    let mut symbol = [0; 24];
    for (at, len, value) in [(0, 4, 17), (4, 1, 1), (6, 2, 3), (16, 8, data_bytes as u64)] {
        put(&mut symbol, at, len, value);
    }

    let mut elf = cubin(90);
    elf.truncate(64);
    elf.resize(64 + SECTIONS * 64, 0);
    for (at, len, value) in [(56, 2, 0), (60, 2, SECTIONS as u64), (62, 2, 1)] {
        put(&mut elf, at, len, value);
    }
    let sections = [(1, 0, 3, names.to_vec()), (2, 0, 2, symbol.repeat(symbols)), (3, 1, 1, vec![7; data_bytes])];
    for (index, name, kind, bytes) in sections {
        let offset = elf.len() as u64;
        for (at, len, value) in [(0, 4, name), (4, 4, kind), (24, 8, offset), (32, 8, bytes.len() as u64), (40, 4, 1)] {
            put(&mut elf, 64 + index * 64 + at, len, value);
        }
        elf.extend(bytes);
    }
    elf
}

#[test]
fn variables_are_measured_and_read_at_any_alignment() {
    let unaligned = [&[0], &cubin_with_variables(100, 1)[..]].concat();
    let image = &unaligned[1..];
    assert_eq!(variable_bytes(image, 90), 100);
    let expected = cubin::Global { name: "table".into(), len_bytes: 100, initial: vec![7; 100], managed: false };
    assert_eq!(cubin::contents(image).unwrap().globals, [expected]);
}

#[test]
fn symbols_that_share_their_data_cannot_claim_quadratic_memory() {
    assert_eq!(cubin::contents(&cubin_with_variables(10_000, 4)).unwrap().globals.len(), 4);
    let error = cubin::contents(&cubin_with_variables(10_000, 400)).unwrap_err();
    assert_eq!(error, ImageError::Malformed("symbol table"));
}
