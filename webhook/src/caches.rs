//! Keeps admission's view of the cluster current, so that a review waits for no list, and is
//! answered from the last known state while the API server is down.

use std::time::Duration;

use k8s_openapi::api::core::v1::{self, Namespace};
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::Api;
use kube::core::PartialObjectMeta;
use shardgate_admission::cluster::{
    ClassConstraints, Cluster, DeviceQuota, LimitRanges, NodeOffer, Nodes, Quotas, ResourceBound,
    SeenVendors,
};
use shardgate_core::view::View;
use shardgate_k8s::objects::Node;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;

use crate::controllers::Controllers;
use crate::controllers::device_class::Support;
use crate::controllers::seen_vendors::Remembered;
use crate::review::Labels;

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) nodes: watch::Receiver<Nodes>,
    pub(crate) namespaces: watch::Receiver<View<Labels>>,
    classes: watch::Receiver<View<ClassConstraints>>,
    limit_ranges: watch::Receiver<View<Vec<ResourceBound>>>,
    quotas: watch::Receiver<View<Option<DeviceQuota>>>,
    support: watch::Receiver<Support>,
    remembered: Option<Remembered>,
}

impl Caches {
    pub(crate) fn follow(
        server: &ApiServer,
        support: watch::Receiver<Support>,
        remembered: Option<Remembered>,
        controllers: &mut Controllers,
    ) -> Self {
        let client = &server.client;
        let offer = |node: Node| NodeOffer::from(v1::Node::from(node));
        let (summary, nodes) = watch::channel(Nodes::Pending);
        let offers = server.follow(Api::all(client.clone()), "", offer);
        controllers.spawn("the summary of Nodes", summarise(offers, summary));
        let labels = |it: PartialObjectMeta<Namespace>| it.metadata.labels.unwrap_or_default();
        let ranges = Api::all(client.clone());
        Self {
            nodes,
            namespaces: server.follow(Api::all(client.clone()), "", labels),
            classes: server.follow(Api::<RuntimeClass>::all(client.clone()), "", From::from),
            limit_ranges: server.follow_by(ranges, "", LimitRanges::key, LimitRanges::bounds),
            quotas: server.follow_by(Api::all(client.clone()), "", Quotas::key, DeviceQuota::of),
            support,
            remembered,
        }
    }

    pub(crate) fn current(&self) -> Cluster {
        let earlier_vendors = match self.remembered.as_ref().map(|it| it.borrow()).as_deref() {
            Some(View::Known(found) | View::Stale(found)) => {
                found.values().next().cloned().unwrap_or_default()
            }
            Some(View::Pending | View::Forbidden) => SeenVendors::all(),
            None => SeenVendors::default(),
        };
        Cluster {
            runtime_classes: self.classes.borrow().clone(),
            nodes: self.nodes.borrow().clone(),
            limit_ranges: LimitRanges(self.limit_ranges.borrow().clone()),
            quotas: Quotas(self.quotas.borrow().clone()),
            earlier_vendors,
            dra_problem: self.support.borrow().problem(),
        }
    }

    pub(crate) fn ready(&self) -> Result<(), String> {
        let awaited = [
            ("RuntimeClasses", is_pending(&self.classes)),
            ("Nodes", matches!(*self.nodes.borrow(), Nodes::Pending)),
            ("LimitRanges", is_pending(&self.limit_ranges)),
            ("ResourceQuotas", is_pending(&self.quotas)),
            ("Namespaces", is_pending(&self.namespaces)),
            ("ConfigMap of vendors", self.remembered.as_ref().is_some_and(is_pending)),
        ];
        match awaited.iter().find(|(_, is_pending)| *is_pending) {
            Some((kind, _)) => Err(format!("the API server has not listed the {kind} yet")),
            None if *self.support.borrow() == Support::Pending => {
                Err("the cluster's support of DRA has not been tested yet".to_owned())
            }
            None => Ok(()),
        }
    }
}

fn is_pending<T>(view: &watch::Receiver<View<T>>) -> bool {
    matches!(*view.borrow(), View::Pending)
}

async fn summarise(mut offers: watch::Receiver<View<NodeOffer>>, summary: watch::Sender<Nodes>) {
    while offers.changed().await.is_ok() {
        let view = offers.borrow_and_update().clone();
        summary.send_replace(Nodes::from(view));
        // Nodes often join many at a time, and this pause lets one summary cover them all.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
