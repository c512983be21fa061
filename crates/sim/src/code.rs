//! From a code image to a program, and from a program to its copy in one context.
#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use outboard_abi::cuda::*;
use outboard_image::fatbin::{self, EntryKind};
use outboard_image::{ImageError, Kind, cubin};

use crate::ledger::Share;
use crate::program::{Constant, Global, Kernel, Program, Row, WARP_SIZE};
use crate::space::{Allocation, Origin, PAGE_BYTES};
use crate::state::Context;
use crate::{Result, device, ptx};

/// Why an image was refused, with a line for the JIT's error log.
pub struct Refusal(pub CUresult, pub String);

impl From<ImageError> for Refusal {
    fn from(error: ImageError) -> Refusal {
        Refusal(CUDA_ERROR_INVALID_IMAGE, error.to_string())
    }
}

/// The part of an image that suits our devices.
pub enum Choice<'a> {
    Ptx(String),
    Cubin(Cow<'a, [u8]>),
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

fn ptx_suits(sm: u32, suffix: &str) -> bool {
    match suffix {
        "a" => sm == device::sm(),
        "f" => cubin::runs_on(sm, device::sm()),
        _ => sm <= device::sm(),
    }
}

fn check_version(version: (u32, u32)) -> std::result::Result<(), Refusal> {
    let ((major, minor), newest) = (version, device::ptx_version());
    if version <= newest {
        return Ok(());
    }
    let log = format!("unsupported .version {major}.{minor}; the current version is {}.{}", newest.0, newest.1);
    Err(Refusal(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, log))
}

/// Accepts what a real device would. PTX is preferred to machine code, as only PTX can be run.
pub fn choose(image: &[u8]) -> std::result::Result<Choice<'_>, Refusal> {
    let other_architecture = |code| {
        Refusal(
            code,
            format!("the image holds {}, but the device is sm_{}", outboard_image::describe(image), device::sm()),
        )
    };
    match outboard_image::kind_of(image) {
        Kind::Wrapper => Err(ImageError::WrongKind(Kind::Wrapper).into()),
        Kind::Cubin if cubin::runs_on(cubin::architecture(image)?, device::sm()) => Ok(Choice::Cubin(image.into())),
        Kind::Cubin => Err(other_architecture(CUDA_ERROR_NO_BINARY_FOR_GPU)),
        Kind::Ptx => {
            let text = text(image);
            let Some(header) = outboard_image::ptx::header(text.as_bytes()) else {
                // A real driver takes only what starts with `.version` for PTX at all.
                let code = if text.contains(".version") { CUDA_ERROR_INVALID_PTX } else { CUDA_ERROR_INVALID_IMAGE };
                return Err(Refusal(code, "line 1; error: the text does not start with .version and .target".into()));
            };
            check_version((header.version.major, header.version.minor))?;
            let suits = ptx_suits(header.sm, &String::from_iter(header.suffix));
            if suits { Ok(Choice::Ptx(text)) } else { Err(other_architecture(CUDA_ERROR_INVALID_PTX)) }
        }
        Kind::Fatbin => {
            let entries = fatbin::entries(image)?;
            let best = |kind| {
                let suits = |it: &&fatbin::Entry| {
                    it.kind == kind && it.may_run_on(device::sm()) && ptx_suits(it.sm, it.suffix())
                };
                entries.iter().filter(suits).max_by_key(|entry| entry.sm)
            };
            match (best(EntryKind::Ptx), best(EntryKind::Cubin)) {
                (Some(ptx), cubin) => {
                    cubin.map_or_else(|| check_version((ptx.version.major, ptx.version.minor)), |_| Ok(()))?;
                    Ok(Choice::Ptx(text(&ptx.contents()?)))
                }
                (None, Some(cubin)) => Ok(Choice::Cubin(cubin.contents()?)),
                (None, None) => Err(other_architecture(CUDA_ERROR_NO_BINARY_FOR_GPU)),
            }
        }
    }
}

/// Checks one input of the linker, whose external names may still be unresolved.
pub fn check(text: &str) -> std::result::Result<(), Refusal> {
    ptx::compile(text, false).map(drop).map_err(|log| Refusal(CUDA_ERROR_INVALID_PTX, log))
}

fn from_ptx(text: &str) -> std::result::Result<Program, Refusal> {
    let program = ptx::compile(text, true).map_err(|log| Refusal(CUDA_ERROR_INVALID_PTX, log))?;
    Ok(Program { sm: outboard_image::ptx::header(text.as_bytes()).map_or(0, |header| header.sm), ..program })
}

/// Links device-linked code again, from the PTX of the fatbins that it was linked from.
pub fn link(parts: &[&[u8]]) -> Option<Program> {
    let texts =
        parts.iter().filter_map(|part| if let Ok(Choice::Ptx(text)) = choose(part) { Some(text + "\n") } else { None });
    // NVIDIA's device runtime calls into its driver. The simulator has a runtime of its own.
    let text: String = texts.filter(|text| !text.contains("__cuda_syscall")).collect();
    let linked = (!text.is_empty()).then(|| from_ptx(&text))?;
    linked.map_err(|Refusal(_, line)| log::info!("the simulated GPU cannot link a program's PTX: {line}")).ok()
}

