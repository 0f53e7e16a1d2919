//! A load generator that is cheaper than any server: it writes stored bytes, and compares what comes.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use shardgate_tests::Authority;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Load {
    connections: Vec<TlsStream<TcpStream>>,
    request: String,
    reply: String,
}

impl Load {
    pub(crate) async fn connect(
        addr: SocketAddr,
        authority: &Authority,
        count: usize,
        review: &str,
        reply: String,
    ) -> Self {
        let tls = TlsConnector::from(authority.client("http/1.1"));
        let connect = async |_| {
            let stream = TcpStream::connect(addr).await.unwrap();
            stream.set_nodelay(true).unwrap();
            tls.connect("localhost".try_into().unwrap(), stream).await.unwrap()
        };
        let request = format!(
            "POST /mutate?timeout=5s HTTP/1.1\r\nHost: localhost\r\nUser-Agent: kube-apiserver-admission\r\n\
             Content-Length: {}\r\nAccept: application/json, */*\r\nContent-Type: application/json\r\n\r\n{review}",
            review.len()
        );
        Self { connections: join_all((0..count).map(connect)).await, request, reply }
    }

    /// Keeps one request open on each connection, and returns how many were answered.
    pub(crate) async fn run(&mut self, duration: Duration) -> usize {
        let (end, request, expected) = (Instant::now() + duration, &self.request, &self.reply);
        let converse = async |stream: &mut TlsStream<TcpStream>| {
            let (mut answered, mut reply) = (0, Vec::with_capacity(16 << 10));
            while Instant::now() < end {
                stream.write_all(request.as_bytes()).await.unwrap();
                // TLS may keep the request in its buffer, and reading does not send it.
                stream.flush().await.unwrap();
                reply.clear();
                while body(&reply).is_none_or(|it| it.len() < expected.len()) {
                    let read = stream.read_buf(&mut reply).await.unwrap();
                    assert!(
                        read > 0 && reply.starts_with(b"HTTP/1.1 200"),
                        "{}",
                        reply.escape_ascii()
                    );
                }
                assert!(body(&reply) == Some(expected.as_bytes()), "{}", reply.escape_ascii());
                answered += 1;
            }
            answered
        };
        let all =
            timeout(duration + REPLY_TIMEOUT, join_all(self.connections.iter_mut().map(converse)));
        all.await.expect("a reply is missing, or too short").into_iter().sum()
    }
}

fn body(reply: &[u8]) -> Option<&[u8]> {
    reply.windows(4).position(|it| it == b"\r\n\r\n").map(|at| &reply[at + 4..])
}
