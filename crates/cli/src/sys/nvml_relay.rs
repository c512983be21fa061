//! Calls NVIDIA's NVML for a server's clients. It makes only the calls that [`outboard_protocol::control::nvml`] lists,
//! and gives them only its own buffers.

use std::ffi::{CStr, CString};

use libloading::Library;
use outboard_abi::nvml::*;
use outboard_base::units::show_uuid;
use outboard_protocol::control::nvml::{
    DriverVersions, FIELDS, Getter, MAX_ITEMS, Param, Read, Reading, TEXT_BYTES, versioned_len,
};
use zerocopy::IntoBytes;

/// How much longer a buffer is than a call should write.
const SLACK_BYTES: usize = 16 << 10;
/// Far more processes than there is room for contexts on a GPU.
const MAX_PROCESSES: u32 = 4096;

/// Memory for a call to write. It is zeroed, and aligned for any structure.
struct Buffer(Vec<u64>);

impl Buffer {
    fn new(len_bytes: usize) -> Buffer {
        Buffer(vec![0; (len_bytes + SLACK_BYTES) / 8])
    }

    fn address(&mut self) -> u64 {
        self.0.as_mut_ptr() as u64
    }

    /// Sets the 32-bit field with this index to the low half of `value`.
    fn set_word(&mut self, index: usize, value: u64) {
        self.0.as_mut_bytes()[index * 4..][..4].copy_from_slice(&(value as u32).to_ne_bytes());
    }

    /// Returns the first 32-bit field. Both architectures are little-endian.
    fn first_word(&self) -> u32 {
        self.0[0] as u32
    }

    fn bytes(&self, len_bytes: usize) -> Vec<u8> {
        self.0.as_bytes().iter().copied().take(len_bytes).collect()
    }
}

/// The buffer of one parameter that a call writes.
struct Output {
    param: Param,
    buffer: Buffer,
    /// The most that goes back to the client.
    len_bytes: usize,
}

/// The arguments of one call, with the buffers that some of them point to.
#[derive(Default)]
struct Arguments {
    values: Vec<u64>,
    outputs: Vec<Output>,
}

impl Arguments {
    /// Keeps the buffer of an output, and returns its address.
    fn add_output(&mut self, param: Param, mut buffer: Buffer, len_bytes: usize) -> u64 {
        let address = buffer.address();
        self.outputs.push(Output { param, buffer, len_bytes });
        address
    }

    /// Returns what the call has written to each output.
    fn into_written(self) -> Vec<Vec<u8>> {
        let mut written = Vec::new();
        let mut item_count = 0;
        for Output { param, buffer, len_bytes } in self.outputs {
            let mut bytes = buffer.bytes(len_bytes);
            match param {
                Param::Text => bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(len_bytes)),
                Param::Count => item_count = buffer.first_word() as usize,
                Param::List { item_bytes } => bytes.truncate(item_count * item_bytes),
                _ => {}
            }
            written.push(bytes);
        }
        written
    }
}

/// NVIDIA's own `libnvidia-ml.so.1`.
pub struct NvidiaNvml {
    library: Library,
    /// NVML's handle of each GPU, by the server's index. A GPU that NVML does not know has none.
    devices: Vec<Option<u64>>,
}

impl NvidiaNvml {
    /// Starts NVIDIA's library, if it is there and knows one of the GPUs with these UUIDs.
    pub fn open(uuids: &[[u8; 16]]) -> Option<NvidiaNvml> {
        // Outboard's own library would ask this server, and so wait for itself.
        let library = outboard_worker::load_nvidia_library("libnvidia-ml.so.1", "outboardRelease").ok()?;
        let mut nvml = NvidiaNvml { library, devices: Vec::new() };
        // SAFETY: the call takes nothing.
        if unsafe { nvml.call("nvmlInit_v2", &[]) } != NVML_SUCCESS {
            return None;
        }
        nvml.devices = uuids.iter().map(|uuid| nvml.find_device(uuid)).collect();
        nvml.devices.iter().any(Option::is_some).then_some(nvml)
    }

    /// Returns the versions of the driver and of NVML.
    pub fn versions(&self) -> Option<DriverVersions> {
        let text_of = |name| {
            let mut text = [0u8; TEXT_BYTES];
            // SAFETY: both calls below take a buffer and its length.
            let result = unsafe { self.call(name, &[text.as_mut_ptr() as u64, TEXT_BYTES as u64 - 1]) };
            if result != NVML_SUCCESS {
                return None;
            }
            Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
        };
        let driver = text_of("nvmlSystemGetDriverVersion")?;
        let nvml = text_of("nvmlSystemGetNVMLVersion")?;
        Some(DriverVersions { driver, nvml })
    }

    /// Makes one call for a client. An error means that the call was not made.
    pub fn read(&self, Read { call, numbers }: &Read) -> Result<Reading, nvmlReturn_t> {
        if call == FIELDS {
            return self.read_fields(numbers);
        }
        let getter = Getter::find(call).ok_or(NVML_ERROR_NOT_SUPPORTED)?;
        let arguments = self.arguments(getter.params, numbers)?;
        // SAFETY: the protocol's table guarantees the call's parameters. Each argument is NVML's own handle, a plain
        // number, or a buffer of `arguments` that is long enough.
        let result = unsafe { self.call(getter.name, &arguments.values) };
        Ok(Reading { result, outputs: arguments.into_written() })
    }

