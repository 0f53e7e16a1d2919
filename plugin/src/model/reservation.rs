//! A pod of ours that holds one whole `dynamic` device, so that claims may have it.

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reservation {
    /// The published name of the device that it should get.
    pub(crate) wanted: Option<String>,
    /// Whether the planner wants its device withdrawn.
    pub(crate) is_released: bool,
    /// Whether it has been deleted, and is in its grace period.
    pub(crate) is_ending: bool,
}
