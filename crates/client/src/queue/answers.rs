//! Answers that depend only on their question, so that each costs one round trip, once. They are kept on disk too, for
//! later runs.

use std::fs::File;
use std::sync::LazyLock;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_cache::AnswerCache;
use outboard_protocol::calls::{Declaration, Request, frame};
use serde::Serialize;

use crate::errors::Outcome;
use crate::queue::send::{HasQueue, Validity};
use crate::transport::inbox;
use crate::transport::session::Target;

/// Tensor maps are asked for by address, so there is no end to the questions.
const MAX_ANSWERS: usize = 16 << 10;
const DISK_BYTES: u64 = 16 << 20;

static ON_DISK: LazyLock<Option<AnswerCache>> = LazyLock::new(|| {
    let folder = outboard_base::folders::cache().ok()?;
    outboard_base::files::create_private_dir(&folder).ok()?;
    let path = folder.join("answers");
    let file = outboard_base::files::open_lock(&path).or_else(|_| File::open(&path)).ok()?;
    Some(AnswerCache::new(file, DISK_BYTES))
});

/// A call's encoded answer, or its error.
type Answer = Outcome<Vec<u8>>;

/// An encoded question whose answer is not known.
pub struct OpenQuestion(Vec<u8>);

/// What is known about a question.
pub enum Recalled {
    /// The question has this answer.
    Known(Answer),
    /// The question must be asked, and can then be given to [`Answers::learn`].
    Unknown(OpenQuestion),
}

/// What becomes of a call whose answer is known.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenKnown {
    /// The call changes nothing, so it is not made.
    Skip,
    /// The call changes something and has no answer but its result. It is made, but not waited for.
    Queue,
    /// As `Queue`, for a call whose answer is needed.
    QueueWithAnswer,
    /// The call may fail this time, so it is waited for all the same.
    Wait,
}

/// The answers that this process knows.
#[derive(Default)]
pub struct Answers {
    known: Map<Vec<u8>, Answer>,
    /// The last question. It is kept so that a known answer allocates no key.
    question: Vec<u8>,
}

/// The client's lock, held, with access to the [`Answers`].
pub trait HasAnswers: HasQueue {
    /// Returns the answers.
    fn answers(&mut self) -> &mut Answers;
}

impl Answers {
    /// Looks a question up. It must hold all that the answer depends on, the GPU and its driver included.
    pub fn recall(&mut self, question: impl Serialize) -> Recalled {
        self.question.clear();
        frame::encode(&question, &mut self.question);
        if let Some(answer) = self.known.get(&self.question) {
            return Recalled::Known(answer.clone());
        }
        let stored = ON_DISK.as_ref().and_then(|disk| disk.get(&self.question));
        let Some(answer) = stored.and_then(|bytes| frame::decode::<Answer>(&mut &bytes[..]).ok()) else {
            return Recalled::Unknown(OpenQuestion(self.question.clone()));
        };
        self.keep(self.question.clone(), answer.clone());
        Recalled::Known(answer)
    }

    /// Keeps the answer to a question, here and on disk.
    pub fn learn(&mut self, OpenQuestion(question): OpenQuestion, answer: Answer) {
        if let Some(disk) = &*ON_DISK {
            let mut bytes = Vec::new();
            frame::encode(&answer, &mut bytes);
            disk.put(&question, &bytes);
        }
        self.keep(question, answer);
    }

    fn keep(&mut self, question: Vec<u8>, answer: Answer) {
        if self.known.len() >= MAX_ANSWERS {
            self.known.clear();
        }
        self.known.insert(question, answer);
    }
}

/// Makes a call and remembers its answer under `question`. If the answer is known, `when_known` says what is done.
pub fn remember(
    lock: &mut impl HasAnswers,
    question: impl Serialize,
    when_known: WhenKnown,
    target: Target,
    request: &Request,
    payload: &[u8],
) -> Answer {
    let question = match lock.answers().recall(question) {
        Recalled::Unknown(question) => question,
        Recalled::Known(answer) => {
            let answer = answer?;
            match when_known {
                WhenKnown::Skip => {}
                WhenKnown::Wait => lock.exchange(target, request, payload)?.result?,
                WhenKnown::Queue | WhenKnown::QueueWithAnswer => {
                    lock.submit(target, request, payload, Validity::Certain)?;
                }
            }
            return Ok(answer);
        }
    };
    if when_known == WhenKnown::Queue && lock.queue().may_be_held(target) {
        lock.submit(target, request, payload, Validity::Uncertain)?;
        return Ok(Vec::new());
    }
    let reply = lock.exchange(target, request, payload)?;
    let answer = reply.result.map(|()| reply.answer);
    // Any other failure may pass, and a refused change may have been refused for what the question leaves out.
    let is_lasting = match answer {
        Ok(_) => true,
        Err(CUDA_ERROR_NOT_FOUND) => when_known != WhenKnown::Queue,
        Err(CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_INVALID_CLUSTER_SIZE) => when_known == WhenKnown::Skip,
        Err(_) => false,
    };
    if is_lasting {
        lock.answers().learn(question, answer.clone());
    }
    answer
}

/// Asks a question that changes nothing, unless its answer is known.
pub fn ask_once<R: Declaration + Into<Request>>(
    lock: &mut impl HasAnswers,
    question: impl Serialize,
    target: Target,
    request: R,
) -> Outcome<R::Answer> {
    let answer = remember(lock, question, WhenKnown::Skip, target, &request.into(), &[])?;
    inbox::decode_answer::<R>(&answer)
}
