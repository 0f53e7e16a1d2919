//! Finds the configuration in a file: it is either the whole file, or a ConfigMap among manifests.

use serde_json::Value;
use shardgate_core::config::Config;
use shardgate_core::{text, yaml};
use shardgate_daemon::config::{Document, KEY};

use crate::install::NAME;

/// The error names the place and the cause.
pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<Config, String> {
    let text = text::decode(bytes).map_err(|error| error.in_file(name))?;
    let documents = yaml::manifests::<Value>(&text).map_err(|error| error.in_file(name))?;
    let documents = Vec::from_iter(documents.iter().map(|document| &document.value));
    let has_key = |key: &str| documents.iter().any(|document| document.get(key).is_some());
    if ["config", "image", "plugin", "webhook"].into_iter().any(has_key) {
        return Err(format!("{name} holds the chart's values; pipe `helm template` to `-f -`"));
    }
    let document = if has_key("kind") {
        let found = documents.iter().find_map(|document| config_map(document));
        let found = found.ok_or(format!("{name} has no ConfigMap named {NAME}"))?;
        let text = found["data"][KEY].as_str();
        let text =
            text.ok_or(format!("{name}: configmap/{NAME} needs the key {KEY}, with text"))?;
        Document { origin: format!("{name}: configmap/{NAME}"), text: text.into() }
    } else {
        Document { origin: name.to_owned(), text: text.into() }
    };
    document.parse()
}

fn config_map(object: &Value) -> Option<&Value> {
    match object["items"].as_array() {
        Some(items) => items.iter().find_map(config_map),
        None => {
            Some(object).filter(|it| it["kind"] == "ConfigMap" && it["metadata"]["name"] == NAME)
        }
    }
}
