//! Finds the mistakes that show only with the devices at hand.

use std::collections::BTreeMap;

use shardgate_core::config::Config;
use shardgate_core::vendor::Vendor;

use super::{Cut, Layout, Obstacle, Share};
use crate::edits::Lack;
use crate::inject::{Injector, Method};
use crate::kubelet;
use crate::relayout::Ledger;

/// Marks each layout that no waiting can make work.
pub(crate) fn check(
    config: &Config,
    injector: &Injector<'_>,
    ledger: &Ledger,
    layouts: &mut [Layout],
) {
    // Of two devices that disagree, the one that is served already stays.
    let mut layouts = Vec::from_iter(layouts);
    layouts.sort_by_key(|layout| {
        let mut pairs = ledger.listed(&layout.device).iter().zip(layout.shares.iter().flatten());
        pairs.next().is_none_or(|(listed, wanted)| listed.share != *wanted)
    });
    let mut resources = BTreeMap::new();
    for layout in layouts {
        let Ok(shares) = &layout.shares else { continue };
        let verdict = deliverable(config, injector, layout, shares).and_then(|()| {
            shares.iter().try_for_each(|share| join(&mut resources, injector, layout, share))
        });
        if let Err(cause) = verdict {
            layout.shares = Err(Obstacle::Mistake(cause));
        }
    }
}

fn deliverable(
    config: &Config,
    injector: &Injector<'_>,
    layout: &Layout,
    shares: &[Share],
) -> Result<(), String> {
    let (Layout { device, kit, rule, .. }, Some(first)) = (layout, shares.first()) else {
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
    match (method, kit) {
        (Method::OwnSpec | Method::Opaque, Err(lack @ Lack::Knowledge(_))) => {
            Err(format!("{nothing}: {lack}; use `allocation: env`"))
        }
        (Method::OwnSpec | Method::Opaque, Err(lack @ Lack::Number { .. }))
            if device.fault.is_none() =>
        {
            Err(format!("{nothing}: {lack}; add it to the inventory, or use `allocation: env`"))
        }
        (Method::OwnSpec, _) if !config.node.generate_cdi => Err(format!(
            "{nothing}: no CDI spec of kind {} names the devices, and `node.generateCdi` is false; \
             write such a spec, or allow ours",
            vendor.profile().base
        )),
        _ => Ok(()),
    }
}

/// What the devices so far have made of a resource.
struct Resource {
    founder: String,
    line: u64,
    terms: [(&'static str, &'static str); 4],
    latest: String,
    ids: usize,
    bytes: usize,
}

/// The kubelet picks any IDs of a resource, so they must all be the same kind of thing.
fn join(
    resources: &mut BTreeMap<String, Resource>,
    injector: &Injector<'_>,
    layout: &Layout,
    share: &Share,
) -> Result<(), String> {
    let (Layout { device, rule, .. }, name) = (layout, &share.terms.resource);
    let terms = || {
        let allocation =
            injector.choose(share.terms.policy.allocation, device.vendor).method.handover();
        [
            ("mode", rule.mode.name()),
            (
                "slicing",
                if let Cut::Scheduled(it) = &share.terms.cut { it.slicing.as_str() } else { "" },
            ),
            ("allocation", allocation.as_str()),
            ("placement", rule.policy.placement.as_str()),
        ]
    };
    let resource = resources.entry(name.clone()).or_insert_with(|| Resource {
        founder: device.to_string(),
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
                resource.founder
            ));
        }
    }
    resource.ids += 1;
    resource.bytes += kubelet::listed_size(&share.id, device);
    if resource.bytes > shardgate_proto::MAX_MESSAGE_BYTES {
        return Err(format!(
            "{} IDs of {name} are more than the 4 MiB that the kubelet reads; lower `shards`, or use `naming: perDevice`",
            resource.ids
        ));
    }
    Ok(())
}
