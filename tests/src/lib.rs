//! What the black-box tests and the demo drive the real binaries with.
//!
//! Everything here is synchronous and panics on failure, so that a test reads as a story.
#![allow(clippy::unwrap_used)]

mod api_server;
mod cluster;
pub mod generated;
mod hardware;
mod http;
mod injector;
mod kubelet;
mod machine;
mod manual;
mod port_forward;
mod process;
mod rival;
mod usage;
mod webhook;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;

pub use self::api_server::ApiServer;
pub use self::cluster::{Cluster, Node, Setup};
pub use self::hardware::{CARDS, Hardware, VENDORS};
pub use self::http::{Authority, Reply, get, get_from};
pub use self::injector::serve_injector;
pub use self::kubelet::{Kubelet, Registered};
pub use self::machine::{Machine, Plugin};
pub use self::manual::Example;
pub use self::port_forward::serve_port_forwards;
pub use self::process::{BINARIES, Process, command, piped};
pub use self::rival::Rival;
pub use self::usage::{Usage, capped};
pub use self::webhook::{Webhook, review};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Only a failing test waits for all of it. A webhook replica can take 140 s to end.
const WAIT_TIMEOUT: Duration = Duration::from_secs(150);

/// Polls until `probe` returns something.
#[track_caller]
pub fn await_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        // A costly probe, such as kubectl, would take the processor from what it waits for.
        let pause = (start.elapsed() / 8).max(asked.elapsed() * 3);
        std::thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(700)));
    }
}

#[track_caller]
pub fn await_true(what: &str, mut probe: impl FnMut() -> bool) {
    await_some(what, || probe().then_some(()));
}

/// Asserts that `text` holds every one of the words.
#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

/// A path in the checkout.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

pub fn yaml(text: &str) -> serde_json::Value {
    serde_saphyr::from_str(text).unwrap()
}
