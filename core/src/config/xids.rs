//! Which of NVIDIA's error codes (Xids) take a device out of service, and for how long.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::yaml::or_default;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum XidAction {
    /// The device stays on offer.
    Ignore,
    /// The device, or the one MIG instance, returns after the quiet period.
    Transient,
    /// The whole device is out until its driver says that it has recovered.
    AskDriver,
    /// The whole device is out until a reboot, or until an administrator clears the fault.
    Reset,
}

/// The administrator's lists, which win over NVIDIA's catalogue.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Lists")]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "Lists"))]
pub struct Xids(BTreeMap<u32, XidAction>);

impl Xids {
    /// `driver_reports_recovery` is whether the device's driver can say if it needs a reset.
    pub fn action(&self, xid: u32, driver_reports_recovery: bool) -> XidAction {
        match (self.0.get(&xid), catalogue(xid)) {
            (Some(configured), _) => *configured,
            (None, XidAction::AskDriver) if !driver_reports_recovery => XidAction::Reset,
            (None, action) => action,
        }
    }
}

/// Follows the actions in NVIDIA's Xid catalogue of October 2025, for Ampere and later.
fn catalogue(xid: u32) -> XidAction {
    match xid {
        // Restart the application.
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 | 88 | 89 => {
            XidAction::Ignore
        }
        94 | 96..=105 | 126..=135 | 139 => XidAction::Ignore,
        // No action.
        14 | 37 | 38 | 43 | 44 | 63 | 66 | 67 | 92 | 93 | 106..=108 | 121 | 137 | 141 => {
            XidAction::Ignore
        }
        152 | 153 | 157 | 160 | 161 => XidAction::Ignore,
        // 45 follows a killed application, and 154 only announces a new recovery action.
        45 | 154 => XidAction::Ignore,
        // Reset the GPU.
        46 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            XidAction::AskDriver
        }
        // Restart the machine.
        79 | 151 => XidAction::AskDriver,
        // A double-bit or NVLink error needs a reset in some cases, which the Xid does not tell.
        48 | 74 => XidAction::AskDriver,
        _ => XidAction::Transient,
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Lists {
    /// Xids that leave the device on offer.
    #[serde(deserialize_with = "or_default")]
    ignore: Vec<u32>,
    /// Xids that take the device, or its MIG instance, out for the quiet period.
    #[serde(deserialize_with = "or_default")]
    transient: Vec<u32>,
    /// Xids that take the device out until a reboot, or until the fault is cleared.
    #[serde(deserialize_with = "or_default")]
    reset: Vec<u32>,
}

impl TryFrom<Lists> for Xids {
    type Error = String;

    fn try_from(Lists { ignore, transient, reset }: Lists) -> Result<Self, String> {
        let lists = [
            (ignore, XidAction::Ignore),
            (transient, XidAction::Transient),
            (reset, XidAction::Reset),
        ];
        let mut actions = BTreeMap::new();
        for (xids, action) in lists {
            for xid in xids {
                if *actions.entry(xid).or_insert(action) != action {
                    return Err(format!("Xid {xid} is in two lists; keep it in one"));
                }
            }
        }
        Ok(Self(actions))
    }
}
