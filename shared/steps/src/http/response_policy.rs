//! Maps a response to an outcome for each row, using its status and the step's `ok_if`, `throttled_if` and `output`.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, StatusCode};
use paceline_engine::step::{Attempt, Cause, Failure, Outcome};
use paceline_job::{Compiler, Expr, JsonTemplate, Problem, Scope, Secrets, StepEntry, Value, json};

use super::batch::{Batch, BatchItemResult};
use super::classify::Classifier;
use super::error_envelope::{BodyKind, ErrorEnvelope, find_error_envelope};
use super::rate_limit_headers::RateLimitHeaders;
use super::request::Request;
use super::response::{BodyError, HttpResponse, NULL, create_masked_excerpt};
use super::settings::Settings;
use crate::batching::compile_without_row;
use crate::net::create_row_failure;

pub(super) struct ResponsePolicy {
    classifier: Classifier,
    is_safe: bool,
    is_source: bool,
    /// A request may be resent unchanged, naturally or by its key.
    is_idempotent: bool,
    /// The halves of a rejected batch, which have new keys, cannot repeat an effect.
    is_safe_to_bisect: bool,
    also_ok: Vec<u16>,
    throttled_if: Option<Expr>,
    ok_if: Option<Expr>,
    output: Option<Output>,
    /// The outcome cannot be determined without the response body.
    needs_body: bool,
    /// `ok_if` and `output` apply to each row's entry in the reply to a batch.
    is_per_entry: bool,
    secrets: Arc<Secrets>,
}

enum Output {
    Expr(Expr),
    Table(JsonTemplate),
}

