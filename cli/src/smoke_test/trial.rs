//! Runs one test pod, from its creation to its deletion.

use std::time::Duration;

use anyhow::{Context as _, ensure};
use k8s_openapi::api::core::v1::{Event, Namespace, Node, Pod};
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::api::{DeleteParams, ListParams, LogParams, PostParams};
use kube::{Api, ResourceExt as _};
use shardgate_core::config;
use shardgate_core::status::DeviceStatus;
use shardgate_k8s::api::call;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::cases;
use super::pod::{self, CONTAINER, Image, Paths, Sight};
use super::verdict::{self, ClassState, TrialVerdict};
use crate::cluster::{get, list};
use crate::install::Install;
use crate::output;

const POLL: Duration = Duration::from_millis(500);
/// How long we wait for a deleted pod to go, so that the next run finds its shard free.
const DELETION_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Runner<'a> {
    pub(super) install: &'a Install,
    pub(super) namespace: &'a str,
    pub(super) image: Image,
    pub(super) timeout: Duration,
    pub(super) interrupted: CancellationToken,
}

impl Runner<'_> {
    /// There is no verdict after an interruption.
    pub(super) async fn run(
        &self,
        node: &str,
        resource: &str,
        paths: &Paths,
    ) -> Option<TrialVerdict> {
        if self.interrupted.is_cancelled() {
            return None;
        }
        // Creation is never cut short, because we need the pod's name in order to delete it.
        let pod = match self.create(node, resource, paths).await {
            Ok(Some(pod)) => pod,
            Ok(None) => return Some(TrialVerdict::skipped("the node is cordoned")),
            Err(error) => {
                let remedy = "choose another namespace with -n, or run `kubectl shardgate doctor`";
                return Some(TrialVerdict::failed(
                    &format!("cannot create the pod: {error:#}"),
                    remedy,
                ));
            }
        };
        let verdict = self.interrupted.run_until_cancelled(self.follow(node, resource, &pod)).await;
        self.delete(&pod.name_any()).await;
        verdict
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.install.client.clone(), self.namespace)
    }

    /// A cordoned node gets no pod.
    async fn create(
        &self,
        node: &str,
        resource: &str,
        paths: &Paths,
    ) -> anyhow::Result<Option<Pod>> {
        let node = get(Api::<Node>::all(self.install.client.clone()), node).await?;
        let node = node.context("its node is gone")?;
        if node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)) {
            return Ok(None);
        }
        let manifest = pod::manifest(&node, resource, &self.image, paths)?;
        Ok(Some(call(self.pods().create(&PostParams::default(), &manifest)).await?))
    }

    /// An error may pass, so it is reported only if time runs out.
    async fn follow(&self, node: &str, resource: &str, pod: &Pod) -> TrialVerdict {
        let mut last_error = None;
        let poll = async {
            loop {
                match self.look(node, resource, &pod.name_any()).await {
                    Ok(Some(verdict)) => return verdict,
                    outcome => last_error = outcome.err().map(|error| format!("{error:#}")),
                }
                sleep(POLL).await;
            }
        };
        if let Ok(verdict) = timeout(self.timeout, poll).await {
            return verdict;
        }
        let cause = last_error.or(self.last_warning(pod).await).map(|cause| format!(": {cause}"));
        let waited = humantime::format_duration(self.timeout);
        let detail = format!("no result within {waited}{}", cause.unwrap_or_default());
        TrialVerdict::failed(&detail, "run `kubectl shardgate doctor`, or raise --timeout")
    }

    /// There is no verdict while the pod is on its way.
    async fn look(
        &self,
        node: &str,
        resource: &str,
        name: &str,
    ) -> anyhow::Result<Option<TrialVerdict>> {
        let Some(pod) = get(self.pods(), name).await? else {
            return Ok(Some(TrialVerdict::failed(
                "something deleted the pod",
                "run the test again",
            )));
        };
        let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
        if let Some(condition) = conditions.find(|it| it.reason.as_deref() == Some("Unschedulable"))
        {
            // Another pod may have taken the last shard. Any other cause that lasts is a fault.
            let why = condition.message.as_deref().unwrap_or_default();
            let mut devices = self.install.devices(node).await?;
            for device in &mut devices {
                device.holders.retain(|holder| !holder.pod.starts_with(pod::NAME_PREFIX));
            }
            ensure!(cases::is_busy(&devices, resource), "the pod cannot be scheduled: {why}");
            return Ok(Some(TrialVerdict::busy()));
        }
        if let Some(verdict) = verdict::of_start(&pod) {
            return Ok(Some(verdict));
        }
        if pod.status.as_ref().and_then(|it| it.phase.as_deref()) != Some("Running") {
            return Ok(None);
        }
        let ours = LogParams { container: Some(CONTAINER.to_owned()), ..LogParams::default() };
        let log = call(self.pods().logs(name, &ours)).await.context("cannot read the pod's log")?;
        let Some(seen) = Sight::parse(&log) else { return Ok(None) };
        let (device, resource) = self.held_by(node, &pod).await?;
        Ok(Some(verdict::of_sight(&device, &resource, &seen, &self.class(&pod, &device).await?)))
    }

    /// The device that a pod was given, and the resource, which the webhook may have renamed.
    async fn held_by(&self, node: &str, pod: &Pod) -> anyhow::Result<(DeviceStatus, String)> {
        let held = |device: DeviceStatus| {
            let holder =
                device.holders.iter().find(|holder| Some(&holder.uid) == pod.metadata.uid.as_ref());
            let resource = holder?.resource.clone();
            Some((device, resource))
        };
        self.install
            .devices(node)
            .await?
            .into_iter()
            .find_map(held)
            .context("our plugin gave the pod no device")
    }

    async fn class(&self, pod: &Pod, device: &DeviceStatus) -> anyhow::Result<ClassState> {
        if let Some(name) = pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.clone()) {
            return Ok(ClassState::Set(name));
        }
        let (Some(vendor), Ok(config)) = (device.known_vendor(), &self.install.config) else {
            return Ok(ClassState::Unwanted);
        };
        // Only an override with a selector makes it necessary to read the namespace.
        let mut found = None;
        if config.admission.selects_by_label() {
            found = get(Api::<Namespace>::all(self.install.client.clone()), self.namespace).await?;
        }
        let labels = found.as_ref().map(Namespace::labels);
        let rules = config.admission.rules_in(config::Namespace { name: self.namespace, labels });
        let Some(name) = rules.and_then(|rules| verdict::class_for(rules, vendor)) else {
            return Ok(ClassState::Unwanted);
        };
        let exists =
            get(Api::<RuntimeClass>::all(self.install.client.clone()), &name).await?.is_some();
        Ok(if exists { ClassState::Unset(name) } else { ClassState::Missing(name) })
    }

    async fn last_warning(&self, pod: &Pod) -> Option<String> {
        let events = Api::<Event>::namespaced(self.install.client.clone(), self.namespace);
        let ours = ListParams::default()
            .fields(&format!("involvedObject.uid={},type=Warning", pod.uid()?));
        let mut events = list(events, ours).await.ok()?;
        // Only the failures: the kubelet also warns of such things as a cluster without DNS.
        events.retain(|event| event.reason.as_ref().is_some_and(|it| it.starts_with("Failed")));
        events.pop()?.message
    }

    async fn delete(&self, name: &str) {
        if let Err(error) = call(self.pods().delete(name, &DeleteParams::default())).await
            && !matches!(get(self.pods(), name).await, Ok(None))
        {
            return output::complain(
                "warning",
                &format!("cannot delete the pod {name}: {error:#}"),
            );
        }
        let gone = async {
            while matches!(get(self.pods(), name).await, Ok(Some(_))) {
                sleep(POLL).await;
            }
        };
        self.interrupted.run_until_cancelled(timeout(DELETION_TIMEOUT, gone)).await;
    }
}
