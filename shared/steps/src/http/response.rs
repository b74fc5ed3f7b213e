//! An HTTP response, with its body converted to JSON.

use std::io;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http::header::{CONTENT_TYPE, HeaderMap};
use http::response::Parts;
use http::{Response, StatusCode};
use paceline_job::{Secrets, Value, create_invalid_value, json};
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::encoding::decompress_body;
use super::error_envelope::MAX_ENVELOPE_BYTES;
use super::transport::Chunks;
use crate::files::{SaveTarget, StagedFile};

/// The maximum decompressed body size, unless the body is saved to a file.
pub const MAX_REPLY_BYTES: usize = 16 << 20;

const MIN_BODY_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(100);

pub(super) const NULL: Bytes = Bytes::from_static(b"null");

pub struct HttpResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Single-line JSON: the response's JSON, its text as a JSON string, or null.
    pub body: Bytes,
    /// Why expressions cannot read `body`.
    pub body_error: Option<BodyError>,
    pub(super) redirect: Option<Box<Redirect>>,
    /// The status may be due to an expired access token, which the next attempt replaces.
    pub(super) is_token_rejected: bool,
    /// The body of a step with `save`, until the response policy has accepted the reply.
    pub(super) staged_file: Option<Box<StagedFile>>,
    /// The content of `staged_file` as single-line JSON, if it is small enough to be an error envelope.
    pub(super) saved_json: Option<Bytes>,
}

/// The redirects that preceded a response, or the response's own if it was not followed.
pub struct Redirect {
    /// The status of the last redirect, or 303 if any was a 303 to a write.
    pub status: StatusCode,
    pub original_url: Url,
    /// The last `Location`.
    pub location: Url,
    /// `location` was not requested because `allow_hosts` omits it.
    pub is_host_denied: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum BodyError {
    Binary,
    TooLarge,
    /// A transient failure, such as a truncated body.
    Incomplete(String),
    /// The headers arrived within the step's timeout, and the body did not.
    TimedOut,
    /// A failure that another attempt would repeat, such as invalid JSON.
    Invalid(String),
}

impl BodyError {
    fn from_io_error(context: &str, error: &io::Error) -> Self {
        let message = format!("{context}: {error}");
        if error.kind() == io::ErrorKind::FileTooLarge { Self::Invalid(message) } else { Self::Incomplete(message) }
    }
}

impl std::fmt::Display for BodyError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            BodyError::Binary => f.write_str("the reply is not text; `save` writes it to a file"),
            BodyError::TooLarge => {
                write!(f, "the reply is over the limit of {} MB; `save` writes it to a file", MAX_REPLY_BYTES >> 20)
            }
            BodyError::TimedOut => f.write_str("the response body did not arrive within `timeout`"),
            BodyError::Incomplete(reason) | BodyError::Invalid(reason) => f.write_str(reason),
        }
    }
}

impl HttpResponse {
    pub(super) fn new(status: StatusCode, headers: HeaderMap, body: Result<Bytes, BodyError>) -> Self {
        let (body, body_error) = body.map_or_else(|body_error| (NULL, Some(body_error)), |body| (body, None));
        Self {
            status,
            headers,
            body,
            body_error,
            redirect: None,
            is_token_rejected: false,
            staged_file: None,
            saved_json: None,
        }
    }

    pub(super) async fn read_body(response: Response<Chunks>, deadline: Option<Instant>) -> Self {
        let (Parts { status, headers, .. }, chunks) = response.into_parts();
        let read = read_bytes(decompress_body(chunks, &headers));
        let bytes = match deadline {
            // After the process was suspended, the deadline has passed although the body may be waiting in the socket.
            Some(deadline) => timeout_at(deadline.max(Instant::now() + MIN_BODY_TIMEOUT), read)
                .await
                .unwrap_or(Err(BodyError::TimedOut)),
            None => read.await,
        };
        let (body, body_error) = match bytes {
            Ok(bytes) => convert_body_to_json(bytes, &headers),
            Err(error) => (NULL, Some(error)),
        };
        Self { body_error, ..Self::new(status, headers, Ok(body)) }
    }

    pub(super) async fn save_body(response: Response<Chunks>, target: &SaveTarget) -> Self {
        let (Parts { status, headers, .. }, chunks) = response.into_parts();
        let name = &target.file.name;
        let mut prefix = Vec::new();
        let chunks = decompress_body(chunks, &headers).inspect_ok(|chunk| {
            prefix.extend_from_slice(&chunk[..chunk.len().min(MAX_ENVELOPE_BYTES - prefix.len())]);
        });
        match target.stage_content(chunks).await {
            Ok(staged) => {
                let may_be_envelope = staged.size == prefix.len() as u64
                    && prefix.trim_prefix("\u{feff}".as_bytes()).trim_ascii_start().starts_with(b"{");
                let saved_json = may_be_envelope.then(|| convert_body_to_json(prefix.into(), &headers).0);
                let body = serde_json::json!({ "file": name, "bytes": staged.size }).to_string();
                Self { staged_file: Some(Box::new(staged)), saved_json, ..Self::new(status, headers, Ok(body.into())) }
            }
            Err(error) => {
                let body_error = BodyError::from_io_error(&format!("the reply could not be saved as {name}"), &error);
                Self::new(status, headers, Err(body_error))
            }
        }
    }

    /// `{"status": ..., "body": ...}`, as a step's output.
    pub fn to_output(&self) -> Bytes {
        self.build_output(&self.body, None)
    }