impl ResponsePolicy {
    pub fn compile(
        settings: &Settings,
        method: &Method,
        batch: Option<&Batch>,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
    ) -> Result<Self, Problem> {
        let is_per_entry = batch.is_some_and(Batch::has_entries);
        let names: &[&str] = if is_per_entry { &["reply", "entry"] } else { &["reply"] };
        let compile_request_condition = |text, compiler: &mut Compiler<'_>| {
            let compile = |compiler: &mut Compiler<'_>| {
                compiler.with_variables(&["reply"], |compiler| compiler.optional_expr(text))
            };
            if batch.is_some() { compile_without_row(compiler, compile) } else { compile(compiler) }
        };
        let ok_if = match is_per_entry {
            true => compiler.with_variables(names, |compiler| compiler.optional_expr(&settings.ok_if))?,
            false => compile_request_condition(&settings.ok_if, compiler)?,
        };
        let output = settings.output.as_ref().map(|value| {
            compiler.with_variables(names, |compiler| match value.as_text() {
                Some(text) => compiler.expr(&text).map(Output::Expr),
                None => compiler.json(value).map(Output::Table),
            })
        });
        let is_source = entry.section == paceline_job::Section::Source;
        let mut retried_statuses = entry.spec.retry.on.iter().flatten();
        if let Some(status) = retried_statuses.find(|status| settings.also_ok.contains(status)) {
            return Err(compiler
                .job
                .create_problem(entry.span.clone(), format!("{status} is in both `retry.on` and `also_ok`"))
                .help("remove it from one"));
        }
        let is_naturally_idempotent = method.is_idempotent() && entry.spec.idempotent != Some(false);
        Ok(Self {
            is_source,
            is_safe_to_bisect: is_naturally_idempotent
                || entry.spec.batch.as_ref().is_some_and(|batch| batch.atomic == Some(true)),
            classifier: Classifier::new(method.is_safe() || is_source, entry, compiler)?,
            is_safe: method.is_safe() || is_source,
            is_idempotent: entry.spec.idempotent.unwrap_or(method.is_idempotent()),
            also_ok: settings.also_ok.clone(),
            needs_body: is_per_entry || is_source || settings.throttled_if.is_some() || settings.save.is_some(),
            throttled_if: compile_request_condition(&settings.throttled_if, compiler)?,
            ok_if,
            output: output.transpose()?,
            is_per_entry,
            secrets: compiler.secrets.clone(),
        })
    }

    /// Returns `None` if the request as a whole succeeded.
    pub fn check_response(
        &self,
        response: &HttpResponse,
        limits: &RateLimitHeaders,
        requests: &[&Request],
        attempt: &Attempt,
    ) -> Option<Outcome> {
        let scope = || requests[0].scope.with_variable("reply", response.to_value());
        // `throttled_if` fails on a response without the error fields that it reads, which is not a throttle.
        if self.throttled_if.as_ref().is_some_and(|condition| condition.is_true(&scope()) == Ok(true)) {
            return Some(Outcome::Throttled(limits.get_retry_delay()));
        }
        if let Some(failure) = self.check_redirect(response, attempt) {
            return Some(Outcome::Failed(failure));
        }
        let has_effect = response.status.is_success() || response.status == StatusCode::SEE_OTHER && !self.is_safe;
        let outcome = match &self.ok_if {
            _ if !has_effect && self.also_ok.contains(&response.status.as_u16()) => return None,
            _ if !has_effect => self.classifier.classify_error_response(response, limits, attempt),
            _ if let Some(failure) = self.classify_body_error(response) => return Some(Outcome::Failed(failure)),
            _ if self.is_per_entry => return None,
            Some(ok_if) => Outcome::Failed(self.check_ok_if(ok_if, response, &scope())?),
            None => self.check_error_envelope(response, limits, attempt)?,
        };
        Some(match outcome {
            Outcome::Failed(failure) if requests.len() > 1 => {
                Outcome::Failed(self.prevent_unsafe_bisection(failure, response))
            }
            other => other,
        })
    }

    fn check_redirect(&self, response: &HttpResponse, attempt: &Attempt) -> Option<Failure> {
        let redirect = response.redirect.as_ref()?;
        let (cause, reason) =
            redirect.find_failure(response, self.is_safe, self.also_ok.contains(&redirect.status.as_u16()))?;
        let message = format!("HTTP {}: {reason}: {}", redirect.status.as_str(), redirect.format_location());
        let failure = match cause {
            Cause::Rejected => create_row_failure(attempt, "redirect", message),
            _ => Failure::new(cause, "redirect", message)
                .with_retry(cause == Cause::Unavailable && response.is_token_rejected),
        };
        Some(failure.with_output(response.to_output()))
    }

    fn check_ok_if(&self, ok_if: &Expr, response: &HttpResponse, scope: &Scope) -> Option<Failure> {
        let (cause, hint) = match ok_if.is_true(scope) {
            Ok(true) => return None,
            Ok(false) => (Cause::Rejected, "`ok_if` is false".into()),
            Err(message) => (self.get_cause_for_unknown_outcome(), format!("`ok_if` failed: {message}")),
        };
        let mut failure = self.classifier.create_failure(cause, response, &hint).with_retry(false);
        failure.detail.kind = "ok_if".into();
        Some(failure)
    }

    fn check_error_envelope(
        &self,
        response: &HttpResponse,
        limits: &RateLimitHeaders,
        attempt: &Attempt,
    ) -> Option<Outcome> {
        let body = response.saved_json.as_ref().unwrap_or(&response.body);
        let kind = if self.is_source { BodyKind::SourcePage } else { BodyKind::Response };
        if find_error_envelope(body, kind)? == ErrorEnvelope::Throttled && !self.is_source {
            return Some(Outcome::Throttled(limits.get_retry_delay()));
        }
        let excerpt = create_masked_excerpt(body, &self.secrets);
        let message = format!(
            "HTTP {} with an error in its body (`ok_if` overrides this check): {excerpt}",
            response.status.as_str()
        );
        let failure =
            create_row_failure(attempt, "error in body", message).with_output(response.build_output(body, None));
        Some(Outcome::Failed(Failure { retry: self.is_source, wait: limits.get_retry_delay(), ..failure }))
    }

    /// The engine bisects a rejected batch, which repeats the rows that the server applied before it failed.
    fn prevent_unsafe_bisection(&self, mut failure: Failure, response: &HttpResponse) -> Failure {
        let is_rejected_before_processing = matches!(response.status.as_u16(), 404 | 405 | 411 | 413..=415 | 431);
        if failure.cause == Cause::Rejected && !self.is_safe_to_bisect && !is_rejected_before_processing {
            failure.cause = Cause::Unknown;
            failure.detail.message.insert_str(
                0,
                "the batch may be partly applied; if the API applies all of a batch or none, set batch.atomic = true \
                 in a copy of the job and run `retry --in-doubt --job FIXED.toml`: ",
            );
        }
        failure
    }

    /// A 2xx has had its effect even if its body is lost, so a write is never reported as rejected.
    fn classify_body_error(&self, response: &HttpResponse) -> Option<Failure> {
        let body_error = response.body_error.as_ref()?;
        let failure =
            |cause| Failure::new(cause, "unreadable reply", body_error.to_string()).with_output(response.to_output());
        match body_error {
            BodyError::Incomplete(_) if self.is_idempotent || self.is_safe => Some(failure(Cause::Unknown)),
            BodyError::TimedOut if self.is_safe => Some(failure(Cause::Unknown)),
            // The source recognises a web page itself, whatever its content type.
            BodyError::Invalid(_) if self.is_source => {
                (!response.is_web_page()).then(|| failure(Cause::Rejected).with_retry(true))
            }
            BodyError::TooLarge if self.is_safe => Some(failure(Cause::Rejected)),
            _ => self.needs_body.then(|| failure(self.get_cause_for_unknown_outcome()).with_retry(false)),
        }
    }

    /// The cause for a 2xx response that cannot be interpreted.
    fn get_cause_for_unknown_outcome(&self) -> Cause {
        if self.is_safe { Cause::Rejected } else { Cause::Unknown }
    }

    /// The outcome of a request that succeeded as a whole.
    pub fn build_success_outcome(
        &self,
        response: &HttpResponse,
        requests: &[&Request],
        batch: Option<&Batch>,
    ) -> Outcome {
        let in_doubt = |reason: &str| {
            let message = format!("the reply does not say whether this row landed: {reason}");
            Failure::new(Cause::Unknown, "batch", message).with_retry(false)
        };
        if batch.is_some() && !self.is_per_entry && self.ok_if.is_none() && response.status == StatusCode::MULTI_STATUS
        {
            return Outcome::Failed(
                in_doubt("it is a 207, and the step has no `batch.results`").with_output(response.to_output()),
            );
        }
        if self.output.is_none() && !self.is_per_entry {
            return Outcome::Landed(response.to_output());
        }
        let reply = response.to_value();
        let scope = |request: &Request| request.scope.with_variable("reply", reply.clone());
        let Some(batch) = batch.filter(|_| self.is_per_entry) else {
            return Outcome::Each(
                requests.iter().map(|request| self.render_output(response, &response.body, &scope(request))).collect(),
            );
        };
        let item_results = match batch.match_results_to_rows(requests, &reply) {
            Ok(item_results) => item_results,
            Err(reason) => {
                return Outcome::Each(vec![Err(in_doubt(&reason).with_output(response.to_output())); requests.len()]);
            }
        };
        let outcome = |(request, item_result): (&&Request, BatchItemResult)| match item_result {
            BatchItemResult::Result(entry) => {
                self.evaluate_entry(response, batch, &entry, &scope(request).with_variable("entry", entry.clone()))
            }
            BatchItemResult::NoError => {
                self.render_output(response, &NULL, &scope(request).with_variable("entry", Value::from(())))
            }
            BatchItemResult::Error(entry) => {
                Err(self.create_entry_rejection(response, &json::to_bytes(&entry).unwrap_or(NULL)))
            }
            BatchItemResult::Unmatched(reason) => Err(in_doubt(reason)),
        };
        Outcome::Each(requests.iter().zip(item_results).map(outcome).collect())
    }

    fn evaluate_entry(
        &self,
        response: &HttpResponse,
        batch: &Batch,
        entry: &Value,
        scope: &Scope,
    ) -> Result<Bytes, Failure> {
        let body = json::to_bytes(entry).unwrap_or(NULL);
        let is_ok = match &self.ok_if {
            Some(condition) => condition.is_true(scope),
            None => Ok(batch.has_error_list() || find_error_envelope(&body, BodyKind::BatchEntry).is_none()),
        };
        match is_ok {
            Ok(true) => self.render_output(response, &body, scope),
            Ok(false) => Err(self.create_entry_rejection(response, &body)),
            Err(message) => {
                let failure =
                    Failure::new(self.get_cause_for_unknown_outcome(), "ok_if", format!("`ok_if` failed: {message}"));
                Err(failure.with_output(response.build_output(&body, None)))
            }
        }
    }

    fn create_entry_rejection(&self, response: &HttpResponse, entry: &Bytes) -> Failure {
        let message = format!("refused in its batch: {}", create_masked_excerpt(entry, &self.secrets));
        Failure::new(Cause::Rejected, "refused in batch", message).with_output(response.build_output(entry, None))
    }

    fn render_output(&self, response: &HttpResponse, body: &[u8], scope: &Scope) -> Result<Bytes, Failure> {
        let output = match &self.output {
            None => return Ok(response.build_output(body, None)),
            Some(Output::Expr(expr)) => expr.eval(scope).and_then(|value| json::to_bytes(&value)),
            Some(Output::Table(table)) => table.render(scope),
        };
        output.or_else(|message| {
            let note = format!("`output` failed: {message}");
            // Failing the row would let `retry` repeat an effect that was applied.
            match self.is_safe {
                true => {
                    Err(Failure::new(Cause::Rejected, "output", note).with_output(response.build_output(body, None)))
                }
                false => Ok(response.build_output(body, Some(&note))),
            }
        })
    }
}
