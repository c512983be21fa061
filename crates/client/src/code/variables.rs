//! The device memory that the variables of modules and libraries take. The driver allocates it by itself, so it is
//! measured in the image, and paid from the same credit as any other memory.

use outboard_protocol::calls::frame;

use super::image::Image;
use crate::prelude::*;

/// Less than this is taken to be part of a context's own cost. Nearly all code has a few small variables.
const MIN_COUNTED_BYTES: u64 = 1 << 20;

impl Client {
    /// Unpacking an image takes a while, so the answer is remembered.
    pub(super) fn variable_bytes(&mut self, image: &Image) -> Outcome<u64> {
        let architecture = process()?.device(current().map_or(0, |context| context.ordinal))?.architecture();
        let bytes = match self.memo.recall(("variables", image.fingerprint, architecture)) {
            Ok(known) => frame::decode(&mut &known?[..]).map_err(|_| CUDA_ERROR_UNKNOWN)?,
            Err(question) => {
                let bytes = self.unlocked(|| outboard_image::variable_bytes(&image.bytes, architecture));
                let mut answer = Vec::new();
                frame::encode(&bytes, &mut answer);
                self.memo.learn(question, Ok(answer));
                bytes
            }
        };
        Ok(if bytes < MIN_COUNTED_BYTES { 0 } else { bytes })
    }

    /// Pays for some code's variables in a context, once.
    pub(super) fn pay_for_variables(&mut self, code: Id, context: &'static Context, bytes: u64) -> Outcome {
        if bytes == 0 || self.code.paid.contains_key(&(code, context.id)) {
            return Ok(());
        }
        self.pay_for_fixed(context, bytes)?;
        // Another thread may have paid while this one waited.
        match self.code.paid.insert((code, context.id), (context, bytes)) {
            Some(_) => self.refund_fixed(context, bytes),
            None => Ok(()),
        }
    }

    /// For code or a context that has gone. `gone` takes the code and the context.
    pub fn refund_variables(&mut self, gone: impl Fn(Id, &Context) -> bool) -> Outcome {
        let paid = Vec::from_iter(self.code.paid.extract_if(|(code, _), (context, _)| gone(*code, context)));
        paid.into_iter().try_for_each(|(_, (context, bytes))| self.refund_fixed(context, bytes))
    }
}
