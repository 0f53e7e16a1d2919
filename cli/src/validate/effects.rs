//! What a new configuration would change on each node. This does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use shardgate_core::config::{Candidate, Config, Mode, Naming, Policy, Rule, Size};
use shardgate_core::status::{DeviceStatus, PluginStatus};
use shardgate_core::text::{count, quoted, some_of};

use crate::install::ServerPod;

pub(super) type NodeLabels = BTreeMap<String, String>;

#[derive(Debug, Serialize)]
pub(super) struct Effect {
    pub(super) level: EffectKind,
    pub(super) message: String,
    /// Empty if the effect is on the whole cluster.
    pub(super) nodes: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum EffectKind {
    /// The node would reject the whole edit.
    Rejected,
    Unknown,
    /// A rule that names devices matches none.
    Unused,
    Change,
}

/// `labels` has each Node's labels. Nodes on which the same would happen share one effect.
pub(super) fn effects(
    old: &Config,
    new: &Config,
    labels: &BTreeMap<String, NodeLabels>,
    plugins: &[ServerPod<PluginStatus>],
) -> Vec<Effect> {
    let mut all = BTreeMap::<(EffectKind, String), BTreeSet<String>>::new();
    for (differs, message) in [
        (old.admission != new.admission, "new pods get other `admission` rules"),
        (old.node != new.node, "every plugin gets other `node` settings"),
    ] {
        if differs {
            all.insert((EffectKind::Change, message.to_owned()), BTreeSet::new());
        }
    }
    for ServerPod { node, status, .. } in plugins {
        let effects = match status {
            Ok(status) => on_node(old, new, labels.get(node).unwrap_or(&NodeLabels::new()), status),
            Err(error) => vec![(EffectKind::Unknown, error.cause.clone())],
        };
        for effect in effects {
            all.entry(effect).or_default().insert(node.clone());
        }
    }
    let statuses =
        plugins.iter().map(|pod| Some((labels.get(&pod.node), pod.status.as_ref().ok()?)));
    // A node that does not answer may have the device.
    for message in statuses.collect::<Option<Vec<_>>>().iter().flat_map(|all| unused(new, all)) {
        all.insert((EffectKind::Unused, message), BTreeSet::new());
    }
    all.into_iter().map(|((level, message), nodes)| Effect { level, message, nodes }).collect()
}

/// Says of each rule that names devices, and matches none, what there is.
fn unused(config: &Config, nodes: &[(Option<&NodeLabels>, &PluginStatus)]) -> Vec<String> {
    let none = NodeLabels::new();
    let devices = Vec::from_iter(nodes.iter().flat_map(|(labels, plugin)| {
        let labels = labels.unwrap_or(&none);
        plugin.devices.iter().filter_map(|device| candidate(labels, &plugin.devices, device))
    }));
    let models = some_of(&BTreeSet::from_iter(devices.iter().map(|it| quoted(it.model))));
    let is_unused = |rule: &&Rule| {
        rule.matcher.names_devices() && !devices.iter().any(|it| rule.matcher.matches(it))
    };
    let say = |rule: &Rule| {
        format!("the rule at line {} matches no device; the models are: {models}", rule.line)
    };
    config.devices.iter().filter(is_unused).map(say).collect()
}

fn on_node(
    old: &Config,
    new: &Config,
    labels: &NodeLabels,
    plugin: &PluginStatus,
) -> Vec<(EffectKind, String)> {
    let mut changes = BTreeMap::<_, usize>::new();
    for device in &plugin.devices {
        let Some(candidate) = candidate(labels, &plugin.devices, device) else { continue };
        let (before, after) = (old.rule_for(&candidate), new.rule_for(&candidate));
        if let Some(mistake) = too_large(&after, device) {
            return vec![(EffectKind::Rejected, mistake)];
        }
        let before = describe(&before);
        let after = describe(&after);
        if before != after {
            *changes
                .entry((&device.vendor, format!("from {{{before}}} to {{{after}}}")))
                .or_default() += 1;
        }
    }
    let mut effects = Vec::new();
    for ((vendor, change), devices) in changes {
        let devices = count(devices, &format!("{vendor} device"));
        effects.push((EffectKind::Change, format!("{devices} {change}")));
    }
    if plugin.config_error.is_some() {
        let message = "the plugin has rejected the present configuration, so more may change";
        effects.push((EffectKind::Unknown, message.to_owned()));
    }
    effects
}

/// Returns `None` for a vendor that only a later release knows.
fn candidate<'a>(
    node_labels: &'a NodeLabels,
    all: &[DeviceStatus],
    device: &'a DeviceStatus,
) -> Option<Candidate<'a>> {
    let has_discrete = all.iter().any(|other| other.vendor == device.vendor && !other.integrated);
    Some(Candidate {
        vendor: device.known_vendor()?,
        index: device.index,
        uuid: &device.uuid,
        model: &device.model,
        mig: device.mig,
        is_secondary: device.integrated && has_discrete,
        node_labels,
    })
}

fn too_large(rule: &Rule, device: &DeviceStatus) -> Option<String> {
    let Mode::Sliced { slices, .. } = &rule.mode else { return None };
    // The edit itself may change how much memory an integrated device has.
    if device.integrated || device.mig {
        return None;
    }
    let memory = device.memory_mib?;
    let name = format!("{} device {}", device.vendor, device.index);
    let cause = Size::check_fit(slices, memory, &name).err()?;
    Some(format!("the rule at line {} would be rejected: {cause}", rule.line))
}

