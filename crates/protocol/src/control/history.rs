//! Control requests about the past: whose turn it was, and who used how much. The dashboard shows the same.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::request::Request;

requests! {
    "timeline" GetTimeline -> Timeline, repeatable;
    "tenant-usage" GetUsage -> UsageReport, repeatable;
    "tenant-usage" GetUsagePage -> UsageReport, repeatable;
    "counters" GetCounters -> Counters, repeatable;
    "site" GetSite -> Site, repeatable;
}

messages! {
    /// Asks what sessions have been doing lately. An operator gets all sessions, and a tenant its own.
    pub struct GetTimeline {
        /// How far back to look. The server gives as much of that time as it remembers.
        pub seconds: u64,
    }

    /// The reply to [`GetTimeline`]. Its times are milliseconds since 1970, by the server's clock.
    pub struct Timeline {
        /// The time of the reply.
        pub now_ms: u64,
        /// The spans, ordered by their ends.
        pub spans: Vec<Span>,
    }

    /// A time for which a session stayed in one state on one GPU.
    pub struct Span {
        /// The session's id.
        pub session: String,
        /// The name of the session's tenant.
        pub tenant: String,
        /// The GPU's number on the server.
        pub gpu: u32,
        /// The session's state, as in [`SessionInfo::state`](super::SessionInfo::state).
        pub state: String,
        /// When the span began.
        pub from_ms: u64,
        /// When the span ended.
        pub to_ms: u64,
    }

    /// Asks what tenants used on each day of a period. An operator gets all tenants, and a tenant itself.
    ///
    /// Days are `YYYY-MM-DD` in UTC, and both ends belong to the period.
    pub struct GetUsage {
        /// The first day. By default the period has 30 days.
        pub from: Option<String>,
        /// The last day, which by default is today.
        pub to: Option<String>,
    }

    /// Asks for one page of what [`GetUsage`] gives, so that a long report is never in one message.
    pub struct GetUsagePage {
        /// The period.
        #[serde(flatten)]
        pub days: GetUsage,
        /// Where the page starts: the default for the first page, and then [`UsageReport::next`]. With `None`, the
        /// reply is the whole report.
        pub start: Option<PageStart>,
        /// Whether the rows should have [`UsageRow::gpus`].
        pub by_gpu: bool,
    }

    /// The first row of a page.
    pub struct PageStart {
        /// The row's day.
        pub day: String,
        /// The row's tenant.
        pub tenant: String,
    }

    /// The reply to [`GetUsage`] and to [`GetUsagePage`].
    pub struct UsageReport {
        /// The rows, ordered by day and then by tenant.
        pub usage: Vec<UsageRow>,
        /// One line for each day whose record cannot be read or written.
        pub problems: Vec<String>,
        /// Where the next page starts, if there is one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub next: Option<PageStart>,
    }

    /// What one tenant used on one day.
    pub struct UsageRow {
        /// The day.
        pub day: String,
        /// The tenant's name.
        pub tenant: String,
        /// What the tenant used.
        #[serde(flatten)]
        pub amounts: Amounts,
        /// The parts of that on each GPU, by its number. Records of earlier releases do not name the GPU.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        pub gpus: BTreeMap<String, Amounts>,
    }

    /// Asks what tenants have used since the server started. An operator gets all tenants, and a tenant itself.
    pub struct GetCounters {}

    /// The reply to [`GetCounters`].
    pub struct Counters {
        /// The server's release.
        pub release: String,
        /// The usage of each tenant.
        pub tenants: BTreeMap<String, Amounts>,
    }

    /// Asks where the dashboard is, and which certificate to trust there.
    pub struct GetSite {}

    /// The reply to [`GetSite`].
    pub struct Site {
        /// The `HOST:PORT` that the server puts in addresses.
        pub endpoint: String,
        /// The server's certificate.
        pub certificate_pem: String,
        /// The fingerprint that the server's addresses end with.
        pub fingerprint: String,
    }
}

/// What a tenant used, summed over a server's GPUs. Servers also store this, so a field never changes its meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Amounts {
    /// The time in which the tenant ran. Tenants that ran on a GPU at once split that time evenly.
    pub gpu_seconds: f64,
    /// The time in which the tenant had a session on a GPU.
    pub held_seconds: f64,
    /// The time in which the tenant had work for a GPU, and none of that work ran.
    pub waiting_seconds: f64,
    /// The size of the tenant's allocations, wherever they were, times how long they were kept.
    pub memory_gib_seconds: f64,
    /// The most that the tenant had allocated at one time.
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
