//! Control requests about the past: whose turn it was, and who used how much. They grow as [`crate::control`] says.

use serde::{Deserialize, Serialize};

requests! {
    "timeline" GetTimeline -> Timeline;
    "tenant-usage" GetUsage -> UsageReport;
    "tenant-usage" GetUsagePage -> UsageReport;
    "site" GetSite -> Site;
}

messages! {
    /// The last `seconds`, or as much as the server remembers. An operator gets all sessions, and a tenant its own.
    pub struct GetTimeline {
        pub seconds: u64,
    }

    pub struct Timeline {
        /// Times are milliseconds since 1970, by the server's clock.
        pub now_ms: u64,
        /// Ordered by their ends.
        pub spans: Vec<Span>,
    }

    /// A time for which a session stayed in one state on one GPU.
    pub struct Span {
        pub session: String,
        pub tenant: String,
        pub gpu: u32,
        /// As [`crate::control::SessionInfo::state`].
        pub state: String,
        pub from_ms: u64,
        pub to_ms: u64,
    }

    /// Days are `YYYY-MM-DD` in UTC, and both ends count. An operator gets all tenants, and a tenant itself.
    pub struct GetUsage {
        /// By default, so that 30 days are covered.
        pub from: Option<String>,
        /// By default, today.
        pub to: Option<String>,
    }

    /// [`GetUsage`], a page at a time, since a whole report may be longer than a control message can be.
    pub struct GetUsagePage {
        #[serde(flatten)]
        pub days: GetUsage,
        /// The default for the first page, and then [`UsageReport::next`]. With none, the answer is the whole report.
        pub start: Option<PageStart>,
    }

    /// A page has the rows from this day and tenant on.
    pub struct PageStart {
        pub day: String,
        pub tenant: String,
    }

    pub struct UsageReport {
        /// By day, and then by tenant.
        pub usage: Vec<UsageRow>,
        /// One line for each day whose record cannot be read or written.
        pub problems: Vec<String>,
        /// Where the next page starts, if there is one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub next: Option<PageStart>,
    }

    pub struct UsageRow {
        pub day: String,
        pub tenant: String,
        #[serde(flatten)]
        pub amounts: Amounts,
    }

    /// Where the dashboard is, and what to trust there.
    pub struct GetSite {}

    pub struct Site {
        /// The `HOST:PORT` that the server puts in addresses.
        pub endpoint: String,
        pub certificate_pem: String,
        pub fingerprint: String,
    }
}

/// Summed over a server's GPUs. This is also what is stored, so a field never changes its name or meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Amounts {
    /// Time in which the tenant ran. Tenants that ran on a GPU at once split that time evenly.
    pub gpu_seconds: f64,
    /// Time in which it had a session on a GPU.
    pub held_seconds: f64,
    /// Time in which it had work for a GPU, and none of it ran.
    pub waiting_seconds: f64,
    /// Its programs' allocations, wherever they were, times how long they were kept.
    pub memory_gib_seconds: f64,
    pub peak_memory_bytes: u64,
}

impl std::ops::AddAssign for Amounts {
    fn add_assign(&mut self, more: Amounts) {
        self.gpu_seconds += more.gpu_seconds;
        self.held_seconds += more.held_seconds;
        self.waiting_seconds += more.waiting_seconds;
        self.memory_gib_seconds += more.memory_gib_seconds;
        self.peak_memory_bytes = self.peak_memory_bytes.max(more.peak_memory_bytes);
    }
}
