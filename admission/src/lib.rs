//! Decides what happens to a pod. It does no I/O, so the webhook, `explain` and `doctor` share it.
//!
//! [`mutate`] takes three steps:
//!
//! 1. `parse` reads each container's names into a `DeviceRequest` for each vendor.
//! 2. `route` chooses the `Target` that serves each request.
//! 3. `emit` writes the patch, with the `settings`, `guards` and `charge` that the targets call for.
//!
//! A patch touches only paths that we own, keeps a valid pod valid, and leaves nothing for a second
//! pass. [`validate`] routes nothing: it checks the guards against what the pod already holds.

mod charge;
pub mod claim;
pub mod cluster;
mod context;
mod corrections;
mod denial;
mod emit;
mod guards;
mod mutation;
mod offered;
mod parse;
pub mod pod;
pub mod quota;
mod request;
mod route;
mod settings;
pub mod stored;
mod target;
#[cfg(test)]
mod tests;
mod validation;

pub use self::context::Context;
pub use self::corrections::{Change, ChangeKind, Patch};
pub use self::denial::{BY_VALIDATION, Denial, Refusal, WARNING_PREFIX};
pub use self::mutation::{Mutation, Subject, WrittenTemplates, mutate};
pub use self::validation::{validate, validate_update};
