//! What the user sees while a job runs: the tasks' output, notes, and a progress bar.
//!
//! Output is copied from the tasks' logs by a thread of its own, so a slow reader holds up neither tasks nor records.
//! Lines of different tasks are never mixed.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use outboard_base::text::{printable, shell_quoted, without_tokens};

use crate::kubernetes::frames;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Show {
    Nothing,
    /// Each task's output whole, when it ends.
    Whole,
    /// The same, in the order of the inputs.
    InOrder,
    /// Line by line, as it comes.
    Lines,
    /// The same, as a pod's log.
    Frames,
}

/// Words as a shell would need them typed.
pub fn quoted(words: &[OsString]) -> String {
    let quote = |word: &OsString| {
        let word = word.to_string_lossy();
        let plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,+@%{}".contains(c));
        if plain { word.into_owned() } else { shell_quoted(&word) }
    };
    without_tokens(&words.iter().map(quote).collect::<Vec<_>>().join(" "))
}

/// One task's output.
pub(crate) struct Output {
    pub logs: [PathBuf; 2],
    /// Goes before each line.
    pub tag: Vec<u8>,
}

enum Message {
    Started(usize, Output),
    /// An attempt ended, and another will follow.
    Dropped(usize),
    Ended(usize, Output),
    /// How many tasks have failed so far.
    Failures(u64),
    Note(String),
}

/// Tasks are known here by their place in the run, from 0.
pub(crate) struct Reporter {
    messages: Sender<Message>,
    printer: JoinHandle<io::Result<()>>,
    failed: u64,
}

impl Reporter {
    /// `earlier` is the output of tasks that had succeeded before, each with the place that it comes before.
    pub fn start(tasks: usize, earlier: VecDeque<(usize, Output)>, show: Show, progress: bool) -> Reporter {
        let bar = if progress { ProgressBar::new(tasks as u64) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} done{msg}, {elapsed} gone, {eta} left");
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let (messages, received) = mpsc::channel();
        let printer = Printer { bar, show, earlier, failure: None };
        Reporter { messages, printer: std::thread::spawn(move || printer.run(received)), failed: 0 }
    }

    pub fn started(&self, place: usize, output: Output) {
        let _ = self.messages.send(Message::Started(place, output));
    }

    pub fn dropped(&self, place: usize) {
        let _ = self.messages.send(Message::Dropped(place));
    }

    pub fn ended(&mut self, place: usize, output: Output, succeeded: bool) {
        let _ = self.messages.send(Message::Ended(place, output));
        if !succeeded {
            self.failed += 1;
            let _ = self.messages.send(Message::Failures(self.failed));
        }
    }

    pub fn note(&self, text: impl AsRef<str>) {
        let _ = self.messages.send(Message::Note(printable(&without_tokens(text.as_ref()))));
    }

    /// Returns when all is printed.
    pub fn close(self) -> Result<()> {
        drop(self.messages);
        let printed = self.printer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        printed.context("cannot print the tasks' output; `outboard jobs log` still has it")
    }
}

struct Printer {
    bar: ProgressBar,
    show: Show,
    /// What is yet to be printed of earlier runs.
    earlier: VecDeque<(usize, Output)>,
    failure: Option<io::Error>,
}

impl Printer {
    fn run(mut self, messages: Receiver<Message>) -> io::Result<()> {
        // With how much of each log has been printed.
        let mut followed: BTreeMap<usize, (Output, [u64; 2])> = BTreeMap::new();
        let (mut held, mut next, mut looked) = (BTreeMap::new(), 0, Instant::now());
        self.print_earlier(if self.show == Show::InOrder { 0 } else { usize::MAX });
        loop {
            match messages.recv_timeout(FOLLOW_INTERVAL) {
                Ok(Message::Started(place, output)) if matches!(self.show, Show::Lines | Show::Frames) => {
                    if self.show == Show::Frames {
                        let _ = io::stdout().write_all(frames::ATTEMPT.as_bytes());
                    }
                    followed.insert(place, (output, [0; 2]));
                }
                Ok(Message::Dropped(place)) => drop(followed.remove(&place)),
                Ok(Message::Ended(place, output)) => {
                    self.bar.inc(1);
                    if self.show == Show::InOrder {
                        held.insert(place, output);
                    } else {
                        self.print(&output, &mut followed.remove(&place).map_or([0; 2], |(_, printed)| printed), true);
                    }
                    while let Some(output) = held.remove(&next) {
                        self.print(&output, &mut [0; 2], true);
                        next += 1;
                        self.print_earlier(next);
                    }
                }
                Ok(Message::Failures(count)) => self.bar.set_message(format!(", {count} failed")),
                Ok(Message::Note(text)) => _ = self.bar.suspend(|| writeln!(io::stderr(), "outboard: {text}")),
                Ok(Message::Started(..)) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if looked.elapsed() >= FOLLOW_INTERVAL {
                followed.values_mut().for_each(|(output, printed)| self.print(output, printed, false));
                self.bar.tick();
                looked = Instant::now();
            }
        }
        for (place, output) in held {
            self.print_earlier(place);
            self.print(&output, &mut [0; 2], true);
        }
        self.print_earlier(usize::MAX);
        self.bar.finish_and_clear();
        self.failure.map_or(Ok(()), Err)
    }

    /// Prints the output of earlier runs that comes before `place`.
    fn print_earlier(&mut self, place: usize) {
        while let Some((_, output)) = self.earlier.pop_front_if(|(before, _)| *before <= place) {
            self.print(&output, &mut [0; 2], true);
        }
    }

    fn print(&mut self, output: &Output, printed: &mut [u64; 2], ended: bool) {
        for (stream, printed) in printed.iter_mut().enumerate().filter(|_| self.show != Show::Nothing) {
            let Ok(log) = File::open(&output.logs[stream]) else { continue };
            let on_screen = if stream == 0 { io::stdout().is_terminal() } else { io::stderr().is_terminal() };
            // Bytes for a file or a pipe stay exact, unless lines were asked for.
            let close_line = on_screen || stream == 1 || !output.tag.is_empty() || self.show == Show::Lines;
            let framed = self.show == Show::Frames;
            let dress = |line: &[u8]| match framed {
                true => frames::encode(stream, line),
                false => {
                    [&output.tag[..], line, if close_line && !line.ends_with(b"\n") { b"\n" } else { b"" }].concat()
                }
            };
            let copied = self.bar.suspend(|| {
                let sink: Box<dyn Write> =
                    if stream == 0 || framed { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
                copy_lines(log, printed, ended, dress, io::BufWriter::new(sink))
            });
            // A reader that has gone, such as `head`, is no error.
            self.failure = self.failure.take().or(copied.err().filter(|error| error.kind() != ErrorKind::BrokenPipe));
        }
    }
}

/// Copies lines from `offset` on. One that is unfinished waits until the task has `ended`.
fn copy_lines(
    mut log: File,
    offset: &mut u64,
    ended: bool,
    dress: impl Fn(&[u8]) -> Vec<u8>,
    mut to: impl Write,
) -> io::Result<()> {
    log.seek(SeekFrom::Start(*offset))?;
    let (mut log, mut line) = (BufReader::new(log), Vec::new());
    while log.read_until(b'\n', &mut line)? > 0 && (line.ends_with(b"\n") || ended) {
        *offset += line.len() as u64;
        to.write_all(&dress(&line))?;
        line.clear();
    }
    to.flush()
}
