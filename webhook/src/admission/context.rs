//! The inputs of one admission, and the questions that several mutations ask about them.

use std::collections::BTreeSet;

use serde_json::Value;
use shardgate_core::config::{
    Allocation, ClassChoice, Config, DeviceNames, Mode, Namespace, Naming, Rule, Rules, Size,
    Slicing,
};
use shardgate_core::hami;
use shardgate_core::node::{InjectionReport, NvidiaNames, QUALIFIER};
use shardgate_core::resource::{Kind, VNPU_CORES, VNPU_MEMORY, VNPU_NUMBER};
use shardgate_core::vendor::{InjectionMethod, Vendor};

use crate::cluster::{Cluster, NodeSummary};
use crate::pod::{HostVolumes, Pod};

pub(crate) struct Context<'a> {
    pub(crate) config: &'a Config,
    /// The rules that apply in the pod's namespace.
    pub(crate) rules: &'a Rules,
    pub(crate) cluster: &'a Cluster,
    pub(crate) namespace: &'a str,
    pub(crate) pod: &'a Pod,
    pub(crate) host_volumes: HostVolumes<'a>,
}

impl<'a> Context<'a> {
    /// Returns `None` for a pod that admission leaves alone.
    pub(crate) fn new(
        config: &'a Config,
        cluster: &'a Cluster,
        namespace: Namespace<'a>,
        pod: &'a Pod,
    ) -> Option<Self> {
        // The kubelet runs a mirror pod from its static manifest, so a patch would have no effect.
        let is_mirror = pod.annotation("kubernetes.io/config.mirror").is_some();
        let rules = config.admission.rules_in(namespace).filter(|_| !is_mirror)?;
        let (namespace, host_volumes) = (namespace.name, pod.host_volumes());
        Some(Self { config, rules, cluster, namespace, pod, host_volumes })
    }

    /// Returns `None` unless the Nodes have been listed.
    pub(crate) fn nodes(&self) -> Option<&'a NodeSummary> {
        self.cluster.nodes.summary()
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

    /// Whether a name only says how much of a device is meant. Alone, it gets a container nothing.
    pub(crate) fn is_amount(&self, resource: &str) -> bool {
        let kind = Vendor::of_resource(resource).and_then(|vendor| self.kind_of(vendor, resource));
        matches!(kind, Some(Kind::Need(_) | Kind::AnyPartition(_)))
            || [VNPU_CORES, VNPU_MEMORY].contains(&resource)
    }

