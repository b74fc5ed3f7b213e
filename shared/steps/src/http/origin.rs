//! Chooses the client for a request, so that it meets neither a closing connection nor a full one.
//!
//! reqwest's pool would write a request to an HTTP/1.1 connection that the server is about to close, and queue one
//! behind an HTTP/2 stream limit until it times out. Both would leave it in doubt.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use http::header::CONNECTION;
use hyper_util::client::legacy::connect::{Connection, HttpInfo};
use hyper_util::rt::TokioIo;
use reqwest::Client;
use tokio::sync::{OnceCell, OwnedMutexGuard};
use tower::BoxError;
use tower::util::AndThenLayer;
use url::Url;

use super::connector::{ALPN_HTTP1, ALPN_HTTP2, Connector};

/// A server that closes after each response, without saying so, has done so by now.
const CLOSE_DELAY: Duration = Duration::from_millis(50);
/// Bounds the requests that one lost connection leaves in doubt.
const MAX_STREAMS: usize = 100;

/// What is known about one scheme, host and port.
pub struct Origin {
    connector: Arc<Connector>,
    may_use_http2: bool,
    has_had_request: AtomicBool,
    protocol: OnceCell<Protocol>,
}

enum Protocol {
    Http1 {
        pooled: Arc<Client>,
        /// Opens a connection for each request, until `keeps_alive`.
        unpooled: Arc<Client>,
        keeps_alive: AtomicBool,
        trial: Arc<tokio::sync::Mutex<ReuseTrial>>,
    },
    Http2 {
        max_streams: usize,
        /// Each has one connection, and one further reference for each of its streams.
        clients: Mutex<Vec<Arc<Client>>>,
    },
}

/// The last of the spaced requests that find out whether a connection stays open.
#[derive(Default)]
struct ReuseTrial {
    local_address: Option<SocketAddr>,
    ended_at: Option<Instant>,
}

/// The use of a client by one request, until its response has been read.
pub struct Checkout {
    pub client: Arc<Client>,
    trial: Option<OwnedMutexGuard<ReuseTrial>>,
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if let Some(trial) = &mut self.trial {
            trial.ended_at = Some(Instant::now());
        }
    }
}

