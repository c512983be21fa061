//! Code and its kernels.
//!
//! A module or a library is a `Code`, and each name in it a `Kernel`, which becomes a `Function` in each context that
//! uses it. The worker knows only code and functions: what is set on a kernel is set on each of its functions.

pub mod attributes;
mod eager;
pub mod function;
mod image;
mod jit;
pub mod library;
pub mod linker;
pub mod module;
pub mod stepwise;
mod variables;

use std::ffi::{CStr, CString};
use std::sync::Arc;

use outboard_protocol::calls::{CodeKind, FunctionInfo, Global, ParamLayout, VariableLookup, frame};
use serde::Serialize;

use crate::client::answer_to;
use crate::errors::{say_once, spelt};
use crate::host::Source;
use crate::memo::Effect;
use crate::memory::{Allocation, Origin};
use crate::order::Scope;
use crate::prelude::*;
use crate::process::dotted;
use attributes::Setting;
use image::{Contents, Image};

/// Names something by its content, for remembering answers about it.
pub type Fingerprint = [u8; 16];

pub fn fingerprint(value: &impl Serialize) -> Fingerprint {
    let mut bytes = Vec::new();
    frame::encode(value, &mut bytes);
    fingerprint_of_bytes(&bytes)
}

fn fingerprint_of_bytes(bytes: &[u8]) -> Fingerprint {
    let hash = outboard_cache::hash(bytes);
    std::array::from_fn(|index| hash[index])
}

