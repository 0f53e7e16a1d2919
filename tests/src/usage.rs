//! What a process costs, and a cap on that.

use std::fs;
use std::process::Command;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub resident_kib: u64,
    /// The part of that which is its own, and not a cache of files.
    pub anonymous_kib: u64,
    pub peak_kib: u64,
    pub open_files: usize,
    /// Of the threads that it has now. Unlike the clock, it does not grow when the machine is busy.
    pub cpu: Duration,
    /// How often those threads have been given a core.
    pub wakeups: u64,
}

impl Usage {
    pub fn of(pid: &str) -> Self {
        Self::at(&format!("/proc/{pid}"))
    }

    /// `directory` is the process's, in some procfs.
    pub fn at(directory: &str) -> Self {
        let status = fs::read_to_string(format!("{directory}/status")).unwrap();
        let kib = |key: &str| number(status.split_once(key).unwrap().1, 0);
        let threads = fs::read_dir(format!("{directory}/task")).unwrap().flatten();
        let stats = threads.filter_map(|it| fs::read_to_string(it.path().join("schedstat")).ok());
        let stats = Vec::from_iter(stats);
        let sum = |column| stats.iter().map(|it| number(it, column)).sum();
        Self {
            resident_kib: kib("VmRSS:"),
            anonymous_kib: kib("RssAnon:"),
            peak_kib: kib("VmHWM:"),
            open_files: fs::read_dir(format!("{directory}/fd")).unwrap().count(),
            cpu: Duration::from_nanos(sum(0)),
            wakeups: sum(2),
        }
    }
}

/// The same command, which the kernel stops beyond this much data or processor time.
pub fn capped(command: &Command, mib: u64, seconds: u64) -> Command {
    let mut shell = Command::new("/bin/sh");
    let script =
        format!("ulimit -d {}; ulimit -t {seconds}; ulimit -n 1024; exec \"$@\"", mib << 10);
    shell.args(["-ec", &script, "sh"]).arg(command.get_program()).args(command.get_args());
    shell.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

fn number(text: &str, column: usize) -> u64 {
    text.split_whitespace().nth(column).unwrap().parse().unwrap()
}
