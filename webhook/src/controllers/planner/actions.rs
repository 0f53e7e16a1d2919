//! Carries out the planner's actions.

use anyhow::Context as _;
use k8s_openapi::api::core::v1::{Pod, PodTemplate};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_core::hold::{HOLDS, NodeHolds};
use shardgate_core::reservation::{NAME, RELEASED};
use shardgate_core::text::Interned;
use shardgate_k8s::api::{ApiError, call, merge_patch};
use shardgate_k8s::eviction::Evictor;
use shardgate_k8s::objects::Node;
use shardgate_planner::objects::{self, Reservation};
use shardgate_planner::{Action, NewReservation, Snapshot, shrunk};

use super::metrics::PlannerMetrics;
use crate::caches::Caches;

pub(super) struct Executor<'a> {
    pub(super) client: &'a Client,
    pub(super) caches: &'a Caches,
    pub(super) evictor: &'a Evictor,
    pub(super) template: Option<&'a PodTemplate>,
    pub(super) metrics: &'a PlannerMetrics,
}

/// What the next plan must know of an action, since it would otherwise take that again.
pub(super) enum Written {
    /// `replaced` is the version before the change. A new reservation has none.
    Reservation {
        name: String,
        replaced: Option<String>,
    },
    /// The node of this name had these holds before.
    Holds(Interned, Option<NodeHolds>),
    /// These two have the UID of a victim.
    Eviction(Interned),
    Refusal(Interned),
}

impl Written {
    pub(super) fn is_shown_by(&self, snapshot: &Snapshot) -> bool {
        match self {
            Self::Reservation { name, replaced } => {
                snapshot.reservations.get(name).map(|it| &it.version) != replaced.as_ref()
            }
            Self::Holds(node, before) => {
                snapshot.nodes.get(node).is_none_or(|it| it.holds != *before)
            }
            Self::Eviction(uid) => snapshot.pods.get(uid).is_none_or(|pod| pod.is_ending()),
            Self::Refusal(_) => true,
        }
    }
}

impl Executor<'_> {
    /// An action on an object that has changed or gone since the plan is left to the next plan.
    pub(super) async fn apply(
        &self,
        action: &Action,
        written: &mut Vec<Written>,
    ) -> anyhow::Result<()> {
        let pods = self.own_pods();
        let (reservation, outcome) = match action {
            Action::Reserve(new) => return self.reserve(new).await.map(|it| written.push(it)),
            Action::Replace(pod, impasse) => return self.replace(pod, *impasse).await,
            Action::Widen(widening) => return self.widen(widening).await,
            Action::Hold(node, holds) => {
                return self.hold(node, holds.as_ref()).await.map(|it| written.push(it));
            }
            Action::Evict(eviction) => return self.evict(eviction, written).await,
            Action::Shrink(reservation) => {
                let patch = Patch::Strategic(shrunk());
                let params = PatchParams::default();
                let resized =
                    call(pods.patch_subresource("resize", &reservation.name, &params, &patch));
                (reservation, resized.await.map(drop))
            }
            Action::Release(reservation) => {
                (reservation, mark(&pods, reservation, json!("true")).await)
            }
            Action::Keep(reservation) => (reservation, mark(&pods, reservation, Value::Null).await),
            Action::Delete(reservation) => {
                let resource_version = Some(reservation.version.clone());
                let same = Preconditions { uid: None, resource_version };
                let params = DeleteParams::default().grace_period(0).preconditions(same);
                (reservation, call(pods.delete(&reservation.name, &params)).await.map(drop))
            }
        };
        let name = reservation.name.to_string();
        if outcome.is_ok() {
            let node = reservation.node.as_deref();
            tracing::info!(reservation = name, node, action = action.name(), "changed");
        }
        unless_outdated(outcome).with_context(|| format!("cannot {} {name}", action.name()))?;
        written.push(Written::Reservation { name, replaced: Some(reservation.version.clone()) });
        Ok(())
    }

    async fn reserve(&self, new: &NewReservation) -> anyhow::Result<Written> {
        let template = self.template.with_context(|| format!("podtemplate/{NAME} is missing"))?;
        let created =
            call(self.own_pods().create(&PostParams::default(), &new.pod(template))).await;
        let name = created.context("cannot create a reservation")?.name_any();
        tracing::info!(reservation = name, resource = new.resource, node = new.node, "created");
        Ok(Written::Reservation { name, replaced: None })
    }

    /// A Node's `status` takes annotations too, so this needs no right to change its spec.
    async fn hold(
        &self,
        node: &objects::Node,
        holds: Option<&NodeHolds>,
    ) -> anyhow::Result<Written> {
        let text = holds.map(|holds| json!(holds).to_string());
        let patch = Patch::Merge(json!({"metadata": {"annotations": {HOLDS: text}}}));
        let nodes = Api::<Node>::all(self.client.clone());
        let outcome = call(nodes.patch_status(&node.name, &PatchParams::default(), &patch)).await;
        unless_outdated(outcome.map(drop)).context("cannot write a node's holds")?;
        tracing::info!(node = node.name.as_str(), holds = text, "changed the holds");
        Ok(Written::Holds(node.name.clone(), node.holds.clone()))
    }

    fn own_pods(&self) -> Api<Pod> {
        Api::default_namespaced(self.client.clone())
    }
}

async fn mark(pods: &Api<Pod>, reservation: &Reservation, value: Value) -> Result<(), ApiError> {
    merge_patch(pods, &reservation.name, json!({"metadata": {"annotations": {RELEASED: value}}}))
        .await
}

pub(super) fn unless_outdated(outcome: Result<(), ApiError>) -> Result<(), ApiError> {
    outcome
        .or_else(|error| if matches!(error.code(), Some(404 | 409)) { Ok(()) } else { Err(error) })
}
