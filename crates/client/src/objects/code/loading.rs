//! Loads code into workers, and pays for its variables.
//!
//! The driver allocates variables by itself. So their size is measured in the image, and paid from the same credit as
//! any other memory.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, LazyLock};

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{self, CodeId, CodeKind, ContextId, frame};

use crate::errors::Outcome;
use crate::memory::{credit, reclaim};
use crate::objects::code::code_table::{Code, HasCode};
use crate::objects::code::image::{Image, ProgramImage};
use crate::objects::contexts::HasContexts;
use crate::process::connected::{self, process};
use crate::process::context::Context;
use crate::process::{current, ids};
use crate::queue::answers::{HasAnswers, Recalled};
use crate::queue::send::Validity;
use crate::sys::compiler_options::CompilerOptions;
use crate::transport::inbox;
use crate::transport::session::Target;

/// Variables that take less than this count as part of a context's own cost. Nearly all code has a few small ones.
const MIN_COUNTED_BYTES: u64 = 1 << 20;

/// Whether `CUDA_MODULE_LOADING=EAGER` asks that every kernel be loaded with its code.
pub fn is_eager() -> bool {
    static IS_EAGER: LazyLock<bool> =
        LazyLock::new(|| std::env::var("CUDA_MODULE_LOADING").is_ok_and(|mode| mode == "EAGER"));
    *IS_EAGER
}

/// Loads a module into a context, or with no context a library.
pub fn load(
    lock: &mut (impl HasCode + HasContexts),
    context: Option<&'static Context>,
    image: ProgramImage<'_>,
    options: &CompilerOptions,
) -> Outcome<CodeId> {
    let process = process()?;
    let target = match context {
        Some(context) => context.target(),
        None => current::device_or_first()?.session.target(),
    };
    let image = lock.unlocked(|| Image::for_devices(image, &process.devices, &options.wanted))?;
    let id = CodeId::new(target.session.number, ids::new_number());
    let variable_bytes = measure_variables(lock, &image)?;
    if let Some(context) = context {
        pay_for_variables(lock, id, context, variable_bytes)?;
    }
    if let Err(error) = send_image(lock, target, id, &image, options) {
        let _ = refund_variables(lock, |code, _| code == id);
        return Err(error);
    }

    let may_go_to_other_sessions = context.is_none() && process.sessions.len() > 1;
    let code = Code {
        context,
        fingerprint: image.fingerprint,
        summary: image.summary.clone(),
        variable_bytes,
        sessions: vec![target.session.number],
        source: may_go_to_other_sessions.then(|| Arc::new((image.into_owned(), options.without_report()))),
        kernels: Map::default(),
    };
    lock.code().all.insert(id, code);
    if is_eager() {
        let contexts = match context {
            Some(own) => vec![own],
            None => lock.contexts().iter().filter(|context| context.exists_in_worker.load(Acquire)).collect(),
        };
        for context in contexts {
            load_all_kernels(lock, id, context);
        }
    }
    Ok(id)
}

/// Loads the kernels of all libraries into a new context, if loading is eager.
pub fn load_libraries_eagerly(lock: &mut impl HasCode, context: &'static Context) {
    if !is_eager() {
        return;
    }
    let libraries = lock.code().all.iter().filter(|(_, code)| code.context.is_none());
    for library in Vec::from_iter(libraries.map(|(id, _)| *id)) {
        load_all_kernels(lock, library, context);
    }
}

/// A failure here is left to the call that first needs the code, as for variables that have no room.
fn load_all_kernels(lock: &mut impl HasCode, code: CodeId, context: &'static Context) {
    if prepare_in(lock, code, context).is_ok() {
        let _ = lock.queue().send(context.target().writing(code), calls::LoadKernels { code });
    }
}

