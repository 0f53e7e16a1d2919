//! Control planes, through the script in `tests/cluster`, and the pool of those that are free.

use std::io::{BufRead as _, BufReader, Write as _};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use super::Setup;
use crate::process::BINARIES;
use crate::repository;

static IMAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    let images = BINARIES.join("images");
    let built = script("images").arg(&*BINARIES).arg(&images).status().unwrap();
    assert!(built.success(), "the images do not build");
    images
});

static FREE: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

/// It ends with its nodes when this is dropped or this process dies, however that happens.
pub(super) struct ControlPlane {
    pub(super) state: PathBuf,
    variables: Vec<(&'static str, &'static str)>,
    runner: Child,
}

impl ControlPlane {
    pub(super) fn start(setup: Setup) -> Self {
        check().unwrap();
        let images = &*IMAGES;
        let variables = setup.control_plane_variables();
        let state = tempfile::Builder::new().prefix("cluster-").tempdir().unwrap().keep();
        let mut run = script("run");
        run.arg(&state).arg(images).envs(variables.clone());
        let mut runner = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(runner.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "ready"), "the control plane did not start");
        Self { state, variables, runner }
    }

    /// One that an earlier story has released, if any has these settings.
    pub(super) fn reuse(setup: Setup) -> Option<Self> {
        let wanted = setup.control_plane_variables();
        let mut free = FREE.lock().unwrap();
        let position = free.iter().position(|it| it.variables == wanted)?;
        Some(free.remove(position))
    }

    pub(super) fn reset(&self) {
        assert!(self.script("reset").status().unwrap().success(), "the cluster was not reset");
    }

    /// Leaves it empty for the next story.
    pub(super) fn release(self) {
        self.reset();
        FREE.lock().unwrap().push(self);
    }

    pub(super) fn script(&self, verb: &str) -> Command {
        let mut command = script(verb);
        command.arg(&self.state).envs(self.variables.clone());
        command
    }

    /// Runs a shell command on a node or on `control-plane`. Either side holds what it printed.
    pub(super) fn exec(&self, machine: &str, command: &str, input: &str) -> Result<String, String> {
        let command = format!("exec 2>&1; PATH=$PATH:{}; {command}", BINARIES.display());
        let mut exec = self.script("exec");
        exec.args([machine, "bash", "-euo", "pipefail", "-c", &command]);
        let mut child = exec.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout).trim().to_owned();
        if output.status.success() { Ok(text) } else { Err(text) }
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        drop(self.runner.stdin.take());
        drop(self.runner.wait());
    }
}

/// The error says why no cluster can start here.
pub(super) fn check() -> Result<(), String> {
    let check = script("check").output().unwrap();
    let reason = String::from_utf8_lossy(&check.stderr).trim().to_owned();
    if check.status.success() { Ok(()) } else { Err(reason) }
}

fn script(verb: &str) -> Command {
    let mut command = Command::new(repository("tests/cluster/cluster"));
    command.arg(verb).current_dir(repository(""));
    command
}
