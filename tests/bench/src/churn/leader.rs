//! The real webhook, leading a cluster of 5,000 Nodes whose 40,000 devices all have a holder.

use std::thread::sleep;
use std::time::{Duration, Instant};

use shardgate_tests::{Authority, await_true};

use super::api_server::{self, BATCH_PODS, HOLDERS, PRODUCTION_PODS};
use crate::nodes::COUNT;
use crate::report::{Samples, Target, figure, heading, resident, row};
use crate::server::Setting;

const PLANS: usize = 20;

pub(super) fn measure() {
    for (kind, slices_per_node) in
        [("half of them slices", 4), ("all slices, each with its own reservation", 8)]
    {
        let cluster = api_server::start(slices_per_node);
        let setting = Setting {
            authority: Authority::generate(),
            host: "127.0.0.1",
            kubeconfig: &cluster.kubeconfig,
        };
        let leader = setting.ours("preset: dynamic");
        let read = |name: &str| leader.metric(&format!("shardgate_webhook_{name}"));
        await_true("the first plan", || {
            read("waiting_slices") == (BATCH_PODS + PRODUCTION_PODS) as f64
        });
        let plans = || (read("plan_duration_seconds_count"), read("plan_duration_seconds_sum"));
        let (mut times, mut last, began) = (Samples::default(), plans(), Instant::now());
        for _ in 0..PLANS {
            while plans().0 == last.0 {
                assert!(
                    began.elapsed() < Duration::from_secs(120),
                    "the leader has stopped planning"
                );
                sleep(Duration::from_millis(50));
            }
            let now = plans();
            times.add((now.1 - last.1) / (now.0 - last.0) * 1e3);
            last = now;
        }
        assert!(read(r#"planner_actions_total{action="hold"}"#) > 0.0, "it has found no victims");
        heading(&format!("The leader with {COUNT} Nodes and {HOLDERS} holders, {kind}"));
        figure(
            "Waiting pods, of which some may preempt",
            (BATCH_PODS + PRODUCTION_PODS) as f64,
            "",
        );
        row("One plan, p50", times.median(), "ms", Target::Under(100.0));
        row("  the longest", times.percentile(100), "ms", Target::Under(100.0));
        resident("Resident memory", leader.usage(), Target::Under(96.0));
    }
}
