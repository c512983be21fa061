//! The records of modules, libraries, kernels, functions and linkers.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{CodeId, ContextId, FunctionId, Global, KernelId, LinkerId, ParamLayout, TypedId};
use serde::Serialize;

use crate::errors::Outcome;
use crate::memory::reclaim::HasDeviceMemory;
use crate::objects::code::image::{Image, ImageSummary};
use crate::objects::handle_limit::CountsHandles;
use crate::process::context::Context;
use crate::process::device::{Fingerprint, fingerprint};
use crate::process::ids;
use crate::queue::answers::HasAnswers;
use crate::sys::compiler_options::CompilerOptions;

/// A module or a library.
pub struct Code {
    /// A module's context. A library belongs to the process, and has none.
    pub context: Option<&'static Context>,
    /// Stands for the image and the compiler's options.
    pub fingerprint: Fingerprint,
    /// What messages need to know of the image.
    pub summary: ImageSummary,
    /// What the code's variables take of the device in each context, if that is enough to count.
    pub variable_bytes: u64,
    /// The numbers of the sessions that have the code.
    pub sessions: Vec<usize>,
    /// What the other sessions would need to load a library.
    pub source: Option<Arc<(Image<'static>, CompilerOptions)>>,
    /// The names that the program has looked up.
    pub kernels: Map<CString, KernelId>,
}

/// A name in some code.
pub struct Kernel {
    /// The module or library.
    pub code: CodeId,
    /// The name. The program may hold its address until the code is unloaded.
    pub name: CString,
    /// Where each parameter lies, once a worker has been asked.
    pub params: Option<Vec<ParamLayout>>,
    /// The kernel's function in each context.
    pub functions: Vec<(ContextId, FunctionId)>,
    /// What has been set on the kernel, for each device.
    pub settings: Vec<(CUdevice, Setting)>,
}

/// Something that can be set on a kernel or a function.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum SettingName {
    /// An attribute.
    Attribute(CUfunction_attribute),
    /// The preference between cache and shared memory.
    CacheConfig,
    /// The width of the banks of shared memory.
    SharedBanks,
}

/// A value that is set on a kernel or a function.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Setting {
    /// What is set.
    pub name: SettingName,
    /// The value.
    pub value: i32,
}

/// Where a function has a setting from. What is set on the function wins over what is set on its kernel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum SetOn {
    /// The function's kernel.
    Kernel,
    /// The function itself.
    Function,
}

/// A kernel in one context.
pub struct Function {
    /// The kernel.
    pub kernel: KernelId,
    /// The context.
    pub context: &'static Context,
    /// The attributes, by their numbers. The list is empty until the worker has the function.
    pub attributes: Vec<Option<i32>>,
    /// Whether the driver refuses some blocks that the attributes allow.
    pub restricts_block: bool,
    /// All that has been set, in sorted order.
    pub settings: Vec<(Setting, SetOn)>,
    /// Stands for the function's code, name and GPU.
    pub base_fingerprint: Fingerprint,
    /// Stands for the same, and for the function's settings.
    pub fingerprint: Fingerprint,
    /// What the calls from before CUDA 4 have set for the next launch.
    pub legacy_launch: Option<Box<LegacyLaunch>>,
}

impl Function {
    /// Returns an attribute, unless the driver does not know it.
    pub fn attribute(&self, which: CUfunction_attribute) -> Option<i32> {
        self.attributes.get(which as usize).copied().flatten()
    }

    /// Returns an attribute that is a size, or zero if the driver does not know it.
    pub fn size(&self, which: CUfunction_attribute) -> u32 {
        self.attribute(which).unwrap_or(0) as u32
    }

    /// Whether the worker has the function.
    pub fn is_loaded(&self) -> bool {
        !self.attributes.is_empty()
    }
}

/// The shape and the parameters of a launch that is set up one call at a time.
#[derive(Clone)]
pub struct LegacyLaunch {
    /// The number of threads in a block, along each axis.
    pub block: [u32; 3],
    /// Each block's dynamic shared memory.
    pub shared_bytes: u32,
    /// The parameters that have been set, which may be more or fewer than a launch takes.
    pub params: Vec<u8>,
    /// How much of them a launch takes.
    pub params_bytes: usize,
}

/// A linker.
pub struct Linker {
    /// The linker's context.
    pub context: &'static Context,
    /// The linker's own options.
    pub options: CompilerOptions,
    /// The linked image. The program may hold its address until the linker is destroyed.
    pub output: Vec<u8>,
}

/// A handle of a kernel or of a function. Runtimes pass either kind for the other.
#[derive(Clone, Copy)]
pub enum KernelHandle {
    /// A `CUkernel`.
    Kernel(KernelId),
    /// A `CUfunction`.
    Function(FunctionId),
}

impl KernelHandle {
    /// Tells which kind a handle is.
    pub fn from_bits(bits: u64) -> Outcome<KernelHandle> {
        match KernelId::from_bits(bits) {
            Some(kernel) => Ok(KernelHandle::Kernel(kernel)),
            None => FunctionId::from_handle(bits).map(KernelHandle::Function),
        }
    }
}