impl Origin {
    pub fn new(connector: Arc<Connector>, may_use_http2: bool) -> Self {
        Self { connector, may_use_http2, has_had_request: false.into(), protocol: OnceCell::new() }
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.protocol.get(), Some(Protocol::Http2 { .. }))
    }

    /// Sends nothing.
    pub async fn check_out(&self, url: &Url) -> Result<Checkout, BoxError> {
        let protocol = match self.protocol.get() {
            Some(protocol) => protocol,
            // An origin that gets only one request is not worth a probe.
            None if self.may_use_http2 && !self.has_had_request.swap(true, Relaxed) => {
                let builder = self.connector.create_builder(url, &[ALPN_HTTP2, ALPN_HTTP1])?;
                return Ok(Checkout { client: builder.pool_max_idle_per_host(0).build()?.into(), trial: None });
            }
            None => {
                let detection = self.protocol.get_or_try_init(|| self.detect_protocol(url));
                Box::pin(tokio::time::timeout(self.connector.timeout, detection)).await.map_err(|_| "timed out")??
            }
        };
        let (client, trial) = match protocol {
            Protocol::Http1 { pooled, keeps_alive, .. } if keeps_alive.load(Relaxed) => (pooled.clone(), None),
            Protocol::Http1 { pooled, unpooled, trial, .. } => {
                let trial = trial.clone().try_lock_owned().ok();
                let trial = trial.filter(|trial| trial.ended_at.is_none_or(|end| end.elapsed() >= CLOSE_DELAY));
                (if trial.is_some() { pooled } else { unpooled }.clone(), trial)
            }
            Protocol::Http2 { max_streams, clients } => {
                let mut clients = clients.lock().expect("the lock is not poisoned");
                let index = clients.iter().position(|client| Arc::strong_count(client) <= *max_streams);
                if index.is_none() {
                    clients.push(self.create_http2_client(url)?.into());
                }
                (clients[index.unwrap_or(clients.len() - 1)].clone(), None)
            }
        };
        Ok(Checkout { client, trial })
    }

    pub fn record_response(&self, checkout: &mut Checkout, response: &reqwest::Response) {
        let (Some(Protocol::Http1 { keeps_alive, .. }), Some(trial)) = (self.protocol.get(), &mut checkout.trial)
        else {
            return;
        };
        let local_address = response.extensions().get::<HttpInfo>().map(HttpInfo::local_addr);
        let is_reused = local_address.is_some() && local_address == trial.local_address;
        let header = response.headers().get(CONNECTION);
        keeps_alive.store(
            is_reused || header.is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"keep-alive")),
            Relaxed,
        );
        trial.local_address = local_address;
    }

    async fn detect_protocol(&self, url: &Url) -> Result<Protocol, BoxError> {
        if self.may_use_http2
            && let Some(limit) = self.probe_stream_limit(url).await?
        {
            // hyper holds back the request that takes the last stream, and then cannot tell whether it was sent.
            let max_streams = limit.saturating_sub(1).clamp(1, MAX_STREAMS);
            return Ok(Protocol::Http2 { max_streams, clients: Mutex::default() });
        }
        let create_builder = || self.connector.create_builder(url, &[ALPN_HTTP1]).map(|builder| builder.http1_only());
        Ok(Protocol::Http1 {
            pooled: create_builder()?.build()?.into(),
            unpooled: create_builder()?.pool_max_idle_per_host(0).build()?.into(),
            keeps_alive: false.into(),
            trial: Arc::default(),
        })
    }

    /// reqwest does not expose the server's settings, so they are read from a connection that gets no request.
    /// `None` if the server does not offer HTTP/2.
    async fn probe_stream_limit(&self, url: &Url) -> Result<Option<usize>, BoxError> {
        let result = Arc::new(OnceLock::new());
        let layer_result = result.clone();
        let layer = AndThenLayer::new(move |connection| intercept_connection(connection, layer_result.clone()));
        let client = self.connector.create_builder(url, &[ALPN_HTTP2, ALPN_HTTP1])?.connector_layer(layer).build()?;
        let error = client.head(url.clone()).send().await.expect_err("the layer returns no connection");
        result.get().copied().ok_or_else(|| error.into())
    }

    /// Prior knowledge makes concurrent requests wait for one connection, instead of each opening its own.
    fn create_http2_client(&self, url: &Url) -> reqwest::Result<Client> {
        let builder = self.connector.create_builder(url, &[ALPN_HTTP2])?;
        builder.http2_prior_knowledge().connector_layer(AndThenLayer::new(require_http2)).build()
    }
}

/// Stores the stream limit of `connection` in `result`, and always fails.
async fn intercept_connection<C: Connection + hyper::rt::Read + hyper::rt::Write + Unpin>(
    connection: C,
    result: Arc<OnceLock<Option<usize>>>,
) -> Result<C, BoxError> {
    let mut limit = None;
    if connection.connected().is_negotiated_h2() {
        let (_sender, mut connection) = h2::client::handshake(TokioIo::new(connection)).await?;
        let mut pings = connection.ping_pong().expect("it is taken only once");
        // The server's settings precede its answer to a ping.
        tokio::select! {
            pong = pings.ping(h2::Ping::opaque()) => pong.map(|_| ())?,
            closed = &mut connection => closed?,
        }
        limit = Some(connection.max_concurrent_send_streams());
    }
    result.get_or_init(|| limit);
    Err("the connection was only probed".into())
}

async fn require_http2<C: Connection>(connection: C) -> Result<C, BoxError> {
    match connection.connected().is_negotiated_h2() {
        true => Ok(connection),
        false => Err("the server no longer offers HTTP/2".into()),
    }
}
