//! Maps an HTTP status to a failure cause and a retry decision.

use std::sync::Arc;
use std::time::Duration;

use paceline_engine::step::{Attempt, Cause, Failure, Outcome};
use paceline_job::{Compiler, Problem, Secrets, StepEntry};

use super::rate_limit_headers::RateLimitHeaders;
use super::response::{HttpResponse, create_masked_excerpt};

pub struct Classifier {
    /// The request has no side effect.
    is_safe: bool,
    retry_on: Option<Vec<u16>>,
    secrets: Arc<Secrets>,
}

impl Classifier {
    pub fn new(is_safe: bool, entry: &StepEntry, compiler: &Compiler<'_>) -> Result<Self, Problem> {
        if let Some(status) = entry.spec.retry.on.iter().flatten().find(|status| !(300..600).contains(*status)) {
            let message = format!("`retry.on` lists {status}, which is not an error status and is never retried");
            let help = format!(
                "if the request had no effect and should be sent again, set throttled_if = \"reply.status == {status}\""
            );
            return Err(compiler.job.create_problem(entry.span.clone(), message).help(help));
        }
        Ok(Self { is_safe, retry_on: entry.spec.retry.on.clone(), secrets: compiler.secrets.clone() })
    }

    /// The outcome of a response with a non-success status.
    pub fn classify_error_response(
        &self,
        response: &HttpResponse,
        limits: &RateLimitHeaders,
        attempt: &Attempt,
    ) -> Outcome {
        let status = response.status.as_u16();
        let message = matches!(status, 403 | 429).then(|| find_rate_limit_message(&response.body)).flatten();
        if status == 429 || status == 403 && (limits.get_retry_delay().is_some() || message.is_some()) {
            return Outcome::Throttled(limits.get_retry_delay().or(message.flatten()));
        }
        // The first attempt may have deleted or modified the resource.
        let may_follow_first_attempt = matches!(status, 404 | 410 | 412) && attempt.is_resend && !self.is_safe;
        let is_gateway_failure = status == 503 && !self.is_safe && is_gateway_failure(response);
        let (cause, retry) = match status {
            _ if response.is_token_rejected => (Cause::Unavailable, true),
            // The server is still processing the first attempt.
            409 if attempt.is_resend => (Cause::Unknown, true),
            _ if may_follow_first_attempt => (Cause::Unknown, false),
            _ if is_gateway_failure => self.apply_retry_on(status, (Cause::Unknown, true)),
            _ => self.apply_retry_on(status, classify_status(status, self.is_safe)),
        };
        let hint = if may_follow_first_attempt {
            "on a resend, so the first attempt may have worked"
        } else if is_gateway_failure {
            "a gateway lost the upstream connection, so the request may have had its effect"
        } else {
            get_hint_for_http_status(status, self.is_safe)
        };
        let failure = self.create_failure(cause, response, hint).with_retry(retry);
        let is_service_error = matches!(status, 408 | 500 | 502..=504 | 506..);
        Outcome::Failed(Failure { wait: limits.retry_after, is_service_error, ..failure })
    }

    /// Creates a failure that has `response` as its output, and quotes its body after `hint`.
    pub fn create_failure(&self, cause: Cause, response: &HttpResponse, hint: &str) -> Failure {
        let kind = format!("HTTP {}", response.status.as_str());
        let excerpt = create_masked_excerpt(&response.body, &self.secrets);
        let excerpt =
            if excerpt.is_empty() { response.status.canonical_reason().unwrap_or_default() } else { &excerpt };
        let location = response.redirect.as_ref().map_or_default(|redirect| redirect.format_location());
        let parts: Vec<&str> = [&kind, &location, hint, excerpt].into_iter().filter(|part| !part.is_empty()).collect();
        Failure::new(cause, &kind, parts.join(": ")).with_output(response.to_output())
    }

    /// Applies `retry.on`. A retryable status is not a rejection of the row, so it does not resolve a doubt.
    fn apply_retry_on(&self, status: u16, (cause, retry): (Cause, bool)) -> (Cause, bool) {
        match self.retry_on.as_ref().map(|statuses| statuses.contains(&status)) {
            Some(true) if cause == Cause::Rejected => (Cause::Unavailable, true),
            is_listed => (cause, is_listed.unwrap_or(retry)),
        }
    }
}

fn classify_status(status: u16, is_safe: bool) -> (Cause, bool) {
    match status {
        // Servers return 302 both before and after processing a request.
        302 if !is_safe => (Cause::Unknown, false),
        401 | 407 => (Cause::Denied, false),
        300..=399 | 403 | 501 | 505 => (Cause::Unavailable, false),
        408 | 423 | 425 | 503 | 529 => (Cause::Unavailable, true),
        400..=499 => (Cause::Rejected, false),
        _ => (Cause::Unknown, true),
    }
}

fn get_hint_for_http_status(status: u16, is_safe: bool) -> &'static str {
    match status {
        302 if !is_safe => {
            "the request may have had its effect; if that address confirms a success, add also_ok = [302]"
        }
        301 | 302 | 307 | 308 => "a redirect that cannot safely be followed; put the new address in `url`",
        _ => "",
    }
}

/// GitHub's secondary rate limits and Google's are reported only in the body. Gives the documented delay, if any.
fn find_rate_limit_message(body: &[u8]) -> Option<Option<Duration>> {
    const MESSAGES: [(&str, Option<Duration>); 3] =
        [("secondaryratelimit", Some(Duration::from_mins(1))), ("ratelimitexceeded", None), ("toomanyrequests", None)];
    let start = String::from_utf8_lossy(&body[..body.len().min(2048)]).to_lowercase().replace([' ', '_', '-'], "");
    MESSAGES.into_iter().find(|(phrase, _)| start.contains(phrase)).map(|(_, delay)| delay)
}

/// Whether a 503 comes from a proxy that had already forwarded the request: Envoy, Varnish, Heroku, Cloud Run or
/// Amazon API Gateway.
fn is_gateway_failure(response: &HttpResponse) -> bool {
    const AFTER_FORWARDING: [&str; 6] = [
        "reset before headers",
        "backend fetch failed",
        "backend read error",
        "first byte timeout",
        "herokucdn.com/error-pages/application-error",
        "connection to the instance had an error",
    ];
    // Envoy's reasons for a connection that was never established. After a retry, an earlier one may have been.
    const BEFORE_CONNECTING: [&str; 3] = ["connection failure", "connection timeout", "reset reason: overflow"];
    let text = String::from_utf8_lossy(&response.body[..response.body.len().min(4096)]).to_lowercase();
    let contains_any = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    contains_any(&AFTER_FORWARDING) && (!contains_any(&BEFORE_CONNECTING) || text.contains("retried"))
        || response.headers.contains_key("apigw-requestid") && text == r#"{"message":"service unavailable"}"#
}
