//! Shows a mutation as a diff: each field that changes, its lines before and after, and why.

use std::collections::BTreeSet;

use json_patch::jsonptr::Token;
use serde_json::Value;
use shardgate_admission::Change;

use crate::output::{BAD, GOOD, PLAIN, Page};

/// `place` is the pointer to the pod in the object.
pub(super) fn describe(
    before: &Value,
    after: &Value,
    place: &str,
    changes: &[Change],
    page: &mut Page,
) {
    let mut seen = BTreeSet::new();
    for path in changes.iter().map(|it| &it.path).filter(|path| seen.insert(*path)) {
        let pointer = format!("{place}{path}");
        page.line([(PLAIN, "  "), (PLAIN, &*dotted(before, &pointer))]);
        let [old, new] =
            [before, after].map(|it| lines("", it.pointer(&pointer).unwrap_or(&Value::Null)));
        for (style, sign, these, those) in
            [(BAD, "    - ", &old, &new), (GOOD, "    + ", &new, &old)]
        {
            let those = BTreeSet::from_iter(those);
            let only_here = these.iter().filter(|line| !those.contains(line));
            only_here.for_each(|line| page.line([(style, sign), (style, line)]));
        }
        for change in changes.iter().filter(|it| it.path == *path) {
            page.line([(PLAIN, "    # "), (PLAIN, &change.reason)]);
        }
    }
}

/// `/spec/containers/0/env` becomes `spec.containers[main].env`.
pub(super) fn dotted(mut value: &Value, pointer: &str) -> String {
    let mut path = String::new();
    for token in pointer.split('/').skip(1) {
        if let Ok(index) = token.parse::<usize>() {
            value = &value[index];
            path += &format!("[{}]", value["name"].as_str().unwrap_or(token));
        } else {
            let token =
                &*Token::from_encoded(token).map_or(token.into(), |it| it.decoded().into_owned());
            value = &value[token];
            path += &format!(".{token}");
        }
    }
    path.trim_start_matches('.').to_owned()
}

/// One line for each leaf, variable and toleration.
fn lines(prefix: &str, value: &Value) -> Vec<String> {
    match (value, value["name"].as_str()) {
        (Value::Null, _) => Vec::new(),
        (_, Some(name)) if value["valueFrom"].is_object() => {
            vec![format!("{name} from {}", value["valueFrom"])]
        }
        (_, Some(name)) if prefix.ends_with("claims: ") => vec![format!("{prefix}{name}")],
        (_, Some(name)) if value["resourceClaimTemplateName"].is_string() => {
            vec![format!("{name} from the template {}", value["resourceClaimTemplateName"])]
        }
        (_, Some(name)) => vec![format!("{name}={}", value["value"].as_str().unwrap_or_default())],
        (Value::Array(items), _) => items.iter().flat_map(|item| lines(prefix, item)).collect(),
        (Value::Object(fields), _) => {
            let leaves = fields.iter().flat_map(|(key, it)| lines(&format!("{prefix}{key}: "), it));
            let leaves = Vec::from_iter(leaves);
            let is_toleration = fields.contains_key("operator") || fields.contains_key("key");
            if is_toleration { vec![leaves.join(", ")] } else { leaves }
        }
        (Value::String(text), _) => vec![format!("{prefix}{text}")],
        (other, _) => vec![format!("{prefix}{other}")],
    }
}
