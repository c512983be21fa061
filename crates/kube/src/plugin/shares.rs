//! Shares are what the kubelet calls devices. This names them, and decides which GPUs a container gets. It does no I/O.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use outboard_link::Fingerprint;
use serde::{Deserialize, Serialize};

use super::messages::Choice;

/// What is left of the 63 characters of a device's id.
const MAX_SERVER_CHARS: usize = 50;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuId {
    /// From [`server_key`].
    pub server: String,
    pub index: u32,
}

/// The healthy GPUs.
pub type Loads = BTreeMap<GpuId, Load>;

/// How good a GPU is for a new container. Lower is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load {
    /// Whether it is no real GPU.
    pub simulated: bool,
    /// As [`outboard_protocol::control::Gpu::shortage`].
    pub shortage: u32,
    /// How many programs want it.
    pub rivals: u32,
}

impl Load {
    const UNHEALTHY: Load = Load { simulated: true, shortage: u32::MAX, rivals: u32::MAX };
}

/// What a server of this name is called in ids and records.
pub fn server_key(name: &str) -> String {
    match name.len() <= MAX_SERVER_CHARS {
        true => name.into(),
        false => format!("{name:.41}~{:.8}", Fingerprint::of(name.as_bytes()).to_string()),
    }
}

impl GpuId {
    pub fn share(&self, number: u32) -> String {
        format!("{}_{}_{number}", self.server, self.index)
    }

    pub fn of_share(id: &str) -> Option<GpuId> {
        let (server, index) = id.rsplit_once('_')?.0.rsplit_once('_')?;
        Some(GpuId { server: server.into(), index: index.parse().ok()? })
    }
}

/// Shares of different GPUs, from one server if it has enough: those that have room, then those of which this node has
/// given out the fewest, and then the least busy. If there are too few GPUs the kubelet adds the rest.
pub fn prefer(Choice { available, required, count }: &Choice, loads: &Loads) -> Vec<String> {
    let taken: Vec<_> = required.iter().filter_map(|id| GpuId::of_share(id)).collect();
    let mut free = BTreeMap::<GpuId, Vec<&String>>::new();
    for id in available {
        GpuId::of_share(id)
            .filter(|gpu| !taken.contains(gpu))
            .into_iter()
            .for_each(|gpu| free.entry(gpu).or_default().push(id));
    }
    let mut ranked: Vec<_> = free.iter().collect();
    ranked.sort_by_key(|(gpu, shares)| {
        let Load { simulated, shortage, rivals } = loads.get(gpu).copied().unwrap_or(Load::UNHEALTHY);
        (simulated, shortage, std::cmp::Reverse(shares.len()), rivals)
    });
    let wanted = usize::try_from(*count).unwrap_or(0).saturating_sub(required.len());
    let has_enough = |gpu: &&GpuId| free.keys().filter(|other| other.server == gpu.server).count() >= wanted;
    if let Some(home) = taken.iter().chain(ranked.iter().map(|(gpu, _)| *gpu)).find(has_enough) {
        ranked.retain(|(gpu, _)| gpu.server == home.server);
    }
    required.iter().chain(ranked.iter().take(wanted).map(|(_, shares)| shares[0])).cloned().collect()
}

/// A different GPU for each share. The scheduler only counts shares, so two may be of one GPU; the least busy other
/// one then stands in.
pub fn distinct(shares: &[String], loads: &Loads) -> Result<Vec<GpuId>> {
    let mut gpus: Vec<_> = shares.iter().filter_map(|id| GpuId::of_share(id)).collect();
    gpus.sort();
    gpus.dedup();
    let mut others: Vec<_> = loads.iter().filter(|(gpu, _)| !gpus.contains(gpu)).collect();
    others.sort_by_key(|&(gpu, load)| (gpus.iter().all(|own| own.server != gpu.server), load));
    gpus.extend(others.into_iter().take(shares.len() - gpus.len()).map(|(gpu, _)| gpu.clone()));
    let (asked, offered) = (shares.len(), gpus.len());
    ensure!(
        asked == offered,
        "the container asks for {asked} GPUs, and this node offers shares of {offered}; ask for fewer"
    );
    gpus.sort();
    Ok(gpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    fn loads() -> Loads {
        let gpus = [("a", 0, 0), ("b", 0, 2), ("b", 1, 1)];
        let load = |rivals| Load { simulated: false, shortage: 0, rivals };
        gpus.map(|(server, index, rivals)| (GpuId { server: server.into(), index }, load(rivals))).into()
    }

    fn preferred(available: &str, required: &str, count: i32) -> String {
        prefer(&Choice { available: words(available), required: words(required), count }, &loads()).join(" ")
    }

    #[test]
    fn one_share_comes_from_the_emptiest_gpu_and_then_the_least_busy() {
        assert_eq!(preferred("a_0_0 b_0_0 b_0_1", "", 1), "b_0_0");
        assert_eq!(preferred("b_0_0 b_1_3", "", 1), "b_1_3");
    }

    #[test]
    fn a_gpu_with_no_room_comes_last() {
        let mut loads = loads();
        loads.get_mut(&GpuId { server: "a".into(), index: 0 }).unwrap().shortage = 3;
        let choice = Choice { available: words("a_0_0 a_0_1 b_0_0"), required: Vec::new(), count: 1 };
        assert_eq!(prefer(&choice, &loads), ["b_0_0"]);
    }

    #[test]
    fn several_shares_are_of_different_gpus_and_of_one_server_if_they_can_be() {
        let all = "a_0_0 a_0_1 b_0_0 b_0_1 b_1_0";
        assert_eq!(preferred(all, "", 2), "b_0_0 b_1_0");
        assert_eq!(preferred(all, "", 3), "a_0_0 b_0_0 b_1_0");
        assert_eq!(preferred(all, "b_0_1", 2), "b_0_1 b_1_0");
    }

    #[test]
    fn two_shares_of_one_gpu_still_give_two_gpus() {
        let gpus = distinct(&words("b_0_0 b_0_1"), &loads()).unwrap();
        assert_eq!(gpus.iter().map(|gpu| gpu.share(0)).collect::<Vec<_>>(), ["b_0_0", "b_1_0"]);
        let error = distinct(&words("b_0_0 b_0_1 b_0_2 a_0_0"), &loads()).unwrap_err().to_string();
        assert!(error.contains("asks for 4 GPUs, and this node offers shares of 3"), "{error}");
    }

    #[test]
    fn ids_fit_the_kubelet_and_read_back() {
        let [one, other] = ["1", "2"].map(|end| GpuId { server: server_key(&("a_".repeat(120) + end)), index: 63 });
        assert!(one != other && one.share(999).len() <= 63);
        assert_eq!(GpuId::of_share(&one.share(999)), Some(one));
    }
}
