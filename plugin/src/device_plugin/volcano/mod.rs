//! `mode: scheduled`: Volcano picks chip and quota and writes them on the pod, and we carry that out.
//!
//! This is the one mode in which Allocate talks to the API server. Nothing here makes a call
//! unless some chip is in it.

mod allocate;
pub(super) mod decision;
mod heartbeat;
mod lock;
mod state;

pub(crate) use self::heartbeat::run_heartbeat;
pub(crate) use self::state::Volcano;
