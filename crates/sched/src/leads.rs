//! How far each tenant is ahead of its share of one GPU.

use std::collections::BTreeMap;

/// Seconds of use for each unit of weight, beyond those of the least served tenant that wants the GPU. A tenant that
/// has been away has no lead, and no savings either.
#[derive(Default)]
pub struct Leads(BTreeMap<String, f64>);

impl Leads {
    pub fn of(&self, tenant: &str) -> f64 {
        self.0.get(tenant).copied().unwrap_or(0.0)
    }

    pub fn add(&mut self, tenant: &str, lead: f64) {
        *self.0.entry(tenant.into()).or_default() += lead;
    }

    /// Measures from the least served of `present` again, and forgives what is beyond `most`.
    pub fn rebase<'a>(&mut self, present: impl Iterator<Item = &'a str>, most: f64) {
        let least = present.map(|tenant| self.of(tenant)).min_by(f64::total_cmp).unwrap_or(f64::INFINITY);
        self.0.retain(|_, lead| {
            *lead = (*lead - least).min(most);
            *lead > 0.0
        });
    }
}
