//! Sends one attempt within its rate limit slot and its timeout.

use std::time::Duration;

use paceline_job::{Secrets, format_duration};

use crate::chain::Lease;
use crate::model::time::{Timestamp, to_duration, to_nanos};
use crate::model::{Cause, FailedAttempt, FailureAction, StepRole};
use crate::plan::{EffectStep, sanitize_error};
use crate::step::{Attempt, DynRequest, Failure, Outcome, Reply};

const TIMER_RESOLUTION: Duration = Duration::from_millis(2);
const MAX_GRACE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) struct StepExecutor<'a> {
    pub lease: &'a Lease<'a>,
    pub effect: &'a EffectStep,
    pub secrets: &'a Secrets,
}

pub(crate) struct AttemptResult {
    /// `None` if the request missed its slot and was not sent.
    pub response: Option<Reply>,
    pub sent_at: Timestamp,
}

pub(crate) struct FailureDecision {
    pub action: FailureAction,
    /// Set if `action` is a retry.
    pub retry_at: Option<Timestamp>,
}

impl StepExecutor<'_> {
    /// Whether an attempt that starts at `now` times out before the lease's work deadline.
    pub fn does_timeout_fit_in_lease(&self, now: Timestamp) -> bool {
        now + self.effect.get_timeout(self.lease.time_budget) <= self.lease.get_work_deadline()
    }

    /// Sends nothing after `slot_deadline`: a process that stalled has lost its slot, and perhaps its lease.
    pub async fn execute_attempt(
        &self,
        requests: &[DynRequest],
        attempt: &Attempt,
        slot_deadline: Timestamp,
    ) -> AttemptResult {
        let sent_at = self.lease.environment.get_time();
        if sent_at > slot_deadline {
            return AttemptResult { response: None, sent_at };
        }
        let timeout = to_duration(self.effect.get_timeout(self.lease.time_budget));
        let response = match await_response(timeout, self.effect.step.send_requests(requests, attempt)).await {
            Some(response) => self.sanitize_response(response, requests.len()),
            None => {
                Failure::new(Cause::Unknown, "timeout", format!("no answer within {}", format_duration(timeout))).into()
            }
        };
        AttemptResult { response: Some(response), sent_at }
    }

    /// Applies the step's retry policy to a failed attempt. `retry_after` is the server's minimum delay.
    pub fn apply_retry_policy(
        &self,
        attempt: FailedAttempt,
        retry_after: Option<Duration>,
        role: StepRole,
        now: Timestamp,
    ) -> FailureDecision {
        let policy = &self.effect.retry_policy;
        let action = policy.choose_action(attempt, role);
        let retry_at = (action == FailureAction::Retry).then(|| {
            now + policy.compute_backoff(
                attempt.attempt_count,
                retry_after.map(to_nanos),
                self.lease.environment.generate_random(),
            )
        });
        FailureDecision { action, retry_at }
    }

    /// Outputs are unchanged. They are sealed where they are stored.
    fn sanitize_response(&self, mut response: Reply, request_count: usize) -> Reply {
        match &mut response.outcome {
            Outcome::Failed(failure) => sanitize_error(&mut failure.detail, self.secrets),
            Outcome::Each(results) if results.len() != request_count => {
                let message = "the step did not return an outcome for each row";
                return Failure::new(Cause::Unknown, "batch", message).with_retry(false).into();
            }
            Outcome::Each(results) => {
                for failure in results.iter_mut().filter_map(|result| result.as_mut().err()) {
                    sanitize_error(&mut failure.detail, self.secrets);
                }
            }
            Outcome::Landed(_) | Outcome::Throttled(_) => {}
        }
        response
    }
}

/// A timer that fires late shows that the process was suspended, and the response may be waiting in the socket.
async fn await_response(timeout: Duration, mut response: impl Future<Output = Reply> + Unpin) -> Option<Reply> {
    let deadline = tokio::time::Instant::now() + timeout;
    if let Ok(response) = tokio::time::timeout_at(deadline, &mut response).await {
        return Some(response);
    }
    let lateness = Some(deadline.elapsed()).filter(|lateness| *lateness > TIMER_RESOLUTION)?;
    tokio::time::timeout((10 * lateness).min(timeout).min(MAX_GRACE_PERIOD), response).await.ok()
}