/// All code, and all that is looked up in it.
#[derive(Default)]
pub struct CodeTable {
    /// The modules and libraries.
    pub all: Map<CodeId, Code>,
    kernels: Map<KernelId, Kernel>,
    functions: Map<FunctionId, Function>,
    /// The module handles that stand for a library in a context.
    library_modules: Map<CodeId, (CodeId, &'static Context)>,
    /// The variables that have been looked up, by code, context and name.
    pub variables: Map<(CodeId, ContextId, CString), Global>,
    /// What has been paid for variables, by code and context.
    pub paid: Map<(CodeId, ContextId), (&'static Context, u64)>,
    /// The linkers.
    pub linkers: Map<LinkerId, Linker>,
    /// The parameters of the last launch. The buffer is kept so that a launch allocates nothing.
    pub launch_params: Vec<u8>,
}

/// The client's lock, held, with access to the [`CodeTable`], and to what loading code needs.
pub trait HasCode: HasAnswers + HasDeviceMemory + CountsHandles {
    /// Returns the table.
    fn code(&mut self) -> &mut CodeTable;
}

impl CodeTable {
    /// Returns a module or a library.
    pub fn get(&mut self, id: CodeId) -> Outcome<&mut Code> {
        self.all.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns a kernel.
    pub fn kernel(&mut self, id: KernelId) -> Outcome<&mut Kernel> {
        self.kernels.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns a function.
    pub fn function(&mut self, id: FunctionId) -> Outcome<&mut Function> {
        self.functions.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns a linker.
    pub fn linker(&mut self, id: LinkerId) -> Outcome<&mut Linker> {
        self.linkers.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns how many functions there are.
    pub fn function_count(&self) -> usize {
        self.functions.len()
    }

    /// Returns the kernel that a handle of either kind stands for.
    pub fn kernel_behind(&mut self, handle: KernelHandle) -> Outcome<KernelId> {
        match handle {
            KernelHandle::Kernel(id) => self.kernel(id).map(|_| id),
            KernelHandle::Function(id) => Ok(self.function(id)?.kernel),
        }
    }

    /// Returns the name of the kernel that a handle of either kind stands for.
    pub fn name_of(&mut self, handle: KernelHandle) -> Outcome<&CStr> {
        let kernel = self.kernel_behind(handle)?;
        Ok(&self.kernel(kernel)?.name)
    }

    /// Returns where the parameters lie, of a kernel that some worker has been asked about.
    pub fn params_of(&mut self, handle: KernelHandle) -> Outcome<&[ParamLayout]> {
        let kernel = self.kernel_behind(handle)?;
        self.kernel(kernel)?.params.as_deref().ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns the record of a name in some code. If the record is new, nobody has checked that the name exists.
    pub fn kernel_named(&mut self, code: CodeId, name: &CStr) -> Outcome<KernelId> {
        let known = &mut self.get(code)?.kernels;
        if let Some(id) = known.get(name) {
            return Ok(*id);
        }
        let id = KernelId::new(0, ids::new_number());
        known.insert(name.into(), id);
        let kernel = Kernel { code, name: name.into(), params: None, functions: Vec::new(), settings: Vec::new() };
        self.kernels.insert(id, kernel);
        Ok(id)
    }

    /// Returns a kernel's function in a context, which the worker may not have yet.
    pub fn function_of(&mut self, kernel: KernelId, context: &'static Context) -> Outcome<FunctionId> {
        let record = self.kernel(kernel)?;
        if let Some((_, id)) = record.functions.iter().find(|(owner, _)| *owner == context.id) {
            return Ok(*id);
        }
        let id = FunctionId::new(context.session.number, ids::new_number());
        record.functions.push((context.id, id));
        let name = record.name.clone();
        let code = record.code;
        // A green context has only some multiprocessors, so what is learnt there holds nowhere else.
        let salt = context.green().and_then(|_| outboard_base::random::<16>().ok());
        let base_fingerprint = fingerprint(&(self.get(code)?.fingerprint, name, context.device.model, salt));
        let function = Function {
            kernel,
            context,
            attributes: Vec::new(),
            restricts_block: false,
            settings: Vec::new(),
            base_fingerprint,
            fingerprint: base_fingerprint,
            legacy_launch: None,
        };
        self.functions.insert(id, function);
        Ok(id)
    }

    /// Returns the module handle that stands for a library in a context.
    pub fn module_of_library(&mut self, library: CodeId, context: &'static Context) -> CodeId {
        let mut modules = self.library_modules.iter();
        if let Some((id, _)) = modules.find(|(_, (code, owner))| *code == library && owner.id == context.id) {
            return *id;
        }
        let id = CodeId::new(context.session.number, ids::new_number());
        self.library_modules.insert(id, (library, context));
        id
    }

    /// Returns the code and the context behind a module's handle.
    pub fn resolve_module(&mut self, module: CodeId) -> Outcome<(CodeId, &'static Context)> {
        match self.library_modules.get(&module) {
            Some(found) => Ok(*found),
            None => Ok((module, self.get(module)?.context.ok_or(CUDA_ERROR_INVALID_HANDLE)?)),
        }
    }

    /// Forgets a module or a library, with all that has been looked up in it.
    pub fn forget(&mut self, id: CodeId) {
        for kernel in self.all.remove(&id).into_iter().flat_map(|code| code.kernels.into_values()) {
            for (_, function) in self.kernels.remove(&kernel).into_iter().flat_map(|kernel| kernel.functions) {
                self.functions.remove(&function);
            }
        }
        self.library_modules.retain(|_, (library, _)| *library != id);
        self.variables.retain(|(code, ..), _| *code != id);
    }

    /// Forgets the modules of a context that has been destroyed, and what it had of libraries.
    pub fn forget_context(&mut self, context: ContextId) {
        let modules = self.all.iter().filter(|(_, code)| code.context.is_some_and(|owner| owner.id == context));
        for module in Vec::from_iter(modules.map(|(id, _)| *id)) {
            self.forget(module);
        }
        self.functions.retain(|_, function| function.context.id != context);
        for kernel in self.kernels.values_mut() {
            kernel.functions.retain(|(owner, _)| *owner != context);
        }
        self.library_modules.retain(|_, (_, owner)| owner.id != context);
        self.variables.retain(|(_, owner, _), _| *owner != context);
    }
}
