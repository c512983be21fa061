//! Each tenant's claim on the pool: its weight and limits, and what it has lately used.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_base::units::Size;

use crate::fleet::Fleet;

/// The time in which past use loses half of its weight.
const HALF_LIFE: Duration = Duration::from_secs(24 * 3600);
/// The time for which a job is taken to go on, since nobody says how long it will run.
const ASSUMED_JOB_SECONDS: f64 = 3600.0;
/// Use below this many GPU-seconds is forgotten, so that the names of past tenants do not pile up.
const NEGLIGIBLE_SECONDS: f64 = 1e-3;

/// What a tenant's token allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// The tenant's share of the pool, relative to other tenants.
    pub weight: u32,
    /// The most that the tenant may hold of each GPU.
    pub memory: Option<Size>,
    /// The most GPUs that the tenant may use at once.
    pub max_gpus: Option<u32>,
}

impl Default for Terms {
    fn default() -> Terms {
        Terms { weight: 1, memory: None, max_gpus: None }
    }
}

/// The GPU-seconds for which each tenant has held GPUs, with older use counting less.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shares {
    /// The time up to which use is counted.
    pub as_of: Duration,
    /// The use of each tenant.
    pub seconds_by_tenant: BTreeMap<String, f64>,
}

impl Shares {
    /// Lets past use fade, and counts the GPUs of `fleet` as held since the last call.
    pub fn advance(&mut self, fleet: &Fleet, now: Duration) {
        let elapsed = now.saturating_sub(self.as_of);
        self.as_of = now;
        let kept = 0.5_f64.powf(elapsed.div_duration_f64(HALF_LIFE));
        self.seconds_by_tenant.retain(|_, seconds| {
            *seconds *= kept;
            *seconds > NEGLIGIBLE_SECONDS
        });
        for (tenant, gpus) in fleet.tenants() {
            *self.seconds_by_tenant.entry(tenant.into()).or_default() += f64::from(gpus) * elapsed.as_secs_f64();
        }
    }

    /// Returns a tenant's recent use in GPU-seconds.
    pub(crate) fn seconds_of(&self, tenant: &str) -> f64 {
        self.seconds_by_tenant.get(tenant).copied().unwrap_or(0.0)
    }
}

/// Returns the rank of a tenant's next job, where a lower one goes first. `gpus` are those that the tenant has, and
/// those that its earlier jobs wait for.
pub(crate) fn rank(used_seconds: f64, gpus: u32, weight: u32) -> u64 {
    let seconds = used_seconds + (f64::from(gpus) + 1.0) * ASSUMED_JOB_SECONDS;
    (1e3 * seconds / f64::from(weight.max(1))) as u64
}
