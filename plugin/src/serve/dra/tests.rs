use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, json};
use shardgate_core::config::Config;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::{HAMI_LIBRARY, VCANN_LIBRARY, Vendor};

use super::{Preparer, slice};
use crate::apply::files::Writer;
use crate::model::{Assignment, Device, DeviceFiles, Offer};
use crate::observe::Observed;
use crate::observe::cluster::LivePod;
use crate::observe::host::Host;
use crate::plan::{History, PlannedDevice, plan};
use crate::serve::Interlock;
use crate::store::StateDir;

/// Two reserved devices of 8000 MiB and 100 compute units, and a directory for all that is written.
struct DynamicNode {
    directory: tempfile::TempDir,
    observed: Observed,
    interlock: Interlock,
    devices: Vec<Arc<PlannedDevice>>,
    preparer: Preparer,
}

impl DynamicNode {
    fn new(vendor: Vendor, libraries: &[&str]) -> Self {
        Self::reserving(None, vendor, libraries)
    }

    fn reserving(reserved_mib: Option<u64>, vendor: Vendor, libraries: &[&str]) -> Self {
        let device = |index| {
            let device = Device::new(vendor, index, format!("GPU-{index}"));
            let mut files = DeviceFiles::default();
            files.common.nodes.insert("/dev/nvidia-uvm".into(), "/dev/nvidia-uvm".into());
            files.own.nodes.insert(format!("/dev/d{index}"), format!("/dev/d{index}"));
            (
                Device {
                    memory_mib: Some(8000),
                    reserved_mib,
                    cores: Some(100),
                    limits_memory: vendor == Vendor::Nvidia,
                    ..device
                },
                Ok(files),
            )
        };
        let config =
            Config::parse(b"devices: [{mode: dynamic, shards: 3, allocation: opaque}]").unwrap();
        let mut observed = Observed::idle(config, vec![device(0), device(1)]);
        observed.host.enforcers.files.extend(libraries.iter().map(|path| path.to_string()));
        observed.dra.claimed.extend(observed.devices.iter().map(|(device, _)| device.key()));
        let devices = plan(&observed, &History::default()).plan.devices.clone();
        let directory = tempfile::tempdir().unwrap();
        let interlock = Interlock::default();
        let preparer = preparer(&directory, &interlock);
        let mut node = Self { preparer, directory, observed, interlock, devices };
        node.restart();
        node
    }

    fn restart(&mut self) {
        self.preparer = preparer(&self.directory, &self.interlock);
        assert!(self.preparer.update(&self.devices, &self.observed, Instant::now()));
    }

    /// Each part is a device's index, and the memory and cores that the scheduler gave out.
    fn prepare(&mut self, uid: &str, parts: &[(usize, &str, u8)]) -> Result<String, Code> {
        self.inject(uid, parts).and_then(|()| self.preparer.commit(uid)).map_err(|it| it.code)?;
        Ok(self.entry(uid).to_string())
    }

    fn inject(&mut self, uid: &str, parts: &[(usize, &str, u8)]) -> Result<(), Problem> {
        let result = |(index, memory, cores): &(usize, &str, u8)| {
            let consumed = json!({"memory": memory, "cores": cores.to_string()});
            json!({
                "driver": "gpu.shardgate.dev",
                "device": self.devices.get(*index).map_or("gone".into(), |it| it.layout.device.published_name()),
                "consumedCapacity": if memory.is_empty() { json!({}) } else { consumed },
            })
        };
        let allocation = json!({"devices": {"results": Vec::from_iter(parts.iter().map(result))}});
        let claim =
            json!({"metadata": {"uid": uid, "name": uid}, "status": {"allocation": allocation}});
        let claim: ResourceClaim = serde_json::from_value(claim).unwrap();
        self.preparer.admit(&claim)?;
        self.preparer.inject(uid).map(drop)
    }

