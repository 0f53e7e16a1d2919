//! Writes the node's pool of ResourceSlices.
//!
//! The scheduler reads only the slices of a pool's highest generation. So a change gives every
//! slice the next generation, and only then deletes the slices that are no longer needed.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt as _};
use serde_json::json;
use shardgate_core::dra::DRIVER;
use shardgate_core::text::short_hash;
use shardgate_core::view::View;
use shardgate_k8s::api::call;
use shardgate_k8s::dra::Unsupported;
use tokio::sync::watch;

use super::slice::{hold_on, placeholder};
use crate::observe::PublishedDevices;
use crate::observe::cluster::NodeAccess;

/// The API server respells quantities, so we compare this hash and not the devices.
const REVISION: &str = "shardgate.dev/revision";
/// A slice may have 128 devices, and one of them may be the placeholder.
const DEVICES_PER_SLICE: usize = 127;

/// What the pool should hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Content {
    pub(super) devices: Vec<Device>,
    pub(super) node_uid: Option<String>,
    /// Whether the node has a `dynamic` device, reserved or not.
    pub(super) is_needed: bool,
}

/// What we keep of a stored slice.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct StoredSlice {
    revision: String,
    generation: i64,
    slice_count: i64,
    pub(super) devices: PublishedDevices,
}

/// The node's stored slices, by name.
pub(super) type Pool = BTreeMap<String, StoredSlice>;

pub(super) struct Publisher {
    access: NodeAccess,
    api: Api<ResourceSlice>,
    /// The first slice's name.
    name: String,
}

impl Publisher {
    pub(super) fn new(access: NodeAccess) -> Self {
        // A node's name may be as long as ours can be.
        let name = format!("shardgate-{}", short_hash(&access.node, 16));
        Self { api: Api::all(access.server.client.clone()), access, name }
    }

    pub(super) fn follow(&self) -> watch::Receiver<View<StoredSlice>> {
        self.access.server.follow(self.api.clone(), &self.fields(), StoredSlice::of)
    }

    /// Tries a new slice, because one that already has sizes keeps them after the gate is turned off.
    pub(super) async fn probe(&self) -> Result<(), Unsupported> {
        let metadata =
            ObjectMeta { name: Some(format!("{}-probe", self.name)), ..Default::default() };
        let sent =
            ResourceSlice { metadata, spec: self.spec(vec![placeholder("placeholder")], 0, 1) };
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let stored =
            call(self.api.create(&dry_run, &sent)).await.map_err(Unsupported::of_dry_run)?;
        let flag =
            stored.spec.devices.iter().flatten().find_map(|it| it.allow_multiple_allocations);
        flag.map(drop).ok_or(Unsupported::GateOff)
    }

    /// Makes the stored pool hold `content`. A pool without devices has no slice.
    pub(super) async fn write(&self, content: &Content) -> anyhow::Result<()> {
        // The watch may not have shown our last write yet, and its generation must not be reused.
        let listed = call(self.api.list(&ListParams::default().fields(&self.fields()))).await?;
        let mut pool: Pool =
            listed.into_iter().map(|slice| (slice.name_any(), StoredSlice::of(slice))).collect();
        if content.is_in(&pool) {
            return Ok(());
        }
        let generation = pool.values().map(|slice| slice.generation).max().unwrap_or(0) + 1;
        let needs_placeholder = self.needs_placeholder().await?;
        for (number, devices) in content.devices.chunks(DEVICES_PER_SLICE).enumerate() {
            let mut devices = devices.to_vec();
            if needs_placeholder {
                // A device's name must be unique in the whole pool.
                devices.insert(0, placeholder(&numbered("placeholder", number)));
            }
            let name = numbered(&self.name, number);
            let spec = self.spec(devices, generation, content.slice_count());
            let patch =
                Patch::Apply(ResourceSlice { metadata: self.metadata(&name, content), spec });
            call(self.api.patch(&name, &PatchParams::apply(DRIVER).force(), &patch)).await?;
            pool.remove(&name);
        }
        // After an interrupted write the last slices are the oldest, and must not be left alone.
        for name in pool.keys().rev() {
            call(self.api.delete(name, &DeleteParams::default())).await?;
        }
        Ok(())
    }

    async fn needs_placeholder(&self) -> anyhow::Result<bool> {
        let version = call(self.access.server.client.apiserver_version()).await?;
        // A scheduler may be one release older than its API server.
        let minor = version.minor.trim_end_matches('+').parse::<u32>();
        Ok(!minor.is_ok_and(|minor| minor >= 36))
    }

    fn fields(&self) -> String {
        format!("spec.driver={DRIVER},spec.nodeName={}", self.access.node)
    }

    fn metadata(&self, name: &str, content: &Content) -> ObjectMeta {
        let owner = content.node_uid.clone().map(|uid| OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.access.node.clone(),
            uid,
            ..OwnerReference::default()
        });
        ObjectMeta {
            name: Some(name.to_owned()),
            annotations: Some([(REVISION.into(), content.revision())].into()),
            owner_references: owner.map(|owner| vec![owner]),
            ..ObjectMeta::default()
        }
    }

    fn spec(&self, devices: Vec<Device>, generation: i64, slice_count: i64) -> ResourceSliceSpec {
        let node = &self.access.node;
        ResourceSliceSpec {
            driver: DRIVER.into(),
            node_name: Some(node.clone()),
            pool: ResourcePool {
                name: node.clone(),
                generation,
                resource_slice_count: slice_count,
            },
            devices: Some(devices),
            ..ResourceSliceSpec::default()
        }
    }
}

impl Content {
    /// Whether `pool` is one complete generation that holds this, with no slice left over.
    pub(super) fn is_in(&self, pool: &Pool) -> bool {
        let revision = self.revision();
        let generations = BTreeSet::from_iter(pool.values().map(|slice| slice.generation));
        let is_current = |slice: &StoredSlice| {
            slice.revision == revision && slice.slice_count == self.slice_count()
        };
        pool.len() as i64 == self.slice_count()
            && generations.len() <= 1
            && pool.values().all(is_current)
    }

    fn slice_count(&self) -> i64 {
        self.devices.len().div_ceil(DEVICES_PER_SLICE) as i64
    }

    fn revision(&self) -> String {
        short_hash(&json!([self.devices, self.node_uid]).to_string(), 16)
    }
}

impl StoredSlice {
    fn of(slice: ResourceSlice) -> Self {
        let devices = slice.spec.devices.iter().flatten();
        Self {
            revision: slice.annotations().get(REVISION).cloned().unwrap_or_default(),
            generation: slice.spec.pool.generation,
            slice_count: slice.spec.pool.resource_slice_count,
            devices: devices.map(|device| (device.name.clone(), hold_on(device))).collect(),
        }
    }
}

fn numbered(name: &str, number: usize) -> String {
    if number == 0 { name.to_owned() } else { format!("{name}-{number}") }
}
