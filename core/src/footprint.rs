//! Estimates the memory that a value takes, so that what tenants write can be rationed.

use std::fmt::{self, Debug, Write};

/// About what a `String` takes beyond its text, with the allocator's own share.
const STRING_BYTES: usize = 48;

/// In bytes, within a small factor. It reads the value's `Debug` form, which leaves out no field.
pub fn footprint(value: &impl Debug) -> usize {
    let mut counter = Counter(0);
    write!(counter, "{value:?}").map_or(0, |()| counter.0)
}

struct Counter(usize);

impl Write for Counter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text.len() + text.matches('"').count() * STRING_BYTES / 2;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_short_strings_count_for_more_than_their_text() {
        assert!((50_000..60_000).contains(&footprint(&vec!["a"; 1000])));
        assert!((1000..1100).contains(&footprint(&"a".repeat(1000))));
    }
}
