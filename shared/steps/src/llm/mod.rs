//! The `llm` step: a prompt for each row, or an embedding.

mod completion;
mod schema;
mod wire;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ::http::header::{CONTENT_TYPE, HeaderValue};
use async_trait::async_trait;
use bytes::Bytes;
use indexmap::IndexMap;
use paceline_engine::step::{Action, Attempt, Cause, Failure, Outcome, Profile, Reply, Step, TokenUsage, Weight};
use paceline_job::{Compiler, JsonTemplate, Problem, Scope, SpannedValue, StepEntry, Template, Text};
use schemars::JsonSchema;
use serde::Deserialize;

use self::schema::Schema;
use self::wire::{Chat, Provider};
use crate::Services;
use crate::batching::{compile_without_row, get_batch_limits};
use crate::http::{
    self, AuthSettings, Body, Classifier, Client, ClientSettings, Headers, HttpRequest, HttpResponse, Method,
    RateLimitHeaders, Url,
};
use crate::tls::TlsSettings;

const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);
const BYTES_PER_TOKEN: usize = 4;
/// The estimated output tokens of a request if `max_tokens` is not set.
const DEFAULT_OUTPUT_TOKENS: u64 = 256;
/// The maximum texts and bytes in an embeddings request, within OpenAI's limits and `MAX_REPLY_BYTES`.
const EMBEDDING_BATCH: (usize, usize) = (64, 400_000);

/// Asks a language model, or gets an embedding.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The server's API format. Local servers and most gateways use "openai".
    #[serde(default)]
    provider: Provider,
    /// The API's base, such as "http://localhost:8080/v1". Defaults to the provider's own.
    url: Option<Text>,
    api_key: Option<Text>,
    model: Text,
    /// A template for the system prompt.
    system: Option<Text>,
    /// A template for the user's message.
    prompt: Option<Text>,
    /// In place of `prompt`: a template for the text to get an embedding of.
    embed: Option<Text>,
    /// A JSON Schema that the answer must meet, as a table or as JSON text.
    schema: Option<SpannedValue>,
    /// The longest answer. One that is cut off is not a success.
    max_tokens: Option<std::num::NonZeroU32>,
    /// More fields for the request's body, such as `temperature`.
    options: Option<SpannedValue>,
    #[serde(default)]
    headers: IndexMap<String, Text>,
    auth: Option<AuthSettings>,
    /// A proxy's URL, or "" for none.
    proxy: Option<Text>,
    /// A certificate authority to trust beside the system's: PEM text, or a file of it.
    ca: Option<Text>,
    /// A client certificate: PEM text, or a file of it.
    client_cert: Option<Text>,
    /// The certificate's private key, unless `client_cert` holds it: PEM text, or a file of it.
    client_key: Option<Text>,
}

struct Llm {
    client: Client,
    classifier: Classifier,
    provider: Provider,
    url: Url,
    headers: Headers,
    model: String,
    options: Option<JsonTemplate>,
    task: Task,
    answer_formats: Vec<serde_json::Value>,
    /// The first of `answer_formats` that the provider has not refused.
    format_index: AtomicUsize,
}

enum Task {
    Chat { system: Option<Template>, prompt: Template, schema: Option<Box<Schema>>, max_tokens: Option<u32> },
    Embed { text: Template, batch: (usize, usize) },
}

struct Request {
    system: Option<String>,
    text: String,
    options: Option<Bytes>,
    headers: Vec<http::Header>,
}

