//! What is wrong: a code for programs, and a cause and a remedy for people. The texts may be
//! reworded in any release. A code never changes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::keywords;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem<C = Code> {
    // First, so that problems sort as they read.
    pub cause: String,
    pub remedy: String,
    pub code: C,
}

keywords! {
    /// Why a device is unhealthy or withheld, or the plugin refuses a container or warns.
    pub enum Code {
        // An unhealthy device.
        Xid = "xid",
        ResetNeeded = "reset-needed",
        MemoryErrors = "memory-errors",
        DeviceFault = "device-fault",
        Unreadable = "unreadable",
        DeviceGone = "device-gone",
        NodeMissing = "node-missing",
        HeldByOtherPlugin = "held-by-other-plugin",
        HeldByEarlierLayout = "held-by-earlier-layout",
        InjectionUnavailable = "injection-unavailable",
        SpecUnusable = "spec-unusable",
        FileUnwritable = "file-unwritable",
        DraUnavailable = "dra-unavailable",
        // A withheld device.
        Cordoned = "cordoned",
        InvalidRule = "invalid-rule",
        EnforcerMissing = "enforcer-missing",
        MemoryUnknown = "memory-unknown",
        MigOn = "mig-on",
        MigOff = "mig-off",
        MigEmpty = "mig-empty",
        // A refused allocation.
        UnknownId = "unknown-id",
        SameDevice = "same-device",
        SeveralQuotas = "several-quotas",
        SchedulerDecision = "scheduler-decision",
        InvalidClaim = "invalid-claim",
        NoRoom = "no-room",
        Reserved = "reserved",
        // A warning.
        DriverMissing = "driver-missing",
        WatchRefused = "watch-refused",
        NotOffered = "not-offered",
        UsageIncomplete = "usage-incomplete",
        Advice = "advice",
    }
}

impl<C> Problem<C> {
    pub fn new(code: C, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { code, cause: cause.into(), remedy: remedy.into() }
    }

    /// For a reader that needs no code.
    pub fn uncoded(self) -> Problem<()> {
        Problem { code: (), cause: self.cause, remedy: self.remedy }
    }

    /// Says what the problem is about, as in "nvidia 0 is unhealthy: Xid 79".
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { cause: format!("{context}: {}", self.cause), ..self }
    }
}

impl Problem<()> {
    /// Reads back what a problem displays as. A cause may have semicolons, and a remedy has none.
    pub fn parse(text: &str) -> Option<Self> {
        text.rsplit_once("; ").map(|(cause, remedy)| Self::new((), cause, remedy))
    }
}

impl Problem {
    /// A problem whose remedy follows from its code, such as a fault that a driver reports.
    pub fn usual(code: Code, cause: impl Into<String>) -> Self {
        Self::new(code, cause, code.usual_remedy())
    }

    /// Something to know or put right, which keeps no pod from running.
    pub fn advice(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(Code::Advice, cause, remedy)
    }

    /// A problem that was stored or sent. An earlier release gives no `remedy`.
    pub fn received(code: Code, cause: &str, remedy: Option<&str>) -> Self {
        Self::new(code, cause, remedy.unwrap_or(code.usual_remedy()))
    }
}

impl Code {
    pub fn usual_remedy(self) -> &'static str {
        match self {
            Self::Xid
            | Self::MemoryErrors
            | Self::DeviceFault
            | Self::Unreadable
            | Self::DeviceGone => {
                "repair the device or its driver; it is offered again after node.quietPeriod"
            }
            Self::ResetNeeded => "reset the device or reboot the node",
            Self::NodeMissing => "check that the vendor's driver is loaded and has made its nodes",
            Self::HeldByOtherPlugin | Self::HeldByEarlierLayout => {
                "wait for those pods to end, or delete them"
            }
            Self::FileUnwritable => "make that directory writable, or free space on its disk",
            Self::Cordoned => "run `kubectl shardgate uncordon`",
            Self::InvalidRule | Self::MemoryUnknown | Self::NotOffered => "change its rule",
            Self::DriverMissing => {
                "install or load the vendor's driver; the plugin then finds the devices"
            }
            Self::WatchRefused => "apply the chart again to restore its roles",
            _ => "read the plugin's log",
        }
    }

    /// Reads a code from another release, which may have sent none, or one that we do not know.
    pub fn known(word: Option<&str>) -> Option<Self> {
        Self::try_from(word?.to_owned()).ok()
    }
}

impl<C> fmt::Display for Problem<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

impl<C: fmt::Debug> std::error::Error for Problem<C> {}
