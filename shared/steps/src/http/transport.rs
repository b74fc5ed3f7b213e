//! Sends one request with no redirect, and sends it again only if it provably was not processed.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HOST, RANGE};
use http::{HeaderMap, HeaderValue, Method, Response};
use hyper::body::Body as _;
use paceline_engine::step::{Attempt, Cause, Failure};
use tokio_util::sync::{CancellationToken, DropGuard};
use url::{Position, Url};

use super::body::Body;
use super::connector::Connector;
use super::origin::{Checkout, Origin};
use super::url::{get_destination, strip_credentials};
use crate::net;

/// The encodings that `decompress_body` decodes.
const ACCEPTED_ENCODINGS: HeaderValue = HeaderValue::from_static("zstd,gzip,deflate,br");
/// Bounds the memory of a step whose rows choose the host.
const MAX_ORIGINS: usize = 1024;
/// The delay before each doubles from 1 ms.
const MAX_RESENDS: u32 = 10;

pub struct Transport {
    connector: Arc<Connector>,
    origins: Mutex<HashMap<String, Arc<Origin>>>,
}

pub struct OutgoingRequest<'a> {
    pub method: &'a Method,
    pub url: &'a Url,
    /// Called once for each time that the request is sent.
    pub headers: &'a (dyn Fn() -> HeaderMap + Sync),
    pub body: &'a Body,
    pub attempt: &'a Attempt,
}

/// A response's body as it came.
pub struct Chunks {
    body: reqwest::Body,
    _checkout: Checkout,
}

enum SendError {
    Invalid,
    NotConnected,
    /// It was never written, its stream was refused, or it is beyond the last stream of a GOAWAY.
    Unprocessed,
    Http1Required,
    /// Under TLS 1.3, the server's verdict on the client certificate arrives after the request is written.
    CertificateRejected,
    InDoubt,
}

impl Transport {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self { connector, origins: Mutex::default() }
    }

    pub async fn send(&self, outgoing: &OutgoingRequest<'_>) -> Result<Response<Chunks>, Failure> {
        let (url, started_at, mut resend_count) = (outgoing.url, Instant::now(), 0);
        let create_unreachable_failure = |reason: &str| net::create_unreachable_failure(&get_destination(url), reason);
        loop {
            let (request, upload_guard) = build_request(outgoing).await?;
            // HTTP/2 would send the URL's host beside a `Host` header, and servers then differ.
            let origin = self.get_origin(url, url.scheme() == "https" && !request.headers().contains_key(HOST));
            let mut checkout = origin
                .check_out(url)
                .await
                .map_err(|error| create_unreachable_failure(&net::get_root_cause(&*error)))?;
            let error = match checkout.client.execute(request).await {
                Ok(response) => {
                    // A server may respond before it has read the whole body.
                    upload_guard.map(DropGuard::disarm);
                    origin.record_response(&mut checkout, &response);
                    return Ok(Response::from(response).map(|body| Chunks { body, _checkout: checkout }));
                }
                Err(error) => error.without_url(),
            };
            drop(checkout);
            let reason = net::get_root_cause(&error);
            match classify_error(&error, &reason) {
                SendError::Unprocessed => {}
                SendError::Http1Required => self.replace_origin(url, &origin, false),
                // The server may have changed its protocols, and only one of the waiting requests has the cause.
                SendError::NotConnected if origin.is_http2() => self.replace_origin(url, &origin, true),
                SendError::NotConnected => return Err(create_unreachable_failure(&reason)),
                SendError::Invalid => {
                    let message = format!("the request cannot be sent: {reason}");
                    return Err(Failure::new(Cause::Unavailable, "request", message).with_retry(false));
                }
                SendError::CertificateRejected => {
                    let message = format!("{} needs a valid `client_cert`: {reason}", get_destination(url));
                    return Err(Failure::new(Cause::Denied, "client certificate", message));
                }
                SendError::InDoubt => {
                    let message = format!("no answer from {}: {reason}", get_destination(url));
                    return Err(Failure::new(Cause::Unknown, "connection lost", message));
                }
            }
            if resend_count == MAX_RESENDS || started_at.elapsed() > self.connector.timeout / 2 {
                return Err(create_unreachable_failure(&reason));
            }
            if resend_count > 0 {
                Box::pin(tokio::time::sleep(Duration::from_millis(1 << (resend_count - 1)))).await;
            }
            resend_count += 1;
        }
    }

    fn lock_origins(&self) -> MutexGuard<'_, HashMap<String, Arc<Origin>>> {
        self.origins.lock().expect("the lock is not poisoned")
    }

    fn get_origin(&self, url: &Url, may_use_http2: bool) -> Arc<Origin> {
        let (key, mut origins) = (&url[..Position::BeforePath], self.lock_origins());
        if let Some(origin) = origins.get(key) {
            return origin.clone();
        }
        if origins.len() >= MAX_ORIGINS {
            origins.clear();
        }
        origins.entry(key.to_owned()).or_insert(Origin::new(self.connector.clone(), may_use_http2).into()).clone()
    }

    /// Does nothing if another request has replaced `outdated` already.
    fn replace_origin(&self, url: &Url, outdated: &Arc<Origin>, may_use_http2: bool) {
        if let Some(origin) = self.lock_origins().get_mut(&url[..Position::BeforePath])
            && Arc::ptr_eq(origin, outdated)
        {
            *origin = Origin::new(self.connector.clone(), may_use_http2).into();
        }
    }
}

