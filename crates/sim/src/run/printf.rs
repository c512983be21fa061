//! `printf` in kernels. This file parses the format and reads the values; the C library formats each value.

use std::ffi::CString;

use super::Fault;
use super::memory::Memory;
use crate::raw::system::{PrintfValue, format_value};

/// A string, or the result of one conversion, is cut off at this length.
const MAX_TEXT_BYTES: usize = 1 << 16;

/// The memory of one thread, from which strings and values are read.
pub struct ThreadMemory<'a, 'b> {
    /// The memory of the thread's block.
    pub memory: &'a mut Memory<'b>,
    /// The thread's local memory.
    pub local: &'a mut [u64],
}

/// Removes up to `max_len` bytes from the start of a text, for as long as they are among `allowed`, and returns them.
fn take_while_in<'a>(text: &mut &'a [u8], allowed: &[u8], max_len: usize) -> &'a [u8] {
    let len = text.iter().take(max_len).take_while(|byte| allowed.contains(byte)).count();
    text.split_off(..len).unwrap_or_default()
}

impl ThreadMemory<'_, '_> {
    fn read_string(&mut self, address: u64) -> Result<CString, Fault> {
        if address == 0 {
            return Ok(c"(null)".into());
        }
        let mut bytes = Vec::new();
        while bytes.len() < MAX_TEXT_BYTES {
            match self.memory.read(self.local, address.wrapping_add(bytes.len() as u64), 1)? {
                0 => break,
                byte => bytes.push(byte as u8),
            }
        }
        Ok(CString::new(bytes).unwrap_or_default())
    }

    /// Reads the string at a generic address as UTF-8.
    pub fn read_text(&mut self, address: u64) -> Result<String, Fault> {
        Ok(self.read_string(address)?.to_string_lossy().into_owned())
    }

    /// Reads the next of `printf`'s values, each of which is aligned to its size, and moves `cursor` past it.
    fn next_value(&mut self, cursor: &mut u64, size: usize) -> Result<u64, Fault> {
        let address = cursor.checked_next_multiple_of(size as u64).unwrap_or(0);
        *cursor = address.wrapping_add(size as u64);
        self.memory.read(self.local, address, size)
    }

    /// Appends formatted text to `output`. As on a real GPU, it returns the number of values, or -1 for a null format.
    pub fn printf(&mut self, format: u64, mut values: u64, output: &mut Vec<u8>) -> Result<u64, Fault> {
        if format == 0 {
            return Ok(u64::MAX);
        }
        let format = self.read_string(format)?;
        let mut rest = format.as_bytes();
        let mut count = 0;
        while let Some(percent) = rest.iter().position(|&byte| byte == b'%') {
            output.extend(&rest[..percent]);
            rest = &rest[percent + 1..];
            let written_layout = take_while_in(&mut rest, b"-+ #0123456789.*", 16);
            let length = take_while_in(&mut rest, b"hlzjt", 2);
            let letter = take_while_in(&mut rest, b"%diouxXcpseEfFgGaA", 1);
            let mut layout = Vec::new();
            for &byte in written_layout {
                match byte {
                    b'*' => layout.extend((self.next_value(&mut values, 4)? as i32).to_string().bytes()),
                    _ => layout.push(byte),
                }
            }
            match letter {
                // What is no conversion is printed as it stands.
                b"" => output.extend([b"%", written_layout, length].concat()),
                b"%" => output.push(b'%'),
                _ => {
                    let (length, value) = self.read_conversion(length, letter[0], &mut values)?;
                    let conversion = [length, letter].concat();
                    output.extend(format_value(&layout, &conversion, &value, MAX_TEXT_BYTES).unwrap_or_default());
                    count += 1;
                }
            }
        }
        output.extend(rest);
        Ok(count)
    }

    /// Reads the value of one conversion, and returns it after the length modifier that the C library needs for it.
    fn read_conversion(
        &mut self,
        length: &[u8],
        letter: u8,
        values: &mut u64,
    ) -> Result<(&'static [u8], PrintfValue), Fault> {
        Ok(match letter {
            b's' => {
                let address = self.next_value(values, 8)?;
                (b"", PrintfValue::Text(self.read_string(address)?))
            }
            b'p' => (b"", PrintfValue::Pointer(self.next_value(values, 8)?)),
            b'c' => (b"", PrintfValue::Int(self.next_value(values, 4)? as u32)),
            b'd' | b'i' | b'o' | b'u' | b'x' | b'X' => match length {
                [] => (b"", PrintfValue::Int(self.next_value(values, 4)? as u32)),
                b"hh" => (b"hh", PrintfValue::Int(self.next_value(values, 4)? as u32)),
                [b'h', ..] => (b"h", PrintfValue::Int(self.next_value(values, 4)? as u32)),
                _ => (b"ll", PrintfValue::Long(self.next_value(values, 8)?)),
            },
            _ => (b"", PrintfValue::Double(f64::from_bits(self.next_value(values, 8)?))),
        })
    }
}
