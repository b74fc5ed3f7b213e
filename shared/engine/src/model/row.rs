//! The state of a row while it is open, and its result once it is closed.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::ids::TaskId;
use super::lineage::{Lineage, combine_hashes};
use super::outcome::{Cause, ErrorDetail};
use super::output::Output;
use super::time::Timestamp;

/// The index and output of each step that a row has completed.
pub(crate) type StepOutputs = SmallVec<(u16, Output), 1>;

/// One row, or one `for_each` element, at one step.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct StepTask {
    pub state: TaskState,
    pub failed_attempt_count: u32,
    /// Part of the idempotency key.
    pub generation: u32,
    /// The time of the first attempt that may have had its effect.
    pub in_doubt_since: Option<Timestamp>,
    /// The first member and the size of the batch that it was last sent in.
    pub batch: Option<(TaskId, u16)>,
    /// Of the last request. While the task is in doubt, `None` means that its attempts may have differed.
    #[serde(default)]
    pub request_hash: Option<u64>,
    /// When its last send intent was recorded.
    #[serde(default)]
    pub sent_at: Timestamp,
    /// Set by `retry --in-doubt`: the task is sent even if its request or its batch has changed.
    #[serde(default)]
    pub is_resend_forced: bool,
    #[serde(default)]
    pub has_service_error: bool,
    /// Throttled responses, for which the whole rate group waited.
    #[serde(default)]
    pub throttle_count: u8,
    /// Throttled responses while the other requests were accepted.
    #[serde(default)]
    pub isolated_throttle_count: u8,
}

/// The lookup that is to resolve a task's doubt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Reconciliation {
    pub due_at: Timestamp,
    pub failed_attempt_count: u32,
    /// The failure that left the task in doubt.
    pub detail: ErrorDetail,
}