pub struct Code {
    /// A module's. A library belongs to the process.
    context: Option<&'static Context>,
    fingerprint: Fingerprint,
    contents: Contents,
    /// What its variables take of the device in each context, if that is enough to count.
    variable_bytes: u64,
    /// The sessions that have it, and what the others would need to load it.
    loaded: Vec<usize>,
    source: Option<Arc<(Image<'static>, jit::Options)>>,
    kernels: Map<CString, Id>,
}

pub struct Kernel {
    code: Id,
    name: CString,
    /// The offset and size of each parameter, once a worker has been asked.
    pub params: Option<Vec<ParamLayout>>,
    /// By context.
    functions: Vec<(Id, Id)>,
    /// For each device.
    settings: Vec<(CUdevice, Setting)>,
}

pub struct Function {
    pub kernel: Id,
    pub context: &'static Context,
    /// Empty until the worker has it.
    attributes: Vec<Option<i32>>,
    /// Whether the driver refuses some blocks that the attributes allow.
    pub restricts_block: bool,
    /// All that is set, and whether it was set on the function itself.
    settings: Vec<(Setting, bool)>,
    unset: Fingerprint,
    /// Stands for its code, its GPU and its settings.
    pub fingerprint: Fingerprint,
    steps: Option<Box<stepwise::Steps>>,
}

impl Function {
    pub fn attribute(&self, which: CUfunction_attribute) -> Option<i32> {
        self.attributes.get(which as usize).copied().flatten()
    }
}

#[derive(Default)]
pub struct Programs {
    code: Map<Id, Code>,
    pub kernels: Map<Id, Kernel>,
    pub functions: Map<Id, Function>,
    /// Module handles that stand for a library in a context.
    views: Map<Id, (Id, &'static Context)>,
    /// By code, context and name.
    variables: Map<(Id, Id, CString), Global>,
    /// What has been paid for variables, by code and context.
    paid: Map<(Id, Id), (&'static Context, u64)>,
    linkers: Map<Id, linker::Linker>,
    /// Kept so that a launch allocates nothing.
    pub params: Vec<u8>,
}

impl Programs {
    fn code(&mut self, id: Id) -> Outcome<&mut Code> {
        self.code.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn kernel(&mut self, id: Id) -> Outcome<&mut Kernel> {
        self.kernels.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn function(&mut self, id: Id) -> Outcome<&mut Function> {
        self.functions.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    fn forget(&mut self, id: Id) {
        for kernel in self.code.remove(&id).into_iter().flat_map(|code| code.kernels.into_values()) {
            for (_, function) in self.kernels.remove(&kernel).into_iter().flat_map(|kernel| kernel.functions) {
                self.functions.remove(&function);
            }
        }
        self.views.retain(|_, (library, _)| *library != id);
        self.variables.retain(|(code, ..), _| *code != id);
    }

    pub fn forget_context(&mut self, context: &Context) {
        let modules = self.code.iter().filter(|(_, code)| code.context.is_some_and(|owner| owner.id == context.id));
        Vec::from_iter(modules.map(|(id, _)| *id)).into_iter().for_each(|id| self.forget(id));
        self.functions.retain(|_, function| function.context.id != context.id);
        self.kernels.values_mut().for_each(|kernel| kernel.functions.retain(|(owner, _)| *owner != context.id));
        self.views.retain(|_, (_, owner)| owner.id != context.id);
        self.variables.retain(|(_, owner, _), _| *owner != context.id);
    }
}

/// Tells the user why a GPU cannot take some code, which the error's number alone does not.
fn explain(error: CUresult, contents: &Contents, session: &Session) -> CUresult {
    let Contents { architectures: contents, address } = contents;
    let gpu = session.devices().next();
    let (server, result) = (&session.server, spelt(error));
    match (error, gpu) {
        // NCCL tries each of its kernels at the start, and does without those that are for other GPUs.
        (CUDA_ERROR_NO_BINARY_FOR_GPU, _) if crate::nccl::is_in_library(*address) => {}
        (CUDA_ERROR_NO_BINARY_FOR_GPU, Some(gpu)) => say_once(format_args!(
            "{result}: the code holds {contents}, but the {} at {server} is sm_{}; build for that, as `outboard arch` prints it",
            gpu.info.name,
            gpu.architecture()
        )),
        (CUDA_ERROR_UNSUPPORTED_PTX_VERSION, _) => say_once(format_args!(
            "{result}: the code holds {contents}, but the driver at {server} is for CUDA {}; upgrade it, or build for its GPU",
            dotted(session.welcome.driver_version)
        )),
        _ => {}
    }
    error
}

impl Client {
    /// Loads an image in one session. It waits, unless the same GPUs are known to take it and no report is wanted.
    fn send_image(&mut self, target: Target, id: Id, image: &Image, options: &jit::Options) -> Outcome {
        let library = target.route.context.is_none();
        let kind = if library { CodeKind::Library } else { CodeKind::Module };
        let target = Target { reusable: true, ..target.writing(id) };
        let request = calls::LoadCode { id: id.typed()?, kind, options: options.wanted.clone() };
        let known = self.memo.recall(("load", image.fingerprint, library, target.session.models()));
        if known.is_ok() && !options.wants_report() && !self.is_short_of_memory(target.session) {
            return self.submit(target, &request.into(), &image.bytes, true);
        }
        let reply = self.exchange(target, &request.into(), &image.bytes)?;
        if let Ok(report) = answer_to::<calls::LoadCode>(&reply.answer) {
            options.report(report)?;
        }
        reply.result.map_err(|error| explain(error, &image.contents, target.session))?;
        known.err().into_iter().for_each(|question| self.memo.learn(question, Ok(Vec::new())));
        Ok(())
    }

    /// Loads a module into a context, or with none a library.
    fn load(
        &mut self,
        context: Option<&'static Context>,
        found: image::Found<'_>,
        options: &jit::Options,
    ) -> Outcome<Id> {
        let process = process()?;
        let session = context.or(current().ok()).map_or(process.device(0)?.session, |context| context.session);
        let image = self.unlocked(|| Image::for_devices(found, &process.devices, options))?;
        let id = self.new_id(Kind::Code, session);
        let variable_bytes = self.variable_bytes(&image)?;
        if let Some(context) = context {
            self.pay_for_variables(id, context, variable_bytes)?;
        }
        let sent = self.send_image(context.map_or(session.target(), Context::target), id, &image, options);
        sent.inspect_err(|_| _ = self.refund_variables(|code, _| code == id))?;
        let (fingerprint, contents, loaded) = (image.fingerprint, image.contents.clone(), vec![session.number]);
        let travels = context.is_none() && process.sessions.len() > 1;
        let source = travels.then(|| Arc::new((image.into_owned(), options.without_report())));
        let kernels = Map::default();
        self.code.code.insert(id, Code { context, fingerprint, contents, variable_bytes, loaded, source, kernels });
        self.load_eagerly(id).map(|()| id)
    }

    /// Readies code for use in a context. A library is loaded on a further server when it is first used there.
    fn load_on(&mut self, id: Id, context: &'static Context) -> Outcome {
        let variable_bytes = self.code.code(id)?.variable_bytes;
        self.pay_for_variables(id, context, variable_bytes)?;
        let (code, session) = (self.code.code(id)?, context.session);
        if code.loaded.contains(&session.number) {
            return Ok(());
        }
        let (image, options) = &*code.source.clone().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        let loaded = self.send_image(session.target(), id, image, options);
        // Another thread may have got there first, in which case the worker has refused the id.
        loaded.or_else(|error| if error == CUDA_ERROR_INVALID_HANDLE { Ok(()) } else { Err(error) })?;
        self.code.code(id).map(|code| code.loaded.push(session.number))
    }

    fn unload(&mut self, id: Id) -> Outcome {
        let code = self.code.code(id)?;
        let (context, loaded) = (code.context, code.loaded.clone());
        let sessions =
            Vec::from_iter(process()?.sessions.iter().copied().filter(|session| loaded.contains(&session.number)));
        // The driver would wait for the GPU here, and the worker must not.
        sessions.iter().try_for_each(|session| self.wait_if_visible(Scope::Session(session)))?;
        self.drop_regions(|region| region.source == Source::Variables(id))?;
        for (_, variable) in Vec::from_iter(self.code.variables.extract_if(|(code, ..), _| *code == id)) {
            self.memory.allocations.remove(&variable.address);
        }
        self.references.forget(id);
        self.code.forget(id);
        sessions.into_iter().try_for_each(|session| {
            self.send(
                context.map_or(session.target(), Context::target).writing(id),
                &calls::UnloadCode { id: id.typed()? }.into(),
                &[],
            )
        })?;
        self.refund_variables(|code, _| code == id)
    }

    /// The record of a name in some code, which nobody has checked yet if it is new.
    fn kernel_named(&mut self, code: Id, name: &CStr) -> Outcome<Id> {
        if let Some(id) = self.code.code(code)?.kernels.get(name) {
            return Ok(*id);
        }
        let id = Id::new(Kind::Kernel, 0, self.new_number());
        self.code.code(code)?.kernels.insert(name.into(), id);
        self.code
            .kernels
            .insert(id, Kernel { code, name: name.into(), params: None, functions: Vec::new(), settings: Vec::new() });
        Ok(id)
    }

    fn all_kernels(&mut self, code: Id) -> Outcome<Vec<Id>> {
        let Code { context, fingerprint, .. } = *self.code.code(code)?;
        let session = process()?.session_of(code, Kind::Code)?;
        let (target, question) = (
            context.map_or(session.target_with_context(), Context::target),
            ("kernels", fingerprint, session.models()),
        );
        let answer = self.remember(
            question,
            Effect::None,
            target.reading(code),
            &calls::ListKernels { code: code.typed()? }.into(),
            &[],
        )?;
        answer_to::<calls::ListKernels>(&answer)?.names.iter().map(|name| self.kernel_named(code, name)).collect()
    }

    /// A kernel's function in a context, which the worker may not have yet.
    fn function_of(&mut self, kernel: Id, context: &'static Context) -> Outcome<Id> {
        if let Some((_, id)) = self.code.kernel(kernel)?.functions.iter().find(|(owner, _)| *owner == context.id) {
            return Ok(*id);
        }
        let id = self.new_id(Kind::Function, context.session);
        let Kernel { code, name, functions, .. } = self.code.kernel(kernel)?;
        functions.push((context.id, id));
        let (code, name) = (*code, name.clone());
        // A green context has only some multiprocessors, so what is learnt there holds nowhere else.
        let unique = context.green.some().and_then(|_| outboard_base::random::<16>().ok());
        let unset = fingerprint(&(self.code.code(code)?.fingerprint, name, context.device()?.model, unique));
        self.code.functions.insert(
            id,
            Function {
                kernel,
                context,
                attributes: Vec::new(),
                restricts_block: false,
                settings: Vec::new(),
                unset,
                fingerprint: unset,
                steps: None,
            },
        );
        Ok(id)
    }

    /// Gives the function, which the worker then has, for a handle of a function or of a kernel. A kernel's is the one
    /// in `context`, or with none in the current context.
    pub fn resolve(&mut self, handle: Id, context: Option<&'static Context>) -> Outcome<Id> {
        let id =
            if handle.is(Kind::Kernel) { self.function_of(handle, context.map_or_else(current, Ok)?)? } else { handle };
        let function = self.code.function(id)?;
        if function.attributes.is_empty() {
            let (kernel, context, unset) = (function.kernel, function.context, function.unset);
            self.find_function(id, kernel, context, unset)?;
        }
        Ok(id)
    }

    #[cold]
    fn find_function(&mut self, id: Id, kernel: Id, context: &'static Context, unset: Fingerprint) -> Outcome {
        let Kernel { code, name, .. } = self.code.kernel(kernel)?;
        let (code, name) = (*code, name.clone());
        self.load_on(code, context)?;
        let may_fail = self.is_short_of_memory(context.session) || !self.has_handles_to_spare(context.session);
        let answer = self.remember(
            ("function", unset),
            if may_fail { Effect::FindsOrFails } else { Effect::Finds },
            context.target().reading(code).writing(id),
            &calls::FindFunction { code: code.typed()?, name, id: id.typed()? }.into(),
            &[],
        );
        let contents = &self.code.code(code)?.contents;
        let FunctionInfo { params, attributes, restricts_block } =
            answer_to::<calls::FindFunction>(&answer.map_err(|error| explain(error, contents, context.session))?)?;
        let function = self.code.function(id)?;
        if !function.attributes.is_empty() {
            return Ok(());
        }
        function.attributes = attributes;
        function.restricts_block = restricts_block;
        let kernel = self.code.kernel(kernel)?;
        kernel.params = Some(params);
        let inherited = Vec::from_iter(
            kernel.settings.iter().filter(|(device, _)| *device == context.ordinal).map(|(_, setting)| *setting),
        );
        inherited.into_iter().try_for_each(|setting| self.apply_setting(id, setting, false))
    }

    /// The address and length of a variable.
    fn variable(&mut self, code: Id, context: &'static Context, name: &CStr, managed: bool) -> Outcome<(u64, usize)> {
        let key = (code, context.id, name.to_owned());
        if !self.code.variables.contains_key(&key) {
            self.load_on(code, context)?;
            let lookup = if managed { VariableLookup::Managed } else { VariableLookup::Any };
            let found = self.ask(
                context.target().writing(code),
                calls::FindGlobal { code: code.typed()?, name: name.into(), lookup },
            );
            let contents = &self.code.code(code)?.contents;
            let found = found.map_err(|error| explain(error, contents, context.session))?;
            match found.is_managed {
                true => self.adopt_variable(context, code, &found)?,
                false => drop(self.add_allocation(Allocation::new(
                    found.address,
                    found.len_bytes,
                    context.ordinal,
                    context.id,
                    Origin::Variable,
                ))),
            }
            self.code.variables.insert(key.clone(), found);
        }
        let found =
            self.code.variables.get(&key).filter(|found| found.is_managed || !managed).ok_or(CUDA_ERROR_NOT_FOUND)?;
        Ok((found.address, found.len_bytes as usize))
    }
}

fn give_variable(found: (u64, usize), address: Option<&mut u64>, len_bytes: Option<&mut usize>) -> Outcome {
    require(address.is_some() || len_bytes.is_some())?;
    address.into_iter().for_each(|out| *out = found.0);
    len_bytes.into_iter().for_each(|out| *out = found.1);
    Ok(())
}
