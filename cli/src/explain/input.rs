//! Reads manifests, and finds the pods and pod templates in them.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::anyhow;
use json_patch::jsonptr::Token;
use serde::Deserialize as _;
use serde_json::{Map, Value};
use shardgate_admission::Denial;
use shardgate_admission::pod::{ReviewedPod, check_containers, check_size};
use shardgate_core::outline::Outline;
use shardgate_core::resource::is_meant_as_accelerator;
use shardgate_core::text::{self, FileError};
use shardgate_core::yaml;

use super::bounded::Bounded;
use super::place::Fault;
use super::spelling;
use crate::output;

const MAX_WARNINGS: usize = 100;
/// The kinds of Kubernetes itself that must hold a pod, and where.
const WORKLOADS: [(&str, &str); 9] = [
    ("CronJob", "/spec/jobTemplate/spec/template"),
    ("DaemonSet", "/spec/template"),
    ("Deployment", "/spec/template"),
    ("Job", "/spec/template"),
    ("Pod", ""),
    ("PodTemplate", "/template"),
    ("ReplicaSet", "/spec/template"),
    ("ReplicationController", "/spec/template"),
    ("StatefulSet", "/spec/template"),
];

pub(crate) struct Object {
    pub(super) value: Value,
    /// Each pod in the object, with the JSON Pointer to it.
    pub(super) pods: Vec<(String, ReviewedPod)>,
    /// Why the webhook would not even read one of its pods.
    pub(super) too_large: Option<Denial>,
}

impl Object {
    /// For a pod that no file holds.
    pub(crate) fn of_pod(value: Value) -> anyhow::Result<Self> {
        let pods = vec![(String::new(), ReviewedPod::deserialize(&value)?)];
        Ok(Self { value, pods, too_large: None })
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        self.value["metadata"]["namespace"].as_str().filter(|it| !it.is_empty())
    }

    /// Finds an accelerator request outside the pods, from which some controller must make its own.
    /// Returns the JSON Pointer to it.
    pub(super) fn unread_request(&self) -> Option<String> {
        let pods = BTreeSet::from_iter(self.pods.iter().map(|(place, _)| place.as_str()));
        if pods.contains("") {
            return None;
        }
        let mut found = None;
        walk(&self.value["spec"], &mut "/spec".to_owned(), &mut |value, place| {
            if found.is_none() && (place.ends_with("/limits") || place.ends_with("/requests")) {
                let mut names = value.as_object().into_iter().flat_map(Map::keys);
                let name = names.find(|name| is_meant_as_accelerator(name));
                found = name.map(|name| format!("{place}/{}", Token::new(name).encoded()));
            } else if found.is_none() && value.as_str().is_some_and(is_patch_for_devices) {
                found = Some(place.to_owned());
            }
            !pods.contains(place)
        });
        found
    }

    /// Names the object as kubectl would: `deployment/web`.
    pub(super) fn title(&self) -> String {
        let metadata = &self.value["metadata"];
        let name = metadata["name"].as_str().or(metadata["generateName"].as_str());
        let kind = self.value["kind"].as_str().unwrap_or_default().to_lowercase();
        format!("{kind}/{}", name.unwrap_or("(unnamed)"))
    }
}

pub(crate) fn read(path: &Path) -> anyhow::Result<Vec<Object>> {
    let (name, bytes) = crate::input::read(path)?;
    let (objects, warnings) = parse(&bytes).map_err(|error| anyhow!(error.in_file(&name)))?;
    warnings.iter().for_each(|it| output::complain("warning", &it.in_file(&name)));
    Ok(objects)
}

/// Returns the objects, and warnings about unknown keys that do not change the result.
fn parse(bytes: &[u8]) -> Result<(Vec<Object>, Vec<FileError>), FileError> {
    let text = text::decode(bytes)?;
    let outline = LazyCell::new(|| yaml::manifests::<Outline>(&text).unwrap_or_default());
    let mut objects = Vec::new();
    let mut warnings = Vec::new();
    for (index, document) in yaml::manifests::<Bounded>(&text)?.into_iter().enumerate() {
        let locate = |fault: Fault| fault.locate(&outline, index);
        let mut unknown = Vec::new();
        collect(document.value.0, &mut objects, &mut unknown).map_err(locate)?;
        warnings.extend(unknown.into_iter().take(MAX_WARNINGS - warnings.len()).map(locate));
    }
    if objects.is_empty() {
        return Err(FileError::at(0, "there is no object in it; give a Pod or a workload"));
    }
    Ok((objects, warnings))
}

