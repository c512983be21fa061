//! The functions that the driver supplies to kernels: `printf`, `assert`, the heap, graph conditions, and its runtime.

use std::collections::BTreeMap;
use std::ffi::CString;

use outboard_abi::cuda::*;

use super::Fault;
use super::grid::Env;
use super::memory::{Local, Memory};
use super::warp::{Path, Warp};
use crate::program::{Builtin, Call, lanes};
use crate::space::Allocation;
use crate::{lock, say};

/// Strings and single conversions are cut off here.
const MAX_TEXT_BYTES: usize = 1 << 16;

/// What `malloc` in a kernel draws on.
pub struct Heap {
    memory: Allocation,
    len_bytes: u64,
    /// The end of each piece in use, by its offset.
    used: BTreeMap<u64, u64>,
}

impl Heap {
    pub fn new(len_bytes: u64) -> crate::Result<Heap> {
        Ok(Heap { memory: Allocation::new(len_bytes)?, len_bytes, used: BTreeMap::new() })
    }

    pub(super) fn allocate(&mut self, len_bytes: u64) -> Option<u64> {
        let len_bytes = len_bytes.max(1).checked_next_multiple_of(16)?;
        // From the top down, since that is where room usually is.
        let starts = self.used.values().rev().copied().chain([0]);
        let ends = [self.len_bytes].into_iter().chain(self.used.keys().rev().copied());
        let (start, _) = starts.zip(ends).find(|(start, end)| end - start >= len_bytes)?;
        self.used.insert(start, start + len_bytes);
        Some(self.memory.address() + start)
    }

    pub(super) fn free(&mut self, address: u64) -> bool {
        self.used.remove(&address.wrapping_sub(self.memory.address())).is_some()
    }
}

impl Warp {
    pub fn builtin(&mut self, env: &mut Env, path: &Path, builtin: Builtin, call: &Call) -> Result<(), Fault> {
        let heap = &env.launch.function.instance.context.heap;
        let mut text = Vec::new();
        for lane in lanes(path.mask) {
            let mut arguments = [0; 4];
            for (argument, place) in arguments.iter_mut().zip(&call.arguments) {
                *argument = self.fetch(env, path.frame, lane, *place, 0)?;
            }
            if let Builtin::Runtime(which) = builtin {
                let mut words = arguments.map(|word| [word, 0]);
                for (words, place) in words.iter_mut().zip(&call.arguments) {
                    words[1] = self.fetch(env, path.frame, lane, *place, 8)?;
                }
                arguments[0] = super::nested::call(env, &mut self.local[lane], which, words)?;
            }
            let (block, thread) = (env.block(), env.thread(self.index, lane));
            let mut reader = Reader { memory: &mut env.memory, local: &mut self.local[lane], next: arguments[1] };
            let result = match builtin {
                Builtin::Runtime(_) => arguments[0],
                Builtin::Printf if arguments[0] == 0 => u64::MAX,
                Builtin::Printf => reader.format(arguments[0], &mut text)?,
                Builtin::AssertFail => {
                    let mut string =
                        |index: usize| reader.string(arguments[index]).map(|it| it.to_string_lossy().into_owned());
                    let (test, file, line, function) = (string(0)?, string(1)?, arguments[2] as u32, string(3)?);
                    let [block, thread] = [block, thread].map(|[x, y, z]| format!("[{x},{y},{z}]"));
                    let place = format!("{file}:{line}: {function}: block: {block}, thread: {thread}");
                    text.extend(format!("{place} Assertion `{test}` failed.\n").bytes());
                    0
                }
                Builtin::Malloc => lock(heap).as_mut().and_then(|heap| heap.allocate(arguments[0])).unwrap_or(0),
                Builtin::Free if arguments[0] == 0 || lock(heap).as_mut().is_some_and(|it| it.free(arguments[0])) => 0,
                Builtin::Free => {
                    return Err(Fault(CUDA_ERROR_LAUNCH_FAILED, "free of what malloc did not give".into()));
                }
                // A conditional handle is the address of its value.
                Builtin::SetConditional => {
                    reader.memory.write(reader.local, arguments[0], 4, arguments[1]).map(|()| 0)?
                }
            };
            call.results.first().map_or(Ok(()), |place| self.deliver(env, path.frame, lane, *place, 0, result))?;
        }
        if matches!(builtin, Builtin::AssertFail) {
            say(libc::STDERR_FILENO, &text);
            return Err(Fault(CUDA_ERROR_ASSERT, "an assertion failed".into()));
        }
        say(libc::STDOUT_FILENO, &text);
        Ok(())
    }
}

