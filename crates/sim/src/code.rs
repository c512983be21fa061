//! Loading code: from an image to a [`Program`], and from a program to its [`Instance`] in one context.

use std::borrow::Cow;
use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use outboard_abi::cuda::*;
use outboard_image::fatbin::{self, EntryKind};
use outboard_image::{ImageError, Kind, cubin};

use crate::handle::{FunctionId, ModuleId};
use crate::ledger::Charge;
use crate::objects::Context;
use crate::program::{Constant, Global, Kernel, Program, Row, SHARED_START, WARP_SIZE};
use crate::ptx::Externals;
use crate::space::{Allocation, PAGE_BYTES};
use crate::{Result, device, ptx};

/// Why an image was refused.
pub struct LoadError {
    /// The code that the driver call returns.
    pub code: CUresult,
    /// The line for the JIT's error log.
    pub message: String,
}

/// The outcome of reading or compiling an image.
pub type LoadResult<T> = std::result::Result<T, LoadError>;

impl LoadError {
    /// Makes an error from its code and its line for the log.
    pub fn new(code: CUresult, message: impl Into<String>) -> LoadError {
        LoadError { code, message: message.into() }
    }
}

impl From<ImageError> for LoadError {
    fn from(error: ImageError) -> LoadError {
        LoadError::new(CUDA_ERROR_INVALID_IMAGE, error.to_string())
    }
}

/// The code in an image that suits the simulated devices.
pub enum SelectedCode<'a> {
    /// PTX text.
    Ptx(String),
    /// Machine code, whose kernels can be listed but run only if it carries their PTX.
    Cubin(Cow<'a, [u8]>),
}

/// Returns the text before the first NUL.
fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// Returns whether the devices accept code for a target such as `sm_90a`, given as its number and its suffix.
fn accepts_target(sm: u32, suffix: &str) -> bool {
    match suffix {
        "a" => sm == device::sm(),
        "f" => cubin::runs_on(sm, device::sm()),
        _ => sm <= device::sm(),
    }
}

fn check_ptx_version(major: u32, minor: u32) -> LoadResult<()> {
    let (newest_major, newest_minor) = device::newest_ptx_version();
    if (major, minor) <= (newest_major, newest_minor) {
        return Ok(());
    }
    let message = format!("unsupported .version {major}.{minor}; the current version is {newest_major}.{newest_minor}");
    Err(LoadError::new(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, message))
}

fn wrong_architecture(image: &[u8], code: CUresult) -> LoadError {
    let content = outboard_image::describe(image);
    LoadError::new(code, format!("the image holds {content}, but the device is sm_{}", device::sm()))
}

/// Selects the code to load from an image, and refuses what a real device would refuse.
pub fn select(image: &[u8]) -> LoadResult<SelectedCode<'_>> {
    match outboard_image::kind_of(image) {
        Kind::Wrapper => Err(ImageError::WrongKind(Kind::Wrapper).into()),
        Kind::Cubin if cubin::runs_on(cubin::architecture(image)?, device::sm()) => {
            Ok(SelectedCode::Cubin(image.into()))
        }
        Kind::Cubin => Err(wrong_architecture(image, CUDA_ERROR_NO_BINARY_FOR_GPU)),
        Kind::Ptx => select_ptx(image),
        Kind::Fatbin => select_from_fatbin(image),
    }
}

fn select_ptx(image: &[u8]) -> LoadResult<SelectedCode<'_>> {
    let text = text_of(image);
    let Some(header) = outboard_image::ptx::header(text.as_bytes()) else {
        // A real driver does not take text with no `.version` for PTX at all.
        let code = if text.contains(".version") { CUDA_ERROR_INVALID_PTX } else { CUDA_ERROR_INVALID_IMAGE };
        return Err(LoadError::new(code, "line 1; error: the text does not start with .version and .target"));
    };
    check_ptx_version(header.version.major, header.version.minor)?;
    if !accepts_target(header.sm, &String::from_iter(header.suffix)) {
        return Err(wrong_architecture(image, CUDA_ERROR_INVALID_PTX));
    }
    Ok(SelectedCode::Ptx(text))
}

/// Prefers PTX to machine code, since only PTX can be run.
fn select_from_fatbin(image: &[u8]) -> LoadResult<SelectedCode<'_>> {
    let entries = fatbin::entries(image)?;
    let suits = |entry: &&fatbin::Entry| entry.may_run_on(device::sm()) && accepts_target(entry.sm, entry.suffix());
    let newest = |kind| entries.iter().filter(|entry| entry.kind == kind).filter(suits).max_by_key(|entry| entry.sm);
    match (newest(EntryKind::Ptx), newest(EntryKind::Cubin)) {
        (Some(ptx), cubin) => {
            // A real driver would use the machine code, and never look at the PTX's version.
            if cubin.is_none() {
                check_ptx_version(ptx.version.major, ptx.version.minor)?;
            }
            Ok(SelectedCode::Ptx(text_of(&ptx.contents()?)))
        }
        (None, Some(cubin)) => Ok(SelectedCode::Cubin(cubin.contents()?)),
        (None, None) => Err(wrong_architecture(image, CUDA_ERROR_NO_BINARY_FOR_GPU)),
    }
}

