//! Remembers what the API server said about tokens, and rations the reviews that strangers cause.
//!
//! Only an authorised token can displace another, and its reviews are not rationed. So a flood of
//! bad tokens cannot lock out a scraper that is already known.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::access::AccessError;

/// How long a revoked permission can keep working. The kubelet allows the same.
const REVIEW_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// How long a token stays authorised while the API server gives no verdict.
const OUTAGE_LIMIT: Duration = Duration::from_secs(60 * 60);
const MAX_AUTHORISED: usize = 64;
/// Within this time an address gets one review that fails, and all addresses get `MAX_ATTEMPTS`.
pub(super) const ATTEMPT_WINDOW: Duration = Duration::from_secs(30);
const MAX_ATTEMPTS: usize = 16;

#[derive(Default)]
pub(super) struct Verdicts {
    /// By token.
    authorised: HashMap<String, Authorised>,
    /// The reviews of unknown tokens that are under way, or have failed.
    attempts: HashMap<IpAddr, Attempt>,
}

struct Authorised {
    confirmed: Instant,
    next_review: Instant,
}

struct Attempt {
    began: Instant,
    token: String,
    refusal: AccessError,
}

impl Verdicts {
    /// If this has no answer, the caller reviews the token and then calls [`Self::finish`].
    pub(super) fn answer_or_begin(
        &mut self,
        peer: IpAddr,
        token: &str,
        now: Instant,
    ) -> Option<Result<(), AccessError>> {
        self.authorised.retain(|_, known| now < known.confirmed + OUTAGE_LIMIT);
        self.attempts.retain(|_, attempt| now < attempt.began + ATTEMPT_WINDOW);
        if let Some(known) = self.authorised.get_mut(token) {
            if now < known.next_review {
                return Some(Ok(()));
            }
            known.next_review = now + ATTEMPT_WINDOW;
            return None;
        }
        match self.attempts.get(&peer) {
            Some(attempt) if attempt.token == token => Some(Err(attempt.refusal.clone())),
            Some(_) => Some(Err(AccessError::TooMany)),
            None if self.attempts.len() >= MAX_ATTEMPTS => Some(Err(AccessError::TooMany)),
            None => {
                let attempt =
                    Attempt { began: now, token: token.to_owned(), refusal: AccessError::TooMany };
                self.attempts.insert(peer, attempt);
                None
            }
        }
    }

    /// Records a review's outcome, and returns the answer for its request.
    pub(super) fn finish(
        &mut self,
        peer: IpAddr,
        token: &str,
        verdict: Result<(), AccessError>,
        now: Instant,
    ) -> Result<(), AccessError> {
        let Err(refusal) = verdict else {
            self.attempts.retain(|_, attempt| attempt.token != token);
            self.authorise(token, now);
            return Ok(());
        };
        if refusal == AccessError::Unchecked && self.authorised.contains_key(token) {
            return Ok(());
        }
        self.authorised.remove(token);
        if let Some(attempt) = self.attempts.get_mut(&peer)
            && attempt.token == token
        {
            attempt.refusal = refusal.clone();
        }
        Err(refusal)
    }

    fn authorise(&mut self, token: &str, now: Instant) {
        let known = Authorised { confirmed: now, next_review: now + REVIEW_INTERVAL };
        self.authorised.insert(token.to_owned(), known);
        if self.authorised.len() > MAX_AUTHORISED
            && let Some(oldest) = self.authorised.values().map(|known| known.confirmed).min()
        {
            self.authorised.retain(|_, known| known.confirmed != oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Port {
        verdicts: Verdicts,
        now: Instant,
        reviews: usize,
    }

    impl Port {
        fn new() -> Self {
            Self { verdicts: Verdicts::default(), now: Instant::now(), reviews: 0 }
        }

        /// `verdict` is what the API server would say.
        fn ask(
            &mut self,
            host: u8,
            token: &str,
            verdict: Result<(), AccessError>,
        ) -> Result<(), AccessError> {
            let peer = IpAddr::from([10, 0, 0, host]);
            self.now += Duration::from_millis(1);
            self.verdicts.answer_or_begin(peer, token, self.now).unwrap_or_else(|| {
                self.reviews += 1;
                self.verdicts.finish(peer, token, verdict, self.now)
            })
        }
    }

    #[test]
    fn a_flood_causes_few_reviews_and_keeps_no_known_scraper_out() {
        let mut port = Port::new();
        port.ask(0, "scraper", Ok(())).unwrap();
        port.now += REVIEW_INTERVAL;
        for number in 0..1000 {
            port.ask(number as u8, &number.to_string(), Err(AccessError::BadToken)).unwrap_err();
        }
        assert_eq!(port.reviews, 1 + MAX_ATTEMPTS);
        assert_eq!(port.ask(0, "scraper", Ok(())), Ok(()));
        assert_eq!(port.ask(255, "new", Ok(())), Err(AccessError::TooMany));
        port.now += ATTEMPT_WINDOW;
        assert_eq!(port.ask(255, "new", Ok(())), Ok(()));
    }

    #[test]
    fn a_permission_ends_when_it_is_revoked_and_outlasts_a_short_outage() {
        let mut port = Port::new();
        for token in ["revoked", "kept"] {
            port.ask(0, token, Ok(())).unwrap();
        }
        port.now += REVIEW_INTERVAL;
        for _ in 0..2 {
            assert_eq!(
                port.ask(0, "revoked", Err(AccessError::BadToken)),
                Err(AccessError::BadToken)
            );
            assert_eq!(port.ask(1, "kept", Err(AccessError::Unchecked)), Ok(()));
        }
        port.now += OUTAGE_LIMIT;
        assert_eq!(port.ask(1, "kept", Err(AccessError::Unchecked)), Err(AccessError::Unchecked));
    }

    #[test]
    fn only_the_latest_tokens_are_kept() {
        let mut port = Port::new();
        for number in 0..1000 {
            port.ask(0, &number.to_string(), Ok(())).unwrap();
        }
        assert_eq!(port.verdicts.authorised.len(), MAX_AUTHORISED);
        assert!(port.verdicts.authorised.contains_key("999"));
    }
}
