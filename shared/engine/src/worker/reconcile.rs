//! Resolves a request in doubt with the lookup of its step's `reconcile`.

use super::lane::Lane;
use super::request::RequestKind;
use crate::executor::FailureDecision;
use crate::model::{
    Cause, ErrorDetail, FailedAttempt, FailureAction, Output, Reconciliation, RowEvent, ServiceState, StepRole,
    StepTask, TaskId, TaskState,
};
use crate::step::{Failure, LookupResult, Outcome};

/// `retry --in-doubt` sends only what the lookup does not find.
pub(super) fn look_up_before_forced_resend(lane: &mut Lane<'_>, step_index: usize, task_id: TaskId) {
    let (task, reconcile) = (lane.get_task(task_id), &lane.plan.get_effect(step_index).reconcile);
    if let (TaskState::Ready, Some(reconcile)) = (&task.state, reconcile)
        && task.is_resend_forced
    {
        let detail = ErrorDetail::new("reconcile", "the request was not sent again");
        let lookup = Reconciliation { due_at: task.sent_at + reconcile.delay, failed_attempt_count: 0, detail };
        lane.update_task(task_id, TaskState::Reconciling(Box::new(lookup)), |task| task.is_resend_forced = false);
    }
}

pub(super) fn apply_lookup_outcome(
    lane: &mut Lane<'_>,
    kind: RequestKind,
    task_id: TaskId,
    outcome: Outcome,
    service: ServiceState,
) {
    let failure = match outcome {
        Outcome::Landed(json) => match serde_json::from_slice(&lane.plan.secrets.restore_json(json)) {
            Ok(LookupResult::Applied(output)) => {
                let output = lane.plan.secrets.seal_json(String::from(Box::<str>::from(output)).into());
                lane.append_event(RowEvent::TaskSucceeded(task_id, Output::Json(output)));
                return lane.enqueue_task(task_id);
            }
            Ok(LookupResult::NotApplied) => return resend_unapplied_task(lane, kind.step_index, task_id),
            Err(error) => Failure::new(Cause::Rejected, "lookup", error.to_string()),
        },
        Outcome::Throttled(_) => return lane.enqueue_task(task_id),
        Outcome::Each(_) => Failure::new(Cause::Rejected, "lookup", "a lookup has one result"),
        Outcome::Failed(failure) => failure,
    };
    let mut lookup = get_reconciliation(lane, task_id).clone();
    let attempt = FailedAttempt {
        cause: failure.cause,
        is_retryable: failure.retry,
        attempt_count: lookup.failed_attempt_count + 1,
        task_count: 1,
        has_doubt: false,
        service,
    };
    let FailureDecision { action, retry_at } =
        lane.get_executor(kind).apply_retry_policy(attempt, failure.wait, StepRole::Hook, lane.now);
    (lookup.due_at, lookup.failed_attempt_count) = match (action, retry_at) {
        (FailureAction::Postpone, _) => (lane.now, 1),
        (_, Some(retry_at)) => (retry_at, attempt.attempt_count),
        (_, None) => return abandon_lookup(lane, task_id, &failure.detail.message),
    };
    lane.update_task(task_id, TaskState::Reconciling(Box::new(lookup)), |_| {});
    lane.enqueue_task(task_id);
}

/// Fails the task, which stays in doubt.
pub(super) fn abandon_lookup(lane: &mut Lane<'_>, task_id: TaskId, reason: &str) {
    let mut detail = get_reconciliation(lane, task_id).detail.clone();
    detail.message = format!("{}; the `reconcile` lookup failed: {reason}", detail.message);
    lane.update_task(task_id, TaskState::Failed(Box::new(detail)), |_| {});
    lane.enqueue_task(task_id);
}

fn get_reconciliation<'l>(lane: &'l Lane<'_>, task_id: TaskId) -> &'l Reconciliation {
    match &lane.get_task(task_id).state {
        TaskState::Reconciling(lookup) => lookup,
        _ => unreachable!("only a task that is reconciling has a lookup"),
    }
}

/// A task that has no attempts left fails, and is no longer in doubt.
fn resend_unapplied_task(lane: &mut Lane<'_>, step_index: usize, task_id: TaskId) {
    let (detail, effect) = (get_reconciliation(lane, task_id).detail.clone(), lane.plan.get_effect(step_index));
    // A crash counts here, or a row that causes it would be sent for ever.
    let is_crash = detail.kind == ErrorDetail::CRASH_KIND;
    let failed_attempt_count = lane.get_task(task_id).failed_attempt_count + u32::from(is_crash);
    let has_attempts_left = failed_attempt_count < effect.retry_policy.max_attempts + u32::from(is_crash);
    lane.wal.get_counters_mut().resent_count += i64::from(has_attempts_left);
    let state = if has_attempts_left { TaskState::RetryAt(lane.now) } else { TaskState::Failed(Box::new(detail)) };
    // After a second failure it is sent alone, so that a bad row cannot fail the rest of its batch.
    let batch = (effect.max_batch_rows > 1 && failed_attempt_count > 1).then_some((task_id, 1));
    lane.update_task(task_id, state, |task: &mut StepTask| {
        (task.in_doubt_since, task.failed_attempt_count, task.batch) = (None, failed_attempt_count, batch);
        task.has_service_error &= effect.max_batch_rows == 1 || batch.is_some();
    });
    lane.enqueue_task(task_id);
}
