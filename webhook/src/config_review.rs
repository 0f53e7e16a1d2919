//! Refuses an edit that would leave Shardgate's own ConfigMap without a valid configuration.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt as _;
use shardgate_admission::Refusal;
use shardgate_core::text::clipped;
use shardgate_daemon::config::{Document, KEY};

use crate::envelope::{Reply, Review, ReviewRequest, ReviewResponse};

/// Fails only if the body is not a review of a ConfigMap.
pub(crate) fn answer(body: &[u8]) -> Result<Reply, String> {
    let review = Review::<ConfigMap>::parse(&String::from_utf8_lossy(body));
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

fn check(request: &ReviewRequest<ConfigMap>) -> Result<(), String> {
    let Some(new) = &request.object else { return Ok(()) };
    // A mistake that is already stored must not block an edit of labels or finalizers.
    if request.old_object.as_ref().is_some_and(|old| text(old) == text(new)) {
        return Ok(());
    }
    let name = new.name_any();
    let name = clipped(&name, 253);
    let text = text(new).ok_or(format!("configmap/{name} needs the key {KEY} in its `data`"))?;
    Document::of_config_map(name, text).parse().map(drop)
}

fn text(config_map: &ConfigMap) -> Option<&String> {
    config_map.data.as_ref()?.get(KEY)
}
