//! Continues a row from what an earlier run sent, and closes the rows that a later run has taken over.

use paceline_job::Scope;

use super::lane::Lane;
use crate::model::{
    Comparison, ErrorDetail, Fingerprints, InheritedStep, Reconciliation, RowContext, RowEvent, RowId, RowStatus,
    StepTask, TaskId, TaskState,
};
use crate::plan::compute_fingerprints;

/// What an earlier run sent at this step, until the row has compared its own requests with that.
pub(super) fn find_uncompared_step<'l>(
    lane: &'l Lane<'_>,
    row_id: RowId,
    step_index: usize,
) -> Option<&'l InheritedStep> {
    lane.get_row_state(row_id).lineage.as_ref()?.find_step(step_index).filter(|step| step.comparison.is_none())
}

/// `scope` is the step's. Its `when` is evaluated with the real `run` values.
fn compute_present_fingerprints(lane: &Lane<'_>, step_index: usize, scope: &Scope) -> Option<Fingerprints> {
    let step = &lane.plan.steps[step_index];
    if !step.when.as_ref().map_or(Ok(true), |when| when.is_true(scope)).ok()? {
        return Some(Fingerprints::new());
    }
    match lane.plan.uses_run_values {
        true => compute_fingerprints(
            step,
            &scope.with_globals(lane.lease.run.build_neutral_globals(&lane.plan.secrets), 0),
            false,
        ),
        false => compute_fingerprints(step, scope, false),
    }
}

/// Returns whether the row keeps an earlier run's output, and so must not send the step.
pub(super) fn keep_inherited_output(lane: &mut Lane<'_>, row_id: RowId, step_index: usize, scope: &Scope) -> bool {
    let has_output = || lane.get_row_state(row_id).outputs.iter().any(|(index, _)| usize::from(*index) == step_index);
    let Some(inherited) = find_uncompared_step(lane, row_id, step_index).filter(|_| has_output()) else { return false };
    let present = compute_present_fingerprints(lane, step_index, scope);
    let comparison = inherited.compare_requests(present.as_ref(), lane.plan.get_effect(step_index).is_repeatable);
    lane.append_event(RowEvent::RequestsCompared { row_id, step_index: step_index as u16, comparison });
    comparison != Comparison::Outdated
}

/// The tasks of a step that an earlier run left partly sent or in doubt, in the order of the present requests.
pub(super) fn align_inherited_tasks(
    lane: &Lane<'_>,
    row_id: RowId,
    step_index: usize,
    scope: &Scope,
) -> Option<Vec<StepTask>> {
    let (state, effect) = (lane.get_row_state(row_id), lane.plan.get_effect(step_index));
    let inherited = find_uncompared_step(lane, row_id, step_index).filter(|_| state.generation == 0)?;
    let earlier_tasks = &state.previous_failure.as_ref()?.tasks;
    let present = compute_present_fingerprints(lane, step_index, scope)?;
    let build_task = |(earlier_index, fingerprint): (Option<usize>, &u64)| {
        let Some(task) = earlier_index.and_then(|index| earlier_tasks.get(index)) else { return StepTask::default() };
        // The lookup for another request, or with other `run` values, would miss the effect.
        let is_identical = earlier_index.and_then(|index| inherited.fingerprints.get(index)) == Some(fingerprint);
        match (&task.state, &effect.reconcile) {
            (TaskState::Failed(_), _) if effect.is_repeatable => StepTask::default(),
            (TaskState::Failed(detail), Some(reconcile)) if is_identical && !lane.plan.uses_run_values => {
                let (due_at, detail) = (task.sent_at + reconcile.delay, *detail.clone());
                let lookup = Reconciliation { due_at, failed_attempt_count: 0, detail };
                StepTask { state: TaskState::Reconciling(Box::new(lookup)), ..task.clone() }
            }
            _ => task.clone(),
        }
    };
    Some(inherited.align_elements(&present, !effect.is_repeatable).into_iter().zip(&present).map(build_task).collect())
}

/// The row must have entered the step.
pub(super) fn record_aligned_tasks(lane: &mut Lane<'_>, row_id: RowId, step_index: usize, tasks: Vec<StepTask>) {
    for (task, element_index) in tasks.into_iter().zip(0..) {
        lane.append_event(RowEvent::TaskUpdated(TaskId { row_id, element_index }, task));
    }
    // The fingerprints of a list no longer correspond to its tasks.
    if lane.plan.steps[step_index].for_each.is_some() {
        let (step_index, comparison) = (step_index as u16, Comparison::Outdated);
        lane.append_event(RowEvent::RequestsCompared { row_id, step_index, comparison });
    }
}

/// Why the row must not send yet, if it follows a row with its key that has not succeeded.
pub(super) fn find_hold_reason(lane: &Lane<'_>, row_id: RowId) -> Option<ErrorDetail> {
    let state = lane.get_row_state(row_id);
    let min_version = state.lineage.as_ref()?.min_state_version?;
    let message = "an earlier row with its key is in doubt or partly sent, so resolve that and retry this one";
    matches!(state.context.as_deref(), Some(RowContext::KeyedState { version, .. }) if *version < min_version)
        .then(|| ErrorDetail::new(ErrorDetail::HELD_KIND, message))
}

/// The row must be open, and not active.
pub(super) fn skip_taken_row(lane: &mut Lane<'_>, row_id: RowId) {
    lane.wal.get_counters_mut().rows.add_rows(RowStatus::Skipped, 1);
    lane.append_event(RowEvent::Closed(row_id, RowStatus::Skipped));
    lane.record_progress();
}