pub fn compile(image: &[u8]) -> std::result::Result<Program, Refusal> {
    match choose(image)? {
        Choice::Ptx(text) => from_ptx(&text),
        Choice::Cubin(cubin) => {
            let contents = cubin::contents(&cubin)?;
            if let Some(Ok(program)) = contents.ptx.as_deref().map(from_ptx) {
                return Ok(program);
            }
            let obstacle = format!(
                "it runs PTX, and the program has only machine code for this device; build with -arch=compute_{} or -lineinfo",
                device::sm()
            );
            let kernel = |it: cubin::Kernel| Kernel {
                name: CString::new(it.name).unwrap_or_default(),
                obstacle: Some(obstacle.clone()),
                params: it.params,
                // From 9.0 on, the section holds the reserved kilobyte too.
                shared_bytes: it.shared_bytes.saturating_sub(if device::sm() >= 90 { 1024 } else { 0 }).min(1 << 30),
                max_threads: it.max_threads,
                ..Kernel::default()
            };
            let global = |cubin::Global { name, len_bytes, initial, managed }| Global {
                name,
                len_bytes,
                initial,
                managed,
                relocations: Vec::new(),
                reference: None,
            };
            Ok(Program {
                kernels: contents.kernels.into_iter().map(kernel).collect(),
                globals: contents.globals.into_iter().map(global).collect(),
                sm: cubin::architecture(&cubin)?,
                ..Program::default()
            })
        }
    }
}

/// The memory of a program's managed variables, or of its others.
pub struct Variables {
    memory: Allocation,
    /// The offset of each of the program's globals, if it is here.
    offsets: Vec<Option<usize>>,
}

impl Variables {
    pub fn new(program: &Program, managed: bool) -> Result<Variables> {
        let mut end = 0;
        let mut place = |global: &Global| {
            let offset = end;
            end += global.len_bytes.max(1).next_multiple_of(256);
            offset
        };
        let offsets: Vec<_> = program.globals.iter().map(|it| (it.managed == managed).then(|| place(it))).collect();
        let memory = match managed {
            // Managed memory comes in whole pages, which callers may copy whole.
            true => Allocation::of(Origin::Managed, (end as u64).next_multiple_of(PAGE_BYTES))?,
            false => Allocation::new(end as u64)?,
        };
        for (global, offset) in program.globals.iter().zip(&offsets) {
            offset.inspect(|&offset| memory.fill(offset, &global.initial));
        }
        Ok(Variables { memory, offsets })
    }

    pub fn address(&self, global: usize) -> Option<u64> {
        self.offsets[global].map(|offset| self.memory.address() + offset as u64)
    }
}

/// A program in one context.
pub struct Instance {
    pub context: Arc<Context>,
    pub program: Arc<Program>,
    own: Variables,
    /// One copy serves every context.
    managed: Arc<Variables>,
    /// What its own variables take of the device. Less than a page counts as part of the context.
    _memory: Share,
}

impl Instance {
    pub fn new(context: Arc<Context>, program: Arc<Program>, managed: Arc<Variables>) -> Result<Instance> {
        const GPU_PAGE_BYTES: u64 = 2 << 20;
        let own_bytes: u64 = program.globals.iter().filter(|it| !it.managed).map(|it| it.len_bytes as u64).sum();
        let _memory = Share::take(context.device, own_bytes / GPU_PAGE_BYTES * GPU_PAGE_BYTES)?;
        let instance = Instance { context, own: Variables::new(&program, false)?, program, managed, _memory };
        let first_user = Arc::strong_count(&instance.managed) <= 2;
        for (index, global) in instance.program.globals.iter().enumerate().filter(|(_, it)| first_user || !it.managed) {
            let home = if global.managed { &*instance.managed } else { &instance.own };
            for it in &global.relocations {
                let value = instance.address(it.global).wrapping_add(it.addend) >> it.shift;
                let offset = home.offsets[index].unwrap_or(0) + it.at.offset;
                home.memory.fill(offset, &value.to_le_bytes()[..it.at.len_bytes]);
            }
        }
        Ok(instance)
    }

    pub fn address(&self, global: usize) -> u64 {
        self.own.address(global).or(self.managed.address(global)).unwrap_or(0)
    }
}

/// A kernel in one context.
pub struct Function {
    pub handle: usize,
    pub module: usize,
    /// The handle of the same kernel in its library.
    pub library_kernel: Option<usize>,
    pub instance: Arc<Instance>,
    pub index: usize,
    pub constants: OnceLock<Vec<Row>>,
}

impl Function {
    pub fn kernel(&self) -> &Kernel {
        &self.instance.program.kernels[self.index]
    }

    /// The program's constants, as this kernel sees them.
    pub fn constants(&self) -> &[Row] {
        let shared = &self.kernel().shared_addresses;
        let value = |constant: &Constant| match *constant {
            Constant::Value(value) => value,
            Constant::Global(global) => self.instance.address(global),
            Constant::Shared(variable) => {
                shared.binary_search_by_key(&variable, |it| it.0).map_or(0, |found| shared[found].1 as u64)
            }
        };
        self.constants.get_or_init(|| self.instance.program.constants.iter().map(|it| [value(it); WARP_SIZE]).collect())
    }
}
