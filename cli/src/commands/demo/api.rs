//! The practice API: a strict rate limit, and contacts that need a valid email address.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use paceline_engine::ports::{PortError, PortResult};
use serde_json::{Value, json};
use tokio::net::TcpListener;

pub const REQUESTS_PER_SECOND: usize = 50;
/// A fixed port lets an interrupted demo resume.
const ADDRESSES: [([u8; 4], u16); 2] = [([127, 0, 0, 1], 8787), ([127, 0, 0, 1], 0)];

/// Serves until the process exits. Returns the URL.
pub async fn start_server() -> PortResult<String> {
    let to_port_error = |error| PortError(format!("cannot start the practice API: {error}"));
    let listener = TcpListener::bind(&ADDRESSES.map(std::net::SocketAddr::from)[..]).await.map_err(to_port_error)?;
    let url = format!("http://{}", listener.local_addr().map_err(to_port_error)?);
    let arrivals = Arc::new(Mutex::new(VecDeque::new()));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let arrivals = arrivals.clone();
            let service =
                hyper::service::service_fn(move |request| handle_request(request, is_within_limit(&arrivals)));
            tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        }
    });
    Ok(url)
}

fn is_within_limit(arrivals: &Mutex<VecDeque<Instant>>) -> bool {
    let mut arrivals = arrivals.lock().expect("the lock is not poisoned");
    arrivals.retain(|arrived_at| arrived_at.elapsed() < Duration::from_secs(1));
    let is_within = arrivals.len() < REQUESTS_PER_SECOND;
    arrivals.extend(is_within.then(Instant::now));
    is_within
}

async fn handle_request(
    request: Request<Incoming>,
    is_within_limit: bool,
) -> Result<Response<Full<Bytes>>, hyper::Error> {
    let is_contact = request.uri().path() == "/contacts";
    let body: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes()).unwrap_or_default();
    let email = body["email"].as_str().or(body["Email"].as_str()).unwrap_or_default();
    let (status, reply) = match () {
        () if !is_within_limit => (StatusCode::TOO_MANY_REQUESTS, json!({ "error": "too many requests" })),
        () if !is_contact => (StatusCode::OK, json!({ "ok": true })),
        () if email.contains('@') => {
            (StatusCode::CREATED, json!({ "id": &blake3::hash(email.as_bytes()).to_hex()[..8] }))
        }
        () => (StatusCode::UNPROCESSABLE_ENTITY, json!({ "error": "email is not an address" })),
    };
    tokio::time::sleep(Duration::from_millis(20)).await;
    let response = Response::builder().status(status).header("content-type", "application/json");
    Ok(response.body(Full::new(reply.to_string().into())).expect("a valid response"))
}
