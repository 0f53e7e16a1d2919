//! Finds out whether the cluster can serve claims with sizes, and keeps our DeviceClass in it.
//!
//! The chart cannot hold the class, because it must also install on clusters without that API.

use std::time::Duration;

use anyhow::Context as _;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::resource::v1::{
    CELDeviceSelector, DeviceClass, DeviceClassSpec, DeviceSelector,
};
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Resource as _};
use shardgate_core::dra::DRIVER;
use shardgate_core::dra::attribute::PLACEHOLDER;
use shardgate_core::problem::{Code, Problem};
use shardgate_daemon::config::Loaded;
use shardgate_k8s::api::{CALL_DEADLINE, call};
use shardgate_k8s::dra::{self, Unsupported};
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use shardgate_k8s::watch::{ApiServer, await_answer};
use tokio::sync::watch;

/// The feature gate can be turned off while we run. Reviews rely on the latest test, and make none.
const TEST_PERIOD: Duration = Duration::from_secs(30);
const FAILURE: &str = "requests cannot become claims";

/// Whether the cluster can serve our claims.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Support {
    /// The first test is under way.
    #[default]
    Pending,
    /// No rule has `mode: dynamic`.
    Unneeded,
    Fine,
    Lacking(Problem),
}

impl Support {
    pub(crate) fn problem(&self) -> Option<Problem> {
        if let Self::Lacking(problem) = self { Some(problem.clone()) } else { None }
    }
}

pub(crate) struct ClassController {
    pub(crate) server: ApiServer,
    pub(crate) config: watch::Receiver<Loaded>,
    /// Our MutatingWebhookConfiguration, with which the class goes at an uninstall.
    pub(crate) owner: String,
    pub(crate) support: watch::Sender<Support>,
}

impl ClassController {
    pub(crate) async fn run(self) {
        // The class cannot be watched until the cluster is known to have the API.
        keep(FAILURE, Backoff::default(), vec![changes(&self.config)], || async {
            let support = self.reconcile(false).await?;
            Ok(if support == Support::Fine { Next::Never } else { Next::OnChange })
        })
        .await;
        let mut class = self.server.follow_named(self.classes(), DRIVER, drop);
        await_answer(&mut class, CALL_DEADLINE).await;
        let inputs = vec![changes(&self.config), changes(&class)];
        keep(FAILURE, Backoff::default(), inputs, || async {
            let has_class = class.borrow().get(DRIVER).is_some();
            self.reconcile(has_class).await?;
            Ok(Next::Within(TEST_PERIOD))
        })
        .await;
    }

    async fn reconcile(&self, has_class: bool) -> anyhow::Result<Support> {
        let outcome = self.provide(has_class).await;
        let new = match &outcome {
            Ok(support) => support.clone(),
            Err(error) => Support::Lacking(problem(error)),
        };
        // An outage of the API server says nothing of what it supports.
        let unsupported = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref);
        let is_outage = matches!(unsupported, Some(Unsupported::Unknown(_)));
        let is_news = *self.support.borrow() != new;
        if is_news && !(is_outage && has_class) {
            self.support.send_replace(new);
        }
        outcome
    }

    async fn provide(&self, has_class: bool) -> anyhow::Result<Support> {
        if !self.config.borrow().config.has_dynamic_rule() {
            return Ok(Support::Unneeded);
        }
        let client = &self.server.client;
        dra::probe(client, client.default_namespace()).await?;
        if !has_class {
            self.create_class().await.context("the DeviceClass cannot be made")?;
        }
        Ok(Support::Fine)
    }

    async fn create_class(&self) -> anyhow::Result<()> {
        let owners = Api::<MutatingWebhookConfiguration>::all(self.server.client.clone());
        let owner = call(owners.get_opt(&self.owner)).await?;
        let metadata = ObjectMeta {
            name: Some(DRIVER.to_owned()),
            owner_references: owner.and_then(|owner| Some(vec![owner.owner_ref(&())?])),
            ..ObjectMeta::default()
        };
        let expression = format!(
            r#"device.driver == "{DRIVER}" && !("{PLACEHOLDER}" in device.attributes["{DRIVER}"])"#
        );
        let selector = DeviceSelector { cel: Some(CELDeviceSelector { expression }) };
        let spec = DeviceClassSpec { selectors: Some(vec![selector]), ..Default::default() };
        let patch = Patch::Apply(DeviceClass { metadata, spec });
        call(self.classes().patch(DRIVER, &PatchParams::apply(DRIVER).force(), &patch)).await?;
        Ok(())
    }

    fn classes(&self) -> Api<DeviceClass> {
        Api::all(self.server.client.clone())
    }
}

fn problem(error: &anyhow::Error) -> Problem {
    match error.downcast_ref::<Unsupported>() {
        Some(unsupported) => unsupported.clone().into(),
        None => Problem::new(Code::DraUnavailable, format!("{error:#}"), "check the chart's roles"),
    }
}
