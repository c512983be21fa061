//! What one sample of the sessions adds to each tenant's usage. A GPU's time never adds up to more than has passed.

use std::collections::BTreeMap;

use outboard_protocol::control::history::Amounts;
use outboard_protocol::control::{SessionGpu, SessionInfo};

use crate::session::SessionState;

/// What all sessions of one tenant do on one GPU.
#[derive(Default)]
struct Activity {
    is_running: bool,
    is_waiting: bool,
    used_bytes: u64,
}

/// Returns the GPUs that a session uses. A process that is given eight often touches only one.
pub fn gpus_in_use(session: &SessionInfo) -> impl Iterator<Item = &SessionGpu> {
    let state = SessionState::from_name(&session.state);
    let is_live = !matches!(state, Some(SessionState::Starting | SessionState::Ending));
    session.gpus.iter().filter(move |gpu| is_live && (session.gpus.len() == 1 || gpu.granted_bytes > 0))
}

/// What one tenant has used of a server.
#[derive(Clone, Default)]
pub struct Used {
    /// The usage of all GPUs together.
    pub total: Amounts,
    /// The usage of each GPU, by its number.
    pub gpus: BTreeMap<String, Amounts>,
}

impl std::ops::AddAssign<&Used> for Used {
    fn add_assign(&mut self, more: &Used) {
        self.total += more.total;
        for (gpu, amounts) in &more.gpus {
            *self.gpus.entry(gpu.clone()).or_default() += *amounts;
        }
    }
}

/// Returns each tenant's usage, if `sessions` stay as they are for `seconds`.
pub fn amounts(sessions: &[SessionInfo], seconds: f64) -> BTreeMap<&str, Used> {
    let mut by_gpu = BTreeMap::<u32, BTreeMap<&str, Activity>>::new();
    for session in sessions {
        let state = SessionState::from_name(&session.state);
        for gpu in gpus_in_use(session) {
            let activity = by_gpu.entry(gpu.index).or_default().entry(&session.tenant).or_default();
            activity.is_running |= state == Some(SessionState::Running);
            activity.is_waiting |= state == Some(SessionState::Waiting);
            activity.used_bytes += gpu.used_bytes;
        }
    }
    let mut by_tenant = BTreeMap::<&str, Used>::new();
    for (gpu, activities) in &by_gpu {
        let running_tenants = activities.values().filter(|activity| activity.is_running).count();
        for (tenant, activity) in activities {
            let mut amounts = Amounts::default();
            if activity.is_running {
                amounts.gpu_seconds += seconds / running_tenants as f64;
            } else if activity.is_waiting {
                amounts.waiting_seconds += seconds;
            }
            amounts.held_seconds += seconds;
            amounts.memory_gib_seconds += activity.used_bytes as f64 / f64::from(1 << 30) * seconds;
            amounts.peak_memory_bytes = activity.used_bytes;
            let used = by_tenant.entry(tenant).or_default();
            used.gpus.insert(gpu.to_string(), amounts);
            // The memory of all GPUs is held at the same moment.
            used.total += Amounts { peak_memory_bytes: used.total.peak_memory_bytes + activity.used_bytes, ..amounts };
        }
    }
    by_tenant
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Returns a session that holds so many `gib` of GPUs 0, 1 and so on.
    pub fn session(tenant: &str, state: &str, gib: &[u64]) -> SessionInfo {
        let gpus = (0..).zip(gib).map(|(index, gib)| {
            let mut gpu = SessionGpu { index, ..SessionGpu::default() };
            (gpu.used_bytes, gpu.granted_bytes) = (gib << 30, gib << 30);
            gpu
        });
        let id = tenant.into();
        let tenant = tenant.into();
        let state = state.into();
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
        let row = |(tenant, Used { total: it, .. })| {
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
