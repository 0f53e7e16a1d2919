//! Manifests in, and the pods that they hold out.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context as _, anyhow, ensure};
use serde_json::Value;
use shardgate_core::text::{self, FileError};
use shardgate_core::yaml;
use shardgate_webhook::pod::Pod;

use super::spelling::{self, Fault};
use crate::output;

const MAX_BYTES: u64 = 8 << 20;
const MAX_DOUBTS: usize = 100;
/// Where kinds keep a pod: CronJob; the other workloads, and many custom ones; PodTemplate.
const TEMPLATES: [&str; 3] = ["/spec/jobTemplate/spec/template", "/spec/template", "/template"];
const WORKLOADS: [&str; 8] = [
    "CronJob",
    "DaemonSet",
    "Deployment",
    "Job",
    "PodTemplate",
    "ReplicaSet",
    "ReplicationController",
    "StatefulSet",
];

pub(super) struct Object {
    pub(super) value: Value,
    /// With the pointer to it.
    pub(super) pod: Option<(&'static str, Pod)>,
}

impl Object {
    pub(super) fn pod_pointer(&self) -> &'static str {
        self.pod.as_ref().map_or("", |it| it.0)
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        self.value["metadata"]["namespace"].as_str().filter(|it| !it.is_empty())
    }

    /// As kubectl would call it.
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
    if is_input {
        take(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut it| take(&mut it))
    }
    .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is over the limit of 8 MiB; split it");
    let (objects, doubts) = parse(&bytes).map_err(|error| anyhow!(error.in_file(&name)))?;
    doubts.iter().for_each(|doubt| output::complain("warning", &doubt.in_file(&name)));
    Ok(objects)
}

/// Also returns what looks wrong, and does not change the result.
fn parse(bytes: &[u8]) -> Result<(Vec<Object>, Vec<FileError>), FileError> {
    let text = text::decode(bytes)?;
    let lines = Vec::from_iter(text.lines());
    let (mut objects, mut doubts) = (Vec::new(), Vec::new());
    for document in yaml::documents::<Value>(&text)? {
        let locate = |fault: Fault| fault.locate(&lines, document.referenced.line());
        let mut unknown = Vec::new();
        collect(document.value.clone(), &mut objects, &mut unknown).map_err(locate)?;
        doubts.extend(unknown.into_iter().take(MAX_DOUBTS - doubts.len()).map(locate));
    }
    if objects.is_empty() {
        return Err(FileError::at(0, "there is no object in it; give a Pod or a workload"));
    }
    Ok((objects, doubts))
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
        for mut item in items {
            // The API server's own lists leave the kind of their items out.
            if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
                fields.entry("kind").or_insert(item_kind.into());
            }
            collect(item, objects, unknown)?;
        }
        return Ok(());
    }
    let is_workload = WORKLOADS.contains(&kind.as_str());
    let holds_pod = |at: &&str| {
        value.pointer(at).is_some_and(|it| is_workload || it["spec"]["containers"].is_array())
    };
    let pointer = if kind == "Pod" { Some("") } else { TEMPLATES.into_iter().find(holds_pod) };
    let pod = match pointer.and_then(|at| Some((at, value.pointer(at)?))) {
        Some((at, pod)) => Some((at, spelling::read(pod, unknown)?)),
        None if is_workload => {
            return Err(Fault::new(format!("this {kind} has no `template`; add it")));
        }
        None if value["spec"]["containers"].is_array() && kind.eq_ignore_ascii_case("pod") => {
            return Err(Fault::new("write the kind as `Pod`"));
        }
        None => None,
    };
    objects.push(Object { value, pod });
    Ok(())
}
