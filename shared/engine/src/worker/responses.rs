//! Applies a response to the tasks of its request.

use std::time::Duration;

use bytes::Bytes;
use paceline_job::spec::{RunOnError, StepOnError};
use paceline_job::{Secrets, Section, format_duration};

use super::lane::Lane;
use super::rate_groups::Assessment;
use super::reconcile::{abandon_lookup, apply_lookup_outcome};
use super::request::{QueueId, RequestKind, TaskIds};
use super::response_spill::{is_too_large_to_copy, spill_for_each_outputs_if_large};
use crate::executor::FailureDecision;
use crate::model::time::{SECOND, Timestamp, to_nanos};
use crate::model::{
    Cause, ErrorDetail, FailedAttempt, FailureAction, Output, RowEvent, ServiceState, StepRole, StepTask, TaskId,
    TaskState,
};
use crate::step::{Failure, Outcome, Reply};

/// A request fails when it is throttled this often while the others are accepted.
const MAX_ISOLATED_THROTTLES: u8 = 4;

pub(super) struct AssessedResponse {
    pub response: Reply,
    pub assessment: Assessment,
    pub sent_at: Timestamp,
    /// The blob that holds a batch's response, if it was spilled.
    pub blob_id: Option<u64>,
}

pub(super) fn apply_response(lane: &mut Lane<'_>, queue_id: QueueId, task_ids: TaskIds, assessed: AssessedResponse) {
    let AssessedResponse { response, assessment, sent_at, blob_id } = assessed;
    let kind @ RequestKind { step_index, is_lookup } = lane.queues.get_kind(queue_id);
    lane.record_progress();
    let has_succeeded = matches!(response.outcome, Outcome::Landed(_) | Outcome::Each(_));
    lane.queues[queue_id].set_healthy(has_succeeded && !assessment.has_outage);
    let counters = lane.wal.get_counters_mut();
    counters.request_count += 1;
    counters.throttled_count += u64::from(matches!(response.outcome, Outcome::Throttled(_)));
    counters.tokens += response.tokens.unwrap_or_default();
    if let (true, Outcome::Failed(failure)) = (assessment.has_outage_timed_out, &response.outcome) {
        let (step_name, timeout) = (lane.plan.schema.get_step_name(step_index), lane.plan.job.settings.outage_timeout);
        let (timeout, message) = (format_duration(timeout.0), &failure.detail.message);
        lane.halt_run(format!(
            "{step_name} keeps failing, and its `outage_timeout` of {timeout} has expired: {message}"
        ));
    }
    match response.outcome {
        outcome if is_lookup => apply_lookup_outcome(lane, kind, task_ids[0], outcome, assessment.service),
        Outcome::Landed(output) => {
            let (first_row_number, first_element_index) =
                (task_ids[0].row_id.get_row_number().unwrap_or(0), task_ids[0].element_index);
            for (index, task_id) in task_ids.into_iter().enumerate() {
                let output = match blob_id {
                    Some(blob_id) if index == 0 => Output::Spilled { blob_id, index: 0 },
                    Some(blob_id) => Output::Shared { blob_id, first_row_number, first_element_index },
                    None => Output::Json(output.clone()),
                };
                complete_successfully(lane, task_id, output);
            }
            record_step_success(lane, step_index);
        }
        Outcome::Each(results) => apply_task_results(lane, step_index, &task_ids, results, sent_at),
        Outcome::Throttled(delay) if assessment.is_isolated_throttle => {
            apply_isolated_throttle(lane, queue_id, task_ids, delay)
        }
        Outcome::Throttled(_) => {
            let count_throttle = |task: &mut StepTask| task.throttle_count = task.throttle_count.saturating_add(1);
            match lane.get_task(task_ids[0]).throttle_count {
                0 => schedule_resend(lane, queue_id, task_ids, None, count_throttle),
                _ => postpone_request(lane, queue_id, task_ids, count_throttle),
            }
        }
        Outcome::Failed(failure) => apply_failure(lane, queue_id, task_ids, failure, assessment, sent_at),
    }
}

pub(super) fn fail_throttled_request(lane: &mut Lane<'_>, kind: RequestKind, task_ids: TaskIds, message: &str) {
    for task_id in task_ids {
        match kind.is_lookup {
            true => abandon_lookup(lane, task_id, message),
            false => {
                lane.complete_task(task_id, TaskState::Failed(Box::new(ErrorDetail::new("throttled", message))), |_| {})
            }
        }
    }
}

