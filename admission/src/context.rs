//! The inputs of one admission, and the questions that several steps ask about them.

use std::collections::BTreeSet;

use shardgate_core::config::{
    AdmissionMode, ClassChoice, Config, Mode, Namespace, Naming, Rule, Rules, Slicing,
};
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::hami;
use shardgate_core::node::InjectionReport;
use shardgate_core::pod::MIRROR;
use shardgate_core::resource::Kind;
use shardgate_core::vendor::Vendor;

use crate::cluster::{Cluster, NodeKind, NodeSummary, UncoveredLimit};
use crate::parse;
use crate::pod::{HostVolumes, ReviewedPod};
use crate::request::Resource;

pub struct Context<'a> {
    pub(crate) config: &'a Config,
    /// The rules that apply in the pod's namespace.
    pub(crate) rules: &'a Rules,
    pub(crate) cluster: &'a Cluster,
    pub(crate) namespace: &'a str,
    pub(crate) pod: &'a ReviewedPod,
    pub(crate) host_volumes: HostVolumes<'a>,
    /// Whether the pod exists already, so that the scheduler may have set its `nodeName`.
    pub(crate) is_stored: bool,
    /// The UID of the API server's request. It is empty where there is none.
    pub(crate) review: &'a str,
}

impl<'a> Context<'a> {
    /// Returns `None` for a pod that admission leaves alone.
    pub fn new(
        config: &'a Config,
        cluster: &'a Cluster,
        namespace: Namespace<'a>,
        pod: &'a ReviewedPod,
    ) -> Option<Self> {
        // The kubelet runs a mirror pod from its static manifest, so a patch would have no effect.
        if pod.annotation(MIRROR).is_some() {
            return None;
        }
        let rules = config.admission.rules_in(namespace)?;
        let host_volumes = pod.host_volumes();
        Some(Self {
            config,
            rules,
            cluster,
            namespace: namespace.name,
            pod,
            host_volumes,
            is_stored: false,
            review: "",
        })
    }

    pub fn in_review(self, uid: &'a str) -> Self {
        Self { review: uid, ..self }
    }

    pub fn is_audited(&self) -> bool {
        self.rules.mode == AdmissionMode::Audit
    }

    /// Whether the pod asks for an accelerator as it stands, in a way that is valid or not.
    pub fn asks_for_devices(&self) -> bool {
        self.requested_families().next().is_some()
            || parse::lists_devices(self.pod)
            || self.pod.templates().any(|name| name.starts_with(CLAIM_PREFIX))
    }

