//! The names by which the plugin publishes `dynamic` devices, and claims ask for them.

mod hold_selector;
mod selector;

pub use self::hold_selector::HoldSelector;
pub use self::selector::Selector;

/// The name of the DRA driver, and of its DeviceClass.
pub const DRIVER: &str = "gpu.shardgate.dev";
/// Starts the name of each template that the webhook makes, and of its entry in a pod.
pub const CLAIM_PREFIX: &str = "shardgate-";
/// The pod annotations that limit its claims to the listed models or devices.
pub const MODELS: &str = "shardgate.dev/models";
pub const UUIDS: &str = "shardgate.dev/uuids";

/// What a device that can be sliced hands out. A device that is only served whole has none of these.
pub mod capacity {
    /// A claim that names no amount takes all of it.
    pub const MEMORY: &str = "memory";
    /// Percent of the compute. A claim that names none reserves none, and is not throttled.
    pub const CORES: &str = "cores";
    /// Limits the number of holders: each takes an equal part of [`ALL_SHARES`], unless it names more.
    pub const SHARES: &str = "shares";
    /// So large that, even rounded down, the parts admit exactly `shards` holders.
    pub const ALL_SHARES: u64 = 1_000_000;
}

/// What a selector can read of each device.
pub mod attribute {
    pub const VENDOR: &str = "vendor";
    pub const MODEL: &str = "model";
    pub const INDEX: &str = "index";
    pub const UUID: &str = "uuid";
    /// 0 where it is unknown.
    pub const MEMORY_MIB: &str = "memoryMib";
    /// Only a device with a [hold](crate::hold) has these two.
    pub const MIN_PRIORITY: &str = "minPriority";
    pub const HELD_FOR: &str = "heldFor";
    /// Only the placeholder has this one.
    pub const PLACEHOLDER: &str = "placeholder";

    /// As much of a text as an attribute can hold.
    pub fn clip(text: &str) -> &str {
        &text[..text.floor_char_boundary(64)]
    }
}

/// Reads an amount of memory, which the API server may have respelt: 24576Mi comes back as `24Gi`.
pub fn mib(quantity: &str) -> Option<u64> {
    let bytes = crate::quantity::parse(quantity).filter(|bytes| *bytes >= 0.0)?;
    Some((bytes / f64::from(1 << 20)).ceil() as u64)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_attribute_is_clipped_to_64_bytes_between_characters() {
        assert_eq!(super::attribute::clip(&"卡".repeat(64)), "卡".repeat(21));
    }
}
