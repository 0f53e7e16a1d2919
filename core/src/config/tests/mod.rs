mod chart_data;
mod chart_schema;
mod schema;

use std::collections::BTreeMap;

use super::*;
use crate::vendor::Vendor;

fn parse(text: &str) -> Config {
    Config::parse(text.as_bytes()).unwrap()
}

#[test]
fn every_key_is_optional() {
    let empty_keys = "admission:\n  gracePeriod:\n  runtimeClass:\n    map:\nnode:\ndevices:\n";
    for text in
        ["", "# nothing\n", "---\n", "{}", "version: 1", "---\nversion: 1\n---\n", empty_keys]
    {
        assert_eq!(parse(text), Config::default(), "{text:?}");
    }
}

#[test]
fn spelling_does_not_change_the_meaning() {
    let clean = "node: {generateCdi: false}\n\
                 devices: [{match: {vendor: amd, index: [0]}, shards: 4, allocation: cdi}]";
    let typed = "\u{feff}node: {generateCdi: off}\r\n\
                 devices: [{match: {vendor: AMD, index: '0'}, shards: \"4\", allocation: CDI}]\r\n";
    assert_eq!(parse(typed), parse(clean));
}

#[test]
fn a_preset_adds_its_rules_after_the_administrators() {
    let own = "{match: {vendor: amd}, shards: 3}";
    let mig = "{match: {vendor: nvidia, mig: true}, mode: partitioned, naming: vendor}";
    let keys = |preset, vendor: Vendor| match (preset, vendor.as_str()) {
        ("shared", _) => format!("mode: shared, shards: 10, resource: {}", vendor.profile().base),
        ("dynamic", "nvidia" | "amd" | "ascend" | "iluvatar") => "mode: dynamic, shards: 20".into(),
        _ => "mode: whole".into(),
    };
    for preset in ["whole", "shared", "dynamic"] {
        let rule =
            |vendor: &Vendor| format!("{{match: {{vendor: {vendor}}}, {}}}", keys(preset, *vendor));
        let rules = Vec::from_iter(Vendor::ALL.iter().map(rule)).join(", ");
        let config = parse(&format!("{{preset: {preset}, devices: [{own}]}}"));
        assert_eq!(config.devices, parse(&format!("devices: [{own}, {mig}, {rules}]")).devices);
        assert_eq!(config.configured_vendors(), [Vendor::Nvidia, Vendor::Amd].into());
        assert_eq!(config.admission.speaks(Dialect::Hami), preset == "dynamic");
    }
    assert!(!parse("{preset: dynamic, admission: {dialects: []}}").admission.speaks(Dialect::Hami));
}

#[test]
fn sizes_are_read_as_people_write_them() {
    let config = parse(
        "slices: {a: {memory: 12.5 %}, b: {memory: 1.5 GiB, cores: 10 %}, c: {memory: 512Mi, cores: 1%}}
devices: [{mode: sliced, slices: [a, b, c]}]",
    );
    let Mode::Sliced { slices, enforcer } = &config.devices[0].mode else { panic!() };
    let read = Vec::from_iter(slices.iter().map(|size| (size.memory.mib_of(81559), size.cores)));
    assert_eq!(read, [(10194, 12), (1536, 10), (512, 1)]);
    assert!(enforcer.required);
}

