//! Reads a page from a pod through a port-forward.
//!
//! The request reaches the pod from its own loopback, which the ops ports trust. Only the API server
//! sees the user's credentials.

use anyhow::{Context as _, anyhow, ensure};
use http::Request;
use http::header::HOST;
use http_body_util::{BodyExt as _, Empty, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use shardgate_k8s::api::{call, deadline};
use tokio::io::DuplexStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

/// Far more than the status of the largest node.
const MAX_BYTES: usize = 64 << 20;

pub(crate) async fn get(
    pods: &Api<Pod>,
    pod: &str,
    port: u16,
    path: &str,
) -> anyhow::Result<Bytes> {
    let mut forwarder = call(pods.portforward(pod, &[port])).await?;
    let stream = forwarder.take_stream(port).context("the port was not forwarded")?;
    let complaint = forwarder.take_error(port).context("the port was not forwarded")?;
    let answer = timeout(deadline(), exchange(stream, path)).await;
    // A forwarder that is only dropped keeps its connection open.
    forwarder.abort();
    match answer.context("the pod did not answer")? {
        Ok(body) => Ok(body),
        // The container runtime's words say more than "connection closed".
        Err(error) => Err(complaint.await.map_or(error, anyhow::Error::msg)),
    }
}

async fn exchange(stream: DuplexStream, path: &str) -> anyhow::Result<Bytes> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::get(path).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, MAX_BYTES).collect().await.map_err(|error| anyhow!(error))?;
    let body = body.to_bytes();
    ensure!(head.status.is_success(), "{}: {}", head.status, String::from_utf8_lossy(&body).trim());
    Ok(body)
}
