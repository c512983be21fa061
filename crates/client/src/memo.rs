//! Answers that depend only on their question, so that each costs one round trip, once.

use outboard_wire::frame;
use serde::Serialize;

use crate::prelude::*;

/// Tensor maps are asked for by address, so there is no end to the questions.
const MAX_ANSWERS: usize = 32 << 10;

#[derive(Default)]
pub struct Memo {
    answers: Map<Vec<u8>, Outcome<Vec<u8>>>,
    key: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// A known answer needs no message.
    None,
    /// The call is still made, but need not be waited for.
    Changes,
    /// As `Changes`, for a call whose answer is needed.
    Finds,
}

impl Client {
    /// `question` must hold all that the answer depends on.
    pub fn remember(
        &mut self,
        question: impl Serialize,
        effect: Effect,
        target: Target,
        request: &Request,
        bulk: &[u8],
    ) -> Outcome<Vec<u8>> {
        let memo = &mut self.memo;
        memo.key.clear();
        frame::encode(&question, &mut memo.key);
        if let Some(known) = memo.answers.get(&memo.key) {
            let answer = known.clone()?;
            if effect != Effect::None {
                self.submit(target, request, bulk, true)?;
            }
            return Ok(answer);
        }
        let key = memo.key.clone();
        if effect == Effect::Changes && self.may_be_held(target) {
            return self.send(target, request, bulk).map(|()| Vec::new());
        }
        let reply = self.exchange(target, request, bulk)?;
        let answer = reply.result.map(|()| reply.answer);
        // Any other failure may pass, and a refused change may have been refused for what the question leaves out.
        if answer.is_ok()
            || (effect == Effect::None && matches!(answer, Err(CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_NOT_FOUND)))
        {
            if self.memo.answers.len() >= MAX_ANSWERS {
                self.memo.answers.clear();
            }
            self.memo.answers.insert(key, answer.clone());
        }
        answer
    }
}
