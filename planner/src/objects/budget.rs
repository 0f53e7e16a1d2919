//! A PodDisruptionBudget.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::Pod;

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    selector: Option<LabelSelector>,
    /// How many of its pods may be evicted now.
    pub(crate) allowed: usize,
}

impl From<PodDisruptionBudget> for Budget {
    fn from(PodDisruptionBudget { metadata, spec, status }: PodDisruptionBudget) -> Self {
        // The API server allows no eviction by a status that is older than the spec.
        let status = status.filter(|status| status.observed_generation >= metadata.generation);
        Self {
            selector: spec.and_then(|spec| spec.selector),
            allowed: status.and_then(|it| it.disruptions_allowed.try_into().ok()).unwrap_or(0),
        }
    }
}

impl Budget {
    /// For a pod of its namespace.
    pub(crate) fn covers(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|selector| pod.labels.are_selected_by(selector))
    }
}
