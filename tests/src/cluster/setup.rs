//! What kind of cluster a story needs.

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// At most nine.
    pub nodes: u8,
    /// Turns on the feature gate that `mode: dynamic` needs before Kubernetes 1.36.
    pub capacity_gate: bool,
    /// Leaves the kubelet's periods at their defaults, for stories in which their length matters.
    pub stock_clocks: bool,
    /// Runs the admission plugins of GKE's API server.
    pub cloud_admission: bool,
    /// Serves MutatingAdmissionPolicies, which are a beta of Kubernetes 1.34.
    pub mutating_policies: bool,
}

impl Setup {
    /// One node, with short clocks. The gate is on, so that nearly all stories can share control planes.
    pub const DEFAULT: Self = Self {
        nodes: 1,
        capacity_gate: true,
        stock_clocks: false,
        cloud_admission: false,
        mutating_policies: false,
    };

    pub const fn with_stock_clocks(self) -> Self {
        Self { stock_clocks: true, ..self }
    }

    /// What `tests/cluster/units.sh` reads. Stories can share a control plane if these are equal.
    pub(super) fn control_plane_variables(self) -> Vec<(&'static str, &'static str)> {
        let switches = [
            ("SHARDGATE_CAPACITY_GATE", self.capacity_gate),
            ("SHARDGATE_CLOUD_ADMISSION", self.cloud_admission),
            ("SHARDGATE_MUTATING_POLICIES", self.mutating_policies),
        ];
        Vec::from_iter(switches.map(|(name, is_on)| (name, if is_on { "true" } else { "" })))
    }
}
