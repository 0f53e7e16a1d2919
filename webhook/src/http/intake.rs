//! Reads a request's body, within limits on time and memory.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Version, header};
use http_body_util::BodyExt as _;
use tokio::sync::{Semaphore, SemaphorePermit};

/// The API server takes objects of 3 MiB, and a review can hold two, re-encoded.
const MAX_REVIEW_BYTES: usize = 8 << 20;
/// A review up to this size takes nothing from [`LARGE`], so large ones cannot crowd it out.
const USUAL_BYTES: usize = 32 << 10;
/// Enough for the UID of a review.
const HEAD_BYTES: usize = 256;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// The budget of bytes that all larger reviews share while they are open.
static LARGE: Semaphore = Semaphore::const_new(2 * MAX_REVIEW_BYTES);

/// Limits the open HTTP/2 streams; over HTTP/1 the limit on connections does that job. The API
/// server speaks HTTP/2 only to a webhook on its own host.
static STREAMS: Semaphore = Semaphore::const_new(256);

pub(crate) struct Rejection {
    pub(crate) status: StatusCode,
    pub(crate) cause: &'static str,
    /// The start of a body that was too large to keep.
    pub(crate) head: Vec<u8>,
}

impl Rejection {
    fn new(status: StatusCode, cause: &'static str) -> Self {
        Self { status, cause, head: Vec::new() }
    }
}

#[derive(Default)]
pub(crate) struct Received {
    pub(crate) bytes: Vec<u8>,
    reserved: Option<SemaphorePermit<'static>>,
}

pub(crate) async fn receive(request: Request) -> Result<Received, Rejection> {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let content_type = content_type.and_then(|value| value.to_str().ok()).unwrap_or_default();
    let media_type = content_type.split(';').next().unwrap_or_default();
    if !media_type.trim().eq_ignore_ascii_case("application/json") {
        let advice = "send the review with Content-Type: application/json";
        return Err(Rejection::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, advice));
    }
    let stream = (request.version() == Version::HTTP_2).then(|| STREAMS.try_acquire());
    let busy =
        Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "too many streams are open; try again");
    let _stream = stream.transpose().or(Err(busy))?;
    let received = tokio::time::timeout(BODY_TIMEOUT, read(request.into_body())).await;
    received.or(Err(Rejection::new(
        StatusCode::REQUEST_TIMEOUT,
        "the review did not arrive within 10 s",
    )))?
}

/// Reserves only bytes that have arrived, so a client cannot hold memory by announcing a length.
async fn read(mut body: Body) -> Result<Received, Rejection> {
    let mut received = Received::default();
    while let Some(frame) = body.frame().await {
        let frame = frame.or(Err(Rejection::new(StatusCode::BAD_REQUEST, "the body broke off")))?;
        let Some(data) = frame.data_ref() else { continue };
        let size = received.bytes.len() + data.len();
        if size > MAX_REVIEW_BYTES {
            return Err(too_large(received, data, body).await);
        }
        if size > USUAL_BYTES {
            let cause = "too many large reviews are open; try again";
            let permit = LARGE.try_acquire_many(data.len() as u32);
            let permit = permit.or(Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, cause)))?;
            match &mut received.reserved {
                Some(held) => held.merge(permit),
                None => received.reserved = Some(permit),
            }
        }
        received.bytes.extend_from_slice(data);
    }
    Ok(received)
}

/// Keeps only the head. The API server would take an answer before the end of its body for a broken
/// connection, so we read on for a moment.
async fn too_large(received: Received, next: &[u8], mut body: Body) -> Rejection {
    let head = received.bytes.iter().chain(next).take(HEAD_BYTES).copied().collect();
    drop(received);
    let discard = async { while let Some(Ok(_)) = body.frame().await {} };
    drop(tokio::time::timeout(DISCARD_TIMEOUT, discard).await);
    let cause = "the review is over 8 MiB; move data from the pod into a ConfigMap";
    Rejection { status: StatusCode::PAYLOAD_TOO_LARGE, cause, head }
}
