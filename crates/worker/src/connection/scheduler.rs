//! What the server's scheduler has last told this worker, and what this worker has last told the scheduler.

use outboard_protocol::supervisor::{Directive, RunState, Status, Usage};

use super::directives::take_posted_directive;
use super::server::ServerChannel;

/// The worker's end of its conversation with the scheduler. A status is sent only when it has changed.
pub struct SchedulerLink {
    server: ServerChannel,
    directive: Directive,
    /// While the session is being parked: the directive that it follows in place of the server's.
    eviction: Option<Directive>,
    last_status: Status,
}

impl SchedulerLink {
    /// Starts with a directive that allows no memory on any of the session's devices.
    pub fn new(server: ServerChannel, device_count: usize) -> SchedulerLink {
        SchedulerLink {
            server,
            directive: Directive { allowed_bytes: vec![0; device_count], ..Directive::default() },
            eviction: None,
            last_status: Status { devices: vec![Usage::default(); device_count], ..Status::default() },
        }
    }

    /// Returns the directive that the worker follows.
    pub fn directive(&self) -> &Directive {
        self.eviction.as_ref().unwrap_or(&self.directive)
    }

    /// Returns the server's newest directive, even while the session is being parked.
    pub fn directive_of_server(&self) -> &Directive {
        &self.directive
    }

    /// Has the session stop, and take all its `used_bytes` off the cards, whatever the server allows.
    pub fn evict_all(&mut self, used_bytes: u64) {
        let allowed_bytes = vec![0; self.directive.allowed_bytes.len()];
        let run_state = RunState::Evicting;
        self.eviction = Some(Directive { run_state, allowed_bytes, ready_bytes: used_bytes, ..self.directive.clone() });
    }

    /// Whether [`SchedulerLink::evict_all`] is in force.
    pub fn is_evicting_all(&self) -> bool {
        self.eviction.is_some()
    }

    /// Undoes [`SchedulerLink::evict_all`].
    pub fn stop_evicting_all(&mut self) {
        self.eviction = None;
    }

    /// Follows the newest directive from now on. Returns whether one had been posted.
    #[inline]
    pub fn refresh_directive(&mut self) -> bool {
        let Some(directive) = take_posted_directive() else { return false };
        self.directive = directive;
        true
    }

    /// Reports what the session is doing. `usage_of` gives the session's memory on one device.
    pub fn report(&mut self, work: WorkStatus, usage_of: impl Fn(u32) -> Usage) {
        // While the session runs freely, the scheduler does not need to hear of every change.
        let has_work_in_driver = work.is_using_gpu && self.directive.run_state != RunState::Running;
        let status = &mut self.last_status;
        let mut has_changed = status.serial != self.directive.serial
            || status.has_work != work.has_work
            || status.has_work_in_driver != has_work_in_driver
            || status.busy_percent != work.busy_percent;
        status.busy_percent = work.busy_percent;
        status.serial = self.directive.serial;
        status.has_work = work.has_work;
        status.has_work_in_driver = has_work_in_driver;
        for (device, reported) in (0..).zip(&mut status.devices) {
            let usage = usage_of(device);
            has_changed |= *reported != usage;
            *reported = usage;
        }
        if has_changed {
            self.send_status();
        }
    }

    /// Reports one device's memory now, and not only at the end of the round. What a parked call needs stays.
    pub fn report_usage(&mut self, device: u32, mut usage: Usage) {
        let Some(reported) = self.last_status.devices.get_mut(device as usize) else { return };
        usage.need_bytes = usage.need_bytes.max(reported.need_bytes);
        if *reported != usage {
            *reported = usage;
            self.send_status();
        }
    }

    fn send_status(&self) {
        self.server.report_status(&self.last_status);
    }
}

/// Whether a session has work.
#[derive(Clone, Copy, Default)]
pub struct WorkStatus {
    /// Whether the session has work, or had some a moment ago.
    pub has_work: bool,
    /// Whether work in the driver may be touching device memory.
    pub is_using_gpu: bool,
    /// As [`Status::busy_percent`].
    pub busy_percent: u8,
}
