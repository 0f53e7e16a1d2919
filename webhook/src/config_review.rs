//! Refuses an edit that would leave Shardgate's own ConfigMap without a valid configuration.

use std::collections::BTreeMap;

use serde::Deserialize;
use shardgate_admission::Refusal;
use shardgate_core::text::clipped;
use shardgate_daemon::config::{Document, KEY};

use crate::envelope::{Reply, Review, ReviewRequest, ReviewResponse};

/// The chart puts its value `plugin.usage` here, so that an upgrade can change both at once.
const USAGE: &str = "shardgate.dev/usage";

#[derive(Deserialize)]
struct ReviewedConfigMap {
    #[serde(default)]
    metadata: ConfigMapMetadata,
    data: Option<ConfigMapData>,
}

#[derive(Deserialize)]
struct ConfigMapData {
    #[serde(rename = "config.yaml")]
    text: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigMapMetadata {
    name: String,
    annotations: BTreeMap<String, String>,
}

/// Fails only if the body is not a review of a ConfigMap.
pub(crate) fn answer(body: &[u8]) -> Result<Reply, String> {
    let review = Review::<ReviewedConfigMap>::parse(&String::from_utf8_lossy(body));
    let review =
        review.map_err(|cause| format!("the body is no review of a ConfigMap: {cause}"))?;
    let request = review.request()?;
    request.reply(match check(request) {
        Ok(()) => ReviewResponse::allowed(),
        Err(mistake) => {
            tracing::info!(%mistake, "refused an edit of the configuration");
            ReviewResponse::refusal(Refusal::InvalidConfig, &mistake)
        }
    })
}

fn check(request: &ReviewRequest<ReviewedConfigMap>) -> Result<(), String> {
    let Some(new) = &request.object else { return Ok(()) };
    // A mistake that is already stored must not block an edit of labels or finalizers.
    if request.old_object.as_ref().is_some_and(|old| old.text() == new.text()) {
        return Ok(());
    }
    let name = clipped(&new.metadata.name, 253);
    let text = new.text().ok_or(format!("configmap/{name} needs the key {KEY} in its `data`"))?;
    let config = Document::of_config_map(name, text).parse()?;
    let lacks_usage = new.metadata.annotations.get(USAGE).is_some_and(|value| value == "false");
    if lacks_usage && config.admission.reclaim_times().next().is_some() {
        return Err(
            "`reclaimIdle` needs to know what pods use; set the chart's `plugin.usage`".into()
        );
    }
    Ok(())
}

impl ReviewedConfigMap {
    fn text(&self) -> Option<&String> {
        self.data.as_ref()?.text.as_ref()
    }
}
