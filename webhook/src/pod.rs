//! The few parts of a pod that admission reads.
//!
//! We never serialise these types, so a field that they do not know cannot be lost from the pod.

use std::collections::BTreeMap;
use std::fmt;

use json_patch::jsonptr::PointerBuf;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::quantity;
use shardgate_core::yaml::or_default;

/// Three bytes of JSON can make a container, so the size of a review does not bound our memory.
pub const MAX_VALUES: usize = 50_000;
/// Linux takes no longer path. Each mount copies its volume's, so this also bounds our time.
const MAX_PATH_BYTES: usize = 4096;

#[derive(Debug, Deserialize)]
pub struct Pod {
    pub(crate) metadata: Option<Metadata>,
    pub(crate) spec: Spec,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    name: Option<String>,
    generate_name: Option<String>,
    pub(crate) annotations: Option<BTreeMap<String, String>>,
    #[serde(default, deserialize_with = "or_default")]
    owner_references: Vec<OwnerReference>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spec {
    #[serde(default, deserialize_with = "or_default")]
    containers: Vec<Container>,
    #[serde(default, deserialize_with = "or_default")]
    init_containers: Vec<Container>,
    #[serde(default, deserialize_with = "or_default")]
    ephemeral_containers: Vec<Container>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) node_selector: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) overhead: BTreeMap<String, Value>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) tolerations: Vec<Toleration>,
    #[serde(default, deserialize_with = "or_default")]
    volumes: Vec<Volume>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) resource_claims: Vec<PodClaim>,
    pub(crate) scheduler_name: Option<String>,
    pub(crate) node_name: Option<String>,
    pub(crate) runtime_class_name: Option<String>,
    pub(crate) termination_grace_period_seconds: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Container {
    pub(crate) name: String,
    restart_policy: Option<String>,
    resources: Option<Resources>,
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
    pub(crate) env: Vec<Variable>,
    #[serde(deserialize_with = "or_default")]
    env_from: Vec<Import>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Variable {
    pub(crate) name: String,
    value: Option<String>,
    value_from: Option<IgnoredAny>,
}

/// Shows only the name, because the value may be a secret.
impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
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
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    host_path: Option<HostPath>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct HostPath {
    path: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodClaim {
    pub(crate) name: String,
    pub(crate) resource_claim_template_name: Option<String>,
}

/// A container's use of one of its pod's claims.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct UsedClaim {
    pub(crate) name: String,
    pub(crate) request: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    effect: Option<String>,
}

pub(crate) type HostVolumes<'a> = BTreeMap<&'a str, &'a str>;

/// Where a container stands in its pod.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    list: &'static str,
    index: usize,
}

impl Pod {
    /// The name to log. A controller's pod has no name yet, so its `generateName` stands in.
    pub fn name(&self) -> Option<&str> {
        let metadata = self.metadata.as_ref()?;
        metadata.name.as_deref().or(metadata.generate_name.as_deref())
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.as_ref()?.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn annotation_keys(&self) -> impl Iterator<Item = &str> {
        self.metadata
            .iter()
            .flat_map(|it| &it.annotations)
            .flat_map(BTreeMap::keys)
            .map(String::as_str)
    }

    pub(crate) fn controller(&self) -> Option<&OwnerReference> {
        self.metadata.as_ref()?.owner_references.iter().find(|it| it.controller == Some(true))
    }

    /// The ResourceClaimTemplates that it names.
    pub(crate) fn templates(&self) -> impl Iterator<Item = &str> {
        self.spec.resource_claims.iter().filter_map(|it| it.resource_claim_template_name.as_deref())
    }

    /// The path of each volume that is a part of the host, by the volume's name.
    pub(crate) fn host_volumes(&self) -> HostVolumes<'_> {
        let volumes = self.spec.volumes.iter();
        let paths = volumes.filter_map(|it| Some((&*it.name, &*it.host_path.as_ref()?.path)));
        paths.filter(|(_, path)| path.len() <= MAX_PATH_BYTES).collect()
    }

    /// The containers, then the init containers, which include the sidecars.
    pub(crate) fn containers(&self) -> impl Iterator<Item = (Place, &Container)> {
        placed("containers", &self.spec.containers)
            .chain(placed("initContainers", &self.spec.init_containers))
    }

    pub(crate) fn ephemeral_containers(&self) -> impl Iterator<Item = (Place, &Container)> {
        placed("ephemeralContainers", &self.spec.ephemeral_containers)
    }
}

impl Container {
    /// The extended resources, with limits and requests merged. A limit wins unless it is 0.
    pub(crate) fn resources(&self) -> BTreeMap<String, Value> {
        let Some(Resources { limits, requests, .. }) = &self.resources else {
            return BTreeMap::new();
        };
        let limits = limits
            .iter()
            .filter(|(name, it)| amount(it) != Some(0.0) || !requests.contains_key(*name));
        let extended = requests.iter().chain(limits).filter(|(name, _)| name.contains('/'));
        extended.map(|(name, quantity)| (name.clone(), quantity.clone())).collect()
    }

    pub(crate) fn claims(&self) -> &[UsedClaim] {
        self.resources.as_ref().map_or(&[], |resources| &resources.claims)
    }

