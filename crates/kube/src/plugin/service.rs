//! The gRPC service that the kubelet calls.

use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::admission;
use super::calls::unary;
use super::failure_log::FailureLog;
use super::kubelet::OPTIONS;
use super::messages::{Allocations, Choices, IdsOfContainers};
use super::node::Node;
use crate::cdi::KIND;

/// How often the sockets are checked for a restart of the kubelet.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Serves the kubelet, and each kubelet that follows it.
///
/// A kubelet that starts deletes the plugins' sockets and makes its own anew. So when either socket changes, the
/// plugin listens and registers again.
pub async fn serve(node: Arc<Node>) -> Result<Infallible> {
    let own_socket = node.kubelet.plugin_socket();
    let kubelet_socket = node.kubelet.registration_socket();
    let identify_sockets = || [file_identity(&own_socket), file_identity(&kubelet_socket)];
    let failures = FailureLog::default();
    loop {
        let _ = std::fs::remove_file(&own_socket);
        let cannot_listen = || format!("cannot make {}; check --kubelet-dir", own_socket.display());
        let listener = UnixListener::bind(&own_socket).with_context(cannot_listen)?;
        let sockets_at_start = identify_sockets();
        let served_node = node.clone();
        let service = service_fn(move |request| route(served_node.clone(), request));
        let server = tokio::spawn(Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)));

        let mut is_registered = false;
        while identify_sockets() == sockets_at_start {
            if !is_registered {
                let registration = node.kubelet.register().await;
                failures.record(&registration);
                is_registered = registration.is_ok();
                if is_registered {
                    log::info!("offering {KIND} to the kubelet");
                }
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
        server.abort();
    }
}

/// Returns what tells a file from a later one at the same path, which may get the same inode number.
fn file_identity(path: &Path) -> Option<(u64, i64, i64)> {
    let file = path.metadata().ok()?;
    Some((file.ino(), file.ctime(), file.ctime_nsec()))
}

async fn route(node: Arc<Node>, request: hyper::Request<Body>) -> Result<hyper::Response<Body>, Infallible> {
    Ok(match request.uri().path().trim_start_matches("/v1beta1.DevicePlugin/") {
        "GetDevicePluginOptions" => unary(node, request, |_, ()| Ok(OPTIONS)).await,
        "ListAndWatch" => list_and_watch(node, request).await,
        "GetPreferredAllocation" => unary(node, request, prefer_for_each).await,
        "Allocate" => unary(node, request, allocate_for_each).await,
        "PreStartContainer" => unary(node, request, admission::prepare_start).await,
        method => Status::unimplemented(method).into_http(),
    })
}

fn prefer_for_each(node: &Node, request: Choices) -> Result<IdsOfContainers> {
    let containers = request.containers.into_iter().map(|choice| admission::prefer(node, choice));
    Ok(IdsOfContainers { containers: containers.collect() })
}

fn allocate_for_each(node: &Node, request: IdsOfContainers) -> Result<Allocations> {
    let containers = request.containers.into_iter().map(|shares| admission::allocate(node, shares));
    Ok(Allocations { containers: containers.collect::<Result<_>>()? })
}

/// Sends the list of shares now, and again whenever it changes.
async fn list_and_watch(node: Arc<Node>, request: hyper::Request<Body>) -> hyper::Response<Body> {
    let service = service_fn(move |_: Request<()>| {
        let lists = WatchStream::new(node.devices.subscribe()).map(Ok::<_, Status>);
        async move { Ok(Response::new(lists)) }
    });
    Grpc::new(ProstCodec::default()).server_streaming(service, request).await
}
