//! A tenant's view: the accelerator pods of one namespace, and what is left of its budgets.
//!
//! It reads only that namespace. `status` and `capacity` show it to users who may read no more.

use std::fmt;

use anyhow::Context as _;
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use kube::api::ListParams;
use kube::{Client, ResourceExt as _};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shardgate_core::pod::{DEVICES, HeldDevice};
use shardgate_core::resource::MEMORY_COUNTER;
use shardgate_core::vendor::Vendor;

use crate::admitted;
use crate::cluster::{ClusterTarget, Selection, api_in, is_forbidden, list};
use crate::exit::Exit;
use crate::output::{self, BAD, OutputFormat, PLAIN, Page, bar, plain};
use crate::scheduling::{self, amount};
use crate::snapshot::LIVE_PODS;

#[derive(Serialize)]
struct OwnView {
    namespace: String,
    pods: Vec<OwnPod>,
    budgets: Vec<Budget>,
}

#[derive(Serialize)]
struct OwnPod {
    pod: String,
    state: String,
    node: Option<String>,
    asked: String,
    devices: Vec<HeldDevice>,
}

/// One limit of a ResourceQuota on accelerators.
#[derive(Serialize)]
pub(crate) struct Budget {
    quota: String,
    resource: String,
    used: u64,
    hard: u64,
    left: u64,
}

/// Passes on the `outcome` of a command for administrators, unless the user was refused.
pub(crate) async fn if_forbidden(
    outcome: anyhow::Result<Exit>,
    selection: &Selection,
    format: OutputFormat,
    target: &ClusterTarget,
) -> anyhow::Result<Exit> {
    let refusal = match outcome {
        Err(error) if is_forbidden(&error) && !target.all_namespaces => error,
        other => return other,
    };
    let client = target.connect().await?;
    let namespace = target.own_namespace(&client);
    let pods = list(api_in(&client, Some(namespace)), selection.params().fields(LIVE_PODS));
    let read = tokio::try_join!(pods, budgets(&client, namespace));
    let (pods, budgets) =
        read.with_context(|| format!("{refusal}; name your namespace with -n"))?;
    output::complain("note", &format!("{refusal}, so only the namespace {namespace} is shown"));
    let pods = pods.into_iter().filter(scheduling::asks_for_devices).map(OwnPod::of).collect();
    let view = OwnView { namespace: namespace.to_owned(), pods, budgets };
    format.print(&view, OwnView::describe)?;
    let mut devices = view.pods.iter().flat_map(|pod| &pod.devices);
    Ok(Exit::finding_if(devices.any(|device| device.fault.is_some())))
}

pub(crate) async fn budgets(client: &Client, namespace: &str) -> anyhow::Result<Vec<Budget>> {
    let quotas = list(api_in(client, Some(namespace)), ListParams::default()).await?;
    Ok(quotas.iter().flat_map(Budget::of).collect())
}

/// The JSON in one of our annotations. An author can write anything there.
pub(crate) fn annotation<T: DeserializeOwned + Default>(pod: &Pod, key: &str) -> T {
    pod.annotations().get(key).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl OwnPod {
    fn of(pod: Pod) -> Self {
        Self {
            pod: pod.name_any(),
            state: pod.status.as_ref().and_then(|it| it.phase.clone()).unwrap_or_default(),
            node: scheduling::node_of(&pod).map(str::to_owned),
            devices: annotation(&pod, DEVICES),
            asked: admitted::candidate(pod).to_string(),
        }
    }
}

impl Budget {
    fn of(quota: &ResourceQuota) -> Vec<Self> {
        let status = quota.status.clone().unwrap_or_default();
        let used = status.used.unwrap_or_default();
        let budget =
            |(key, hard): (String, _)| {
                let resource = key.strip_prefix("requests.")?.to_owned();
                let used = used.get(&key).map_or(0, amount);
                let hard = amount(&hard);
                let left = hard.saturating_sub(used);
                (resource == MEMORY_COUNTER || Vendor::of_resource(&resource).is_some())
                    .then(|| Self { quota: quota.name_any(), resource, used, hard, left })
            };
        status.hard.into_iter().flatten().filter_map(budget).collect()
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { quota, resource, used, hard, .. } = self;
        write!(f, "{quota}: {used} of {hard} {resource} are in use")
    }
}

impl OwnView {
    fn describe(&self, page: &mut Page) {
        let mut rows = vec![plain(["POD", "STATE", "NODE", "ASKED", "HOLDS"])];
        for OwnPod { pod, state, node, asked, devices } in &self.pods {
            let holds = Vec::from_iter(devices.iter().map(|it| format!("{it} ({})", it.model)));
            let mut row =
                plain([pod, state, node.as_deref().unwrap_or("-"), asked, &holds.join(", ")]);
            if devices.iter().any(|device| device.fault.is_some()) {
                row[4] = (BAD, format!("{}, unhealthy", row[4].1));
            }
            rows.push(row);
        }
        if self.pods.is_empty() {
            page.line([(PLAIN, "No such pod asks for an accelerator.")]);
        } else {
            page.table(&rows);
        }
        page.line([]);
        let mut rows = vec![plain(["QUOTA", "RESOURCE", "IN USE", "LEFT"])];
        for Budget { quota, resource, used, hard, left } in &self.budgets {
            let in_use = format!("{} {used}/{hard}", bar(*used, *hard));
            rows.push(plain([quota, resource, &in_use, &left.to_string()]));
        }
        if self.budgets.is_empty() {
            page.line([(PLAIN, "No quota limits the namespace's accelerators.")]);
        } else {
            page.table(&rows);
        }
    }
}
