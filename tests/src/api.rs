//! An HTTP server on loopback that responds through a test's handler, and records every request.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;

#[derive(Debug, Clone)]
pub struct Request {
    /// Counts arrivals from 1.
    pub number: usize,
    pub received_at: Instant,
    pub method: String,
    /// With the query.
    pub path: String,
    pub headers: hyper::HeaderMap,
    pub body: Bytes,
}

impl Request {
    /// Empty if there is none.
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| str::from_utf8(value.as_bytes()).unwrap())
    }

    pub fn get_text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// Null if the body is not JSON.
    pub fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The body's `id`, as a row of [`crate::create_numbered_csv`] has it.
    pub fn get_id(&self) -> usize {
        let id = &self.parse_json()["id"];
        id.as_u64().map_or_else(|| id.as_str().unwrap().parse().unwrap(), |id| id as usize)
    }
}

pub struct Response {
    /// `None` closes the connection without a response.
    status: Option<u16>,
    headers: Vec<(String, String)>,
    body: Bytes,
    delay: Duration,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Bytes>) -> Self {
        Self { status: Some(status), headers: Vec::new(), body: body.into(), delay: Duration::ZERO }
    }

    pub fn from_json(status: u16, body: Value) -> Self {
        Self::new(status, body.to_string()).with_header("content-type", "application/json")
    }

    pub fn from_status(status: u16) -> Self {
        Self::from_json(status, serde_json::json!({}))
    }

    pub fn close_connection() -> Self {
        Self { status: None, ..Self::new(0, "") }
    }

    pub fn with_header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn with_delay_millis(self, millis: u64) -> Self {
        Self { delay: Duration::from_millis(millis), ..self }
    }
}

type Handler = dyn FnMut(&Request) -> Response + Send;

pub struct MockApi {
    /// Such as `http://127.0.0.1:4321`.
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    _runtime: tokio::runtime::Runtime,
}

impl MockApi {
    /// The handler sees one request at a time, in order of arrival.
    pub fn new(handler: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (url, requests) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<Request>>>::default());
        let (handler, log): (Arc<Mutex<Handler>>, _) = (Arc::new(Mutex::new(handler)), requests.clone());
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let (handler, log) = (handler.clone(), log.clone());
                let service =
                    hyper::service::service_fn(move |request| handle_request(request, handler.clone(), log.clone()));
                socket.set_nodelay(true).unwrap();
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .half_close(true)
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        Self { url, requests, _runtime: runtime }
    }

    /// Responds to every request with 200.
    pub fn accept_all() -> Self {
        Self::new(|_| Response::from_status(200))
    }

    pub fn get_requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn get_requests_to(&self, path_prefix: &str) -> Vec<Request> {
        self.requests.lock().unwrap().iter().filter(|request| request.path.starts_with(path_prefix)).cloned().collect()
    }

    pub fn get_request_count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }

    #[track_caller]
    pub fn wait_for_requests(&self, count: usize) {
        crate::wait_until(&format!("{count} requests have arrived"), || self.get_request_count() >= count);
    }
}

async fn handle_request(
    request: hyper::Request<Incoming>,
    handler: Arc<Mutex<Handler>>,
    log: Arc<Mutex<Vec<Request>>>,
) -> Result<hyper::Response<Full<Bytes>>, String> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(|error| error.to_string())?.to_bytes();
    // Copying releases the connection's large read buffer.
    let copy = |(name, value): (&hyper::header::HeaderName, &hyper::header::HeaderValue)| {
        (name.clone(), value.as_bytes().try_into().unwrap())
    };
    let (headers, body) = (head.headers.iter().map(copy).collect(), Bytes::copy_from_slice(&body));
    let response = {
        let number = log.lock().unwrap().len() + 1;
        let request = Request {
            number,
            received_at: Instant::now(),
            method: head.method.to_string(),
            path: head.uri.to_string(),
            headers,
            body,
        };
        let response = handler.lock().unwrap()(&request);
        log.lock().unwrap().push(request);
        response
    };
    if !response.delay.is_zero() {
        tokio::time::sleep(response.delay).await;
    }
    let builder = hyper::Response::builder().status(response.status.ok_or("closing the connection")?);
    let builder = response.headers.iter().fold(builder, |builder, (name, value)| builder.header(name, value));
    Ok(builder.body(Full::new(response.body)).unwrap())
}
