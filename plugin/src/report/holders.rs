//! The plan's holdings, by the names of the pods that are still alive.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::status::Holder;
use shardgate_core::view::View;

use crate::model::Device;
use crate::observe::cluster::{LivePod, NodeAccess, find_pod};
use crate::plan::Holding;

/// By the key of the device, like a [`Holding`].
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Holders(BTreeMap<Option<String>, Vec<Holder>>);

impl Holders {
    pub(crate) fn new(holdings: &[Holding], access: Option<&NodeAccess>) -> Self {
        let mut ids_by_holder = BTreeMap::<_, BTreeSet<String>>::new();
        for Holding { device, resource, id, pods, .. } in holdings {
            for uid in pods {
                ids_by_holder.entry((device, uid, resource)).or_default().insert(id.clone());
            }
        }
        let pods = access.map_or(View::Pending, |access| access.pods.borrow().clone());
        // While pods are unknown, a holder has only its UID.
        let unknown = (!pods.is_known()).then(LivePod::default);
        let mut holders = Self::default();
        for ((device, uid, resource), ids) in ids_by_holder {
            let live = find_pod(&pods, uid).map(|(_, pod)| pod);
            let Some(pod) = live.or(unknown.as_ref()) else { continue };
            holders.0.entry(device.clone()).or_default().push(Holder {
                uid: uid.clone(),
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                resource: resource.clone(),
                ids: ids.into_iter().collect(),
            });
        }
        holders
    }

    pub(super) fn of(&self, device: &Device) -> &[Holder] {
        self.0.get(&Some(device.key())).map_or(&[], Vec::as_slice)
    }

    /// The holders of vNPUs, whose IDs do not say which chip they are on.
    pub(super) fn unplaced(&self) -> &[Holder] {
        self.0.get(&None).map_or(&[], Vec::as_slice)
    }
}
