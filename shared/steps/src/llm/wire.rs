//! The formats of OpenAI's chat and embeddings endpoints, and of Anthropic's Messages API.

use bytes::Bytes;
use http::StatusCode;
use http::header::{AUTHORIZATION, HeaderName};
use indexmap::IndexMap;
use paceline_engine::step::{Cause, TokenUsage};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::schema::Schema;
use crate::http::{HttpResponse, Url};

/// Anthropic's API has no default of its own.
const ANTHROPIC_MAX_TOKENS: u32 = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    #[default]
    OpenAi,
    Anthropic,
}

pub struct Chat<'a> {
    pub model: &'a str,
    pub system: Option<&'a str>,
    pub prompt: &'a str,
    /// One of [`Provider::list_answer_formats`].
    pub format: &'a Value,
    pub max_tokens: Option<u32>,
}

pub struct Completion {
    pub text: String,
    pub finish_reason: FinishReason,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FinishReason {
    Complete,
    Truncated,
    Refused,
}

impl Provider {
    pub fn get_default_url(self) -> Url {
        let url = match self {
            Provider::OpenAi => "https://api.openai.com",
            Provider::Anthropic => "https://api.anthropic.com",
        };
        url.parse().expect("a valid URL")
    }

    /// `url` is a host, a base such as `/v1`, or the endpoint itself.
    pub fn get_endpoint_url(self, mut url: Url, is_embedding: bool) -> Url {
        let endpoint = match self {
            _ if is_embedding => "/embeddings",
            Provider::OpenAi => "/chat/completions",
            Provider::Anthropic => "/messages",
        };
        let base = url.path().trim_end_matches('/').trim_end_matches(endpoint);
        url.set_path(&format!("{}{endpoint}", if url.path() == "/" { "/v1" } else { base }));
        url
    }

    pub fn build_auth_headers(self, api_key: Option<&str>) -> Vec<(HeaderName, String)> {
        let (api_key, name) = (api_key.map(str::trim), HeaderName::from_static);
        match self {
            Provider::OpenAi => api_key.map(|key| (AUTHORIZATION, format!("Bearer {key}"))).into_iter().collect(),
            Provider::Anthropic => {
                let version = (name("anthropic-version"), "2023-06-01".into());
                api_key.map(|key| (name("x-api-key"), key.into())).into_iter().chain([version]).collect()
            }
        }
    }

    /// The ways to ask for an answer in `schema`, strongest first. The last is null, which relies on the prompt.
    pub fn list_answer_formats(self, schema: Option<&Schema>) -> Vec<Value> {
        // Providers take a schema only for an object.
        let Some(schema) = schema.filter(|schema| schema.json["type"] == "object") else { return vec![Value::Null] };
        let mut formats = Vec::new();
        if self == Provider::Anthropic {
            formats.extend(
                schema
                    .strict_json
                    .iter()
                    .map(|strict| json!({ "format": { "type": "json_schema", "schema": strict } })),
            );
        } else {
            let wrap = |definition| json!({ "type": "json_schema", "json_schema": definition });
            formats.extend(
                schema
                    .strict_json
                    .iter()
                    .map(|strict| wrap(json!({ "name": "answer", "strict": true, "schema": strict }))),
            );
            formats
                .extend([wrap(json!({ "name": "answer", "schema": schema.json })), json!({ "type": "json_object" })]);
        }
        formats.push(Value::Null);
        formats
    }

    /// Null fields are left out when the body is written.
    pub fn build_chat_body(self, url: &Url, Chat { model, system, prompt, format, max_tokens }: Chat<'_>) -> Value {
        let user = json!({ "role": "user", "content": prompt });
        if self == Provider::Anthropic {
            let max_tokens = max_tokens.unwrap_or(ANTHROPIC_MAX_TOKENS);
            return json!({ "model": model, "max_tokens": max_tokens, "system": system, "messages": [user], "output_config": format });
        }
        let messages: Vec<Value> =
            system.map(|text| json!({ "role": "system", "content": text })).into_iter().chain([user]).collect();
        // OpenAI's reasoning models reject `max_tokens`, and many other servers support only that name.
        let is_openai = url.host_str().is_some_and(|host| host.ends_with("openai.com") || host.ends_with(".azure.com"));
        let limit = if is_openai { "max_completion_tokens" } else { "max_tokens" };
        json!({ "model": model, "messages": messages, "response_format": format, limit: max_tokens })
    }

    pub fn parse_completion(self, body: &[u8]) -> Option<Completion> {
        let body: Value = serde_json::from_slice(body).ok()?;
        let (content, reason) = match self {
            Provider::Anthropic => (body.get("content")?, &body["stop_reason"]),
            Provider::OpenAi => {
                let choice = body["choices"].get(0)?;
                if let Some(refusal) = choice["message"]["refusal"].as_str().filter(|text| !text.is_empty()) {
                    return Some(Completion { text: refusal.into(), finish_reason: FinishReason::Refused });
                }
                (&choice.get("message")?["content"], &choice["finish_reason"])
            }
        };
        let blocks = content.as_array().into_iter().flatten().filter(|block| block["type"] == "text");
        let text = content.as_str().into_iter().chain(blocks.filter_map(|block| block["text"].as_str())).collect();
        let finish_reason = match reason.as_str() {
            Some("length" | "max_tokens" | "model_length" | "model_context_window_exceeded" | "pause_turn") => {
                FinishReason::Truncated
            }
            Some("content_filter" | "refusal") => FinishReason::Refused,
            _ => FinishReason::Complete,
        };
        Some(Completion { text, finish_reason })
    }
}

pub fn build_embeddings_body<'a>(model: &str, texts: impl Iterator<Item = &'a str>) -> Value {
    json!({ "model": model, "input": texts.collect::<Vec<_>>() })
}

