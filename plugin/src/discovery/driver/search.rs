//! Where a vendor's libraries are on the host.

use std::env::{self, consts::ARCH};
use std::ffi::OsString;
use std::path::PathBuf;

use shardgate_core::vendor::Vendor;

use crate::host::Host;

/// Searches a containerised driver first, since that is the one that the kernel is running.
pub(crate) fn find_library(host: &Host, vendor: Vendor, name: &str) -> Option<PathBuf> {
    let debian = [format!("/usr/lib/{ARCH}-linux-gnu"), format!("/lib/{ARCH}-linux-gnu")];
    let others = ["/usr/lib64", "/lib64", "/usr/lib", "/usr/local/lib"].map(str::to_owned);
    host.driver_container().iter().chain([host]).find_map(|root| {
        let own = vendor.profile().library_dirs.iter().flat_map(|it| expand(root, it));
        let directories = own.chain(debian.clone()).chain(others.clone());
        directories.map(|it| root.locate(format!("{it}/{name}"))).find(|path| path.is_file())
    })
}

/// An `LD_LIBRARY_PATH` by which a vendor's libraries find each other. It leaves out
/// directories that are not the vendor's, since the host's C library would not fit our loader.
pub(crate) fn loader_path(host: &Host, vendor: Vendor) -> OsString {
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let own = vendor.profile().library_dirs.iter().filter(|it| !it.contains('*'));
    let own = own.flat_map(|it| expand(host, it)).map(|it| host.locate(it));
    env::join_paths(env::split_paths(&inherited).chain(own).filter(|it| it.is_dir()))
        .unwrap_or(inherited)
}

fn expand(host: &Host, directory: &str) -> Vec<String> {
    if let Some((variable, rest)) = directory.strip_prefix('$').and_then(|it| it.split_once('/')) {
        return Vec::from_iter(env::var(variable).map(|home| format!("{home}/{rest}")));
    }
    match directory.split_once("/*/") {
        Some((parent, rest)) => {
            host.list(parent).iter().map(|it| format!("{parent}/{it}/{rest}")).collect()
        }
        None => vec![directory.to_owned()],
    }
}