    fn entry(&self, uid: &str) -> Value {
        let spec = std::fs::read(self.directory.path().join("cdi/shardgate.dev-claims.json"));
        let spec: Value = serde_json::from_slice(&spec.unwrap_or(b"{}".into())).unwrap();
        let mut entries = spec["devices"].as_array().into_iter().flatten();
        entries.find(|entry| entry["name"] == uid).cloned().unwrap_or_default()
    }
}

fn preparer(directory: &tempfile::TempDir, interlock: &Interlock) -> Preparer {
    let (root, store) = (directory.path(), StateDir::new(&directory.path().join("state")));
    let host = Host::new(root, "/none".as_ref()).unwrap();
    let writer = Writer { host, cdi_dir: root.join("cdi"), slices_dir: store.claims() };
    Preparer::new(writer, store, interlock.clone())
}

#[track_caller]
fn assert_has(entry: Result<String, Code>, parts: &[&str]) {
    let entry = entry.unwrap();
    assert!(parts.iter().all(|part| entry.contains(part)), "{entry}");
}

#[test]
fn claims_in_a_burst_share_a_write_and_its_failure() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    let specs = node.directory.path().join("cdi");
    std::fs::write(&specs, "in the way").unwrap();
    for uid in ["a", "b"] {
        node.inject(uid, &[(0, "1000Mi", 0)]).unwrap();
    }
    for uid in ["a", "b"] {
        assert_eq!(node.preparer.commit(uid).unwrap_err().code, Code::FileUnwritable);
    }

    std::fs::remove_file(&specs).unwrap();
    node.preparer.commit("a").unwrap();
    assert!(node.entry("b").is_object());
    let next_write = node.preparer.next_write;
    node.preparer.commit("b").unwrap();
    assert_eq!(node.preparer.next_write, next_write);
}

#[test]
fn a_device_is_never_over_committed_across_a_reboot() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    let first = node.prepare("a", &[(0, "5000Mi", 60)]);
    assert_has(first.clone(), &["MEMORY_LIMIT=5000m", "SM_LIMIT=60", "/dev/d0", "ld.so.preload"]);
    assert_eq!(node.prepare("a", &[(0, "5000Mi", 60)]), first);

    std::fs::remove_dir_all(node.directory.path().join("cdi")).unwrap();
    node.restart();
    assert_eq!(Ok(node.entry("a").to_string()), first);
    assert_eq!(node.prepare("b", &[(0, "3001Mi", 0)]), Err(Code::NoRoom));
    assert_eq!(node.prepare("b", &[(0, "1Mi", 41)]), Err(Code::NoRoom));
    // A claim gets all of its devices or none.
    assert_eq!(node.prepare("b", &[(1, "8000Mi", 0), (0, "8000Mi", 0)]), Err(Code::NoRoom));
    assert_has(node.prepare("b", &[(0, "3000Mi", 40)]), &["LIMIT=3000m"]);
    assert_eq!(node.preparer.claimed(), ["nvidia/GPU-0".to_owned()].into());

    node.preparer.release(|uid, _| uid == "a");
    assert_eq!(node.entry("a"), Value::Null);
    assert_has(node.prepare("c", &[(0, "4Gi", 0)]), &["LIMIT=4096m", "SM_LIMIT=0"]);
}

#[test]
fn a_claim_keeps_its_room_while_a_container_of_its_pod_runs() {
    let pod = "5c88f1e2-0000-4000-8000-00000000cafe";
    let id = "c0".repeat(32);
    let cgroups = [
        format!("pids/kubepods/besteffort/pod{pod}/{id}"),
        format!("kubepods.slice/kubepods-pod{}.slice/crio-{id}.scope", pod.replace('-', "_")),
    ];
    for cgroup in cgroups {
        let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
        node.prepare("a", &[(0, "8000Mi", 0)]).unwrap();
        node.preparer.set_pods(&[("a".to_owned(), [pod.to_owned()].into())].into());
        let cgroup = node.directory.path().join("sys/fs/cgroup").join(cgroup);
        std::fs::create_dir_all(&cgroup).unwrap();
        for (processes, stays) in [("2\n", true), ("0\n", false)] {
            std::fs::write(cgroup.join("pids.current"), processes).unwrap();
            node.preparer.release(|_, _| true);
            assert_eq!(node.preparer.knows("a"), stays, "{cgroup:?}");
        }
    }
}

