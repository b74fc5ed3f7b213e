//! The `http` step, and the parts of it that other steps and sources build on.

mod allowed_hosts;
mod auth;
mod batch;
mod body;
mod classify;
mod client;
mod connector;
mod encoding;
mod error_envelope;
mod fields;
mod headers;
pub(crate) mod lookup;
mod origin;
mod rate_limit_headers;
mod redirect;
mod request;
mod response;
mod response_policy;
mod settings;
mod transport;
mod url;
mod url_template;

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

pub use ::url::Url;
use async_trait::async_trait;
pub use http::Method;
use http::header::{CONTENT_TYPE, HeaderValue};
use paceline_engine::SavedFileRegistry;
use paceline_engine::step::{Action, Attempt, Cause, Failure, Outcome, Profile, RemainingQuota, Reply, Step, Weight};
use paceline_job::{Compiler, Problem, Scope, StepEntry, Template, url_encode};

use self::allowed_hosts::AllowedHosts;
pub(crate) use self::auth::{Auth, Credentials};
pub use self::auth::{AuthSettings, BrowserLogin, PendingLogin};
use self::batch::Batch;
pub use self::body::Body;
use self::body::{BodyPart, BodyTemplate};
pub use self::classify::Classifier;
pub use self::client::{Client, ClientSettings, HttpRequest};
use self::client::{IDEMPOTENCY_KEY, convert_halt_to_row_failure};
pub(crate) use self::connector::Connector;
use self::fields::Fields;
pub use self::headers::{Header, Headers, parse_header_value};
pub use self::rate_limit_headers::{RateLimitHeaders, RateLimitHeaders as Limits};
pub use self::request::Request;
use self::request::has_default_body;
pub use self::response::{BodyError, HttpResponse, MAX_REPLY_BYTES};
use self::response_policy::ResponsePolicy;
pub use self::settings::Settings;
pub use self::url::{get_destination, parse_url, strip_credentials};
use self::url_template::UrlTemplate;
use crate::Services;
use crate::batching::compile_without_row;
use crate::files::{Root, SaveError, SaveTarget};
use crate::net::create_row_failure;

pub struct Http {
    client: Client,
    method: Method,
    url: UrlTemplate,
    allowed_hosts: AllowedHosts,
    /// Slightly below the step's timeout, so that a slow body does not discard a status that has arrived.
    body_timeout: Duration,
    query: Fields,
    headers: Headers,
    sends_idempotency_key: bool,
    body: BodyTemplate,
    save: Option<SaveTemplate>,
    batch: Option<Batch>,
    response_policy: ResponsePolicy,
}

struct SaveTemplate {
    root: Arc<Root>,
    name: Template,
    step_name: String,
    registry: Arc<SavedFileRegistry>,
}

/// The result of one attempt.
pub struct AttemptResult {
    /// A successful response, or the outcome to report to the engine.
    pub response: Result<HttpResponse, Outcome>,
    pub remaining: Option<RemainingQuota>,
}

pub(crate) fn build(
    settings: Settings,
    entry: &StepEntry,
    compiler: &mut Compiler<'_>,
    services: &Services,
) -> Result<Action, Problem> {
    Http::compile(&settings, Method::POST, entry, compiler, services).map(Action::send)
}

