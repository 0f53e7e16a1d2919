//! What every mutation works with: it reads a [`Context`], and edits a [`Draft`] or returns a
//! [`Denial`]. Code that two mutations share belongs here, so that neither imports the other.

mod amounts;
pub(crate) mod claim;
mod context;
mod denial;
mod draft;
mod outcome;
mod pick;

pub(crate) use self::amounts::{Amounts, CORES, MIB, PERCENT, whole_number};
pub(crate) use self::context::Context;
pub use self::denial::{Denial, MAX_CONTAINERS};
pub(crate) use self::denial::{GRACE_ANNOTATION, UNREADABLE_REVIEW};
pub(crate) use self::draft::{ContainerDraft, Devices, Draft, HeldClaim, join};
pub(crate) use self::outcome::Edits;
pub use self::outcome::{Change, ChangeKind, Mutation, Patch};
pub(crate) use self::pick::{Listed, Pick};
