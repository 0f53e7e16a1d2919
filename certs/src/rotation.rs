//! Decides when certificates are replaced. Nothing here does I/O or reads the clock.
//!
//! A new CA joins the bundle before it signs anything, and the old one stays until it expires.
//! The API server therefore accepts every replica, even one that is a step behind.

use std::time::Duration;

use time::OffsetDateTime;

use crate::issue::Pair;

/// API servers get this long to notice a new CA before it signs.
pub(crate) const PROPAGATION_DELAY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub ca: Duration,
    pub cert: Duration,
}

/// Everything that the Secret holds.
#[derive(Clone, PartialEq)]
pub(crate) struct Keys {
    pub(crate) ca: Pair,
    pub(crate) leaf: Pair,
    pub(crate) next_ca: Option<Pair>,
    pub(crate) previous_ca: Option<Pair>,
}

impl Keys {
    pub(crate) fn new(host: &str, life: Lifetimes, now: OffsetDateTime) -> anyhow::Result<Self> {
        let ca = Pair::authority(now, life.ca)?;
        let leaf = ca.issue(host, now, life.cert)?;
        Ok(Self { ca, leaf, next_ca: None, previous_ca: None })
    }

    /// Returns the CAs that the API server must trust, in PEM.
    pub(crate) fn bundle(&self) -> String {
        let cas = self.previous_ca.iter().chain([&self.ca]).chain(&self.next_ca);
        cas.map(|ca| format!("{}\n", ca.cert.trim())).collect()
    }

    /// Takes the steps that are due. `published` says that the API server has [`Self::bundle`].
    pub(crate) fn advance(
        mut self,
        host: &str,
        life: Lifetimes,
        published: bool,
        now: OffsetDateTime,
    ) -> anyhow::Result<Self> {
        if self.next_ca.as_ref().is_none_or(|next| next.expires <= now) {
            let due = self.ca.renewal() <= now;
            self.next_ca = due.then(|| Pair::authority(now, life.ca)).transpose()?;
        } else if published && self.promotion().is_some_and(|due| due <= now) {
            self.promote();
        }
        // An expired CA is trusted by nobody, so its successor takes over without waiting.
        if self.ca.expires <= now {
            self.promote();
        }
        self.previous_ca.take_if(|previous| previous.expires <= now);
        if self.leaf.renewal() <= now || self.leaf.verify(&self.ca.cert, host, now).is_err() {
            self.leaf = self.ca.issue(host, now, life.cert)?;
        }
        Ok(self)
    }

    /// Returns when [`Self::advance`] next has something to do.
    pub(crate) fn next_step(&self) -> OffsetDateTime {
        let ca = self.promotion().unwrap_or(self.ca.renewal());
        let previous = self.previous_ca.as_ref().map_or(ca, |previous| previous.expires);
        self.leaf.renewal().min(ca).min(previous)
    }

    fn promotion(&self) -> Option<OffsetDateTime> {
        let issued = self.next_ca.as_ref()?.issued;
        Some((issued + PROPAGATION_DELAY).min(issued + (self.ca.expires - issued) / 2))
    }

    fn promote(&mut self) {
        if let Some(next) = self.next_ca.take() {
            self.previous_ca = Some(std::mem::replace(&mut self.ca, next));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "webhook.system.svc";
    const HOUR: Duration = Duration::from_secs(3600);
    const LIFE: Lifetimes =
        Lifetimes { ca: Duration::from_secs(9 * 3600), cert: Duration::from_secs(2 * 3600) };

    fn start() -> (Keys, OffsetDateTime) {
        let now = OffsetDateTime::from_unix_timestamp(1_800_000_000).unwrap();
        (Keys::new(HOST, LIFE, now).unwrap(), now)
    }

    #[test]
    fn replicas_one_step_apart_are_both_trusted() {
        let (mut keys, start) = start();
        let mut authorities = vec![keys.ca.cert.clone()];
        while keys.next_step() < start + 20 * HOUR {
            let now = keys.next_step();
            let next = keys.clone().advance(HOST, LIFE, true, now).unwrap();
            assert!(next != keys, "woke for nothing at {now}");
            next.leaf.verify(&keys.bundle(), HOST, now).unwrap();
            keys.leaf.verify(&next.bundle(), HOST, now).unwrap();
            assert!(now < next.ca.expires);
            authorities.push(next.ca.cert.clone());
            keys = next;
        }
        authorities.dedup();
        assert_eq!(authorities.len(), 4);
    }

    #[test]
    fn a_ca_does_not_sign_before_it_is_published() {
        let (first, start) = start();
        let keys = first.clone().advance(HOST, LIFE, true, start + 6 * HOUR).unwrap();
        let keys = keys.advance(HOST, LIFE, false, start + 8 * HOUR).unwrap();
        assert!(keys.next_ca.is_some() && keys.ca == first.ca);
    }

    #[test]
    fn recovers_when_everything_has_expired() {
        let (keys, start) = start();
        let now = start + 100 * HOUR;
        let keys = keys.advance(HOST, LIFE, false, now).unwrap();
        assert!(keys.ca.expires > now && keys.bundle() == keys.ca.cert);
        keys.leaf.verify(&keys.bundle(), HOST, now).unwrap();
    }

    #[test]
    fn a_renamed_service_gets_a_new_leaf_from_the_same_ca() {
        let (first, now) = start();
        let keys = first.clone().advance("other.svc", LIFE, true, now).unwrap();
        keys.leaf.verify(&first.bundle(), "other.svc", now).unwrap();
    }
}
