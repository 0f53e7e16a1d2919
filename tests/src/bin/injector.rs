//! Runs the stand-in for another mutating webhook, on a cluster's control plane.

fn main() {
    shardgate_tests::serve_injector();
}
