//! Finds out whether the cluster can serve claims with sizes, and keeps our DeviceClass in it.
//!
//! The chart cannot hold the class, because it must also install on clusters without that API.

use std::time::Duration;

use anyhow::Context as _;
use k8s_openapi::api::resource::v1::{
    CELDeviceSelector, DeviceClass, DeviceClassSpec, DeviceSelector,
};
use kube::Api;
use kube::api::{ObjectMeta, Patch, PatchParams};
use shardgate_core::dra::DRIVER;
use shardgate_core::dra::attribute::PLACEHOLDER;
use shardgate_core::problem::{Code, Problem};
use shardgate_daemon::config::Loaded;
use shardgate_k8s::api::{CALL_DEADLINE, call};
use shardgate_k8s::dra::{self, Unsupported};
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use shardgate_k8s::watch::{ApiServer, await_answer};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::registration::Registration;

/// The feature gate can be turned off while we run. Reviews rely on the latest test, and make none.
const TEST_PERIOD: Duration = Duration::from_secs(30);
/// If the class has gone with its owner, we may be about to get SIGTERM, and must not make it again.
const UNINSTALL_TIME: Duration = Duration::from_secs(10);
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
    pub(crate) registration: Registration,
    pub(crate) support: watch::Sender<Support>,
}

impl ClassController {
    pub(crate) async fn run(mut self, shutdown: CancellationToken) {
        await_answer(&mut self.registration.0, CALL_DEADLINE).await;
        // The class cannot be watched until the cluster is known to have the API.
        let inputs = vec![changes(&self.config), changes(&self.registration.0)];
        keep(FAILURE, Backoff::default(), inputs, || async {
            let support = self.reconcile(false).await?;
            Ok(if support == Support::Fine { Next::Never } else { Next::OnChange })
        })
        .await;
        let owners = |class: DeviceClass| class.metadata.owner_references.unwrap_or_default();
        let mut class = self.server.follow_named(self.classes(), DRIVER, owners);
        await_answer(&mut class, CALL_DEADLINE).await;
        let inputs = vec![changes(&self.config), changes(&class), changes(&self.registration.0)];
        keep(FAILURE, Backoff::default(), inputs, || async {
            let is_gone = class.borrow().get(DRIVER).is_none();
            if is_gone && self.registration.as_owner().is_none() {
                sleep(UNINSTALL_TIME).await;
            }
            if shutdown.is_cancelled() {
                return Ok(Next::OnChange);
            }
            let owner = self.registration.as_owner();
            let is_owned = |owners: &Vec<_>| owner.iter().all(|owner| owners.contains(owner));
            let has_class = class.borrow().get(DRIVER).is_some_and(is_owned);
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
        let metadata = ObjectMeta {
            name: Some(DRIVER.to_owned()),
            owner_references: self.registration.as_owner().map(|owner| vec![owner]),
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