#[test]
fn a_plan_that_a_claim_has_overtaken_is_refused() {
    let mut node = DynamicNode::new(Vendor::Amd, &[]);
    let mut moved = node.devices.clone();
    Arc::make_mut(&mut moved[0]).offer = Offer::NOTHING;
    node.observed.dra.claimed.clear();
    let first = node.prepare("a", &[(0, "1Mi", 0)]);
    assert!(!node.preparer.update(&moved, &node.observed, Instant::now()));
    assert_eq!(Ok(node.entry("a").to_string()), first);

    node.preparer.release(|_, _| true);
    assert!(node.preparer.update(&moved, &node.observed, Instant::now()));
    assert_eq!(node.prepare("b", &[(0, "1Mi", 0)]), Err(Code::UnknownId));
}

#[test]
fn allocate_and_a_claim_never_get_one_device_whatever_the_plan_says() {
    let mut node = DynamicNode::new(Vendor::Amd, &[]);
    let [first, second] = [0, 1].map(|index| node.devices[index].layout.device.clone());
    node.prepare("a", &[(0, "1Mi", 0)]).unwrap();
    node.interlock = Interlock::default();
    node.restart();
    let refusal = node.interlock.allocate(&[&second, &first]).unwrap_err();
    assert_eq!(refusal.code, Code::Reserved);
    node.preparer.release(|_, _| true);
    node.interlock.allocate(&[&first]).unwrap();
    assert_eq!(node.prepare("b", &[(0, "1Mi", 0)]), Err(Code::NoRoom));
    node.prepare("c", &[(1, "1Mi", 0)]).unwrap();

    // A later plan knows who got it.
    let later = Instant::now() + Duration::from_secs(1);
    for is_reservation in [false, true] {
        Arc::make_mut(&mut node.devices[0]).offer.capacity.as_mut().unwrap().is_open =
            is_reservation;
        assert!(node.preparer.update(&node.devices, &node.observed, later));
        assert_eq!(node.prepare("b", &[(0, "1Mi", 0)]).is_ok(), is_reservation);
        assert_eq!(slice::entries(&node.devices).len(), 1 + usize::from(is_reservation));
    }
}

#[test]
fn what_the_driver_reserves_is_not_published_and_older_claims_keep_it() {
    let mut node = DynamicNode::reserving(Some(600), Vendor::Nvidia, &[HAMI_LIBRARY]);
    let published = json!(slice::entries(&node.devices)[0]);
    assert_eq!(published["capacity"]["memory"]["value"], "7400Mi");
    assert_eq!(published["attributes"]["memoryMib"]["int"], 8000);

    assert!(!node.prepare("all", &[(0, "7400Mi", 0)]).unwrap().contains("LIMIT"));
    for older in ["a", "b"] {
        assert_has(node.prepare(older, &[(1, "4000Mi", 0)]), &["LIMIT=4000m"]);
    }
}

#[test]
fn a_lost_record_leaves_the_spec_alone_until_the_claims_are_recovered() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    let first = node.prepare("a", &[(0, "5000Mi", 0)]);
    std::fs::write(node.directory.path().join("state/claims.json"), "garbage").unwrap();
    node.restart();
    assert_eq!(Ok(node.entry("a").to_string()), first);
    assert_ne!(node.directory.path().join("state/claims").read_dir().unwrap().count(), 0);
    assert_eq!(node.prepare("b", &[(0, "1Mi", 0)]), Err(Code::NoRoom));
    node.preparer.finish_recovery();
    assert_eq!(node.entry("a"), Value::Null);
    assert_has(node.prepare("b", &[(0, "1Mi", 0)]), &["LIMIT=1m"]);
}

