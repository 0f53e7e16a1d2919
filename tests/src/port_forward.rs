//! The kubelet's side of a port-forward over a WebSocket, for one port.
//!
//! A message starts with its channel: 0 for data, or 1 for errors. Each channel begins with the port.

use std::net::Ipv4Addr;

use axum::Router;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse as _, Response};
use futures_util::{SinkExt as _, StreamExt as _};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::http::Tls;

/// Serves as a kubelet whose every port-forward leads to `target` on this machine's loopback.
pub async fn serve_port_forwards(listener: TcpListener, target: u16) {
    let forward = async move |request: Parts| {
        let port = request.uri.query().unwrap().rsplit('=').next().unwrap().parse().unwrap();
        switch_protocols(request, port, target)
    };
    axum::serve(Tls::new(listener).0, Router::new().fallback(forward)).await.unwrap();
}

/// Answers a request to forward `port`, with that port of this machine's loopback.
pub(crate) fn accept(request: Parts, port: u16) -> Response {
    switch_protocols(request, port, port)
}

fn switch_protocols(mut request: Parts, port: u16, target: u16) -> Response {
    tokio::spawn(relay(request.extensions.remove().unwrap(), port, target));
    let key = derive_accept_key(request.headers[header::SEC_WEBSOCKET_KEY].as_bytes());
    let headers = [
        (header::CONNECTION, "Upgrade"),
        (header::UPGRADE, "websocket"),
        (header::SEC_WEBSOCKET_PROTOCOL, "v4.channel.k8s.io"),
        (header::SEC_WEBSOCKET_ACCEPT, &key),
    ];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

async fn relay(upgrade: OnUpgrade, port: u16, target: u16) -> Result<(), Error> {
    let stream = TokioIo::new(upgrade.await.unwrap());
    let mut client = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
    let message = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    for channel in [0, 1] {
        client.send(message(channel, &port.to_le_bytes())).await?;
    }
    let Ok(mut pod) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await else {
        client.send(message(1, b"error forwarding port: connection refused")).await?;
        // Closing with the request unread would reset the connection, and lose the error.
        client.next().await;
        return client.close(None).await;
    };
    let mut buffer = vec![0; 32 << 10];
    loop {
        tokio::select! {
            sent = client.next() => match sent.transpose()? {
                Some(Message::Binary(bytes)) => pod.write_all(&bytes[1..]).await?,
                _ => return Ok(()),
            },
            read = pod.read(&mut buffer) => match read? {
                0 => return client.close(None).await,
                length => client.send(message(0, &buffer[..length])).await?,
            },
        }
    }
}
