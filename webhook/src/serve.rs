//! `shardgate-webhook serve`: its flags, and the order in which things start.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context as _;
use axum::Router;
use shardgate_certs::{Certificate, Lifetimes, Names};
use shardgate_daemon::{config, ops, process};
use shardgate_k8s::client;
use shardgate_k8s::watch::ApiServer;
use tokio::runtime::{self, Runtime};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::connection::ClusterConnection;
use crate::controllers::Controllers;
use crate::http::{self, HttpsServer};
use crate::metrics::Metrics;
use crate::state::ServerState;

/// One thread keeps up with any API server, and a second answers while the first is busy with a
/// large review. More would only cost memory.
const MAX_WORKERS: usize = 2;
/// After an outage of the API server, kube-proxy pauses for up to a minute before it resumes its
/// watch, and as long again before it lists. Until then it sends every review to the old replicas.
const PROXY_BACKOFF: Duration = Duration::from_secs(125);

#[derive(Debug, clap::Args)]
pub struct ServeArgs {
    /// The configuration file, whose edits apply live; without one, the defaults apply
    #[arg(long, env = "SHARDGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// A ConfigMap of our namespace whose config.yaml replaces --config while it can be read
    #[arg(long, env = "SHARDGATE_CONFIG_MAP", value_name = "NAME")]
    config_map: Option<String>,

    /// Where to answer admission reviews, over HTTPS
    #[arg(long, env = "SHARDGATE_LISTEN", default_value = "[::]:8443", value_name = "ADDR")]
    listen: SocketAddr,

    /// Where to serve /healthz, /readyz, /metrics and /v1/status, over plain HTTP
    #[arg(long, env = "SHARDGATE_OPS_LISTEN", default_value = "[::]:8080", value_name = "ADDR")]
    ops_listen: SocketAddr,

    /// How long to keep answering after SIGTERM, while the Service stops sending reviews;
    /// if not 0, it is extended until 125 s after an outage of the API server
    #[arg(long, env = "SHARDGATE_SHUTDOWN_DELAY", default_value = "0s", value_name = "DURATION")]
    shutdown_delay: humantime::Duration,

    /// How long a connection may go without a request; keep it above the API server's 90 s
    #[arg(long, env = "SHARDGATE_IDLE_TIMEOUT", default_value = "120s", value_name = "DURATION")]
    #[arg(value_parser = lifetime)]
    idle_timeout: Duration,

    #[command(flatten, next_help_heading = "Certificate")]
    tls: TlsArgs,
}

#[derive(Debug, clap::Args)]
struct TlsArgs {
    /// A PEM certificate chain, reloaded when it changes; without one, the webhook issues its own
    #[arg(long, env = "SHARDGATE_TLS_CERT", requires = "tls_key", value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// The PEM key of --tls-cert
    #[arg(long, env = "SHARDGATE_TLS_KEY", requires = "tls_cert", value_name = "FILE")]
    tls_key: Option<PathBuf>,

    /// The namespace of the Service and the Secret [default: our own]
    #[arg(long, env = "SHARDGATE_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,

    /// The Service that an issued certificate is for
    #[arg(long, env = "SHARDGATE_SERVICE", value_name = "NAME")]
    #[arg(default_value = "shardgate-webhook")]
    service: String,

    /// The Secret that keeps issued certificates
    #[arg(long, env = "SHARDGATE_TLS_SECRET", value_name = "NAME")]
    #[arg(default_value = "shardgate-webhook-tls")]
    tls_secret: String,

    /// The MutatingWebhookConfiguration that calls us; an issued CA goes there and into
    /// the ValidatingWebhookConfiguration of that name
    #[arg(long, env = "SHARDGATE_WEBHOOK_CONFIGURATION", value_name = "NAME")]
    #[arg(default_value = "shardgate")]
    webhook_configuration: String,

    /// The life of an issued CA; it is replaced after two thirds of it
    #[arg(long, env = "SHARDGATE_CA_LIFETIME", default_value = "5years", value_name = "DURATION")]
    #[arg(value_parser = lifetime)]
    ca_lifetime: Duration,