fn collect(
    mut value: Value,
    objects: &mut Vec<Object>,
    unknown: &mut Vec<Fault>,
) -> Result<(), Fault> {
    let kind = value["kind"].as_str().map(str::to_owned);
    let kind = kind.ok_or_else(|| Fault::new("this is no Kubernetes object; it needs a `kind`"))?;
    if let Some(item_kind) = kind.strip_suffix("List")
        && let Some(Value::Array(items)) = value.get_mut("items").map(Value::take)
    {
        for (index, mut item) in items.into_iter().enumerate() {
            // The API server's own lists leave the kind of their items out.
            if let Some(fields) = item.as_object_mut()
                && !item_kind.is_empty()
            {
                fields.entry("kind").or_insert(item_kind.into());
            }
            let place = format!("/items/{index}");
            let mut warnings = Vec::new();
            collect(item, objects, &mut warnings).map_err(|it| it.under(&place))?;
            unknown.extend(warnings.into_iter().map(|it| it.under(&place)));
        }
        return Ok(());
    }
    let mut pods = Vec::new();
    let mut too_large = None;
    for place in places(&kind, &value)? {
        let Some(pod) = value.pointer(&place) else {
            return Err(Fault::new(format!("this {kind} has no `template`; add it")));
        };
        if let Err(cause) = check_limits(pod) {
            too_large = Some(cause);
            continue;
        }
        let mut warnings = Vec::new();
        let pod = spelling::read(pod, &mut warnings).map_err(|it| it.under(&place))?;
        unknown.extend(warnings.into_iter().map(|it| it.under(&place)));
        pods.push((place, pod));
    }
    objects.push(Object { value, pods, too_large });
    Ok(())
}

/// Pointers to the pods of an object.
fn places(kind: &str, object: &Value) -> Result<Vec<String>, Fault> {
    // Volcano has a `Job` of its own, so the kind is not enough. Custom groups have a dot.
    let is_built_in = object["apiVersion"].as_str().is_none_or(|it| !it.contains('.'));
    match WORKLOADS.iter().find(|it| is_built_in && it.0 == kind) {
        Some((_, place)) => Ok(vec![(*place).to_owned()]),
        None if is_built_in && has_containers(object) => {
            Err(Fault::new("write the kind as `Pod`").under("/kind"))
        }
        None => Ok(templates(&object["spec"])),
    }
}

/// Searches a custom kind, which may keep any number of pod templates at any depth.
fn templates(spec: &Value) -> Vec<String> {
    let mut places = Vec::new();
    walk(spec, &mut "/spec".to_owned(), &mut |value, place| {
        places.extend(has_containers(value).then(|| place.to_owned()));
        !has_containers(value)
    });
    places
}

/// Shows `visit` a value with its JSON Pointer and, if it returns true, all that is below it.
fn walk(value: &Value, place: &mut String, visit: &mut impl FnMut(&Value, &str) -> bool) {
    if !visit(value, place) {
        return;
    }
    let fields = value.as_object().into_iter().flatten().map(|(key, it)| (Token::new(key), it));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(n, it)| (n.into(), it));
    for (token, child) in fields.chain(items) {
        let length = place.len();
        place.extend(["/", token.encoded()]);
        walk(child, place, visit);
        place.truncate(length);
    }
}

/// Applies the webhook's limits before the pod is read into Kubernetes' types, which are large.
fn check_limits(pod: &Value) -> Result<(), Denial> {
    check_size(&pod.to_string())?;
    let lists = ["containers", "initContainers", "ephemeralContainers"];
    let containers: usize =
        lists.iter().filter_map(|it| pod["spec"][it].as_array()).map(Vec::len).sum();
    check_containers(containers)
}

/// Whether a text is a part of a pod that asks for an accelerator, as Argo's `podSpecPatch` can be.
fn is_patch_for_devices(text: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"./-_".contains(c));
    (text.contains("limits") || text.contains("requests")) && words.any(is_meant_as_accelerator)
}

fn has_containers(value: &Value) -> bool {
    value["spec"]["containers"].is_array()
}