    /// Returns the id and the bytes of each process on a GPU. It returns `None` if NVML cannot tell, also where NVML
    /// lists processes without their memory, as under WSL.
    pub fn holders(&self, gpu: usize) -> Option<Vec<(u32, u64)>> {
        let mut count = MAX_PROCESSES;
        let mut processes = vec![nvmlProcessInfo_t::default(); MAX_PROCESSES as usize];
        let arguments = [self.device(gpu as u64).ok()?, (&raw mut count) as u64, processes.as_mut_ptr() as u64];
        // SAFETY: the call takes NVML's own handle, a count, and a list with room for that many records.
        if unsafe { self.call("nvmlDeviceGetComputeRunningProcesses_v3", &arguments) } != NVML_SUCCESS {
            return None;
        }
        processes.truncate(count as usize);
        if processes.iter().any(|process| process.usedGpuMemory == u64::MAX) {
            return None;
        }
        Some(processes.iter().map(|process| (process.pid, process.usedGpuMemory)).collect())
    }

    /// Returns how much of a GPU is free.
    pub fn free_bytes(&self, gpu: usize) -> Option<u64> {
        let mut memory = nvmlMemory_t::default();
        let arguments = [self.device(gpu as u64).ok()?, (&raw mut memory) as u64];
        // SAFETY: the call takes NVML's own handle, and writes one record.
        (unsafe { self.call("nvmlDeviceGetMemoryInfo", &arguments) } == NVML_SUCCESS).then_some(memory.free)
    }

    /// Builds the arguments for `params` from the numbers that a client has sent.
    fn arguments(&self, params: impl IntoIterator<Item = Param>, numbers: &[u64]) -> Result<Arguments, nvmlReturn_t> {
        let mut numbers = numbers.iter().copied();
        let mut next_number = || numbers.next().ok_or(NVML_ERROR_INVALID_ARGUMENT);
        let mut arguments = Arguments::default();
        // How many items the client's list has room for. A client that only asks for the count has no list.
        let mut list_room = None;
        for param in params {
            let value = match param {
                Param::Device => self.device(next_number()?)?,
                Param::Number => next_number()?,
                Param::TextRoom => TEXT_BYTES as u64,
                Param::Text => arguments.add_output(param, Buffer::new(TEXT_BYTES), TEXT_BYTES),
                Param::Out { len_bytes } => arguments.add_output(param, Buffer::new(len_bytes), len_bytes),
                Param::Versioned { words, len_bytes } => {
                    let mut buffer = Buffer::new(len_bytes);
                    for word in 0..words {
                        buffer.set_word(word, next_number()?);
                    }
                    let claimed_bytes = versioned_len(buffer.first_word(), words, len_bytes);
                    arguments.add_output(param, buffer, claimed_bytes.ok_or(NVML_ERROR_ARGUMENT_VERSION_MISMATCH)?)
                }
                Param::Count => {
                    let items = next_number()?.min(MAX_ITEMS as u64);
                    let has_list = next_number()? != 0;
                    list_room = has_list.then_some(items as usize);
                    let mut buffer = Buffer::new(4);
                    buffer.set_word(0, items);
                    arguments.add_output(param, buffer, 4)
                }
                Param::List { item_bytes } => {
                    let buffer = Buffer::new(MAX_ITEMS * item_bytes);
                    let address = arguments.add_output(param, buffer, list_room.unwrap_or(0) * item_bytes);
                    if list_room.is_some() { address } else { 0 }
                }
            };
            arguments.values.push(value);
        }
        Ok(arguments)
    }

    /// Reads field values. `numbers` has the GPU, and then the id and the scope of each field.
    fn read_fields(&self, numbers: &[u64]) -> Result<Reading, nvmlReturn_t> {
        const FIELD_BYTES: usize = size_of::<nvmlFieldValue_t>();
        let (&gpu, rest) = numbers.split_first().ok_or(NVML_ERROR_INVALID_ARGUMENT)?;
        let (fields, _) = rest.as_chunks::<2>();
        if fields.len() > MAX_ITEMS {
            return Err(NVML_ERROR_INVALID_ARGUMENT);
        }
        let len_bytes = fields.len() * FIELD_BYTES;
        let mut buffer = Buffer::new(len_bytes);
        for (index, &[id, scope]) in fields.iter().enumerate() {
            let first_word = index * FIELD_BYTES / 4;
            buffer.set_word(first_word, id);
            buffer.set_word(first_word + 1, scope);
        }
        let arguments = [self.device(gpu)?, fields.len() as u64, buffer.address()];
        // SAFETY: the call takes NVML's own handle, a count, and a buffer that holds that many fields.
        let result = unsafe { self.call(FIELDS, &arguments) };
        Ok(Reading { result, outputs: vec![buffer.bytes(len_bytes)] })
    }

    fn find_device(&self, uuid: &[u8; 16]) -> Option<u64> {
        let text = CString::new(show_uuid(uuid)).ok()?;
        let mut handle = 0u64;
        let arguments = [text.as_ptr() as u64, (&raw mut handle) as u64];
        // SAFETY: the call takes a text that ends with a zero, and room for a handle.
        let result = unsafe { self.call("nvmlDeviceGetHandleByUUID", &arguments) };
        (result == NVML_SUCCESS).then_some(handle)
    }

    fn device(&self, index: u64) -> Result<u64, nvmlReturn_t> {
        self.devices.get(index as usize).ok_or(NVML_ERROR_INVALID_ARGUMENT)?.ok_or(NVML_ERROR_NOT_SUPPORTED)
    }

    /// # Safety
    /// `arguments` must be what the call `name` takes: at most six integers or pointers.
    unsafe fn call(&self, name: &str, arguments: &[u64]) -> nvmlReturn_t {
        // On x86-64 and aarch64 all six travel in registers, of which a function reads only its own.
        type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64) -> nvmlReturn_t;
        let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        // SAFETY: the caller guarantees that the function takes these arguments, so the type suits it.
        unsafe { self.library.get::<Function>(name).map_or(NVML_ERROR_NOT_SUPPORTED, |call| call(a, b, c, d, e, f)) }
    }
}
