//! The bounds that each namespace's LimitRanges put on extended resources.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::quantity;
use shardgate_core::view::View;

/// The bounds of every LimitRange, under its [key](Self::key).
#[derive(Clone, Debug)]
pub struct LimitRanges(pub View<Vec<ResourceBound>>);

/// One extended resource in one item of a LimitRange.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceBound {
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
    pub fn of(ranges: Vec<LimitRange>) -> Self {
        Self(ranges.into_iter().map(|range| (Self::key(&range), Self::bounds(range))).collect())
    }

    pub fn key(range: &LimitRange) -> String {
        super::namespaced_key(&range.metadata)
    }

    pub fn bounds(range: LimitRange) -> Vec<ResourceBound> {
        let name = range.metadata.name.unwrap_or_default();
        let items = range.spec.into_iter().flat_map(|spec| spec.limits);
        let of_pods = items.filter(|item| ["Container", "Pod"].contains(&item.type_.as_str()));
        of_pods.flat_map(|item| bounds_of_item(&name, &item)).collect()
    }

    /// Returns `None` if the LimitRanges could not be listed.
    pub(crate) fn in_namespace(&self, name: &str) -> Option<impl Iterator<Item = &ResourceBound>> {
        self.0.last_seen().map(|_| self.0.in_namespace(name).flatten())
    }
}

fn bounds_of_item(range: &str, item: &LimitRangeItem) -> Vec<ResourceBound> {
    let LimitRangeItem { default, default_request, max, min, max_limit_request_ratio, .. } = item;
    let lists = [default, default_request, max, min, max_limit_request_ratio];
    let names = lists.into_iter().flatten().flat_map(BTreeMap::keys);
    let resources = BTreeSet::from_iter(names.filter(|name| name.contains('/')));
    let bound = |resource: &String| {
        let amount_in = |list: &Option<BTreeMap<String, Quantity>>| {
            quantity::parse(&list.as_ref()?.get(resource)?.0)
        };
        ResourceBound {
            range: range.to_owned(),
            resource: resource.clone(),
            is_per_pod: item.type_ == "Pod",
            max: amount_in(max),
            refuses_zero: amount_in(min) > Some(0.0)
                || amount_in(max_limit_request_ratio).is_some(),
        }
    };
    resources.into_iter().map(bound).collect()
}
