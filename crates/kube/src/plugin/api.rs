//! Requests to the cluster's API server, with the service account of the plugin's own pod.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use outboard_link::Endpoint;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsConnector;

/// Where the kubelet mounts a pod's service account.
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(10);

/// The id of a pod or a claim. Unlike its name, it is never used again.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Uid(pub String);

/// A pod, with only the fields that the plugin uses.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    /// What names the pod.
    pub metadata: Metadata,
    /// What was asked for.
    pub spec: Spec,
    /// How the pod is now.
    pub status: Status,
}

/// A pod's `metadata`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's id.
    pub uid: Uid,
    /// The pod's annotations, which its owner writes.
    pub annotations: BTreeMap<String, String>,
}

/// A pod's `spec`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    /// The pod's node. It is empty until the pod is scheduled.
    pub node_name: String,
}

/// A pod's `status`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    phase: Phase,
    /// The pod's address, once it has one.
    #[serde(rename = "podIP")]
    pub ip: Option<IpAddr>,
}

#[derive(Default, Deserialize)]
enum Phase {
    Succeeded,
    Failed,
    #[default]
    #[serde(other)]
    NotEnded,
}

impl Pod {
    /// Whether none of the pod's containers will run again.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }
}

/// The cluster's API server.
pub struct Api {
    endpoint: Endpoint,
    tls: TlsConnector,
    namespace: String,
}

impl Api {
    /// Finds the API server from the environment and the service account of the pod that this process runs in.
    pub fn of_this_pod() -> Result<Api> {
        let endpoint =
            endpoint_from_environment().context("this command runs in a pod; install it with the Helm chart")?;
        let unreadable = || format!("cannot read {ACCOUNT}; give the plugin's pod its service account");
        let certificates = CertificateDer::pem_file_iter(format!("{ACCOUNT}/ca.crt")).with_context(unreadable)?;
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(certificates.flatten());
        let namespace = std::fs::read_to_string(format!("{ACCOUNT}/namespace")).with_context(unreadable)?;
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        Ok(Api { endpoint, tls: Arc::new(config).into(), namespace: namespace.trim().into() })
    }

    /// Returns a pod, or `None` if there is none of this name.
    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>> {
        self.get(&format!("/api/v1/namespaces/{namespace}/pods/{name}")).await
    }

    /// Returns the pods of the plugin's own namespace that `selector` matches, from the API server's cache.
    pub async fn pods_in_own_namespace(&self, selector: &str) -> Result<Vec<Pod>> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Pod>,
        }
        // Any byte of a query may be percent-encoded, so all are.
        let selector: String = selector.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let path = format!("/api/v1/namespaces/{}/pods?resourceVersion=0&labelSelector={selector}", self.namespace);
        let list: Option<List> = self.get(&path).await?;
        Ok(list.map(|list| list.items).unwrap_or_default())
    }

    /// Returns the object at `path`, or `None` if there is none.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let body = self.ask(Method::GET, path, String::new()).await?;
        body.map(|body| serde_json::from_slice(&body)).transpose().context("the API server's answer is malformed")
    }

    /// Makes or deletes an object. One that is gone already counts as deleted.
    pub async fn change(&self, method: Method, path: &str, object: Option<&serde_json::Value>) -> Result<()> {
        self.ask(method, path, object.map(ToString::to_string).unwrap_or_default()).await.map(drop)
    }

    /// Returns the body of the answer, or `None` if there is nothing at `path`.
    async fn ask(&self, method: Method, path: &str, body: String) -> Result<Option<Bytes>> {
        let answer = match tokio::time::timeout(TIMEOUT, self.exchange(method, path, body)).await {
            Ok(answer) => answer,
            Err(elapsed) => Err(elapsed.into()),
        };
        match answer.with_context(|| format!("cannot reach the API server at {}", self.endpoint))? {
            (status, body) if status.is_success() => Ok(Some(body)),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, body) => {
                let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
                bail!("the API server answered {status}: {}", body["message"].as_str().unwrap_or("no reason was given"))
            }
        }
    }

    async fn exchange(&self, method: Method, path: &str, body: String) -> Result<(StatusCode, Bytes)> {
        let Endpoint { host, port } = &self.endpoint;
        let socket = tokio::net::TcpStream::connect((host.as_str(), *port)).await?;
        let stream = self.tls.connect(ServerName::try_from(host.clone())?, socket).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        // The token is read each time, as the kubelet replaces it before it expires.
        let token = std::fs::read_to_string(format!("{ACCOUNT}/token"))?;
        let request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .header("Host", self.endpoint.to_string())
            .header("Authorization", format!("Bearer {}", token.trim()))
            .header("Content-Type", "application/json")
            .body(body)?;
        let response = sender.send_request(request).await?;
        Ok((response.status(), response.collect().await?.to_bytes()))
    }
}

fn endpoint_from_environment() -> Option<Endpoint> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?.parse().ok()?;
    Some(Endpoint { host, port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_phases_mean_that_a_pod_has_ended() {
        let has_ended = |phase| {
            let pod: Pod = serde_json::from_value(serde_json::json!({ "status": { "phase": phase } })).unwrap();
            pod.has_ended()
        };
        let phases = ["Pending", "Running", "Unknown", "Succeeded", "Failed"];
        assert_eq!(phases.map(has_ended), [false, false, false, true, true]);
    }
}
