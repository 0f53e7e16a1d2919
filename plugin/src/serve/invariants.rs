//! What must hold whatever the kubelet or a pod's author sends. Property tests and the fuzzer
//! call these, and each panics if it does not.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;
use shardgate_core::config::{Config, Slicing};
use shardgate_core::vendor::Vendor;
use shardgate_k8s::objects::Pod;

use super::volcano::decision;
use crate::model::{Device, ShardKind, Vnpu};
use crate::observe::Observed;
use crate::observe::discovery::inventory;
use crate::observe::host::{Host, find_device_files};
use crate::plan::{History, ServedResource, placement, plan, resources};

/// What a new node would offer in its first resource.
pub struct Sample(ServedResource);

impl Sample {
    /// `root` is an empty directory, which stands for the host.
    pub fn new(root: &Path, config: &[u8], inventory: &[u8]) -> anyhow::Result<Self> {
        let devices = find_device_files(&Host::new(root, root)?, inventory::parse(inventory)?);
        let proposal = plan(&Observed::idle(Config::parse(config)?, devices), &History::default());
        let first = resources(&proposal.plan.devices).pop_first();
        Ok(Self(first.unwrap_or_default().1))
    }

    /// Checks that only advertised IDs are preferred or granted, and no suffix reaches a container.
    pub fn takes_only_its_own_ids(&self, ids: &[String], size: usize) {
        let shards = self.0.members.iter().flat_map(|it| &it.shards);
        let offered = BTreeSet::from_iter(shards.map(|it| &it.shard.id));
        let known = BTreeSet::from_iter(ids.iter().filter(|id| offered.contains(id)));
        let preferred = placement::prefer(&self.0, ids, &[], size);
        assert_eq!(
            BTreeSet::from_iter(&preferred).intersection(&known).count(),
            size.min(known.len())
        );
        match self.0.allocate(ids) {
            Ok(grant) => {
                assert!(ids.iter().all(|id| offered.contains(id)));
                assert!(!format!("{:?}", grant.injection).contains("::"));
            }
            Err(refusal) => {
                assert!(ids.is_empty() || ids.iter().any(|id| !offered.contains(id)));
                assert!(!refusal.to_string().contains(char::is_control));
            }
        }
    }
}

/// Each container's part is taken once, and no quota is beyond the chip or the limits of 50% and
/// 8 GiB. Returns how many entries were accepted.
pub fn believes_only_sound_assignments(annotation: &str, policy: &str) -> usize {
    let chip = Device {
        model: "310P3".into(),
        memory_mib: Some(24576),
        ..Device::new(Vendor::Ascend, 0, "D0".into())
    };
    let limits = json!({"limits": {
        "huawei.com/vnpu-number": "1", "huawei.com/vnpu-cores": "50", "huawei.com/vnpu-memory.1Gi": "8",
    }});
    let container = |name| json!({"name": name, "resources": limits});
    let mut annotation = annotation.to_owned();
    let mut accepted = 0;
    for turn in 0.. {
        let annotations = json!({decision::TO_ALLOCATE: annotation, decision::POLICY: policy});
        let spec = json!({"containers": [container("a"), container("b")]});
        let pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
        let pod: Pod = serde_json::from_value(pod).unwrap_or_default();
        let Ok(next) = decision::next(&pod) else { break };
        assert!(turn < 2, "two containers got a third part");
        for (entry, slicing) in
            next.entries.iter().flat_map(|entry| Slicing::ALL.iter().map(move |how| (entry, *how)))
        {
            match next.shard_kind(entry, &chip, &Vnpu { slicing, library: Some("/lib".into()) }) {
                Ok(ShardKind::Slice(quota)) => {
                    assert!((1..=8192).contains(&quota.memory_mib) && quota.cores <= 50)
                }
                Ok(other) => {
                    assert!(matches!(other, ShardKind::Template(name) if name.starts_with("vir0")))
                }
                Err(refusal) => {
                    assert!(!format!("{refusal:#}").contains(char::is_control));
                    continue;
                }
            }
            accepted += 1;
        }
        annotation = next.rest;
    }
    accepted
}
