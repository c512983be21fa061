//! The driver's two sockets, and the gRPC service that the kubelet calls for claims.

use std::convert::Infallible;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Server;
use tower::service_fn;

use super::messages::{Claims, PluginInfo, Prepared, PreparedClaims, Released, ReleasedClaims};
use super::{DRIVER, preparing, registration};
use crate::plugin::calls::unary;
use crate::plugin::node::Node;

/// How long a connection to the registration socket may be silent.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);

fn listen(path: &Path) -> Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    UnixListener::bind(path).with_context(|| format!("cannot make {}; check --dir and --kubelet-dir", path.display()))
}

/// Starts to serve the kubelet. Each kubelet that follows finds the driver by itself.
pub fn start(node: Arc<Node>) -> Result<()> {
    // The kubelet needs a path that holds on the node, as those in the plugin's own folder do.
    let endpoint = node.settings.folder.join("claims.sock");
    let listener = listen(&endpoint)?;
    listener.set_nonblocking(true)?;
    let _in_runtime = node.runtime.enter();
    let connections = UnixListenerStream::new(tokio::net::UnixListener::from_std(listener)?);
    let served_node = node.clone();
    let service = service_fn(move |request| route(served_node.clone(), request));
    node.runtime.spawn(Server::builder().serve_with_incoming(service, connections));

    let info = PluginInfo {
        kind: "DRAPlugin".into(),
        name: DRIVER.into(),
        endpoint: endpoint.to_string_lossy().into(),
        versions: vec!["v1.DRAPlugin".into()],
    };
    let listener = listen(&node.settings.kubelet_folder.join(format!("plugins_registry/{DRIVER}-reg.sock")))?;
    let node = node.clone();
    std::thread::Builder::new().name("registration".into()).spawn(move || register(&node, &listener, &info))?;
    Ok(())
}

fn register(node: &Node, listener: &UnixListener, info: &PluginInfo) {
    for mut connection in listener.incoming().flatten() {
        let _ = connection.set_read_timeout(Some(REGISTRATION_TIMEOUT));
        // The kubelet closes the connection when it is done.
        let _ = registration::answer(&mut connection, info, |status| {
            if status.is_registered {
                log::info!("the kubelet takes claims for {DRIVER}");
                node.may_lack_slices.store(true, Relaxed);
            } else {
                log::error!("the kubelet refuses the driver for claims: {}", status.error);
            }
        });
    }
}

async fn route(node: Arc<Node>, request: hyper::Request<Body>) -> Result<hyper::Response<Body>, Infallible> {
    Ok(match request.uri().path().trim_start_matches("/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/") {
        "NodePrepareResources" => unary(node, request, prepare_each).await,
        "NodeUnprepareResources" => unary(node, request, release_each).await,
        method => Status::unimplemented(method).into_http(),
    })
}

/// The kubelet shows a claim's error in its pod's events, and tries again.
fn prepare_each(node: &Node, request: Claims) -> Result<PreparedClaims> {
    let outcomes = request.claims.into_iter().map(|claim| {
        let prepared = match preparing::prepare(node, &claim) {
            Ok(devices) => Prepared { devices, error: String::new() },
            Err(error) => {
                log::warn!("claim {}/{}: {error:#}", claim.namespace, claim.name);
                Prepared { devices: Vec::new(), error: format!("outboard: {error:#}") }
            }
        };
        (claim.uid, prepared)
    });
    Ok(PreparedClaims { claims: outcomes.collect() })
}

fn release_each(node: &Node, request: Claims) -> Result<ReleasedClaims> {
    request.claims.iter().for_each(|claim| preparing::release(node, &claim.uid));
    Ok(ReleasedClaims { claims: request.claims.into_iter().map(|claim| (claim.uid, Released {})).collect() })
}
