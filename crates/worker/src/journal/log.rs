//! The journal's entries, and what it knows of code, captures and values.

use std::ffi::CString;
use std::ops::Range;
use std::sync::Arc;

use outboard_abi::cuda::*;
use outboard_base::{Map, Set};
use outboard_protocol::calls::{
    AnyId, CodeId, CodeKind, ContextId, DeviceObject, Global, Hello, Kind, OutgoingCall, Request, Route, StreamId,
    frame,
};
use serde::{Deserialize, Serialize};

use super::compaction::{Action, Dependencies, Load, Setting, Subject, find_needed};
use super::rules::{Effect, Rule, Target, ValueKey};
use crate::connection::Call;
use crate::driver::placement::Placement;
use crate::objects::Trace;

/// The journal is compacted when it has doubled, and has grown by this much besides.
const SLACK_BYTES: usize = 1 << 20;

/// One step of a replay.
#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    /// A call of the session.
    Call(RecordedCall),
    /// The worker has loaded its own kernels in a context, and the driver has reserved these ranges for them.
    OwnKernels(ContextId, Vec<Placement>),
}

/// A call as another worker replays it.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedCall {
    /// The call, encoded as a client sends it.
    pub message: Vec<u8>,
    /// The result, which the replay must have too.
    pub result: CUresult,
    /// The answer, if the replay must have the same.
    pub answer: Option<Vec<u8>>,
    /// How many ids the worker had made up before the call.
    pub made_up_ids: u64,
    /// The ranges that the driver reserved for the call.
    pub placements: Vec<Placement>,
}

/// What the worker has seen of a call that it has made.
pub struct Made<'a> {
    /// The result.
    pub result: CUresult,
    /// The encoded answer.
    pub answer: &'a [u8],
    /// The objects that the call looked up and made.
    pub trace: Trace,
    /// The first address of each pinned range that the call has named.
    pub pinned: Vec<u64>,
    /// As [`RecordedCall::placements`].
    pub placements: Vec<Placement>,
}

struct Entry {
    step: Step,
    payload: Arc<Vec<u8>>,
    dependencies: Dependencies,
}

impl Entry {
    fn size_bytes(&self) -> usize {
        let message_bytes = if let Step::Call(call) = &self.step { call.message.len() } else { 0 };
        size_of::<Entry>() + message_bytes + self.payload.len()
    }
}

#[derive(Clone, Copy)]
struct LiveValue {
    serial: u64,
    context: Option<ContextId>,
}

/// The variables of some code in one context that have been looked up, by name.
type Variables = Map<CString, Range<u64>>;

/// A session's journal.
#[derive(Default)]
pub struct Journal {
    /// The session's first call, once that has succeeded.
    pub hello: Option<Hello>,
    /// Whether a replay may load code at other addresses than it has here. Variables are compared, but code cannot be.
    pub may_shift_code: bool,
    /// Whether the replay that filled this journal may have loaded code at other addresses than it had at the source.
    pub has_shifted_code: bool,
    entries: Vec<Entry>,
    /// How many entries have been sent to the target of the move that is under way.
    sent_count: usize,
    size_bytes: usize,
    compacted_bytes: usize,
    values: Map<ValueKey, LiveValue>,
    value_count: u64,
    /// The streams in which a capture has begun and not ended.
    capturing: Set<StreamId>,
    capture_count: u64,
    images: Map<CodeId, Arc<Vec<u8>>>,
    loaded: Map<(CodeId, ContextId), Variables>,
}