pub fn build(
    settings: Settings,
    entry: &StepEntry,
    compiler: &mut Compiler<'_>,
    services: &Services,
) -> Result<Action, Problem> {
    let (provider, task) = (settings.provider, Task::compile(&settings, entry, compiler)?);
    let is_embedding = matches!(task, Task::Embed { .. });
    let base = match &settings.url {
        Some(text) => {
            http::parse_url(&compiler.constant(text)?).map_err(|message| compiler.create_problem(text, message))?
        }
        None => provider.get_default_url(),
    };
    if let Some(value) = settings.options.as_ref().filter(|value| !value.to_json().is_object()) {
        return Err(compiler
            .job
            .create_problem(value.span(), "`options` is a table")
            .help("write it like options = { temperature = 0 }"));
    }
    let shared = |compiler: &mut Compiler<'_>| {
        let options = settings.options.as_ref().map(|value| compiler.json(value)).transpose()?;
        Ok((options, Headers::compile(&settings.headers, compiler)?))
    };
    let (options, mut headers) = if is_embedding { compile_without_row(compiler, shared) } else { shared(compiler) }?;
    let api_key = settings.api_key.as_ref().map(|text| crate::net::render_credential(text, compiler)).transpose()?;
    for (name, text) in provider.build_auth_headers(api_key.as_deref()) {
        let value = http::parse_header_value(&name, &text)
            .map_err(|message| compiler.job.create_problem(entry.span.clone(), message))?;
        headers.insert_default(name, value);
    }
    headers.insert_default(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let tls = TlsSettings { ca: &settings.ca, client_cert: &settings.client_cert, client_key: &settings.client_key };
    let access = ClientSettings { auth: &settings.auth, proxy: &settings.proxy, tls };
    let schema = if let Task::Chat { schema, .. } = &task { schema.as_deref() } else { None };
    Ok(Action::send(Llm {
        client: Client::compile(access, Some(&base), entry, compiler, services)?,
        classifier: Classifier::new(true, entry, compiler)?,
        url: provider.get_endpoint_url(base, is_embedding),
        model: compiler.constant(&settings.model)?,
        answer_formats: provider.list_answer_formats(schema),
        format_index: 0.into(),
        provider,
        headers,
        options,
        task,
    }))
}

impl Task {
    fn compile(settings: &Settings, entry: &StepEntry, compiler: &mut Compiler<'_>) -> Result<Self, Problem> {
        let job = compiler.job;
        let refuse = |message| Err(job.create_problem(entry.span.clone(), message));
        let is_chat = settings.system.is_some() || settings.schema.is_some() || settings.max_tokens.is_some();
        match (&settings.prompt, &settings.embed) {
            (Some(prompt), None) => Ok(Task::Chat {
                system: compiler.optional_template(&settings.system)?,
                prompt: compiler.template(prompt)?,
                schema: settings.schema.as_ref().map(|value| Schema::compile(value, job).map(Box::new)).transpose()?,
                max_tokens: settings.max_tokens.map(u32::from),
            }),
            (None, Some(_)) if settings.provider == Provider::Anthropic => refuse("Anthropic's API has no embeddings"),
            (None, Some(_)) if is_chat => refuse("`system`, `schema` and `max_tokens` go with `prompt`, not `embed`"),
            (None, Some(text)) => Ok(Task::Embed {
                text: compiler.template(text)?,
                batch: get_batch_limits(entry, job, EMBEDDING_BATCH)?,
            }),
            _ => refuse("an llm step needs either `prompt` or `embed`"),
        }
    }
}

impl Llm {
    fn build_body(&self, requests: &[&Request], format_index: usize) -> Bytes {
        let first = requests[0];
        let fields = match &self.task {
            Task::Chat { max_tokens, .. } => {
                let (system, format) = (first.system.as_deref(), &self.answer_formats[format_index]);
                self.provider.build_chat_body(
                    &self.url,
                    Chat { model: &self.model, system, prompt: &first.text, format, max_tokens: *max_tokens },
                )
            }
            Task::Embed { .. } => {
                wire::build_embeddings_body(&self.model, requests.iter().map(|request| request.text.as_str()))
            }
        };
        wire::serialize_with_options(fields, first.options.as_deref())
    }

    /// Steps down through `answer_formats` while the provider refuses them, which it does without billing.
    // No Idempotency-Key: a retry after an invalid completion must not receive a cached copy of it.
    async fn send_request(&self, requests: &[&Request], attempt: &Attempt) -> Result<HttpResponse, Failure> {
        let mut format_index = self.format_index.load(Relaxed);
        loop {
            let call = HttpRequest {
                method: &Method::POST,
                url: &self.url,
                headers: &|| self.headers.to_map(&requests[0].headers),
                body: &Body::Bytes(self.build_body(requests, format_index)),
                save: None,
                attempt,
                body_deadline: None,
                redirect_hosts: None,
            };
            let response = self.client.send(&call).await?;
            if response.status.is_success() {
                self.format_index.fetch_max(format_index, Relaxed);
            }
            format_index += 1;
            if format_index == self.answer_formats.len() || !wire::is_format_refusal(&response) {
                return Ok(response);
            }
        }
    }