/// Readies code for use in a context. A library is loaded on a further server when it is first used there.
pub fn prepare_in(lock: &mut impl HasCode, id: CodeId, context: &'static Context) -> Outcome {
    let variable_bytes = lock.code().get(id)?.variable_bytes;
    pay_for_variables(lock, id, context, variable_bytes)?;
    let code = lock.code().get(id)?;
    if code.sessions.contains(&context.session.number) {
        return Ok(());
    }
    let (image, options) = &*code.source.clone().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    match send_image(lock, context.session.target(), id, image, options) {
        // Another thread may have got there first, in which case the worker has refused the id.
        Ok(()) | Err(CUDA_ERROR_INVALID_HANDLE) => {}
        Err(error) => return Err(error),
    }
    lock.code().get(id)?.sessions.push(context.session.number);
    Ok(())
}

/// Loads an image in one session. This waits, unless the same GPUs are known to take it and no report is wanted.
fn send_image(
    lock: &mut impl HasCode,
    target: Target,
    id: CodeId,
    image: &Image,
    options: &CompilerOptions,
) -> Outcome {
    let session = target.session;
    let is_library = target.route.context.is_none();
    let kind = if is_library { CodeKind::Library } else { CodeKind::Module };
    let target = Target { is_payload_reusable: true, ..target.writing(id) };
    let request = calls::LoadCode { id, kind, options: options.wanted.clone() }.into();
    let recalled = lock.answers().recall(("load", image.fingerprint, is_library, connected::models_of(session)));
    if matches!(recalled, Recalled::Known(_)) && !options.wants_report() && !lock.credits().is_short(session) {
        return lock.submit(target, &request, &image.bytes, Validity::Certain);
    }
    let reply = lock.exchange(target, &request, &image.bytes)?;
    if let Ok(report) = inbox::decode_answer::<calls::LoadCode>(&reply.answer) {
        options.write_report(report)?;
    }
    reply.result.map_err(|error| image.summary.explain(error, session))?;
    if let Recalled::Unknown(question) = recalled {
        lock.answers().learn(question, Ok(Vec::new()));
    }
    Ok(())
}

/// Returns what an image's variables cost. Unpacking an image takes a while, so the answer is remembered.
fn measure_variables(lock: &mut impl HasAnswers, image: &Image) -> Outcome<u64> {
    let architecture = current::device_or_first()?.architecture();
    let bytes = match lock.answers().recall(("variables", image.fingerprint, architecture)) {
        Recalled::Known(answer) => frame::decode(&mut &answer?[..]).map_err(|_| CUDA_ERROR_UNKNOWN)?,
        Recalled::Unknown(question) => {
            let bytes = lock.unlocked(|| outboard_image::variable_bytes(&image.bytes, architecture));
            let mut answer = Vec::new();
            frame::encode(&bytes, &mut answer);
            lock.answers().learn(question, Ok(answer));
            bytes
        }
    };
    Ok(if bytes < MIN_COUNTED_BYTES { 0 } else { bytes })
}

/// Pays for some code's variables in a context, once.
fn pay_for_variables(lock: &mut impl HasCode, code: CodeId, context: &'static Context, bytes: u64) -> Outcome {
    if bytes == 0 || lock.code().paid.contains_key(&(code, context.id)) {
        return Ok(());
    }
    reclaim::spend_on_fixed(lock, context, bytes)?;
    // Another thread may have paid while this one waited.
    match lock.code().paid.insert((code, context.id), (context, bytes)) {
        Some(_) => credit::refund_fixed(lock, context, bytes),
        None => Ok(()),
    }
}

/// Refunds the variables of code that has been unloaded, or of a context that has been destroyed.
pub fn refund_variables(lock: &mut impl HasCode, has_gone: impl Fn(CodeId, ContextId) -> bool) -> Outcome {
    let paid = Vec::from_iter(lock.code().paid.extract_if(|(code, context), _| has_gone(*code, *context)));
    paid.into_iter().try_for_each(|(_, (context, bytes))| credit::refund_fixed(lock, context, bytes))
}
