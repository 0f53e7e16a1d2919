//! Samples in, and lines of the report out.

use std::time::{Duration, Instant};

use shardgate_tests::Usage;

/// The bound on an idle server, which is what the leanest comparable server uses.
pub(crate) const IDLE_MIB: Target = Target::Under(16.0);

#[derive(Default)]
pub(crate) struct Samples(Vec<f64>);

#[derive(Clone, Copy)]
pub(crate) enum Target {
    Under(f64),
    AtMost(f64),
    AtLeast(f64),
    None,
}

impl Samples {
    pub(crate) fn add(&mut self, sample: f64) {
        self.0.push(sample);
    }

    /// In milliseconds.
    pub(crate) fn add_time(&mut self, time: Duration) {
        self.add(time.as_secs_f64() * 1e3);
    }

    pub(crate) async fn time<T>(&mut self, call: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let reply = call.await;
        self.add_time(began.elapsed());
        reply
    }

    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) * percent / 100]
    }

    pub(crate) fn median(&self) -> f64 {
        self.percentile(50)
    }
}

pub(crate) fn heading(text: &str) {
    println!("\n{text}");
}

pub(crate) fn row(label: &str, value: f64, unit: &str, target: Target) {
    let verdict = |met: bool| if met { "met" } else { "MISSED" };
    let target = match target {
        Target::Under(bound) => format!("under {bound}: {}", verdict(value < bound)),
        Target::AtMost(most) => format!("at most {most}: {}", verdict(value <= most)),
        Target::AtLeast(least) => format!("at least {least}: {}", verdict(value >= least)),
        Target::None => String::new(),
    };
    let decimals = [100.0, 10.0, 1.0].into_iter().filter(|it| value.abs() < *it).count();
    println!("{}", format!("  {label:<58}{value:>9.decimals$} {unit:<8}{target}").trim_end());
}

pub(crate) fn figure(label: &str, value: f64, unit: &str) {
    row(label, value, unit, Target::None);
}

/// Prints the peak, because a host that reclaims idle pages would flatter the current figure.
pub(crate) fn resident(label: &str, usage: Usage, target: Target) {
    row(label, mib(usage.peak_kib), "MiB", target);
    figure("  its own, and no cache of files", mib(usage.anonymous_kib), "MiB");
}

pub(crate) fn mib(kib: u64) -> f64 {
    kib as f64 / 1024.0
}