impl Http {
    pub fn compile(
        settings: &Settings,
        default_method: Method,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<Self, Problem> {
        let method = settings.compile_method(default_method, compiler)?;
        let allowed_hosts = AllowedHosts::compile(&settings.allow_hosts, compiler)?;
        let timeout = entry.spec.timeout.map_or(Profile::TIMEOUT, |timeout| timeout.0);
        let address = |compiler: &mut Compiler<'_>| {
            let url = UrlTemplate::compile(&settings.url, &allowed_hosts, settings.has_credentials(), compiler)?;
            Ok((url, Fields::compile(&settings.query, compiler)?, Headers::compile(&settings.headers, compiler)?))
        };
        let (url, query, mut headers) =
            if entry.spec.batch.is_some() { compile_without_row(compiler, address) } else { address(compiler) }?;
        let body = settings.compile_body(&method, headers.get_constant(&CONTENT_TYPE), entry, compiler, services)?;
        if let Some(media_type) = body.get_media_type() {
            headers.insert_default(CONTENT_TYPE, HeaderValue::from_static(media_type));
        }
        let save = match &settings.save {
            Some(name) => Some(SaveTemplate {
                root: Root::compile(&settings.root, name.span(), compiler, services)?,
                name: compiler.template(name)?,
                step_name: entry.name.clone(),
                registry: services.saved_files.clone(),
            }),
            None => None,
        };
        let batch = match (&entry.spec.batch, &body, &save) {
            (None, ..) => None,
            (Some(spec), BodyTemplate::Row | BodyTemplate::Json(_), None) => {
                Some(Batch::compile(spec, false, entry, compiler)?)
            }
            (Some(spec), BodyTemplate::Text(_), None) => Some(Batch::compile(spec, true, entry, compiler)?),
            _ => {
                return Err(compiler
                    .job
                    .create_problem(entry.span.clone(), "`batch` needs a `json` or `text` body, and no `save`"));
            }
        };
        let access = ClientSettings { auth: &settings.auth, proxy: &settings.proxy, tls: settings.get_tls_settings() };
        Ok(Self {
            client: Client::compile(access, url.get_base_url(), entry, compiler, services)?,
            response_policy: compiler.without_row_expressions(|compiler| {
                ResponsePolicy::compile(settings, &method, batch.as_ref(), entry, compiler)
            })?,
            sends_idempotency_key: has_default_body(&method) && !headers.contains(&IDEMPOTENCY_KEY),
            method,
            url,
            allowed_hosts,
            body_timeout: timeout - (timeout / 20).min(Duration::from_millis(100)),
            query,
            headers,
            body,
            save,
            batch,
        })
    }

    /// Makes one attempt, and applies the response policy to the request as a whole.
    pub async fn send_and_classify(&self, requests: &[&Request], attempt: &Attempt) -> AttemptResult {
        let AttemptResult { response, remaining } = match self.send_request(requests, attempt).await {
            Ok(response) => {
                let limits = RateLimitHeaders::from_headers(&response.headers);
                let refusal = self.response_policy.check_response(&response, &limits, requests, attempt);
                AttemptResult { response: refusal.map_or(Ok(response), Err), remaining: limits.remaining }
            }
            Err(failure) => AttemptResult { response: Err(Outcome::Failed(failure)), remaining: None },
        };
        match response {
            Err(Outcome::Failed(failure))
                if self.url.get_base_url().is_none() && failure.detail.kind != auth::ERROR_KIND =>
            {
                AttemptResult { response: Err(Outcome::Failed(convert_halt_to_row_failure(failure))), remaining }
            }
            response => AttemptResult { response, remaining },
        }
    }

    /// The file is replaced only once the reply is known to be a success.
    async fn send_and_save(&self, requests: &[&Request], attempt: &Attempt, target: &SaveTarget) -> AttemptResult {
        let create_failure = |error: SaveError, has_effect: bool| {
            let describe = |reason: &dyn std::fmt::Display| format!("cannot save {}: {reason}", target.file.name);
            Outcome::Failed(match (error, has_effect) {
                (SaveError::Conflict(reason), false) => create_row_failure(attempt, "file", describe(&reason)),
                (SaveError::Conflict(reason), true) => {
                    Failure::new(Cause::Unknown, "file", describe(&reason)).with_retry(false)
                }
                (SaveError::Io(error), false) => Failure::new(Cause::Unavailable, "file", describe(&error)),
                (SaveError::Io(error), true) => Failure::new(Cause::Unknown, "file", describe(&error)),
            })
        };
        // A safe request is sent first, because its reply may equal the existing file.
        let has_effect = !self.method.is_safe();
        let checked = match target.check_not_reserved().await {
            Ok(()) if has_effect => target.check_replaceable().await,
            checked => checked,
        };
        if let Err(error) = checked {
            return AttemptResult { response: Err(create_failure(error, false)), remaining: None };
        }
        let mut exchange = self.send_and_classify(requests, attempt).await;
        if let Some(staged) = exchange.response.as_mut().ok().and_then(|response| response.staged_file.take())
            && let Err(error) = target.commit_file(*staged).await
        {
            exchange.response = Err(create_failure(error, has_effect));
        }
        exchange
    }