fn compile_ptx(text: &str, externals: Externals) -> LoadResult<Program> {
    let mut program = ptx::compile(text, externals).map_err(|log| LoadError::new(CUDA_ERROR_INVALID_PTX, log))?;
    program.sm = outboard_image::ptx::header(text.as_bytes()).map_or(0, |header| header.sm);
    Ok(program)
}

/// Checks one input of the linker, which may use names that other inputs define.
pub fn check_link_input(text: &str) -> LoadResult<()> {
    compile_ptx(text, Externals::MayBeUndefined).map(drop)
}

/// Links relocatable device code again, from the PTX of the fatbins that nvcc linked it from. Returns nothing if they
/// have no PTX, or if it does not link.
pub fn relink(fatbins: &[&[u8]]) -> Option<Program> {
    let mut linked = String::new();
    for fatbin in fatbins {
        let Ok(SelectedCode::Ptx(text)) = select(fatbin) else { continue };
        // NVIDIA's device runtime is left out, as it calls into NVIDIA's driver. The simulator has its own.
        if !text.contains("__cuda_syscall") {
            linked.push_str(&text);
            linked.push('\n');
        }
    }
    if linked.is_empty() {
        return None;
    }
    match compile_ptx(&linked, Externals::MustBeDefined) {
        Ok(program) => Some(program),
        Err(error) => {
            log::info!("the simulated GPU cannot link a program's PTX: {}", error.message);
            None
        }
    }
}

/// Turns an image into a program.
pub fn compile(image: &[u8]) -> LoadResult<Program> {
    match select(image)? {
        SelectedCode::Ptx(text) => compile_ptx(&text, Externals::MustBeDefined),
        SelectedCode::Cubin(cubin) => program_of_cubin(&cubin),
    }
}

/// Compiles the PTX that `-lineinfo` leaves in a cubin. Without it, the program has variables, and kernels that can be
/// queried but not run.
fn program_of_cubin(cubin: &[u8]) -> LoadResult<Program> {
    let contents = cubin::contents(cubin)?;
    if let Some(text) = &contents.ptx
        && let Ok(program) = compile_ptx(text, Externals::MustBeDefined)
    {
        return Ok(program);
    }
    let reason = format!(
        "it runs PTX, and the program has only machine code for this device; build with -arch=compute_{} or -lineinfo",
        device::sm()
    );
    // From 9.0 on, the size in a cubin includes the shared memory that the device reserves.
    let reserved_bytes = if device::sm() >= 90 { SHARED_START } else { 0 };
    let kernel = |kernel: cubin::Kernel| Kernel {
        name: CString::new(kernel.name).unwrap_or_default(),
        unsupported: Some(reason.clone()),
        params: kernel.params,
        shared_bytes: kernel.shared_bytes.saturating_sub(reserved_bytes).min(1 << 30),
        max_threads: kernel.max_threads,
        ..Kernel::default()
    };
    let global = |cubin::Global { name, len_bytes, initial, managed }| Global {
        name,
        len_bytes,
        initial,
        is_managed: managed,
        ..Global::default()
    };
    Ok(Program {
        kernels: contents.kernels.into_iter().map(kernel).collect(),
        globals: contents.globals.into_iter().map(global).collect(),
        sm: cubin::architecture(cubin)?,
        ..Program::default()
    })
}

/// The memory of some of a program's variables: either the managed ones, or all others.
pub struct Variables {
    memory: Allocation,
    /// For each of the program's globals, its offset in `memory` if it lies there.
    offsets: Vec<Option<usize>>,
}

impl Variables {
    /// Lays out the variables that `is_chosen` picks in memory from `allocate`, and gives them their initial values.
    fn new(
        program: &Program,
        is_chosen: fn(&Global) -> bool,
        allocate: fn(u64) -> Result<Allocation>,
    ) -> Result<Variables> {
        let mut offsets = Vec::new();
        let mut end = 0;
        for global in &program.globals {
            if is_chosen(global) {
                offsets.push(Some(end));
                end += global.len_bytes.max(1).next_multiple_of(256);
            } else {
                offsets.push(None);
            }
        }
        let memory = allocate(end as u64)?;
        for (global, offset) in program.globals.iter().zip(&offsets) {
            if let Some(offset) = *offset {
                memory.bytes().write(offset, &global.initial);
            }
        }
        Ok(Variables { memory, offsets })
    }

