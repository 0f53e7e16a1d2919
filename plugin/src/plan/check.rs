//! Finds the mistakes that show only with the devices at hand.

use std::collections::BTreeMap;

use prost::Message as _;
use shardgate_core::config::Config;
use shardgate_core::vendor::Vendor;
use shardgate_proto::ListAndWatchResponse;

use super::resource::list_entry;
use crate::inject::{Injector, Method};
use crate::model::{Layout, Missing, Obstacle, Shard, ShardKind};
use crate::relayout::Ledger;

/// Marks each layout that can never work, however long we wait.
pub(super) fn mark_mistakes(
    config: &Config,
    injector: &Injector<'_>,
    ledger: &Ledger,
    layouts: &mut [Layout],
) {
    // Of two devices that disagree, the one that is served already stays.
    let mut layouts = Vec::from_iter(layouts);
    layouts.sort_by_key(|layout| {
        let mut pairs = ledger.listed(&layout.device).iter().zip(layout.shards.iter().flatten());
        pairs.next().is_none_or(|(listed, wanted)| listed.shard != *wanted)
    });
    let mut resources = BTreeMap::new();
    for layout in layouts {
        let Ok(shards) = &layout.shards else { continue };
        let verdict = check_injection(config, injector, layout, shards).and_then(|()| {
            shards
                .iter()
                .try_for_each(|shard| add_to_resource(&mut resources, injector, layout, shard))
        });
        if let Err(cause) = verdict {
            layout.shards = Err(Obstacle::Mistake(cause));
        }
    }
}

fn check_injection(
    config: &Config,
    injector: &Injector<'_>,
    layout: &Layout,
    shards: &[Shard],
) -> Result<(), String> {
    let (Layout { device, files, rule, .. }, Some(first)) = (layout, shards.first()) else {
        return Ok(());
    };
    let vendor = device.vendor;
    if let Some(name) = rule.resource.as_ref().filter(|it| Vendor::of_resource(it) != Some(vendor))
    {
        return Err(format!(
            "{device} cannot be offered as {name}; add a `vendor` to the rule's `match`"
        ));
    }
    let method = injector.choose(first.terms.policy.allocation, vendor).method;
    let nothing =
        format!("`allocation: {}` would give a container nothing of {device}", method.handover());
    match (method, files) {
        (Method::OwnSpec | Method::Opaque, Err(missing @ Missing::Knowledge(_))) => {
            Err(format!("{nothing}: {missing}; use `allocation: env`"))
        }
        (Method::OwnSpec | Method::Opaque, Err(missing @ Missing::Number { .. }))
            if device.fault.is_none() =>
        {
            Err(format!("{nothing}: {missing}; add it to the inventory, or use `allocation: env`"))
        }
        (Method::OwnSpec, _) if !config.node.generate_cdi => Err(format!(
            "{nothing}: no CDI spec of kind {} names the devices, and `node.generateCdi` is false; \
             write such a spec, or allow ours",
            vendor.profile().base
        )),
        _ => Ok(()),
    }
}

/// The devices that a resource has so far. The first of them decides its terms.
struct Totals {
    first_device: String,
    line: u64,
    terms: [(&'static str, &'static str); 4],
    latest: String,
    ids: usize,
    bytes: usize,
}

/// The kubelet picks any IDs of a resource, so they must all be the same kind of thing.
fn add_to_resource(
    resources: &mut BTreeMap<String, Totals>,
    injector: &Injector<'_>,
    layout: &Layout,
    shard: &Shard,
) -> Result<(), String> {
    let (Layout { device, rule, .. }, name) = (layout, &shard.terms.resource);
    let terms = || {
        let allocation =
            injector.choose(shard.terms.policy.allocation, device.vendor).method.handover();
        [
            ("mode", rule.mode.name()),
            (
                "slicing",
                if let ShardKind::Scheduled(it) = &shard.terms.kind {
                    it.slicing.as_str()
                } else {
                    ""
                },
            ),
            ("allocation", allocation.as_str()),
            ("placement", rule.policy.placement.as_str()),
        ]
    };
    let resource = resources.entry(name.clone()).or_insert_with(|| Totals {
        first_device: device.to_string(),
        line: rule.line,
        terms: terms(),
        latest: String::new(),
        ids: 0,
        bytes: 0,
    });
    if resource.latest != device.uuid {
        resource.latest.clone_from(&device.uuid);
        if let Some(((key, theirs), (_, ours))) =
            resource.terms.into_iter().zip(terms()).find(|(a, b)| a != b)
        {
            let place = if resource.line > 0 {
                format!(" (line {})", resource.line)
            } else {
                String::new()
            };
            return Err(format!(
                "{name} would have `{key}: {theirs}` for {}{place} but `{key}: {ours}` for {device}; \
                 make their rules agree, or give one another `resource`",
                resource.first_device
            ));
        }
    }
    resource.ids += 1;
    // An entry is longest when it says that the ID is unhealthy.
    let list = ListAndWatchResponse { devices: vec![list_entry(&shard.id, device, false)] };
    resource.bytes += list.encoded_len();
    if resource.bytes > shardgate_proto::MAX_MESSAGE_BYTES {
        return Err(format!(
            "{} IDs of {name} are more than the 4 MiB that the kubelet reads; lower `shards`, or use `naming: perDevice`",
            resource.ids
        ));
    }
    Ok(())
}
