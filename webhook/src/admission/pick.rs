//! A pod's limits on which devices it may get. Only a claim can honour them.
//!
//! An author's text reaches CEL only as a JSON string, whose escapes CEL shares.

use std::collections::BTreeSet;

use serde_json::json;
use shardgate_core::dra::attribute::{INDEX, MODEL, UUID};
use shardgate_core::dra::attribute_in_cel;
use shardgate_core::node::{compact_uuid, entries};

use super::claim::Selector;
use super::denial::Denial;
use crate::pod::Pod;

/// The API server takes no longer expression.
const MAX_EXPRESSION_BYTES: usize = 10 << 10;
const MAX_ENTRIES: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pick {
    /// What the author wrote to get it, such as an annotation's key.
    pub(crate) source: String,
    pub(crate) selector: Selector,
}

/// What an annotation lists.
#[derive(Clone, Copy)]
pub(crate) enum Listed {
    /// Parts of a model's name, in any case.
    Models,
    Uuids,
}

impl Pick {
    /// Reads a list of the devices to use, or else to avoid. An empty list sets no limit.
    pub(crate) fn from_annotation(
        pod: &Pod,
        (key, listed, is_wanted): (&'static str, Listed, bool),
    ) -> Result<Option<Self>, Denial> {
        let entries = entries(&pod.annotation(key).unwrap_or_default().to_ascii_lowercase());
        let test = match listed {
            _ if entries.is_empty() => return Ok(None),
            Listed::Models => {
                format!("{}.exists(part, {}.contains(part))", json!(entries), lower_case(MODEL))
            }
            Listed::Uuids => {
                let uuids = Vec::from_iter(entries.iter().map(|uuid| compact_uuid(uuid)));
                format!("{} in {}", lower_case(UUID), json!(uuids))
            }
        };
        let expression = if is_wanted { test } else { format!("!({test})") };
        if entries.len() > MAX_ENTRIES || expression.len() > MAX_EXPRESSION_BYTES {
            let problem = format!(
                "it is too long; list up to {MAX_ENTRIES} devices, or select nodes by label"
            );
            return Err(Denial::Selection { annotation: key, problem });
        }
        Ok(Some(Self::new(key, expression)))
    }

    pub(crate) fn indexes(source: &str, indexes: &BTreeSet<u32>) -> Self {
        Self::new(source, format!("{} in {}", attribute_in_cel(INDEX), json!(indexes)))
    }

    /// The devices whose model's name ends with this chip's.
    pub(crate) fn chip(source: &str, chip: &str) -> Self {
        Self::new(
            source,
            format!("{}.endsWith({})", lower_case(MODEL), json!(chip.to_ascii_lowercase())),
        )
    }

    fn new(source: &str, expression: String) -> Self {
        Self { source: source.to_owned(), selector: Selector::Cel { expression } }
    }
}

fn lower_case(attribute: &str) -> String {
    format!("{}.lowerAscii()", attribute_in_cel(attribute))
}
