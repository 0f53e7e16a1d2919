//! Changes the host and the cluster to suit the plan.

pub(crate) mod files;
pub(crate) mod taint;
pub(crate) mod writable;
