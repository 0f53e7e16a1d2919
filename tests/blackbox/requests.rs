//! Bad, large and slow requests. The webhook runs under a cap of 128 MiB and 1024 files.

use std::io::{Read as _, Write as _};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hyper::Request;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};
use shardgate_core::vendor::Vendor;
use shardgate_tests::{Webhook, await_true, get, review};

use crate::assert_says;
use crate::webhook::pod;

const CONFIG: &str = "
admission: {overrides: [{namespaces: [audited], mode: audit}], rewrite: {amd.com/gpu: amd.com/gpu.shared}}
slices: {half: {memory: 50%}}
devices: [{mode: sliced, slices: [half]}]";

const API_SERVERS_START: &str =
    r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"1","#;

type Tls = StreamOwned<ClientConnection, TcpStream>;

/// Completes the handshake, and sends these bytes and no more.
fn stall(webhook: &Webhook, protocol: &str, bytes: &[u8]) -> Tls {
    let client =
        ClientConnection::new(webhook.authority.client(protocol), "localhost".try_into().unwrap());
    let mut tls = StreamOwned::new(client.unwrap(), TcpStream::connect(webhook.addr).unwrap());
    tls.sock.set_nodelay(true).unwrap();
    tls.conn.complete_io(&mut tls.sock).unwrap();
    // It may have been answered and closed before all is sent.
    drop(tls.write_all(bytes));
    tls
}

fn head(length: usize) -> String {
    format!(
        "POST /mutate HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n"
    )
}

#[track_caller]
fn assert_serves(webhook: &Webhook) {
    let began = Instant::now();
    assert_ne!(webhook.admit(&pod()).0, pod());
    assert!(
        webhook.is_ready() && began.elapsed() < Duration::from_secs(5),
        "the API server's patience"
    );
}

