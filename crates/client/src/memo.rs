//! Answers that depend only on their question, so that each costs one round trip, once. They are kept on disk too, for
//! later runs.

use std::sync::LazyLock;

use outboard_cache::AnswerCache;
use outboard_protocol::calls::frame;
use serde::Serialize;

use crate::prelude::*;

/// Tensor maps are asked for by address, so there is no end to the questions.
const MAX_ANSWERS: usize = 16 << 10;
const DISK_BYTES: u64 = 16 << 20;

static ON_DISK: LazyLock<Option<AnswerCache>> = LazyLock::new(|| {
    let folder = outboard_base::folders::cache().ok()?;
    outboard_base::files::create_private_dir(&folder).ok()?;
    let path = folder.join("answers");
    let file = outboard_base::files::open_lock(&path).or_else(|_| std::fs::File::open(&path));
    file.ok().map(|file| AnswerCache::new(file, DISK_BYTES))
});

type Answer = Outcome<Vec<u8>>;

#[derive(Default)]
pub struct Memo {
    answers: Map<Vec<u8>, Answer>,
    question: Vec<u8>,
}

impl Memo {
    /// `question` must hold all that the answer depends on, the GPU and its driver included.
    pub fn recall(&mut self, question: impl Serialize) -> Result<Answer, Vec<u8>> {
        self.question.clear();
        frame::encode(&question, &mut self.question);
        if let Some(known) = self.answers.get(&self.question) {
            return Ok(known.clone());
        }
        let stored = ON_DISK.as_ref().and_then(|disk| disk.get(&self.question));
        let known: Answer =
            stored.and_then(|bytes| frame::decode(&mut &bytes[..]).ok()).ok_or_else(|| self.question.clone())?;
        self.hold(self.question.clone(), known.clone());
        Ok(known)
    }

    fn hold(&mut self, question: Vec<u8>, answer: Answer) {
        if self.answers.len() >= MAX_ANSWERS {
            self.answers.clear();
        }
        self.answers.insert(question, answer);
    }

    /// For a question that [`Memo::recall`] gave back.
    pub fn learn(&mut self, question: Vec<u8>, answer: Answer) {
        let mut bytes = Vec::new();
        frame::encode(&answer, &mut bytes);
        ON_DISK.as_ref().inspect(|disk| disk.put(&question, &bytes));
        self.hold(question, answer);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// A known answer needs no message.
    None,
    /// The call is still made, but need not be waited for.
    Changes,
    /// As `Changes`, for a call whose answer is needed.
    Finds,
    /// As `Finds`, for a call that may fail this time, and so is waited for.
    FindsOrFails,
}

impl Client {
    /// Makes a call, or does without it, as far as the answer to `question` is known.
    pub fn remember(
        &mut self,
        question: impl Serialize,
        effect: Effect,
        target: Target,
        request: &Request,
        bulk: &[u8],
    ) -> Answer {
        let question = match self.memo.recall(question) {
            Ok(Ok(answer)) if effect == Effect::FindsOrFails => {
                return self.exchange(target, request, bulk)?.result.map(|()| answer);
            }
            Ok(Ok(answer)) if effect != Effect::None => {
                return self.submit(target, request, bulk, true).map(|()| answer);
            }
            Ok(known) => return known,
            Err(question) => question,
        };
        if effect == Effect::Changes && self.may_be_held(target) {
            return self.submit(target, request, bulk, false).map(|()| Vec::new());
        }
        let reply = self.exchange(target, request, bulk)?;
        let answer = reply.result.map(|()| reply.answer);
        // Any other failure may pass, and a refused change may have been refused for what the question leaves out.
        let lasting = match answer {
            Err(CUDA_ERROR_NOT_FOUND) => effect != Effect::Changes,
            Err(CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_INVALID_CLUSTER_SIZE) => effect == Effect::None,
            _ => answer.is_ok(),
        };
        if lasting {
            self.memo.learn(question, answer.clone());
        }
        answer
    }
}
