//! Metrics in Prometheus's text format. No label holds what a client says of itself, so clients cannot add series.

use std::collections::BTreeMap;

use outboard_base::units::show_uuid;
use outboard_protocol::control::history::Amounts;
use outboard_protocol::control::pods::pod_of_tenant;
use outboard_protocol::control::{Gpu, GpuList, RELEASE, SessionInfo};

/// The text of the metrics so far.
#[derive(Default)]
struct Page(String);

impl Page {
    /// Adds one metric, with the labels and the value of each of its series.
    fn family(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP outboard_{name} {help}\n# TYPE outboard_{name} {kind}\n");
        for (labels, value) in series {
            self.0 += &format!("outboard_{name}{labels} {value}\n");
        }
    }
}

/// Writes the labels of one series.
fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

/// Writes the labels of a tenant, with the namespace and the name of a pod, and then `others`.
fn tenant_labels(tenant: &str, others: &[(&str, &str)]) -> String {
    let mut pairs = vec![("tenant", tenant)];
    if let Some((namespace, pod)) = pod_of_tenant(tenant) {
        pairs.extend([("namespace", namespace), ("pod", pod)]);
    }
    pairs.extend(others);
    labels(&pairs)
}

/// Writes all metrics. `usage` is each tenant's since the server started.
pub fn page(list: &GpuList, sessions: &[SessionInfo], usage: &[(String, Amounts)]) -> String {
    let mut page = Page::default();
    page.family("build_info", "The server's release.", [(labels(&[("release", RELEASE)]), 1.0)]);
    page.family("draining", "1 if the server takes no new sessions.", [(String::new(), f64::from(list.draining))]);

    let info = |Gpu { index, card, .. }: &Gpu| {
        let index = index.to_string();
        let uuid = show_uuid(&card.uuid);
        let simulated = card.simulated.to_string();
        (labels(&[("gpu", &index), ("name", &card.name), ("uuid", &uuid), ("simulated", &simulated)]), 1.0)
    };
    page.family("gpu_info", "What each GPU is.", list.gpus.iter().map(info));
    let mut by_gpu = |name, help, value: fn(&Gpu) -> u64| {
        let series = |gpu: &Gpu| (labels(&[("gpu", &gpu.index.to_string())]), value(gpu) as f64);
        page.family(name, help, list.gpus.iter().map(series));
    };
    by_gpu("gpu_memory_bytes", "The size that this token's programs see as the card's.", |gpu| gpu.memory_bytes);
    by_gpu("gpu_memory_free_bytes", "What a new program of this token could allocate.", |gpu| gpu.free_bytes);
    by_gpu("gpu_memory_used_bytes", "What all programs have on the card.", |gpu| gpu.used_bytes);
    by_gpu("gpu_sessions", "Sessions of all tenants.", |gpu| gpu.sessions.into());

    let mut counts = BTreeMap::<_, f64>::new();
    let mut memory = BTreeMap::<_, f64>::new();
    for SessionInfo { tenant, state, gpus, .. } in sessions {
        *counts.entry(tenant_labels(tenant, &[("state", state)])).or_default() += 1.0;
        for gpu in gpus {
            let series = tenant_labels(tenant, &[("gpu", &gpu.index.to_string())]);
            *memory.entry(series).or_default() += gpu.used_bytes as f64;
        }
    }
    page.family("tenant_sessions", "Sessions in each state.", counts);
    page.family("tenant_memory_bytes", "What the tenant's programs have allocated.", memory);

    let mut by_tenant = |name, help, value: fn(&Amounts) -> f64| {
        page.family(name, help, usage.iter().map(|(tenant, amounts)| (tenant_labels(tenant, &[]), value(amounts))));
    };
    by_tenant("tenant_gpu_seconds_total", "Time running, split among those who ran at once.", |amounts| {
        amounts.gpu_seconds
    });
    by_tenant("tenant_held_seconds_total", "Time with a session on a GPU.", |amounts| amounts.held_seconds);
    by_tenant("tenant_waiting_seconds_total", "Time waiting for a turn.", |amounts| amounts.waiting_seconds);
    by_tenant("tenant_memory_byte_seconds_total", "Allocations times their lives.", |amounts| {
        amounts.memory_gib_seconds * f64::from(1 << 30)
    });
    page.0
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        assert_eq!(super::labels(&[("a", "x\"} 1\ny\\"), ("b", "é")]), r#"{a="x\"} 1\ny\\",b="é"}"#);
    }
}
