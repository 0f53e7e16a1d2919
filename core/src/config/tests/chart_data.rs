//! Generates the chart's `files/generated.json`: our tables of names, and a copy of `values.yaml`,
//! which a template cannot read.

use std::collections::{BTreeMap, BTreeSet};
use std::{env, fs};

use serde_json::{Value, json};

use crate::config::preset::{DYNAMIC_HOLDERS, Preset};
use crate::hami::{self, HamiNames};
use crate::node::{KUBELET_ROOTS, KUBELET_SOCKET_DIRECTORIES};
use crate::pod::GPUSTACK_DEVICES;
use crate::vendor::{DeviceAccess, HAMI_LIBRARY, Vendor};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../manifests/chart");

#[test]
fn the_charts_data_is_the_generated_one() {
    let values = fs::read_to_string(format!("{CHART}/values.yaml")).unwrap();
    let defaults: Value = serde_saphyr::from_str(&values).unwrap();
    let generated = format!("{:#}\n", json!({"names": names(), "defaults": defaults}));
    let path = format!("{CHART}/files/generated.json");
    if env::var_os("UPDATE_SCHEMA").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let shipped = fs::read_to_string(path).unwrap();
    assert!(shipped == generated, "generated.json is out of date; run `make manifests`");
}

/// In a key that ends in `Patterns`, `*` stands for any text without a slash.
fn names() -> Value {
    let profiles = || Vendor::ALL.iter().map(|vendor| vendor.profile());
    let mut other_resources = Vec::new();
    for profile in profiles() {
        other_resources.extend(profile.other_prefix.map(|prefix| format!("{prefix}*")));
        // Without the dialect these are refused, so they always reach the webhook.
        if let Some(names) = HamiNames::with(profile.base) {
            other_resources.extend(names.amounts().cloned());
        }
    }
    let mut hami_resources = vec![hami::PRIORITY.to_owned()];
    hami_resources.extend(hami::ASCEND_SERIES.map(|series| format!("{series}*")));
    hami_resources.extend(hami::ILUVATAR_ENDINGS.map(|ending| format!("iluvatar.ai/*{ending}")));
    hami_resources.extend(hami::UNSLICED.map(|(_, count, _)| count.to_owned()));

    let mut access = BTreeMap::<&str, BTreeSet<&str>>::new();
    for row in DeviceAccess::all() {
        let (kind, name) = match row {
            DeviceAccess::Devices { variable, .. } => ("variables", variable),
            DeviceAccess::Feature(variable) => ("variables", variable),
            DeviceAccess::Variables(prefix) => ("variablePrefixes", prefix),
            DeviceAccess::Annotation(key) => ("annotations", key),
            DeviceAccess::RequestMount(path) => ("mounts", path),
            // These matter only to a container that asks for a device.
            DeviceAccess::Quota(_)
            | DeviceAccess::DevicePath(_)
            | DeviceAccess::SlicePath(_)
            | DeviceAccess::EnforcerPath(_) => continue,
        };
        access.entry(kind).or_default().insert(name);
    }

    let picks = profiles().map(|profile| profile.devices_key).chain([GPUSTACK_DEVICES]);
    let dialects = Preset::ALL.iter().map(|preset| (preset.as_str(), preset.dialects()));
    json!({
        "resources": Vec::from_iter(profiles().map(|profile| profile.base)),
        "otherResourcePatterns": other_resources,
        "hamiResourcePatterns": hami_resources,
        "pickAnnotations": Vec::from_iter(picks),
        "runtimeClasses": Vec::from_iter(profiles().filter_map(|profile| profile.runtime_class)),
        "deviceAccess": access,
        "kubeletRoots": KUBELET_ROOTS,
        "kubeletSocketDirectories": KUBELET_SOCKET_DIRECTORIES,
        "presetDialects": BTreeMap::from_iter(dialects),
        "presetHolders": DYNAMIC_HOLDERS,
        "hamiLibrary": HAMI_LIBRARY,
    })
}
