//! The marks that Shardgate reads on a Node, or leaves there.

/// The annotation that lists the devices which are not to be offered.
pub const CORDON: &str = "shardgate.dev/cordon";
/// The taint that stands while the plugin withdraws IDs.
pub const TAINT: &str = "shardgate.dev/relayout";

/// The UUIDs and indexes in the value of [`CORDON`].
pub fn cordoned(annotation: &str) -> Vec<String> {
    annotation.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect()
}
