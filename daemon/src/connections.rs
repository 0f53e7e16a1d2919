//! Bounds what clients can hold on to, so that the slow and the idle cannot keep others out.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

/// The kernel's own limit applies too. A full queue makes a client wait a second.
const BACKLOG: u32 = 4096;

pub struct Connections {
    listener: TcpListener,
    most: usize,
    idle: Duration,
    epoch: Instant,
    open: Vec<(Activity, JoinHandle<()>)>,
}

/// When a connection last sent a request.
#[derive(Clone)]
pub struct Activity {
    epoch: Instant,
    micros: Arc<AtomicU64>,
}

impl Connections {
    /// `[::]` stands for every address of both families, also on a host without IPv6.
    pub fn bind(addr: SocketAddr, most: usize, idle: Duration) -> io::Result<Self> {
        let listener = match listen(addr) {
            Err(error)
                if addr.ip() == Ipv6Addr::UNSPECIFIED
                    && error.kind() != io::ErrorKind::AddrInUse =>
            {
                listen((Ipv4Addr::UNSPECIFIED, addr.port()).into())
            }
            listener => listener,
        }?;
        Ok(Self { listener, most, idle, epoch: Instant::now(), open: Vec::new() })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves each connection in a task of its own, which outlives this future.
    pub async fn serve<F>(mut self, converse: impl Fn(TcpStream, Activity) -> F) -> !
    where
        F: Future<Output = ()> + Send + 'static,
    {
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    // Most likely we are out of file descriptors.
                    tracing::warn!(%error, "cannot accept a connection");
                    self.close_quietest().await;
                    sleep(Duration::from_millis(10)).await;
                    continue;
                }
            };
            self.open.retain(|(_, task)| !task.is_finished());
            if self.open.len() >= self.most {
                self.close_quietest().await;
            }
            let activity = Activity { epoch: self.epoch, micros: Arc::default() };
            activity.touch();
            let conversation = Box::pin(converse(stream, activity.clone()));
            let (watched, idle) = (activity.clone(), self.idle);
            let task = tokio::spawn(async move {
                tokio::select! {
                    () = conversation => {}
                    () = watched.silent_for(idle) => {}
                }
            });
            self.open.push((activity, task));
        }
    }

    async fn close_quietest(&mut self) {
        if let Some(position) = (0..self.open.len()).min_by_key(|it| self.open[*it].0.last()) {
            let (_, task) = self.open.swap_remove(position);
            task.abort();
            drop(task.await);
        }
    }
}

fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if addr.is_ipv6() {
        // The default follows the host's `net.ipv6.bindv6only`.
        SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(BACKLOG)
}

impl Activity {
    pub fn touch(&self) {
        self.micros.store(self.epoch.elapsed().as_micros() as u64, Relaxed);
    }

    fn last(&self) -> Instant {
        self.epoch + Duration::from_micros(self.micros.load(Relaxed))
    }

    async fn silent_for(&self, idle: Duration) {
        while self.last().elapsed() < idle {
            sleep_until(self.last() + idle).await;
        }
    }
}