    pub(crate) fn requested_families(&self) -> impl Iterator<Item = &'a str> {
        let amounts = self.pod.containers().flat_map(|container| container.spec.amounts());
        amounts.filter(|(_, amount)| !amount.is_zero()).filter_map(|(name, _)| self.family_of(name))
    }

    /// Whether a resource is any concern of ours.
    pub(crate) fn reads(&self, name: &str) -> bool {
        self.family_of(name).is_some()
            || hami::vendor_of(name).is_some()
            || name == hami::PRIORITY
            || self.rules.rewrite.iter().any(|(from, to)| from == name || to == name)
    }

    /// Says what a name means. A rule's `resource` can give it another meaning than its usual one.
    pub(crate) fn resource(&self, name: &'a str, count: u64) -> Resource<'a> {
        let vendor = Vendor::of_resource(name);
        let rule = self.config.devices.iter().find(|rule| rule.resource.as_deref() == Some(name));
        let kind = vendor.and_then(|vendor| match rule.map(|rule| &rule.mode) {
            Some(Mode::Whole) => Some(Kind::Whole),
            Some(_) => Some(Kind::Shared),
            None => Kind::of(vendor.profile().base, name),
        });
        Resource { name: name.to_owned(), count, vendor, kind }
    }

    /// The base name of a resource's family, or `None` if the resource is not an accelerator.
    pub(crate) fn family_of(&self, resource: &str) -> Option<&'a str> {
        self.rules.runtime_class.family_of(resource)
    }

    /// The vendor whose devices a resource stands for. Another plugin may serve them under a name of
    /// its own, which counts if it is HAMi's, or if `runtimeClass.map` gives it that vendor's class.
    pub(crate) fn vendor_behind(&self, resource: &str) -> Option<Vendor> {
        Vendor::of_resource(resource).or_else(|| hami::vendor_of_count(resource)).or_else(|| {
            let choice = self.rules.runtime_class.choice_for(self.family_of(resource)?);
            let ClassChoice::Mapped(class) = choice else { return None };
            Vendor::ALL.iter().copied().find(|vendor| vendor.profile().runtime_class == Some(class))
        })
    }

    /// The rules that can match a device of this vendor.
    pub(crate) fn rules_of(&self, vendor: Vendor) -> impl Iterator<Item = &'a Rule> + use<'a> {
        let rules = self.config.devices.iter();
        rules.filter(move |rule| rule.matcher.vendor.is_none_or(|only| only == vendor))
    }

    /// The rules that give each device a resource of its own, such as `nvidia.com/gpu0`.
    pub(crate) fn per_device_rules(&self, vendor: Vendor) -> impl Iterator<Item = &'a Rule> {
        self.rules_of(vendor).filter(|rule| {
            matches!(rule.mode, Mode::Shared { naming: Naming::PerDevice | Naming::Both, .. })
        })
    }

    /// Whether some `scheduled` rule slices its chips in this way.
    pub(crate) fn slices_vnpus(&self, slicing: Slicing) -> bool {
        self.config.devices.iter().any(|rule| match &rule.mode {
            Mode::Scheduled { scheduler, .. } => scheduler.slicing == slicing,
            _ => false,
        })
    }

    /// Whether the pod's requests of this vendor can become claims.
    pub(crate) fn can_claim(&self, vendor: Vendor) -> bool {
        self.config.is_dynamic_for(vendor) && !self.is_for_hami_scheduler()
    }

    /// Where HAMi itself runs, its webhook has sent the pod to its scheduler. Its chart puts the
    /// name of the release in front.
    pub(crate) fn is_for_hami_scheduler(&self) -> bool {
        let name = self.pod.spec.scheduler_name.as_deref().unwrap_or_default();
        name.split(['-', '.']).any(|word| word == "hami")
    }

    /// Returns `None` unless the Nodes have been listed.
    pub(crate) fn nodes(&self) -> Option<&'a NodeSummary> {
        self.cluster.nodes.summary()
    }

    pub(crate) fn node_kinds(&self) -> impl Iterator<Item = &'a NodeKind> + Clone + use<'a> {
        self.nodes().into_iter().flat_map(|nodes| &nodes.kinds)
    }

    /// What our plugin has reported, once for each kind of node.
    pub(crate) fn reports(&self) -> impl Iterator<Item = &'a InjectionReport> + Clone + use<'a> {
        self.node_kinds().filter_map(|kind| kind.injection.as_ref())
    }

    /// Whether some node has a healthy shard of this resource.
    pub(crate) fn is_allocatable(&self, name: &str) -> bool {
        self.nodes().is_some_and(|nodes| nodes.allocatable.contains(name))
    }

    /// The sizes of a vendor's dynamic devices that can be sliced. Absent if no node has such a
    /// device, not even one that is served whole.
    pub(crate) fn dynamic_sizes(&self, vendor: Vendor) -> Option<BTreeSet<u64>> {
        let sets = self.reports().filter_map(|report| report.dynamic_mib.get(&vendor));
        sets.cloned().reduce(|all, more| &all | &more)
    }

    /// The same for the devices that can be reserved now. Their health changes, so this
    /// only chooses between a claim and another mode, and never shapes a claim.
    pub(crate) fn published_sizes(&self, vendor: Vendor) -> Option<BTreeSet<u64>> {
        let published =
            self.reports().map(|it| it.published_mib.as_ref().unwrap_or(&it.dynamic_mib));
        published.filter_map(|sizes| sizes.get(&vendor)).cloned().reduce(|all, more| &all | &more)
    }

    /// A limit of the namespace that a claim on this vendor's devices would get round.
    pub(crate) fn uncovered_limit(&self, vendor: Vendor) -> Option<UncoveredLimit<'a>> {
        let limits = self.cluster.quotas.uncovered(self.config, self.namespace);
        limits.into_iter().find(|limit| limit.vendor == vendor)
    }

    /// The node that the pod's author has named.
    pub(crate) fn named_node(&self) -> Option<&'a str> {
        let name = self.pod.spec.node_name.as_deref()?;
        (!self.is_stored && !name.is_empty()).then_some(name)
    }

    /// Whether a request for this resource will get a device. A pod that names its node skips the
    /// scheduler, and if that node lacks the resource, the kubelet ignores the request.
    pub(crate) fn is_served(&self, resource: &Resource<'_>) -> bool {
        match (self.named_node(), self.nodes()) {
            (Some(node), Some(nodes)) => {
                nodes.by_node.get(node).is_some_and(|it| it.lists(&resource.name))
            }
            _ => true,
        }
    }
}