/// The embeddings in the order of their texts, if there is exactly one for each.
pub fn parse_embeddings(body: &[u8], count: usize) -> Option<Vec<&RawValue>> {
    #[derive(Deserialize)]
    struct List<'a> {
        #[serde(borrow)]
        data: Vec<Entry<'a>>,
    }
    #[derive(Deserialize)]
    struct Entry<'a> {
        index: Option<usize>,
        #[serde(borrow)]
        embedding: &'a RawValue,
    }
    let entries = serde_json::from_slice::<List<'_>>(body).ok().filter(|list| list.data.len() == count)?.data;
    let mut vectors = vec![None; count];
    for (position, entry) in entries.into_iter().enumerate() {
        *vectors.get_mut(entry.index.unwrap_or(position))? = Some(entry.embedding);
    }
    vectors.into_iter().collect()
}

/// Writes a request's body. The job's options replace fields of the same name, and a null removes one.
pub fn serialize_with_options(fields: Value, options: Option<&[u8]>) -> Bytes {
    let raw = |(name, value): (&String, &Value)| (name.clone(), to_raw_value(value).expect("JSON values serialize"));
    let mut body: IndexMap<String, Box<RawValue>> = fields.as_object().into_iter().flatten().map(raw).collect();
    body.extend(options.and_then(|options| serde_json::from_slice::<IndexMap<_, _>>(options).ok()).unwrap_or_default());
    body.retain(|_, value| value.get() != "null");
    serde_json::to_vec(&body).expect("JSON values serialize").into()
}

pub fn parse_token_usage(body: &[u8]) -> Option<TokenUsage> {
    #[derive(Deserialize)]
    struct Reported {
        usage: serde_json::Map<String, Value>,
    }
    let usage = serde_json::from_slice::<Reported>(body).ok()?.usage;
    let count = |name: &str| usage.get(name).and_then(Value::as_u64);
    // Anthropic counts cached input apart from the rest.
    let in_parts = || {
        ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"].into_iter().filter_map(count).sum()
    };
    let input = count("prompt_tokens").unwrap_or_else(in_parts);
    let output = count("completion_tokens").or(count("output_tokens")).unwrap_or(0);
    // Some providers count reasoning only in the total, and bill it as output.
    Some(TokenUsage { input, output: output.max(count("total_tokens").unwrap_or(0).saturating_sub(input)) })
}

/// The status and message of an error that a gateway reports inside a 2xx, because it had sent its status already.
pub fn find_embedded_error(body: &[u8]) -> Option<(StatusCode, String)> {
    memchr::memmem::find(body, b"\"error\"")?;
    let body: Value = serde_json::from_slice(body).ok()?;
    let choice = &body["choices"][0];
    let is_error = |error: &&Value| error.is_object() || error.as_str().is_some_and(|text| !text.is_empty());
    let error =
        [&body["error"], &choice["error"]].into_iter().find(is_error).filter(|_| choice["finish_reason"] != "stop");
    let error = error.or((choice["finish_reason"] == "error").then_some(&Value::Null))?;
    let get_text = |name: &str| error[name].as_str().map_or_else(|| error[name].to_string(), str::to_owned);
    let labels = ["code", "status", "type"].map(get_text);
    let parse_status = |label: &String| match label.contains("rate_limit") || label == "RESOURCE_EXHAUSTED" {
        true => Some(StatusCode::TOO_MANY_REQUESTS),
        false => label.parse::<StatusCode>().ok().filter(StatusCode::is_client_error),
    };
    let message = error["message"].as_str().or(error.as_str()).unwrap_or("the provider failed during generation");
    Some((labels.iter().find_map(parse_status).unwrap_or(StatusCode::SERVICE_UNAVAILABLE), message.to_owned()))
}

/// Whether the provider may have refused the way in which the answer's format was requested.
pub fn is_format_refusal(response: &HttpResponse) -> bool {
    const TERMS: [&str; 7] = [
        "response_format",
        "response format",
        "output_config",
        "schema",
        "json_object",
        "json mode",
        "structured output",
    ];
    matches!(response.status.as_u16(), 400 | 422 | 500 | 501) && {
        let text = String::from_utf8_lossy(&response.body).to_lowercase();
        TERMS.iter().any(|term| text.contains(term))
    }
}

/// Classifies the error responses whose meaning differs from that of their status at other APIs.
pub fn classify_provider_error(answer: &HttpResponse) -> Option<(Cause, &'static str)> {
    const QUOTA_MESSAGES: [&str; 5] =
        ["insufficient_quota", "billing_error", "billing_hard_limit", "credit balance is too low", "api usage limits"];
    let text = String::from_utf8_lossy(&answer.body).to_lowercase();
    match answer.status.as_u16() {
        status @ (400 | 402 | 403 | 429)
            if status == 402 || QUOTA_MESSAGES.iter().any(|message| text.contains(message)) =>
        {
            Some((Cause::Denied, "the account's quota is used up"))
        }
        404 => Some((Cause::Denied, "check `model` and `url`")),
        // The request exceeds the account's token limit, so no delay helps.
        429 if text.contains("request too large") => Some((Cause::Rejected, "")),
        _ => None,
    }
}
