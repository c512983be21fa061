//! The plans that the ranks of a job have agreed on. This module does no I/O, and is told the time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a plan is kept after it was last asked for. Ranks start together, but may reach their first CUDA call
/// minutes apart.
const KEPT_FOR: Duration = Duration::from_secs(600);
const MAX_PLANS: usize = 1024;
const MAX_BYTES: usize = 8 << 20;

/// The plans, starting with the one that was asked for longest ago. Losing a plan only spreads its job less evenly.
#[derive(Default)]
pub struct Agreements(VecDeque<Plan>);

struct Plan {
    tenant: String,
    topic: String,
    decision: String,
    until: Instant,
}

impl Agreements {
    /// Returns the tenant's first proposal on `topic`, which is `proposal` if there was none before.
    pub fn decide(&mut self, tenant: &str, topic: String, proposal: String, now: Instant) -> String {
        self.0.retain(|plan| plan.until > now);
        let earlier = self.0.iter().position(|plan| plan.tenant == tenant && plan.topic == topic);
        let decision = match earlier.and_then(|position| self.0.remove(position)) {
            Some(plan) => plan.decision,
            None => proposal,
        };
        self.0.push_back(Plan { tenant: tenant.into(), topic, decision: decision.clone(), until: now + KEPT_FOR });
        let bytes = |plan: &Plan| plan.topic.len() + plan.decision.len();
        while self.0.len() > MAX_PLANS || self.0.iter().map(bytes).sum::<usize>() > MAX_BYTES {
            self.0.pop_front();
        }
        decision
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_proposal_stands_for_its_tenant_until_it_is_forgotten() {
        let mut agreements = Agreements::default();
        let now = Instant::now();
        let mut decide =
            |tenant, topic: &str, proposal: &str, at| agreements.decide(tenant, topic.into(), proposal.into(), at);
        assert_eq!(decide("ada", "job", "a", now), "a");
        assert_eq!(decide("ben", "job", "b", now), "b");
        assert_eq!(decide("ada", "job", "c", now + KEPT_FOR / 2), "a");
        assert_eq!(decide("ben", "job", "d", now + KEPT_FOR), "d");
        assert_eq!(decide("ada", "job", "e", now + KEPT_FOR), "a");
        decide("ben", "large", &"x".repeat(MAX_BYTES - 8), now + KEPT_FOR);
        assert_eq!(decide("ada", "job", "f", now + KEPT_FOR), "f");
    }
}
