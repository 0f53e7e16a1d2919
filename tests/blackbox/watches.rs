//! How a server's watches behave when the API server stops answering them.

use std::time::{Duration, Instant};

use shardgate_tests::{ApiServer, Webhook, await_true};

/// The webhook watches RuntimeClasses, Nodes and LimitRanges.
const KINDS: usize = 3;

#[test]
fn each_outage_is_logged_once_and_retried_ever_more_slowly() {
    let api = ApiServer::start();
    let webhook = Webhook::start("", Some(&api), &[]);
    let await_requests = |count: usize| await_true("more requests", || api.requests() >= count);
    let warnings = || webhook.process.log().matches("cannot watch").count();
    await_requests(2 * KINDS);
    for outage in 1..=2 {
        // Silence ends the open watches, so that the refusal reaches them.
        let before = api.requests();
        api.set_silent(true);
        await_requests(before + KINDS);
        let began = Instant::now();
        api.set_forbidden(true);
        api.set_silent(false);
        await_requests(before + 4 * KINDS);
        assert!(began.elapsed() >= Duration::from_millis(200 + 400 + 800));
        await_true("a warning for each kind", || warnings() >= outage * KINDS);
        assert_eq!(warnings(), outage * KINDS);

        api.set_forbidden(false);
        await_true("the watches to resume", || api.open_watches() == KINDS);
    }
}