    /// The rule that serves its devices under this name, by its `resource` key.
    pub(crate) fn rule_named(&self, resource: &str) -> Option<&'a Rule> {
        self.config.devices.iter().find(|rule| rule.resource.as_deref() == Some(resource))
    }

    /// What a name of this vendor asks for. A rule can give a name another meaning than its usual one.
    pub(crate) fn kind_of<'n>(&self, vendor: Vendor, resource: &'n str) -> Option<Kind<'n>> {
        match self.rule_named(resource).map(|rule| &rule.mode) {
            Some(Mode::Whole) => Some(Kind::Whole),
            Some(_) => Some(Kind::Shared),
            None => Kind::of(vendor.profile().base, resource),
        }
    }

    pub(crate) fn size_named(&self, vendor: Vendor, name: &str) -> Option<&'a Size> {
        self.rules_of(vendor).find_map(|rule| match &rule.mode {
            Mode::Sliced { slices, .. } => slices.iter().find(|size| size.name == name),
            _ => None,
        })
    }

    /// Whether some `scheduled` rule slices its chips in this way.
    pub(crate) fn slices_vnpus(&self, slicing: Slicing) -> bool {
        self.config.devices.iter().any(|rule| {
            matches!(&rule.mode, Mode::Scheduled { scheduler, .. } if scheduler.slicing == slicing)
        })
    }

    /// The sizes of a vendor's dynamic devices that can be sliced. Absent if no node has such a
    /// device, not even one that is served whole.
    pub(crate) fn dynamic_sizes(&self, vendor: Vendor) -> Option<BTreeSet<u64>> {
        let sets = self.nodes()?.reports().filter_map(|report| report.dynamic_mib.get(&vendor));
        sets.cloned().reduce(|all, more| &all | &more)
    }

    /// The `devices` of a hand-written template in the pod's namespace.
    pub(crate) fn written_template(&self, name: &str) -> Option<&'a Value> {
        self.nodes()?.templates.get(name)
    }

    /// Where HAMi itself runs, its webhook has sent the pod to its scheduler.
    pub(crate) fn is_for_hami_scheduler(&self) -> bool {
        self.pod.spec.scheduler_name.as_deref().is_some_and(|name| name.contains("hami"))
    }

    /// The rules that can match a device of this vendor.
    pub(crate) fn rules_of(&self, vendor: Vendor) -> impl Iterator<Item = &'a Rule> + use<'a> {
        self.config.devices.iter().filter(move |it| it.matcher.vendor.is_none_or(|it| it == vendor))
    }

    /// The rules that give each device a resource of its own, such as `nvidia.com/gpu0`.
    pub(crate) fn per_device_rules(&self, vendor: Vendor) -> impl Iterator<Item = &'a Rule> {
        self.rules_of(vendor).filter(|rule| {
            matches!(rule.mode, Mode::Shared { naming: Naming::PerDevice | Naming::Both, .. })
        })
    }

    /// Whether the rules could inject this vendor's devices by a variable. This is for nodes that
    /// have not reported how they inject.
    pub(crate) fn may_use_variable(&self, vendor: Vendor, is_per_device: bool) -> bool {
        let rules = match is_per_device {
            true => Vec::from_iter(self.per_device_rules(vendor)),
            false => Vec::from_iter(self.rules_of(vendor).filter(|it| it.mode != Mode::Hidden)),
        };
        let is_env = |allocation: Allocation| {
            allocation.explicit().unwrap_or(vendor.profile().fallback) == InjectionMethod::Env
        };
        if rules.is_empty() {
            is_env(Allocation::Auto)
        } else {
            rules.iter().any(|rule| is_env(rule.policy.allocation))
        }
    }

    /// Whether this resource counts devices. `nvidia.com/gpu.shared` does, whereas
    /// `nvidia.com/gpu.sliced.memory-mib` only says how much of a device is meant.
    pub(crate) fn counts_devices(&self, resource: &str) -> bool {
        let Some(vendor) = Vendor::of_resource(resource) else { return false };
        match Kind::of(vendor.profile().base, resource) {
            Some(kind) => !matches!(kind, Kind::Need(_) | Kind::AnyPartition(_)),
            None => resource == VNPU_NUMBER || self.rule_named(resource).is_some(),
        }
    }

    /// Whether a request for this resource will get a device. A pod that names its node skips the
    /// scheduler, and if that node lacks the resource, the kubelet ignores the request.
    pub(crate) fn is_served(&self, resource: &str) -> bool {
        let Some((name, nodes)) = self.pod.spec.node_name.as_ref().zip(self.nodes()) else {
            return true;
        };
        nodes.by_node.get(name).is_some_and(|node| node.resources.iter().any(|it| it == resource))
    }

    /// Writes `list`, such as `0,1` or `all`, as the runtimes of the reporting nodes expect it.
    /// NVIDIA's runtime in mode `cdi` needs [`QUALIFIER`] in front of each name.
    pub(crate) fn spell_devices<'r>(
        &self,
        vendor: Vendor,
        reports: impl Iterator<Item = &'r InjectionReport>,
        list: &str,
    ) -> Result<String, String> {
        const MIXED: &str = "NVIDIA's runtime is in mode cdi on some nodes and not on others, so \
            no one value suits all; an administrator can set `admission.deviceNames`";
        let expected = Vec::from_iter(reports.filter_map(|report| report.nvidia_names));
        let prefix = match self.config.admission.device_names() {
            _ if vendor != Vendor::Nvidia => "",
            DeviceNames::Plain => "",
            DeviceNames::Auto if !expected.contains(&NvidiaNames::Qualified) => "",
            DeviceNames::Auto if expected.contains(&NvidiaNames::Plain) => {
                return Err(MIXED.to_owned());
            }
            DeviceNames::Auto | DeviceNames::Qualified => QUALIFIER,
        };
        Ok(Vec::from_iter(list.split(',').map(|name| format!("{prefix}{name}"))).join(","))
    }
}
