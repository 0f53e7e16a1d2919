//! The plugin's modules use each other only in the order that its `lib.rs` gives.

use std::fs;
use std::path::{Path, PathBuf};

use shardgate_tests::repository;

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn a_module_of_the_plugin_uses_only_those_after_it() {
    let root = repository("plugin/src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let listed = lib.split_once("which a test checks:").unwrap().1.split_once('.').unwrap().0;
    let order = Vec::from_iter(listed.split('`').skip(1).step_by(2));
    let rank = |text: &str| {
        let name = text.split(|c: char| !c.is_ascii_lowercase() && c != '_').next().unwrap();
        order.iter().position(|it| *it == name).unwrap_or_else(|| panic!("lib.rs lacks `{name}`"))
    };
    for file in
        sources(&root).iter().filter(|it| !it.ends_with("lib.rs") && !it.ends_with("main.rs"))
    {
        let own = rank(file.strip_prefix(&root).unwrap().to_str().unwrap());
        for used in fs::read_to_string(file).unwrap().split("crate::").skip(1).map(rank) {
            assert!(used >= own, "{} uses `{}`", file.display(), order[used]);
        }
    }
}
