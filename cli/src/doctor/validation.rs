//! Checks the ValidatingWebhookConfiguration, which is what refuses a pod if the webhook is down.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
};

use super::findings::{CLUSTER, Findings};
use super::survey::Survey;

/// Helm 4 leaves alone what was edited by hand, unless it is told otherwise.
const RESTORE: &str = "apply the chart again; with Helm, pass --force-conflicts";

#[derive(Debug, Default, PartialEq)]
pub(super) enum Validation {
    /// The user may not read it.
    #[default]
    Unknown,
    Missing,
    Present,
    /// It names another CA or address than the mutating configuration does.
    Different,
    /// The API server's call failed with this error.
    Failing(String),
}

impl Validation {
    pub(super) fn compare(
        validating: &ValidatingWebhookConfiguration,
        mutating: Option<&MutatingWebhookConfiguration>,
    ) -> Self {
        let peer = |config: &WebhookClientConfig| {
            let service = config.service.clone().map(|it| (it.namespace, it.name, it.port));
            (config.ca_bundle.clone(), service)
        };
        let Some(model) = mutating.and_then(|it| it.webhooks.as_ref()?.first()) else {
            return Self::Present;
        };
        let mut webhooks = validating.webhooks.iter().flatten();
        let is_alike = webhooks.all(|it| peer(&it.client_config) == peer(&model.client_config));
        if is_alike { Self::Present } else { Self::Different }
    }

    pub(super) fn exists(&self) -> bool {
        !matches!(self, Self::Unknown | Self::Missing)
    }
}

/// For an installation that has its mutating configuration.
pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    let message = match &survey.validation {
        Validation::Unknown | Validation::Present => return,
        Validation::Missing => {
            "is missing, so no pod is refused while the webhook is down".to_owned()
        }
        Validation::Different => "has another caBundle or Service than the mutating one".to_owned(),
        Validation::Failing(cause) => {
            format!("does not work, so accelerator pods are refused: {cause}")
        }
    };
    findings.problem(CLUSTER, &format!("the ValidatingWebhookConfiguration {message}"), RESTORE);
}