#[test]
fn says_what_is_wrong_with_a_request() {
    let webhook = Webhook::start(CONFIG, None, &[]);
    let good = review(&pod()).to_string();
    let padded = |size: usize| good.clone() + &" ".repeat(size - good.len());
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    let with = |from: &str, to: &str| good.replace(from, to);
    let bodies = [
        ("{".to_owned(), 400, "not an AdmissionReview"),
        (String::new(), 400, "not an AdmissionReview"),
        (nested(1 << 20), 400, "not an AdmissionReview"),
        (with("io/v1", "io/v1beta1"), 400, "admission.k8s.io/v1,"),
        (with("AdmissionReview", "Pod"), 400, "not a \"Pod\""),
        (review(&json!(null)).to_string(), 200, "has no `object`"),
        (review(&json!({"spec": {"containers": 3}})).to_string(), 200, "not a pod"),
        (
            review(&json!({"metadata": {"namespace": "audited"}})).to_string(),
            200,
            "\"allowed\":true",
        ),
        (with("{\"kept\":true}", &nested(1 << 20)), 200, "JSONPatch"),
        (with("\"1\"", &nested(1 << 20)), 200, "recursion limit"),
        (
            with(
                "\"1\"",
                "\"9e999999999999\",\"amd.com/gpu\":\"1e999\",\"amd.com/gpu.shared\":\"1e999\"",
            ),
            200,
            "JSONPatch",
        ),
        (with("\"1\"", "\"-1e999\""), 200, "needs a whole number"),
        (with("\"1\"", &format!("\"{}\"", "9".repeat(1 << 20))), 200, "JSONPatch"),
        (
            with(".shared\":\"1\"", ".sliced\":1,\"nvidia.com/gpu.sliced.memory-mib\":\"9Ei\""),
            200,
            "whole number from 1",
        ),
        (
            with("\"containers\":[", &format!("\"containers\":[{}", "{},".repeat(500))),
            200,
            "up to 500 containers",
        ),
        (
            with("\"containers\":[", &format!("\"containers\":[{}", "{},".repeat(2_700_000))),
            200,
            "over 50000 values",
        ),
        (with("hunter2", &"\\\",".repeat(2_700_000)), 200, "JSONPatch"),
        (padded(8 << 20), 200, "JSONPatch"),
        (padded((8 << 20) + 1), 413, "8 MiB"),
        // An HTTP error would fail open, and let a padded pod past the guard.
        (API_SERVERS_START.to_owned() + &" ".repeat(9 << 20), 200, r#""uid":"1","allowed":false"#),
    ];
    let other = |method: &str, path: &str, media: &str| {
        Request::builder()
            .method(method)
            .uri(format!("https://localhost{path}"))
            .header("content-type", media)
            .body(String::new())
            .unwrap()
    };
    let others = [
        (other("GET", "/mutate", ""), 405, "POST /mutate"),
        (other("POST", "/", ""), 404, "POST /mutate"),
        (other("POST", "/mutate", "text/yaml"), 415, "application/json"),
    ];
    for (request, status, words) in bodies
        .map(|(body, status, words)| (Webhook::request(body), status, words))
        .into_iter()
        .chain(others)
    {
        let reply = webhook.authority.send(webhook.addr, "http/1.1", request).unwrap();
        assert!(reply.status == status && reply.body.contains(words), "{words}: {reply:?}");
        assert!(reply.body.len() < 8 << 10, "{words}: no reply repeats its input");
    }
    assert_eq!(get(webhook.addr, "/mutate").body, "this port speaks HTTPS\n");
    assert_serves(&webhook);
    assert!(!webhook.process.log().contains("panic"));
}

#[test]
fn slow_and_idle_clients_are_dropped_on_a_timeout() {
    let webhook = Webhook::start("", None, &["--idle-timeout=12s"]);
    let mut plain =
        [webhook.addr, webhook.addr, webhook.ops].map(|it| TcpStream::connect(it).unwrap());
    plain[1].write_all(b"\x16\x03\x01").unwrap();
    let mut secure = [
        stall(&webhook, "http/1.1", b""),
        stall(&webhook, "h2", b""),
        stall(&webhook, "http/1.1", b"POST /mutate HT"),
        stall(&webhook, "http/1.1", (head(100) + "{").as_bytes()),
    ];
    assert_serves(&webhook);
    let mut said = Vec::new();
    let began = Instant::now();
    let sockets = plain.iter().chain(secure.iter().map(|it| &it.sock));
    sockets.for_each(|it| it.set_read_timeout(Some(Duration::from_secs(40))).unwrap());
    plain.iter_mut().for_each(|it| drop(it.read_to_end(&mut said)));
    secure.iter_mut().for_each(|it| drop(it.read_to_end(&mut said)));
    assert!((5..40).contains(&began.elapsed().as_secs()));
    assert_says(&String::from_utf8_lossy(&said), &["408 Request Timeout", "did not arrive"]);
}

#[test]
fn two_thousand_open_connections_keep_nobody_out() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let webhook = Webhook::start("", None, &[]);
    let started = head(64 << 10) + &" ".repeat(16 << 10);
    let mut open = Vec::new();
    for round in 0..500 {
        open.extend([webhook.addr, webhook.ops].map(|it| TcpStream::connect(it).unwrap()));
        open.extend(
            [("h2", ""), ("http/1.1", &started)]
                .map(|(protocol, bytes)| stall(&webhook, protocol, bytes.as_bytes()).sock),
        );
        open.push(stall(&webhook, "http/1.1", b"").sock);
        if round % 50 == 49 {
            assert_serves(&webhook);
        }
    }
    println!("{:?}", webhook.process.usage());
    drop(open);
    await_true("the files to be closed", || webhook.process.usage().open_files < 20);
}

#[test]
fn streams_that_never_end_leave_room_for_the_api_server() {
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    // POST https /mutate, with a content type, in HPACK.
    let headers = b"\x83\x87\x04\x07/mutate\x0f\x10\x10application/json";
    let preface = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(4, 0, 0, b"")[..]].concat();
    let mut bytes = Vec::new();
    for stream in (1..120).step_by(2) {
        bytes.extend(
            [frame(1, 4, stream, headers), frame(0, 0, stream, &[b' '; 16 << 10])].concat(),
        );
    }
    let webhook = Webhook::start("", None, &[]);
    let connect = |_| {
        let mut tls = stall(&webhook, "h2", &preface);
        // Its settings, its acknowledgement of ours, and the window that our streams need.
        for _ in 0..3 {
            let mut head = [0; 9];
            tls.read_exact(&mut head).unwrap();
            tls.read_exact(&mut vec![0; head[2].into()]).unwrap();
        }
        drop(tls.write_all(&bytes));
        tls
    };
    let _open = Vec::from_iter((0..100).map(connect));
    let reply = webhook.authority.send(webhook.addr, "h2", Webhook::request(String::new()));
    assert_says(&reply.unwrap().body, &["too many streams"]);
    assert_serves(&webhook);
    assert!(webhook.process.usage().peak_kib < 70 << 10, "{:?}", webhook.process.usage());
}

