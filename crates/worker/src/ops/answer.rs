//! The answer of the call that is being made.

use outboard_protocol::calls::{Declaration, frame};

use crate::driver::CudaResult;

/// The payload of the next reply. The buffer is kept from call to call.
#[derive(Default)]
pub struct Answer {
    bytes: Vec<u8>,
}

impl Answer {
    /// Forgets the last call's answer.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// Sets the answer. The request is given so that the compiler checks the answer's type against its declaration.
    pub fn set<R: Declaration>(&mut self, _request: &R, value: R::Answer) {
        frame::encode(&value, &mut self.bytes);
    }

    /// Sets the answer of a call that has succeeded, or else passes the call's error on.
    pub fn set_from<R: Declaration>(&mut self, request: &R, result: CudaResult<R::Answer>) -> CudaResult {
        self.set(request, result?);
        Ok(())
    }

    /// Returns the encoded answer.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the buffer, for a forwarded call to append its outputs to.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}
