//! Reads and writes the Secret's entries. Every later release must be able to read them.

use std::collections::BTreeMap;

use anyhow::Context as _;
use k8s_openapi::ByteString;

use crate::issue::Pair;
use crate::rotation::Keys;

pub(crate) type SecretData = BTreeMap<String, ByteString>;

const CA: &str = "ca";
const LEAF: &str = "tls";
const NEXT_CA: &str = "next-ca";
const PREVIOUS_CA: &str = "previous-ca";

/// Fails only if there is no usable CA. If the leaf is damaged, the CA takes its place; that
/// fails verification, so the next step of the rotation issues a new leaf.
pub(crate) fn read(data: &SecretData) -> anyhow::Result<Keys> {
    let text = |key: String| {
        let bytes = data.get(&key).with_context(|| format!("{key} is missing"))?;
        String::from_utf8(bytes.0.clone()).with_context(|| format!("{key} is not PEM"))
    };
    let pair = |name| Pair::parse(text(format!("{name}.crt"))?, text(format!("{name}.key"))?);
    let ca = pair(CA)?;
    Ok(Keys {
        leaf: pair(LEAF).unwrap_or_else(|_| ca.clone()),
        next_ca: pair(NEXT_CA).ok(),
        previous_ca: pair(PREVIOUS_CA).ok(),
        ca,
    })
}

/// Replaces our entries and keeps any others.
pub(crate) fn write(keys: &Keys, data: &mut SecretData) {
    let pairs = [
        (CA, Some(&keys.ca)),
        (LEAF, Some(&keys.leaf)),
        (NEXT_CA, keys.next_ca.as_ref()),
        (PREVIOUS_CA, keys.previous_ca.as_ref()),
    ];
    for (name, pair) in pairs {
        let cert = format!("{name}.crt");
        let key = format!("{name}.key");
        if let Some(pair) = pair {
            data.insert(cert, ByteString(pair.cert.clone().into()));
            data.insert(key, ByteString(pair.key.clone().into()));
        } else {
            data.remove(&cert);
            data.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use time::OffsetDateTime;

    use super::*;
    use crate::Lifetimes;

    const LIFE: Lifetimes =
        Lifetimes { ca: Duration::from_secs(900), cert: Duration::from_secs(90) };

    #[test]
    fn round_trips_in_the_middle_of_a_rotation() {
        let now = OffsetDateTime::now_utc();
        let keys = Keys::new("a.svc", LIFE, now).unwrap();
        let keys = keys.advance("a.svc", LIFE, true, now + Duration::from_secs(700)).unwrap();
        let mut data = SecretData::from([("note".into(), ByteString(vec![1]))]);
        write(&keys, &mut data);
        let entries: Vec<_> = data.keys().map(String::as_str).collect();
        assert_eq!(entries.join(" "), "ca.crt ca.key next-ca.crt next-ca.key note tls.crt tls.key");
        assert!(read(&data).unwrap() == keys);
    }

    #[test]
    fn a_damaged_leaf_is_replaced_under_the_same_ca() {
        let now = OffsetDateTime::now_utc();
        let first = Keys::new("a.svc", LIFE, now).unwrap();
        let mut data = SecretData::new();
        write(&first, &mut data);
        data.insert("tls.key".into(), ByteString(b"junk".to_vec()));
        let keys = read(&data).unwrap().advance("a.svc", LIFE, true, now).unwrap();
        keys.leaf.verify(&first.bundle(), "a.svc", now).unwrap();
    }
}