/// Reads one thread's strings and `printf` arguments.
struct Reader<'a, 'b> {
    memory: &'a mut Memory<'b>,
    local: &'a mut Local,
    next: u64,
}

impl Reader<'_, '_> {
    fn argument(&mut self, size: usize) -> Result<u64, Fault> {
        let address = self.next.checked_next_multiple_of(size as u64).unwrap_or(0);
        self.next = address.wrapping_add(size as u64);
        self.memory.read(self.local, address, size)
    }

    fn string(&mut self, address: u64) -> Result<CString, Fault> {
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

    /// Appends the formatted text, and gives the number of arguments, as the device's `printf` does.
    fn format(&mut self, format: u64, text: &mut Vec<u8>) -> Result<u64, Fault> {
        let (format, mut count) = (self.string(format)?, 0);
        let mut rest = format.as_bytes();
        while let Some(percent) = rest.iter().position(|&byte| byte == b'%') {
            text.extend(&rest[..percent]);
            rest = &rest[percent + 1..];
            let mut take = |set: &[u8], most: usize| {
                let len = rest.iter().take(most).take_while(|byte| set.contains(byte)).count();
                rest.split_off(..len).unwrap_or_default()
            };
            let (layout, length) = (take(b"-+ #0123456789.*", 16), take(b"hlzjt", 2));
            let conversion = take(b"%diouxXcpseEfFgGaA", 1);
            let mut spec = vec![b'%'];
            for &byte in layout {
                match byte {
                    b'*' => spec.extend((self.argument(4)? as i32).to_string().bytes()),
                    _ => spec.push(byte),
                }
            }
            let is_long = length.first().is_some_and(|&it| it != b'h');
            let (size, value): (&[u8], _) = match conversion.first() {
                None | Some(b'%') => {
                    text.extend(if conversion.is_empty() { [b"%", layout, length].concat() } else { vec![b'%'] });
                    continue;
                }
                Some(b's') => (b"", Value::Text(self.argument(8).and_then(|address| self.string(address))?)),
                Some(b'p') => (b"", Value::Long(self.argument(8)?)),
                Some(b'c') => (b"", Value::Int(self.argument(4)? as u32)),
                Some(b'd' | b'i' | b'o' | b'u' | b'x' | b'X') if is_long => (b"ll", Value::Long(self.argument(8)?)),
                Some(b'd' | b'i' | b'o' | b'u' | b'x' | b'X') => (
                    length.get(..length.iter().filter(|&&it| it == b'h').count()).unwrap_or_default(),
                    Value::Int(self.argument(4)? as u32),
                ),
                Some(_) => (b"", Value::Double(f64::from_bits(self.argument(8)?))),
            };
            text.extend(convert(&[&spec, size, conversion, b"\0"].concat(), &value));
            count += 1;
        }
        text.extend(rest);
        Ok(count)
    }
}

enum Value {
    Int(u32),
    Long(u64),
    Double(f64),
    Text(CString),
}

/// Has the C library do one conversion, as a real driver does.
fn convert(spec: &[u8], value: &Value) -> Vec<u8> {
    let mut buffer = vec![0u8; MAX_TEXT_BYTES];
    let (out, len, spec) = (buffer.as_mut_ptr().cast(), buffer.len(), spec.as_ptr().cast());
    // SAFETY: `format` built the NUL-terminated spec with one conversion, of the value's type and with no `*`.
    let written = unsafe {
        match value {
            Value::Int(value) => libc::snprintf(out, len, spec, *value),
            Value::Long(value) => libc::snprintf(out, len, spec, *value),
            Value::Double(value) => libc::snprintf(out, len, spec, *value),
            Value::Text(value) => libc::snprintf(out, len, spec, value.as_ptr()),
        }
    };
    buffer.truncate((written.max(0) as usize).min(len - 1));
    buffer
}
