//! Pods come and go while things break. `make test` brings each fault about once, and `make soak`
//! goes on for `SOAK_MINUTES`.

mod faults;
mod modes;
mod tenants;
mod volcano;
mod witness;

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use shardgate_tests::{Setup, Usage};

use self::faults::{DEADLY, GENTLE, Node};
use self::modes::Mode;
use self::tenants::Churn;
use super::setting;

const SERVERS: [&str; 2] = ["shardgate-plugin serve", "shardgate-webhook serve"];

#[test]
#[ignore = "needs a cluster"]
fn capacity_returns_and_pods_survive_whatever_breaks() {
    let length = Duration::from_secs(60 * setting("SOAK_MINUTES", 0));
    let mut random = fastrand::Rng::with_seed(setting("SOAK_SEED", 1));
    let cluster = faults::cluster(Setup { stock_clocks: !length.is_zero(), ..Setup::DEFAULT });
    let churn = Churn::default();
    thread::scope(|scope| {
        let workers = [scope.spawn(|| churn.feed(&cluster)), scope.spawn(|| churn.audit(&cluster))];
        let breaker = scope.spawn(|| {
            let (mut node, began) = (Node::new(&cluster, &churn, random.fork()), Instant::now());
            let mut usage = Vec::new();
            // Memory can show a trend only in processes that live on, so the kills come first.
            for (mut deck, until) in [(DEADLY.to_vec(), length / 3), (GENTLE.to_vec(), length)] {
                // Each mode takes some memory when it is first used.
                for _ in Mode::ALL.iter().filter(|_| until == length && !length.is_zero()) {
                    node.change_layout();
                    node.await_recovery();
                }
                usage.clear();
                loop {
                    random.shuffle(&mut deck);
                    for (name, fault) in &deck {
                        assert!(!workers.iter().any(|it| it.is_finished()), "a check has failed");
                        let start = Instant::now();
                        fault(&mut node);
                        node.await_recovery();
                        usage.push(SERVERS.map(|it| cluster.usage(it)));
                        let now =
                            usage[usage.len() - 1].map(|it| (it.anonymous_kib, it.open_files));
                        println!(
                            "{:5.0?} {name}, {:?}: {:.0?}; KiB and files {now:?}",
                            began.elapsed(),
                            churn.mode(),
                            start.elapsed()
                        );
                        // A long run has time for each fault to meet another mode.
                        if !length.is_zero() {
                            node.change_layout();
                            node.await_recovery();
                        }
                    }
                    if began.elapsed() >= until {
                        break;
                    }
                }
            }
            (0..SERVERS.len())
                .for_each(|server| assert_flat(&Vec::from_iter(usage.iter().map(|it| it[server]))));
            workers
        });
        let outcome = breaker.join();
        churn.done.store(true, Relaxed);
        outcome.unwrap();
    });
}

fn assert_flat(samples: &[Usage]) {
    let (first, last) = (samples[0], samples[samples.len() - 1]);
    assert!(samples.is_sorted_by_key(|it| it.cpu), "it was restarted: {samples:?}");
    assert!(last.anonymous_kib < first.anonymous_kib + 2 * 1024, "{samples:?}");
    assert!(last.open_files < first.open_files + 8, "{samples:?}");
}
