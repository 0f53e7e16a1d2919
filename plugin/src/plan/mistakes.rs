//! Finds the mistakes in a configuration that show only on a node's real devices.

use std::collections::BTreeMap;

use prost::Message as _;
use shardgate_core::config::{Config, Mode};
use shardgate_core::vendor::Vendor;
use shardgate_proto::ListAndWatchResponse;

use super::inject::{Injector, Method};
use super::ledger::Ledger;
use super::resource::list_entry;
use crate::model::{Layout, Missing, Obstacle, Offer, Shard, ShardKind};

/// Marks each layout that can never work, however long we wait.
pub(super) fn mark_mistakes(
    config: &Config,
    injector: &Injector<'_>,
    ledger: &Ledger,
    layouts: &mut [Layout],
) {
    // If the rules of two devices clash, the device that is already being served wins.
    let mut layouts = Vec::from_iter(layouts);
    layouts.sort_by_key(|layout| {
        let wanted = layout.offer.iter().flat_map(|offer| &offer.shards).next();
        let listed = ledger.listing(&layout.device).shards.first();
        listed.is_none_or(|listed| Some(&listed.shard) != wanted)
    });
    let mut resources = BTreeMap::new();
    for layout in layouts {
        let Ok(offer) = &layout.offer else { continue };
        let verdict = check_injection(config, injector, layout, offer)
            .and_then(|()| add_to_resources(&mut resources, injector, layout, &offer.shards));
        if let Err(mistake) = verdict {
            layout.offer = Err(mistake);
        }
    }
}

fn check_injection(
    config: &Config,
    injector: &Injector<'_>,
    layout: &Layout,
    offer: &Offer,
) -> Result<(), Obstacle> {
    let Layout { device, files, rule, .. } = layout;
    let Some(allocation) = offer.allocation() else { return Ok(()) };
    let vendor = device.vendor;
    if let Some(name) = rule.resource.as_ref().filter(|it| Vendor::of_resource(it) != Some(vendor))
    {
        return Err(Obstacle::mistake(
            format!("{device} cannot be offered as {name}"),
            "add a `vendor` to the rule's `match`",
        ));
    }
    let method = injector.choose(allocation, vendor).method;
    let nothing = format!(
        "`allocation: {}` would give a container nothing of {device}",
        method.injection_method()
    );
    match (method, files) {
        _ if offer.capacity.is_some() && !config.node.generate_cdi => Err(Obstacle::mistake(
            "`mode: dynamic` injects by a CDI spec of ours",
            "remove `node.generateCdi: false`",
        )),
        (Method::OwnSpec | Method::Opaque, Err(missing @ Missing::Knowledge(_))) => {
            Err(Obstacle::mistake(format!("{nothing}: {missing}"), "use `allocation: env`"))
        }
        (
            Method::OwnSpec | Method::Opaque | Method::OpaqueAndSpec,
            Err(missing @ Missing::Number { .. }),
        ) if device.fault.is_none() => Err(Obstacle::mistake(
            format!("{nothing}: {missing}"),
            "add it to the inventory, or use `allocation: env`",
        )),
        (Method::OwnSpec, _) if !config.node.generate_cdi => {
            let kind = vendor.profile().base;
            let cause = format!(
                "{nothing}: no CDI spec of kind {kind} names the devices, and `node.generateCdi` \
                 is false"
            );
            Err(Obstacle::mistake(cause, "write such a spec, or allow ours"))
        }
        _ => Ok(()),
    }
}

/// What a resource has so far. Its first device decides its terms.
struct Totals {
    terms: [(&'static str, &'static str); 4],
    /// That device and the line of its rule, for a message.
    origin: String,
    ids: usize,
    bytes: usize,
}

/// The kubelet picks any IDs of a resource, so they must all be the same kind of thing.
fn add_to_resources(
    resources: &mut BTreeMap<String, Totals>,
    injector: &Injector<'_>,
    Layout { device, rule, .. }: &Layout,
    shards: &[Shard],
) -> Result<(), Obstacle> {
    let Some(first) = shards.first() else { return Ok(()) };
    let method = injector.choose(first.terms.policy.allocation, device.vendor).method;
    let slicing =
        if let ShardKind::Scheduled(it) = &first.terms.kind { it.slicing.as_str() } else { "" };
    let mode = if rule.mode.is_dynamic() { Mode::Whole.name() } else { rule.mode.name() };
    let terms = [
        ("mode", mode.as_str()),
        ("slicing", slicing),
        ("allocation", method.injection_method().as_str()),
        ("placement", first.terms.policy.placement.as_str()),
    ];
    let origin = || {
        if rule.line > 0 { format!("{device} (line {})", rule.line) } else { device.to_string() }
    };
    for (name, id) in shards.iter().map(Shard::key) {
        let totals = resources.entry(name.to_owned());
        let totals = totals.or_insert_with(|| Totals { terms, origin: origin(), ids: 0, bytes: 0 });
        if let Some(((key, theirs), (_, ours))) =
            totals.terms.into_iter().zip(terms).find(|(a, b)| a != b)
        {
            let origin = &totals.origin;
            let cause = format!(
                "{name} would have `{key}: {theirs}` for {origin} but `{key}: {ours}` for {device}"
            );
            return Err(Obstacle::mistake(
                cause,
                "make their rules agree, or give one another `resource`",
            ));
        }
        // An entry is longest when it says that the ID is unhealthy.
        let list = ListAndWatchResponse { devices: vec![list_entry(id, device, false)] };
        totals.ids += 1;
        totals.bytes += list.encoded_len();
        if totals.bytes > shardgate_proto::MAX_MESSAGE_BYTES {
            let ids = totals.ids;
            let cause =
                format!("{ids} IDs of {name} are more than the 4 MiB that the kubelet reads");
            return Err(Obstacle::mistake(cause, "lower `shards`, or use `naming: perDevice`"));
        }
    }
    Ok(())
}
