//! The IDs that the kubelet counts: `<device>::<n>`, with `-<hash>` for a slice or partition.
//!
//! The kubelet stores them in its checkpoint, so this format can never change.

use crate::text::short_hash;

/// The longest `<device>` that leaves room, in the API's 63 characters, for any suffix.
pub const MAX_DEVICE_LEN: usize = 50;

pub fn id(device: &str, number: u16) -> String {
    format!("{device}::{number}")
}

/// `description` must cover everything about the shard, so that an edited shard gets a new ID.
pub fn cut_id(device: &str, number: u16, description: &str) -> String {
    format!("{}-{}", id(device, number), short_hash(description, 6))
}

/// Whether `name` is safe as `<device>`: in an ID, a variable, a CDI name and a file name.
pub fn is_device_name(name: &str) -> bool {
    name.len() <= MAX_DEVICE_LEN && crate::resource::is_name_part(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_fixed_and_fits() {
        assert_eq!(id("GPU-a", 7), "GPU-a::7");
        // The low digits of FNV-1a's published value for "foobar".
        assert_eq!(cut_id("GPU-a", 7, "foobar"), "GPU-a::7-3967e8");
        assert_eq!(cut_id(&"x".repeat(MAX_DEVICE_LEN), 1000, "").len(), 63);
    }
}
