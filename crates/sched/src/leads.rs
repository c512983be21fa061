//! How far each tenant is ahead of its share of one GPU.

use std::collections::BTreeMap;

/// Each tenant's lead: its seconds of use for each unit of its weight, beyond those of the least served tenant that
/// wants the GPU. A tenant that has been away has no lead, and no savings either.
#[derive(Default)]
pub struct Leads(BTreeMap<String, f64>);

impl Leads {
    /// Returns a tenant's lead.
    pub fn of(&self, tenant: &str) -> f64 {
        self.0.get(tenant).copied().unwrap_or(0.0)
    }

    /// Adds to a tenant's lead.
    pub fn add(&mut self, tenant: &str, lead: f64) {
        *self.0.entry(tenant.into()).or_default() += lead;
    }

    /// Measures all leads from the least served of the `present` tenants again, and cuts them to `longest_lead`.
    pub fn rebase<'a>(&mut self, present: impl Iterator<Item = &'a str>, longest_lead: f64) {
        let least = present.map(|tenant| self.of(tenant)).min_by(f64::total_cmp).unwrap_or(f64::INFINITY);
        for lead in self.0.values_mut() {
            *lead = (*lead - least).min(longest_lead);
        }
        self.0.retain(|_, lead| *lead > 0.0);
    }
}
