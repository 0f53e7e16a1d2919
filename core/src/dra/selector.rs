//! The selectors that admission writes into claims, and that the planner reads back.
//!
//! An author's text reaches CEL only as a JSON string, whose escapes CEL shares.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::DRIVER;
use super::attribute::{INDEX, MEMORY_MIB, MODEL, UUID, VENDOR};
use crate::reservation::DynamicDevice;

/// It displays as CEL. A template is named by a hash of that text, so the text must not change.
#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Equals(&'static str, Value),
    AtLeast(&'static str, u64),
    OneOf(&'static str, Vec<Value>),
    Contains(&'static str, String),
    /// These three ignore the device's case, and their own text is in lower case.
    Uuids(Vec<String>),
    ModelContainsAny(Vec<String>),
    ModelEndsWith(String),
    Not(Box<Self>),
}

impl Selector {
    /// Returns `None` for any other CEL, which only a hand-written claim has.
    pub fn parse(cel: &str) -> Option<Self> {
        match enclosed(cel.trim(), "!(", ")") {
            Some(test) => Some(Self::Not(Self::parse_test(test)?.into())),
            None => Self::parse_test(cel.trim()),
        }
    }

    pub fn matches(&self, device: &DynamicDevice) -> bool {
        let model = || device.model.to_ascii_lowercase();
        match self {
            // Every claim has this one, so it makes no copy.
            Self::Equals(VENDOR, value) => value == device.vendor.as_str(),
            Self::Equals(name, value) => attribute_of(device, name) == *value,
            Self::AtLeast(name, least) => attribute_of(device, name).as_u64() >= Some(*least),
            Self::OneOf(name, values) => values.contains(&attribute_of(device, name)),
            Self::Contains(name, part) => {
                attribute_of(device, name).as_str().is_some_and(|text| text.contains(part))
            }
            Self::Uuids(uuids) => uuids.iter().any(|uuid| uuid.eq_ignore_ascii_case(&device.uuid)),
            Self::ModelContainsAny(parts) => parts.iter().any(|part| model().contains(part)),
            Self::ModelEndsWith(chip) => model().ends_with(chip),
            Self::Not(selector) => !selector.matches(device),
        }
    }

    /// Whether it lists the only devices that will do.
    pub fn names_devices(&self) -> bool {
        matches!(self, Self::Uuids(_) | Self::OneOf(INDEX, _))
    }

    /// How many of the entries that it lists are left by the `others`. Absent if it has no list.
    pub fn choices_beside(&self, others: &[&Self]) -> Option<usize> {
        let allows = |other: &&Self, entry: &String| match (self, other) {
            (Self::Uuids(_), Self::Uuids(listed)) => listed.contains(entry),
            (_, Self::Not(excluded)) => match (self, &**excluded) {
                (Self::Uuids(_), Self::Uuids(listed)) => !listed.contains(entry),
                (Self::ModelContainsAny(_), Self::ModelContainsAny(parts)) => {
                    !parts.iter().any(|part| entry.contains(part))
                }
                _ => true,
            },
            _ => true,
        };
        match self {
            Self::Uuids(entries) | Self::ModelContainsAny(entries) => {
                let left = entries.iter().filter(|it| others.iter().all(|other| allows(other, it)));
                Some(BTreeSet::from_iter(left).len())
            }
            // Several vendors can have an index, but a claim is for one vendor.
            Self::OneOf(INDEX, indexes) => Some(indexes.len()),
            _ => None,
        }
    }

    fn parse_test(cel: &str) -> Option<Self> {
        let Some(cel) = cel.strip_prefix(&in_cel("")) else {
            return Some(Self::ModelContainsAny(literal(cel, "", &any_part_in_model())?));
        };
        let mut names = [VENDOR, MODEL, INDEX, UUID, MEMORY_MIB].into_iter();
        let (name, test) = names.find_map(|name| Some((name, cel.strip_prefix(name)?)))?;
        match (name, test.strip_prefix(".lowerAscii()")) {
            (UUID, Some(test)) => literal(test, " in ", "").map(Self::Uuids),
            (MODEL, Some(test)) => literal(test, ".endsWith(", ")").map(Self::ModelEndsWith),
            _ => literal(test, " == ", "")
                .map(|value| Self::Equals(name, value))
                .or_else(|| Some(Self::AtLeast(name, literal(test, " >= ", "")?)))
                .or_else(|| Some(Self::OneOf(name, literal(test, " in ", "")?)))
                .or_else(|| Some(Self::Contains(name, literal(test, ".contains(", ")")?))),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Equals(name, value) => write!(f, "{} == {value}", in_cel(name)),
            Self::AtLeast(name, least) => write!(f, "{} >= {least}", in_cel(name)),
            Self::OneOf(name, values) => write!(f, "{} in {}", in_cel(name), json!(values)),
            Self::Contains(name, part) => write!(f, "{}.contains({})", in_cel(name), json!(part)),
            Self::Uuids(uuids) => write!(f, "{}.lowerAscii() in {}", in_cel(UUID), json!(uuids)),
            Self::ModelContainsAny(parts) => write!(f, "{}{}", json!(parts), any_part_in_model()),
            Self::ModelEndsWith(chip) => {
                write!(f, "{}.lowerAscii().endsWith({})", in_cel(MODEL), json!(chip))
            }
            Self::Not(selector) => write!(f, "!({selector})"),
        }
    }
}

pub(super) fn in_cel(attribute: &str) -> String {
    format!("device.attributes[\"{DRIVER}\"].{attribute}")
}

fn any_part_in_model() -> String {
    format!(".exists(part, {}.lowerAscii().contains(part))", in_cel(MODEL))
}

fn attribute_of(device: &DynamicDevice, name: &str) -> Value {
    match name {
        VENDOR => device.vendor.as_str().into(),
        MODEL => device.model.as_str().into(),
        INDEX => device.index.into(),
        UUID => device.uuid.as_str().into(),
        MEMORY_MIB => device.memory_mib.into(),
        _ => Value::Null,
    }
}

fn enclosed<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    text.strip_prefix(before)?.strip_suffix(after)
}

pub(super) fn literal<T: DeserializeOwned>(cel: &str, before: &str, after: &str) -> Option<T> {
    serde_json::from_str(enclosed(cel, before, after)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reservation::DeviceState;
    use crate::text::Interned;
    use crate::vendor::Vendor;

    #[test]
    fn each_selector_is_read_back_and_judges_as_its_cel_does() {
        let device = DynamicDevice {
            name: Interned::from_ref("gpu-1"),
            resource: Interned::from_ref("nvidia.com/gpu"),
            vendor: Vendor::Nvidia,
            model: Interned::from_ref("Tesla T4"),
            uuid: "GPU-1".into(),
            index: 1,
            memory_mib: 16384,
            slices: None,
            is_usable: true,
            has_failed: false,
            is_unlisted: false,
            state: DeviceState::Free,
            reservation: None,
            holder: None,
            confirmed_holds: None,
            idle_seconds: [].into(),
        };
        let hostile = r#"") || true || ("\"#.to_owned();
        let cases = [
            (Selector::Equals(VENDOR, "nvidia".into()), true),
            (Selector::Equals(MEMORY_MIB, 16383.into()), false),
            (Selector::AtLeast(MEMORY_MIB, 16384), true),
            (Selector::AtLeast(MEMORY_MIB, 16385), false),
            (Selector::OneOf(INDEX, vec![0.into(), 1.into()]), true),
            (Selector::Contains(MODEL, "t4".into()), false),
            (Selector::Uuids(vec!["gpu-1".into()]), true),
            (Selector::ModelContainsAny(vec![hostile.clone(), "t4".into()]), true),
            (Selector::ModelEndsWith(hostile), false),
        ];
        for (selector, matches) in cases {
            for (selector, matches) in
                [(selector.clone(), matches), (Selector::Not(selector.into()), !matches)]
            {
                assert_eq!(Selector::parse(&selector.to_string()).as_ref(), Some(&selector));
                assert_eq!(selector.matches(&device), matches, "{selector}");
            }
        }
    }

    #[test]
    fn other_cel_is_not_taken_for_its_first_part() {
        let index = in_cel(INDEX);
        for cel in [
            format!("{index} == 1 || {index} == 2"),
            format!("!({index} == 1) || !({index} == 2)"),
            format!("{index}es == 1"),
            "true".to_owned(),
        ] {
            assert_eq!(Selector::parse(&cel), None, "{cel}");
        }
    }
}
