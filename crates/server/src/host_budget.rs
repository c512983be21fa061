//! How much of the machine's memory sessions may pin, mirror and swap to: each tenant, and all of them together.

use outboard_base::units::{Size, show_bytes};

/// The default total, which leaves the rest to the system and to the workers' own heaps.
const DEFAULT_TOTAL: Size = Size::Percent(95.0);
/// One part in so many of the total is reserved for sessions that hold little. Every copy needs some pinned memory, so
/// without the reserve one tenant could stop all others.
const RESERVED_PART: u64 = 20;
/// The most that a session may hold and still use the reserve.
const LITTLE_BYTES: u64 = 64 << 20;

/// The limits on the machine's memory.
#[derive(Clone, Copy, Debug)]
pub struct HostBudget {
    tenant_bytes: u64,
    total_bytes: u64,
}

/// The host memory that is held beside one session's own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    /// What the other sessions of the same tenant hold.
    pub tenant_bytes: u64,
    /// What all other sessions hold, and what is promised for swapping.
    pub total_bytes: u64,
}

impl HostBudget {
    /// Returns the limits on a machine with `machine_bytes` of memory. The default total is large enough for what one
    /// tenant, or the swap, may take alone.
    pub fn new(machine_bytes: u64, tenant: Size, total: Option<Size>, swap_bytes: u64) -> HostBudget {
        let tenant_bytes = tenant.of(machine_bytes);
        let least_bytes = tenant_bytes.max(swap_bytes).div_ceil(RESERVED_PART - 1).saturating_mul(RESERVED_PART);
        let default_bytes = DEFAULT_TOTAL.of(machine_bytes).max(least_bytes);
        HostBudget { tenant_bytes, total_bytes: total.map_or(default_bytes, |size| size.of(machine_bytes)) }
    }

    /// Returns the part of the total that swapping and large sessions may take.
    pub fn unreserved_bytes(&self) -> u64 {
        self.total_bytes - self.total_bytes / RESERVED_PART
    }

    /// Returns the most that one tenant may hold.
    pub fn tenant_bytes(&self) -> u64 {
        self.tenant_bytes
    }

    /// Checks that a session of `tenant` may hold `bytes`. The error names the limit, for the user.
    pub fn check(&self, tenant: &str, bytes: u64, held: Held) -> Result<(), String> {
        if bytes > self.tenant_bytes.saturating_sub(held.tenant_bytes) {
            return Err(format!(
                "{tenant} would pass the limit of {} of pinned and managed memory on the server \
                 (serve --max-host-memory); pin less, or ask its operator for more",
                show_bytes(self.tenant_bytes)
            ));
        }
        let most_bytes = if bytes <= LITTLE_BYTES { self.total_bytes } else { self.unreserved_bytes() };
        if bytes > most_bytes.saturating_sub(held.total_bytes) {
            return Err(format!(
                "all programs together would pass the limit of {} of pinned, managed and swapped memory on the server \
                 (serve --total-host-memory); pin less, or wait for others to end",
                show_bytes(most_bytes)
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn by_default_one_tenant_may_take_its_limit_and_others_can_still_copy() {
        let budget = HostBudget::new(100 * GIB, Size::Bytes(90 * GIB), None, 50 * GIB);
        assert_eq!(budget.check("ada", 90 * GIB, Held::default()), Ok(()));
        let beside_ada = Held { tenant_bytes: 0, total_bytes: budget.unreserved_bytes() };
        assert_eq!(budget.check("ben", LITTLE_BYTES, beside_ada), Ok(()));
        assert!(budget.check("ben", GIB, beside_ada).unwrap_err().contains("--total-host-memory"));
        assert!(HostBudget::new(100 * GIB, Size::Bytes(GIB), None, 99 * GIB).unreserved_bytes() >= 99 * GIB);
    }
}
