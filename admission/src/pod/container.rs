//! The few parts of a container that admission reads.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use shardgate_core::quantity;
use shardgate_core::yaml::or_default;

use super::{HostVolumes, pointer};

/// A container, and where it stands in its pod.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PodContainer<'a> {
    pub(crate) spec: &'a ContainerSpec,
    list: ContainerList,
    index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ContainerList {
    Ordinary,
    Init,
    Ephemeral,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ContainerSpec {
    pub(crate) name: String,
    restart_policy: Option<String>,
    pub(crate) resources: Option<ResourceRequirements>,
    #[serde(deserialize_with = "or_default")]
    security_context: SecurityContext,
    #[serde(deserialize_with = "or_default")]
    pub(crate) volume_mounts: Vec<VolumeMount>,
    #[serde(deserialize_with = "or_default")]
    pub(crate) volume_devices: Vec<VolumeDevice>,
    pub(crate) termination_message_path: Option<String>,
    #[serde(deserialize_with = "or_default")]
    lifecycle: Lifecycle,
    #[serde(deserialize_with = "or_default")]
    pub(crate) env: Vec<EnvVar>,
    #[serde(deserialize_with = "or_default")]
    env_from: Vec<EnvFrom>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourceRequirements {
    #[serde(deserialize_with = "or_default")]
    pub(crate) limits: BTreeMap<String, Amount>,
    #[serde(deserialize_with = "or_default")]
    pub(crate) requests: BTreeMap<String, Amount>,
    #[serde(deserialize_with = "or_default")]
    claims: Vec<UsedClaim>,
}

/// A quantity, or `None` if it cannot be read. The API server validates a pod only after us.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct Amount(pub(crate) Option<f64>);

/// A container's use of one of its pod's claims.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct UsedClaim {
    pub(crate) name: String,
    pub(crate) request: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct EnvVar {
    pub(crate) name: String,
    value: Option<String>,
    value_from: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
struct EnvFrom {
    prefix: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VolumeMount {
    pub(crate) name: String,
    pub(crate) mount_path: String,
    sub_path: Option<String>,
    sub_path_expr: Option<IgnoredAny>,
    pub(crate) mount_propagation: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VolumeDevice {
    pub(crate) name: String,
    pub(crate) device_path: String,
}

#[derive(Debug, Default, Deserialize)]
struct SecurityContext {
    privileged: Option<bool>,
    capabilities: Option<Capabilities>,
}

#[derive(Debug, Deserialize)]
struct Capabilities {
    add: Option<Vec<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    pre_stop: Option<LifecycleHandler>,
    post_start: Option<LifecycleHandler>,
}

#[derive(Debug, Deserialize)]
struct LifecycleHandler {
    sleep: Option<Sleep>,
}

#[derive(Debug, Deserialize)]
struct Sleep {
    #[serde(default)]
    seconds: i64,
}

impl ContainerList {
    pub(super) fn of(self, specs: &[ContainerSpec]) -> impl Iterator<Item = PodContainer<'_>> {
        specs.iter().enumerate().map(move |(index, spec)| PodContainer { spec, list: self, index })
    }
}

impl Deref for PodContainer<'_> {
    type Target = ContainerSpec;

    fn deref(&self) -> &ContainerSpec {
        self.spec
    }
}

impl PodContainer<'_> {
    pub(crate) fn is_init(self) -> bool {
        self.list == ContainerList::Init
    }

    /// Whether it is an init container that keeps running beside the others.
    pub(crate) fn is_sidecar(self) -> bool {
        self.is_init() && self.restart_policy.as_deref() == Some("Always")
    }

    /// Whether it ends before the next container starts.
    pub(crate) fn runs_alone(self) -> bool {
        self.is_init() && !self.is_sidecar()
    }

    /// The JSON Pointer to one of its fields.
    pub(crate) fn field(self, path: &[&str]) -> String {
        let list = match self.list {
            ContainerList::Ordinary => "containers",
            ContainerList::Init => "initContainers",
            ContainerList::Ephemeral => "ephemeralContainers",
        };
        pointer(["spec", list, &self.index.to_string()].iter().chain(path).copied())
    }
}

impl ContainerSpec {
    /// The extended resources, with limits and requests merged. A limit wins unless it is 0.
    pub(crate) fn amounts(&self) -> BTreeMap<&str, Amount> {
        let Some(ResourceRequirements { limits, requests, .. }) = &self.resources else {
            return BTreeMap::new();
        };
        let limits = limits
            .iter()
            .filter(|(name, amount)| !amount.is_zero() || !requests.contains_key(*name));
        let extended = requests.iter().chain(limits).filter(|(name, _)| name.contains('/'));
        extended.map(|(name, amount)| (name.as_str(), *amount)).collect()
    }

    /// How much it asks for of one extended resource.
    pub(crate) fn count_of(&self, name: &str) -> Option<u64> {
        self.amounts().get(name)?.whole()
    }

    /// How much it requests of a resource such as `cpu`. The API server fills that in from the limit.
    pub(crate) fn request_of(&self, name: &str) -> f64 {
        let Some(ResourceRequirements { limits, requests, .. }) = &self.resources else {
            return 0.0;
        };
        requests.get(name).or(limits.get(name)).and_then(|amount| amount.0).unwrap_or(0.0)
    }

    pub(crate) fn claims(&self) -> &[UsedClaim] {
        self.resources.as_ref().map_or(&[], |resources| &resources.claims)
    }

    /// Whether `env` sets this variable exactly once, to `value`. For `None`, whether it is unset.
    pub(crate) fn has_only(&self, name: &str, value: Option<&str>) -> bool {
        let mut entries = self.env.iter().filter(|variable| variable.name == name);
        let Some(first) = entries.next() else { return value.is_none() };
        // The API server leaves an empty value out.
        let written = first.value.as_deref().unwrap_or_default();
        first.value_from.is_none() && Some(written) == value && entries.next().is_none()
    }

    pub(crate) fn sets(&self, variable: &str) -> bool {
        !self.has_only(variable, None)
    }

    /// Whether an `envFrom` could bring this variable in.
    pub(crate) fn may_import(&self, name: &str) -> bool {
        let mut prefixes = self.env_from.iter().map(|source| source.prefix.as_deref());
        prefixes.any(|prefix| name.starts_with(prefix.unwrap_or_default()))
    }

    /// Returns `None` if the container has no `capabilities` field at all.
    pub(crate) fn added_capabilities(&self) -> Option<&[String]> {
        Some(self.security_context.capabilities.as_ref()?.add.as_deref().unwrap_or_default())
    }

    pub(crate) fn is_privileged(&self) -> bool {
        self.security_context.privileged == Some(true)
    }

    /// The hooks that sleep, each with its seconds.
    pub(crate) fn sleeps(&self) -> impl Iterator<Item = (&'static str, i64)> {
        let Lifecycle { pre_stop, post_start } = &self.lifecycle;
        [("preStop", pre_stop), ("postStart", post_start)]
            .into_iter()
            .filter_map(|(name, hook)| Some((name, hook.as_ref()?.sleep.as_ref()?.seconds)))
    }
}

impl VolumeMount {
    /// The host's path that it mounts, if it mounts one that admission can know.
    pub(crate) fn host_path(&self, volumes: &HostVolumes<'_>) -> Option<String> {
        if self.sub_path_expr.is_some() {
            return None;
        }
        let root = volumes.get(&*self.name)?;
        Some(self.sub_path.as_ref().map_or(root.to_string(), |below| format!("{root}/{below}")))
    }
}

impl Amount {
    pub(crate) fn is_zero(self) -> bool {
        self.0 == Some(0.0)
    }

    /// The API server takes only such an amount of an extended resource.
    pub(crate) fn whole(self) -> Option<u64> {
        let number = self.0?;
        (number >= 0.0 && number.trunc() == number).then_some(number as u64)
    }
}

/// The API server sends strings, but a manifest may hold a number or null.
impl From<Value> for Amount {
    fn from(quantity: Value) -> Self {
        Self(match quantity {
            Value::String(text) => quantity::parse(text.trim()),
            Value::Null => Some(0.0),
            other => other.as_f64(),
        })
    }
}

/// Shows only the name, because the value may be a secret.
impl fmt::Debug for EnvVar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The most that containers use at one time, given in their pod's order. Init containers run one by
/// one, but a sidecar keeps running beside every container that starts after it.
pub(crate) fn at_once<'a>(amounts: impl IntoIterator<Item = (PodContainer<'a>, f64)>) -> f64 {
    let mut ordinary = 0.0;
    let mut sidecars = 0.0;
    let mut peak = 0.0_f64;
    for (container, amount) in amounts {
        if container.runs_alone() {
            peak = peak.max(sidecars + amount);
        } else if container.is_sidecar() {
            sidecars += amount;
        } else {
            ordinary += amount;
        }
    }
    peak.max(ordinary + sidecars)
}
