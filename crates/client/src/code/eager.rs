//! `CUDA_MODULE_LOADING=EAGER`: every kernel is loaded with its code, so that no first launch waits for the GPU.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Acquire;

use crate::prelude::*;

/// Whether the program has asked for eager loading.
pub fn is_wanted() -> bool {
    static WANTED: LazyLock<bool> =
        LazyLock::new(|| std::env::var("CUDA_MODULE_LOADING").is_ok_and(|it| it == "EAGER"));
    *WANTED
}

impl Client {
    fn load_kernels(&mut self, code: Id, context: &'static Context) -> Outcome {
        self.load_on(code, context)?;
        self.send(context.target().writing(code), &calls::LoadKernels { code: code.typed()? }.into(), &[])
    }

    /// For new code: a module goes into its own context, and a library into all.
    pub(super) fn load_eagerly(&mut self, code: Id) -> Outcome {
        if !is_wanted() {
            return Ok(());
        }
        let contexts = match self.code.code(code)?.context {
            Some(own) => vec![own],
            None => self.contexts.values().map(|record| record.context).filter(|it| it.alive.load(Acquire)).collect(),
        };
        // Variables that have no room fail the call that first needs them.
        contexts.into_iter().for_each(|context| _ = self.load_kernels(code, context));
        Ok(())
    }

    /// For a new context.
    pub fn load_libraries_eagerly(&mut self, context: &'static Context) {
        if is_wanted() {
            let libraries = self.code.code.iter().filter(|(_, code)| code.context.is_none()).map(|(id, _)| *id);
            Vec::from_iter(libraries).into_iter().for_each(|library| _ = self.load_kernels(library, context));
        }
    }
}
