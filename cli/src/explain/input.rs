//! Reads manifests, and finds the pods and pod templates in them.

use std::cell::LazyCell;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context as _, anyhow, ensure};
use json_patch::jsonptr::Token;
use serde_json::Value;
use shardgate_core::outline::Outline;
use shardgate_core::text::{self, FileError};
use shardgate_core::yaml;
use shardgate_webhook::pod::Pod;

use super::place::Fault;
use super::spelling;
use crate::output;

const MAX_BYTES: u64 = 8 << 20;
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

pub(super) struct Object {
    pub(super) value: Value,
    /// Each pod in the object, with the JSON Pointer to it.
    pub(super) pods: Vec<(String, Pod)>,
}

impl Object {
    pub(super) fn namespace(&self) -> Option<&str> {
        self.value["metadata"]["namespace"].as_str().filter(|it| !it.is_empty())
    }

    /// Names the object as kubectl would: `deployment/web`.
    pub(super) fn title(&self) -> String {
        let metadata = &self.value["metadata"];
        let name = metadata["name"].as_str().or(metadata["generateName"].as_str());
        let kind = self.value["kind"].as_str().unwrap_or_default().to_lowercase();
        format!("{kind}/{}", name.unwrap_or("(unnamed)"))
    }
}

pub(super) fn read(path: &Path) -> anyhow::Result<Vec<Object>> {
    let is_input = path == Path::new("-");
    let name = if is_input { "<stdin>".to_owned() } else { path.display().to_string() };
    let mut bytes = Vec::new();
    let mut take = |source: &mut dyn Read| source.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    let read = match is_input {
        true => take(&mut io::stdin()),
        false => File::open(path).and_then(|mut file| take(&mut file)),
    };
    read.with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is over the limit of 8 MiB; split it");
    let (objects, warnings) = parse(&bytes).map_err(|error| anyhow!(error.in_file(&name)))?;
    warnings.iter().for_each(|it| output::complain("warning", &it.in_file(&name)));
    Ok(objects)
}

/// Returns the objects, and warnings about unknown keys that do not change the result.
fn parse(bytes: &[u8]) -> Result<(Vec<Object>, Vec<FileError>), FileError> {
    let text = text::decode(bytes)?;
    let outline = LazyCell::new(|| yaml::manifests::<Outline>(&text).unwrap_or_default());
    let (mut objects, mut warnings) = (Vec::new(), Vec::new());
    for (index, document) in yaml::manifests::<Value>(&text)?.into_iter().enumerate() {
        let locate = |fault: Fault| fault.locate(&outline, index);
        let mut unknown = Vec::new();
        collect(document.value, &mut objects, &mut unknown).map_err(locate)?;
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
            if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
                fields.entry("kind").or_insert(item_kind.into());
            }
            let (place, mut warnings) = (format!("/items/{index}"), Vec::new());
            collect(item, objects, &mut warnings).map_err(|it| it.under(&place))?;
            unknown.extend(warnings.into_iter().map(|it| it.under(&place)));
        }
        return Ok(());
    }
    let mut pods = Vec::new();
    for place in places(&kind, &value)? {
        let Some(pod) = value.pointer(&place) else {
            return Err(Fault::new(format!("this {kind} has no `template`; add it")));
        };
        let mut warnings = Vec::new();
        let pod = spelling::read(pod, &mut warnings).map_err(|it| it.under(&place))?;
        unknown.extend(warnings.into_iter().map(|it| it.under(&place)));
        pods.push((place, pod));
    }
    objects.push(Object { value, pods });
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
        None => Ok(templates(&object["spec"], "/spec")),
    }
}

/// Searches a custom kind, which may keep any number of pod templates at any depth.
fn templates(value: &Value, place: &str) -> Vec<String> {
    let below = |token: Token<'_>, value| templates(value, &format!("{place}/{}", token.encoded()));
    match value {
        _ if has_containers(value) => vec![place.to_owned()],
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, it)| below(key.into(), it)).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().flat_map(|(index, it)| below(index.into(), it)).collect()
        }
        _ => Vec::new(),
    }
}

fn has_containers(value: &Value) -> bool {
    value["spec"]["containers"].is_array()
}
