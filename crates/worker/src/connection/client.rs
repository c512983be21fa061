//! All that the worker sends to its client: notices, the output of kernels, and lines of explanation.

use std::io;
use std::time::Instant;

use outboard_link::Writer;
use outboard_protocol::calls::{Notice, OutputStream, PauseReason};

use super::gate::Gate;
use super::outbox::{ClientLocation, Outbox};
use super::timeline::Timeline;
use crate::driver::{CapturedOutput, flush_c_streams};

/// Code larger than this is taken to print, as searching it would delay its load by more than a millisecond or two.
const SEARCHED_CODE_BYTES: usize = 256 << 10;

/// With this much waiting at the gate, the GPU gets no new work.
const MAX_GATED_BYTES: usize = 64 << 20;

/// The worker's means of telling its client anything.
pub struct ClientLink {
    /// Holds notices back while card mirrors are refreshed.
    pub gate: Gate,
    /// The client's clock, if the client traces.
    pub timeline: Timeline,
    /// Whether notices are dropped, because another worker has the link or is about to get it.
    pub is_muted: bool,
    outbox: Outbox,
    stdout: CapturedOutput,
    stderr: CapturedOutput,
    kernels_may_print: bool,
    /// The last refusal that was explained, since a program may try the same thing again and again.
    last_refusal: String,
}

impl ClientLink {
    /// Makes the link. This takes over the process's standard output and error, where the driver prints for kernels.
    pub fn new(writer: Writer, location: ClientLocation) -> io::Result<ClientLink> {
        Ok(ClientLink {
            gate: Gate::default(),
            timeline: Timeline::default(),
            is_muted: false,
            outbox: Outbox::new(writer, location),
            stdout: CapturedOutput::new(OutputStream::Stdout)?,
            stderr: CapturedOutput::new(OutputStream::Stderr)?,
            kernels_may_print: false,
            last_refusal: String::new(),
        })
    }

    /// Sends a notice and its payload. What the client does not read soon goes into a backlog.
    pub fn send(&mut self, notice: &Notice, payload: &[u8]) {
        if self.gate.is_closed() {
            self.gate.hold(notice.clone(), payload);
        } else {
            self.send_past_gate(notice, payload);
        }
    }

    /// Sends a notice ahead of those that wait for a refresh of card mirrors.
    pub fn send_past_gate(&mut self, notice: &Notice, payload: &[u8]) {
        if !self.is_muted {
            self.outbox.send(notice, payload);
        }
    }

    /// Sends the notices that were waiting for the refresh that has just finished.
    pub fn finish_refresh(&mut self) {
        self.gate.finish_refresh(|notice, payload| self.outbox.send(notice, payload));
    }

    /// Whether notices are piling up, in the link or at the gate.
    pub fn has_backlog(&self) -> bool {
        self.has_link_backlog() || self.gate.waiting_bytes() > MAX_GATED_BYTES
    }

    /// Whether notices are waiting for the client to read.
    pub fn has_link_backlog(&self) -> bool {
        self.outbox.has_backlog()
    }

    /// Whether all notices so far are in the link.
    pub fn is_at_rest(&self) -> bool {
        !self.gate.is_closed() && !self.has_link_backlog()
    }

    /// Returns the link's sending half.
    pub fn writer(&mut self) -> &mut Writer {
        self.outbox.writer()
    }

    /// Sends as much of the backlog as there is room for. Returns whether any went.
    pub fn flush(&mut self) -> bool {
        self.outbox.flush()
    }

    /// Notes whether a reason for a pause holds now. A client that traces hears of each pause when it has ended.
    pub fn note_pause(&mut self, reason: PauseReason, holds: bool) {
        if self.timeline.is_wanted()
            && let Some(notice) = self.timeline.note_pause(Instant::now(), reason, holds)
        {
            self.send(&notice, &[]);
        }
    }

    /// Has the program print one line on its standard error.
    pub fn print_line(&mut self, text: &str) {
        self.send(&Notice::Output(OutputStream::Stderr), format!("outboard: {text}\n").as_bytes());
    }

    /// Has the program print which limit it has met, since its error says only "out of memory". A repeat is left out.
    pub fn explain_refusal(&mut self, refusal: String) {
        if self.last_refusal != refusal {
            self.print_line(&refusal);
            self.last_refusal = refusal;
        }
    }

    /// Searches code that is about to be loaded for calls of `printf`.
    pub fn scan_for_printf(&mut self, image: &[u8]) {
        if !self.kernels_may_print {
            self.kernels_may_print = outboard_image::may_print(image, SEARCHED_CODE_BYTES);
        }
    }

    /// Whether any loaded code may call `printf`. Until then, no wait pays for having the driver flush such output.
    pub fn kernels_may_print(&self) -> bool {
        self.kernels_may_print
    }

    /// Sends what the driver has printed for kernels since the last time.
    pub fn forward_kernel_output(&mut self) {
        flush_c_streams();
        if let Some(text) = self.stdout.take() {
            self.send(&Notice::Output(OutputStream::Stdout), &text);
        }
        if let Some(text) = self.stderr.take() {
            self.send(&Notice::Output(OutputStream::Stderr), &text);
        }
    }
}