    fn classify_error_response(
        &self,
        response: &HttpResponse,
        limits: &RateLimitHeaders,
        attempt: &Attempt,
    ) -> Outcome {
        match wire::classify_provider_error(response) {
            Some((cause, hint)) => Outcome::Failed(self.classifier.create_failure(cause, response, hint)),
            None => self.classifier.classify_error_response(response, limits, attempt),
        }
    }

    /// `None` if `body` is not in the provider's format.
    fn parse_success_response(&self, body: &[u8], rows: usize, tokens: Option<TokenUsage>) -> Option<Outcome> {
        Some(match &self.task {
            Task::Chat { schema, .. } => {
                completion::validate_completion(self.provider.parse_completion(body)?, schema.as_deref(), tokens)
                    .map_or_else(Outcome::Failed, Outcome::Landed)
            }
            Task::Embed { .. } => {
                let output = |vector| Ok(format!("{{\"embedding\":{vector}}}").into());
                Outcome::Each(wire::parse_embeddings(body, rows)?.into_iter().map(output).collect())
            }
        })
    }
}

#[async_trait]
impl Step for Llm {
    type Request = Request;

    fn profile(&self) -> Profile {
        let batch = if let Task::Embed { batch, .. } = self.task { Some(batch) } else { None };
        Profile {
            idempotent: true,
            timeout: TIMEOUT,
            batch,
            estimates_cost: true,
            ..Profile::new(http::get_destination(&self.url))
        }
    }

    fn prepare(&self, scope: &Scope) -> Result<Request, String> {
        let (system, text) = match &self.task {
            Task::Chat { system, prompt, schema, .. } => {
                let system = system.as_ref().map(|system| system.render(scope)).transpose()?;
                let parts: Vec<String> =
                    system.into_iter().chain(schema.as_ref().map(|schema| schema.format_instruction())).collect();
                ((!parts.is_empty()).then(|| parts.join("\n\n")), prompt.render(scope)?)
            }
            Task::Embed { text, .. } => (None, text.render(scope)?),
        };
        if text.trim().is_empty() {
            return Err("the text for the model is empty".into());
        }
        let options = self.options.as_ref().map(|options| options.render(scope)).transpose()?;
        Ok(Request { system, text, options, headers: self.headers.render(scope)? })
    }

    async fn send(&self, requests: &[&Request], attempt: &Attempt) -> Reply {
        let mut response = match self.send_request(requests, attempt).await {
            Ok(response) => response,
            Err(failure) => return failure.into(),
        };
        let (limits, tokens) =
            (RateLimitHeaders::from_headers(&response.headers), wire::parse_token_usage(&response.body));
        let outcome = match &response.body_error {
            _ if !response.status.is_success() => self.classify_error_response(&response, &limits, attempt),
            None if let Some((status, message)) = wire::find_embedded_error(&response.body) => {
                response.status = status;
                let mut outcome = self.classify_error_response(&response, &limits, attempt);
                if let Outcome::Failed(failure) = &mut outcome {
                    failure.detail.message = format!("the provider reports an error inside a 2xx: {message}");
                }
                outcome
            }
            // Bisecting the batch reduces the response size.
            Some(body_error @ http::BodyError::TooLarge) => {
                Outcome::Failed(Failure::new(Cause::Rejected, "too large", body_error.to_string()))
            }
            Some(body_error) => {
                Outcome::Failed(Failure::new(Cause::Unknown, "unreadable reply", body_error.to_string()))
            }
            None => self.parse_success_response(&response.body, requests.len(), tokens).unwrap_or_else(|| {
                Outcome::Failed(self.classifier.create_failure(
                    Cause::Unavailable,
                    &response,
                    "the reply is not in the provider's format",
                ))
            }),
        };
        Reply { outcome, remaining: limits.remaining, tokens }
    }

    fn describe(&self, request: &Request) -> String {
        format!(
            "POST {}\n\n{}",
            http::strip_credentials(self.url.clone()),
            String::from_utf8_lossy(&self.build_body(&[request], 0))
        )
    }

    fn weigh(&self, request: &Request) -> Weight {
        let bytes = request.text.len() + request.system.as_ref().map_or(0, String::len);
        let response = match self.task {
            Task::Chat { max_tokens, .. } => max_tokens.map_or(DEFAULT_OUTPUT_TOKENS, u64::from),
            Task::Embed { .. } => 0,
        };
        Weight { bytes, cost: bytes.div_ceil(BYTES_PER_TOKEN) as u64 + response }
    }
}