    /// Returns the address of one of the program's globals, if it lies in this memory.
    pub fn address(&self, global: usize) -> Option<u64> {
        self.offsets[global].map(|offset| self.memory.address() + offset as u64)
    }
}

/// A program with its managed variables: the parts of a module that all contexts share.
#[derive(Clone)]
pub struct LoadedProgram {
    /// The decoded code.
    pub program: Arc<Program>,
    /// The managed variables.
    pub managed: Arc<Variables>,
}

impl LoadedProgram {
    /// Allocates a program's managed variables.
    pub fn new(program: Program) -> Result<LoadedProgram> {
        // Managed memory comes in whole pages, which callers may copy whole.
        let allocate = |len_bytes: u64| Allocation::managed(len_bytes.next_multiple_of(PAGE_BYTES));
        let managed = Variables::new(&program, |global| global.is_managed, allocate)?;
        Ok(LoadedProgram { program: Arc::new(program), managed: Arc::new(managed) })
    }
}

/// A program as it is loaded in one context, with that context's copy of its variables.
pub struct Instance {
    /// The context that the program is loaded in.
    pub context: Arc<Context>,
    /// The decoded code.
    pub program: Arc<Program>,
    unmanaged: Variables,
    managed: Arc<Variables>,
    _charge: Charge,
}

impl Instance {
    /// Loads a program into a context.
    pub fn new(context: Arc<Context>, LoadedProgram { program, managed }: LoadedProgram) -> Result<Instance> {
        // Only whole pages of the GPU count against its memory. The rest is taken to be part of the context.
        const GPU_PAGE_BYTES: u64 = 2 << 20;
        let unmanaged_globals = program.globals.iter().filter(|global| !global.is_managed);
        let len_bytes: u64 = unmanaged_globals.map(|global| global.len_bytes as u64).sum();
        let charge = Charge::new(context.device, len_bytes / GPU_PAGE_BYTES * GPU_PAGE_BYTES)?;
        let unmanaged = Variables::new(&program, |global| !global.is_managed, Allocation::for_variables)?;
        let instance = Instance { context, program, unmanaged, managed, _charge: charge };
        instance.relocate();
        Ok(instance)
    }

    /// Writes the addresses that the variables' initial values refer to.
    fn relocate(&self) {
        // Managed variables are shared, so only the first instance sets them. Their other owner is then the library.
        let is_first_instance = Arc::strong_count(&self.managed) <= 2;
        for (index, global) in self.program.globals.iter().enumerate() {
            if global.is_managed && !is_first_instance {
                continue;
            }
            let variables = if global.is_managed { &*self.managed } else { &self.unmanaged };
            for relocation in &global.relocations {
                let value = self.address(relocation.global).wrapping_add(relocation.addend) >> relocation.shift;
                let offset = variables.offsets[index].unwrap_or(0) + relocation.at.offset;
                variables.memory.bytes().write(offset, &value.to_le_bytes()[..relocation.at.len_bytes]);
            }
        }
    }

    /// Returns the address of one of the program's globals.
    pub fn address(&self, global: usize) -> u64 {
        self.unmanaged.address(global).or(self.managed.address(global)).unwrap_or(0)
    }
}

/// A kernel as it is loaded in one context.
pub struct Function {
    /// The function's id, which is null for a kernel that another kernel launches.
    pub id: FunctionId,
    /// The module that has the function, which is null where `id` is.
    pub module: ModuleId,
    /// The id of the same kernel in its library.
    pub library_kernel: Option<FunctionId>,
    /// The program in the function's context.
    pub instance: Arc<Instance>,
    /// The kernel's index in the program.
    pub index: usize,
    /// What [`Function::constants`] returns, once that has been called.
    pub constants: OnceLock<Vec<Row>>,
}

impl Function {
    /// Returns the kernel's description.
    pub fn kernel(&self) -> &Kernel {
        &self.instance.program.kernels[self.index]
    }

    /// Returns the value of each of the program's constants, for this kernel in this context.
    pub fn constants(&self) -> &[Row] {
        self.constants.get_or_init(|| {
            self.instance.program.constants.iter().map(|&constant| [self.value_of(constant); WARP_SIZE]).collect()
        })
    }

    fn value_of(&self, constant: Constant) -> u64 {
        match constant {
            Constant::Value(value) => value,
            Constant::Global(global) => self.instance.address(global),
            // Code that this kernel never reaches may name a shared variable that the kernel lacks.
            Constant::Shared(variable) => self.kernel().shared_addresses.get(&variable).map_or(0, |&at| at as u64),
        }
    }
}