impl Journal {
    /// Adds a call, unless it has failed and left nothing. This takes the call's payload.
    pub fn record(&mut self, rule: Rule, call: &mut Call, made: Made) {
        self.note_captures(call, made.result);
        let has_succeeded = made.result == CUDA_SUCCESS;
        let is_captured = matches!(rule.target, Target::Captures);
        // Looking for a name that some code lacks loads that code all the same.
        let has_loaded = rule.loads.zip(call.route.context).filter(|key| {
            made.result == CUDA_ERROR_NOT_FOUND && self.images.contains_key(&key.0) && !self.loaded.contains_key(key)
        });
        if !has_succeeded && !is_captured && !made.trace.has_created && has_loaded.is_none() {
            return;
        }
        // A call that fails may still have given ids to nodes.
        let rule = if has_succeeded || is_captured { rule } else { Rule { effect: Effect::Changes, ..rule } };
        let mut subjects = self.subjects_of(rule.target, call, &made);
        if made.trace.has_created || is_captured {
            subjects.extend(made.trace.named.iter().copied().map(Subject::Object));
        }
        if let Some((code, context)) = has_loaded {
            self.loaded.insert((code, context), Variables::default());
            subjects.push(Subject::CodeIn(code, Some(context)));
        }
        if subjects.is_empty() {
            return;
        }
        subjects.dedup();
        let on_route = [call.route.context.map(AnyId::from), call.route.stream.map(AnyId::from), rule.uses];
        let used = made.trace.used.iter().copied().chain(on_route.into_iter().flatten()).map(Subject::Object);
        let mut uses = Vec::from_iter(used.filter(|used| !subjects.contains(used)));
        let pins = made.pinned.iter().filter_map(|address| self.values.get(&ValueKey::Pinned(*address)));
        uses.extend(pins.map(|pin| Subject::Value(pin.serial)));
        uses.dedup();
        let action = match rule.effect {
            Effect::Changes => Action::Change,
            Effect::Sets(selector) => Action::Set(Setting { tag: call.request.tag(), selector }),
            Effect::Destroys => Action::Destroy,
        };

        let payload = Arc::new(std::mem::take(&mut call.payload));
        if has_succeeded {
            self.note_details(call, &payload, made.answer);
        }
        let mut message = Vec::new();
        let route = Route { wants_reply: false, ..call.route };
        frame::encode(&OutgoingCall { route, request: &call.request }, &mut message);
        let is_image = matches!(call.request, Request::LoadCode(_));
        let load = rule.loads.map(|code| if is_image { Load::Image(code, payload.len()) } else { Load::Part(code) });
        let call = RecordedCall {
            message,
            result: made.result,
            answer: (rule.must_answer_alike && has_succeeded).then(|| made.answer.to_vec()),
            made_up_ids: made.trace.made_up_ids,
            placements: made.placements,
        };
        self.push(Entry {
            step: Step::Call(call),
            payload,
            dependencies: Dependencies { action, subjects, uses, load },
        });
        if matches!(rule.effect, Effect::Destroys)
            && let Target::Value(key) = rule.target
        {
            self.values.remove(&key);
        }
    }

    /// Adds the loading of the worker's own kernels in a context, which take addresses like any other code.
    pub fn record_own_kernels(&mut self, context: ContextId, placements: Vec<Placement>) {
        let subjects = vec![Subject::Object(context.into())];
        let dependencies =
            Dependencies { action: Action::Change, subjects, uses: Vec::new(), load: Some(Load::OwnKernels) };
        self.push(Entry { step: Step::OwnKernels(context, placements), payload: Arc::default(), dependencies });
    }

    fn push(&mut self, entry: Entry) {
        self.size_bytes += entry.size_bytes();
        self.entries.push(entry);
    }

    fn note_captures(&mut self, call: &Call, result: CUresult) {
        let Some(stream) = call.route.stream else { return };
        match call.request {
            Request::BeginCapture(_) if result == CUDA_SUCCESS => {
                self.capture_count += u64::from(self.capturing.is_empty());
                self.capturing.insert(stream);
            }
            Request::EndCapture(_) | Request::DestroyStream(_) => {
                self.capturing.remove(&stream);
            }
            _ => {}
        }
    }

    fn subjects_of(&mut self, target: Target, call: &Call, made: &Made) -> Vec<Subject> {
        let used = made.trace.used.iter().copied().map(Subject::Object);
        match target {
            Target::New => Vec::new(),
            Target::FirstUsed => used.take(1).collect(),
            Target::AllUsed => used.collect(),
            Target::Object(id) => vec![Subject::Object(id)],
            Target::CodeInContext(code) => vec![Subject::CodeIn(code, call.route.context)],
            Target::Value(key) => Vec::from_iter(self.values.get(&key).map(|value| Subject::Value(value.serial))),
            Target::NewValue(key) => vec![self.add_value(key, call.route.context)],
            Target::AnsweredValue(key_of) => {
                let answer = frame::decode::<DeviceObject>(&mut &*made.answer).ok();
                Vec::from_iter(answer.map(|answer| self.add_value(key_of(answer.handle), call.route.context)))
            }
            Target::Captures => {
                // A capture into a graph changes that graph.
                let is_graph = |used: &Subject| matches!(used, Subject::Object(id) if id.is(Kind::Graph));
                let into = used.filter(is_graph).filter(|_| matches!(call.request, Request::BeginCapture(_)));
                std::iter::once(Subject::Captures(self.capture_count)).chain(into).collect()
            }
        }
    }

    fn add_value(&mut self, key: ValueKey, context: Option<ContextId>) -> Subject {
        self.value_count += 1;
        self.values.insert(key, LiveValue { serial: self.value_count, context });
        Subject::Value(self.value_count)
    }