    /// The life of an issued serving certificate; it is replaced after two thirds of it
    #[arg(long, env = "SHARDGATE_CERT_LIFETIME", value_name = "DURATION")]
    #[arg(default_value = "90days", value_parser = lifetime)]
    cert_lifetime: Duration,
}

/// A webhook whose ports are bound and whose controllers run.
pub struct Webhook {
    /// What it serves over HTTPS.
    pub routes: Router,
    https: HttpsServer,
    controllers: Controllers,
    shutdown: CancellationToken,
    shutdown_delay: Duration,
    server: Option<ApiServer>,
}

pub fn runtime() -> anyhow::Result<Runtime> {
    let workers = thread::available_parallelism().map_or(1, |cores| MAX_WORKERS.min(cores.get()));
    let runtime = runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    runtime.context("cannot start threads")
}

impl Webhook {
    pub async fn start(args: ServeArgs) -> anyhow::Result<Self> {
        let shutdown = process::shutdown_token()?;
        let client = client::connect().await.inspect_err(
            |error| tracing::warn!(%error, "no cluster; every RuntimeClass is unknown"),
        );
        let server = client.ok().map(ApiServer::new);
        let config =
            config::follow(args.config.as_deref(), server.as_ref(), args.config_map.clone(), None)
                .await?;
        let mut controllers = Controllers::new(shutdown.clone());
        let metrics = Metrics::new();
        let certificate = args.tls.certificate(server.as_ref())?;
        controllers.spawn("the certificate", certificate.renewal);
        let https = HttpsServer::bind(
            args.listen,
            certificate.serving.clone().tls_config()?,
            args.idle_timeout,
        )?;
        let connection = server.clone().map(|server| {
            let owner = args.tls.webhook_configuration;
            ClusterConnection::start(
                server,
                &config,
                args.config_map.as_ref(),
                owner,
                &metrics,
                &mut controllers,
            )
        });
        let state = Arc::new(ServerState {
            connection,
            config,
            shutdown: shutdown.clone(),
            certificate: certificate.serving,
            metrics,
        });
        ops::spawn(args.ops_listen, state.clone())?;
        let shutdown_delay = args.shutdown_delay.into();
        Ok(Self {
            routes: http::routes(state),
            https,
            controllers,
            shutdown,
            shutdown_delay,
            server,
        })
    }

    /// Answers reviews until SIGTERM or SIGINT, or until a controller fails.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let stop = async {
            self.shutdown.cancelled().await;
            sleep(self.shutdown_delay).await;
            if !self.shutdown_delay.is_zero()
                && let Some(outage) = self.server.as_ref().and_then(ApiServer::last_outage)
                && let Some(left) = PROXY_BACKOFF.checked_sub(outage.elapsed())
            {
                tracing::info!(
                    seconds = left.as_secs(),
                    "serving on, after an outage of the API server"
                );
                sleep(left).await;
            }
        };
        tokio::select! {
            () = self.https.run(self.routes, stop) => Ok(()),
            failure = self.controllers.failure() => Err(failure),
        }
    }
}

impl TlsArgs {
    fn certificate(&self, server: Option<&ApiServer>) -> anyhow::Result<Certificate> {
        if let Some((cert, key)) = self.tls_cert.clone().zip(self.tls_key.clone()) {
            return shardgate_certs::from_files(cert, key);
        }
        let own_namespace = server.map(|it| it.client.default_namespace().to_owned());
        let names = Names {
            namespace: self.namespace.clone().or(own_namespace).unwrap_or_default(),
            service: self.service.clone(),
            secret: self.tls_secret.clone(),
            configuration: self.webhook_configuration.clone(),
        };
        let life = Lifetimes { ca: self.ca_lifetime, cert: self.cert_lifetime };
        shardgate_certs::managed(server, names, life)
    }
}

fn lifetime(text: &str) -> Result<Duration, String> {
    const ALLOWED: std::ops::RangeInclusive<u64> = 10..=100 * 366 * 86_400;
    let life = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    ALLOWED.contains(&life.as_secs()).then_some(life).ok_or("use 10s to 100years".to_owned())
}