fn apply_isolated_throttle(lane: &mut Lane<'_>, queue_id: QueueId, task_ids: TaskIds, retry_after: Option<Duration>) {
    let throttle_count = lane.get_task(task_ids[0]).isolated_throttle_count + 1;
    if throttle_count >= MAX_ISOLATED_THROTTLES {
        let message = "it was throttled every time, while the other requests were accepted";
        return fail_throttled_request(lane, lane.queues.get_kind(queue_id), task_ids, message);
    }
    // Jitter keeps the request from meeting a periodic limit at the same point again.
    let jitter = (lane.lease.environment.generate_random() % SECOND as u64) as i64;
    let retry_at = lane.now + retry_after.map_or(0, to_nanos).max((SECOND / 2) << throttle_count) + jitter;
    schedule_resend(lane, queue_id, task_ids, Some(retry_at), |task| task.isolated_throttle_count = throttle_count);
}

pub(super) fn seal_outputs(response: &mut Reply, secrets: &Secrets) {
    let seal_output = |output: &mut Bytes| *output = secrets.seal_json(std::mem::take(output));
    match &mut response.outcome {
        Outcome::Landed(output) => seal_output(output),
        Outcome::Each(results) => results.iter_mut().flatten().for_each(seal_output),
        Outcome::Throttled(_) | Outcome::Failed(_) => {}
    }
}

fn complete_successfully(lane: &mut Lane<'_>, task_id: TaskId, output: Output) {
    let output_size = output.estimate_size();
    lane.append_event(RowEvent::TaskSucceeded(task_id, output));
    lane.rows.count_completed_task(task_id.row_id);
    if task_id.element_index > 0 {
        spill_for_each_outputs_if_large(lane, task_id.row_id, output_size);
    }
}

fn apply_task_results(
    lane: &mut Lane<'_>,
    step_index: usize,
    task_ids: &[TaskId],
    results: Vec<Result<Bytes, Failure>>,
    sent_at: Timestamp,
) {
    match results.last() {
        Some(Err(last)) if results.iter().all(Result::is_err) => {
            record_step_failure(lane, step_index, task_ids.len(), &last.detail)
        }
        _ => record_step_success(lane, step_index),
    }
    for (task_id, result) in task_ids.iter().zip(results) {
        match result {
            Ok(output) => complete_successfully(lane, *task_id, Output::Json(output)),
            Err(Failure { cause, detail, .. }) => {
                lane.complete_task(*task_id, TaskState::Failed(Box::new(detail)), |task| {
                    task.update_doubt(cause, sent_at)
                });
            }
        }
    }
}

fn apply_failure(
    lane: &mut Lane<'_>,
    queue_id: QueueId,
    mut task_ids: TaskIds,
    mut failure: Failure,
    Assessment { service, may_have_outage, .. }: Assessment,
    sent_at: Timestamp,
) {
    let (cause, attempt_count) = (failure.cause, lane.get_task(task_ids[0]).failed_attempt_count + 1);
    let count_attempt = move |task: &mut StepTask| {
        task.failed_attempt_count = if service == ServiceState::Down { 0 } else { attempt_count };
        task.has_service_error |= service != ServiceState::Unmonitored;
        task.update_doubt(cause, sent_at);
    };
    let kind @ RequestKind { step_index, .. } = lane.queues.get_kind(queue_id);
    match service {
        ServiceState::Unmonitored if cause != Cause::Rejected => {
            lane.queues.get_step_mut(step_index).failed_attempt_count += 1
        }
        ServiceState::Down => restore_deferred_tasks(lane, step_index),
        ServiceState::Unmonitored | ServiceState::Failing => {}
    }
    let (executor, role) = (lane.get_executor(kind), get_step_role(lane, step_index));
    let has_doubt = task_ids.iter().any(|task_id| {
        let mut task = lane.get_task(*task_id).clone();
        task.update_doubt(cause, sent_at);
        task.in_doubt_since.is_some()
    });
    let attempt = FailedAttempt {
        cause,
        is_retryable: failure.retry,
        attempt_count,
        task_count: task_ids.len(),
        has_doubt,
        service,
    };
    let FailureDecision { action, retry_at } = executor.apply_retry_policy(attempt, failure.wait, role, lane.now);
    match action {
        FailureAction::Retry => schedule_resend(lane, queue_id, task_ids, retry_at, count_attempt),
        FailureAction::Postpone => postpone_request(lane, queue_id, task_ids, count_attempt),
        FailureAction::Bisect => {
            for half in [task_ids.drain(task_ids.len() / 2..).collect(), task_ids] {
                let batch = Some((half[0], half.len() as u16));
                schedule_resend(lane, queue_id, half, None, |task| {
                    task.update_doubt(cause, sent_at);
                    task.batch = batch;
                });
            }
        }
        FailureAction::Halt => {
            lane.halt_run(format!("{}: {}", lane.plan.schema.get_step_name(step_index), failure.detail.message));
            schedule_resend(lane, queue_id, task_ids, None, |_| {});
        }
        FailureAction::Defer | FailureAction::Fail => {
            if service == ServiceState::Unmonitored {
                record_step_failure(lane, step_index, task_ids.len(), &failure.detail);
            }
            let is_large =
                failure.detail.output.as_ref().is_some_and(|json| is_too_large_to_copy(json, task_ids.len()));
            for task_id in task_ids {
                let detail = Box::new(failure.detail.clone());
                // Only the batch's first row keeps a large response.
                failure.detail.output.take_if(|_| is_large);
                if action == FailureAction::Defer {
                    lane.update_task(task_id, TaskState::RetriesExhausted(detail), |task| {
                        count_attempt(task);
                        // Its last attempt is given back, for when the service is seen to work.
                        task.failed_attempt_count -= u32::from(may_have_outage && attempt_count > 1);
                    });
                    lane.enqueue_task(task_id);
                } else {
                    lane.complete_task(task_id, TaskState::Failed(detail), count_attempt);
                }
            }
        }
    }
}

