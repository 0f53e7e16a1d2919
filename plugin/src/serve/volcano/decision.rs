//! Reads the scheduler's decision from a pod's annotations. The pod's author can write them too, so
//! every value is checked against the chip and the container's own limits.
//!
//! Nothing here does I/O.

use anyhow::{Context as _, bail, ensure};
use shardgate_core::config::{Scheduling, Slicing};
use shardgate_core::quantity;
use shardgate_core::resource::{VNPU_CORES, VNPU_MEMORY, VNPU_NUMBER};
use shardgate_core::text::quoted;
use shardgate_core::vendor::templates;
use shardgate_k8s::objects::{Container, Pod};

use crate::model::{Device, Enforcement, Quota, ShardKind, Vnpu};
use crate::observe::cluster::pods::{self, annotation};

pub(crate) const TO_ALLOCATE: &str = "huawei.com/vnpu-devices-to-allocate";
pub(crate) const POLICY: &str = "huawei.com/vnpu-soft-scheduler-policy";

/// The part of the decision that is for one container.
pub(crate) struct VolcanoDecision<'a> {
    pub(crate) container: &'a Container,
    pub(crate) entries: Vec<AssignedChip<'a>>,
    /// The annotation without this part.
    pub(crate) rest: String,
    pub(crate) is_last: bool,
    policy: Scheduling,
}

pub(crate) struct AssignedChip<'a> {
    pub(crate) physical_id: u32,
    die: &'a str,
    memory_mib: u64,
    cores: u8,
    virtual_id: u16,
    template: &'a str,
}

/// The first part that is left, since the kubelet allocates for a pod's containers in order.
pub(crate) fn next(pod: &Pod) -> anyhow::Result<VolcanoDecision<'_>> {
    let spec = &pod.spec;
    let early = spec.init_containers.iter().find(|it| limit(it, VNPU_NUMBER).is_some());
    ensure!(
        early.is_none(),
        "the scheduler assigns nothing to init containers; move {VNPU_NUMBER} to a container"
    );
    let text = annotation(pod, TO_ALLOCATE).with_context(|| format!("it has no {TO_ALLOCATE}"))?;
    let mut groups = Vec::from_iter(text.split(';'));
    // A container with only a memory limit has an empty group, or under some schedulers none.
    let asking = |names: &[&str]| {
        let asks = |container: &&Container| names.iter().any(|it| limit(container, it).is_some());
        Vec::from_iter(spec.containers.iter().filter(asks))
    };
    let readings = [asking(&[VNPU_NUMBER]), asking(&[VNPU_NUMBER, VNPU_MEMORY])];
    let filled =
        groups.iter().rposition(|group| !group.trim().is_empty()).map_or(0, |last| last + 1);
    let with_length = |length| readings.iter().find(|containers| containers.len() == length);
    let reading = if filled > 0 { with_length(groups.len()).or(with_length(filled)) } else { None };
    let Some(containers) = reading else {
        bail!("{TO_ALLOCATE} has nothing left, or not one group for each container");
    };
    let parts = containers.iter().copied().zip(groups.clone());
    let mut open = parts.enumerate().filter(|(_, (container, group))| {
        limit(container, VNPU_NUMBER).is_some() && !group.trim().is_empty()
    });
    let (position, (container, group)) = open
        .next()
        .with_context(|| format!("{TO_ALLOCATE} has nothing left for this container"))?;
    let entries = group
        .split(':')
        .filter(|it| !it.is_empty())
        .map(AssignedChip::parse)
        .collect::<Result<_, _>>()?;
    groups[position] = "";
    let policy =
        annotation(pod, POLICY).and_then(|name| Scheduling::try_from(name.to_owned()).ok());
    let rest = groups.join(";");
    let is_last = open.next().is_none();
    Ok(VolcanoDecision { container, entries, rest, is_last, policy: policy.unwrap_or_default() })
}

pub(crate) fn asks_for_vnpus(pod: &Pod) -> bool {
    pods::containers(pod).any(|container| limit(container, VNPU_NUMBER).is_some())
}

