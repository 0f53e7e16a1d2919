//! What a newcomer runs first.

use std::process::{Command, Stdio};

use shardgate_tests::assert_says;

#[test]
#[ignore = "needs a cluster"]
fn the_demo_runs_every_example() {
    let demo = Command::new(env!("CARGO_BIN_EXE_demo")).stderr(Stdio::inherit()).output().unwrap();
    let said = String::from_utf8_lossy(&demo.stdout);
    assert!(demo.status.success(), "{said}");
    assert_says(&said, &["/dev/nvidia0", "/dev/kfd", "MEMORY_LIMIT=3000m", "default/hami"]);
}