#[test]
fn a_claims_later_pods_are_remembered_across_a_restart() {
    let mut node = DynamicNode::new(Vendor::Amd, &[]);
    node.prepare("a", &[(0, "1Mi", 0)]).unwrap();
    node.preparer.set_pods(&[("a".into(), ["second".into()].into())].into());
    node.preparer.set_pods(&[("a".into(), [].into())].into());
    node.restart();
    assert_eq!(node.preparer.claims().0["a"].pods, ["second".to_owned()].into());
}

#[test]
fn a_change_of_method_applies_only_to_new_claims() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    let first = node.prepare("a", &[(0, "1Mi", 0)]);
    let mut by_cdi = crate::plan::inject::Injection::default();
    by_cdi.cdi_devices.insert("nvidia.com/gpu=0".into());
    let capacity = Arc::make_mut(&mut node.devices[0]).offer.capacity.as_mut().unwrap();
    capacity.injection = Ok(by_cdi);
    node.restart();
    assert_eq!(Ok(node.entry("a").to_string()), first);
    assert!(!node.prepare("b", &[(0, "1Mi", 0)]).unwrap().contains("/dev/d0"));
}

#[test]
fn refuses_what_it_could_not_hold_to_its_size() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    assert_eq!(node.prepare("no gate", &[(0, "", 0)]), Err(Code::DraUnavailable));
    assert_eq!(node.prepare("twice", &[(0, "1Mi", 0), (0, "1Mi", 0)]), Err(Code::SameDevice));
    assert_eq!(node.prepare("gone", &[(7, "1Mi", 0)]), Err(Code::UnknownId));
    assert_eq!(node.prepare("none", &[]), Err(Code::InvalidClaim));
    Arc::make_mut(&mut node.devices[1]).layout.device.fault =
        Some(Problem::usual(Code::Xid, "Xid 79"));
    node.restart();
    assert_eq!(node.prepare("sick", &[(1, "1Mi", 0)]), Err(Code::Xid));
    assert_eq!(slice::entries(&node.devices).len(), 1);
    assert!(!node.preparer.has_claims());
}

#[test]
fn a_claim_that_a_release_prepared_keeps_its_names_its_limits_and_its_room() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    let (sample, state) =
        ("../tests/stored/0.2.0/claims.json", node.directory.path().join("state"));
    std::fs::create_dir_all(&state).unwrap();
    std::fs::copy(sample, state.join("claims.json")).unwrap();
    node.restart();
    let (devices, cdi_names) = node.preparer.inject("a").unwrap();
    assert_eq!(
        [devices, cdi_names].concat(),
        ["nvidia-95929754e8", "nvidia-959297569b", "shardgate.dev/claim=a"]
    );
    assert_has(
        Ok(node.entry("a").to_string()),
        &["LIMIT_0=100m", "LIMIT_1=7000m", "SM_LIMIT_1=20"],
    );
    assert_eq!(node.prepare("b", &[(1, "1001Mi", 0)]), Err(Code::NoRoom));
}

#[test]
fn nvidias_hook_is_given_a_limit_only_if_it_suits_every_device() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    assert_has(node.prepare("a", &[(0, "100Mi", 0), (1, "100Mi", 0)]), &["GPU_MEMORY_LIMIT=100"]);
    let unequal = node.prepare("b", &[(0, "100Mi", 0), (1, "7000Mi", 0)]).unwrap();
    assert!(!unequal.contains("NVIDIA_GPU_MEMORY"), "{unequal}");
}

#[test]
fn several_devices_get_their_limits_in_the_containers_order() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    let entry = node.prepare("a", &[(1, "200Mi", 20), (0, "100Mi", 10)]);
    assert_has(entry, &["LIMIT_0=100m", "LIMIT_1=200m", "SM_LIMIT_1=20", "ORDER=PCI_BUS_ID"]);
}

#[test]
fn a_device_without_an_enforcer_is_served_whole() {
    for vendor in [Vendor::Nvidia, Vendor::Hygon] {
        let mut node = DynamicNode::new(vendor, &[]);
        let entry = json!(slice::entries(&node.devices)[0]);
        assert_eq!((entry.get("capacity"), entry.get("allowMultipleAllocations")), (None, None));
        assert!(!node.prepare("a", &[(0, "", 0)]).unwrap().contains("LIMIT"));
        assert_eq!(node.prepare("b", &[(0, "", 0)]), Err(Code::NoRoom));
    }
}

