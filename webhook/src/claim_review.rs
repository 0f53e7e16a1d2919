//! The API calls around the review of a pod that names claim templates. The review itself does no I/O.

use shardgate_core::config::Config;
use shardgate_core::text::clipped;

use crate::cluster::Cluster;
use crate::controllers::templates::Templates;
use crate::envelope::{Outcome, Reply, Response, Review};
use crate::pod::{Pod, check_size};

const TEMPLATE_UNAVAILABLE: &str = "template-unavailable";

/// The review of a new pod that names templates. Most reviews have none, and are parsed only once.
pub(crate) struct Claiming(Review<Pod>);

impl Claiming {
    pub(crate) fn of(body: &[u8]) -> Option<Self> {
        let body =
            str::from_utf8(body).ok().filter(|it| it.contains("resourceClaimTemplateName"))?;
        let review = check_size(body).and_then(|()| Review::<Pod>::parse(body)).ok()?;
        (review.request().operation == "CREATE").then_some(Self(review))
    }

    /// Adds the pod's hand-written templates to what admission knows.
    pub(crate) async fn inform(
        &self,
        templates: &Templates,
        config: &Config,
        cluster: &mut Cluster,
    ) {
        let request = self.0.request();
        let Some(pod) = request.object.as_ref().filter(|_| config.has_dynamic_rule()) else {
            return;
        };
        match templates.written(request.namespace(), pod).await {
            Ok(written) => cluster.add_templates(written),
            // They may well be another driver's. If not, the chart's policy refuses their claims.
            Err(error) => tracing::warn!(%error, "cannot read a pod's ResourceClaimTemplates"),
        }
    }

    /// Makes our templates for a pod that `reply` admits, or else replaces that reply.
    pub(crate) async fn provide(
        self,
        templates: &Templates,
        reply: Reply,
    ) -> Result<Reply, String> {
        let request = self.0.request();
        let is_stored = reply.outcome == Outcome::Unchanged && request.dry_run != Some(true);
        let Some(pod) = request.object.as_ref().filter(|_| is_stored) else { return Ok(reply) };
        let Err(error) = templates.provide(request.namespace(), pod).await else {
            return Ok(reply);
        };
        let (namespace, reason) = (clipped(request.namespace(), 253), format!("{error:#}"));
        tracing::warn!(namespace, code = TEMPLATE_UNAVAILABLE, %reason, "refused");
        let message = format!("the pod's claim cannot be made: {reason}");
        self.0.reply(|_| Response::refusal(Outcome::Refused, TEMPLATE_UNAVAILABLE, &message))
    }
}