#[test]
fn errors_give_line_and_cause() {
    let cases = [
        ("node: {}\npreset: dinamic", 2, "did you mean `dynamic`?"),
        ("version: 2", 1, "reads `version: 1`"),
        ("node: {}\nadmision: {}", 2, "did you mean `admission`?"),
        ("node: {}\nnode: {}", 2, "appears twice"),
        ("node: {}\n---\nnode: {}", 3, "second document"),
        ("devices:\n- mode: whole\n  shard: 2", 3, "did you mean `shards`?"),
        ("devices:\n- shards: 2\n  mode: hole", 3, "did you mean `whole`?"),
        ("devices:\n- shards: 2\n  allocation: magic", 3, "one of: auto, env, cdi, opaque"),
        ("devices:\n- mode: whole\n  shards: 2", 3, "nothing under `mode: whole`"),
        ("devices:\n- mode: shared\n  shards: 0", 3, "from 1 to 1000"),
        ("devices:\n- mode: shared\n  shards: 1001", 3, "from 1 to 1000"),
        ("devices:\n- mode: shared\n  shards: many", 3, "whole number"),
        ("devices:\n- naming: both\n  shards: 1", 3, "at least 2"),
        ("devices:\n- match:\n    index: 0,1", 3, "a list like [0, 1]"),
        ("devices:\n- match: {vendor: amd}\n  resource: nvidia.com/gpu", 3, "amd's family"),
        ("devices:\n- resource: example.com/gpu", 2, "no vendor's family"),
        ("admission:\n  gracePeriod: {min: 9, max: 3}", 2, "min 9 above max 3"),
        ("admission:\n  gracePeriod:\n    default: -1", 3, "0 or more"),
        ("admission:\n  runtimeClass:\n    map:\n      nvidia: x", 4, "domain/name"),
        ("admission:\n  runtimeClass:\n    fallback: Big", 3, "cannot name a RuntimeClass"),
        ("node:\n  quietPeriod: 60", 2, "like 60s"),
        ("slices:\n  a:\n    memory: 50", 3, "write up to 100%, or 512Mi or 4Gi"),
        ("slices:\n  a:\n    memory: 4G", 3, "4Gi"),
        ("slices:\n  a: {memory: 4Gi}", 2, "needs `cores`"),
        ("slices:\n  a: {memory: 4Gi, cores: 0%}", 2, "1% to 100%"),
        ("slices:\n  memory-big: {memory: 5%}", 2, "reserved"),
        ("devices:\n- mode: sliced", 2, "needs `slices`"),
        ("devices:\n- slices: [a]", 2, "set `mode: sliced`"),
        ("slices: {half: {memory: 50%}}\ndevices:\n- {mode: sliced, slices: [halv]}", 3, "`half`?"),
        (
            "slices: {a: {memory: 51%, cores: 1%}}\ndevices:\n- {mode: sliced, slices: [a, a]}",
            3,
            "102% of a device's memory",
        ),
        (
            "slices: {a: {memory: 1Gi, cores: 60%}}\ndevices:\n- {mode: sliced, slices: [a, a]}",
            3,
            "120% of a device's cores",
        ),
        ("devices:\n- mode: partitioned\n  partitions: [vir12_3c_31g]", 3, "`vir12_3c_32g`?"),
        ("devices:\n- {match: {vendor: amd}, mode: partitioned}", 2, "only NVIDIA and Ascend"),
        ("devices:\n- {match: {vendor: ascend}, mode: partitioned}", 2, "needs `partitions`"),
        ("devices:\n- naming: vendor", 2, "set `mode: partitioned`"),
        ("admission:\n  exemptNamespaces: [team-*]", 2, "exact names"),
        ("admission:\n  overrides:\n  - mode: audit", 3, "needs `namespaces`"),
        ("admission:\n  privilege: {capabilities: [IPC LOCK]}", 2, "like IPC_LOCK"),
        ("admission:\n  rewrite:\n    a.io/x: a.io/y\n    a.io/y: a.io/z", 3, "chain"),
        ("admission:\n  rewrite: {nvidia.com/gpu0: nvidia.com/gpu1}", 2, "cannot be rewritten"),
        (
            "admission:\n  gracePeriod: {max: 5}\n  overrides:\n  - {namespaces: [a], gracePeriod: {min: 9}}",
            4,
            "min 9 above max 5",
        ),
        ("node:\n  xids: {ignore: [79], reset: [79]}", 2, "Xid 79 is in two lists"),
        ("node:\n  xids:\n    ignored: [79]", 3, "did you mean `ignore`?"),
        ("node:\n  xids:\n    ignore: [Xid79]", 3, "whole number"),
        ("node:\n  integratedMemory: 96G", 2, "4Gi"),
        ("node: {}\ndevices: [", 2, "bracket"),
    ];
    for (text, line, cause) in cases {
        let error = Config::parse(text.as_bytes()).unwrap_err();
        assert!(error.line == Some(line) && error.cause.contains(cause), "{text:?}: {error}");
    }
}

