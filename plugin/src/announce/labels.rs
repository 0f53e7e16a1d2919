//! Labels on the Node that say which cards it has, under `node.labels`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::api::{Patch, PatchParams};
use serde_json::json;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::cluster::call;
use shardgate_daemon::complaint::Complaint;
use tokio::sync::watch;

use crate::device::Device;
use crate::node::Access;
use crate::report::Overview;

const VENDOR: &str = "shardgate.dev/vendor";
const RETRY: Duration = Duration::from_secs(5);

/// The labels to set, and with `None` those to remove.
pub(crate) type Edit = BTreeMap<String, Option<String>>;

/// What it takes to make `current` describe these devices.
pub(crate) fn edit(devices: &[&Device], current: &BTreeMap<String, String>) -> Edit {
    let vendors = devices.iter().map(|it| it.vendor.to_string());
    let mut wanted = Edit::from([(VENDOR.to_owned(), common(vendors))]);
    for vendor in Vendor::ALL {
        let own = devices.iter().filter(|it| it.vendor == *vendor);
        let count = Some(own.clone().count()).filter(|count| *count > 0);
        let memory = own.clone().map(|it| it.memory_mib).min().flatten();
        let facts = [
            ("model", common(own.map(|it| label_value(&it.model))).filter(|it| !it.is_empty())),
            ("memory-mib", memory.map(|it| it.to_string())),
            ("count", count.map(|it| it.to_string())),
        ];
        wanted.extend(facts.map(|(key, value)| (format!("shardgate.dev/{vendor}.{key}"), value)));
    }
    wanted.retain(|key, value| current.get(key) != value.as_ref());
    wanted
}

pub(crate) async fn apply(access: Access, mut overviews: watch::Receiver<Arc<Overview>>) {
    let nodes = access.nodes();
    let mut complaint = Complaint::default();
    loop {
        let due = overviews.wait_for(|overview| !overview.relabel.is_empty()).await;
        let Ok(labels) = due.map(|overview| overview.relabel.clone()) else { return };
        let patch = Patch::Merge(json!({"metadata": {"labels": labels}}));
        let outcome = call(nodes.patch(&access.node, &PatchParams::default(), &patch)).await;
        if let Some(error) = complaint.news(&outcome) {
            tracing::warn!(%error, "cannot label the Node; trying again");
        }
        // The edit stands in the overview until the watch on the Node has caught up.
        drop(tokio::time::timeout(RETRY, overviews.wait_for(|it| it.relabel != labels)).await);
    }
}

fn common(values: impl Iterator<Item = String>) -> Option<String> {
    let mut values = BTreeSet::from_iter(values);
    if values.len() > 1 { Some("mixed".to_owned()) } else { values.pop_first() }
}

fn label_value(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let mut value = Vec::from_iter(words.filter(|it| !it.is_empty())).join("-");
    value.truncate(63);
    value.trim_matches(['-', '.']).to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_model_makes_a_valid_value(model in ".{0,90}") {
            let value = label_value(&model);
            prop_assert!(value.is_empty() || shardgate_core::resource::is_name_part(&value));
        }
    }
}
