//! The bounds that each namespace's LimitRanges put on extended resources.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem};
use kube::ResourceExt as _;
use shardgate_core::quantity;

/// The limits of every LimitRange, under the key `namespace/name`.
#[derive(Clone, Debug, Default)]
pub(crate) struct LimitRanges(pub(crate) Arc<BTreeMap<String, Vec<Limit>>>);

/// One extended resource in one item of a LimitRange.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Limit {
    /// The LimitRange's name.
    pub(crate) range: String,
    pub(crate) resource: String,
    /// Whether it bounds the pod as a whole, and not each container.
    pub(crate) is_per_pod: bool,
    pub(crate) max: Option<f64>,
    /// Whether it has a minimum or a ratio, either of which an amount of 0 would violate.
    pub(crate) refuses_zero: bool,
}

impl LimitRanges {
    pub(crate) fn of(ranges: Vec<LimitRange>) -> Self {
        Self(Arc::new(ranges.into_iter().map(|range| (key(&range), limits(range))).collect()))
    }

    pub(crate) fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = &Limit> {
        // `0` is the character after `/`, so this range is every key that starts `namespace/`.
        let keys = format!("{namespace}/")..format!("{namespace}0");
        self.0.range(keys).flat_map(|(_, limits)| limits)
    }
}

pub(crate) fn key(range: &LimitRange) -> String {
    format!("{}/{}", range.namespace().unwrap_or_default(), range.name_any())
}

pub(crate) fn limits(range: LimitRange) -> Vec<Limit> {
    let name = range.name_any();
    let items = range.spec.into_iter().flat_map(|spec| spec.limits);
    let of_pods = items.filter(|item| ["Container", "Pod"].contains(&item.type_.as_str()));
    of_pods.flat_map(|item| limits_of_item(&name, &item)).collect()
}

fn limits_of_item(range: &str, item: &LimitRangeItem) -> Vec<Limit> {
    let LimitRangeItem { default, default_request, max, min, max_limit_request_ratio, .. } = item;
    let lists = [default, default_request, max, min, max_limit_request_ratio];
    let names = lists.into_iter().flatten().flat_map(BTreeMap::keys);
    let resources = BTreeSet::from_iter(names.filter(|name| name.contains('/')));
    let limit = |resource: &String| {
        let [max, min, ratio] = [max, min, max_limit_request_ratio]
            .map(|list| quantity::parse(&list.as_ref()?.get(resource)?.0));
        Limit {
            range: range.to_owned(),
            resource: resource.clone(),
            is_per_pod: item.type_ == "Pod",
            max,
            refuses_zero: min.is_some_and(|min| min > 0.0) || ratio.is_some(),
        }
    };
    resources.into_iter().map(limit).collect()
}
