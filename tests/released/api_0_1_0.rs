//! A program as it could have been written against 0.1.0. It names each public path of that
//! release, and builds and matches its main types. It must keep compiling, so it is never edited.
#![allow(unused_imports)]

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_certs::{Lifetimes, Names, Serving, from_files, managed};
use shardgate_core::config::{
    Action, Admission, Allocation, Candidate, ClassChoice, Config, Enforcement, Enforcer,
    GracePeriod, Guard, Handover, Matcher, Memory, Mode, Naming, Node, Period, Placement, Policy,
    Privilege, Rule, Rules, RuntimeClasses, SameDevice, Scheduler, Scheduling, Scope, Selection,
    Size, Slicing,
};
use shardgate_core::keyword::{misspelt, nearest, unknown};
use shardgate_core::keywords;
use shardgate_core::node::{CORDON, TAINT, cordoned};
use shardgate_core::outline::Outline;
use shardgate_core::quantity::parse as _;
use shardgate_core::resource::{
    Kind, VNPU_CORES, VNPU_MEMORY, VNPU_NUMBER, device_index, in_family, is_dns_subdomain,
    is_name_part, partitioned, per_device, pooled, sliced, validate,
};
use shardgate_core::shard::{MAX_DEVICE_LEN, cut_id, id, is_device_name};
use shardgate_core::status::{Device, Holder, Plugin, Resource, Webhook};
use shardgate_core::text::{FileError, clipped, decode, printable, quoted, short_hash};
use shardgate_core::vendor::templates::{Chip, FULL, chip, names};
use shardgate_core::vendor::{
    Key, Mounts, Node as _, Number, NumberedNode, Partitions, Profile, Slicer, Vendor,
};
use shardgate_core::yaml::{Spanned, error_at, manifests, or_default, parse};
use shardgate_daemon::client::connect;
use shardgate_daemon::cluster::{CALL_DEADLINE, View, call, follow, follow_by, follow_named};
use shardgate_daemon::complaint::Complaint;
use shardgate_daemon::config::{ConfigMetrics, KEY, Loaded, Reloads, follow as _, load};
use shardgate_daemon::connections::{Activity, Connections};
use shardgate_daemon::file::{Reloading, read, remove_drafts, write, write_json};
use shardgate_daemon::node::edit;
use shardgate_daemon::objects::{
    Container, Node as _, NodeInfo, NodeSpec, NodeStatus, Pod as _, PodSpec, PodStatus,
};
use shardgate_daemon::ops::{Report, metric, spawn};
use shardgate_daemon::pinned::{Pinned, is_needed, roots, server_name};
use shardgate_daemon::process::{LogArgs, exit, shutdown_token};
use shardgate_plugin::Command;
use shardgate_plugin::invariants::{Sample, believes_only_sound_assignments};
use shardgate_proto::{HEALTHY, KUBELET_SOCKET, MAX_MESSAGE_BYTES, UNHEALTHY, VERSION};
use shardgate_webhook::cluster::{Class, Cluster, Nodes, Offers};
use shardgate_webhook::mutation::{Change, ChangeKind, Denial, Mutation, Patch, Subject, mutate};
use shardgate_webhook::pod::Pod;
use shardgate_webhook::review::{Answer, Outcome, Reply, answer};
use shardgate_webhook::{ServeArgs, serve};

keywords! {
    enum Colour { Red = "red", }
}

#[test]
fn reads_a_configuration_and_admits_a_pod() {
    let config = Config::parse(b"devices: [{match: {vendor: nvidia}, mode: whole}]").unwrap();
    let node_labels = &BTreeMap::new();
    let device = Candidate { vendor: Vendor::Nvidia, index: 0, uuid: "a", model: "", node_labels };
    let rule = config.rule_for(&device).unwrap();
    assert!(rule.matcher.matches(&device) && rule.mode == Mode::Whole);
    assert_eq!(Allocation::Cdi.explicit(), Some(Handover::Cdi));
    assert_eq!(Colour::try_from("Red".to_owned()), Ok(Colour::Red));

    let classes = [("nvidia".to_owned(), Class::default())];
    let offered = [("n".to_owned(), vec![Vendor::Nvidia.profile().base.to_owned()])];
    let cluster = Cluster {
        runtime_classes: View::Known(Arc::new(classes.into())),
        nodes: Nodes::new(Arc::new(offered.into())),
    };
    let limits = serde_json::json!({"limits": {"nvidia.com/gpu": 1}});
    let mut json = serde_json::json!({"spec": {"containers": [{"resources": limits}]}});
    let pod: Pod = serde_json::from_value(json.clone()).unwrap();
    let Mutation { patch, changes, warnings, would_refuse } =
        mutate(&config, &cluster, "default", &pod, Subject::NewPod).unwrap();
    patch.apply(&mut json).unwrap();
    assert_eq!(json["spec"]["runtimeClassName"], "nvidia");
    assert!(changes.iter().any(|it| it.kind() == Some(ChangeKind::RuntimeClass)));
    assert!(warnings.is_empty() && would_refuse.is_none());

    let fixed: Answer =
        |_, _, body| Ok(Reply { json: body.into(), outcome: Outcome::Unchanged, changes: vec![] });
    assert_eq!([fixed, answer].map(|it| it(&config, &cluster, b"{}").is_ok()), [true, false]);
}

#[test]
fn reads_a_status_and_reports_an_error_once() {
    let device = Device { healthy: true, resources: [("a".into(), 2)].into(), ..Device::default() };
    let status = Plugin { devices: vec![device], ..Plugin::default() };
    assert!(status.devices.iter().all(|it| it.is_offered() && it.shards() == 2));

    let (mut complaint, outcome) = (Complaint::default(), load(Some("/no/such/file".as_ref())));
    assert_eq!([(); 2].map(|()| complaint.news(&outcome).is_some()), [true, false]);
}

/// None of these types was `non_exhaustive`, so a new field or variant would break this function.
#[allow(dead_code, unused_variables)]
#[rustfmt::skip]
fn names_every_field_and_variant(all: (Config, Profile, Plugin, Device, Denial, ChangeKind, Command)) {
    let Config { admission, node: Node { quiet_period, settle_period, generate_cdi, labels }, devices } = all.0;
    let Profile {
        base, other_prefix, named_by, runtime_class, fallback, runtime_env, runtime_env_takes,
        runtime_env_takes_all, backend_env, index_order, devices_key, runtime_env_off,
        control_nodes, device_nodes, verify_minor, mounts, needs_toolkit, slicer, partitions,
        quota_variables, pci_vendor, pci_classes, drm_drivers, libraries, library_dirs,
    } = all.1;
    let Plugin {
        version, waiting_for, config_error, inventory_error, warnings, devices, resources, unplaced,
    } = all.2;
    let Device {
        vendor, index, device, uuid, model, mode, resources, retiring, cordoned, withheld,
        allocation, allocation_reason, placement, healthy, fault, holders,
    } = all.3;
    let (Denial::Privileged(_) | Denial::BidirectionalMount { .. } | Denial::GraceAnnotation(_)
        | Denial::SleepBeyondGrace { .. } | Denial::Request { .. } | Denial::VnpuInInitContainer(_)
        | Denial::Crowded | Denial::Selection { .. }) = all.4;
    let (ChangeKind::RuntimeClass | ChangeKind::GracePeriod | ChangeKind::Scheduler
        | ChangeKind::Privilege | ChangeKind::Resources | ChangeKind::Env) = all.5;
    let (Command::Serve(_) | Command::Devices(_) | Command::Cdi(_) | Command::Probe(_)) = all.6;
}
