//! Why a device is unhealthy or withheld, or a request refused: a code for programs, and a text
//! for people. The text may be reworded in any release. A code never changes.

use std::fmt;

use crate::keywords;

keywords! {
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
        // A warning.
        DriverMissing = "driver-missing",
        WatchRefused = "watch-refused",
        NotOffered = "not-offered",
        UsageIncomplete = "usage-incomplete",
        Advice = "advice",
    }
}

/// Where the text has a remedy, it comes last, after `; `.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reason {
    pub text: String,
    pub code: Code,
}

impl Code {
    pub fn with(self, text: impl Into<String>) -> Reason {
        Reason { text: text.into(), code: self }
    }

    /// What an administrator can do about a fault or a warning whose text names no remedy.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::ResetNeeded => "reset the device or reboot the node",
            Self::DriverMissing => {
                "install or load the vendor's driver; the plugin then finds the devices"
            }
            Self::InvalidRule | Self::MemoryUnknown | Self::NotOffered => "change its rule",
            Self::WatchRefused => "apply the chart again to restore its roles",
            Self::Cordoned => "run `kubectl shardgate uncordon`",
            _ => "repair the device or its driver; it is offered again after node.quietPeriod",
        }
    }

    /// Reads a code from another release, which may have sent none, or one that we do not know.
    pub fn known(word: Option<&str>) -> Option<Self> {
        Self::try_from(word?.to_owned()).ok()
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
