//! How a server's watches behave when the API server stops answering them.

use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_tests::{ApiServer, Machine, Webhook, await_true, get, yaml};

use crate::assert_says;

fn refused(webhook: &Webhook) -> Vec<serde_json::Value> {
    yaml(&get(webhook.ops, "/v1/status").body)["refusedWatches"].as_array().unwrap().clone()
}

#[test]
fn each_outage_is_logged_once_and_retried_ever_more_slowly() {
    let api = ApiServer::start();
    let webhook = Webhook::start("", Some(&api), &[]);
    let await_requests = |count: usize| await_true("more requests", || api.requests() >= count);
    let warnings = || webhook.process.log().matches("cannot watch").count();
    api.await_watches(Webhook::WATCHES);
    for outage in 1..=2 {
        // Silence ends the open watches, so that the refusal reaches them.
        let before = api.requests();
        api.set_silent(true);
        await_requests(before + Webhook::WATCHES);
        let began = Instant::now();
        api.set_forbidden(true);
        api.set_silent(false);
        await_requests(before + 4 * Webhook::WATCHES);
        assert!(began.elapsed() >= Duration::from_millis(200 + 400 + 800));
        await_true("a warning for each kind", || warnings() >= outage * Webhook::WATCHES);
        assert_eq!(warnings(), outage * Webhook::WATCHES);

        api.set_forbidden(false);
        api.await_watches(Webhook::WATCHES);
        await_true("the watches to count as working", || refused(&webhook).is_empty());
    }
}

#[test]
fn a_role_without_watch_is_reported_and_lists_ever_more_slowly() {
    let (api, machine) = (ApiServer::start(), Machine::new(""));
    machine.set_inventory(&json!([]));
    api.set_watch_forbidden(true);
    let plugin = machine.serve_in(&api.kubeconfig());
    await_true("the warnings", || {
        plugin.status()["warningCodes"] == json!(["watch-refused", "watch-refused"])
    });
    assert_says(&plugin.status()["warnings"].to_string(), &["watch nodes", "watch pods"]);
    std::thread::sleep(Duration::from_secs(8));
    // Two kinds, with a list and a watch at 0, 0.2, 0.6, 1.4, 3, 6.2 and perhaps 12.6 s.
    assert!(api.requests() <= 2 * 2 * 7 + 2, "{} requests", api.requests());
    api.set_watch_forbidden(false);
    await_true("the warnings to go", || plugin.status()["warnings"] == json!([]));
}

#[test]
fn a_metric_shows_whether_the_webhook_is_registered() {
    let (api, plural) = (ApiServer::start(), "mutatingwebhookconfigurations");
    let metric = |webhook: &Webhook| {
        let metrics = get(webhook.ops, "/metrics").body;
        let sample = metrics.lines().find(|it| it.starts_with("shardgate_webhook_registered"));
        sample?.rsplit(' ').next().map(str::to_owned)
    };
    assert_eq!(metric(&Webhook::start("", None, &[])), None, "unknown is not zero");
    api.put(plural, json!({"metadata": {"name": "shardgate"}}));
    let webhook = Webhook::start("", Some(&api), &[]);
    await_true("1", || metric(&webhook).as_deref() == Some("1"));
    api.delete(plural, "shardgate");
    await_true("0", || metric(&webhook).as_deref() == Some("0"));
}

#[test]
fn limit_ranges_that_may_not_be_listed_do_not_count_as_none() {
    let api = ApiServer::start();
    api.forbid_kind("limitranges");
    api.patch_node(json!({"status": {"allocatable": {"nvidia.com/gpu.shared": "9"}}}));
    let config = "admission: {rewrite: {nvidia.com/gpu: nvidia.com/gpu.shared}}";
    let webhook = Webhook::start(config, Some(&api), &[]);
    await_true("readiness", || webhook.is_ready());
    assert_eq!(refused(&webhook), ["cannot watch limitranges: forbidden"]);
    let container = json!({"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    let review = shardgate_tests::review(&json!({"spec": {"containers": [container]}}));
    let warnings = webhook.answer(&review)["warnings"].to_string();
    assert_says(&warnings, &["not checked against LimitRanges"]);
}
