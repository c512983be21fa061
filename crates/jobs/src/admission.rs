//! Waiting in the pool's queue for a slot's GPUs. Each slot that could take a task waits by itself, on a thread.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};

use outboard_link::Address;
use outboard_pool::queueing::{Progress, QueuedJob, REPORT_DELAY, Reservation};
use outboard_protocol::control::queue::{Demand, Enqueue};

use crate::groups::GpuGroup;
use crate::plan::Reserving;

/// What has become of a slot's place in the queue.
pub enum Admission {
    /// The slot's GPUs are reserved for a task.
    Granted(Grant),
    /// The slot waits for this reason.
    Waiting(String),
    /// The slot has no place, for this reason.
    Refused(String),
}

/// GPUs that are reserved for one attempt.
pub struct Grant {
    /// The id that the attempt must show to its server.
    pub job_id: String,
    /// The reservation, which ends when this is dropped.
    pub reservation: Box<Reservation>,
}

/// The handle of a thread that waits for a slot. The slot leaves the queue when this is dropped.
pub struct Waiter {
    _cancel: Sender<()>,
}

impl Waiter {
    /// Starts to wait for `group`, whose GPUs are on one server. `last_head` is the head that granted the last GPUs.
    pub fn start(
        reserving: &Reserving,
        group: &GpuGroup,
        job_id: String,
        last_head: Option<Address>,
        report: impl Fn(Admission) + Send + 'static,
    ) -> Waiter {
        let on_gpus = Vec::from_iter(group.gpus().iter().map(|chosen| chosen.gpu.index));
        let Reserving { memory_bytes, exclusive, .. } = *reserving;
        let demand = Demand { gpus: on_gpus.len() as u32, memory_bytes, exclusive, on_gpus, ..Demand::default() };
        let mut request =
            Enqueue { job: job_id.clone(), demand, command: reserving.command.clone(), ..Enqueue::default() };
        let (servers, last_head) = match &group.gpus()[0].address {
            Address::Tls { fingerprint, .. } => {
                // With no other server to turn to, there is no point in waiting for a member to name its head.
                request.head_only = reserving.servers.len() == 1;
                request.server = Some(fingerprint.to_string());
                (reserving.servers.clone(), last_head)
            }
            socket => {
                request.head_only = true;
                (vec![socket.clone()], last_head.filter(|head| head == socket))
            }
        };
        let (cancel, cancelled) = mpsc::channel();
        std::thread::spawn(move || {
            let mut job = QueuedJob::new(&servers, last_head.as_ref(), request);
            loop {
                let (news, pause) = match job.ask() {
                    Ok(Progress::Granted(reservation)) => {
                        return report(Admission::Granted(Grant { job_id, reservation }));
                    }
                    Ok(Progress::Waiting { news, pause }) => (news, pause),
                    Err(error) => return report(Admission::Refused(error.to_string())),
                };
                if job.waited() >= REPORT_DELAY {
                    report(Admission::Waiting(news));
                }
                if cancelled.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        });
        Waiter { _cancel: cancel }
    }
}
