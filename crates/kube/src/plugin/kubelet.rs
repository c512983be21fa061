//! The gRPC that passes between the plugin and its node's kubelet, in both directions.

use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hyper::http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use prost::Message;
use serde_json::Value;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::body::Body;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::messages::*;
use super::{Complaint, Plugin, RESOURCE};

const SOCKET_NAME: &str = "outboard.sock";
const OPTIONS: Options = Options { pre_start: true, preferences: true };
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// The kubelet's folder.
pub struct Kubelet(pub PathBuf);

impl Kubelet {
    fn plugins(&self) -> PathBuf {
        self.0.join("device-plugins")
    }

    /// The node's pods, with the devices of all but their init containers.
    pub async fn pods(&self) -> Result<Vec<PodResources>> {
        let socket = self.0.join("pod-resources/kubelet.sock");
        call(&socket, "/v1.PodResourcesLister/List", ()).await.map(|Pods { pods }| pods)
    }

    /// The UID of the pod that holds `device`. No interface tells that of an init container, but the kubelet's record does.
    pub fn recorded_holder(&self, device: &str) -> Option<String> {
        let record = std::fs::read(self.plugins().join("kubelet_internal_checkpoint")).ok()?;
        let record: Value = serde_json::from_slice(&record).ok()?;
        let holds = |entry: &&Value| {
            let mut lists = entry["DeviceIDs"].as_object().into_iter().flat_map(|by_numa_node| by_numa_node.values());
            entry["ResourceName"] == RESOURCE
                && lists.any(|ids| ids.as_array().is_some_and(|ids| ids.contains(&device.into())))
        };
        Some(record["Data"]["PodDeviceEntries"].as_array()?.iter().find(holds)?["PodUID"].as_str()?.into())
    }
}

async fn call<Reply: Message + Default + 'static>(
    socket: &Path,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Reply> {
    let path = socket.to_owned();
    let connect = service_fn(move |_| {
        let path = path.clone();
        async move { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    let channel = Endpoint::from_static("http://localhost").timeout(CALL_TIMEOUT).connect_with_connector(connect).await;
    let unreachable = |error: tonic::transport::Error| {
        let cause = anyhow!(error).root_cause().to_string();
        anyhow!("cannot reach the kubelet at {}: {cause}; check that it runs, and --kubelet-dir", socket.display())
    };
    let mut client = tonic::client::Grpc::new(channel.map_err(unreachable)?);
    client.ready().await.map_err(unreachable)?;
    let reply = client.unary(Request::new(request), PathAndQuery::from_static(method), ProstCodec::default()).await;
    Ok(reply.map_err(|status| anyhow!("the kubelet refused: {}", status.message()))?.into_inner())
}

/// Serves the kubelet, and each one that follows it. A kubelet that starts deletes the plugins' sockets.
pub async fn serve(plugin: Arc<Plugin>) -> Result<Infallible> {
    let (ours, theirs) = (plugin.kubelet.plugins().join(SOCKET_NAME), plugin.kubelet.plugins().join("kubelet.sock"));
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
    let complaint = Complaint::default();
    loop {
        let _ = std::fs::remove_file(&ours);
        let listener = UnixListener::bind(&ours);
        let listener = listener.with_context(|| format!("cannot make {}; check --kubelet-dir", ours.display()))?;
        let sockets = [identity(&ours), identity(&theirs)];
        let plugin = plugin.clone();
        let service = service_fn(move |request| route(plugin.clone(), request));
        let server = tokio::spawn(Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)));

        let mut registered = false;
        while sockets == [identity(&ours), identity(&theirs)] {
            if !registered {
                let (endpoint, resource) = (SOCKET_NAME.into(), RESOURCE.into());
                let request = Registration { version: "v1beta1".into(), endpoint, resource, options: Some(OPTIONS) };
                let answer = call::<()>(&theirs, "/v1beta1.Registration/Register", request).await;
                registered = complaint.note(answer).is_some();
                registered.then(|| log::info!("offering {RESOURCE} to the kubelet"));
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        server.abort();
    }
}

async fn route(plugin: Arc<Plugin>, request: hyper::Request<Body>) -> Result<hyper::Response<Body>, Infallible> {
    Ok(match request.uri().path().trim_start_matches("/v1beta1.DevicePlugin/") {
        "GetDevicePluginOptions" => unary(plugin, request, |_, ()| Ok(OPTIONS)).await,
        "GetPreferredAllocation" => {
            unary(plugin, request, |plugin, Choices { containers }| {
                Ok(IdsOfContainers { containers: containers.iter().map(|choice| plugin.prefer(choice)).collect() })
            })
            .await
        }
        "Allocate" => {
            unary(plugin, request, |plugin, IdsOfContainers { containers }| {
                let containers = containers.into_iter().map(|Ids { ids }| plugin.allocate(ids));
                Ok(Allocations { containers: containers.collect::<Result<_>>()? })
            })
            .await
        }
        "PreStartContainer" => unary(plugin, request, |plugin, Ids { ids }| plugin.start_container(ids)).await,
        "ListAndWatch" => {
            let watch = service_fn(move |_: Request<()>| {
                let lists = WatchStream::new(plugin.devices.subscribe()).map(Ok::<_, Status>);
                async move { Ok(Response::new(lists)) }
            });
            tonic::server::Grpc::new(ProstCodec::default()).server_streaming(watch, request).await
        }
        method => Status::unimplemented(method).into_http(),
    })
}

/// Does `work` on a thread that may block. The kubelet shows an error's text in the pod's status and events.
async fn unary<Asked: Message + Default + 'static, Reply: Message + 'static>(
    plugin: Arc<Plugin>,
    request: hyper::Request<Body>,
    work: fn(&Plugin, Asked) -> Result<Reply>,
) -> hyper::Response<Body> {
    let service = service_fn(move |asked: Request<Asked>| {
        let plugin = plugin.clone();
        async move {
            let done = tokio::task::spawn_blocking(move || work(&plugin, asked.into_inner())).await;
            done.map_err(Into::into).flatten().map(Response::new).map_err(|error| {
                log::warn!("{error:#}");
                Status::failed_precondition(format!("outboard: {error:#}"))
            })
        }
    });
    tonic::server::Grpc::new(ProstCodec::default()).unary(service, request).await
}
