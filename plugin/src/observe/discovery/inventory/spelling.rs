//! Rejects misspelt keys. Ignoring a misspelt `memory_status` would hide an unhealthy device.

use shardgate_core::keyword::misspelt;
use shardgate_core::outline::Outline;
use shardgate_core::text::{FileError, quoted};
use shardgate_core::yaml;

const ENTRY: &[&str] =
    &["manufacturer", "index", "uuid", "name", "memory", "cores", "memory_status", "appendix"];
const APPENDIX: &[&str] = &[
    "bdf",
    "numa",
    "minor_number",
    "card_id",
    "renderd_id",
    "physical_id",
    "mig",
    "mig_devices",
    "peers",
    "kfd_id",
    "integrated",
];

pub(super) fn check_spelling(text: &str) -> Result<(), FileError> {
    for entry in yaml::parse::<Vec<Outline>>(text)?.unwrap_or_default() {
        if let Some((key, line)) = entry.keys().find(|(key, _)| APPENDIX.contains(key)) {
            return Err(FileError::at(line, format!("`{key}` belongs under `appendix`")));
        }
        check(&entry, ENTRY)?;
        entry.get("appendix").map_or(Ok(()), |(_, appendix)| check(appendix, APPENDIX))?;
    }
    Ok(())
}

fn check(outline: &Outline, known: &[&str]) -> Result<(), FileError> {
    for (key, line) in outline.keys().filter(|(key, _)| !known.contains(key)) {
        if let Some(meant) = misspelt(key, known.iter().copied()) {
            let cause = format!("unknown key {}; did you mean `{meant}`?", quoted(key));
            return Err(FileError::at(line, cause));
        }
    }
    Ok(())
}
