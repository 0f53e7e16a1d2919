//! Generates `manifests/config.schema.json` from the types that parse the configuration.
//!
//! Those types derive their schemas only in tests, so no binary carries schemars.

use std::borrow::Cow;
use std::{env, fs};

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::config::admission::Operator;
use crate::config::blanks::{Allowed, CONDITIONS};
use crate::config::matcher::AnyOf;
use crate::config::rule::ModeName;
use crate::config::*;
use crate::vendor::Vendor;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../manifests/config.schema.json");

#[test]
fn the_shipped_schema_is_the_generated_one() {
    if env::var_os("UPDATE_SCHEMA").is_some() {
        fs::write(PATH, format!("{:#}\n", generate())).unwrap();
    }
    let shipped: Value = serde_json::from_slice(&fs::read(PATH).unwrap()).unwrap();
    assert!(shipped == generate(), "config.schema.json is out of date; run `make manifests`");
}

pub(super) fn generate() -> Value {
    let settings = SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(tighten));
    let mut root = settings.into_generator().into_root_schema_for::<ConfigFile>();
    root.remove("definitions");
    root.remove("description");
    root.insert("title".into(), json!("Shardgate's configuration"));
    let mut root = root.to_value();

    // These two have no value by default, so `null` is a natural thing to write.
    let section = &mut root["properties"]["admission"];
    let keys = &mut section["properties"];
    keys["gracePeriod"]["properties"]["max"]["type"] = json!(["integer", "null"]);
    keys["runtimeClass"]["properties"]["fallback"]["type"] = json!(["string", "null"]);

    // One type reads the section and its overrides, but some keys are valid in only one of them.
    let mut entry = section.clone();
    remove(&mut entry, &["description"]);
    let section_only = [
        "deviceNames",
        "dialects",
        "exemptNamespaces",
        "memoryQuota",
        "overrides",
        "preemption",
        "tolerateVendorTaints",
    ];
    remove(&mut entry["properties"], &section_only);
    entry["anyOf"] = json!([{"required": ["namespaces"]}, {"required": ["namespaceSelector"]}]);
    remove(&mut section["properties"], &["namespaces", "namespaceSelector"]);
    section["properties"]["overrides"]["items"] = entry;
    refuse_blanks(&mut root);
    root
}

/// Makes a schema refuse the empty conditions that the parser refuses.
pub(super) fn refuse_blanks(root: &mut Value) {
    for (path, allowed) in CONDITIONS {
        let mut schema = path.split('.').fold(&mut *root, |schema, step| match step {
            "*" => &mut schema["items"],
            "+" => &mut schema["additionalProperties"],
            key => &mut schema["properties"][key],
        });
        // The chart's schema has a keyword's type there.
        if schema.get("if").is_some() {
            schema = &mut schema["if"];
        }
        let types = match schema.get_mut("type") {
            Some(Value::Array(types)) => {
                types.retain(|name| name != "null");
                types.clone()
            }
            only => Vec::from_iter(only.cloned()),
        };
        for name in types {
            let least = match name.as_str().unwrap() {
                "string" if allowed != Allowed::EmptyText => "minLength",
                "array" if allowed != Allowed::EmptyList => "minItems",
                "object" => "minProperties",
                _ => continue,
            };
            schema[least] = json!(1);
        }
    }
}

/// Takes out what only reflects the Rust types. The parser tolerates a key without a value, but
/// an editor should point it out, so `null` goes too.
fn tighten(schema: &mut Schema) {
    schema.remove("default");
    schema.remove("format");
    if let Some(Value::Array(words)) = schema.get_mut("enum") {
        words.retain(|word| !word.is_null());
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types.clone()[..] {
            schema.insert("type".into(), only.clone());
        }
    }
}

fn remove(object: &mut Value, keys: &[&str]) {
    object.as_object_mut().unwrap().retain(|key, _| !keys.contains(&key.as_str()));
}

macro_rules! keyword_schemas {
    ($($keyword:ty),+) => {$(
        impl JsonSchema for $keyword {
            fn schema_name() -> Cow<'static, str> {
                stringify!($keyword).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"enum": Self::ALL})
            }
        }
    )+};
}

keyword_schemas!(
    PrivilegeAction,
    DeviceNames,
    Dialect,
    AdmissionMode,
    VisibilityGuard,
    Operator,
    OverrunPolicy,
    Preset,
    PrivilegeScope,
    Spread,
    DeviceSelection
);
keyword_schemas!(Allocation, ModeName, Naming, Placement, SameDevice, Scheduling, Slicing, Vendor);

impl<T: JsonSchema> JsonSchema for Located<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("Located{}", T::schema_id()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

impl<T: JsonSchema> JsonSchema for AnyOf<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("AnyOf{}", T::schema_id()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({"type": [item.get("type"), "array"], "items": item})
    }
}