    /// Notes which code is loaded in which context, and where its variables are.
    fn note_details(&mut self, call: &Call, payload: &Arc<Vec<u8>>, mut answer: &[u8]) {
        let code = match &call.request {
            Request::LoadCode(request) => {
                self.images.insert(request.id, payload.clone());
                // A library has variables only in the contexts that use it.
                Some(request.id).filter(|_| request.kind == CodeKind::Module)
            }
            Request::FindFunction(request) => Some(request.code),
            Request::FindGlobal(request) => Some(request.code),
            Request::FindReference(request) => Some(request.code),
            _ => None,
        };
        let Some(key) = code.zip(call.route.context) else { return };
        let variables = self.loaded.entry(key).or_default();
        if let Request::FindGlobal(request) = &call.request
            && let Ok(global) = frame::decode::<Global>(&mut answer)
        {
            variables.insert(request.name.clone(), global.address..global.address + global.len_bytes);
        }
    }

    /// Whether [`Journal::compact`] is due.
    #[inline]
    pub fn has_doubled(&self) -> bool {
        self.size_bytes > 2 * self.compacted_bytes + SLACK_BYTES
    }

    /// Drops the entries that no replay needs. The two functions tell whether an object and a value still exist.
    pub fn compact(&mut self, has_object: impl Fn(AnyId) -> bool, has_value: impl Fn(ValueKey) -> bool) {
        let has_context = |context: Option<ContextId>| context.is_none_or(|context| has_object(context.into()));
        self.values.retain(|key, value| match key {
            ValueKey::Texture(_) | ValueKey::Surface(_) => has_context(value.context),
            ValueKey::Pinned(_) | ValueKey::Mirror(_) => has_value(*key),
        });
        self.capturing.retain(|stream| has_object((*stream).into()));
        self.images.retain(|code, _| has_object((*code).into()));
        self.loaded.retain(|(code, context), _| has_object((*code).into()) && has_context(Some(*context)));

        let live_values = Set::from_iter(self.values.values().map(|value| value.serial));
        let is_alive = |subject| match subject {
            Subject::Object(id) => has_object(id),
            Subject::CodeIn(code, context) => has_object(code.into()) && has_context(context),
            Subject::Value(serial) => live_values.contains(&serial),
            Subject::Captures(serial) => serial == self.capture_count && !self.capturing.is_empty(),
        };
        let dependencies = Vec::from_iter(self.entries.iter().map(|entry| &entry.dependencies));
        let needed = find_needed(&dependencies, self.sent_count, is_alive);
        self.may_shift_code |= needed.lacks_unloaded_code;
        let mut is_needed = needed.entries.into_iter();
        self.entries.retain(|_| is_needed.next() == Some(true));
        self.size_bytes = self.entries.iter().map(Entry::size_bytes).sum();
        self.compacted_bytes = self.size_bytes;
        log::debug!("the journal has {} entries, of {} bytes", self.entries.len(), self.size_bytes);
    }

    /// Whether a capture is open.
    pub fn is_capturing(&self) -> bool {
        !self.capturing.is_empty()
    }

    /// Returns the steps that have not been sent, with their payloads, and counts them as sent.
    ///
    /// The steps stop before a capture that is open. Its graph may be gone by the time that the session stops.
    pub fn take_unsent(&mut self) -> Vec<(Step, Arc<Vec<u8>>)> {
        let open_capture = self.is_capturing().then_some(Subject::Captures(self.capture_count));
        let is_in_it = |entry: &Entry| open_capture.is_some_and(|it| entry.dependencies.subjects.contains(&it));
        let unsent = &self.entries[self.sent_count..];
        let unsent = &unsent[..unsent.iter().position(is_in_it).unwrap_or(unsent.len())];
        self.sent_count += unsent.len();
        unsent.iter().map(|entry| (entry.step.clone(), entry.payload.clone())).collect()
    }

    /// Counts no call as sent, after a move that has been given up.
    pub fn forget_sent(&mut self) {
        self.sent_count = 0;
    }

    /// Returns the image from which some code was loaded.
    pub fn image_of(&self, code: CodeId) -> Option<&[u8]> {
        self.images.get(&code).map(|image| image.as_slice())
    }

    /// Returns the code that has been used, with each context that has used it and its image. Compact first.
    pub fn used_code(&self) -> Vec<(CodeId, ContextId, Arc<Vec<u8>>)> {
        let with_image =
            |&(code, context): &(CodeId, ContextId)| Some((code, context, self.images.get(&code)?.clone()));
        let mut used = Vec::from_iter(self.loaded.keys().filter_map(with_image));
        used.sort_by_key(|(code, context, _)| (*code, *context));
        used
    }

    /// Returns the addresses of a variable, if it has been looked up.
    pub fn variable(&self, code: CodeId, context: ContextId, name: &CString) -> Option<Range<u64>> {
        self.loaded.get(&(code, context))?.get(name).cloned()
    }
}
