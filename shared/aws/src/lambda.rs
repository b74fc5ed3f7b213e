//! The `lambda` step: the user's own function, invoked with a row or a batch.

use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_lambda::error::SdkError;
use aws_sdk_lambda::operation::invoke::InvokeError;
use aws_sdk_lambda::primitives::Blob;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use paceline_engine::Kinds;
use paceline_engine::step::{Action, Attempt, Cause, Failure, Outcome, Profile, Reply, Step, Weight};
use paceline_job::{Compiler, JsonTemplate, Problem, Scope, SpannedValue, StepEntry, Text, json};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::clients::Aws;
use crate::error::{CallError, describe_error, get_http_status, lacks_credentials, list_error_sources};

/// Just under Lambda's limit for an event.
const MAX_EVENT_BYTES: usize = 6_000_000;

/// Invokes a Lambda function, and waits for its response.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// The function's name or ARN, with `:ALIAS` or `:VERSION` if need be.
    function: Text,
    /// The event. Defaults to the row.
    json: Option<SpannedValue>,
}

struct Lambda {
    aws: Aws,
    function: String,
    event: Option<JsonTemplate>,
    /// The maximum rows and bytes.
    batch: Option<(usize, usize)>,
    /// Whether an error means that no row of the batch had its effect.
    is_atomic: bool,
}

/// How Lambda's runtimes describe an error.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct FunctionError {
    error_type: Option<String>,
    error_message: Option<serde_json::Value>,
}

/// Adds the step types that need AWS.
pub fn register_steps(kinds: Kinds, aws: &Aws) -> Kinds {
    let aws = aws.clone();
    kinds.step("lambda", move |settings: Settings, entry: &StepEntry, compiler: &mut Compiler<'_>| {
        Lambda::compile(&settings, entry, compiler, &aws).map(Action::send)
    })
}

