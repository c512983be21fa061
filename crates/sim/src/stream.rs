//! The order that streams and events give to work, expressed as dependencies between the engine's tasks.

use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::engine::TaskId;
use crate::handle::{EventId, Id, StreamId};
use crate::objects::{Context, Event, Record, Stream};
use crate::state::State;
use crate::work::{CompletionTime, Work};
use crate::{Result, require};

/// The number of the handle `CU_STREAM_LEGACY`.
const LEGACY_HANDLE: usize = 1;

impl State {
    /// Returns the stream that a caller's handle stands for, and its context, unless the context has a sticky error.
    ///
    /// A null handle and `CU_STREAM_LEGACY` stand for the legacy stream of the current context.
    pub fn resolve_stream(&self, id: StreamId) -> Result<(StreamId, Arc<Context>)> {
        if id.number() <= LEGACY_HANDLE {
            let context = self.current_context()?;
            return Ok((context.legacy_stream, context));
        }
        let stream = self.streams.get(id)?;
        require(!stream.is_destroyed, CUDA_ERROR_INVALID_HANDLE)?;
        stream.context.check()?;
        Ok((id, stream.context.clone()))
    }

    /// Returns the object of the stream that a caller's handle stands for.
    pub fn stream(&self, id: StreamId) -> Result<&Stream> {
        let (id, _) = self.resolve_stream(id)?;
        self.streams.get(id)
    }

    /// Returns the tasks that the next work in a resolved stream must follow.
    ///
    /// The legacy stream follows every blocking stream of its context, and each of those follows the legacy stream. So
    /// using the legacy stream while a blocking stream is capturing fails, and invalidates that capture.
    pub fn order_next_work(&mut self, id: StreamId, context: &Context) -> Result<Vec<TaskId>> {
        let stream = self.streams.get(id)?;
        if id == context.legacy_stream {
            self.forbid_captures_in(|stream| stream.is_blocking_in(context), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?;
            let blocking = self.streams.values().filter(|stream| stream.is_blocking_in(context));
            return Ok(blocking.filter_map(|stream| stream.last_task).collect());
        }
        let mut after = Vec::from_iter(stream.last_task);
        if stream.is_blocking_in(context) {
            after.extend(self.streams.get(context.legacy_stream)?.last_task);
        }
        Ok(after)
    }

    /// Appends tasks to a stream that is not capturing, and returns the last of them.
    ///
    /// `spawn` is given the tasks that the new ones must follow. It adds the new ones, and returns the last.
    pub fn append_tasks(
        &mut self,
        stream: StreamId,
        spawn: impl FnOnce(&mut State, &Arc<Context>, Vec<TaskId>) -> Result<TaskId>,
    ) -> Result<TaskId> {
        let (stream, context) = self.resolve_stream(stream)?;
        let after = self.order_next_work(stream, &context)?;
        let task = spawn(self, &context, after)?;
        self.streams.get_mut(stream)?.last_task = Some(task);
        Ok(task)
    }

    /// Appends work to a stream that is not capturing, and returns its task.
    pub fn enqueue(&mut self, stream: StreamId, work: Work) -> Result<TaskId> {
        self.append_tasks(stream, |state, context, after| Ok(state.spawn(context, work, after)))
    }

    /// Gives work to a stream, or to the graph that the stream is capturing.
    pub fn submit(&mut self, stream: StreamId, work: Work) -> Result {
        if self.is_capturing(stream)? {
            return self.capture_work(stream, work);
        }
        self.enqueue(stream, work)?;
        Ok(())
    }

    /// Makes a task of some work. A record or a wait applies to the event as it is now, and orders nothing if the
    /// event no longer exists.
    pub fn spawn(&mut self, context: &Arc<Context>, work: Work, after: Vec<TaskId>) -> TaskId {
        match work {
            Work::RecordEvent(event) => self.spawn_record(context, event, &after),
            Work::WaitEvent(event) => self.spawn_wait(context, event, after),
            work => self.tasks.add(context, work, &after),
        }
    }

    fn spawn_record(&mut self, context: &Arc<Context>, event: EventId, after: &[TaskId]) -> TaskId {
        let Ok(event) = self.events.get_mut(event) else { return self.tasks.add(context, Work::Empty, after) };
        let time = CompletionTime::default();
        let mut shared_record = None;
        if let Some(shared) = &event.shared {
            shared_record = Some(shared.add_record());
        }
        let task = self.tasks.add(context, Work::CompleteRecord(time.clone(), shared_record), after);
        event.record = Record::Queued(task, time);
        task
    }

    fn spawn_wait(&mut self, context: &Arc<Context>, event: EventId, mut after: Vec<TaskId>) -> TaskId {
        let mut work = Work::Empty;
        match self.events.get(event) {
            Ok(Event { shared: Some(shared), .. }) => work = Work::WaitSharedRecord(shared.latest_record()),
            Ok(Event { record: Record::Queued(task, _), .. }) => after.push(*task),
            _ => {}
        }
        self.tasks.add(context, work, &after)
    }
}
