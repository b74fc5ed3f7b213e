//! The retry policy: what a failed attempt means for its step tasks.

use super::outcome::Cause;
use super::time::{DAY, MINUTE, Nanos, Timestamp};

#[derive(Debug, Clone, Copy)]
pub(crate) struct RetryPolicy {
    pub max_attempts: u32,
    pub initial_backoff: Nanos,
    pub idempotency: Idempotency,
    /// How long a request in doubt may still be resent.
    pub key_lifetime: Nanos,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Idempotency {
    None,
    /// A repeat is safe only under the original idempotency key and with the original request.
    ByKey,
    /// A repeat changes nothing, with any key.
    Natural,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum StepRole {
    Source,
    /// With `detects_outage`, a task that exhausts its attempts fails only after another request has succeeded.
    Row {
        detects_outage: bool,
    },
    Hook,
}

/// What the circuit breaker concludes from a failure.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ServiceState {
    /// The failure is no sign of an outage, or the breaker does not cover the step.
    Unmonitored,
    /// A service error, while the breaker lets requests through.
    Failing,
    Down,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct FailedAttempt {
    pub cause: Cause,
    pub is_retryable: bool,
    /// Includes this attempt.
    pub attempt_count: u32,
    pub task_count: usize,
    /// Whether a task is still in doubt after this attempt.
    pub has_doubt: bool,
    pub service: ServiceState,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum FailureAction {
    Retry,
    /// Send again when the outage ends. No attempt is spent.
    Postpone,
    /// Send each half of the batch separately, to isolate the rejected rows.
    Bisect,
    /// Halt the run, and leave the tasks pending.
    Halt,
    /// The attempts are exhausted, but an outage may be the cause.
    Defer,
    Fail,
}

impl RetryPolicy {
    pub fn is_idempotent(&self) -> bool {
        self.idempotency != Idempotency::None
    }

    /// Whether the server may have forgotten the idempotency key of a request that is in doubt since `since`.
    pub fn is_key_expired(&self, since: Timestamp, now: Timestamp) -> bool {
        self.is_idempotent() && now - since >= self.key_lifetime
    }

    pub fn choose_action(&self, attempt: FailedAttempt, role: StepRole) -> FailureAction {
        let FailedAttempt { cause, is_retryable, attempt_count, task_count, has_doubt, service } = attempt;
        // The halves of a batch have new keys.
        let may_bisect = task_count > 1 && (!has_doubt || self.idempotency == Idempotency::Natural);
        let may_resend = cause != Cause::Unknown || self.is_idempotent() || matches!(role, StepRole::Source);
        match (cause, role) {
            _ if service == ServiceState::Down && may_resend => FailureAction::Postpone,
            _ if is_retryable && may_resend && attempt_count < self.max_attempts => FailureAction::Retry,
            // No row can be the cause, and the breaker opens if this goes on.
            (Cause::Unreachable, _) if service == ServiceState::Failing => FailureAction::Retry,
            _ if service == ServiceState::Failing && may_resend => FailureAction::Defer,
            (Cause::Rejected, _) if may_bisect => FailureAction::Bisect,
            (Cause::Rejected, _) => FailureAction::Fail,
            (_, StepRole::Source) | (Cause::Denied | Cause::Unreachable, StepRole::Row { .. }) => FailureAction::Halt,
            (_, StepRole::Row { detects_outage: true }) if may_resend => FailureAction::Defer,
            _ => FailureAction::Fail,
        }
    }

    /// The delay after `attempt_count` failures. Jitter keeps tasks that failed together from retrying together.
    pub fn compute_backoff(&self, attempt_count: u32, retry_after: Option<Nanos>, random: u64) -> Nanos {
        let exponential =
            self.initial_backoff.saturating_mul(1 << (attempt_count.min(self.max_attempts).clamp(1, 32) - 1));
        let ceiling = exponential.min(self.initial_backoff.max(5 * MINUTE));
        let jitter = (random % (ceiling as u64 / 2 + 1)) as Nanos;
        (ceiling - jitter).max(retry_after.unwrap_or(0).min(DAY))
    }
}

#[cfg(test)]
mod tests {
    use super::Cause::*;
    use super::FailureAction::*;
    use super::*;
    use crate::model::time::SECOND;

    const POLICY: RetryPolicy =
        RetryPolicy { max_attempts: 3, initial_backoff: SECOND, idempotency: Idempotency::None, key_lifetime: DAY };

    const REJECTED: FailedAttempt = FailedAttempt {
        cause: Rejected,
        is_retryable: false,
        attempt_count: 1,
        task_count: 1,
        has_doubt: false,
        service: ServiceState::Unmonitored,
    };

    #[test]
    fn service_errors_fail_no_row_while_an_outage_is_possible() {
        use ServiceState::{Down, Failing};
        for case @ (cause, service, expected) in [
            (Unavailable, Down, Postpone),
            (Unreachable, Down, Postpone),
            (Unknown, Down, Fail),
            (Unavailable, Failing, Defer),
            (Unreachable, Failing, Retry),
            (Unknown, Failing, Fail),
        ] {
            let attempt = FailedAttempt { cause, service, is_retryable: true, attempt_count: 3, ..REJECTED };
            assert_eq!(POLICY.choose_action(attempt, StepRole::Row { detects_outage: false }), expected, "{case:?}");
        }
    }

    #[test]
    fn action_follows_cause_role_and_attempt_count() {
        let (row, strict_row) = (StepRole::Row { detects_outage: true }, StepRole::Row { detects_outage: false });
        // cause, idempotent, attempt_count, task_count, role, expected
        for case in [
            (Unavailable, false, 1, 1, row, Retry),
            (Unavailable, false, 3, 1, row, Defer),
            (Unavailable, false, 3, 1, strict_row, Fail),
            (Unavailable, false, 3, 1, StepRole::Hook, Fail),
            (Unavailable, false, 3, 1, StepRole::Source, Halt),
            (Unreachable, false, 2, 1, row, Retry),
            (Unreachable, false, 3, 1, strict_row, Halt),
            (Denied, false, 1, 8, row, Halt),
            (Denied, false, 1, 1, StepRole::Hook, Fail),
            (Rejected, true, 1, 1, row, Fail),
            (Rejected, false, 1, 8, row, Bisect),
            (Rejected, false, 1, 1, StepRole::Source, Fail),
            (Unknown, false, 1, 8, row, Fail),
            (Unknown, true, 1, 1, row, Retry),
            (Unknown, true, 3, 1, row, Defer),
            (Unknown, false, 1, 1, StepRole::Source, Retry),
        ] {
            let (cause, is_idempotent, attempt_count, task_count, role, expected) = case;
            let policy = RetryPolicy {
                idempotency: if is_idempotent { Idempotency::ByKey } else { Idempotency::None },
                ..POLICY
            };
            let is_retryable = !matches!(cause, Rejected | Denied);
            let attempt = FailedAttempt { cause, is_retryable, attempt_count, task_count, ..REJECTED };
            assert_eq!(policy.choose_action(attempt, role), expected, "{case:?}");
        }
    }

    #[test]
    fn batch_in_doubt_is_bisected_only_if_naturally_idempotent() {
        let attempt = FailedAttempt { task_count: 8, has_doubt: true, ..REJECTED };
        for (idempotency, expected) in
            [(Idempotency::None, Fail), (Idempotency::ByKey, Fail), (Idempotency::Natural, Bisect)]
        {
            assert_eq!(RetryPolicy { idempotency, ..POLICY }.choose_action(attempt, StepRole::Hook), expected);
        }
    }

    #[test]
    fn backoff_doubles_up_to_five_minutes_and_obeys_retry_after() {
        let policy = RetryPolicy { max_attempts: 50, ..POLICY };
        let delays = [1, 2, 3, 40].map(|attempt_count| policy.compute_backoff(attempt_count, None, 0));
        assert_eq!(delays, [SECOND, 2 * SECOND, 4 * SECOND, 5 * MINUTE]);
        assert_eq!(POLICY.compute_backoff(1, Some(MINUTE), 0), MINUTE);
        assert_eq!(POLICY.compute_backoff(1, None, SECOND as u64 / 2), SECOND / 2);
    }
}
