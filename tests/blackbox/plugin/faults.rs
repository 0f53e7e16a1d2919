//! Kills at moments that a real cluster would take hours to hit.

use std::time::Duration;
use std::{fs, thread};

use shardgate_tests::{Process, await_true};

use super::{SHARED, machine};

#[test]
fn no_kill_frees_a_held_id_or_leaves_litter() {
    let config = |mode: &str| {
        format!(
            "node: {{settlePeriod: 0s}}\ndevices: [{{match: {{uuid: GPU-a}}, {mode}}}, {{mode: hidden}}]"
        )
    };
    let (machine, mut random) =
        (machine(&config("shards: 3, allocation: cdi")), fastrand::Rng::with_seed(1));
    let kubelet = machine.kubelet();
    let first = machine.serve();
    kubelet.plugin(SHARED);
    machine.set_claims(&[("pod", SHARED, "GPU-a::3")]);
    drop(first);
    for _ in 0..60 {
        machine.write(
            "/config.yaml",
            config(["mode: whole", "shards: 1", "shards: 9, allocation: cdi"][random.usize(..3)]),
        );
        fs::write(machine.path("/state/.shardgate-draft"), "half of a file").unwrap();
        let doomed = Process::spawn(&mut machine.command("serve"));
        thread::sleep(Duration::from_micros(random.u64(..80_000)));
        assert!(!doomed.log().contains("damaged"));
        drop(doomed);
        assert!(machine.json("/state/ledger.json").to_string().contains("GPU-a::3"));
        assert_eq!(kubelet.resources(), [SHARED], "the card was offered whole under its holder");
    }
    machine.write("/config.yaml", config("shards: 3, allocation: cdi"));
    let plugin = machine.serve();
    await_true("the first layout", || {
        plugin.is_ready() && kubelet.plugin(SHARED).healthy().len() == 3
    });
    let names = |directory| {
        fs::read_dir(machine.path(directory))
            .unwrap()
            .map(|it| it.unwrap().file_name().into_string().unwrap())
    };
    // The running plugin has a draft of its own for a moment whenever it writes.
    await_true("no litter", || {
        !names("/state").chain(names("/run/cdi")).any(|it| it.starts_with('.'))
    });
    assert_eq!(names("/plugins").filter(|it| it.starts_with("shardgate")).count(), 1);
}
