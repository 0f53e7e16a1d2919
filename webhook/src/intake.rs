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
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// The budget of bytes that all larger reviews share while they are open.
static LARGE: Semaphore = Semaphore::const_new(2 * MAX_REVIEW_BYTES);

/// Limits the open HTTP/2 streams; over HTTP/1 the limit on connections does that job. The API
/// server speaks HTTP/2 only to a webhook on its own host.
static STREAMS: Semaphore = Semaphore::const_new(256);

pub(crate) type Rejection = (StatusCode, &'static str);

#[derive(Default)]
pub(crate) struct Received {
    pub(crate) bytes: Vec<u8>,
    reserved: Option<SemaphorePermit<'static>>,
}

pub(crate) async fn receive(request: Request) -> Result<Received, Rejection> {
    let media_type = request.headers().get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let media_type = media_type.and_then(|it| it.split(';').next()).unwrap_or_default();
    if !media_type.trim().eq_ignore_ascii_case("application/json") {
        let advice = "send the review with Content-Type: application/json";
        return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, advice));
    }
    let stream = (request.version() == Version::HTTP_2).then(|| STREAMS.try_acquire());
    let busy = (StatusCode::SERVICE_UNAVAILABLE, "too many streams are open; try again");
    let _stream = stream.transpose().or(Err(busy))?;
    let received = tokio::time::timeout(BODY_TIMEOUT, read(request.into_body())).await;
    received.or(Err((StatusCode::REQUEST_TIMEOUT, "the review did not arrive within 10 s")))?
}

/// Reserves only bytes that have arrived, so a client cannot hold memory by announcing a length.
async fn read(mut body: Body) -> Result<Received, Rejection> {
    let mut received = Received::default();
    while let Some(frame) = body.frame().await {
        let frame = frame.or(Err((StatusCode::BAD_REQUEST, "the body broke off")))?;
        let Some(data) = frame.data_ref() else { continue };
        let size = received.bytes.len() + data.len();
        if size > MAX_REVIEW_BYTES {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "the review is over 8 MiB"));
        }
        if size > USUAL_BYTES {
            let cause = "too many large reviews are open; try again";
            let permit = LARGE.try_acquire_many(data.len() as u32);
            let permit = permit.or(Err((StatusCode::SERVICE_UNAVAILABLE, cause)))?;
            match &mut received.reserved {
                Some(held) => held.merge(permit),
                None => received.reserved = Some(permit),
            }
        }
        received.bytes.extend_from_slice(data);
    }
    Ok(received)
}
