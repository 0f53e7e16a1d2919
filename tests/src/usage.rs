//! What a process costs, and a cap on that.

use std::fs;
use std::process::Command;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub resident_kib: u64,
    pub peak_kib: u64,
    pub open_files: usize,
    /// Of the threads that it has now. Unlike the clock, it does not grow when the machine is busy.
    pub cpu: Duration,
}

impl Usage {
    pub fn of(pid: &str) -> Self {
        Self::at(&format!("/proc/{pid}"))
    }

    /// `directory` is the process's, in some procfs.
    pub fn at(directory: &str) -> Self {
        let status = fs::read_to_string(format!("{directory}/status")).unwrap();
        let kib = |key: &str| first_number(status.split_once(key).unwrap().1);
        let threads = fs::read_dir(format!("{directory}/task")).unwrap().flatten();
        let stats = threads.filter_map(|it| fs::read_to_string(it.path().join("schedstat")).ok());
        Self {
            resident_kib: kib("VmRSS:"),
            peak_kib: kib("VmHWM:"),
            open_files: fs::read_dir(format!("{directory}/fd")).unwrap().count(),
            cpu: Duration::from_nanos(stats.map(|it| first_number(&it)).sum()),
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
    // Each thread's stack counts, so there must not be one for every core.
    shell.env("TOKIO_WORKER_THREADS", "2");
    shell
}

fn first_number(text: &str) -> u64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}
