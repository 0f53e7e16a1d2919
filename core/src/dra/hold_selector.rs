//! The selector by which a claim honours [holds](crate::hold).

use std::fmt;

use serde_json::json;

use super::attribute::{HELD_FOR, MIN_PRIORITY};
use super::selector::{in_cel, literal};

/// It displays as CEL. A device without a hold has neither attribute.
#[derive(Clone, Debug, PartialEq)]
pub struct HoldSelector {
    /// The same for the pods of one namespace that are alike.
    pub key: String,
    /// Without one, the claim gets only a device that is held for its key. That lets the planner
    /// choose the device of a replica.
    pub priority: Option<i32>,
}

impl HoldSelector {
    pub fn parse(cel: &str) -> Option<Self> {
        let (condition, key) = cel.split_once(&format!("{}.contains", in_cel(HELD_FOR)))?;
        let priority = condition.split_whitespace().find_map(|word| word.parse().ok());
        let selector = Self { key: literal(key, "(", ")")?, priority };
        (selector.to_string() == cel).then_some(selector)
    }
}

impl fmt::Display for HoldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let least = in_cel(MIN_PRIORITY);
        let held_for = in_cel(HELD_FOR);
        match self.priority {
            Some(priority) => write!(f, "!has({least}) || {least} <= {priority} || ")?,
            None => write!(f, "has({held_for}) && ")?,
        }
        write!(f, "{held_for}.contains({})", json!(self.key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_back_and_nothing_else_is_taken_for_it() {
        for priority in [None, Some(0), Some(-10), Some(2_000_001_000)] {
            let selector = HoldSelector { key: "0123456789ab".into(), priority };
            assert_eq!(HoldSelector::parse(&selector.to_string()).as_ref(), Some(&selector));
            assert_eq!(HoldSelector::parse(&format!("true || {selector}")), None);
            assert_eq!(HoldSelector::parse(&format!("{selector} || true")), None);
        }
    }
}
