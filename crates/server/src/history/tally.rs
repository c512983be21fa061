//! What one look at the sessions adds to each tenant's usage. A GPU's time never adds up to more than has passed.

use std::collections::BTreeMap;

use outboard_protocol::control::history::Amounts;
use outboard_protocol::control::{SessionGpu, SessionInfo};

/// The GPUs that a session is on. A process that is given eight often touches only one.
pub fn gpus_in_use(session: &SessionInfo) -> impl Iterator<Item = &SessionGpu> {
    let live = !matches!(session.state.as_str(), "starting" | "ending");
    session.gpus.iter().filter(move |gpu| live && (session.gpus.len() == 1 || gpu.granted_bytes > 0))
}

pub fn amounts(sessions: &[SessionInfo], seconds: f64) -> BTreeMap<&str, Amounts> {
    #[derive(Default)]
    struct Presence {
        running: bool,
        waiting: bool,
        bytes: u64,
    }
    let mut gpus = BTreeMap::<u32, BTreeMap<&str, Presence>>::new();
    for session in sessions {
        for gpu in gpus_in_use(session) {
            let presence = gpus.entry(gpu.index).or_default().entry(&session.tenant).or_default();
            presence.running |= session.state == "running";
            presence.waiting |= session.state == "waiting";
            presence.bytes += gpu.used_bytes;
        }
    }
    let mut tenants = BTreeMap::<&str, Amounts>::new();
    for present in gpus.values() {
        let running = present.values().filter(|presence| presence.running).count();
        for (tenant, presence) in present {
            let amounts = tenants.entry(tenant).or_default();
            if presence.running {
                amounts.gpu_seconds += seconds / running as f64;
            } else if presence.waiting {
                amounts.waiting_seconds += seconds;
            }
            amounts.held_seconds += seconds;
            amounts.memory_gib_seconds += presence.bytes as f64 / f64::from(1 << 30) * seconds;
            amounts.peak_memory_bytes += presence.bytes;
        }
    }
    tenants
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// `gib` is what it holds of GPUs 0, 1 and so on.
    pub fn session(tenant: &str, state: &str, gib: &[u64]) -> SessionInfo {
        let gpus = (0..).zip(gib).map(|(index, gib)| {
            let mut gpu = SessionGpu { index, ..SessionGpu::default() };
            (gpu.used_bytes, gpu.granted_bytes) = (gib << 30, gib << 30);
            gpu
        });
        let (id, tenant, state) = (tenant.into(), tenant.into(), state.into());
        SessionInfo { id, tenant, state, gpus: gpus.collect(), ..SessionInfo::default() }
    }

    #[test]
    fn tenants_that_run_at_once_split_a_gpus_time() {
        let sessions = [
            session("a", "running", &[1, 2, 0]),
            session("a", "waiting", &[4]),
            session("b", "running", &[0]),
            session("c", "waiting", &[8]),
            session("d", "idle", &[1]),
            session("e", "ending", &[1]),
        ];
        let row = |(tenant, it): (_, Amounts)| {
            (tenant, [it.gpu_seconds, it.held_seconds, it.waiting_seconds, it.memory_gib_seconds], it.peak_memory_bytes)
        };
        let expected = [
            ("a", [3.0, 4.0, 0.0, 14.0], 7 << 30),
            ("b", [1.0, 2.0, 0.0, 0.0], 0),
            ("c", [0.0, 2.0, 2.0, 16.0], 8 << 30),
            ("d", [0.0, 2.0, 0.0, 2.0], 1 << 30),
        ];
        assert_eq!(amounts(&sessions, 2.0).into_iter().map(row).collect::<Vec<_>>(), expected);
    }
}