/// Dropping the guard aborts a streamed body, which hyper would go on writing after the request has timed out.
async fn build_request(outgoing: &OutgoingRequest<'_>) -> Result<(reqwest::Request, Option<DropGuard>), Failure> {
    let mut request = reqwest::Request::new(outgoing.method.clone(), strip_credentials(outgoing.url.clone()));
    let mut headers = (outgoing.headers)();
    // Part of a compressed response cannot be decompressed.
    if !headers.contains_key(RANGE) {
        headers.entry(ACCEPT_ENCODING).or_insert(ACCEPTED_ENCODINGS);
    }
    let mut upload_guard = None;
    *request.body_mut() = match outgoing.body {
        Body::None => None,
        Body::Bytes(bytes) if (1..=Body::CHUNK_BYTES).contains(&bytes.len()) => Some(bytes.clone().into()),
        body => {
            let (chunks, length) = Box::pin(body.open_stream(outgoing.attempt)).await?;
            headers.insert(CONTENT_LENGTH, length.into());
            let token = CancellationToken::new();
            upload_guard = Some(token.clone().drop_guard());
            let check = move |chunk| if token.is_cancelled() { Err(io::ErrorKind::TimedOut.into()) } else { chunk };
            Some(reqwest::Body::wrap_stream(chunks.map(check)))
        }
    };
    *request.headers_mut() = headers;
    Ok((request, upload_guard))
}

fn classify_error(error: &reqwest::Error, root_cause: &str) -> SendError {
    use hyper_util::client::legacy::Error as PoolError;
    let causes = || std::iter::successors(Some(error as &(dyn Error + 'static)), |&error| error.source());
    let pool_error = causes().find_map(|cause| cause.downcast_ref::<PoolError>());
    let stream_error = causes().find_map(|cause| cause.downcast_ref::<h2::Error>()).filter(|error| error.is_remote());
    // h2 keeps only the text of a TLS error.
    let alert = root_cause.strip_prefix("received fatal alert: ").unwrap_or_default();
    match (pool_error, stream_error) {
        _ if error.is_builder() => SendError::Invalid,
        _ if alert.contains("Certificate") || alert == "UnknownCA" => SendError::CertificateRejected,
        // A request is assigned a connection only after the handshakes.
        (Some(error), _) if error.connect_info().is_none() => SendError::NotConnected,
        (_, Some(error)) if error.reason() == Some(h2::Reason::HTTP_1_1_REQUIRED) => SendError::Http1Required,
        // h2 reports a GOAWAY only to the streams beyond its last id.
        (_, Some(error)) if error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM) => {
            SendError::Unprocessed
        }
        // This kind, which has no accessor, means that hyper returned the request unwritten.
        (Some(error), _) if error.to_string() == "client error (Canceled)" => SendError::Unprocessed,
        _ => SendError::InDoubt,
    }
}

impl Chunks {
    pub fn is_empty(&self) -> bool {
        self.body.is_end_stream()
    }
}

impl Stream for Chunks {
    type Item = io::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        // Trailers come last.
        Poll::Ready(frame.and_then(|frame| match frame {
            Ok(frame) => frame.into_data().ok().map(Ok),
            Err(error) => Some(Err(io::Error::other(net::get_root_cause(&error)))),
        }))
    }
}
