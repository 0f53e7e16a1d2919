//! The webhook's own server, answering every review with one stored reply.

use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;

use axum::Router;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::post;
use serde_json::{Value, json};
use shardgate_daemon::process::LogArgs;
use shardgate_webhook::{ServeArgs, Webhook, runtime};

const UID: &[u8] = br#""uid":""#;
const UID_LEN: usize = 36;

/// The reply, and where its UID goes.
static STORED: OnceLock<(Vec<u8>, usize)> = OnceLock::new();

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file with the `response` to give.
    response: PathBuf,
    #[command(flatten)]
    serve: ServeArgs,
    #[command(flatten)]
    log: LogArgs,
}

pub(crate) fn serve(args: Args) -> anyhow::Result<()> {
    let mut response: Value = serde_json::from_slice(&fs::read(args.response)?)?;
    response["uid"] = json!("0".repeat(UID_LEN));
    let reply = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    let reply = reply.to_string().into_bytes();
    STORED.get_or_init(|| (reply.clone(), uid_in(&reply).unwrap()));
    args.log.init();
    runtime()?.block_on(async {
        let mut webhook = Webhook::start(args.serve).await?;
        webhook.routes = Router::new().route("/mutate", post(answer));
        webhook.run().await
    })
}

async fn answer(body: Bytes) -> impl IntoResponse {
    let (mut json, at) = STORED.wait().clone();
    json[at..at + UID_LEN].copy_from_slice(&body[uid_in(&body).unwrap()..][..UID_LEN]);
    ([(CONTENT_TYPE, "application/json")], json)
}

/// The API server puts the request's own near the start.
fn uid_in(json: &[u8]) -> Option<usize> {
    json.windows(UID.len()).position(|it| it == UID).map(|at| at + UID.len())
}
