//! Validates a model's completion, and builds the step's output.

use bytes::Bytes;
use paceline_engine::step::{Cause, Failure, TokenUsage};
use paceline_job::json;

use super::schema::Schema;
use super::wire::{Completion, FinishReason};

/// The step's output, or a failure that keeps the raw answer.
pub fn validate_completion(
    Completion { text, finish_reason }: Completion,
    schema: Option<&Schema>,
    tokens: Option<TokenUsage>,
) -> Result<Bytes, Failure> {
    let output = |parsed: Option<&[u8]>| {
        let mut out = vec![b'{'];
        json::write_key(&mut out, "text");
        json::write_str(&mut out, &text);
        let tokens = serde_json::to_vec(&tokens).expect("numbers serialize");
        for (key, value) in parsed.map(|json| ("json", json)).into_iter().chain([("tokens", &tokens[..])]) {
            json::write_key(&mut out, key);
            out.extend_from_slice(value);
        }
        out.push(b'}');
        Bytes::from(out)
    };
    let (kind, message) = match (finish_reason, schema) {
        (FinishReason::Refused, _) => ("declined", "the model declined to answer".into()),
        (FinishReason::Truncated, _) => ("cut off", "the completion was truncated; raise `max_tokens`".into()),
        _ if text.trim().is_empty() => ("empty answer", "the completion is empty".into()),
        (FinishReason::Complete, None) => return Ok(output(None)),
        (FinishReason::Complete, Some(schema)) => match schema.parse_and_validate(&text) {
            Ok(json) => return Ok(output(Some(&json))),
            Err(message) => ("schema", message),
        },
    };
    Err(Failure::new(Cause::Rejected, kind, message)
        .with_output(output(None))
        .with_retry(finish_reason != FinishReason::Refused))
}
