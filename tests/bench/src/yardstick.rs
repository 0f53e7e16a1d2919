//! The webhook's own server, answering every review with one stored reply.

use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;

use serde_json::{Value, json};
use shardgate_core::config::Config;
use shardgate_daemon::process::LogArgs;
use shardgate_webhook::ServeArgs;
use shardgate_webhook::cluster::Cluster;
use shardgate_webhook::review::{Outcome, Reply};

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
    shardgate_webhook::serve(args.serve, answer)
}

fn answer(_: &Config, _: &Cluster, body: &[u8]) -> Result<Reply, String> {
    let (mut json, at) = STORED.wait().clone();
    let uid = uid_in(body).and_then(|it| body.get(it..it + UID_LEN)).ok_or("no UID")?;
    json[at..at + UID_LEN].copy_from_slice(uid);
    Ok(Reply { json, outcome: Outcome::Patched, changes: Vec::new() })
}

/// The API server puts the request's own near the start.
fn uid_in(json: &[u8]) -> Option<usize> {
    json.windows(UID.len()).position(|it| it == UID).map(|at| at + UID.len())
}
