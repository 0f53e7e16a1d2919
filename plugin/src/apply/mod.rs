//! Changes the host and the cluster to suit the plan.

pub(crate) mod files;
mod labels;
pub(crate) mod node;
pub(crate) mod overrun;
pub(crate) mod stale_counts;
pub(crate) mod taint;
pub(crate) mod writable;
