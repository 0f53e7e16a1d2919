//! `mode: scheduled`: Volcano picks chip and quota and writes them on the pod, and we carry that out.
//!
//! This is the only mode in which Allocate calls the API server. No call is made unless some chip
//! is in this mode.

mod allocate;
pub(super) mod decision;
mod heartbeat;
mod lock;
mod state;

pub(crate) use self::heartbeat::run_heartbeat;
pub(crate) use self::state::Volcano;
