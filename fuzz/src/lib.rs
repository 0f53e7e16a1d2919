//! One function for each parser. It panics if the parser does, or breaks a promise, and otherwise
//! says whether the input was accepted.
#![allow(clippy::unwrap_used)]

#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use futures_util::FutureExt as _;
use k8s_openapi::ByteString;
use serde_json::{Value, from_value, json};
use shardgate_admission::cluster::Cluster;
use shardgate_core::config::Config;
use shardgate_core::resource::{self, Kind};
use shardgate_core::vendor::Vendor;
use shardgate_core::{quantity, shard};
use shardgate_plugin::invariants::{self, Sample};
use shardgate_webhook::{Phase, Reviewer};
use tempfile::TempDir;

const DEVICES: &[u8] = b"[{manufacturer: nvidia, index: 0, uuid: GPU-a, memory: 8192},
    {manufacturer: nvidia, index: 1, uuid: GPU-b, memory: 81920}]";

static ROOT: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
static CONFIG: LazyLock<Config> =
    LazyLock::new(|| Config::parse(include_bytes!("../seeds/config/everything")).unwrap());
static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    let offered =
        json!({"nvidia.com/gpu.shared": "9", "nvidia.com/gpu0": "9", "nvidia.com/gpu1": "9"});
    let node = json!({"metadata": {"name": "n"}, "status": {"allocatable": offered}});
    let class = json!({"metadata": {"name": "nvidia"}});
    Cluster::of(vec![from_value(class).unwrap()], &[from_value(node).unwrap()])
});

/// Messages stay text, a patch applies, and a second pass has nothing to change.
pub fn review(input: &[u8]) -> bool {
    let Some(patch) = patch_for(&CONFIG, input) else { return false };
    // The webhook skips the fields that it does not read, so it may accept JSON that this refuses.
    let Ok(mut review) = serde_json::from_slice::<Value>(input) else { return false };
    json_patch::patch(review.pointer_mut("/request/object").unwrap(), &patch).unwrap();
    assert_eq!(patch_for(&CONFIG, review.to_string().as_bytes()), None);
    true
}

/// The value has the sign of the text, and survives being written.
pub fn quantity(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Some(value) = quantity::parse(&text) else { return false };
    assert!(!value.is_nan() && value.is_sign_negative() == text.starts_with('-'));
    assert!(value.is_infinite() || quantity::parse(&value.to_string()) == Some(value));
    true
}

/// A name has one owner, and a valid one is safe in a label, a path and a message.
pub fn resource(input: &[u8]) -> bool {
    let name = String::from_utf8_lossy(input);
    let owners = Vendor::ALL.iter().filter(|it| resource::in_family(it.profile().base, &name));
    for owner in owners {
        assert_eq!(Vendor::of_resource(&name), Some(*owner));
        if let Some(Kind::Size(size)) = Kind::of(owner.profile().base, &name) {
            assert_eq!(resource::sliced(owner.profile().base, size), name);
        }
    }
    let verdict = resource::validate(&name).inspect_err(|cause| assert_text(cause));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    assert!(verdict.is_err() || name.chars().all(is_plain) && name.matches('/').count() == 1);
    verdict.is_ok()
}

/// The input is IDs separated by spaces. Each also serves as the name of a device.
pub fn shard(input: &[u8]) -> bool {
    static SAMPLE: LazyLock<Sample> =
        LazyLock::new(|| Sample::new(ROOT.path(), b"", DEVICES).unwrap());
    let ids =
        Vec::from_iter(String::from_utf8_lossy(input).split_terminator(' ').map(String::from));
    SAMPLE.takes_only_its_own_ids(&ids, input.len() % 5);
    for name in ids.iter().filter(|it| shard::is_device_name(it)) {
        let id = shard::cut_id(name, 1000, name);
        assert!(id.len() <= 63 && id.split_once("::").unwrap().0 == name);
    }
    ids.iter().any(|id| id == "GPU-a::1")
}

/// An error is one line of text about a line that exists, and both binaries can use the rest.
pub fn config(input: &[u8]) -> bool {
    let config = Config::parse(input).inspect_err(|error| {
        assert_text(&error.cause);
        assert!(error.line.is_none_or(|line| line <= input.len() as u64 + 2));
    });
    let Ok(config) = config else { return false };
    patch_for(&config, include_bytes!("../seeds/review/privileged"));
    Sample::new(ROOT.path(), input, DEVICES).unwrap();
    true
}

/// The input is an assignment and, after a `|`, a policy.
pub fn vnpu(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (assignment, policy) = text.split_once('|').unwrap_or((&text, ""));
    invariants::believes_only_sound_assignments(assignment, policy) > 0
}

fn patch_for(config: &Config, body: &[u8]) -> Option<json_patch::Patch> {
    // Without an API server, a review waits for nothing.
    let reply =
        Reviewer::new(config, &CLUSTER).answer(Phase::Mutating, body).now_or_never().unwrap();
    let reply = reply.inspect_err(|cause| assert_text(cause)).ok()?;
    let mut response = serde_json::from_slice::<Value>(&reply.json).unwrap()["response"].take();
    let warnings = response["warnings"].as_array().into_iter().flatten();
    warnings
        .chain([&response["status"]["message"]])
        .filter_map(Value::as_str)
        .for_each(assert_text);
    let ByteString(patch) = serde_json::from_value(response.get_mut("patch")?.take()).unwrap();
    Some(serde_json::from_slice(&patch).unwrap())
}

fn assert_text(message: &str) {
    assert!(!message.contains(char::is_control), "{message:?}");
}
