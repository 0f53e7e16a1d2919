//! Labels on the Node that say which devices it has.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::vendor::Vendor;

use crate::model::Device;

/// The keys to set, and with `None` those to remove.
pub(super) type Edit = BTreeMap<String, Option<String>>;

const VENDOR: &str = "shardgate.dev/vendor";
/// Only GPU feature discovery writes this label, so it shows that the program runs.
const FAMILY: &str = "nvidia.com/gpu.family";

/// Our own labels, under `node.labels`.
pub(super) fn ours(devices: &[&Device]) -> Edit {
    let vendors = devices.iter().map(|it| it.vendor.to_string());
    let mut wanted = Edit::from([(VENDOR.to_owned(), common(vendors))]);
    for vendor in Vendor::ALL {
        let own = devices.iter().filter(|it| it.vendor == *vendor);
        let count = Some(own.clone().count()).filter(|count| *count > 0);
        let memory = own.clone().map(|it| it.memory_mib).min().flatten();
        let facts = [
            ("model", common(own.map(|it| label_value(&it.model))).filter(|it| !it.is_empty())),
            ("memory-mib", memory.map(|it| it.to_string())),
            ("count", count.map(|it| it.to_string())),
        ];
        wanted.extend(facts.map(|(key, value)| (format!("shardgate.dev/{vendor}.{key}"), value)));
    }
    wanted
}

/// The three labels of NVIDIA's GPU feature discovery that manifests most often select on.
/// Where that program runs, we leave them alone.
pub(super) fn of_feature_discovery(
    devices: &[&Device],
    current: &BTreeMap<String, String>,
) -> Edit {
    if current.contains_key(FAMILY) {
        return Edit::new();
    }
    let gpus = devices.iter().filter(|device| device.vendor == Vendor::Nvidia);
    let count = Some(gpus.clone().count()).filter(|count| *count > 0);
    let memory = gpus.clone().map(|gpu| gpu.memory_mib).min().flatten();
    let facts = [
        ("product", common(gpus.map(|gpu| product(&gpu.model))).filter(|name| !name.is_empty())),
        ("memory", memory.map(|mib| mib.to_string())),
        ("count", count.map(|count| count.to_string())),
    ];
    facts.map(|(key, value)| (format!("nvidia.com/gpu.{key}"), value)).into()
}

/// Spelt as feature discovery does, which drops other characters without splitting the word.
fn product(model: &str) -> String {
    let kept = model.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_. ".contains(c), "");
    let mut value = Vec::from_iter(kept.split_whitespace()).join("-");
    value.truncate(63);
    value.trim_matches(['-', '_', '.']).to_owned()
}

fn common(values: impl Iterator<Item = String>) -> Option<String> {
    let mut values = BTreeSet::from_iter(values);
    if values.len() > 1 { Some("mixed".to_owned()) } else { values.pop_first() }
}

fn label_value(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let mut value = Vec::from_iter(words.filter(|it| !it.is_empty())).join("-");
    value.truncate(63);
    value.trim_matches(['-', '.']).to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_model_makes_a_valid_value(model in ".{0,90}") {
            for value in [label_value(&model), product(&model)] {
                prop_assert!(value.is_empty() || shardgate_core::resource::is_name_part(&value));
            }
        }
    }

    #[test]
    fn products_are_spelt_as_manifests_select_them() {
        assert_eq!(product("Tesla T4"), "Tesla-T4");
        assert_eq!(product("NVIDIA TITAN X (Pascal)"), "NVIDIA-TITAN-X-Pascal");
        assert_eq!(product("Quadro RTX 4000/Max_Q"), "Quadro-RTX-4000Max_Q");
    }
}
