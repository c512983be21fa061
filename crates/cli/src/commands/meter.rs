//! The process in which a server calls NVIDIA's NVML for its clients. It makes only the calls that
//! [`outboard_protocol::control::nvml`] lists, and gives them only its own buffers.

use std::ffi::{CStr, CString, c_char};
use std::os::fd::AsFd;
use std::process::{Command, ExitCode};

use anyhow::Result;
use libloading::Library;
use outboard_abi::nvml::*;
use outboard_base::units::show_uuid;
use outboard_protocol::control::nvml::{
    DriverVersions, FIELDS, Getter, MAX_ITEMS, Param, Read, Reading, TEXT_BYTES, versioned_len,
};
use outboard_protocol::supervisor::{Channel, NvmlQuestion};

#[derive(clap::Args)]
pub struct Args {}

pub fn command() -> Command {
    crate::background::beside_the_driver("meter")
}

pub fn run(_: Args) -> Result<ExitCode> {
    crate::background::stand_apart();
    let _ = rustix::thread::set_name(c"outboard-meter");
    let channel = Channel::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (uuids, _): (Vec<[u8; 16]>, _) = channel.receive()?;
    let nvml = Nvml::open(&uuids);
    channel.tell(&nvml.as_ref().and_then(Nvml::versions))?;
    while let Ok((question, _)) = channel.receive() {
        match question {
            NvmlQuestion::Read(read) => {
                let reading = nvml.as_ref().map_or(Err(NVML_ERROR_NOT_SUPPORTED), |nvml| nvml.read(&read));
                channel.tell(&reading.unwrap_or_else(Reading::failed))?;
            }
            NvmlQuestion::Holders(gpu) => channel.tell(&nvml.as_ref().and_then(|nvml| nvml.holders(gpu)))?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Zeroed, aligned for any structure, and far longer than a call should write.
struct Buffer(Vec<u64>);

impl Buffer {
    const SLACK_BYTES: usize = 16 << 10;

    fn new(len_bytes: usize) -> Buffer {
        Buffer(vec![0; (len_bytes + Self::SLACK_BYTES) / 8])
    }

    fn address(&mut self) -> u64 {
        self.0.as_mut_ptr() as u64
    }

    /// Sets a 32-bit field that is still zero. Both architectures are little-endian.
    fn set_word(&mut self, index: usize, value: u64) {
        self.0[index / 2] |= u64::from(value as u32) << (index % 2 * 32);
    }

    fn bytes(&self, len_bytes: usize) -> Vec<u8> {
        self.0.iter().flat_map(|word| word.to_le_bytes()).take(len_bytes).collect()
    }
}

struct Nvml {
    library: Library,
    /// By the server's index. Absent for a GPU that NVML does not know.
    devices: Vec<Option<u64>>,
}

impl Nvml {
    /// `None` unless NVIDIA's library is there and knows one of the GPUs.
    fn open(uuids: &[[u8; 16]]) -> Option<Nvml> {
        // Our own library would ask this server, and wait for itself.
        let library = outboard_worker::load_nvidia_library("libnvidia-ml.so.1", "outboardRelease").ok()?;
        let mut nvml = Nvml { library, devices: Vec::new() };
        // SAFETY: the call takes nothing.
        unsafe { nvml.call("nvmlInit_v2", &[]) }.eq(&NVML_SUCCESS).then_some(())?;
        let device = |uuid| {
            let (text, mut handle) = (CString::new(show_uuid(uuid)).ok()?, 0u64);
            // SAFETY: a text, and room for a handle.
            let result =
                unsafe { nvml.call("nvmlDeviceGetHandleByUUID", &[text.as_ptr() as u64, (&raw mut handle) as u64]) };
            (result == NVML_SUCCESS).then_some(handle)
        };
        nvml.devices = uuids.iter().map(device).collect();
        nvml.devices.iter().any(Option::is_some).then_some(nvml)
    }

    /// # Safety
    /// `arguments` must be what the call takes: at most six integers or pointers.
    unsafe fn call(&self, name: &str, arguments: &[u64]) -> nvmlReturn_t {
        // On x86-64 and aarch64 all six travel in registers, of which a function reads only its own.
        type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64) -> nvmlReturn_t;
        let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
        // SAFETY: the type suits every function that is called, and the caller vouches for the arguments.
        unsafe { self.library.get::<Function>(name).map_or(NVML_ERROR_NOT_SUPPORTED, |call| call(a, b, c, d, e, f)) }
    }

    fn versions(&self) -> Option<DriverVersions> {
        let text = |name| {
            let mut text = [0 as c_char; TEXT_BYTES];
            // SAFETY: the buffer is longer than the call is told, so it ends with a zero.
            unsafe {
                let result = self.call(name, &[text.as_mut_ptr() as u64, TEXT_BYTES as u64 - 1]);
                (result == NVML_SUCCESS).then(|| CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned())
            }
        };
        Some(DriverVersions { driver: text("nvmlSystemGetDriverVersion")?, nvml: text("nvmlSystemGetNVMLVersion")? })
    }

    fn device(&self, index: u64) -> Result<u64, nvmlReturn_t> {
        self.devices.get(index as usize).ok_or(NVML_ERROR_INVALID_ARGUMENT)?.ok_or(NVML_ERROR_NOT_SUPPORTED)
    }

    fn read(&self, Read { call, numbers }: &Read) -> Result<Reading, nvmlReturn_t> {
        if call == FIELDS {
            return self.fields(numbers);
        }
        let getter = Getter::find(call).ok_or(NVML_ERROR_NOT_SUPPORTED)?;
        let mut numbers = numbers.iter().copied();
        let mut next = || numbers.next().ok_or(NVML_ERROR_INVALID_ARGUMENT);
        let (mut arguments, mut outputs, mut room) = (Vec::new(), Vec::new(), None);
        for param in getter.params {
            let mut output = |mut buffer: Buffer, len_bytes| {
                let address = buffer.address();
                outputs.push((param, buffer, len_bytes));
                address
            };
            arguments.push(match param {
                Param::Device => self.device(next()?)?,
                Param::Number => next()?,
                Param::TextRoom => TEXT_BYTES as u64,
                Param::Text => output(Buffer::new(TEXT_BYTES), TEXT_BYTES),
                Param::Out { len_bytes } => output(Buffer::new(len_bytes), len_bytes),
                Param::Versioned { words, len_bytes } => {
                    let mut buffer = Buffer::new(len_bytes);
                    (0..words).try_for_each(|word| next().map(|value| buffer.set_word(word, value)))?;
                    let claimed = versioned_len(buffer.0[0] as u32, words, len_bytes);
                    output(buffer, claimed.ok_or(NVML_ERROR_ARGUMENT_VERSION_MISMATCH)?)
                }
                Param::Count => {
                    let (mut buffer, items) = (Buffer::new(4), next()?.min(MAX_ITEMS as u64));
                    room = (next()? != 0).then_some(items as usize);
                    buffer.set_word(0, items);
                    output(buffer, 4)
                }
                Param::List { item_bytes } => {
                    let address = output(Buffer::new(MAX_ITEMS * item_bytes), room.unwrap_or(0) * item_bytes);
                    room.map_or(0, |_| address)
                }
            });
        }
        // SAFETY: each argument is NVML's own handle, a plain number, or a buffer of ours that is long enough.
        let result = unsafe { self.call(getter.name, &arguments) };
        let mut count = 0;
        let outputs = outputs.into_iter().map(|(param, buffer, len_bytes)| {
            let mut bytes = buffer.bytes(len_bytes);
            match param {
                Param::Text => bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(len_bytes)),
                Param::Count => count = buffer.0[0] as u32 as usize,
                Param::List { item_bytes } => bytes.truncate(count * item_bytes),
                _ => {}
            }
            bytes
        });
        Ok(Reading { result, outputs: outputs.collect() })
    }

    /// `None` also where NVML lists processes without their memory, as under WSL.
    fn holders(&self, gpu: usize) -> Option<Vec<(u32, u64)>> {
        /// Far more processes than there is room for contexts on a GPU.
        const ROOM: u32 = 4096;
        let (mut count, mut list) = (ROOM, vec![nvmlProcessInfo_t::default(); ROOM as usize]);
        let arguments = [self.device(gpu as u64).ok()?, (&raw mut count) as u64, list.as_mut_ptr() as u64];
        // SAFETY: NVML's own handle, and a count of the records that the list has room for.
        unsafe { self.call("nvmlDeviceGetComputeRunningProcesses_v3", &arguments) }.eq(&NVML_SUCCESS).then_some(())?;
        let known = |it: &nvmlProcessInfo_t| (it.usedGpuMemory != u64::MAX).then_some((it.pid, it.usedGpuMemory));
        list.iter().take(count as usize).map(known).collect()
    }

    fn fields(&self, numbers: &[u64]) -> Result<Reading, nvmlReturn_t> {
        const FIELD_BYTES: usize = size_of::<nvmlFieldValue_t>();
        let (&gpu, pairs) = numbers.split_first().ok_or(NVML_ERROR_INVALID_ARGUMENT)?;
        let count = pairs.len() / 2;
        if count > MAX_ITEMS {
            return Err(NVML_ERROR_INVALID_ARGUMENT);
        }
        let mut buffer = Buffer::new(count * FIELD_BYTES);
        for (at, &number) in pairs[..count * 2].iter().enumerate() {
            buffer.set_word(at / 2 * FIELD_BYTES / 4 + at % 2, number);
        }
        // SAFETY: NVML's own handle, and a buffer of ours that holds `count` fields.
        let result = unsafe { self.call(FIELDS, &[self.device(gpu)?, count as u64, buffer.address()]) };
        Ok(Reading { result, outputs: vec![buffer.bytes(count * FIELD_BYTES)] })
    }
}
