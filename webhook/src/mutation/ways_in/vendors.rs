//! Which vendors' runtimes a pod could meet. Each costs every container a variable, so the others
//! are not guarded.

use std::collections::BTreeSet;

use shardgate_core::vendor::Vendor;

use crate::admission::{Context, Draft};

pub(super) fn to_guard(context: &Context<'_>, draft: &Draft<'_>) -> BTreeSet<Vendor> {
    let Some(nodes) = context.nodes() else { return Vendor::ALL.iter().copied().collect() };
    let mut vendors = BTreeSet::from_iter(nodes.vendors.vendors());
    vendors.extend(context.config.configured_vendors());
    vendors.extend(Vendor::ALL.iter().filter(|vendor| has_runtime_class(context, **vendor)));
    vendors.extend(
        draft.families(context).into_iter().filter_map(|family| context.vendor_behind(family)),
    );
    vendors.extend(context.rules.runtime_class.families().filter_map(Vendor::of_resource));
    vendors
}

fn has_runtime_class(context: &Context<'_>, vendor: Vendor) -> bool {
    let class = vendor.profile().runtime_class;
    class.is_some_and(|name| context.cluster.runtime_classes.get(name).is_some())
}
