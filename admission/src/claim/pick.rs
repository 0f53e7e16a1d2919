//! A pod's limits on which devices it may get. Only a claim can honour them.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::Value;
use shardgate_core::dra::Selector;
use shardgate_core::dra::attribute::INDEX;
use shardgate_core::node::{compact_uuid, entries};
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::DeviceSelector;
use crate::denial::{Denial, Flaw};
use crate::pod::ReviewedPod;

/// The API server takes no longer expression.
const MAX_EXPRESSION_BYTES: usize = 10 << 10;
const MAX_ENTRIES: usize = 100;
/// What people put between entries, or around them, in place of commas.
const NOT_SEPARATORS: [char; 6] = [';', '|', '[', '，', '；', '、'];

/// Every request of a pod has its picks, so a clone shares the text.
#[derive(Clone, Debug)]
pub(crate) struct Pick {
    /// Absent if it applies to every vendor.
    vendor: Option<Vendor>,
    /// What the author wrote to get it, such as an annotation's key.
    pub(crate) source: Rc<str>,
    pub(crate) selector: Rc<DeviceSelector>,
    /// Whether it lists the only devices that will do.
    pub(crate) names_devices: bool,
}

/// An annotation that lists the devices to use, or else to avoid.
#[derive(Clone, Copy)]
pub(crate) struct PickAnnotation<'k> {
    pub(crate) key: &'k str,
    by: PickedBy,
    excludes: bool,
}

#[derive(Clone, Copy)]
enum PickedBy {
    /// A part of the model's name, in any case.
    Model,
    /// The same, but HAMi puts `NVIDIA-` before a model that does not start with that word.
    HamiType,
    Uuid,
}

impl<'k> PickAnnotation<'k> {
    pub(crate) const fn hami_types(key: &'k str) -> Self {
        Self { key, by: PickedBy::HamiType, excludes: false }
    }

    pub(crate) const fn models(key: &'k str) -> Self {
        Self { key, by: PickedBy::Model, excludes: false }
    }

    pub(crate) const fn uuids(key: &'k str) -> Self {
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
        let written = pod.annotation(self.key).unwrap_or_default();
        // Such an entry would match no device, so an exclusion would quietly exclude none.
        if written.trim().contains(NOT_SEPARATORS) {
            let cause = format!("it is {}, which is no plain list", quoted(written));
            let remedy = "put only commas between the entries, as in \"A100,V100\"";
            return Err(Flaw::new(cause, remedy).of_annotation(self.key));
        }
        // Text that is pasted from a page can have no-break spaces.
        let words = Vec::from_iter(written.split_whitespace());
        let entries = entries(&words.join(" ").to_ascii_lowercase());
        if entries.is_empty() {
            return Ok(None);
        }
        let count = entries.len();
        let test = match self.by {
            PickedBy::Model => Selector::ModelContainsAny(entries),
            PickedBy::HamiType => {
                Selector::ModelContainsAny(entries.iter().map(|it| without_vendor(it)).collect())
            }
            PickedBy::Uuid => Selector::Uuids(entries.iter().map(|it| compact_uuid(it)).collect()),
        };
        let selector = if self.excludes { Selector::Not(test.into()) } else { test };
        if count > MAX_ENTRIES || selector.to_string().len() > MAX_EXPRESSION_BYTES {
            let remedy = format!("list up to {MAX_ENTRIES} devices, or select nodes by label");
            return Err(Flaw::new("it is too long", remedy).of_annotation(self.key));
        }
        Ok(Some(Pick::new(vendor, self.key, selector)))
    }
}

impl Pick {
    pub(crate) fn indexes(vendor: Vendor, source: &str, indexes: &BTreeSet<u32>) -> Self {
        let indexes = indexes.iter().copied().map(Value::from).collect();
        Self::new(Some(vendor), source, Selector::OneOf(INDEX, indexes))
    }

    /// The devices whose model's name ends with this chip's.
    pub(crate) fn chip(vendor: Vendor, source: &str, chip: &str) -> Self {
        Self::new(Some(vendor), source, Selector::ModelEndsWith(chip.to_ascii_lowercase()))
    }

    pub(crate) fn for_vendor<'p>(
        picks: impl IntoIterator<Item = &'p Self>,
        vendor: Vendor,
    ) -> Vec<Self> {
        let applies = |pick: &&Self| pick.vendor.is_none_or(|only| only == vendor);
        picks.into_iter().filter(applies).cloned().collect()
    }

    fn new(vendor: Option<Vendor>, source: &str, selector: Selector) -> Self {
        let names_devices = selector.names_devices();
        Self { vendor, source: source.into(), names_devices, selector: Rc::new(selector.into()) }
    }
}

/// An empty part is in every model, as HAMi's `NVIDIA` is.
fn without_vendor(entry: &str) -> String {
    let part = if entry == "nvidia" { "" } else { entry.trim_start_matches("nvidia-") };
    part.to_owned()
}
