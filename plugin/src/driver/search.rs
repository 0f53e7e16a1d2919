//! Where a vendor's libraries are on the host.

use std::env::{self, consts::ARCH};
use std::ffi::OsString;
use std::path::PathBuf;

use shardgate_core::vendor::Vendor;

use crate::host::Host;

/// A containerised driver comes first, since it is the one that the kernel is running.
pub(super) fn find(host: &Host, vendor: Vendor, name: &str) -> Option<PathBuf> {
    let own = vendor.profile().library_dirs.iter().filter_map(|directory| expand(directory));
    let debian = [format!("/usr/lib/{ARCH}-linux-gnu"), format!("/lib/{ARCH}-linux-gnu")];
    let others = ["/usr/lib64", "/lib64", "/usr/lib", "/usr/local/lib"].map(str::to_owned);
    let directories: Vec<String> = own.chain(debian).chain(others).collect();
    let roots = host.driver_container().into_iter().chain([host.clone()]);
    let paths = roots
        .flat_map(|root| directories.iter().map(move |it| root.locate(format!("{it}/{name}"))));
    paths.into_iter().find(|path| path.is_file())
}

/// An `LD_LIBRARY_PATH` by which a vendor's libraries find each other. It leaves out the host's
/// system directories, whose C library would not fit our loader.
pub(crate) fn loader_path(host: &Host, vendor: Vendor) -> OsString {
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let own = vendor.profile().library_dirs.iter().filter_map(|it| Some(host.locate(expand(it)?)));
    env::join_paths(env::split_paths(&inherited).chain(own).filter(|it| it.is_dir()))
        .unwrap_or(inherited)
}

fn expand(directory: &str) -> Option<String> {
    let Some((variable, rest)) = directory.strip_prefix('$').and_then(|it| it.split_once('/'))
    else {
        return Some(directory.to_owned());
    };
    env::var(variable).ok().map(|home| format!("{home}/{rest}"))
}
