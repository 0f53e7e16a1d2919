//! The host's directories that containers write to.
//!
//! The kubelet charges no pod for what is in them, so we keep them small. A tenant may have put
//! anything there: we follow no link, and do a bounded amount of work in each call.

use std::fs::{self, DirEntry, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _};
use std::path::Path;

use rustix::fs::{CWD, Dir, Mode, OFlags, XattrFlags};

/// HAMi-core's accounting file has about 2 MiB, and each version of it has its own.
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 4;
const MAX_STEPS: usize = 10_000;
pub(super) const SELINUX_LABEL: &str = "security.selinux";

/// Any user may write to it. It is not sticky, because `fs.protected_regular` would then keep one
/// user from opening another's file.
pub(super) fn create(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o777))
}

/// Puts an empty directory in the place of this one, which an earlier holder may still have
/// mounted. The old one gets a name that nothing refers to, so a later pass removes it.
pub(crate) fn renew(directory: &Path) -> io::Result<()> {
    let inode = fs::metadata(directory)?.ino();
    let used = directory.with_file_name(format!("used-{inode}"));
    fs::rename(directory, &used)?;
    create(directory)?;
    // Under SELinux, the container could start before the next pass has labelled the directory.
    let mut label = [0; 256];
    if let Ok(length) = rustix::fs::getxattr(&used, SELINUX_LABEL, &mut label) {
        rustix::fs::setxattr(directory, SELINUX_LABEL, &label[..length], XattrFlags::empty())?;
    }
    Ok(())
}

/// Removes all but the newest few files of a plausible size.
pub(super) fn trim(directory: &Path) {
    let mut kept = Vec::new();
    let mut steps = MAX_STEPS;
    for entry in entries(directory) {
        match entry.metadata() {
            Ok(file) if file.is_file() && file.blocks() * 512 <= MAX_FILE_BYTES => {
                kept.push((file.ctime(), file.ctime_nsec(), entry.path()));
            }
            _ => remove_entry(directory, &entry, &mut steps),
        }
    }
    kept.sort();
    kept.iter().rev().skip(MAX_FILES).for_each(|(.., path)| drop(fs::remove_file(path)));
}

/// Removes a directory. One with very much in it takes several calls.
pub(super) fn remove(directory: &Path) {
    let mut steps = MAX_STEPS;
    entries(directory).for_each(|entry| remove_entry(directory, &entry, &mut steps));
    drop(fs::remove_dir(directory));
}

fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(directory).into_iter().flatten().take(MAX_STEPS).flatten()
}

/// Moves what is in a subdirectory up into `top`, and goes on there. `fs::remove_dir_all` recurses,
/// so a deep enough tree would overflow our stack.
fn remove_entry(top: &Path, entry: &DirEntry, steps: &mut usize) {
    let mut pending = vec![entry.path()];
    while let Some(path) = pending.pop() {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(opened) = rustix::fs::open(&path, flags, Mode::empty()) else {
            drop(fs::remove_file(&path));
            continue;
        };
        for child in Dir::read_from(&opened).into_iter().flatten().map_while(Result::ok) {
            if *steps == 0 {
                break;
            }
            *steps -= 1;
            // This fails for `.` and `..`.
            let moved = top.join(format!("removed-{}", child.ino()));
            if rustix::fs::renameat(&opened, child.file_name(), CWD, &moved).is_ok() {
                pending.push(moved);
            }
        }
        drop(fs::remove_dir(&path));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn names(directory: &Path) -> Vec<String> {
        entries(directory).map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn what_a_tenant_leaves_is_removed_and_no_link_is_followed() {
        let root = tempfile::tempdir().unwrap();
        let [ours, other] = ["ours", "other"].map(|name| root.path().join(name));
        for directory in [&ours.join("a/b"), &other] {
            create(directory).unwrap();
        }
        fs::write(other.join("precious"), "").unwrap();
        symlink(&other, ours.join("link")).unwrap();
        symlink(&other, ours.join("a/b/link")).unwrap();
        fs::write(ours.join("large"), vec![1; 17 << 20]).unwrap();
        fs::write(ours.join("cache"), vec![1; 2 << 20]).unwrap();
        trim(&ours);
        assert_eq!(names(&ours), ["cache"]);

        (0..20).for_each(|number| fs::write(ours.join(number.to_string()), "").unwrap());
        trim(&ours);
        assert_eq!(names(&ours).len(), MAX_FILES);
        symlink(&other, ours.join("link")).unwrap();
        remove(&ours);
        assert!(!ours.exists());
        assert_eq!(names(&other), ["precious"]);
    }

    #[test]
    fn a_tree_of_any_depth_goes_in_a_few_calls() {
        let root = tempfile::tempdir().unwrap();
        let mut level = rustix::fs::open(root.path(), OFlags::DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..MAX_STEPS / 2 {
            rustix::fs::mkdirat(&level, "d", Mode::RWXU).unwrap();
            level = rustix::fs::openat(&level, "d", OFlags::DIRECTORY, Mode::empty()).unwrap();
        }
        drop(level);
        trim(root.path());
        assert!(!names(root.path()).is_empty());
        (0..3).for_each(|_| trim(root.path()));
        assert!(names(root.path()).is_empty());
    }
}
