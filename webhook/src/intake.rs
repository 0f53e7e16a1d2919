//! Takes a request's body in, within bounds on time and memory.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Version, header};
use http_body_util::BodyExt as _;
use tokio::sync::{Semaphore, SemaphorePermit};

/// The API server takes objects of 3 MiB, and a review can hold two, re-encoded.
const MAX_REVIEW_BYTES: usize = 8 << 20;
/// Nearly every review is smaller, and so is never refused for what others hold.
const USUAL_BYTES: usize = 32 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// Bytes for the larger reviews that are open at one time.
static LARGE: Semaphore = Semaphore::const_new(2 * MAX_REVIEW_BYTES);

/// Over HTTP/1 the limit on connections is one on reviews too. The API server speaks HTTP/2 only
/// to a webhook on its own host.
static STREAMS: Semaphore = Semaphore::const_new(256);

pub(crate) type Rejection = (StatusCode, String);

#[derive(Default)]
pub(crate) struct Received {
    pub(crate) bytes: Vec<u8>,
    reserved: Option<SemaphorePermit<'static>>,
}

pub(crate) async fn receive(request: Request) -> Result<Received, Rejection> {
    let media_type = request.headers().get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let media_type = media_type.and_then(|it| it.split(';').next()).unwrap_or_default();
    if !media_type.trim().eq_ignore_ascii_case("application/json") {
        return reject(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send the review with Content-Type: application/json",
        );
    }
    let stream = (request.version() == Version::HTTP_2).then(|| STREAMS.try_acquire());
    let Ok(_stream) = stream.transpose() else {
        return reject(StatusCode::SERVICE_UNAVAILABLE, "too many streams are open; try again");
    };
    let received = tokio::time::timeout(PATIENCE, read(request.into_body())).await;
    received.unwrap_or_else(|_| {
        reject(StatusCode::REQUEST_TIMEOUT, "the review did not arrive within 10 s")
    })
}

/// Only bytes that have come are reserved, so announcing a large body holds nothing.
async fn read(mut body: Body) -> Result<Received, Rejection> {
    let mut received = Received::default();
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else { return reject(StatusCode::BAD_REQUEST, "the body broke off") };
        let Some(data) = frame.data_ref() else { continue };
        let size = received.bytes.len() + data.len();
        if size > MAX_REVIEW_BYTES {
            return reject(StatusCode::PAYLOAD_TOO_LARGE, "the review is over 8 MiB");
        }
        if size > USUAL_BYTES {
            let Ok(permit) = LARGE.try_acquire_many(data.len() as u32) else {
                return reject(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "too many large reviews are open; try again",
                );
            };
            match &mut received.reserved {
                Some(held) => held.merge(permit),
                None => received.reserved = Some(permit),
            }
        }
        received.bytes.extend_from_slice(data);
    }
    Ok(received)
}

fn reject<T>(status: StatusCode, cause: &str) -> Result<T, Rejection> {
    Err((status, cause.to_owned()))
}
