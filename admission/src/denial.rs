//! Why a pod cannot be admitted, and what its author can write instead.

use shardgate_core::keywords;
use shardgate_core::problem::Problem;
use shardgate_core::text::quoted;

/// The `field` of a refusal's cause, if it was the validating call that refused.
pub const BY_VALIDATION: &str = "validation";

pub type Denial = Problem<Refusal>;

/// Starts each of our warnings, since the API server does not say which webhook sent one.
pub const WARNING_PREFIX: &str = "shardgate: ";

keywords! {
    /// A name for programs to match on. Unlike the message, it never changes between releases.
    pub enum Refusal {
        Privileged = "privileged",
        BidirectionalMount = "bidirectional-mount",
        InvalidGracePeriod = "invalid-grace-period",
        SleepBeyondGracePeriod = "sleep-beyond-grace-period",
        InvalidRequest = "invalid-request",
        VnpuInInitContainer = "vnpu-in-init-container",
        TooManyContainers = "too-many-containers",
        InvalidSelection = "invalid-selection",
        Unguarded = "unguarded",
        UncountedClaim = "uncounted-claim",
        UnknownNamespace = "unknown-namespace",
        NamespaceLimit = "namespace-limit",
        TemplateUnavailable = "template-unavailable",
        UnreadableReview = "unreadable-review",
        InvalidConfig = "invalid-config",
        StrandsClaims = "strands-claims",
    }
}

impl Refusal {
    pub fn with(self, cause: impl Into<String>, remedy: impl Into<String>) -> Denial {
        Problem::new(self, cause, remedy)
    }
}

/// A denial that does not yet say which container or annotation it is about.
#[derive(Debug)]
pub(crate) struct Flaw {
    pub(crate) cause: String,
    pub(crate) remedy: String,
}

impl Flaw {
    pub(crate) fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    pub(crate) fn several_shards() -> Self {
        Self::new("must ask for exactly one slice or partition", "give each a container of its own")
    }

    /// Puts words before the cause.
    pub(crate) fn after(self, words: &str) -> Self {
        Self { cause: format!("{words} {}", self.cause), ..self }
    }

    pub(crate) fn of_container(self, name: &str) -> Denial {
        let cause = format!("container {} {}", quoted(name), self.cause);
        Refusal::InvalidRequest.with(cause, self.remedy)
    }

    pub(crate) fn of_annotation(self, key: &str) -> Denial {
        let cause = format!("the annotation {key} cannot be honoured: {}", self.cause);
        Refusal::InvalidSelection.with(cause, self.remedy)
    }

    /// A preference that cannot be honoured draws only a warning.
    pub(crate) fn of_preference(self, key: &str) -> String {
        let Self { cause, remedy } = self;
        format!("{key} cannot be honoured, so any devices may be given: {cause}; {remedy}")
    }
}