/// The rule's keys as the file spells them, without its `match` and most defaults.
fn describe(Rule { mode, resource, policy, .. }: &Rule) -> String {
    let mut keys = vec![format!("mode: {}", mode.name())];
    match mode {
        Mode::Whole | Mode::Hidden => {}
        Mode::Shared { shards, .. } => keys.push(format!("shards: {shards}")),
        Mode::Sliced { slices, .. } => {
            let sizes = Vec::from_iter(slices.iter().map(Size::to_string));
            keys.push(format!("slices: [{}]", sizes.join(", ")));
        }
        Mode::Partitioned { templates, .. } if templates.is_empty() => {}
        Mode::Partitioned { templates, .. } => {
            keys.push(format!("partitions: [{}]", templates.join(", ")))
        }
        Mode::Dynamic { holders, .. } => keys.push(format!("shards: {holders}")),
        Mode::Scheduled { shards, scheduler, .. } => {
            let name = &scheduler.name;
            let slicing = scheduler.slicing;
            keys.push(format!("shards: {shards}, scheduler: {{name: {name}, slicing: {slicing}}}"));
        }
    }
    if let Mode::Shared { naming, .. } | Mode::Partitioned { naming, .. } = mode {
        keys.extend(unless(Naming::default(), "naming", *naming));
    }
    if let Some(enforcer) = mode.enforcer() {
        keys.extend(enforcer.library.iter().map(|path| format!("enforcer.library: {path}")));
        keys.extend(unless(true, "enforcer.required", enforcer.required));
        keys.extend(unless(Default::default(), "enforcer.policy", enforcer.policy));
    }
    let usual = Policy::default();
    keys.extend(resource.iter().map(|name| format!("resource: {name}")));
    keys.extend(unless(usual.allocation, "allocation", policy.allocation));
    keys.extend(unless(usual.placement, "placement", policy.placement));
    keys.extend(unless(usual.same_device, "sameDevice", policy.same_device));
    keys.join(", ")
}

fn unless<T: PartialEq + std::fmt::Display>(default: T, key: &str, value: T) -> Option<String> {
    (value != default).then(|| format!("{key}: {value}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Nodes a and b have two large GPUs each, and c has a small one. Only a is in the pool.
    fn report(old: &str, new: &str) -> Vec<String> {
        let plugin = |(node, sizes): (&str, &[u64])| {
            let device = |(index, mib)| json!({"vendor": "nvidia", "index": index, "model": "Tesla T4", "memoryMib": mib});
            let devices = Vec::from_iter(sizes.iter().enumerate().map(device));
            let status = Ok(serde_json::from_value(json!({"devices": devices})).unwrap());
            ServerPod { name: String::new(), node: node.into(), status }
        };
        let plugins = [("a", &[81559; 2][..]), ("b", &[81559; 2]), ("c", &[23034])].map(plugin);
        let labels = [("a".into(), [("pool".into(), "x".into())].into())].into();
        let [old, new] = [old, new].map(|text| Config::parse(text.as_bytes()).unwrap());
        let line = |it: &Effect| format!("{:?} {:?} {}", it.level, it.nodes, it.message);
        effects(&old, &new, &labels, &plugins).iter().map(line).collect()
    }

    #[test]
    fn names_the_nodes_that_change_and_no_others() {
        assert_eq!(report("", "\n\ndevices: [{shards: 10}]"), [""; 0]);
        assert_eq!(
            report("", "devices: [{match: {nodeLabels: {pool: x}}, mode: whole, placement: pack}]"),
            [
                r#"Change {"a"} 2 nvidia devices from {mode: shared, shards: 10} to {mode: whole, placement: pack}"#
            ]
        );
        for edit in ["node: {xids: {ignore: [1]}}", "node: {overrun: evict}"] {
            assert_eq!(report("", edit), ["Change {} every plugin gets other `node` settings"]);
        }
        assert_eq!(
            report("admission: {exemptNamespaces: [a]}", ""),
            ["Change {} new pods get other `admission` rules"]
        );
    }

    #[test]
    fn a_rule_that_matches_no_device_is_named() {
        let edit =
            "devices:\n- {match: {index: 1}, shards: 10}\n- {match: {model: H200}, mode: whole}";
        assert_eq!(
            report("", edit),
            [r#"Unused {} the rule at line 3 matches no device; the models are: "Tesla T4""#]
        );
    }

    #[test]
    fn a_node_whose_device_is_too_small_rejects_the_edit() {
        let edit =
            "slices: {big: {memory: 30Gi, cores: 50%}}\ndevices: [{mode: sliced, slices: [big]}]";
        let [rejected, changed] = &report("", edit)[..] else { panic!() };
        assert!(rejected.starts_with(r#"Rejected {"c"} the rule at line 2"#), "{rejected}");
        assert!(rejected.contains("30720 MiB, and nvidia device 0 has 23034"), "{rejected}");
        assert!(changed.starts_with(r#"Change {"a", "b"} 2 nvidia devices"#), "{changed}");
    }
}
