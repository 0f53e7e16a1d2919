//! Why a pod cannot be admitted, and what its author can write instead.

use shardgate_core::text::quoted;

pub(crate) const GRACE_ANNOTATION: &str = "shardgate.dev/grace-period-seconds";
/// Each container adds a kilobyte to the patch, so without a limit a small pod could exhaust us.
pub const MAX_CONTAINERS: usize = 500;
/// The code for a review whose pod cannot be read, and so never reaches a mutation.
pub(crate) const UNREADABLE_REVIEW: &str = "unreadable-review";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error(
        "container {} may not be privileged in an accelerator pod, because it would see every \
         device of the node; remove `privileged`, and add the capabilities that it needs",
        quoted(.0)
    )]
    Privileged(String),

    #[error(
        "container {} cannot be privileged, because it would see every device of the node, but \
         its Bidirectional mount {} needs privilege; use `mountPropagation: HostToContainer`, or \
         ask an administrator for `privilege.action: keep` in this namespace",
        quoted(.container), quoted(.mount)
    )]
    BidirectionalMount { container: String, mount: String },

    #[error(
        "the annotation {GRACE_ANNOTATION} is {}; write a whole number of seconds, 0 or more, \
         such as \"120\"",
        quoted(.0)
    )]
    GraceAnnotation(String),

    #[error(
        "container {} sleeps {seconds} s in its {hook} hook, but accelerator pods get a grace \
         period of at most {max} s; shorten the sleep",
        quoted(.container)
    )]
    SleepBeyondGrace { container: String, hook: &'static str, seconds: i64, max: i64 },

    /// `on_offer` is empty if asking for another resource would not help.
    #[error(
        "container {} {problem}{}{on_offer}",
        quoted(.container), if .on_offer.is_empty() { "" } else { ". On offer: " }
    )]
    Request { container: String, problem: String, on_offer: String },

    #[error(
        "init container {} asks for a vNPU, which the scheduler assigns only to ordinary \
         containers; move the request there",
        quoted(.0)
    )]
    VnpuInInitContainer(String),

    #[error("a pod may have up to {MAX_CONTAINERS} containers; split it")]
    Crowded,

    #[error("the annotation {annotation} cannot be honoured: {problem}")]
    Selection { annotation: &'static str, problem: String },
}

impl Denial {
    pub(crate) fn request(container: &str, problem: String) -> Self {
        Self::Request { container: container.to_owned(), problem, on_offer: String::new() }
    }

    /// A name for programs to match on. Unlike the message, it never changes between releases.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Privileged(_) => "privileged",
            Self::BidirectionalMount { .. } => "bidirectional-mount",
            Self::GraceAnnotation(_) => "invalid-grace-period",
            Self::SleepBeyondGrace { .. } => "sleep-beyond-grace-period",
            Self::Request { .. } => "invalid-request",
            Self::VnpuInInitContainer(_) => "vnpu-in-init-container",
            Self::Crowded => "too-many-containers",
            Self::Selection { .. } => "invalid-selection",
        }
    }
}
