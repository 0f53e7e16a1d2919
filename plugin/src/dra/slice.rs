//! The node's ResourceSlice: what it says of each device, and how it is written.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_core::dra::capacity::{ALL_SHARES, CORES, MEMORY, SHARES};
use shardgate_core::dra::{DRIVER, attribute};
use shardgate_core::text::{clipped, short_hash};
use shardgate_daemon::cluster::{View, call, follow_named};
use shardgate_daemon::dra::{ResourceSlice, Unsupported, supported};
use tokio::sync::watch;

use crate::cluster::Access;
use crate::model::{Device, Stage};
use crate::plan::PlannedDevice;

/// The API server respells quantities, so we compare this hash and not the devices.
const REVISION: &str = "shardgate.dev/revision";
const MAX_ATTRIBUTE_BYTES: usize = 64;

/// What the slice should hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Content {
    pub(super) devices: Vec<Value>,
    pub(super) node_uid: Option<String>,
}

/// What we keep of the stored slice.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Stored {
    revision: String,
    generation: u64,
    pub(super) devices: BTreeSet<String>,
}

/// A device's name in the slice. It outlasts a change of index, since claims keep it.
pub(super) fn name_of(device: &Device) -> String {
    format!("{}-{}", device.vendor, short_hash(&device.name(), 10))
}

/// The devices that new pods may have. The scheduler takes the first that fits, so the small ones
/// come first and the large ones stay free for longer.
pub(super) fn entries(planned: &[Arc<PlannedDevice>]) -> Vec<Value> {
    let mut planned = Vec::from_iter(planned);
    planned.sort_by_key(|it| (it.layout.device.memory_mib, it.layout.device.index));
    planned.into_iter().filter_map(|device| entry(device)).collect()
}

fn entry(planned: &PlannedDevice) -> Option<Value> {
    let ((_, whole), device) = (planned.dynamic()?, &planned.layout.device);
    let open = planned.shards.iter().filter(|it| it.stage == Stage::Active);
    let holders = open.filter(|shard| planned.is_healthy(shard)).count() as u64;
    let share = ALL_SHARES.checked_div(holders)?;
    let text = |text: &str| json!({"string": clipped(text, MAX_ATTRIBUTE_BYTES)});
    let attributes = json!({
        attribute::VENDOR: text(device.vendor.as_str()),
        attribute::MODEL: text(&device.model),
        attribute::UUID: text(&device.compact_uuid()),
        attribute::INDEX: {"int": device.index},
        attribute::MEMORY_MIB: {"int": device.memory_mib.unwrap_or(0)},
    });
    Some(match whole {
        Some(whole) => sliceable(&name_of(device), attributes, whole.memory_mib, share),
        // With a capacity, a claim for 10 MiB would match it, and take all of it.
        None => json!({"name": name_of(device), "attributes": attributes}),
    })
}

fn sliceable(name: &str, attributes: Value, memory_mib: u64, share: u64) -> Value {
    let capacity = |value: String, default: String, least: &str, step: &str| {
        let policy = json!({"default": default, "validRange": {"min": least, "step": step}});
        json!({"value": value, "requestPolicy": policy})
    };
    let (memory, share) = (format!("{memory_mib}Mi"), share.to_string());
    json!({
        "name": name,
        "attributes": attributes,
        "allowMultipleAllocations": true,
        "capacity": {
            MEMORY: capacity(memory.clone(), memory, "1Mi", "1Mi"),
            CORES: capacity("100".into(), "0".into(), "0", "1"),
            SHARES: capacity(ALL_SHARES.to_string(), share.clone(), &share, "1"),
        },
    })
}

/// The scheduler of 1.34 also tests each request against a slice's first device, and uses no other
/// once that is full. This one is never full, because the DeviceClass excludes it.
fn placeholder() -> Value {
    sliceable("placeholder", json!({attribute::PLACEHOLDER: {"bool": true}}), 1 << 30, 1)
}

pub(super) struct Publisher {
    access: Access,
    api: Api<ResourceSlice>,
    name: String,
}

impl Publisher {
    pub(super) fn new(access: Access) -> Self {
        // A node's name may be as long as ours can be.
        let name = format!("shardgate-{}", short_hash(&access.node, 16));
        Self { api: Api::all(access.client.clone()), access, name }
    }

    pub(super) fn follow(&self) -> watch::Receiver<View<Stored>> {
        follow_named(self.api.clone(), &self.name, |slice| {
            let devices = slice.spec["devices"].as_array().into_iter().flatten();
            Stored {
                revision: slice.annotations().get(REVISION).cloned().unwrap_or_default(),
                generation: slice.spec["pool"]["generation"].as_u64().unwrap_or(0),
                devices: devices.filter_map(|it| Some(it["name"].as_str()?.to_owned())).collect(),
            }
        })
    }

    pub(super) fn stored(&self, view: &View<Stored>) -> Option<Stored> {
        view.get(&self.name).cloned()
    }

    /// Tries a new slice, because one that already has sizes keeps them after the gate is turned off.
    pub(super) async fn probe(&self) -> Result<(), Unsupported> {
        let metadata =
            ObjectMeta { name: Some(format!("{}-probe", self.name)), ..Default::default() };
        let sent = ResourceSlice::new(metadata, self.spec(vec![placeholder()], 0));
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let stored = supported(self.api.create(&dry_run, &sent)).await?;
        let flag = stored.spec.pointer("/devices/0/allowMultipleAllocations");
        flag.map(drop).ok_or(Unsupported::GateOff)
    }

    /// Makes the stored slice hold `content`. A slice without devices is deleted.
    pub(super) async fn write(
        &self,
        content: &Content,
        stored: Option<&Stored>,
    ) -> anyhow::Result<()> {
        if content.devices.is_empty() {
            return call(self.api.delete(&self.name, &DeleteParams::default())).await.map(drop);
        }
        let version = call(self.access.client.apiserver_version()).await?;
        // A scheduler may be one release older than its API server.
        let minor = version.minor.trim_end_matches('+').parse::<u32>();
        let first = (!minor.is_ok_and(|minor| minor >= 36)).then(placeholder);
        let devices = first.into_iter().chain(content.devices.clone()).collect();
        let owner = content.node_uid.clone().map(|uid| OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.access.node.clone(),
            uid,
            ..OwnerReference::default()
        });
        let metadata = ObjectMeta {
            name: Some(self.name.clone()),
            annotations: Some([(REVISION.into(), content.revision())].into()),
            owner_references: owner.map(|owner| vec![owner]),
            ..ObjectMeta::default()
        };
        let spec = self.spec(devices, stored.map_or(1, |it| it.generation + 1));
        let patch = Patch::Apply(ResourceSlice::new(metadata, spec));
        call(self.api.patch(&self.name, &PatchParams::apply(DRIVER).force(), &patch))
            .await
            .map(drop)
    }

    fn spec(&self, devices: Vec<Value>, generation: u64) -> Value {
        let node = &self.access.node;
        let pool = json!({"name": node, "generation": generation, "resourceSliceCount": 1});
        json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices})
    }
}

impl Content {
    pub(super) fn is_in(&self, stored: Option<&Stored>) -> bool {
        match stored {
            Some(stored) => stored.revision == self.revision(),
            None => self.devices.is_empty(),
        }
    }

    fn revision(&self) -> String {
        short_hash(&json!([self.devices, self.node_uid]).to_string(), 16)
    }
}
