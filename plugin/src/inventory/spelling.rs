//! Finds keys that were meant to be ours. A misspelt `memory_status` would pass for health.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use shardgate_core::keyword::misspelt;
use shardgate_core::text::{FileError, quoted};
use shardgate_core::yaml::{self, Spanned, error_at};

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
];

type Keys = BTreeMap<String, Spanned<IgnoredAny>>;

#[derive(Deserialize)]
struct Nested {
    appendix: Option<Keys>,
}

pub(super) fn check_spelling(text: &str) -> Result<(), FileError> {
    for keys in yaml::parse::<Vec<Keys>>(text)?.unwrap_or_default() {
        if let Some((key, place)) = keys.iter().find(|(key, _)| APPENDIX.contains(&key.as_str())) {
            return Err(error_at(place, format!("`{key}` belongs under `appendix`")));
        }
        check(&keys, ENTRY)?;
    }
    let entries = yaml::parse::<Vec<Nested>>(text)?.unwrap_or_default();
    entries.iter().flat_map(|it| &it.appendix).try_for_each(|keys| check(keys, APPENDIX))
}

fn check(keys: &Keys, known: &[&str]) -> Result<(), FileError> {
    for (key, place) in keys.iter().filter(|(key, _)| !known.contains(&key.as_str())) {
        if let Some(meant) = misspelt(key, known.iter().copied()) {
            return Err(error_at(
                place,
                format!("unknown key {}; did you mean `{meant}`?", quoted(key)),
            ));
        }
    }
    Ok(())
}
