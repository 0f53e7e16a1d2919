//! The host's file system, as we see it from inside a container.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug)]
pub(crate) struct Host {
    root: PathBuf,
}

impl Host {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// Where we can open a host path. Absolute links are followed as the host would.
    pub(crate) fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let reversed = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let mut ahead = reversed(path.as_ref());
        let mut walked = PathBuf::new();
        let mut links = 0;
        while let Some(part) = ahead.pop() {
            match part.to_str() {
                Some("/") => walked.clear(),
                Some(".") => {}
                Some("..") => drop(walked.pop()),
                _ => match fs::read_link(self.root.join(&walked).join(&part)) {
                    Ok(target) if links < MAX_LINKS => {
                        links += 1;
                        ahead.extend(reversed(&target));
                    }
                    _ => walked.push(part),
                },
            }
        }
        self.root.join(walked)
    }

    /// Any file counts, so that a tree of plain files can stand in for a machine.
    pub(crate) fn has_file(&self, path: &str) -> bool {
        fs::metadata(self.locate(path)).is_ok_and(|file| !file.is_dir())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_below_the_root() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("var")).unwrap();
        symlink("/run", root.path().join("var/run")).unwrap();
        symlink("../../../opt", root.path().join("var/opt")).unwrap();
        symlink("loop", root.path().join("loop")).unwrap();
        let host = Host::new(root.path().to_owned());
        assert_eq!(host.locate("/var/run/cdi"), root.path().join("run/cdi"));
        assert_eq!(host.locate("/var/opt/x"), root.path().join("opt/x"));
        assert!(!host.has_file("/loop"));
    }
}
