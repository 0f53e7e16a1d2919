//! Turns the edits of another tool's spec into what the kubelet can apply without CDI.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::format::{BindMount, ContainerEdits};
use crate::model::{Edits, Mount};

impl ContainerEdits {
    pub(crate) fn add_to(&self, edits: &mut Edits) {
        let variables = self.env.iter().filter_map(|it| it.split_once('='));
        edits.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
        for node in &self.device_nodes {
            edits.nodes.insert(node.path.clone(), node.source().to_owned());
        }
        for BindMount { host_path, container_path, options, .. } in &self.mounts {
            let read_only = options.iter().any(|option| option == "ro");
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
        let hooks = self.hooks.iter().map(|hook| &hook.args);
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
