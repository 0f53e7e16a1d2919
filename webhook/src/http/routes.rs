//! The paths at which reviews arrive. A handler reads the body, asks for an answer and counts it.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;

use super::intake::{self, Rejection};
use crate::envelope::{Reply, ReviewOutcome, refuse_unread};
use crate::review::Phase;
use crate::state::ServerState;
use crate::{config_review, departure_review};

const JSON: HeaderValue = HeaderValue::from_static("application/json");
const USAGE: &str = "send an AdmissionReview to POST /mutate\n";

pub(crate) fn routes(state: Arc<ServerState>) -> Router {
    Router::new()
        .route("/mutate", post(mutate).fallback((StatusCode::METHOD_NOT_ALLOWED, USAGE)))
        .route("/validate", post(validate))
        .route("/validate-config", post(validate_config))
        .route("/validate-departure", post(validate_departure))
        .fallback((StatusCode::NOT_FOUND, USAGE))
        .with_state(state)
}

async fn mutate(state: State<Arc<ServerState>>, request: Request) -> Response {
    let began = Instant::now();
    let reply = answer(request, async |body| state.review(Phase::Mutating, body).await).await;
    match &reply {
        Ok(reply) => state.metrics.count(reply.outcome, &reply.changes, began.elapsed()),
        Err(_) => state.metrics.count(ReviewOutcome::Invalid, &[], began.elapsed()),
    }
    respond(&state, reply)
}

async fn validate(state: State<Arc<ServerState>>, request: Request) -> Response {
    let reply = answer(request, async |body| state.review(Phase::Validating, body).await).await;
    state.metrics.count_validation(reply.as_ref().map_or(ReviewOutcome::Invalid, |it| it.outcome));
    respond(&state, reply)
}

async fn validate_config(state: State<Arc<ServerState>>, request: Request) -> Response {
    respond(&state, answer(request, async |body| config_review::answer(body)).await)
}

async fn validate_departure(state: State<Arc<ServerState>>, request: Request) -> Response {
    let client = state.server().map(|server| &server.client);
    respond(
        &state,
        answer(request, async |body| departure_review::answer(client, body).await).await,
    )
}

fn respond(state: &ServerState, reply: Result<Reply, (StatusCode, String)>) -> Response {
    let mut response = match reply {
        Ok(reply) => ([(header::CONTENT_TYPE, JSON)], Body::from(reply.json)).into_response(),
        Err((status, cause)) => (status, cause + "\n").into_response(),
    };
    // The API server would keep using this connection, so we close it to send it to another pod.
    if state.shutdown.is_cancelled() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn answer(
    request: Request,
    review: impl AsyncFnOnce(&[u8]) -> Result<Reply, String>,
) -> Result<Reply, (StatusCode, String)> {
    match intake::receive(request).await {
        Ok(body) => review(&body.bytes).await.map_err(|cause| (StatusCode::BAD_REQUEST, cause)),
        Err(Rejection { status, cause, head }) => {
            refuse_unread(&head, cause).ok_or((status, cause.to_owned()))
        }
    }
}
