//! Hard partitions: the MIG instances that exist, and the vNPUs that Ascend's runtime makes.

use shardgate_core::config::{Allocation, Naming, Policy, Rule};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::{Partitions, templates};
use shardgate_core::{resource, shard};

use crate::model::Obstacle::Withheld;
use crate::model::{Device, MigInstance, Obstacle, Shard, ShardKind};

pub(super) fn cut(
    device: &Device,
    rule: &Rule,
    names: &[String],
    naming: Naming,
) -> Result<Vec<Shard>, Obstacle> {
    match device.vendor.profile().partitions {
        Some(Partitions::Mig) if names.is_empty() => instances(device, rule, naming),
        Some(Partitions::Templates) if !names.is_empty() => vnpus(device, rule, names),
        _ if rule.names_mode => Err(Obstacle::mistake(
            format!("{device} cannot be partitioned like this"),
            "add a `vendor` to the rule's `match`",
        )),
        _ => Err(Withheld(Problem::new(
            Code::MigOn,
            "it is in a MIG mode that we cannot inject",
            "turn MIG off",
        ))),
    }
}

fn instances(device: &Device, rule: &Rule, naming: Naming) -> Result<Vec<Shard>, Obstacle> {
    let base = device.vendor.profile().base;
    let shard = |MigInstance { uuid, profile, .. }: &MigInstance| {
        let profile = format!("mig-{}", profile.replace('+', "."));
        let resource = match base.split_once('/') {
            Some((domain, _)) if naming == Naming::Vendor => format!("{domain}/{profile}"),
            _ => resource::partitioned(base, &profile),
        };
        resource::validate(&resource)
            .map_err(|cause| Withheld(Problem::usual(Code::Unreadable, cause)))?;
        // Drivers before 470 name an instance by a path, which is too long for an ID.
        let id = if shard::is_device_name(uuid) {
            shard::id(uuid, 1)
        } else {
            shard::cut_id(&device.name(), 1, uuid)
        };
        Ok(Shard::new(id, resource, ShardKind::Mig(uuid.clone()), rule.policy))
    };
    match device.mig.as_deref() {
        None => {
            Err(Withheld(Problem::new(Code::MigOff, "MIG is off", "turn it on with nvidia-smi")))
        }
        Some([]) => Err(Withheld(Problem::new(
            Code::MigEmpty,
            "it has no MIG instances",
            "create them with nvidia-smi",
        ))),
        Some(instances) => instances.iter().map(shard).collect(),
    }
}

/// The policy of a rule whose vNPUs Ascend's runtime makes.
pub(super) fn by_runtime(policy: Policy) -> Result<Policy, Obstacle> {
    match policy.allocation {
        Allocation::Auto | Allocation::Env => Ok(Policy { allocation: Allocation::Env, ..policy }),
        _ => Err(Obstacle::mistake(
            "only Ascend's container runtime can make a vNPU",
            "use `allocation: env`",
        )),
    }
}

fn vnpus(device: &Device, rule: &Rule, names: &[String]) -> Result<Vec<Shard>, Obstacle> {
    let policy = by_runtime(rule.policy)?;
    if names != [templates::FULL] {
        fit(device, names)?;
    }
    let shard = |(number, name): (u16, &String)| {
        let resource = resource::partitioned(device.vendor.profile().base, name);
        let id = shard::cut_id(&device.name(), number, name);
        Shard::new(id, resource, ShardKind::Template(name.clone()), policy)
    };
    Ok((1..).zip(names).map(shard).collect())
}

fn fit(device: &Device, names: &[String]) -> Result<(), Obstacle> {
    let model = &device.model;
    let chip = templates::chip(model).ok_or(Obstacle::mistake(
        format!("no templates are known for {device}, a {model}"),
        "use `mode: sliced`",
    ))?;
    let needs = |name: &String| match chip.templates.iter().find(|template| template.0 == name) {
        Some((_, cores, cpus)) => Ok([*cores, *cpus]),
        None if name == templates::FULL => Ok([chip.ai_cores, chip.ai_cpus]),
        None => {
            let choices =
                Vec::from_iter(chip.templates.iter().map(|template| template.0)).join(", ");
            Err(Obstacle::mistake(
                format!("{device}, a {model}, has no template {name}"),
                format!("use one of: {choices}"),
            ))
        }
    };
    let needs: Vec<[u32; 2]> = names.iter().map(needs).collect::<Result<_, _>>()?;
    for (column, (what, has)) in
        [("AI cores", chip.ai_cores), ("AI CPUs", chip.ai_cpus)].into_iter().enumerate()
    {
        let total: u32 = needs.iter().map(|need| need[column]).sum();
        if total > has {
            return Err(Obstacle::mistake(
                format!("the partitions take {total} {what}, and {device} has {has}"),
                "remove one",
            ));
        }
    }
    Ok(())
}