#[test]
fn large_reviews_that_never_end_leave_room_for_usual_ones() {
    let webhook = Webhook::start("", None, &[]);
    let almost = head(8 << 20) + &" ".repeat(7 << 20);
    let open = Vec::from_iter((0..30).map(|_| stall(&webhook, "http/1.1", almost.as_bytes())));
    assert_serves(&webhook);
    assert!(webhook.process.usage().peak_kib < 100 << 10);
    drop(open);
    let large = review(&pod()).to_string() + &" ".repeat(7 << 20);
    await_true("room for a large one", || {
        webhook
            .authority
            .send(webhook.addr, "http/1.1", Webhook::request(large.clone()))
            .is_ok_and(|it| it.status == 200)
    });
}

#[test]
fn time_and_memory_grow_no_faster_than_the_pod() {
    let holder = |env: Vec<Value>| json!({"securityContext": {"privileged": true}, "env": env, "resources": {"limits": {"nvidia.com/gpu.sliced.half": 1}}});
    let variables = |count: usize| {
        vec![holder(
            (0..count * 20)
                .map(|n| json!({"name": format!("CUDA_DEVICE_MEMORY_LIMIT_{n}")}))
                .collect(),
        )]
    };
    let resources = |count: usize| {
        let limits = Value::from_iter((0..count * 20).map(|n| (format!("nvidia.com/gpu{n}"), 2)));
        vec![json!({"resources": {"limits": limits}})]
    };
    let shapes: [&dyn Fn(usize) -> Vec<Value>; 3] =
        [&|count| vec![holder(Vec::new()); count], &variables, &resources];
    for (shape, namespace) in shapes.iter().flat_map(|it| [(it, "default"), (it, "audited")]) {
        let webhook = Webhook::start(CONFIG, None, &[]);
        assert_serves(&webhook);
        let idle = webhook.process.usage().peak_kib;
        let [small, large] = [50, 500].map(|count| {
            let body = review(&json!({"metadata": {"namespace": namespace}, "spec": {"containers": shape(count)}})).to_string();
            let once = |_| {
                let before = webhook.process.usage().cpu;
                assert_says(&webhook.post(body.clone()).body, &["\"allowed\":true"]);
                webhook.process.usage().cpu - before
            };
            ((0..3).map(once).min().unwrap(), webhook.process.usage().peak_kib - idle)
        });
        println!("{namespace}: {small:?}, and at ten times the size {large:?}");
        assert!(large.0 < small.0 * 25 && large.1 < (small.1 + 1024) * 15);
    }
}

#[test]
fn long_picks_are_not_copied_for_each_request() {
    let webhook = Webhook::start("", None, &[]);
    let limits = Value::from_iter(Vendor::ALL.iter().map(|vendor| (vendor.profile().base, 1)));
    let containers = vec![json!({"resources": {"limits": limits}}); 500];
    let long = "a".repeat(10_000);
    let annotations = json!({"shardgate.dev/models": long, "shardgate.dev/uuids": long});
    webhook.admit(
        &json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers}}),
    );
    assert!(webhook.process.usage().peak_kib < 70 << 10, "{:?}", webhook.process.usage());
}

#[test]
fn a_pods_text_stays_text() {
    let webhook = Webhook::start("", None, &["--log-level=debug"]);
    let text = format!("a\nERROR forged \x1b[2J\u{9b}\u{202e}\"{}", "x".repeat(100_000));
    let mut pod = pod();
    pod["metadata"] = json!({"name": text, "namespace": text});
    pod["spec"]["containers"][0]["name"] = json!(text);
    pod["spec"]["containers"][0]["resources"]["limits"] =
        json!({format!("nvidia.com/gpu.{text}"): 2});
    let (stored, warnings) = webhook.admit(&pod);
    let logged = webhook.process.await_log("patched");
    pod["spec"]["containers"][0]["resources"]["limits"] =
        json!({"nvidia.com/gpu": 1, format!("nvidia.com/mig-{text}"): 1});
    let refusal = webhook.answer(&review(&pod))["status"]["message"].take();
    for written in warnings.lines().chain([
        refusal.as_str().unwrap(),
        &*logged,
        stored["metadata"]["annotations"]["shardgate.dev/changes"].as_str().unwrap(),
    ]) {
        assert!(
            written.len() < 1000 && !written.contains(['\x1b', '\u{9b}', '\u{202e}']),
            "{written}"
        );
    }
    assert!(!(warnings + &webhook.process.log()).contains("\nERROR"));
}
