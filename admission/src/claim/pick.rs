//! A pod's limits on which devices it may get. Only a claim can honour them.
//!
//! An author's text reaches CEL only as a JSON string, whose escapes CEL shares.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::json;
use shardgate_core::dra::attribute::{INDEX, MODEL, UUID};
use shardgate_core::dra::attribute_in_cel;
use shardgate_core::node::{compact_uuid, entries};
use shardgate_core::vendor::Vendor;

use super::DeviceSelector;
use crate::denial::{Denial, Flaw};
use crate::pod::ReviewedPod;

/// The API server takes no longer expression.
const MAX_EXPRESSION_BYTES: usize = 10 << 10;
const MAX_ENTRIES: usize = 100;

/// Every request of a pod has its picks, so a clone shares the text.
#[derive(Clone, Debug)]
pub(crate) struct Pick {
    /// Absent if it applies to every vendor.
    vendor: Option<Vendor>,
    /// What the author wrote to get it, such as an annotation's key.
    pub(crate) source: Rc<str>,
    pub(crate) selector: Rc<DeviceSelector>,
}

/// An annotation that lists the devices to use, or else to avoid.
#[derive(Clone, Copy)]
pub(crate) struct PickAnnotation {
    pub(crate) key: &'static str,
    by: PickedBy,
    excludes: bool,
}

#[derive(Clone, Copy)]
enum PickedBy {
    /// A part of the model's name, in any case.
    Model,
    Uuid,
}

impl PickAnnotation {
    pub(crate) const fn models(key: &'static str) -> Self {
        Self { key, by: PickedBy::Model, excludes: false }
    }

    pub(crate) const fn uuids(key: &'static str) -> Self {
        Self { key, by: PickedBy::Uuid, excludes: false }
    }

    pub(crate) const fn excluding(self) -> Self {
        Self { excludes: true, ..self }
    }

    /// An empty list sets no limit.
    pub(crate) fn read(
        self,
        pod: &ReviewedPod,
        vendor: Option<Vendor>,
    ) -> Result<Option<Pick>, Denial> {
        let entries = entries(&pod.annotation(self.key).unwrap_or_default().to_ascii_lowercase());
        if entries.is_empty() {
            return Ok(None);
        }
        let test = match self.by {
            PickedBy::Model => {
                format!("{}.exists(part, {}.contains(part))", json!(entries), lower_case(MODEL))
            }
            PickedBy::Uuid => {
                let uuids = Vec::from_iter(entries.iter().map(|uuid| compact_uuid(uuid)));
                format!("{} in {}", lower_case(UUID), json!(uuids))
            }
        };
        let expression = if self.excludes { format!("!({test})") } else { test };
        if entries.len() > MAX_ENTRIES || expression.len() > MAX_EXPRESSION_BYTES {
            let remedy = format!("list up to {MAX_ENTRIES} devices, or select nodes by label");
            return Err(Flaw::new("it is too long", remedy).of_annotation(self.key));
        }
        Ok(Some(Pick::new(vendor, self.key, expression)))
    }
}

impl Pick {
    pub(crate) fn indexes(vendor: Vendor, source: &str, indexes: &BTreeSet<u32>) -> Self {
        let expression = format!("{} in {}", attribute_in_cel(INDEX), json!(indexes));
        Self::new(Some(vendor), source, expression)
    }

    /// The devices whose model's name ends with this chip's.
    pub(crate) fn chip(vendor: Vendor, source: &str, chip: &str) -> Self {
        let chip = json!(chip.to_ascii_lowercase());
        Self::new(Some(vendor), source, format!("{}.endsWith({chip})", lower_case(MODEL)))
    }

    pub(crate) fn for_vendor<'p>(
        picks: impl IntoIterator<Item = &'p Self>,
        vendor: Vendor,
    ) -> Vec<Self> {
        let applies = |pick: &&Self| pick.vendor.is_none_or(|only| only == vendor);
        picks.into_iter().filter(applies).cloned().collect()
    }

    fn new(vendor: Option<Vendor>, source: &str, expression: String) -> Self {
        Self {
            vendor,
            source: source.into(),
            selector: Rc::new(DeviceSelector::Cel { expression }),
        }
    }
}

fn lower_case(attribute: &str) -> String {
    format!("{}.lowerAscii()", attribute_in_cel(attribute))
}
