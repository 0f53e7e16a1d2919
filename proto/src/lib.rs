//! The kubelet's device plugin API, `v1beta1`.

tonic::include_proto!("v1beta1");

pub const VERSION: &str = "v1beta1";
pub const HEALTHY: &str = "Healthy";
pub const UNHEALTHY: &str = "Unhealthy";
/// The kubelet's own socket in the plugin directory.
pub const KUBELET_SOCKET: &str = "kubelet.sock";
/// The kubelet drops a stream that carries a larger message.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