/// What a row sent at a step that it has completed. For a `for_each`, it covers every element.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct RequestRecord {
    pub step_index: u16,
    pub request_hash: Option<u64>,
    pub sent_at: Timestamp,
    pub attempt_count: u32,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) enum TaskState {
    #[default]
    Ready,
    /// The request may be sent once this state is committed. Recovery treats it as in doubt.
    #[serde(rename = "i")]
    SendIntent(Timestamp),
    RetryAt(Timestamp),
    /// Not failed yet, because an outage may be the cause.
    RetriesExhausted(Box<ErrorDetail>),
    #[serde(rename = "s")]
    Succeeded(Output),
    Failed(Box<ErrorDetail>),
    Reconciling(Box<Reconciliation>),
    /// In flight in the earlier invocation that held the lease of `epoch`, and in doubt unless that forwards a response.
    HandedOff {
        epoch: u64,
        expires_at: Timestamp,
        was_in_doubt: bool,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct RowState {
    /// The step that `tasks` belong to or, if there are none, the next step to evaluate.
    pub step_index: u16,
    pub tasks: SmallVec<StepTask, 1>,
    pub outputs: StepOutputs,
    pub failure: Option<Box<RowFailure>>,
    /// How the row failed before this rerun, until it reaches that step again.
    pub previous_failure: Option<Box<RowFailure>>,
    pub context: Option<Box<RowContext>>,
    /// The generation of new tasks.
    pub generation: u32,
    #[serde(default)]
    pub requests: SmallVec<RequestRecord, 1>,
    #[serde(default)]
    pub lineage: Option<Box<Lineage>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RowFailure {
    pub step_index: u16,
    pub detail: ErrorDetail,
    pub tasks: Vec<StepTask>,
}

/// Template variables that do not come from the input. They are recorded so that every attempt renders the same.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum RowContext {
    /// For a new key, `version` is 0 and `outputs` is null.
    KeyedState { key: String, version: u64, outputs: Bytes },
    /// `skipped_steps` lists the hook's steps that are not due.
    Summary { summary: Bytes, skipped_steps: Vec<u16> },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowStatus {
    Ok,
    Skipped,
    Failed,
    InDoubt,
    Pending,
}

/// A closed row, which only a rerun opens again, or what a pending row has inherited from an earlier run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RowResult {
    pub status: RowStatus,
    pub outputs: StepOutputs,
    pub failure: Option<Box<RowFailure>>,
    pub previous_failure: Option<Box<RowFailure>>,
    pub context: Option<Box<RowContext>>,
    #[serde(default)]
    pub requests: SmallVec<RequestRecord, 1>,
    #[serde(default)]
    pub lineage: Option<Box<Lineage>>,
}

impl RequestRecord {
    pub fn from_tasks(step_index: u16, tasks: &[StepTask]) -> Self {
        Self {
            step_index,
            request_hash: tasks.iter().try_fold(0, |hash, task| Some(combine_hashes(hash, task.request_hash?))),
            sent_at: tasks.iter().map(|task| task.sent_at).max().unwrap_or_default(),
            attempt_count: tasks.iter().fold(0, |count, task| count.saturating_add(task.failed_attempt_count + 1)),
        }
    }
}

impl RowStatus {
    pub const ALL: [RowStatus; 5] = [Self::Ok, Self::Skipped, Self::Failed, Self::InDoubt, Self::Pending];

    pub fn get_name(self) -> &'static str {
        ["ok", "skipped", "failed", "in_doubt", "pending"][self as usize]
    }
}

impl StepTask {
    pub fn is_complete(&self) -> bool {
        matches!(self.state, TaskState::Succeeded(_) | TaskState::Failed(_))
    }

    pub fn has_send_intent(&self) -> bool {
        matches!(self.state, TaskState::SendIntent(_))
    }

    /// Whether the request itself may be why the service fails or throttles.
    pub fn is_suspect(&self) -> bool {
        self.has_service_error || self.throttle_count > 1
    }

    /// Whether it waits for a time, rather than for its turn.
    pub fn is_delayed(&self) -> bool {
        matches!(self.state, TaskState::RetryAt(_) | TaskState::RetriesExhausted(_) | TaskState::Reconciling(_))
    }

    /// Whether it is incomplete, and no attempt can have had its effect.
    pub fn is_unsent(&self) -> bool {
        !self.is_complete() && !self.has_send_intent() && self.in_doubt_since.is_none()
    }

    /// The task after a send intent whose response will never be known.
    pub fn build_crashed_task(&self, is_idempotent: bool) -> StepTask {
        let message = "the process was killed while this request may have been in flight";
        let state = match is_idempotent {
            true => TaskState::Ready,
            false => TaskState::Failed(Box::new(ErrorDetail::new(ErrorDetail::CRASH_KIND, message))),
        };
        StepTask { state, ..self.clone() }
    }

    /// The task as another run continues it: succeeded, failed in doubt, or ready.
    pub fn build_inherited_task(&self) -> StepTask {
        let is_in_flight = matches!(self.state, TaskState::SendIntent(_) | TaskState::HandedOff { .. });
        let in_doubt_since = self.in_doubt_since.or(is_in_flight.then_some(self.sent_at));
        let state = match &self.state {
            TaskState::Succeeded(_) => self.state.clone(),
            _ if in_doubt_since.is_none() => TaskState::Ready,
            TaskState::Failed(_) => self.state.clone(),
            _ => TaskState::Failed(Box::new(create_interruption_error())),
        };
        StepTask {
            state,
            in_doubt_since,
            request_hash: self.request_hash,
            sent_at: self.sent_at,
            ..StepTask::default()
        }
    }

    pub fn record_request_hash(&mut self, request_hash: u64) {
        let is_comparable = self.in_doubt_since.is_none() || self.request_hash == Some(request_hash);
        self.request_hash = is_comparable.then_some(request_hash);
    }

    /// Only a rejection of the same request shows that an earlier attempt had no effect.
    pub fn update_doubt(&mut self, cause: Cause, sent_at: Timestamp) {
        match cause {
            Cause::Unknown => self.in_doubt_since = self.in_doubt_since.or(Some(sent_at)),
            Cause::Rejected if self.request_hash.is_some() => self.in_doubt_since = None,
            Cause::Rejected | Cause::Unavailable | Cause::Unreachable | Cause::Denied => {}
        }
    }

    /// The task as a new lease holder must record it, or `None` if it is unchanged.
    ///
    /// A send intent with no recorded response is in doubt. A resume after a halt resets the attempt count.
    pub fn build_recovered_task(&self, is_idempotent: bool, is_resumed: bool) -> Option<StepTask> {
        match self.state {
            TaskState::SendIntent(created_at) => {
                let in_doubt_since = self.in_doubt_since.or(Some(created_at));
                Some(StepTask { in_doubt_since, ..self.build_crashed_task(is_idempotent) })
            }
            TaskState::Ready if self.failed_attempt_count == 0 => None,
            TaskState::Ready | TaskState::RetryAt(_) | TaskState::RetriesExhausted(_) => is_resumed.then(|| StepTask {
                state: TaskState::Ready,
                failed_attempt_count: 0,
                has_service_error: false,
                ..self.clone()
            }),
            TaskState::Succeeded(_)
            | TaskState::Failed(_)
            | TaskState::Reconciling(_)
            | TaskState::HandedOff { .. } => None,
        }
    }
}

fn create_interruption_error() -> ErrorDetail {
    ErrorDetail::new(ErrorDetail::CRASH_KIND, "an earlier run stopped while this request may have been in flight")
}

impl RowFailure {
    pub fn is_in_doubt(&self) -> bool {
        self.tasks.iter().any(|task| task.in_doubt_since.is_some())
    }

    /// Whether other elements of its `for_each` succeeded.
    pub fn has_succeeded_tasks(&self) -> bool {
        self.tasks.iter().any(|task| matches!(task.state, TaskState::Succeeded(_)))
    }

    fn estimate_size(&self) -> usize {
        let get_detail_size =
            |detail: &ErrorDetail| detail.message.len() + detail.output.as_ref().map_or(0, Bytes::len);
        let get_task_size = |task: &StepTask| match &task.state {
            TaskState::Succeeded(output) => output.estimate_size().max(size_of::<StepTask>()),
            TaskState::Failed(detail) => get_detail_size(detail),
            _ => 0,
        };
        get_detail_size(&self.detail) + self.tasks.iter().map(get_task_size).sum::<usize>()
    }
}

impl RowState {
    pub fn is_in_doubt(&self) -> bool {
        self.failure.iter().chain(&self.previous_failure).any(|failure| failure.is_in_doubt())
    }

    /// `None` unless the row has failed.
    pub fn get_failure_status(&self) -> Option<RowStatus> {
        self.failure.as_ref().map(|_| if self.is_in_doubt() { RowStatus::InDoubt } else { RowStatus::Failed })
    }

    pub fn into_result(self, status: RowStatus) -> RowResult {
        let Self { outputs, failure, previous_failure, context, requests, lineage, .. } = self;
        RowResult { status, outputs, failure, previous_failure, context, requests, lineage }
    }

    /// Whether another run has anything to learn from this open row.
    pub fn has_progress(&self) -> bool {
        !self.outputs.is_empty()
            || self.failure.is_some()
            || self.previous_failure.is_some()
            || self.lineage.is_some()
            || self.tasks.iter().any(|task| !task.build_inherited_task().is_unsent())
    }

    /// An open row of a run that has stopped, with the tasks of its current step as `previous_failure`.
    pub fn into_interrupted_result(mut self) -> RowResult {
        let tasks: Vec<StepTask> = self.tasks.iter().map(StepTask::build_inherited_task).collect();
        if self.failure.is_none() && !tasks.iter().all(StepTask::is_unsent) {
            let failure = RowFailure { step_index: self.step_index, detail: create_interruption_error(), tasks };
            self.previous_failure = Some(Box::new(failure));
        }
        let status = self.get_failure_status().unwrap_or(RowStatus::Pending);
        self.into_result(status)
    }
}

impl RowResult {
    /// Discards what an earlier row sent at any other step than `step_indexes`, and its partly sent step.
    pub fn retain_inherited_steps(&mut self, step_indexes: &[u16]) {
        self.outputs.retain(|(step_index, _)| step_indexes.contains(step_index));
        self.requests.retain(|record| step_indexes.contains(&record.step_index));
        self.lineage
            .iter_mut()
            .for_each(|lineage| lineage.steps.retain(|step| step_indexes.contains(&step.step_index)));
        self.previous_failure = None;
    }

    /// Its approximate size in memory, in bytes.
    pub fn estimate_size(&self) -> usize {
        let keyed_state_size = match self.context.as_deref() {
            Some(RowContext::KeyedState { outputs, .. }) => outputs.len(),
            _ => 0,
        };
        let failures = self.failure.iter().chain(&self.previous_failure);
        let failure_size: usize = failures.map(|failure| failure.estimate_size()).sum();
        self.outputs.iter().map(|(_, output)| output.estimate_size()).sum::<usize>() + failure_size + keyed_state_size
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    const SENT_AT: Timestamp = Timestamp::from_unix_nanos(5);

    #[test]
    fn recovery_puts_a_send_intent_in_doubt() {
        let task = StepTask { state: TaskState::SendIntent(SENT_AT), ..StepTask::default() };
        let [resent, failed] =
            [true, false].map(|is_idempotent| task.build_recovered_task(is_idempotent, false).unwrap());
        assert_matches!(resent, StepTask { state: TaskState::Ready, in_doubt_since: Some(SENT_AT), .. });
        assert_matches!(failed, StepTask { state: TaskState::Failed(_), in_doubt_since: Some(SENT_AT), .. });
    }

    #[test]
    fn only_a_resume_resets_the_attempt_count() {
        let task = StepTask { state: TaskState::RetryAt(SENT_AT), failed_attempt_count: 2, ..StepTask::default() };
        assert_matches!(task.build_recovered_task(false, false), None);
        assert_matches!(
            task.build_recovered_task(false, true),
            Some(StepTask { state: TaskState::Ready, failed_attempt_count: 0, .. })
        );
    }

    #[test]
    fn rejection_of_a_changed_request_keeps_the_doubt() {
        let mut task = StepTask { in_doubt_since: Some(SENT_AT), request_hash: Some(1), ..StepTask::default() };
        for _ in 0..2 {
            task.record_request_hash(2);
            task.update_doubt(Cause::Rejected, SENT_AT + 1);
            assert_eq!(task.in_doubt_since, Some(SENT_AT));
        }
    }

    #[test]
    fn only_a_rejection_clears_a_doubt() {
        for cause in [Cause::Rejected, Cause::Unavailable, Cause::Unreachable, Cause::Denied, Cause::Unknown] {
            let mut task = StepTask { in_doubt_since: Some(SENT_AT), request_hash: Some(1), ..StepTask::default() };
            task.update_doubt(cause, SENT_AT + 1);
            assert_eq!(task.in_doubt_since, (cause != Cause::Rejected).then_some(SENT_AT), "{cause:?}");
        }
    }
}
