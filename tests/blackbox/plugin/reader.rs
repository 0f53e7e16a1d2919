//! Our stand-ins and our bindings could share a mistake. GPUStack's bindings were written apart
//! from both, so they must read from each stand-in what we do.

use std::process::Command;

use serde_json::Value;
use shardgate_tests::{CARDS, Machine, VENDORS};

/// The constants that GPUStack takes from an installed ROCm.
const ROCM_CONSTANTS: &str = "
class rsmi_status_t: RSMI_STATUS_SUCCESS = 0
class rsmi_memory_type_t: RSMI_MEM_TYPE_VRAM = 0
";

/// GPUStack looks for MetaX's library only in this machine's own /opt.
const SEARCH_BY_NAME: &str = "
from gpustack_runtime.detector import pymxsml
pymxsml._searchMxsmlLibrary = lambda: 'libmxsml.so'
";

fn identities(devices: &[Value]) -> Vec<String> {
    let fields = [
        "/manufacturer",
        "/index",
        "/uuid",
        "/name",
        "/memory",
        "/appendix/bdf",
        "/appendix/minor_number",
        "/appendix/physical_id",
        "/memory_status",
    ];
    let identity = |device: &Value| {
        fields.map(|it| device.pointer(it).unwrap_or(&Value::Null).to_string()).join(" ")
    };
    let mut identities = Vec::from_iter(devices.iter().map(identity));
    identities.sort();
    identities
}

#[test]
#[ignore = "needs gpustack-runtime"]
fn gpustack_reads_what_we_read() {
    let with_library = VENDORS.iter().filter(|it| !it.library.0.is_empty());
    let variants = with_library.flat_map(|it| match it.vendor {
        "ascend" => vec![(it, ""), (it, "-DOLD"), (it, "-DSECOND")],
        _ => vec![(it, "")],
    });
    for (hardware, flags) in variants {
        let machine = Machine::new("");
        machine.install(hardware.vendor, flags, CARDS);
        machine.write("/opt/rocm_smi/bindings/rsmiBindings.py", ROCM_CONSTANTS);
        machine.write("/opt/sitecustomize.py", SEARCH_BY_NAME);
        let directory = machine.path(hardware.library.0).parent().unwrap().to_owned();
        let output = Command::new("gpustack-runtime")
            .args(["detect", "--format", "json"])
            .envs([
                ("GPUSTACK_RUNTIME_DETECT", hardware.vendor),
                ("GPUSTACK_RUNTIME_DETECT_NO_PCI_CHECK", "1"),
            ])
            .envs([("LD_LIBRARY_PATH", &directory), ("ROCM_SMI_LIB_PATH", &directory)])
            .envs(["ROCM_HOME", "PYTHONPATH"].map(|name| (name, machine.path("/opt"))))
            .output()
            .unwrap();
        // Its output, as it comes, is also an inventory.
        let ours = machine.devices();
        machine.write("/inventory.json", &output.stdout);
        machine.write("/config.yaml", "devices: [{allocation: env}]");
        assert_eq!(ours.len(), 2);
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            identities(&machine.devices()),
            identities(&ours),
            "{} {flags}: {log}",
            hardware.vendor
        );
    }
}
