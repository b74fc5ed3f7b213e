//! Sends a request with its credentials, follows safe redirects, and reads the response.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::{CONTENT_TYPE, HeaderMap, HeaderName};
use http::{Method, StatusCode};
use paceline_engine::step::{Attempt, Cause, Failure};
use paceline_job::{Compiler, Problem, Secrets, StepEntry, Text};
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::allowed_hosts::AllowedHosts;
use super::auth::{Auth, AuthSettings, Credentials};
use super::body::Body;
use super::connector::Connector;
use super::redirect::get_location;
use super::response::{BodyError, HttpResponse, Redirect};
use super::transport::{Chunks, OutgoingRequest, Transport};
use crate::files::SaveTarget;
use crate::tls::TlsSettings;
use crate::{Services, net};

pub(super) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const MAX_REDIRECTS: usize = 10;

type Response = http::Response<Chunks>;

/// The step keys that configure the connection and its credentials.
pub struct ClientSettings<'a> {
    pub auth: &'a Option<AuthSettings>,
    pub proxy: &'a Option<Text>,
    pub tls: TlsSettings<'a>,
}

pub struct Client {
    transport: Transport,
    auth: Auth,
    secrets: Arc<Secrets>,
}

pub struct HttpRequest<'a> {
    pub method: &'a Method,
    pub url: &'a Url,
    /// Called once for each request that is sent.
    pub headers: &'a (dyn Fn() -> HeaderMap + Sync),
    pub body: &'a Body,
    /// Where a successful reply's body goes, instead of into memory.
    pub(crate) save: Option<&'a SaveTarget>,
    pub attempt: &'a Attempt,
    /// When to stop waiting for the rest of a response whose status has arrived.
    pub(crate) body_deadline: Option<Instant>,
    /// The hosts that a redirect may lead to. `None` allows any.
    pub(crate) redirect_hosts: Option<&'a AllowedHosts>,
}

/// The current position in a redirect chain.
struct RedirectState<'a> {
    url: Cow<'a, Url>,
    /// Every URL so far has the origin of the job's URL.
    is_same_origin: bool,
    /// The request has had its effect, and this hop is the GET that follows a 303.
    is_result_fetch: bool,
}

