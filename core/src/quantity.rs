//! Kubernetes quantities, read as far as a request for devices needs.

/// The value of a quantity such as `2`, `1k`, `500m`, `1Ki` or `1e3`.
///
/// Counts of devices are far below 2^53, so a float holds every valid one exactly.
pub fn parse(text: &str) -> Option<f64> {
    let end = text.find(|c| !matches!(c, '0'..='9' | '.' | '+' | '-')).unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let number: f64 = number.parse().ok()?;
    if suffix.is_empty() {
        return Some(number);
    }
    let power = |suffixes: [&str; 6]| (1..).zip(suffixes).find(|it| it.1 == suffix).map(|it| it.0);
    if let Some(power) = power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        return Some(number * 1024f64.powi(power));
    }
    if let Some(power) = power(["k", "M", "G", "T", "P", "E"]) {
        return Some(number * 1000f64.powi(power));
    }
    match suffix {
        "m" => Some(number / 1e3),
        "u" => Some(number / 1e6),
        "n" => Some(number / 1e9),
        _ if suffix.starts_with(['e', 'E']) => text.parse().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn reads_every_notation() {
        let cases = [
            ("0", 0.0),
            ("0m", 0.0),
            ("0e999", 0.0),
            ("+2", 2.0),
            ("-1", -1.0),
            ("500m", 0.5),
            ("1k", 1000.0),
            ("1Ki", 1024.0),
            ("1e3", 1000.0),
            ("1E", 1e18),
        ];
        for (text, value) in cases {
            assert_eq!(parse(text), Some(value), "{text}");
        }
    }

    #[test]
    fn rejects_what_is_no_quantity() {
        for text in ["", "all", "0,1", "1K", "1e", "inf", "NaN", "1..2", "é"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
