//! The kubelet's device plugin API, `v1beta1`, and beside it the APIs of a DRA driver.

tonic::include_proto!("v1beta1");

pub const VERSION: &str = "v1beta1";
pub const HEALTHY: &str = "Healthy";
pub const UNHEALTHY: &str = "Unhealthy";
/// The kubelet's own socket in the plugin directory.
pub const KUBELET_SOCKET: &str = "kubelet.sock";
/// The kubelet drops a stream that carries a larger message.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");

    /// What a driver tells the plugin watcher that it is, and speaks.
    pub const TYPE: &str = "DRAPlugin";
    pub const SERVICES: [&str; 3] =
        ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"];
}

/// Up to 1.36 the kubelet calls `v1alpha1`. Both versions have the same messages.
pub mod dra_health {
    tonic::include_proto!("drahealth");

    pub mod v1 {
        pub use self::dra_resource_health_server::{DraResourceHealth, DraResourceHealthServer};
        tonic::include_proto!("v1");
    }

    pub mod v1alpha1 {
        pub use self::dra_resource_health_server::{DraResourceHealth, DraResourceHealthServer};
        tonic::include_proto!("v1alpha1");
    }
}

pub mod registration {
    tonic::include_proto!("pluginregistration");
}