    pub(super) fn build_output(&self, body: &[u8], note: Option<&str>) -> Bytes {
        let parts = [b"{\"status\":", self.status.as_str().as_bytes(), b",\"body\":", body];
        let mut out = Vec::with_capacity(parts.iter().map(|part| part.len()).sum::<usize>() + 1);
        parts.iter().for_each(|part| out.extend_from_slice(part));
        let body_error = self.body_error.as_ref().map(BodyError::to_string);
        if body_error.is_some() {
            json::write_key(&mut out, json::UNREADABLE_BODY_KEY);
            out.extend_from_slice(b"true");
        }
        if let Some(note) = note.or(body_error.as_deref()) {
            json::write_key(&mut out, "note");
            json::write_str(&mut out, note);
        }
        out.push(b'}');
        out.into()
    }

    /// The value that expressions access: `status`, `body`, and `headers` keyed by lowercase name.
    pub fn to_value(&self) -> Value {
        let header = |name| {
            let values = self.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
            Value::from(values.collect::<Vec<_>>().join(", "))
        };
        let headers = Value::from_pairs(self.headers.keys().map(|name| (name.as_str(), header(name))));
        let status = Value::from(self.status.as_u16());
        let body = self
            .body_error
            .as_ref()
            .map_or_else(|| json::read_value(&self.body), |error| create_invalid_value(error.to_string()));
        Value::from_pairs([("status", status), ("body", body), ("headers", headers)])
    }

    /// Whether the body is HTML, and not JSON under a wrong content type.
    pub fn is_web_page(&self) -> bool {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(16)]).to_lowercase();
        let is_html_type =
            get_content_type(&self.headers).contains("html") && (start.starts_with('"') || self.staged_file.is_some());
        is_html_type || start.starts_with("\"<!doctype html") || start.starts_with("\"<html")
    }
}

/// The start of `json`, for an error message. It is masked before truncation, which could split a secret.
pub(crate) fn create_masked_excerpt(json: &Bytes, secrets: &Secrets) -> String {
    const MAX_CHARS: usize = 500;
    let value = json::read_value(&secrets.mask_json(json.clone()));
    paceline_job::value_to_text(&value).unwrap_or_default().trim().chars().take(MAX_CHARS).collect()
}

async fn read_bytes(mut chunks: impl Stream<Item = io::Result<Bytes>> + Unpin) -> Result<Bytes, BodyError> {
    let convert_error =
        |error: io::Error| BodyError::from_io_error("the response body cannot be read to its end", &error);
    // Most replies are one chunk, which needs no copy.
    let Some(first) = chunks.try_next().await.map_err(convert_error)? else { return Ok(Bytes::new()) };
    let mut all = Vec::new();
    while let Some(chunk) = chunks.try_next().await.map_err(convert_error)? {
        if all.is_empty() {
            all.extend_from_slice(&first);
        }
        if all.len() + chunk.len() > MAX_REPLY_BYTES {
            return Err(BodyError::TooLarge);
        }
        all.extend_from_slice(&chunk);
    }
    Ok(if all.is_empty() { first } else { all.into() })
}

fn get_content_type(headers: &HeaderMap) -> &str {
    headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Whether the content type is a single JSON document, unlike `application/x-ndjson`.
fn is_json_document(headers: &HeaderMap) -> bool {
    let essence = get_content_type(headers).split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    essence.ends_with("/json") || essence.ends_with("+json")
}

/// Invalid JSON is returned as a string with its error, so that the results show what the server sent.
fn convert_body_to_json(bytes: Bytes, headers: &HeaderMap) -> (Bytes, Option<BodyError>) {
    if bytes.is_empty() {
        return (NULL, None);
    }
    let to_json_string = |text: &str| Bytes::from(serde_json::Value::from(text).to_string());
    let create_error = |reason: &str| Some(BodyError::Invalid(format!("the response is not valid JSON: {reason}")));
    let text = match str::from_utf8(&bytes) {
        Ok(text) => text.trim_start_matches('\u{feff}').into(),
        Err(_) if let Some(text) = decode_charset(&bytes, get_content_type(headers)) => text,
        Err(_) if is_json_document(headers) => {
            return (
                to_json_string(&String::from_utf8_lossy(&bytes)),
                create_error("it is not UTF-8, and declares no other charset"),
            );
        }
        Err(_) => return (NULL, Some(BodyError::Binary)),
    };
    // Plain text such as `123` stays text.
    let may_be_json = text.trim_start().starts_with(['{', '[']) || get_content_type(headers).contains("json");
    match may_be_json.then(|| json::validate(text.as_bytes())) {
        Some(Ok(json)) if *json == *bytes => (bytes.clone(), None),
        Some(Ok(json)) => (json.into_owned().into(), None),
        // Some servers label a bare word such as `OK` as JSON.
        Some(Err(reason)) if is_json_document(headers) && text.contains(['{', '[', '"', '<']) => {
            (to_json_string(&text), create_error(&reason))
        }
        _ => (to_json_string(&text), None),
    }
}

fn decode_charset<'a>(bytes: &'a [u8], media_type: &str) -> Option<std::borrow::Cow<'a, str>> {
    let media_type = media_type.to_ascii_lowercase();
    let label = media_type.split_once("charset=")?.1.split(';').next()?.trim_matches('"');
    let (text, _, has_errors) = encoding_rs::Encoding::for_label(label.as_bytes())?.decode(bytes);
    (!has_errors).then_some(text)
}