    async fn send_request(&self, requests: &[&Request], attempt: &Attempt) -> Result<HttpResponse, Failure> {
        let first = requests[0];
        let joined = self.batch.as_ref().map(|batch| batch.build_body(requests).map(Body::Bytes)).transpose();
        let joined = joined.map_err(|message| create_row_failure(attempt, "template", message))?;
        let headers = || {
            let mut headers = self.headers.to_map(&first.headers);
            if self.sends_idempotency_key {
                headers.insert(IDEMPOTENCY_KEY, HeaderValue::from_str(&attempt.key).expect("keys are plain ASCII"));
            }
            headers
        };
        let (body, save) = (joined.as_ref().unwrap_or(&first.body), first.save.as_deref());
        self.client
            .send(&HttpRequest {
                method: &self.method,
                url: &first.url,
                headers: &headers,
                body,
                save,
                attempt,
                body_deadline: Some(tokio::time::Instant::now() + self.body_timeout),
                redirect_hosts: Some(&self.allowed_hosts).filter(|hosts| !hosts.is_empty()),
            })
            .await
    }
}

#[async_trait]
impl Step for Http {
    type Request = Request;

    fn profile(&self) -> Profile {
        let batch = self.batch.as_ref().map(|batch| batch.limits);
        let (idempotent, has_row_destinations) = (self.method.is_idempotent(), self.url.get_base_url().is_none());
        Profile { idempotent, has_row_destinations, batch, ..Profile::new(self.url.get_destination()) }
    }

    fn render_destination(&self, scope: &Scope) -> Result<String, String> {
        self.url.render(scope).map(|url| get_destination(&url))
    }

    fn prepare(&self, scope: &Scope) -> Result<Request, String> {
        let mut url = self.url.render(scope)?;
        let pairs = self.query.render(scope)?;
        if !pairs.is_empty() {
            let mut query = url.query().unwrap_or_default().to_owned();
            for (name, value) in &pairs {
                let separator = if query.is_empty() { "" } else { "&" };
                let _infallible = write!(query, "{separator}{}={}", url_encode(name), url_encode(value));
            }
            Arc::make_mut(&mut url).set_query(Some(&query));
        }
        let (mut headers, (body, media_type)) = (self.headers.render(scope)?, self.body.render(scope)?);
        if let Some(media_type) = media_type.filter(|_| !self.headers.contains(&CONTENT_TYPE)) {
            headers.push((CONTENT_TYPE, parse_header_value(&CONTENT_TYPE, &media_type)?));
        }
        self.batch.iter().try_for_each(|batch| batch.check_row_id(scope))?;
        let save = match &self.save {
            Some(SaveTemplate { root, name, step_name, registry }) => Some(Box::new(SaveTarget::new(
                root.resolve_file(&name.render(scope)?)?,
                step_name,
                scope,
                registry.clone(),
            ))),
            None => None,
        };
        Ok(Request { url, body, scope: scope.clone(), headers, save })
    }

    async fn send(&self, requests: &[&Request], attempt: &Attempt) -> Reply {
        let AttemptResult { response, remaining } = match &requests[0].save {
            Some(target) => Box::pin(self.send_and_save(requests, attempt, target)).await,
            None => self.send_and_classify(requests, attempt).await,
        };
        let outcome = response.map_or_else(
            |refusal| refusal,
            |response| self.response_policy.build_success_outcome(&response, requests, self.batch.as_ref()),
        );
        Reply { outcome, remaining, tokens: None }
    }

    fn describe(&self, request: &Request) -> String {
        let mut text = format!("{} {}", self.method, strip_credentials(Url::clone(&request.url)));
        for (name, value) in self.headers.chain_row_headers(&request.headers) {
            let _infallible = write!(text, "\n{name}: {}", String::from_utf8_lossy(value.as_bytes()));
        }
        if !matches!(request.body, Body::None) {
            let _infallible = write!(text, "\n\n{}", request.body.describe());
        }
        text
    }

    /// Headers are left out, since they hold credentials, which may be replaced between attempts.
    fn hash_request(&self, request: &Request, hasher: &mut dyn std::hash::Hasher) {
        hasher.write(self.method.as_str().as_bytes());
        hasher.write(request.url.as_str().as_bytes());
        request.headers.iter().for_each(|(_, value)| hasher.write(value.as_bytes()));
        match &request.body {
            Body::None => {}
            Body::Bytes(bytes) => hasher.write(bytes),
            Body::Parts(parts) => parts.iter().for_each(|part| match part {
                BodyPart::Bytes(bytes) => hasher.write(bytes),
                BodyPart::File(file) => hasher.write(file.describe_version().as_bytes()),
            }),
        }
        if let Some(batch) = &self.batch {
            hasher.write(batch.get_empty_envelope(&request.scope));
        }
    }

    fn weigh(&self, request: &Request) -> Weight {
        let bytes = if let Body::Bytes(bytes) = &request.body { bytes.len() + 1 } else { 0 };
        Weight { bytes, cost: 0 }
    }
}
