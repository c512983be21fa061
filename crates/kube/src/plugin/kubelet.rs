//! The plugin's calls to its node's kubelet.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper::http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use prost::Message;
use serde_json::Value;
use tokio::net::UnixStream;
use tonic::Request;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::api::Uid;
use super::messages::{Options, PodResources, Pods, Registration};
use super::shares::ShareId;
use crate::cdi::KIND;
use crate::json::items;

/// The calls that the plugin wants from the kubelet, beyond those that every plugin gets.
pub const OPTIONS: Options = Options { pre_start: true, preferences: true };
const PLUGIN_SOCKET_NAME: &str = "outboard.sock";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The node's kubelet.
pub struct Kubelet {
    folder: PathBuf,
}

/// A pod as the kubelet lists it.
pub struct ListedPod {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The shares of all but the pod's init containers.
    shares: Vec<ShareId>,
}

impl ListedPod {
    fn new(pod: PodResources) -> ListedPod {
        let devices = pod.containers.into_iter().flat_map(|container| container.devices);
        let shares = devices.filter(|held| held.resource == KIND).flat_map(|held| held.ids).map(ShareId).collect();
        ListedPod { namespace: pod.namespace, name: pod.name, shares }
    }

    /// Whether the pod has one of `shares`.
    pub fn holds_any(&self, shares: &[ShareId]) -> bool {
        self.shares.iter().any(|share| shares.contains(share))
    }
}

impl Kubelet {
    /// Names the kubelet that has this folder.
    pub fn new(folder: &Path) -> Kubelet {
        Kubelet { folder: folder.into() }
    }

    /// Returns the socket on which the kubelet expects this plugin.
    pub fn plugin_socket(&self) -> PathBuf {
        self.folder.join("device-plugins").join(PLUGIN_SOCKET_NAME)
    }

    /// Returns the socket on which the kubelet takes registrations.
    pub fn registration_socket(&self) -> PathBuf {
        self.folder.join("device-plugins/kubelet.sock")
    }

    /// Tells the kubelet that this plugin listens on [`Kubelet::plugin_socket`].
    pub async fn register(&self) -> Result<()> {
        let request = Registration {
            version: "v1beta1".into(),
            endpoint: PLUGIN_SOCKET_NAME.into(),
            resource: KIND.into(),
            options: Some(OPTIONS),
        };
        call(&self.registration_socket(), "/v1beta1.Registration/Register", request).await
    }

    /// Lists the node's pods.
    pub async fn pods(&self) -> Result<Vec<ListedPod>> {
        let socket = self.folder.join("pod-resources/kubelet.sock");
        let list: Pods = call(&socket, "/v1.PodResourcesLister/List", ()).await?;
        Ok(list.pods.into_iter().map(ListedPod::new).collect())
    }

    /// Returns the pod that holds `share`, from the kubelet's checkpoint file. No interface of the kubelet tells that
    /// for an init container's share.
    pub fn holder_in_checkpoint(&self, share: &ShareId) -> Option<Uid> {
        let checkpoint = std::fs::read(self.folder.join("device-plugins/kubelet_internal_checkpoint")).ok()?;
        let checkpoint: Value = serde_json::from_slice(&checkpoint).ok()?;
        let has_share = |entry: &Value| {
            let lists_by_numa_node = entry["DeviceIDs"].as_object().into_iter().flat_map(|lists| lists.values());
            lists_by_numa_node.flat_map(items).any(|id| *id == share.0)
        };
        let mut entries = items(&checkpoint["Data"]["PodDeviceEntries"]);
        let entry = entries.find(|entry| entry["ResourceName"] == KIND && has_share(entry))?;
        Some(Uid(entry["PodUID"].as_str()?.into()))
    }
}

/// Makes one gRPC call on a new connection to `socket`.
async fn call<Reply: Message + Default + 'static>(
    socket: &Path,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Reply> {
    let unreachable = |error: tonic::transport::Error| {
        let cause = anyhow!(error).root_cause().to_string();
        anyhow!("cannot reach the kubelet at {}: {cause}; check that it runs, and --kubelet-dir", socket.display())
    };
    let path = socket.to_owned();
    let connector = service_fn(move |_| {
        let path = path.clone();
        async move { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    // The connector ignores this address, but tonic needs one.
    let endpoint = Endpoint::from_static("http://localhost").timeout(CALL_TIMEOUT);
    let channel = endpoint.connect_with_connector(connector).await.map_err(unreachable)?;
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.map_err(unreachable)?;
    match client.unary(Request::new(request), PathAndQuery::from_static(method), ProstCodec::default()).await {
        Ok(reply) => Ok(reply.into_inner()),
        Err(status) => Err(anyhow!("the kubelet refused: {}", status.message())),
    }
}
