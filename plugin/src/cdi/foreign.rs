//! Reads a spec that another tool wrote.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use shardgate_core::yaml::or_default;

use crate::edits::{Edits, Mount};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ForeignSpec {
    pub(super) kind: String,
    devices: Vec<Entry>,
    #[serde(default, deserialize_with = "or_default")]
    container_edits: ContainerEdits,
}

impl ForeignSpec {
    /// Each qualified name, with all of its edits that the kubelet could apply without CDI.
    pub(super) fn devices(&self) -> impl Iterator<Item = (String, Edits)> {
        self.devices.iter().map(|Entry { name, container_edits }| {
            let mut edits = Edits::default();
            self.container_edits.add_to(&mut edits);
            container_edits.add_to(&mut edits);
            (format!("{}={name}", self.kind), edits)
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    #[serde(default, deserialize_with = "or_default")]
    container_edits: ContainerEdits,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerEdits {
    env: Option<Vec<String>>,
    device_nodes: Option<Vec<DeviceNode>>,
    mounts: Option<Vec<BindMount>>,
    hooks: Option<Vec<Hook>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    host_path: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BindMount {
    host_path: String,
    container_path: String,
    options: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Hook {
    args: Option<Vec<String>>,
}

impl ContainerEdits {
    fn add_to(&self, edits: &mut Edits) {
        let variables = self.env.iter().flatten().filter_map(|it| it.split_once('='));
        edits.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
        for DeviceNode { path, host_path } in self.device_nodes.iter().flatten() {
            edits.nodes.insert(path.clone(), host_path.as_ref().unwrap_or(path).clone());
        }
        for BindMount { host_path, container_path, options } in self.mounts.iter().flatten() {
            let read_only = options.iter().flatten().any(|option| option == "ro");
            edits
                .mounts
                .insert(container_path.clone(), Mount { host_path: host_path.clone(), read_only });
        }
        // Hooks cannot be passed on. Without the links that they make, no program would find
        // `libcuda.so.1`, so each link becomes a second mount of its target.
        let links = self.links();
        for link in links.keys() {
            let targets = std::iter::successors(links.get(link), |target| links.get(*target));
            let mount =
                targets.take(links.len()).find_map(|target| edits.mounts.get(target)).cloned();
            edits.mounts.extend(mount.map(|mount| (link.clone(), mount)));
        }
    }

    /// The `create-symlinks --link TARGET::LINK` of NVIDIA's hooks, as link to target.
    fn links(&self) -> BTreeMap<String, String> {
        let hooks = self.hooks.iter().flatten().filter_map(|hook| hook.args.as_ref());
        let arguments =
            hooks.filter(|args| args.iter().any(|it| it == "create-symlinks")).flatten();
        let link = |(target, link): (&str, &str)| {
            let mut resolved = PathBuf::new();
            for part in Path::new(link).parent()?.join(target).components() {
                if part == Component::ParentDir {
                    resolved.pop();
                } else {
                    resolved.push(part);
                }
            }
            Some((link.to_owned(), resolved.to_str()?.to_owned()))
        };
        arguments.filter_map(|argument| argument.split_once("::")).filter_map(link).collect()
    }
}
