//! Requests to a server that issues credentials, and the meaning of its responses.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use paceline_engine::step::{Attempt, Cause, Failure};
use paceline_job::{Secrets, json, value_to_text};
use url::Url;

use super::authorization::create_bearer_header;
use super::token::Proof;
use crate::http::body::Body;
use crate::http::connector::Connector;
use crate::http::fields::encode_form;
use crate::http::rate_limit_headers::RateLimitHeaders;
use crate::http::response::{BodyError, HttpResponse, create_masked_excerpt};
use crate::http::transport::{OutgoingRequest, Transport};

pub const ERROR_KIND: &str = "auth";

pub struct TokenEndpoint {
    transport: Transport,
    pub timeout: Duration,
    pub secrets: Arc<Secrets>,
}

/// A successful response of an OAuth token endpoint.
pub struct TokenResponse {
    pub access_token: String,
    pub refresh_token: Option<String>,
    /// Somewhat less than `expires_in`, if the response has it.
    pub renew_after: Option<Duration>,
}

impl TokenEndpoint {
    pub fn new(connector: Arc<Connector>, secrets: Arc<Secrets>) -> Self {
        Self { timeout: connector.timeout, transport: Transport::new(connector), secrets }
    }

    pub async fn send_request(
        &self,
        method: &Method,
        url: &Url,
        headers: &HeaderMap,
        body: &Body,
    ) -> Result<HttpResponse, Failure> {
        let attempt = Attempt { key: String::new(), is_resend: false };
        let request = OutgoingRequest { method, url, headers: &|| headers.clone(), body, attempt: &attempt };
        let response = self.transport.send(&request).await.map_err(|failure| {
            let cause = if failure.cause == Cause::Denied { Cause::Denied } else { Cause::Unreachable };
            create_auth_failure(cause, &failure.detail.message)
        })?;
        Ok(HttpResponse::read_body(response, None).await)
    }

    /// Keeps `exchange` from using up the timeout of the row's request, which would put the unsent row in doubt.
    pub async fn apply_timeout<T>(&self, exchange: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let result = tokio::time::timeout(self.timeout, exchange).await;
        result.unwrap_or_else(|_| Err(create_auth_failure(Cause::Unreachable, "timed out")))
    }

    pub async fn post_form(
        &self,
        url: &Url,
        fields: &[(&str, &str)],
        authorization: Option<HeaderValue>,
    ) -> Result<HttpResponse, Failure> {
        let mut headers = HeaderMap::from_iter(authorization.map(|value| (AUTHORIZATION, value)));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        self.send_request(&Method::POST, url, &headers, &Body::Bytes(encode_form(fields).into())).await
    }

    pub fn parse_token_response(&self, response: &HttpResponse) -> Result<TokenResponse, Failure> {
        const MAX_LIFETIME_SECONDS: f64 = 86_400.0;
        let body = json::read_value(&response.body);
        let get_field =
            |name| Some(value_to_text(&body.get_attr(name).ok()?).ok()?.into_owned()).filter(|text| !text.is_empty());
        let Some(access_token) = get_field("access_token").filter(|_| response.status.is_success()) else {
            return Err(self.classify_refusal(response, "no access_token in the reply"));
        };
        let refresh_token = get_field("refresh_token");
        refresh_token.iter().for_each(|token| self.secrets.add_masked_value(token));
        let lifetime =
            get_field("expires_in").and_then(|text| text.parse::<f64>().ok()).filter(|seconds| *seconds > 0.0);
        let renew_after = lifetime
            .map(|seconds| Duration::from_secs_f64(seconds.min(MAX_LIFETIME_SECONDS) - (seconds / 4.0).min(60.0)));
        Ok(TokenResponse { access_token, refresh_token, renew_after })
    }

    pub fn create_bearer_proof(&self, token: &str) -> Result<Proof, Failure> {
        self.secrets.add_masked_value(token);
        create_bearer_header(token).map(Proof::Bearer).map_err(|message| create_auth_failure(Cause::Denied, &message))
    }

    /// `omission` describes what a response that is not an error lacks.
    pub fn classify_refusal(&self, response: &HttpResponse, omission: &str) -> Failure {
        let is_transient = response.status.is_server_error()
            || matches!(response.status.as_u16(), 408 | 429)
            || matches!(response.body_error, Some(BodyError::Incomplete(_)));
        // A body of unknown structure may contain a token, so only its `error` field is quoted.
        let quote = match response.status.as_u16() {
            ..400 => format!("{omission} {}", json::read_value(&response.body).get_attr("error").unwrap_or_default()),
            _ => create_masked_excerpt(&response.body, &self.secrets),
        };
        let cause = if is_transient { Cause::Unreachable } else { Cause::Denied };
        let failure = create_auth_failure(cause, &format!("HTTP {}: {}", response.status.as_str(), quote.trim()));
        Failure { wait: RateLimitHeaders::from_headers(&response.headers).get_retry_delay(), ..failure }
    }
}

/// The row's request has not been sent, so `cause` is never `Cause::Unknown`.
pub fn create_auth_failure(cause: Cause, reason: &str) -> Failure {
    Failure::new(cause, ERROR_KIND, format!("cannot authenticate: {reason}"))
}
