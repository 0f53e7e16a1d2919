//! The IDs that the kubelet counts: `<device>::<n>`.
//!
//! The kubelet stores them in its checkpoint, so this format can never change.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::quoted;

/// The longest `<device>` that leaves room, in the API's 63 characters, for any suffix.
pub const MAX_DEVICE_LEN: usize = 50;

/// One share of one device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ShardId {
    pub device: String,
    pub number: NonZeroU16,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is not a shard ID of the form <device>::<number>", quoted(.0))]
pub struct ShardIdError(String);

/// Whether `name` is safe as `<device>`: in an ID, a variable, a CDI name and a file name.
pub fn is_device_name(name: &str) -> bool {
    name.len() <= MAX_DEVICE_LEN && crate::resource::is_name_part(name)
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}::{}", self.device, self.number)
    }
}

impl FromStr for ShardId {
    type Err = ShardIdError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.rsplit_once("::").and_then(|(device, number)| {
            Some(Self { device: device.to_owned(), number: number.parse().ok()? })
        });
        // One share has one spelling, so `::01` and `::+1` are not `::1`.
        parsed
            .filter(|id| is_device_name(&id.device) && id.to_string() == text)
            .ok_or_else(|| ShardIdError(text.to_owned()))
    }
}

impl From<ShardId> for String {
    fn from(id: ShardId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for ShardId {
    type Error = ShardIdError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn round_trips_within_63_characters(
            device in "[A-Z0-9]([A-Za-z0-9._-]{0,48}[a-z0-9])?",
            number in 1..=1000u16,
        ) {
            let id = ShardId { device, number: NonZeroU16::new(number).unwrap() };
            prop_assert!(id.to_string().len() <= 63);
            prop_assert_eq!(id.to_string().parse(), Ok(id));
        }
    }

    #[test]
    fn rejects_other_spellings() {
        for text in ["GPU-a", "GPU-a::", "::1", "GPU-a::0", "GPU-a::01", "GPU-a::x", "a,b::1"] {
            assert!(text.parse::<ShardId>().is_err(), "{text}");
        }
    }
}
