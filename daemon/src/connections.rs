//! Limits open connections and their idle time, so that slow clients cannot lock others out.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

/// A client that finds the queue full waits a second to retry. The kernel may cap this lower.
const BACKLOG: u32 = 4096;

pub struct Connections {
    listener: TcpListener,
    limit: usize,
    idle: Duration,
    open: Vec<(Activity, JoinHandle<()>)>,
}

/// The time at which a connection last sent a request.
#[derive(Clone)]
pub struct Activity(watch::Sender<Instant>);

impl Connections {
    /// Listens on `addr`. `[::]` covers IPv4 and IPv6, and falls back to IPv4 on a host without IPv6.
    pub fn bind(addr: SocketAddr, limit: usize, idle: Duration) -> io::Result<Self> {
        let listener = match listen(addr) {
            Err(error)
                if addr.ip() == Ipv6Addr::UNSPECIFIED
                    && error.kind() != io::ErrorKind::AddrInUse =>
            {
                listen((Ipv4Addr::UNSPECIFIED, addr.port()).into())
            }
            listener => listener,
        }?;
        Ok(Self { listener, limit, idle, open: Vec::new() })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves each connection in a task of its own, which outlives this future.
    pub async fn serve<F>(mut self, handle: impl Fn(TcpStream, Activity) -> F) -> !
    where
        F: Future<Output = ()> + Send + 'static,
    {
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    // We are probably out of file descriptors, and closing a connection frees one.
                    tracing::warn!(%error, "cannot accept a connection");
                    self.close_longest_idle().await;
                    sleep(Duration::from_millis(10)).await;
                    continue;
                }
            };
            self.open.retain(|(_, task)| !task.is_finished());
            if self.open.len() >= self.limit {
                self.close_longest_idle().await;
            }
            let activity = Activity(watch::Sender::new(Instant::now()));
            let connection = Box::pin(handle(stream, activity.clone()));
            let watched = activity.clone();
            let idle = self.idle;
            let task = tokio::spawn(async move {
                tokio::select! {
                    () = connection => {}
                    () = watched.silent_for(idle) => {}
                }
            });
            self.open.push((activity, task));
        }
    }

    async fn close_longest_idle(&mut self) {
        if let Some(position) = (0..self.open.len()).min_by_key(|index| self.open[*index].0.last())
        {
            let (_, task) = self.open.swap_remove(position);
            task.abort();
            drop(task.await);
        }
    }
}

fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if addr.is_ipv6() {
        // Otherwise the host's `net.ipv6.bindv6only` could shut IPv4 clients out.
        SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(BACKLOG)
}

impl Activity {
    /// Records a request, which restarts the connection's idle timeout.
    pub fn touch(&self) {
        self.0.send_replace(Instant::now());
    }

    fn last(&self) -> Instant {
        *self.0.borrow()
    }

    async fn silent_for(&self, idle: Duration) {
        while self.last().elapsed() < idle {
            sleep_until(self.last() + idle).await;
        }
    }
}