fn get_step_role(lane: &Lane<'_>, step_index: usize) -> StepRole {
    let (settings, step) = (&lane.plan.job.settings, &lane.plan.steps[step_index]);
    let detects_outage =
        settings.max_streak > 0 && settings.on_error != RunOnError::Stop && step.on_error == StepOnError::Fail;
    if step.section == Section::Steps { StepRole::Row { detects_outage } } else { StepRole::Hook }
}

fn schedule_resend(
    lane: &mut Lane<'_>,
    queue_id: QueueId,
    task_ids: TaskIds,
    retry_at: Option<Timestamp>,
    update: impl Fn(&mut StepTask),
) {
    task_ids
        .iter()
        .for_each(|task_id| lane.update_task(*task_id, retry_at.map_or(TaskState::Ready, TaskState::RetryAt), &update));
    lane.queues[queue_id].schedule_resend(task_ids, retry_at);
}

/// Sends the request again once another has succeeded, or when there is no other.
fn postpone_request(lane: &mut Lane<'_>, queue_id: QueueId, task_ids: TaskIds, update: impl Fn(&mut StepTask)) {
    task_ids.iter().for_each(|task_id| lane.update_task(*task_id, TaskState::RetryAt(lane.now), &update));
    lane.queues[queue_id].add_suspect(task_ids, lane.now, lane.now);
}

/// The outage explains why these tasks exhausted their attempts.
fn restore_deferred_tasks(lane: &mut Lane<'_>, step_index: usize) {
    let step = lane.queues.get_step_mut(step_index);
    step.failed_attempt_count = 0;
    for task_id in std::mem::take(&mut step.deferred) {
        lane.update_task(task_id, TaskState::RetryAt(lane.now), |task| task.failed_attempt_count = 0);
        lane.enqueue_task(task_id);
    }
}

fn record_step_success(lane: &mut Lane<'_>, step_index: usize) {
    lane.wal.get_control_mut().consecutive_failures[step_index] = 0;
    lane.queues.get_step_mut(step_index).failed_attempt_count = 0;
    lane.resolve_deferred_tasks(step_index, true);
}

/// A failed batch counts for its rows, but for at most a third of `max_streak`.
fn record_step_failure(lane: &mut Lane<'_>, step_index: usize, task_count: usize, detail: &ErrorDetail) {
    let step = &lane.plan.steps[step_index];
    if step.section == Section::Steps && step.on_error != StepOnError::Continue {
        let increment = (task_count as u32).min(lane.plan.job.settings.max_streak.div_ceil(3));
        lane.wal.get_control_mut().consecutive_failures[step_index] += increment;
        lane.chunk.set_last_failure(&detail.message);
    }
}