impl Client {
    /// `base` is the constant prefix of the step's URLs, if it includes the host.
    pub fn compile(
        settings: ClientSettings<'_>,
        base: Option<&Url>,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<Self, Problem> {
        let connector = Connector::compile(settings.proxy, settings.tls.load_credentials(compiler)?, entry, compiler)?;
        let auth = match settings.auth {
            Some(settings) => settings.compile(&connector, compiler, services)?,
            None => base.map_or(Auth::None, |url| Auth::from_url(url, &compiler.secrets)),
        };
        Ok(Self { transport: Transport::new(connector), auth, secrets: compiler.secrets.clone() })
    }

    pub async fn send(&self, request_spec: &HttpRequest<'_>) -> Result<HttpResponse, Failure> {
        let credentials = self.auth.get_credentials().await?;
        let mut hop =
            RedirectState { url: Cow::Borrowed(request_spec.url), is_same_origin: true, is_result_fetch: false };
        let response = self.send_one_redirect_hop(request_spec, &hop, &credentials).await?;
        // Rare paths are boxed to keep the future small.
        let mut response = match response.status().is_redirection() {
            true => Box::pin(self.follow_redirects(request_spec, &mut hop, &credentials, response)).await?,
            false => read_response(response, request_spec).await,
        };
        if let Some(token) = credentials.get_token() {
            // Many sites answer an expired session with their sign-in page instead of a 401.
            let is_signed_out = token.is_session()
                && (response.redirect.as_ref())
                    .is_some_and(|redirect| redirect.leads_to_sign_in(&response, request_spec.method.is_safe()));
            let status = if is_signed_out { StatusCode::UNAUTHORIZED } else { response.status };
            response.is_token_rejected = (hop.is_same_origin || is_signed_out) && token.record_status(status);
        }
        // A server may renew a cookie in every response, and masking each would slow the run without bound.
        if let Some(cookies) = credentials.get_cookies() {
            cookies
                .mask_values(&self.secrets, |value| memchr::memmem::find(&response.body, value.as_bytes()).is_some());
        }
        Ok(response)
    }

    async fn send_one_redirect_hop(
        &self,
        request_spec: &HttpRequest<'_>,
        hop: &RedirectState<'_>,
        credentials: &Credentials<'_>,
    ) -> Result<Response, Failure> {
        let (method, body) =
            if hop.is_result_fetch { (&Method::GET, &Body::None) } else { (request_spec.method, request_spec.body) };
        let headers = || hop.adapt_headers((request_spec.headers)(), credentials);
        let request = OutgoingRequest { method, url: &hop.url, headers: &headers, body, attempt: request_spec.attempt };
        let response = self.transport.send(&request).await?;
        if let Some(cookies) = credentials.get_cookies().filter(|_| hop.is_same_origin) {
            cookies.store_cookies(response.headers(), &hop.url);
        }
        Ok(response)
    }

    async fn follow_redirects(
        &self,
        request_spec: &HttpRequest<'_>,
        hop: &mut RedirectState<'_>,
        credentials: &Credentials<'_>,
        mut response: Response,
    ) -> Result<HttpResponse, Failure> {
        let (mut followed, mut redirect) = (Ok(()), None);
        for _ in 0..MAX_REDIRECTS {
            hop.is_result_fetch |= response.status() == StatusCode::SEE_OTHER && !request_spec.method.is_safe();
            let Some(location) = get_location(&hop.url, response.status(), response.headers()) else { break };
            let is_same_origin = location.origin() == request_spec.url.origin();
            let is_host_denied =
                !is_same_origin && request_spec.redirect_hosts.is_some_and(|hosts| !hosts.contains(&location));
            let status = if hop.is_result_fetch { StatusCode::SEE_OTHER } else { response.status() };
            redirect = Some(Box::new(Redirect {
                status,
                original_url: request_spec.url.clone(),
                location: location.clone(),
                is_host_denied,
            }));
            if is_host_denied || !self.is_safe_to_follow(request_spec, hop, response.status(), &location) {
                break;
            }
            hop.is_same_origin &= is_same_origin;
            hop.url = Cow::Owned(location);
            let sent = self.send_one_redirect_hop(request_spec, hop, credentials);
            let next = match request_spec.body_deadline.filter(|_| hop.is_result_fetch) {
                Some(deadline) => timeout_at(deadline, sent)
                    .await
                    .unwrap_or_else(|_| Err(net::create_unreachable_failure("the redirect target", "timed out"))),
                None => sent.await,
            };
            followed = next.map(|next| response = next);
            if followed.is_err() {
                break;
            }
        }
        if hop.is_result_fetch && !response.status().is_success() {
            // A 303 confirms the effect, even if its target cannot be fetched.
            let reason = followed
                .map_or_else(|failure| failure.detail.message, |()| format!("HTTP {}", response.status().as_str()));
            let body_error =
                BodyError::Incomplete(format!("the result that the reply points to could not be fetched: {reason}"));
            return Ok(HttpResponse {
                redirect,
                ..HttpResponse::new(StatusCode::SEE_OTHER, HeaderMap::new(), Err(body_error))
            });
        }
        // The job's host responded, so a failure at the redirect target does not halt the run.
        followed.map_err(convert_halt_to_row_failure)?;
        Ok(HttpResponse { redirect, ..read_response(response, request_spec).await })
    }

    fn is_safe_to_follow(
        &self,
        request_spec: &HttpRequest<'_>,
        hop: &RedirectState<'_>,
        status: StatusCode,
        location: &Url,
    ) -> bool {
        let keeps_request =
            matches!(status.as_u16(), 307 | 308) || hop.is_result_fetch || request_spec.method.is_safe();
        let contains_secret = || matches!(self.secrets.mask(&request_spec.body.describe()), Cow::Owned(_));
        let would_leak = !hop.is_result_fetch && location.origin() != request_spec.url.origin() && contains_secret();
        let is_scheme_allowed =
            location.scheme() == "https" || location.scheme() == "http" && hop.url.scheme() == "http";
        keeps_request && is_scheme_allowed && !would_leak
    }
}

impl RedirectState<'_> {
    fn adapt_headers(&self, mut headers: HeaderMap, credentials: &Credentials<'_>) -> HeaderMap {
        const BODY_HEADERS: [HeaderName; 2] = [CONTENT_TYPE, IDEMPOTENCY_KEY];
        if self.is_result_fetch {
            BODY_HEADERS.into_iter().for_each(|name| drop(headers.remove(name)));
        }
        if !self.is_same_origin {
            return BODY_HEADERS
                .into_iter()
                .filter_map(|name| headers.remove(&name).map(|value| (name, value)))
                .collect();
        }
        credentials.add_headers(&mut headers, &self.url);
        headers
    }
}

async fn read_response(response: Response, request_spec: &HttpRequest<'_>) -> HttpResponse {
    match request_spec.save.filter(|_| response.status().is_success()) {
        Some(file) => Box::pin(HttpResponse::save_body(response, file)).await,
        None => HttpResponse::read_body(response, request_spec.body_deadline).await,
    }
}

/// Downgrades a run-halting cause to a row failure, for a host that a row or a redirect selected.
pub(super) fn convert_halt_to_row_failure(failure: Failure) -> Failure {
    match failure.cause {
        Cause::Unreachable | Cause::Denied => Failure { cause: Cause::Unavailable, ..failure },
        _ => failure,
    }
}