#[test]
fn an_empty_condition_is_refused_with_its_line() {
    let rule = |condition: &str| format!("devices:\n- mode: hidden\n  {condition}");
    let entry = |keys: &str| format!("admission:\n  overrides:\n  - {{mode: audit, {keys}}}");
    let selector = |keys: &str| entry(&format!("namespaces: [a], namespaceSelector: {keys}"));
    let expression = |keys: &str| selector(&format!("{{matchExpressions: [{{key: a, {keys}}}]}}"));
    let cases = [
        (rule("match: {uuid: }"), "uuid"),
        (rule("match: {uuid: ''}"), "uuid"),
        (rule("match: {uuid: [GPU-a, ' ']}"), "uuid"),
        (rule("match: {model: null, vendor: amd}"), "model"),
        (rule("match: {index: ~}"), "index"),
        (rule("match: {vendor: }"), "vendor"),
        (rule("match: {mig: }"), "mig"),
        (rule("match: {nodeLabels: }"), "nodeLabels"),
        (rule("match: {nodeLabels: {}}"), "nodeLabels"),
        (rule("match: {nodeLabels: {pool: }}"), "pool"),
        (rule("match:\n  allocation: cdi"), "match"),
        (rule("match: {}"), "match"),
        ("devices:\n- mode: whole\n- {}".into(), "devices"),
        (entry("namespaces: , namespaceSelector: {matchLabels: {a: b}}"), "namespaces"),
        (entry("namespaces: [], namespaceSelector: {matchLabels: {a: b}}"), "namespaces"),
        (selector(""), "namespaceSelector"),
        (selector("{}"), "namespaceSelector"),
        (selector("{matchLabels: }"), "matchLabels"),
        (selector("{matchLabels: {team: }}"), "team"),
        (selector("{matchLabels: {a: b}, matchExpressions: []}"), "matchExpressions"),
        (expression("operator: NotIn, values: ['']"), "values"),
        (expression("operator: In, values: [null]"), "values"),
    ];
    for (text, key) in cases {
        let error = Config::parse(text.as_bytes()).unwrap_err();
        let names_it = error.cause.contains(&format!("{key:?} is empty"));
        assert!(error.line == Some(3) && names_it, "{text:?}: {error}");
    }
    for meant in [
        rule("match: {uuid: []}"),
        rule("match: {nodeLabels: {role: ''}}"),
        selector("{matchLabels: {role: ''}}"),
        expression("operator: In, values: ['']"),
        expression("operator: Exists, values: []"),
    ] {
        parse(&meant);
    }
}

#[test]
fn the_first_matching_rule_wins() {
    let config = parse(
        "devices:
        - match: {vendor: amd}
        - match: {index: [1, 2], model: '*h100*'}
        - match: {uuid: gpu-B}
        - match: {nodeLabels: {pool: 7}}",
    );
    let pool = BTreeMap::from([("pool".into(), "7".into())]);
    let node_labels = &BTreeMap::new();
    let device = Candidate {
        vendor: Vendor::Nvidia,
        index: 0,
        uuid: "GPU-a",
        model: "H100 80GB",
        mig: false,
        is_secondary: false,
        node_labels,
    };
    let line = |device| config.rule_for(&device).line;
    assert_eq!(line(device), 0);
    assert_eq!(line(Candidate { vendor: Vendor::Amd, index: 1, ..device }), 2);
    assert_eq!(line(Candidate { index: 2, ..device }), 3);
    assert_eq!(line(Candidate { index: 2, model: "A10", ..device }), 0);
    assert_eq!(line(Candidate { uuid: "GPU-b", ..device }), 4);
    assert_eq!(line(Candidate { node_labels: &pool, ..device }), 5);
}

#[test]
fn a_uuid_matches_in_each_form_that_we_print() {
    let node_labels = &BTreeMap::new();
    let device = Candidate {
        vendor: Vendor::Ascend,
        index: 0,
        uuid: "E2 1C",
        model: "",
        mig: false,
        is_secondary: false,
        node_labels,
    };
    for (uuid, matches) in [("E2 1C", true), ("000000e2-0000001c", true), ("E2 1D", false)] {
        let config = parse(&format!("devices: [{{match: {{uuid: {uuid}}}}}]"));
        assert_eq!(config.rule_for(&device).line > 0, matches, "{uuid}");
    }
}

#[test]
fn the_lists_of_xids_win_over_the_catalogue() {
    use XidAction::{AskDriver, Ignore, Reset, Transient};
    let config = parse("node: {xids: {ignore: [79], transient: ['62'], reset: [31, 31]}}");
    let xids = &config.node.xids;
    // Each Xid, with its action under a driver that reports recovery, and under an older one.
    let cases = [
        (13, [Ignore; 2]),
        (94, [Ignore; 2]),
        (154, [Ignore; 2]),
        (61, [Transient; 2]),
        (109, [AskDriver, Reset]),
        (48, [AskDriver, Reset]),
        (79, [Ignore; 2]),
        (62, [Transient; 2]),
        (31, [Reset; 2]),
    ];
    for (xid, actions) in cases {
        assert_eq!([true, false].map(|is_new| xids.action(xid, is_new)), actions, "{xid}");
    }
}

#[test]
fn six_vendors_map_to_a_class_by_default() {
    let classes = RuntimeClasses::default();
    let mapped: Vec<_> = Vendor::ALL
        .iter()
        .filter_map(|vendor| match classes.choice_for(vendor.profile().base) {
            ClassChoice::Mapped(class) => Some(format!("{}={class}", vendor.profile().base)),
            _ => None,
        })
        .collect();
    assert_eq!(
        mapped.join(" "),
        "nvidia.com/gpu=nvidia amd.com/gpu=amd huawei.com/npu=ascend cambricon.com/mlu=cambricon \
         iluvatar.com/gpu=iluvatar mthreads.com/gpu=mthreads"
    );
}
