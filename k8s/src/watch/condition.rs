//! What is wrong with a watch, as the status and `doctor` show it.

use std::collections::BTreeSet;

use shardgate_core::problem::Problem;

use super::allowance;

#[derive(Clone, Default)]
pub(super) struct Condition {
    pub(super) kind: String,
    /// The API server's answer, while it forbids the list or the watch.
    pub(super) refusal: Option<String>,
    pub(super) is_in_outage: bool,
    /// The namespaces of which it leaves objects out.
    pub(super) exceeded: BTreeSet<String>,
}

impl Condition {
    pub(super) fn problems(&self) -> Vec<Problem> {
        let exceeded = self.exceeded.iter().map(|namespace| {
            let cause = format!(
                "the namespace {namespace} has more {} than fit into {} MiB, so some are ignored",
                self.kind,
                allowance::MIB
            );
            Problem::advice(cause, "delete those that it does not need, or set a ResourceQuota")
        });
        let outage = self.is_in_outage.then(|| {
            let cause = "its watches cannot reach the API server";
            Problem::advice(cause, "if this lasts, check the network and any NetworkPolicy")
        });
        exceeded.chain(outage).collect()
    }
}
