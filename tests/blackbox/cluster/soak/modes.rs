//! The modes that the churning card goes through, in their order.

use serde_json::{Value, json};

use crate::cluster::SHARED;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Shared,
    Sliced,
    Whole,
    Dynamic,
}

impl Mode {
    pub(super) const ALL: [Self; 4] = [Self::Shared, Self::Sliced, Self::Whole, Self::Dynamic];

    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// How many of its pods fit on the card.
    pub(super) fn room(self) -> usize {
        match self {
            Self::Shared => 3,
            Self::Sliced | Self::Dynamic => 2,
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
        }
    }

    pub(super) fn limits(self) -> Value {
        let amount = json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": 12000});
        self.resource().map_or(amount, |name| json!({name: 1}))
    }

    pub(super) fn config(self) -> Value {
        let mut rule = match self {
            Self::Shared => json!({"shards": 3}),
            Self::Sliced => json!({"slices": ["half", "half"], "enforcer": {"required": false}}),
            Self::Whole => json!({}),
            Self::Dynamic => json!({"enforcer": {"required": false}}),
        };
        (rule["mode"], rule["allocation"]) = (json!(self.name()), json!("cdi"));
        json!({
            "node": {"quietPeriod": "1s", "settlePeriod": "2s"},
            "slices": {"half": {"memory": "50%"}},
            "devices": [{"match": {"index": 0}, "naming": "perDevice", "shards": 3, "allocation": "cdi"}, rule],
        })
    }
}