impl VolcanoDecision<'_> {
    /// Checks an entry against its chip, and converts it to the slice or template that it
    /// describes.
    pub(crate) fn shard_kind(
        &self,
        entry: &AssignedChip<'_>,
        chip: &Device,
        terms: &Vnpu,
    ) -> anyhow::Result<ShardKind> {
        let AssignedChip { die, memory_mib, cores, virtual_id, .. } = *entry;
        ensure!(
            die.eq_ignore_ascii_case(&chip.compact_uuid()),
            "{chip} does not have the die {}",
            quoted(die)
        );
        let total = chip.memory_mib.unwrap_or_default();
        ensure!(
            memory_mib <= total && cores <= 100,
            "{memory_mib} MiB and {cores}% is beyond {chip}, which has {total} MiB"
        );
        let most_cores = limit(self.container, VNPU_CORES).unwrap_or(100.0);
        let most_mib = limit(self.container, VNPU_MEMORY).map_or(f64::MAX, |gib| gib * 1024.0);
        let most_percent = most_cores.min(100.0 * most_mib / total as f64);
        let is_full = memory_mib == total && cores == 100;
        let kind = match terms.slicing {
            Slicing::Hard => ShardKind::Template(entry.template(chip, is_full, most_percent)?),
            Slicing::Soft => {
                // To an enforcer, zero is no limit. Only hard slicing, which has a template, may
                // omit both.
                let has_cores = cores > 0 || self.policy == Scheduling::BestEffort;
                ensure!(
                    memory_mib > 0 && has_cores,
                    "a soft slice needs more than 0 MiB and 0% cores"
                );
                ensure!(
                    f64::from(cores) <= most_cores && memory_mib as f64 <= most_mib,
                    "{memory_mib} MiB and {cores}% is beyond the container's own limits"
                );
                let enforcement = match terms.library.clone() {
                    _ if is_full => Enforcement::WholeNpu,
                    Some(library) => {
                        Enforcement::Vcann { library, virtual_id, policy: self.policy }
                    }
                    None => Enforcement::None,
                };
                ShardKind::Slice(Quota { memory_mib, cores, enforcement })
            }
        };
        let is_whole =
            if let ShardKind::Template(name) = &kind { name == templates::FULL } else { is_full };
        ensure!(
            is_whole || self.entries.len() == 1,
            "a container with several chips must have each of them whole"
        );
        Ok(kind)
    }
}

impl<'a> AssignedChip<'a> {
    fn parse(text: &'a str) -> anyhow::Result<Self> {
        const FORMAT: &str = "physicalId,dieId,NPU,memoryMiB,corePercent,virtualId,template";
        let parse = || {
            let [id, die, "NPU", memory, cores, virtual_id, template] =
                Vec::from_iter(text.split(','))[..]
            else {
                return None;
            };
            let physical_id = id.parse().ok()?;
            let memory_mib = memory.parse().ok()?;
            let cores = cores.parse().ok()?;
            let virtual_id = virtual_id.parse().ok()?;
            Some(Self { physical_id, die, memory_mib, cores, virtual_id, template })
        };
        parse().with_context(|| format!("{} is not {FORMAT}", quoted(text)))
    }

    /// The scheduler rounds to a template, so the limit allows the smallest that covers it.
    fn template(&self, chip: &Device, is_full: bool, most_percent: f64) -> anyhow::Result<String> {
        let name =
            if self.template.is_empty() && is_full { templates::FULL } else { self.template };
        let Some(table) = templates::chip(&chip.model) else {
            ensure!(
                name == templates::FULL && most_percent >= 100.0,
                "no templates are known for {chip}, a {}",
                chip.model
            );
            return Ok(name.to_owned());
        };
        let partial = table.templates.iter().map(|(name, ai_cores, _)| (*name, *ai_cores));
        let sizes = partial.chain([(templates::FULL, table.ai_cores)]);
        let Some((_, ai_cores)) = sizes.clone().find(|it| it.0 == name) else {
            bail!("{chip}, a {}, has no template {}", chip.model, quoted(name));
        };
        let asked = f64::from(table.ai_cores) * most_percent / 100.0;
        let covering = sizes.map(|(_, size)| size).filter(|size| f64::from(*size) >= asked);
        let allowed = covering.min().unwrap_or(table.ai_cores);
        ensure!(ai_cores <= allowed, "the template {name} is beyond the container's own limits");
        Ok(name.to_owned())
    }
}

fn limit(container: &Container, resource: &str) -> Option<f64> {
    let quantity = container.resources.limits.as_ref()?.get(resource)?;
    quantity::parse(&quantity.0).filter(|amount| *amount > 0.0)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};
    use shardgate_core::vendor::Vendor;

    use super::*;

    #[test]
    fn all_of_the_memory_is_the_whole_chip_only_with_all_of_the_cores() {
        let chip = Device { memory_mib: Some(1024), ..Device::new(Vendor::Ascend, 4, "D4".into()) };
        let terms = Vnpu { slicing: Slicing::Soft, library: Some("/libvruntime.so".into()) };
        for (cores, is_whole) in [(0, false), (100, true)] {
            let assignment = format!("4,D4,NPU,1024,{cores},0,:");
            let pod = from_value(json!({
                "metadata": {"annotations": {TO_ALLOCATE: assignment, POLICY: "best-effort"}},
                "spec": {"containers": [{"name": "c", "resources": {"limits": {VNPU_NUMBER: "1"}}}]},
            }))
            .unwrap();
            let decision = next(&pod).unwrap();
            let kind = decision.shard_kind(&decision.entries[0], &chip, &terms).unwrap();
            let ShardKind::Slice(quota) = kind else { panic!("{kind:?}") };
            assert_eq!(quota.enforcement == Enforcement::WholeNpu, is_whole, "{cores}");
        }
    }
}
