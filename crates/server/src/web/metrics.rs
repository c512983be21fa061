//! Metrics in Prometheus's text format. No label holds what a client says of itself, so clients cannot add series.

use std::collections::BTreeMap;

use outboard_base::units::show_uuid;
use outboard_protocol::control::history::{Amounts, Counters};
use outboard_protocol::control::pods::pod_of_tenant;
use outboard_protocol::control::queue::QueueList;
use outboard_protocol::control::{Answer, Gpu, GpuList, SessionInfo};

/// What one server's metrics are made from.
pub struct Figures {
    /// The server's GPUs.
    pub list: GpuList,
    /// The sessions that the caller sees.
    pub sessions: Vec<SessionInfo>,
    /// The usage since the server started.
    pub counters: Counters,
}

/// The metrics so far.
#[derive(Default)]
struct Page {
    /// The name and the text of each metric. The format wants all series of one metric together.
    families: Vec<(&'static str, String)>,
    /// The label that the next series get in addition, if they are one server's among several.
    server_label: Option<String>,
}

impl Page {
    /// Adds series to a metric, each with its labels and its value.
    fn family(&mut self, name: &'static str, help: &str, series: impl IntoIterator<Item = (String, f64)>) {
        let position = self.families.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            self.families.push((name, format!("# HELP outboard_{name} {help}\n# TYPE outboard_{name} {kind}\n")));
            self.families.len() - 1
        });
        for (own_labels, value) in series {
            let all = self.server_label.iter().chain([&own_labels]).filter(|labels| !labels.is_empty());
            let all = Vec::from_iter(all.map(String::as_str)).join(",");
            let braced = if all.is_empty() { all } else { format!("{{{all}}}") };
            self.families[position].1 += &format!("outboard_{name}{braced} {value}\n");
        }
    }

    fn into_text(self) -> String {
        self.families.into_iter().map(|(_, text)| text).collect()
    }
}

/// Writes the labels of one series.
fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
    pairs.join(",")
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

/// Writes the metrics of one server.
pub fn of_server(figures: &Figures) -> String {
    let mut page = Page::default();
    add_server(&mut page, figures);
    page.into_text()
}

/// Writes the metrics of a pool's servers, each under its `HOST:PORT`, and those of its queue if the head has answered.
pub fn of_pool(servers: &[(String, Answer<Figures>)], queue: Option<&QueueList>) -> String {
    let mut page = Page::default();
    page.family("head_up", "1 if the pool's head has answered.", [(String::new(), f64::from(queue.is_some()))]);
    if let Some(queue) = queue {
        page.family("queue_jobs", "Waiting jobs of all tenants.", [(String::new(), f64::from(queue.waiting))]);
        let mut counts = BTreeMap::<_, f64>::new();
        for job in &queue.jobs {
            *counts.entry(tenant_labels(&job.tenant, &[])).or_default() += 1.0;
        }
        page.family("tenant_queue_jobs", "The tenant's waiting jobs.", counts);
    }
    for (name, answer) in servers {
        page.server_label = Some(labels(&[("server", name)]));
        page.family("server_up", "1 if the server has answered.", [(String::new(), f64::from(answer.is_ok()))]);
        if let Ok(figures) = answer {
            add_server(&mut page, figures);
        }
    }
    page.into_text()
}

fn add_server(page: &mut Page, Figures { list, sessions, counters }: &Figures) {
    let usage = &counters.tenants;
    page.family("build_info", "The server's release.", [(labels(&[("release", &counters.release)]), 1.0)]);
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
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        assert_eq!(super::labels(&[("a", "x\"} 1\ny\\"), ("b", "é")]), r#"a="x\"} 1\ny\\",b="é""#);
    }
}