#[test]
fn amd_slices_get_compute_units_that_no_other_has() {
    let mut node = DynamicNode::new(Vendor::Amd, &[]);
    assert_has(node.prepare("a", &[(0, "1Mi", 30)]), &["HSA_CU_MASK=0:0-29"]);
    assert_has(node.prepare("tiny", &[(0, "1Mi", 1)]), &["HSA_CU_MASK=0:30-35"]);
    assert_has(
        node.prepare("two", &[(0, "1Mi", 40), (1, "1Mi", 40)]),
        &["MASK=0:36-75;1:0-39", "DEVICES=0,1"],
    );
    node.preparer.release(|uid, _| uid == "a");
    assert_has(node.prepare("b", &[(0, "1Mi", 28)]), &["HSA_CU_MASK=0:0-27"]);
    assert!(!node.prepare("free", &[(0, "1Mi", 0)]).unwrap().contains("HSA_CU_MASK"));
}

#[test]
fn ascend_slices_get_a_quota_file_each() {
    let mut node = DynamicNode::new(Vendor::Ascend, &[VCANN_LIBRARY]);
    node.prepare("a", &[(0, "1000Mi", 30)]).unwrap();
    node.prepare("b", &[(0, "2000Mi", 0)]).unwrap();
    assert_eq!(node.prepare("two", &[(0, "1Mi", 1), (1, "1Mi", 1)]), Err(Code::SeveralQuotas));
    node.preparer.release(|uid, _| uid == "a");
    let files = std::fs::read_dir(node.directory.path().join("state/claims")).unwrap().flatten();
    let quotas =
        files.filter_map(|it| std::fs::read_to_string(it.path().join("npu_info.config")).ok());
    let [quota] = &Vec::from_iter(quotas)[..] else { panic!("not one file") };
    assert!(quota.contains("virtual-npu-id=1\naicore-quota=25\nmemory-quota=2000\n"), "{quota}");
}

#[test]
fn the_shares_admit_exactly_the_number_of_shards() {
    use shardgate_core::dra::capacity::ALL_SHARES;
    let node = DynamicNode::new(Vendor::Amd, &[]);
    let policy = &json!(slice::entries(&node.devices)[0])["capacity"]["shares"]["requestPolicy"];
    assert_eq!(policy["default"], "333333");
    assert!((1..=1000).all(|shards| ALL_SHARES / (ALL_SHARES / shards) == shards));
}

#[test]
fn a_claim_waits_for_the_processes_of_the_pod_that_had_its_device_whole() {
    let mut node = DynamicNode::new(Vendor::Nvidia, &[HAMI_LIBRARY]);
    let mut observed = Observed::idle(node.observed.config.clone(), node.observed.devices.clone());
    let pod = "5c88f1e2-0000-4000-8000-00000000cafe";
    observed.pods = [(pod.to_owned(), LivePod::default())].into_iter().collect();
    observed.checkpoint.as_mut().unwrap().assignments.push(Assignment {
        pod: pod.into(),
        container: "main".into(),
        resource: "nvidia.com/gpu".into(),
        id: "GPU-0::1".into(),
    });
    let held = plan(&observed, &History::default()).plan.devices.clone();
    assert!(node.preparer.update(&held, &observed, Instant::now()));
    assert!(node.preparer.update(&node.devices, &node.observed, Instant::now()));

    let cgroup = format!("sys/fs/cgroup/pids/kubepods/pod{pod}/{}", "c".repeat(64));
    let cgroup = node.directory.path().join(cgroup);
    std::fs::create_dir_all(&cgroup).unwrap();
    for (processes, refusal) in [("1", Some(Code::NoRoom)), ("0", None)] {
        std::fs::write(cgroup.join("pids.current"), processes).unwrap();
        assert_eq!(node.prepare("a", &[(0, "1Mi", 0)]).err(), refusal);
    }
}
