//! Answering one of the kubelet's gRPC calls.

use std::sync::Arc;

use anyhow::Result;
use prost::Message;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::node::Node;

/// Answers a call with `handler`, on a thread that may block. The kubelet shows an error's text in the pod's status
/// and events.
pub async fn unary<Arguments: Message + Default + 'static, Reply: Message + 'static>(
    node: Arc<Node>,
    request: hyper::Request<Body>,
    handler: fn(&Node, Arguments) -> Result<Reply>,
) -> hyper::Response<Body> {
    let service = service_fn(move |request: Request<Arguments>| {
        let node = node.clone();
        async move {
            let joined = tokio::task::spawn_blocking(move || handler(&node, request.into_inner())).await;
            // A handler that panics fails only its own call.
            match joined.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(reply) => Ok(Response::new(reply)),
                Err(error) => {
                    log::warn!("{error:#}");
                    Err(Status::failed_precondition(format!("outboard: {error:#}")))
                }
            }
        }
    });
    Grpc::new(ProstCodec::default()).unary(service, request).await
}
