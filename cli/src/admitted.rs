//! Reads a pod that admission has seen, whose claims need not exist yet.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt as _;
use shardgate_admission::claim::{ANNOTATION, ClaimSpec};
use shardgate_planner::fit::Candidate;

pub(crate) fn candidate(mut pod: Pod) -> Candidate {
    let entries = pod.spec.iter().flat_map(|spec| &spec.resource_claims).flatten();
    let templates =
        Vec::from_iter(entries.filter_map(|it| it.resource_claim_template_name.as_deref()));
    let annotation = pod.annotations().get(ANNOTATION).map(String::as_str);
    let specs = ClaimSpec::needed(annotation, templates.iter().copied());
    let claims =
        templates.iter().filter_map(|name| specs.get(*name)).map(ClaimSpec::to_api).collect();
    // The API server would fill in the requests from the limits.
    if let Some(spec) = &mut pod.spec {
        let containers =
            spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten());
        for resources in containers.flat_map(|container| &mut container.resources) {
            for (name, limit) in resources.limits.iter().flatten() {
                let requests = resources.requests.get_or_insert_default();
                requests.entry(name.clone()).or_insert_with(|| limit.clone());
            }
        }
    }
    Candidate::new(pod, claims)
}
