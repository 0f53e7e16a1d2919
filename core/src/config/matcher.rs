//! The `match` of a rule: which devices it is about.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use wildmatch::WildMatch;

use crate::node::is_same_uuid;
use crate::text::quoted;
use crate::vendor::Vendor;
use crate::yaml::or_default;

/// Every condition that is given must hold.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Matcher {
    pub vendor: Option<Vendor>,
    /// On Ascend, the physical id.
    index: Option<AnyOf<Index>>,
    /// In any case.
    uuid: Option<AnyOf<String>>,
    /// With * and ? as wildcards.
    model: Option<AnyOf<String>>,
    /// Whether MIG is on.
    pub(super) mig: Option<bool>,
    #[serde(deserialize_with = "or_default")]
    pub node_labels: BTreeMap<String, String>,
}

/// What a [`Matcher`] may know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub vendor: Vendor,
    pub index: u32,
    pub uuid: &'a str,
    pub model: &'a str,
    /// Whether MIG is on.
    pub mig: bool,
    /// Whether it is an integrated device, on a node with a discrete one of its vendor.
    pub is_secondary: bool,
    pub node_labels: &'a BTreeMap<String, String>,
}

impl Matcher {
    pub(super) fn of(vendor: Vendor) -> Self {
        Self { vendor: Some(vendor), ..Self::default() }
    }

    /// Whether it picks devices by what they are, and not just by vendor or node.
    pub fn names_devices(&self) -> bool {
        self.index.is_some() || self.uuid.is_some() || self.model.is_some()
    }

    /// A character in a model that no driver's name has, such as a no-break space.
    pub fn odd_character(&self) -> Option<char> {
        let mut characters = self.model.iter().flat_map(|any| &any.0).flat_map(|it| it.chars());
        characters.find(|c| *c != ' ' && !c.is_ascii_graphic() && !c.is_alphanumeric())
    }

    pub fn matches(&self, device: &Candidate<'_>) -> bool {
        let is_model = |glob: &String| WildMatch::new_case_insensitive(glob).matches(device.model);
        // The UUID of an AMD card stands for all of its partitions, which add `-p1` and so on.
        let card = device.uuid.rsplit_once("-p").filter(|_| device.vendor == Vendor::Amd);
        let is_uuid = |uuid: &String| {
            is_same_uuid(uuid, device.uuid)
                || card.is_some_and(|(card, _)| is_same_uuid(uuid, card))
        };
        let has_label = |(key, value)| device.node_labels.get(key) == Some(value);
        self.vendor.is_none_or(|vendor| vendor == device.vendor)
            && self.mig.is_none_or(|mig| mig == device.mig)
            && allows(&self.index, |index| index.0 == device.index)
            && allows(&self.uuid, is_uuid)
            && allows(&self.model, is_model)
            && self.node_labels.iter().all(has_label)
    }
}

fn allows<T>(condition: &Option<AnyOf<T>>, test: impl Fn(&T) -> bool) -> bool {
    condition.as_ref().is_none_or(|any_of| any_of.0.iter().any(test))
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "i64"))]
struct Index(u32);

impl TryFrom<String> for Index {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let advice = "write a number or a list like [0, 1]";
        text.trim()
            .parse()
            .map(Self)
            .map_err(|_| format!("{} is not an index; {advice}", quoted(&text)))
    }
}

/// A list, or one value standing for a list of one.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct AnyOf<T>(Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for AnyOf<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyOfVisitor(PhantomData))
    }
}

struct AnyOfVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for AnyOfVisitor<T> {
    type Value = AnyOf<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value or a list of values")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(AnyOf)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        T::deserialize(text.into_deserializer()).map(|one| AnyOf(vec![one]))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }
}
