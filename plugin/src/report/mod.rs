//! What the plugin tells others: readiness, `/v1/status`, metrics, the log, Events and the pods'
//! annotations. Nothing waits for the status, and no decision reads it.

pub(crate) mod events;
mod holders;
mod metrics;
pub(crate) mod pod_writer;
mod shared;
mod status;
pub(crate) mod usage;
mod usage_metrics;

pub(crate) use self::holders::Holders;
pub(crate) use self::shared::SharedStatus;
pub(crate) use self::status::{PassStatus, describe};
