//! Refuses an edit that would leave Shardgate's own ConfigMap without a valid configuration.

use serde::Deserialize;
use shardgate_core::text::clipped;
use shardgate_daemon::config::{Document, KEY};

use crate::envelope::{Outcome, Reply, Request, Response, Review};

const INVALID_CONFIG: &str = "invalid-config";

#[derive(Deserialize)]
struct ConfigMap {
    #[serde(default)]
    metadata: Metadata,
    data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    #[serde(rename = "config.yaml")]
    text: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
}

/// Fails only if the body is not a review of a ConfigMap.
pub(crate) fn answer(body: &[u8]) -> Result<Reply, String> {
    let review = Review::<ConfigMap>::parse(&String::from_utf8_lossy(body));
    let review =
        review.map_err(|cause| format!("the body is no review of a ConfigMap: {cause}"))?;
    review.reply(|request| match check(request) {
        Ok(()) => Response::allowed(),
        Err(mistake) => {
            tracing::info!(%mistake, "refused an edit of the configuration");
            Response::refusal(Outcome::Refused, INVALID_CONFIG, &mistake)
        }
    })
}

fn check(request: &Request<ConfigMap>) -> Result<(), String> {
    let Some(new) = &request.object else { return Ok(()) };
    // A mistake that is already stored must not block an edit of labels or finalizers.
    if request.old_object.as_ref().is_some_and(|old| old.text() == new.text()) {
        return Ok(());
    }
    let name = clipped(&new.metadata.name, 253);
    let text = new.text().ok_or(format!("configmap/{name} needs the key {KEY} in its `data`"))?;
    Document::of_config_map(name, text).parse().map(drop)
}

impl ConfigMap {
    fn text(&self) -> Option<&String> {
        self.data.as_ref()?.text.as_ref()
    }
}
