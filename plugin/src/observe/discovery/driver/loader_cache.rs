//! Reads `/etc/ld.so.cache`, where glibc's `ldconfig` lists the host's libraries.

use std::ffi::CStr;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;
/// An entry's architecture, in the second byte of its flags.
const ARCHITECTURE: u8 = if cfg!(target_arch = "aarch64") { 0x0a } else { 0x03 };

/// The paths that the cache has for this name and our architecture. A damaged cache has none.
pub(super) fn paths(file: &[u8], name: &str) -> Vec<String> {
    // A table in an older format may come first. Offsets count from the newer one's header.
    let start = file.windows(MAGIC.len()).position(|window| window == MAGIC);
    let cache = &file[start.unwrap_or(file.len())..];
    let text = |offset: usize| CStr::from_bytes_until_nul(cache.get(offset..)?).ok()?.to_str().ok();
    let path = |entry: &[u8]| {
        let is_ours = number(entry, 0)? >> 8 & 0xff == usize::from(ARCHITECTURE);
        (is_ours && text(number(entry, 4)?)? == name)
            .then(|| text(number(entry, 8)?))?
            .map(str::to_owned)
    };
    let entries = cache.get(HEADER_BYTES..).unwrap_or_default().chunks_exact(ENTRY_BYTES);
    entries.take(number(cache, MAGIC.len()).unwrap_or(0)).filter_map(path).collect()
}

fn number(bytes: &[u8], offset: usize) -> Option<usize> {
    u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_this_hosts_cache_and_any_part_of_it() {
        let cache = std::fs::read("/etc/ld.so.cache").unwrap();
        let whole = paths(&cache, "libc.so.6");
        assert!(!whole.is_empty() && whole.iter().all(|path| path.ends_with("/libc.so.6")));
        assert_eq!(paths(&[b"ld.so-1.7.0\0", &cache[..]].concat(), "libc.so.6"), whole);
        for length in (0..100).chain((100..cache.len()).step_by(997)) {
            assert!(whole.starts_with(&paths(&cache[..length], "libc.so.6")));
        }
    }
}
