//! Reads another tool's spec, and refuses it where a container runtime would.

use shardgate_core::outline::Outline;
use shardgate_core::text::{FileError, quoted};
use shardgate_core::yaml;

use super::format::SpecDocument;

/// The versions whose keys we know. A later one may have more.
const KNOWN_VERSIONS: [&str; 8] =
    ["0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0"];
const OF_SPEC: &str = "cdiVersion kind annotations devices containerEdits";
const OF_DEVICE: &str = "name annotations containerEdits";
const OF_EDITS: &str = "env deviceNodes netDevices hooks mounts intelRdt additionalGids";
/// The keys of each item in the lists of the edits.
const OF_ITEMS: [(&str, &str); 3] = [
    ("deviceNodes", "path hostPath type major minor fileMode permissions uid gid"),
    ("hooks", "hookName path args env timeout"),
    ("mounts", "hostPath containerPath options type"),
];

pub(super) fn parse(bytes: &[u8]) -> Result<Option<SpecDocument>, FileError> {
    let Some(document) = yaml::parse_foreign::<SpecDocument>(bytes)? else { return Ok(None) };
    if document.cdi_version.is_empty() {
        return Err(FileError::at(0, "it has no `cdiVersion`"));
    }
    if KNOWN_VERSIONS.contains(&document.cdi_version.trim_start_matches('v')) {
        check_spec(&yaml::parse_foreign(bytes)?.unwrap_or_default())?;
    }
    Ok(Some(document))
}

fn check_spec(spec: &Outline) -> Result<(), FileError> {
    check_keys(spec, OF_SPEC)?;
    check_edits(spec)?;
    for device in items(spec, "devices") {
        check_keys(device, OF_DEVICE)?;
        check_edits(device)?;
    }
    Ok(())
}

fn check_edits(owner: &Outline) -> Result<(), FileError> {
    let Some((_, edits)) = owner.get("containerEdits") else { return Ok(()) };
    check_keys(edits, OF_EDITS)?;
    for (list, known) in OF_ITEMS {
        items(edits, list).try_for_each(|item| check_keys(item, known))?;
    }
    Ok(())
}

/// Go matches keys in any case.
fn check_keys(map: &Outline, known: &str) -> Result<(), FileError> {
    let is_known = |key: &str| known.split(' ').any(|word| word.eq_ignore_ascii_case(key));
    match map.keys().find(|(key, _)| !is_known(key)) {
        Some((key, line)) => Err(FileError::at(line, format!("CDI has no key {}", quoted(key)))),
        None => Ok(()),
    }
}

fn items<'a>(map: &'a Outline, key: &str) -> impl Iterator<Item = &'a Outline> {
    map.get(key).into_iter().flat_map(|(_, list)| list.entries()).map(|(.., item)| item)
}
