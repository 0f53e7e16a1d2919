//! The binaries under test, as child processes.

use std::io::{BufRead as _, BufReader, Seek as _, Write as _};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Usage, await_some, repository};

/// Cargo does not build one package's binaries for another's tests, so we ask it to.
pub static BINARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(built) = std::env::var_os("SHARDGATE_BINARIES") {
        return built.into();
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--workspace", "--all-targets"]).current_dir(repository(""));
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    // What Cargo told this process about its package would look like a change to build scripts.
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|it| it.starts_with("CARGO_PKG") || it.starts_with("CARGO_MAN"))
        {
            cargo.env_remove(name);
        }
    }
    assert!(cargo.status().unwrap().success(), "the binaries do not build");
    let directory = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    if directory.ends_with("deps") { directory.parent().unwrap().to_owned() } else { directory }
});

/// One of our binaries, cut off from the user's cluster and settings.
pub fn command(binary: &str) -> Command {
    let mut command = Command::new(BINARIES.join(binary));
    command.env_clear().env("KUBECONFIG", "/nonexistent").stdin(Stdio::null());
    command
}

/// Runs a command on `input`, and returns its exit code, its output and its complaints.
pub fn piped(command: &mut Command, input: impl AsRef<[u8]>) -> (i32, String, String) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_ref()).and_then(|()| file.rewind()).unwrap();
    let output = command.stdin(file).output().unwrap();
    let [text, complaints] =
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (
        output.status.code().unwrap_or_else(|| panic!("it was killed: {complaints}")),
        text,
        complaints,
    )
}

/// Killed when dropped. A failing test prints its log.
pub struct Process {
    child: Child,
    log: Arc<Mutex<String>>,
    reader: Option<JoinHandle<()>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let (lines, sink) = (BufReader::new(child.stderr.take().unwrap()).lines(), log.clone());
        let reader = thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| sink.lock().unwrap().extend([&line, "\n"]));
        });
        Self { child, log, reader: Some(reader) }
    }

    /// Runs a command that must refuse to start, and returns what it said.
    #[track_caller]
    pub fn failure(command: &mut Command) -> String {
        let mut process = Self::spawn(command);
        assert!(matches!(process.wait().code(), Some(1 | 2)));
        process.log()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// The first line that holds `text`, once there is one.
    #[track_caller]
    pub fn await_log(&self, text: &str) -> String {
        await_some(text, || {
            let ended = self.reader.as_ref().is_none_or(JoinHandle::is_finished);
            let line = self.log().lines().find(|line| line.contains(text)).map(str::to_owned);
            assert!(line.is_some() || !ended, "it ended without logging {text:?}");
            line
        })
    }

    /// The address in the line that announces a listener.
    pub fn address(&self, announcement: &str) -> SocketAddr {
        self.await_log(announcement).rsplit_once("addr=").unwrap().1.parse().unwrap()
    }

    pub fn id(&self) -> String {
        self.child.id().to_string()
    }

    pub fn usage(&self) -> Usage {
        Usage::of(&self.id())
    }

    pub fn terminate(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        let status = await_some("the process to end", || self.child.try_wait().unwrap());
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
        status
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
        if thread::panicking() {
            eprintln!("--- log ---\n{}", self.log());
        }
    }
}
