//! Runs the stand-in for another mutating webhook, on a cluster's node.

fn main() {
    shardgate_tests::serve_injector();
}
