//! Plain data that the other modules share. Nothing here does I/O.
//!
//! Some of these types are stored in the state directory, which every later release must read.
//! Where a name has changed since, serde keeps the stored one.

mod assignment;
mod claim;
mod device;
mod files;
mod layout;
mod node;
mod offer;
mod quota;
mod reservation;
mod sample;
mod shard;
pub(crate) mod stored_fault;

pub(crate) use self::assignment::Assignment;
pub(crate) use self::claim::{Injected, Part, PreparedClaim, PreparedClaims};
pub(crate) use self::device::{Device, MigInstance};
pub(crate) use self::files::{DeviceFiles, DeviceWithFiles, Edits, Missing, Mount, WriteFailure};
pub(crate) use self::layout::{Layout, Obstacle};
pub(crate) use self::node::{NamedSpecs, NodeFacts, Platform};
pub(crate) use self::offer::{CapacityTerms, Offer};
pub(crate) use self::quota::{Enforcement, Quota};
pub(crate) use self::reservation::Reservation;
pub(crate) use self::sample::{DriverLimit, Process, UsageSample};
pub(crate) use self::shard::{Shard, ShardKind, Stage, Terms, Vnpu};
