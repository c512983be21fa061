//! Naming shares, which the kubelet calls devices, and deciding which GPUs a container gets. It does no I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};
use outboard_link::Fingerprint;
use serde::{Deserialize, Serialize};

/// The longest [`ServerKey`]. A share's id also holds two numbers, and may have 63 characters.
const MAX_KEY_BYTES: usize = 50;

/// What a server is called in ids and records: its node's name or its address, shortened to fit a share's id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ServerKey(String);

impl ServerKey {
    /// Returns the key of the server that has this name.
    pub fn new(name: &str) -> ServerKey {
        if name.len() <= MAX_KEY_BYTES {
            return ServerKey(name.into());
        }
        let hash = Fingerprint::of(name.as_bytes()).to_string();
        ServerKey(format!("{name:.41}~{hash:.8}"))
    }
}

impl fmt::Display for ServerKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// One GPU of one server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuId {
    /// The GPU's server.
    pub server: ServerKey,
    /// The GPU's number on that server.
    pub index: u32,
}

impl GpuId {
    /// Returns the id of one of this GPU's shares.
    pub fn share(&self, number: u32) -> ShareId {
        ShareId(format!("{}_{}_{number}", self.server, self.index))
    }
}

/// The id by which the kubelet knows one share: `SERVER_GPU_NUMBER`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ShareId(pub String);

impl ShareId {
    /// Returns the GPU that this is a share of, or `None` if the id is not one of ours.
    pub fn gpu(&self) -> Option<GpuId> {
        let (gpu, _number) = self.0.rsplit_once('_')?;
        let (server, index) = gpu.rsplit_once('_')?;
        Some(GpuId { server: ServerKey(server.into()), index: index.parse().ok()? })
    }
}

/// Names some GPUs, for the log.
pub fn describe(gpus: &[GpuId]) -> String {
    Vec::from_iter(gpus.iter().map(|gpu| format!("GPU {} of {}", gpu.index, gpu.server))).join(", ")
}

/// The load of each healthy GPU.
pub type Loads = BTreeMap<GpuId, Load>;

/// How good a GPU is for a new container. Lower is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load {
    /// Whether the GPU is simulated.
    pub simulated: bool,
    /// How short of memory the GPU is, as [`outboard_protocol::control::Gpu::shortage`] says.
    pub shortage: u32,
    /// How many programs want the GPU.
    pub rivals: u32,
}

impl Load {
    const UNHEALTHY: Load = Load { simulated: true, shortage: u32::MAX, rivals: u32::MAX };
}

/// Chooses `count` shares: those that are `required`, and then `available` ones of other GPUs, one of each.
///
/// GPUs that have room come first, then those of which this node has given out the fewest shares, and then the least
/// busy. All are on one server if a server has enough. If there are too few GPUs, the kubelet adds the rest.
pub fn prefer(available: &[ShareId], required: &[ShareId], count: usize, loads: &Loads) -> Vec<ShareId> {
    let required_gpus: Vec<GpuId> = required.iter().filter_map(ShareId::gpu).collect();
    let mut free_shares: BTreeMap<GpuId, Vec<&ShareId>> = BTreeMap::new();
    for share in available {
        if let Some(gpu) = share.gpu()
            && !required_gpus.contains(&gpu)
        {
            free_shares.entry(gpu).or_default().push(share);
        }
    }
    let mut ranked: Vec<&GpuId> = free_shares.keys().collect();
    ranked.sort_by_key(|gpu| {
        let load = loads.get(gpu).copied().unwrap_or(Load::UNHEALTHY);
        (load.simulated, load.shortage, Reverse(free_shares[*gpu].len()), load.rivals)
    });

    let wanted = count.saturating_sub(required.len());
    let has_enough = |server: &&ServerKey| free_shares.keys().filter(|gpu| gpu.server == **server).count() >= wanted;
    let mut servers = required_gpus.iter().chain(ranked.iter().copied()).map(|gpu| &gpu.server);
    if let Some(server) = servers.find(has_enough) {
        ranked.retain(|gpu| gpu.server == *server);
    }

    let mut shares = required.to_vec();
    shares.extend(ranked.into_iter().take(wanted).map(|gpu| free_shares[gpu][0].clone()));
    shares
}

/// Returns a different GPU for each of `shares`.
///
/// Kubernetes only counts shares, so two of them may be of one GPU. The least busy other GPU then stands in for the
/// second, from the same server if there is one.
pub fn distinct_gpus(shares: &[ShareId], loads: &Loads) -> Result<Vec<GpuId>> {
    let mut gpus: Vec<GpuId> = shares.iter().filter_map(ShareId::gpu).collect();
    gpus.sort();
    gpus.dedup();

    let mut others: Vec<(&GpuId, &Load)> = loads.iter().filter(|(gpu, _)| !gpus.contains(gpu)).collect();
    others.sort_by_key(|&(other, load)| {
        let is_on_another_server = gpus.iter().all(|gpu| gpu.server != other.server);
        (is_on_another_server, load)
    });
    let missing = shares.len() - gpus.len();
    gpus.extend(others.into_iter().take(missing).map(|(gpu, _)| gpu.clone()));
    ensure!(
        gpus.len() == shares.len(),
        "the container asks for {} GPUs, and this node offers shares of {}; ask for fewer",
        shares.len(),
        gpus.len()
    );
    gpus.sort();
    Ok(gpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<ShareId> {
        text.split_whitespace().map(|word| ShareId(word.into())).collect()
    }

    fn loads() -> Loads {
        let gpus = [("a", 0, 0), ("b", 0, 2), ("b", 1, 1)];
        let load = |rivals| Load { simulated: false, shortage: 0, rivals };
        gpus.map(|(server, index, rivals)| (GpuId { server: ServerKey::new(server), index }, load(rivals))).into()
    }

    fn preferred(available: &str, required: &str, count: usize) -> String {
        let shares = prefer(&words(available), &words(required), count, &loads());
        Vec::from_iter(shares.into_iter().map(|share| share.0)).join(" ")
    }

    #[test]
    fn one_share_comes_from_the_emptiest_gpu_and_then_the_least_busy() {
        assert_eq!(preferred("a_0_0 b_0_0 b_0_1", "", 1), "b_0_0");
        assert_eq!(preferred("b_0_0 b_1_3", "", 1), "b_1_3");
    }

    #[test]
    fn a_gpu_with_no_room_comes_last() {
        let mut loads = loads();
        loads.get_mut(&GpuId { server: ServerKey::new("a"), index: 0 }).unwrap().shortage = 3;
        assert_eq!(prefer(&words("a_0_0 a_0_1 b_0_0"), &[], 1, &loads), words("b_0_0"));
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
        let gpus = distinct_gpus(&words("b_0_0 b_0_1"), &loads()).unwrap();
        assert_eq!(gpus.iter().map(|gpu| gpu.share(0).0).collect::<Vec<_>>(), ["b_0_0", "b_1_0"]);
        let error = distinct_gpus(&words("b_0_0 b_0_1 b_0_2 a_0_0"), &loads()).unwrap_err().to_string();
        assert!(error.contains("asks for 4 GPUs, and this node offers shares of 3"), "{error}");
    }

    #[test]
    fn ids_fit_the_kubelet_and_read_back() {
        let [one, other] = ["1", "2"].map(|end| GpuId { server: ServerKey::new(&("a_".repeat(120) + end)), index: 63 });
        assert!(one != other && one.share(999).0.len() <= 63);
        assert_eq!(one.share(999).gpu(), Some(one));
    }
}