impl Lambda {
    fn compile(
        settings: &Settings,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
        aws: &Aws,
    ) -> Result<Self, Problem> {
        compiler.job.check_no_retry_statuses(entry)?;
        let function = compiler.constant(&settings.function)?;
        if function.is_empty() || !function.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_:.$".contains(&byte))
        {
            return Err(compiler.create_problem(&settings.function, "this is not a function's name or ARN"));
        }
        let event = match &settings.json {
            Some(tree) => Some(compiler.json(tree)?),
            None if compiler.variable_names.contains(&"row") => None,
            None => {
                let problem = compiler.job.create_problem(entry.span.clone(), "this step has no row to send");
                return Err(problem.help(r#"give it an event, such as json = "{{ summary }}""#));
            }
        };
        let batch = entry.spec.batch.as_ref().map(|batch| {
            let matching = [&batch.results, &batch.errors, &batch.id, &batch.entry_id];
            if batch.json.is_some() || matching.iter().any(|setting| setting.is_some()) {
                let problem = compiler
                    .job
                    .create_problem(entry.span.clone(), "this batch takes only `size`, `bytes` and `atomic`");
                return Err(problem.help("the function gets a list, and returns one with an entry for each element"));
            }
            Ok((batch.size.get().into(), batch.bytes.map_or(MAX_EVENT_BYTES, |size| size.0.min(MAX_EVENT_BYTES))))
        });
        let is_atomic = entry.spec.batch.as_ref().is_some_and(|batch| batch.atomic == Some(true));
        Ok(Self { aws: aws.clone(), function, event, batch: batch.transpose()?, is_atomic })
    }

    /// Maps the function's response to an outcome.
    fn interpret_response(&self, response: &[u8], has_failed: bool, row_count: usize) -> Outcome {
        let response = normalize_to_json(response);
        if has_failed {
            let mut failure = FunctionError::parse(&response).into_failure(response);
            // The engine would send the halves of a rejected batch, and so repeat the rows before the bad one.
            if row_count > 1 && failure.cause == Cause::Rejected && !self.is_atomic {
                failure.detail.message += " (some rows may have been applied; if none can be, set `batch.atomic = true` and use `retry --in-doubt --job`)";
                failure.cause = Cause::Unknown;
            }
            return Outcome::Failed(failure);
        }
        if self.batch.is_none() {
            return Outcome::Landed(response);
        }
        let to_result = |entry: &RawValue| {
            let entry = response.slice_ref(entry.get().as_bytes());
            let error = FunctionError::parse(&entry);
            if error.error_message.is_some() { Err(error.into_failure(entry)) } else { Ok(entry) }
        };
        match serde_json::from_slice::<Vec<&RawValue>>(&response) {
            Ok(entries) if entries.len() == row_count => Outcome::Each(entries.into_iter().map(to_result).collect()),
            _ => {
                let message = format!("the function must return a list with an entry for each of its {row_count} rows");
                Outcome::Failed(Failure::new(Cause::Unknown, "batch", message).with_output(response).with_retry(false))
            }
        }
    }
}

#[async_trait]
impl Step for Lambda {
    type Request = Bytes;

    fn profile(&self) -> Profile {
        // A name, an ARN and an alias all share the function's limit.
        let name = self.function.rsplit_once("function:").map_or(&*self.function, |(_, name)| name);
        let name = name.split_once(':').map_or(name, |(name, _)| name);
        Profile { batch: self.batch, ..Profile::new(format!("lambda:{name}")) }
    }

    fn prepare(&self, scope: &Scope) -> Result<Bytes, String> {
        let event = self.event.as_ref().map_or_else(|| json::to_bytes(scope.get_row()), |event| event.render(scope))?;
        match event.len() {
            0..=MAX_EVENT_BYTES => Ok(event),
            bytes => Err(format!("the event has {bytes} bytes, and Lambda takes {MAX_EVENT_BYTES} at most")),
        }
    }

    async fn send(&self, events: &[&Bytes], attempt: &Attempt) -> Reply {
        let client = match self.aws.get_lambda().await {
            Ok(client) => client,
            Err(error) => return Failure::new(Cause::Denied, "AWS", error.0).into(),
        };
        let joined = events.iter().map(|event| &event[..]).collect::<Vec<_>>().join(&b',');
        let payload = if self.batch.is_some() { [b"[", &joined[..], b"]"].concat() } else { joined };
        let context = serde_json::json!({ "custom": { "idempotency_key": attempt.key } }).to_string();
        let request = client.invoke().function_name(&self.function).client_context(BASE64_STANDARD.encode(context));
        match request.payload(Blob::new(payload)).send().await {
            Ok(reply) => self.interpret_response(
                reply.payload().map_or(&[], Blob::as_ref),
                reply.function_error.is_some(),
                events.len(),
            ),
            Err(error) => classify_error(&error),
        }
        .into()
    }

    fn describe(&self, event: &Bytes) -> String {
        format!("invoke {}\n{}", self.function, String::from_utf8_lossy(event))
    }

    fn weigh(&self, event: &Bytes) -> Weight {
        Weight { bytes: event.len() + ",".len(), cost: 0 }
    }
}

impl FunctionError {
    fn parse(json: &[u8]) -> Self {
        // serde would read a struct from a list too.
        json.starts_with(b"{").then(|| serde_json::from_slice(json).ok()).flatten().unwrap_or_default()
    }

    fn into_failure(self, output: Bytes) -> Failure {
        let message = match self.error_message {
            Some(serde_json::Value::String(text)) => text,
            _ => String::from_utf8_lossy(&output).into_owned(),
        };
        let kind = self.error_type.unwrap_or_else(|| "function error".into());
        let failure = |cause| Failure::new(cause, &kind, &message).with_output(output.clone());
        match kind.as_str() {
            // The function did not reject the row: its execution or its response was terminated.
            "Sandbox.Timedout"
            | "Sandbox.Failure"
            | "Runtime.ExitError"
            | "Runtime.OutOfMemory"
            | "Extension.Crash" => failure(Cause::Unknown),
            _ if message.contains("Task timed out after") => failure(Cause::Unknown),
            "Function.ResponseSizeTooLarge" => failure(Cause::Unknown).with_retry(false),
            // Its code does not load.
            "Runtime.ImportModuleError" | "Runtime.HandlerNotFound" | "Runtime.UserCodeSyntaxError" => {
                failure(Cause::Denied)
            }
            "Runtime.InvalidEntrypoint" => failure(Cause::Denied),
            _ => failure(Cause::Rejected),
        }
    }
}

/// A custom runtime may respond with anything.
fn normalize_to_json(response: &[u8]) -> Bytes {
    match json::validate(response) {
        Ok(json) => json.into_owned().into(),
        Err(_) if response.is_empty() => "null".into(),
        Err(_) => serde_json::Value::from(String::from_utf8_lossy(response)).to_string().into(),
    }
}

/// Maps an error from the Lambda service, as opposed to the function, to an outcome.
fn classify_error(error: &CallError<InvokeError>) -> Outcome {
    use aws_sdk_lambda::error::ProvideErrorMetadata;
    use hyper_util::client::legacy::Error as HttpError;

    let never_connected =
        list_error_sources(error).any(|cause| cause.downcast_ref().is_some_and(HttpError::is_connect));
    let cause = match (error, get_http_status(error)) {
        (_, Some(429)) => {
            let wait = match error.as_service_error() {
                Some(InvokeError::TooManyRequestsException(throttle)) => throttle.retry_after_seconds(),
                _ => None,
            };
            return Outcome::Throttled(wait.and_then(|wait| wait.parse().ok()).map(Duration::from_secs));
        }
        (SdkError::ServiceError(response), Some(status)) => match (response.err(), status) {
            (InvokeError::InvalidRequestContentException(_), _) | (_, 413) => Cause::Rejected,
            (_, 408 | 409 | 503) => Cause::Unavailable,
            (_, 400..500) => Cause::Denied,
            // Lambda's own 502s all say why the function could not start.
            (named, 502) if named.code().is_some() => Cause::Unavailable,
            _ => Cause::Unknown,
        },
        (SdkError::ConstructionFailure(_), _) => Cause::Denied,
        _ if never_connected || lacks_credentials(error) => Cause::Unreachable,
        _ => Cause::Unknown,
    };
    Outcome::Failed(Failure::new(cause, error.code().unwrap_or("Lambda"), describe_error(error)))
}
