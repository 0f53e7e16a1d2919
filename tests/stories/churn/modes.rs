//! The modes that the churn goes through, in their order. An NVIDIA card takes the first four, and
//! an Ascend chip the rest. Each is hidden during the other's turn.

use serde_json::{Value, json};

use crate::SHARED;

/// Half of the Ascend chip.
pub(super) const TEMPLATE: &str = "vir12_3c_32g";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Shared,
    Sliced,
    Whole,
    Dynamic,
    Partitioned,
    Scheduled,
}

impl Mode {
    pub(super) const ALL: [Self; 6] = [
        Self::Shared,
        Self::Sliced,
        Self::Whole,
        Self::Dynamic,
        Self::Partitioned,
        Self::Scheduled,
    ];

    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) fn vendor(self) -> &'static str {
        if matches!(self, Self::Partitioned | Self::Scheduled) { "ascend" } else { "nvidia" }
    }

    /// What a container must find of its device: a node, or what Ascend's runtime would read.
    pub(super) fn evidence(self) -> String {
        match self.vendor() {
            "ascend" => format!("0 {TEMPLATE}"),
            _ => "/dev/nvidia4".to_owned(),
        }
    }

    /// How many of its pods fit on the device.
    pub(super) fn room(self) -> usize {
        match self {
            Self::Shared => 3,
            Self::Sliced | Self::Dynamic | Self::Partitioned | Self::Scheduled => 2,
            Self::Whole => 1,
        }
    }

    /// The name that the kubelet serves, unless pods get claims.
    pub(super) fn resource(self) -> Option<&'static str> {
        match self {
            Self::Shared => Some(SHARED),
            Self::Sliced => Some("nvidia.com/gpu.sliced.half"),
            Self::Whole => Some("nvidia.com/gpu"),
            Self::Dynamic => None,
            Self::Partitioned => Some("huawei.com/npu.partitioned.vir12_3c_32g"),
            Self::Scheduled => Some("huawei.com/vnpu-number"),
        }
    }

    pub(super) fn limits(self) -> Value {
        let amount = json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": 12000});
        self.resource().map_or(amount, |name| json!({name: 1}))
    }

    pub(super) fn config(self) -> Value {
        let stayers = json!({"match": {"vendor": "nvidia", "index": 0}, "naming": "perDevice", "shards": 3, "allocation": "cdi"});
        // The chart grants this mode's permissions only if a rule has it from the start.
        let mut elsewhere = Self::Scheduled.rule();
        elsewhere["match"]["nodeLabels"] = json!({"pool": "elsewhere"});
        json!({
            "node": {"quietPeriod": "1s", "settlePeriod": "2s"},
            "slices": {"half": {"memory": "50%"}},
            "devices": [stayers, elsewhere, self.rule(), {"mode": "hidden"}],
        })
    }

    fn rule(self) -> Value {
        let mut rule = match self {
            Self::Shared => json!({"shards": 3}),
            Self::Sliced => json!({"slices": ["half", "half"], "enforcer": {"required": false}}),
            Self::Whole => json!({}),
            Self::Dynamic => json!({"enforcer": {"required": false}}),
            Self::Partitioned => json!({"partitions": [TEMPLATE, TEMPLATE]}),
            Self::Scheduled => json!({"shards": 2, "scheduler": {"slicing": "hard"}}),
        };
        (rule["match"], rule["mode"]) = (json!({"vendor": self.vendor()}), json!(self.name()));
        rule["allocation"] = json!(if self.vendor() == "ascend" { "env" } else { "cdi" });
        rule
    }
}