    pub(crate) fn resource_maps(&self) -> Option<[(&'static str, &BTreeMap<String, Value>); 2]> {
        self.resources.as_ref().map(|it| [("limits", &it.limits), ("requests", &it.requests)])
    }

    /// Whether `env` sets this variable exactly once, to `value`. For `None`, whether it is unset.
    pub(crate) fn has_only(&self, name: &str, value: Option<&str>) -> bool {
        let mut entries = self.env.iter().filter(|variable| variable.name == name);
        let Some(first) = entries.next() else { return value.is_none() };
        // The API server leaves an empty value out.
        let written = first.value.as_deref().unwrap_or_default();
        first.value_from.is_none() && Some(written) == value && entries.next().is_none()
    }

    /// Whether an `envFrom` could bring this variable in.
    pub(crate) fn may_import(&self, name: &str) -> bool {
        self.env_from.iter().any(|it| name.starts_with(it.prefix.as_deref().unwrap_or_default()))
    }

    /// Returns `None` if the container has no `capabilities` field at all.
    pub(crate) fn added_capabilities(&self) -> Option<&[String]> {
        self.security_context.capabilities.as_ref().map(|it| it.add.as_deref().unwrap_or_default())
    }

    /// Whether this init container keeps running beside the others.
    pub(crate) fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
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
        let root = volumes.get(&*self.name).filter(|_| self.sub_path_expr.is_none())?;
        Some(self.sub_path.as_ref().map_or(root.to_string(), |below| format!("{root}/{below}")))
    }
}

impl PodClaim {
    /// Whether it names a template that the webhook makes.
    pub(crate) fn is_ours(&self) -> bool {
        self.resource_claim_template_name.as_ref().is_some_and(|it| it.starts_with(CLAIM_PREFIX))
    }
}

impl Toleration {
    /// Whether it tolerates a taint with this key and effect, whatever the taint's value.
    pub(crate) fn covers(&self, key: &str, effect: &str) -> bool {
        let allows = |field: &Option<String>, value| {
            field.as_ref().is_none_or(|it| it.is_empty() || it == value)
        };
        self.operator.as_deref() == Some("Exists")
            && allows(&self.key, key)
            && allows(&self.effect, effect)
    }
}

impl Place {
    pub(crate) fn is_init(self) -> bool {
        self.list == "initContainers"
    }

    /// The pointer to a field of this container.
    pub(crate) fn field(self, path: &[&str]) -> String {
        let index = self.index.to_string();
        pointer(["spec", self.list, &index].iter().chain(path).copied())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    #[serde(deserialize_with = "or_default")]
    limits: BTreeMap<String, Value>,
    #[serde(deserialize_with = "or_default")]
    requests: BTreeMap<String, Value>,
    #[serde(deserialize_with = "or_default")]
    claims: Vec<UsedClaim>,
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

#[derive(Debug, Deserialize)]
struct Import {
    prefix: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    pre_stop: Option<Hook>,
    post_start: Option<Hook>,
}

#[derive(Debug, Deserialize)]
struct Hook {
    sleep: Option<Sleep>,
}

#[derive(Debug, Deserialize)]
struct Sleep {
    #[serde(default)]
    seconds: i64,
}

/// The most that containers use at one time, given in their pod's order. Init containers run one by
/// one, but a sidecar keeps running beside every container that starts after it.
pub(crate) fn at_once<'a>(amounts: impl Iterator<Item = (Place, &'a Container, f64)>) -> f64 {
    let (mut ordinary, mut sidecars, mut peak) = (0.0, 0.0, 0.0_f64);
    for (place, container, amount) in amounts {
        match (place.is_init(), container.is_sidecar()) {
            (false, _) => ordinary += amount,
            (true, true) => sidecars += amount,
            (true, false) => peak = peak.max(sidecars + amount),
        }
    }
    peak.max(ordinary + sidecars)
}

/// Builds a JSON Pointer, escaping any `/` in a key.
pub(crate) fn pointer<'a>(keys: impl IntoIterator<Item = &'a str>) -> String {
    PointerBuf::from_tokens(keys).to_string()
}

/// Fails for a pod or review that the webhook would refuse to read.
pub fn check_size(json: &str) -> Result<(), String> {
    match json.len() > 2 * MAX_VALUES && commas(json) >= MAX_VALUES {
        true => Err(format!("it has over {MAX_VALUES} values; move some into a ConfigMap")),
        false => Ok(()),
    }
}

/// Counts the commas outside strings, which is about the number of values.
fn commas(json: &str) -> usize {
    let (mut count, mut in_string, mut bytes) = (0, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b',' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

fn placed<'a>(
    list: &'static str,
    all: &'a [Container],
) -> impl Iterator<Item = (Place, &'a Container)> {
    all.iter().enumerate().map(move |(index, container)| (Place { list, index }, container))
}

/// Reads a quantity. The API server sends strings, but a manifest may hold a number or null.
pub(crate) fn amount(quantity: &Value) -> Option<f64> {
    match quantity {
        Value::String(text) => quantity::parse(text.trim()),
        Value::Null => Some(0.0),
        other => other.as_f64(),
    }
}
