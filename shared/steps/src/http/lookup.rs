//! The request of a step's `reconcile`, which finds out whether a request in doubt had its effect.

use async_trait::async_trait;
use http::Method;
use paceline_engine::step::{Action, Attempt, Cause, Failure, LookupResult, Outcome, Profile, Reply, Step};
use paceline_job::{Compiler, Expr, Problem, Scope, StepEntry};

use super::request::Request;
use super::response::HttpResponse;
use super::settings::Settings;
use super::{AttemptResult, Http};
use crate::Services;

/// These describe the step's own request, so a lookup does not inherit them.
const REQUEST_HEADERS: [&str; 5] = ["content-type", "content-length", "idempotency-key", "if-match", "if-none-match"];

struct Lookup {
    http: Http,
    applied_if: Expr,
}

pub(crate) fn build(
    mut settings: Settings,
    entry: &StepEntry,
    compiler: &mut Compiler<'_>,
    services: &Services,
) -> Result<Action, Problem> {
    let condition = &entry.spec.reconcile.as_ref().expect("only a step with `reconcile` has a lookup").applied_if;
    if let Some(save) = &settings.save {
        return Err(compiler.create_problem(save, "`reconcile` takes no `save`"));
    }
    if entry.spec.kind.as_str() == "http" {
        inherit_settings(&mut settings, compiler.decode_step_settings(entry)?);
    }
    // Otherwise a mistyped URL would look like a missing record, and every request in doubt would be sent again.
    if condition.as_str().contains("reply.status") {
        settings.also_ok.extend([404, 410]);
    }
    let applied_if = compiler
        .without_row_expressions(|compiler| compiler.with_variables(&["reply"], |compiler| compiler.expr(condition)))?;
    if !applied_if.uses_variable("reply") {
        let problem = compiler.create_problem(condition, "`applied_if` does not read the lookup's `reply`");
        return Err(problem.help("write it like \"reply.body.results | length > 0\""));
    }
    Ok(Action::send(Lookup { http: Http::compile(&settings, Method::GET, entry, compiler, services)?, applied_if }))
}

fn inherit_settings(lookup: &mut Settings, step: Settings) {
    for (name, value) in step.headers {
        let is_same = |other: &str| other.eq_ignore_ascii_case(&name);
        if !REQUEST_HEADERS.into_iter().any(is_same) && !lookup.headers.keys().any(|own| is_same(own)) {
            lookup.headers.insert(name, value);
        }
    }
    if lookup.allow_hosts.is_empty() {
        lookup.allow_hosts = step.allow_hosts;
    }
    lookup.auth = lookup.auth.take().or(step.auth);
    lookup.proxy = lookup.proxy.take().or(step.proxy);
    lookup.ca = lookup.ca.take().or(step.ca);
    if lookup.client_cert.is_none() {
        (lookup.client_cert, lookup.client_key) = (step.client_cert, step.client_key);
    }
    lookup.throttled_if = lookup.throttled_if.take().or(step.throttled_if);
}

impl Lookup {
    fn evaluate_response(&self, response: &HttpResponse, request: &Request) -> Outcome {
        let create_failure = |message| Outcome::Failed(Failure::new(Cause::Rejected, "applied_if", message));
        if let Some(error) = &response.body_error {
            return Outcome::Failed(
                Failure::new(Cause::Rejected, "unreadable reply", error.to_string()).with_retry(true),
            );
        }
        // A sign-in or maintenance page has none of the fields that `applied_if` reads, which would make it false.
        if response.is_web_page() && self.applied_if.get_source().contains("reply.body.") {
            return create_failure("the reply is a web page".to_owned());
        }
        match self.applied_if.is_true(&request.scope.with_variable("reply", response.to_value())) {
            Ok(true) => {}
            Ok(false) => return LookupResult::NotApplied.into(),
            Err(message) => return create_failure(format!("`applied_if` failed: {message}")),
        }
        let output = match self.http.response_policy.build_success_outcome(response, &[request], None) {
            Outcome::Landed(output) => Ok(output),
            Outcome::Each(mut outputs) => outputs.swap_remove(0),
            failure => return failure,
        };
        match output.map(|output| serde_json::from_slice(&output).expect("an output is valid JSON")) {
            Ok(output) => LookupResult::Applied(output).into(),
            Err(failure) => Outcome::Failed(failure),
        }
    }
}

#[async_trait]
impl Step for Lookup {
    type Request = Request;

    fn profile(&self) -> Profile {
        self.http.profile()
    }

    fn prepare(&self, scope: &Scope) -> Result<Request, String> {
        self.http.prepare(scope)
    }

    async fn send(&self, requests: &[&Request], attempt: &Attempt) -> Reply {
        let AttemptResult { response, remaining } = self.http.send_and_classify(requests, attempt).await;
        let outcome =
            response.map_or_else(|refusal| refusal, |response| self.evaluate_response(&response, requests[0]));
        Reply { outcome, remaining, tokens: None }
    }

    fn describe(&self, request: &Request) -> String {
        self.http.describe(request)
    }

    fn render_destination(&self, scope: &Scope) -> Result<String, String> {
        self.http.render_destination(scope)
    }
}
