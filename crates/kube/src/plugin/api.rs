//! Reading pods from the cluster's API server, with the service account of the plugin's own pod.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http_body_util::{BodyExt, Empty};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use outboard_link::Endpoint;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_rustls::TlsConnector;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub phase: String,
    #[serde(rename = "podIP")]
    pub ip: Option<IpAddr>,
}

impl Pod {
    /// Whether none of its containers will run again.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }
}

pub struct Api {
    endpoint: Endpoint,
    tls: TlsConnector,
    namespace: String,
}

impl Api {
    pub fn of_this_pod() -> Result<Api> {
        let variable = |name| std::env::var(format!("KUBERNETES_SERVICE_{name}")).ok();
        let endpoint = variable("HOST").zip(variable("PORT").and_then(|port| port.parse().ok()));
        let (host, port) = endpoint.context("this command runs in a pod; install it with the Helm chart")?;
        let unreadable = || format!("cannot read {ACCOUNT}; give the plugin's pod its service account");
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(
            CertificateDer::pem_file_iter(format!("{ACCOUNT}/ca.crt")).with_context(unreadable)?.flatten(),
        );
        let namespace = std::fs::read_to_string(format!("{ACCOUNT}/namespace")).with_context(unreadable)?;
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        Ok(Api { endpoint: Endpoint { host, port }, tls: Arc::new(config).into(), namespace: namespace.trim().into() })
    }

    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>> {
        self.get(&format!("/api/v1/namespaces/{namespace}/pods/{name}")).await
    }

    /// The pods of the plugin's own namespace that `selector` matches, from the API server's cache.
    pub async fn neighbours(&self, selector: &str) -> Result<Vec<Pod>> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Pod>,
        }
        let selector: String = selector.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let path = format!("/api/v1/namespaces/{}/pods?resourceVersion=0&labelSelector={selector}", self.namespace);
        Ok(self.get(&path).await?.map_or(Vec::new(), |List { items }| items))
    }

    /// `None` if there is no such object.
    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let answer = tokio::time::timeout(TIMEOUT, self.exchange(path)).await.map_err(Into::into).flatten();
        match answer.with_context(|| format!("cannot reach the API server at {}", self.endpoint))? {
            (StatusCode::OK, body) => {
                Ok(Some(serde_json::from_slice(&body).context("the API server's answer is malformed")?))
            }
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, body) => {
                let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
                bail!("the API server answered {status}: {}", body["message"].as_str().unwrap_or("no reason was given"))
            }
        }
    }

    async fn exchange(&self, path: &str) -> Result<(StatusCode, Bytes)> {
        let Endpoint { host, port } = &self.endpoint;
        let socket = tokio::net::TcpStream::connect((host.as_str(), *port)).await?;
        let stream = self.tls.connect(ServerName::try_from(host.clone())?, socket).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        // Read each time, as the kubelet replaces it before it expires.
        let token = std::fs::read_to_string(format!("{ACCOUNT}/token"))?;
        let request = hyper::Request::get(path).header("Host", self.endpoint.to_string());
        let request = request.header("Authorization", format!("Bearer {}", token.trim())).body(Empty::<Bytes>::new())?;
        let response = sender.send_request(request).await?;
        Ok((response.status(), response.collect().await?.to_bytes()))
    }
}
