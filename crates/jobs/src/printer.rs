//! The thread that copies the tasks' logs to this command's own output. It never mixes the lines of different tasks.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, IsTerminal, Seek, SeekFrom, Write};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use crate::ids::TaskIndex;
use crate::logs::{Stream, TaskLogs};
use crate::show::Show;

/// How often the logs of running attempts are read, and the progress bar is drawn.
const REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// A position after that of every task.
const END: TaskIndex = TaskIndex(usize::MAX);

/// Where one task's output is, and how its lines are marked.
pub struct TaskOutput {
    /// The task's logs.
    pub logs: TaskLogs,
    /// What is printed before each line.
    pub tag: Vec<u8>,
}

/// What the printer is told.
pub enum Message {
    /// An attempt has started.
    AttemptStarted(TaskIndex, TaskOutput),
    /// An attempt has ended, and its task is pending again.
    AttemptDiscarded(TaskIndex),
    /// A task's last attempt has ended.
    TaskEnded(TaskIndex, TaskOutput),
    /// This many tasks have failed.
    FailedSoFar(usize),
    /// This line is for standard error.
    Note(String),
}

/// How much of each of a task's logs has been printed, in bytes.
type Offsets = [u64; 2];

/// Whether a log may still grow.
#[derive(Clone, Copy, PartialEq)]
enum LogState {
    Growing,
    Complete,
}

/// The state of the printing thread.
pub struct Printer {
    bar: ProgressBar,
    show: Show,
    /// The output of earlier runs that is yet to be printed, each with the task of this run that comes after it.
    earlier: VecDeque<(TaskIndex, TaskOutput)>,
    /// The running attempts whose lines are printed as they come.
    followed: BTreeMap<TaskIndex, (TaskOutput, Offsets)>,
    /// With [`Show::InOrder`], the tasks that have ended before their turn.
    held_back: BTreeMap<TaskIndex, TaskOutput>,
    /// With [`Show::InOrder`], the task whose turn it is.
    next_in_order: TaskIndex,
    first_error: Option<io::Error>,
}

impl Printer {
    /// Makes a printer that has printed nothing yet.
    pub fn new(bar: ProgressBar, show: Show, earlier: VecDeque<(TaskIndex, TaskOutput)>) -> Printer {
        Printer {
            bar,
            show,
            earlier,
            followed: BTreeMap::new(),
            held_back: BTreeMap::new(),
            next_in_order: TaskIndex(0),
            first_error: None,
        }
    }

    /// Prints until the sender of `messages` is dropped. Returns the first error in printing.
    pub fn run(mut self, messages: Receiver<Message>) -> io::Result<()> {
        match self.show {
            Show::InOrder => self.print_earlier_before(self.next_in_order),
            _ => self.print_earlier_before(END),
        }
        let mut last_refresh = Instant::now();
        loop {
            match messages.recv_timeout(REFRESH_INTERVAL) {
                Ok(message) => self.handle(message),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if last_refresh.elapsed() >= REFRESH_INTERVAL {
                self.refresh();
                last_refresh = Instant::now();
            }
        }

        // The tasks that these were waiting for will not end in this run.
        for (task, output) in std::mem::take(&mut self.held_back) {
            self.print_earlier_before(task);
            self.print_whole(&output);
        }
        self.print_earlier_before(END);
        self.bar.finish_and_clear();
        self.first_error.map_or(Ok(()), Err)
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::AttemptStarted(task, output) => self.attempt_started(task, output),
            Message::AttemptDiscarded(task) => {
                self.followed.remove(&task);
            }
            Message::TaskEnded(task, output) => self.task_ended(task, output),
            Message::FailedSoFar(count) => self.bar.set_message(format!(", {count} failed")),
            Message::Note(text) => {
                let _ = self.bar.suspend(|| writeln!(io::stderr(), "outboard: {text}"));
            }
        }
    }

    fn attempt_started(&mut self, task: TaskIndex, output: TaskOutput) {
        if let Show::Framed(framing) = self.show {
            let _ = io::stdout().write_all(framing.attempt_start.as_bytes());
        }
        if matches!(self.show, Show::Lines | Show::Framed(_)) {
            self.followed.insert(task, (output, Offsets::default()));
        }
    }

    fn task_ended(&mut self, task: TaskIndex, output: TaskOutput) {
        self.bar.inc(1);
        if !matches!(self.show, Show::InOrder) {
            let mut offsets = self.followed.remove(&task).map(|(_, offsets)| offsets).unwrap_or_default();
            self.print(&output, &mut offsets, LogState::Complete);
            return;
        }
        self.held_back.insert(task, output);
        while let Some(output) = self.held_back.remove(&self.next_in_order) {
            self.print_whole(&output);
            self.next_in_order.0 += 1;
            self.print_earlier_before(self.next_in_order);
        }
    }

    fn refresh(&mut self) {
        let mut followed = std::mem::take(&mut self.followed);
        for (output, offsets) in followed.values_mut() {
            self.print(output, offsets, LogState::Growing);
        }
        self.followed = followed;
        self.bar.tick();
    }

    /// Prints the output of earlier runs that comes before `task`.
    fn print_earlier_before(&mut self, task: TaskIndex) {
        while let Some((_, output)) = self.earlier.pop_front_if(|(next_task, _)| *next_task <= task) {
            self.print_whole(&output);
        }
    }

    fn print_whole(&mut self, output: &TaskOutput) {
        self.print(output, &mut Offsets::default(), LogState::Complete);
    }

    /// Prints both logs from `offsets` on, and advances the offsets.
    fn print(&mut self, output: &TaskOutput, offsets: &mut Offsets, state: LogState) {
        if matches!(self.show, Show::Nothing) {
            return;
        }
        for (stream, offset) in Stream::BOTH.into_iter().zip(offsets) {
            let Ok(log) = File::open(output.logs.path(stream)) else { continue };
            let printed = self.bar.suspend(|| self.print_log(log, stream, &output.tag, offset, state));
            // A reader that has gone, such as `head`, is no error.
            if let Err(error) = printed
                && error.kind() != ErrorKind::BrokenPipe
            {
                self.first_error.get_or_insert(error);
            }
        }
    }

    /// Prints the lines of one log from `offset` on. A line without a newline waits until the log is complete.
    fn print_log(&self, log: File, stream: Stream, tag: &[u8], offset: &mut u64, state: LogState) -> io::Result<()> {
        let mut sink: BufWriter<Box<dyn Write>> = match (stream, self.show) {
            (Stream::Out, _) | (_, Show::Framed(_)) => BufWriter::new(Box::new(io::stdout())),
            (Stream::Err, _) => BufWriter::new(Box::new(io::stderr())),
        };
        // Standard output that goes to a file or a pipe stays exact, unless lines were asked for.
        let ends_every_line =
            stream == Stream::Err || io::stdout().is_terminal() || !tag.is_empty() || matches!(self.show, Show::Lines);

        let mut log = BufReader::new(log);
        log.seek(SeekFrom::Start(*offset))?;
        let mut line = Vec::new();
        while log.read_until(b'\n', &mut line)? > 0 {
            let has_newline = line.ends_with(b"\n");
            if !has_newline && state == LogState::Growing {
                break;
            }
            *offset += line.len() as u64;
            let text = match self.show {
                Show::Framed(framing) => (framing.encode_line)(stream, &line),
                _ if ends_every_line && !has_newline => [tag, &line, b"\n"].concat(),
                _ => [tag, &line].concat(),
            };
            sink.write_all(&text)?;
            line.clear();
        }
        sink.flush()
    }
}
