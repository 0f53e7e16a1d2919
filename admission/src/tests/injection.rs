//! What depends on how the nodes inject their devices.

use shardgate_core::vendor::Vendor;

use super::*;

const MIG: &str = "nvidia.com/mig-1g.10gb nvidia.com/mig-2g.20gb";
const TWO_MIG: &str = "nvidia.com/mig-1g.10gb=1 nvidia.com/mig-2g.20gb=1";
const DEVICES: &str = "nvidia.com/gpu0 nvidia.com/gpu1";
const QUALIFIED: &str = "runtime.nvidia.com/gpu=0,runtime.nvidia.com/gpu=1";

/// Each node offers `resources`. It is `silent`, or a method and the names that its runtime takes.
fn cluster(resources: &str, nodes: &[&str]) -> Cluster {
    let resources = Vec::from_iter(resources.split(' '));
    let node = |(n, node): (usize, &&str)| {
        let report = node.split_once(' ').map(|(method, names)| {
            let those = |used: bool| if used { resources.clone() } else { Vec::new() };
            let report = json!({
                "byRuntime": those(method != "cdi"),
                "byVariable": those(matches!(method, "variable" | "alone")),
                "byVariableAlone": those(method == "alone"),
                "nvidiaNames": names,
            });
            report.to_string()
        });
        let annotations = report.map(|report| json!({"shardgate.dev/injection": report}));
        let capacity = Value::from_iter(resources.iter().map(|name| (*name, "1")));
        let metadata = json!({"name": format!("n{n}"), "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "status": {"capacity": capacity}}))
            .unwrap()
    };
    listing(nodes.iter().enumerate().map(node).collect())
}

#[test]
fn two_resources_of_a_vendor_are_refused_where_only_one_would_arrive() {
    let cases: [(&str, &[&str], &str); 9] = [
        ("", &["variable either"], "refused"),
        ("devices: [{allocation: cdi}]", &["variable either"], "refused"),
        ("", &[], "refused"),
        ("", &["variable either", "cdi either"], "warned"),
        ("", &["silent"], "warned"),
        ("", &["cdi qualified"], "admitted"),
        ("", &["mounts none"], "admitted"),
        ("devices: [{allocation: cdi}]", &[], "admitted"),
        ("devices: [{mode: partitioned, naming: vendor}]", &["cdi either"], "admitted"),
    ];
    for (config, nodes, expected) in cases {
        let outcome = match admit_in(&cluster(MIG, nodes), config, asking(TWO_MIG)) {
            Err(denial) if denial.contains("would see only one of them; give each") => "refused",
            Err(denial) => panic!("{denial}"),
            Ok(admitted) if admitted.warnings.contains("sees only one") => "warned",
            Ok(_) => "admitted",
        };
        assert_eq!(outcome, expected, "{config} {nodes:?}");
    }
    for asked in ["nvidia.com/gpu=1 .shared=1", ".shared=1 nvidia.com/gpu0=1"] {
        assert!(refusal("", asking(asked)).contains("asks for both"), "{asked}");
    }
    // Two ways of other plugins to ask for one device, and two vendors with a variable each.
    for asked in [
        ".sliced=1 .sliced.memory-mib=9",
        "nvidia.com/gpu=1 .memory=1",
        "nvidia.com/gpu=1 huawei.com/npu=1",
    ] {
        assert!(!admit("", asking(asked)).warnings.contains("only one"), "{asked}");
    }
}

#[test]
fn a_variable_is_spelt_as_the_nodes_runtimes_take_it() {
    let cases: [(&str, &[&str], Result<&str, &str>); 7] = [
        ("auto", &["variable either"], Ok("0,1")),
        ("auto", &["variable qualified"], Ok(QUALIFIED)),
        ("auto", &["variable qualified", "variable either", "silent"], Ok(QUALIFIED)),
        ("auto", &["variable plain", "variable either"], Ok("0,1")),
        ("auto", &["variable plain", "variable qualified"], Err("`admission.deviceNames`")),
        ("qualified", &["silent"], Ok(QUALIFIED)),
        ("plain", &["variable plain", "variable qualified"], Ok("0,1")),
    ];
    let mut picking = asking("cpu=1");
    picking["metadata"]["annotations"] = json!({"nvidia.com/devices": "0,1"});
    for (names, nodes, expected) in cases {
        let config = format!("admission: {{deviceSelection: env, deviceNames: {names}}}");
        for pod in [asking("nvidia.com/gpu0=1 nvidia.com/gpu1=1"), picking.clone()] {
            match (admit_in(&cluster(DEVICES, nodes), &config, pod), expected) {
                (Ok(admitted), Ok(value)) => {
                    assert_eq!(
                        admitted.env(0, "NVIDIA_VISIBLE"),
                        format!("NVIDIA_VISIBLE_DEVICES={value}")
                    )
                }
                (Err(denial), Err(words)) => assert!(denial.contains(words), "{denial}"),
                (outcome, _) => panic!("{names} {nodes:?}: {outcome:?}"),
            }
        }
    }
    let config = "admission: {deviceSelection: env}";
    let denial = admit_in(&cluster(DEVICES, &["mounts none"]), config, picking).unwrap_err();
    assert!(denial.contains("no node's runtime reads NVIDIA_VISIBLE_DEVICES"), "{denial}");
}

#[test]
fn a_missing_class_is_worth_a_warning_only_if_a_node_may_need_it() {
    let cases: [(&[&str], bool); 4] = [
        (&["cdi either"], false),
        (&["cdi either", "mounts none"], true),
        (&["cdi either", "silent"], true),
        (&[], true),
    ];
    for (nodes, warns) in cases {
        let admitted = admit_in(&cluster(DEVICES, nodes), "", asking("nvidia.com/gpu0=1")).unwrap();
        assert_eq!(admitted.warnings.contains("RuntimeClass"), warns, "{nodes:?}");
    }
}

fn importing(limits: &str, prefix: &str) -> Value {
    let mut pod = asking(limits);
    pod["spec"]["containers"][0]["envFrom"] =
        json!([{"prefix": prefix, "secretRef": {"name": "s"}}]);
    pod
}

#[test]
fn env_from_cannot_choose_a_holders_devices() {
    let (gpu, npu) = ("nvidia.com/gpu", "huawei.com/npu");
    let cases: [(&str, &str, &[&str], &str); 13] = [
        (gpu, "", &["variable either"], "none"),
        (gpu, "NVIDIA_", &["variable plain", "cdi qualified"], "none"),
        (gpu, "", &["variable qualified"], "runtime.nvidia.com/gpu=none"),
        (gpu, "", &[], "none"),
        (gpu, "APP_", &["variable either"], ""),
        (gpu, "", &["alone either"], "refused"),
        (gpu, "", &["variable either", "silent"], "refused"),
        (gpu, "", &["silent"], "warned"),
        ("nvidia.com/mig-1g.10gb", "", &[], "refused"),
        (npu, "", &["cdi plain"], "void"),
        (npu, "", &["variable plain"], "refused"),
        (npu, "ASCEND_VNPU", &["variable plain"], "refused"),
        ("amd.com/gpu", "", &[], "void"),
    ];
    for (resource, prefix, nodes, expected) in cases {
        let variable = Vendor::of_resource(resource).unwrap().profile().runtime_env;
        let pod = importing(&format!("{resource}=1"), prefix);
        let outcome = match admit_in(&cluster(resource, nodes), "", pod) {
            Err(denial) if denial.contains("give `envFrom` a `prefix`") => "refused".to_owned(),
            Err(denial) => panic!("{denial}"),
            Ok(admitted) if admitted.warnings.contains("envFrom") => "warned".to_owned(),
            Ok(admitted) => admitted.env(0, variable).replace(&format!("{variable}="), ""),
        };
        assert_eq!(outcome, expected, "{resource} {prefix} {nodes:?}");
    }
    let two = importing("nvidia.com/gpu0=1 nvidia.com/gpu1=1", "");
    let admitted = admit_in(&cluster(DEVICES, &["alone either"]), "", two).unwrap();
    assert_eq!(admitted.env(0, "NVIDIA_VISIBLE"), "NVIDIA_VISIBLE_DEVICES=0,1");
}

#[test]
fn with_no_node_left_env_from_goes_by_who_served_the_vendor() {
    for (sighting, expected) in [("served", "NVIDIA_VISIBLE_DEVICES=none"), ("listed", "")] {
        let admitted =
            admit_in(&remembering(sighting), "", importing("nvidia.com/gpu=1", "")).unwrap();
        assert_eq!(admitted.env(0, "NVIDIA_VISIBLE"), expected);
    }
}
