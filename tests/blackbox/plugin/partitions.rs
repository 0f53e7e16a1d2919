//! MIG instances and Ascend's templates.

use serde_json::json;
use shardgate_tests::{Machine, Process};

use super::summary;
use crate::assert_says;

const INSTANCE: &str = "MIG-000000a1-0000-4000-8000-00000000cafe";

fn mig(config: &str) -> Machine {
    let machine = Machine::new(config);
    machine.install("nvidia", "", "a0 01 5 81559 mig");
    let minors =
        "gpu5/gi5/access 48\ngpu5/gi5/ci0/access 49\ngpu5/gi55/access 7\ngpu0/gi5/access 8\n";
    machine.write("/proc/driver/nvidia-caps/mig-minors", minors);
    machine.add_nodes("/dev/nvidia-caps/nvidia-cap48 /dev/nvidia-caps/nvidia-cap49");
    machine
}

#[test]
fn a_mig_card_offers_its_instances_by_profile() {
    let cases = [
        ("", "nvidia.com/gpu.partitioned.mig-3g.40gb", format!("NVIDIA_VISIBLE_DEVICES={INSTANCE} /dev/nvidia-caps/nvidia-cap48 /dev/nvidia-caps/nvidia-cap49 \
             /dev/nvidia-uvm /dev/nvidia5 /dev/nvidiactl")),
        (
            "devices: [{mode: partitioned, naming: vendor, allocation: opaque}]",
            "nvidia.com/mig-3g.40gb",
            "NVIDIA_VISIBLE_DEVICES=void /dev/nvidia-caps/nvidia-cap48 /dev/nvidia-caps/nvidia-cap49 \
             /dev/nvidia-uvm /dev/nvidia5 /dev/nvidiactl"
                .to_owned(),
        ),
        ("devices: [{allocation: cdi}]", "nvidia.com/gpu.partitioned.mig-3g.40gb", format!("NVIDIA_VISIBLE_DEVICES={INSTANCE} cdi:shardgate.dev/nvidia={INSTANCE}")),
    ];
    for (config, resource, expected) in cases {
        let machine = mig(config);
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let large = kubelet.plugin(resource);
        assert_eq!(large.healthy(), [format!("{INSTANCE}::1")]);
        assert_eq!(summary(large.allocate(&large.ids())), expected);
        // This one has no capability nodes, which only NVIDIA's runtime can do without.
        let media = kubelet.plugin(&resource.replace("3g.40gb", "1g.10gb.me"));
        assert_eq!(media.healthy().len(), usize::from(config.is_empty()));
    }
}

#[test]
fn a_card_in_the_wrong_mig_state_is_withheld() {
    assert_says(
        &mig("devices: [{mode: shared}]").run("devices", &[]).0,
        &["not offered: MIG is on"],
    );
    let machine = mig("devices: [{mode: partitioned}]");
    machine.set_cards("nvidia", "a0 01 5 81559 ok");
    assert_says(&machine.run("devices", &[]).0, &["not offered: MIG is off"]);
}

fn ascend(rule: &str) -> Machine {
    let machine = Machine::new(&format!("devices: [{{mode: partitioned, {rule}}}]"));
    let chip = json!({"manufacturer": "ascend", "index": 0, "uuid": "a", "name": "910B2", "appendix": {"physical_id": 6}});
    machine.set_inventory(&json!([chip]));
    machine
}

#[test]
fn ascend_passes_its_template_on_unless_the_card_is_full() {
    let cases = [
        (
            "vir12_3c_32g, vir06_1c_16g, vir06_1c_16g",
            "vir06_1c_16g",
            2,
            " ASCEND_VNPU_SPECS=vir06_1c_16g",
        ),
        ("full", "full", 1, ""),
    ];
    for (partitions, template, count, variable) in cases {
        let machine = ascend(&format!("partitions: [{partitions}]"));
        let (kubelet, _plugin) = (machine.kubelet(), machine.serve());
        let plugin = kubelet.plugin(&format!("huawei.com/npu.partitioned.{template}"));
        assert_eq!(plugin.healthy().len(), count);
        assert_eq!(
            summary(plugin.allocate(&plugin.ids()[..1])),
            format!("ASCEND_VISIBLE_DEVICES=6{variable}")
        );
    }
}

#[test]
fn templates_are_checked_against_the_chip() {
    let cases = [
        ("partitions: [vir05_1c_8g]", "has no template vir05_1c_8g; use one of: vir03_1c_8g"),
        (
            "partitions: [vir12_3c_32g, vir12_3c_32g, vir03_1c_8g]",
            "27 AI cores, and ascend device 6 has 24",
        ),
        ("partitions: [full, vir03_1c_8g]", "27 AI cores"),
        (
            "partitions: [vir12_3c_32g, vir03_1c_8g, vir03_1c_8g, vir03_1c_8g, vir03_1c_8g]",
            "7 AI CPUs",
        ),
        ("partitions: [full], allocation: cdi", "use `allocation: env`"),
    ];
    for (rule, cause) in cases {
        assert_says(
            &Process::failure(&mut ascend(rule).command("serve")),
            &["config.yaml:1: ", cause],
        );
    }
}
