//! Advances a row through its steps until it has to wait for a request, or closes.

use bytes::Bytes;
use futures::FutureExt;
use paceline_job::spec::{RunOnError, StepOnError};
use paceline_job::{Section, Value, json};

use super::completion::Completion;
use super::inherited::{
    align_inherited_tasks, find_hold_reason, find_uncompared_step, keep_inherited_output, record_aligned_tasks,
};
use super::lane::Lane;
use super::reconcile::look_up_before_forced_resend;
use crate::model::{ChainId, ErrorDetail, Output, RowContext, RowEvent, RowId, RowStatus, StepTask, TaskId, TaskState};
use crate::plan::{StepEvaluation, compute_keyed_state_update, sanitize_error};
use crate::step::Computed;
use crate::storage::keyed_state::load_keyed_state;

/// What a row does after a step.
enum StepFlow {
    Next,
    Skip,
    Wait,
    /// Fails the row whatever the step's `on_error` says.
    Fail(ErrorDetail),
}

pub(super) fn advance_row(lane: &mut Lane<'_>, row_id: RowId) {
    if !load_keyed_state_if_missing(lane, row_id) {
        return;
    }
    let state = lane.get_row_state(row_id);
    let section = match (row_id.is_hook(), lane.lease.token.chain) {
        (true, ChainId::DoneHooks { .. }) => Section::Done,
        (true, ChainId::HaltHooks { .. }) => Section::Halted,
        (true, _) => Section::Progress,
        (false, _) if state.failure.is_some() => Section::Failed,
        (false, _) => Section::Steps,
    };
    let steps = lane.plan.get_step_range(section);
    let first_index = steps.start.max(state.step_index.into());
    if let (Some(message), Section::Steps) = (lane.rows.get_parse_error(row_id), section) {
        return fail_row(lane, row_id, first_index, ErrorDetail::new(ErrorDetail::BAD_ROW_KIND, message));
    }
    for step_index in first_index..steps.end {
        match run_step(lane, row_id, step_index) {
            Ok(StepFlow::Next) => {}
            Ok(StepFlow::Wait) => return,
            Ok(StepFlow::Skip) => return close_row(lane, row_id, RowStatus::Skipped),
            Err(detail) if continues_after_error(lane, row_id, step_index) => {
                let output = build_error_output(lane, detail);
                record_output(lane, row_id, RowEvent::OutputRecorded { row_id, step_index: step_index as u16, output });
            }
            Ok(StepFlow::Fail(detail)) | Err(detail) => return fail_row(lane, row_id, step_index, detail),
        }
    }
    close_row(lane, row_id, RowStatus::Ok);
}

/// Returns false if the row has to wait while its `previous` is loaded.
fn load_keyed_state_if_missing(lane: &mut Lane<'_>, row_id: RowId) -> bool {
    if !lane.plan.job.settings.remember || lane.get_row_state(row_id).context.is_some() {
        return true;
    }
    let Some(key) = lane.rows.get_key(row_id) else { return true };
    if let Some(context) = lane.keyed_state.find_unwritten_state(key) {
        lane.append_event(RowEvent::ContextLoaded(row_id, Box::new(context)));
        return true;
    }
    let lookup = load_keyed_state(lane.lease.storage, &lane.plan.job.name, key.to_owned());
    lane.lookup_count += 1;
    lane.start_operation(lookup.map(move |context| Completion::KeyedStateLoaded(row_id, context)));
    false
}

fn run_step(lane: &mut Lane<'_>, row_id: RowId, step_index: usize) -> Result<StepFlow, ErrorDetail> {
    let state = &lane.wal.get_rows().open_rows[&row_id];
    let is_entered = !state.tasks.is_empty();
    if is_entered && !lane.rows.has_incomplete_tasks(row_id) && state.tasks.iter().all(StepTask::is_complete) {
        return complete_step(lane, row_id, step_index).map(|()| StepFlow::Next);
    }
    if !is_entered && should_skip_step_for_row(lane, row_id, step_index) {
        return Ok(StepFlow::Next);
    }
    if let Some((output_index, output)) = lane.rows.find_unloaded_output(row_id, state, step_index) {
        let (blobs, output) = (lane.response_blobs.clone(), output.clone());
        lane.lookup_count += 1;
        lane.start_operation(async move {
            Completion::OutputLoaded(row_id, output_index, blobs.load_output(&output).await)
        });
        return Ok(StepFlow::Wait);
    }
    let scope = lane.rows.get_scope(row_id, state, step_index);
    // A corrected `when` may exclude a row until one of its requests can have had an effect.
    let checks_condition = state.tasks.iter().all(StepTask::is_unsent);
    let has_lineage = state.lineage.is_some();
    if has_lineage && keep_inherited_output(lane, row_id, step_index, &scope) {
        return Ok(StepFlow::Next);
    }
    let output = match lane.plan.steps[step_index].evaluate_row(&scope, checks_condition)? {
        StepEvaluation::Computed(Computed::Skip) => return Ok(StepFlow::Skip),
        StepEvaluation::Computed(Computed::Pass) => {
            if is_entered {
                lane.append_event(RowEvent::StepEntered { row_id, step_index: step_index as u16, task_count: 0 });
            }
            return Ok(StepFlow::Next);
        }
        StepEvaluation::Computed(Computed::Output(output)) => lane.plan.secrets.seal_json(output),
        StepEvaluation::Send { items: Some(items) } if items.is_empty() && !is_entered => "[]".into(),
        StepEvaluation::Send { items } => {
            if !is_entered {
                if let Some(message) =
                    lane.rows.find_key_error(row_id).filter(|_| lane.plan.steps[step_index].section == Section::Steps)
                {
                    return Ok(StepFlow::Fail(ErrorDetail::from_template_error(message)));
                }
                if let Some(detail) =
                    find_hold_reason(lane, row_id).filter(|_| lane.plan.steps[step_index].section == Section::Steps)
                {
                    return Ok(StepFlow::Fail(detail));
                }
                let task_count = items.as_ref().map_or(1, Vec::len) as u32;
                let inherited = has_lineage.then(|| align_inherited_tasks(lane, row_id, step_index, &scope)).flatten();
                lane.append_event(RowEvent::StepEntered { row_id, step_index: step_index as u16, task_count });
                inherited.into_iter().for_each(|tasks| record_aligned_tasks(lane, row_id, step_index, tasks));
            }
            enqueue_tasks(lane, row_id, step_index, items);
            return Ok(StepFlow::Wait);
        }
    };
    record_output(lane, row_id, RowEvent::OutputRecorded { row_id, step_index: step_index as u16, output });
    Ok(StepFlow::Next)
}

fn enqueue_tasks(lane: &mut Lane<'_>, row_id: RowId, step_index: usize, for_each_items: Option<Vec<Value>>) {
    let (task_count, can_reconcile) =
        (lane.get_row_state(row_id).tasks.len(), lane.plan.get_effect(step_index).reconcile.is_some());
    lane.rows.set_step_tasks(row_id, task_count, for_each_items);
    for task_id in (0..task_count as u32).map(|element_index| TaskId { row_id, element_index }) {
        if can_reconcile {
            look_up_before_forced_resend(lane, step_index, task_id);
        }
        lane.enqueue_task(task_id);
    }
}

/// Whether the step is a hook that is not due, or an effect that happened before this rerun.
///
/// Steps that only compute are evaluated again, because the job may have been corrected.
fn should_skip_step_for_row(lane: &Lane<'_>, row_id: RowId, step_index: usize) -> bool {
    let (state, step) = (lane.get_row_state(row_id), &lane.plan.steps[step_index]);
    if let Some(RowContext::Summary { skipped_steps, .. }) = state.context.as_deref()
        && skipped_steps.contains(&(step_index as u16))
    {
        return true;
    }
    if state.lineage.is_some() && find_uncompared_step(lane, row_id, step_index).is_some() {
        return false;
    }
    // In the first pass, a `previous_failure` is inherited, and the job may have new steps before it.
    let failed_at_later_step = step.section == Section::Steps
        && state.generation > 0
        && state.previous_failure.as_ref().is_some_and(|failure| usize::from(failure.step_index) > step_index);
    step.get_effect().is_some()
        && (failed_at_later_step || state.outputs.iter().any(|(index, _)| usize::from(*index) == step_index))
}

/// Ends a step whose tasks are all complete.
fn complete_step(lane: &mut Lane<'_>, row_id: RowId, step_index: usize) -> Result<(), ErrorDetail> {
    let is_for_each = lane.plan.steps[step_index].for_each.is_some();
    let mut failed_tasks = Vec::new();
    for (task, element_index) in lane.get_row_state(row_id).tasks.iter().zip(0..) {
        if let TaskState::Failed(detail) = &task.state {
            failed_tasks.push((task.in_doubt_since.is_none(), element_index, ErrorDetail::clone(detail)));
        }
    }
    // A task in doubt sorts first, so that its error is the one reported.
    failed_tasks.sort_by_key(|(is_certain, ..)| *is_certain);
    for (_, element_index, mut detail) in failed_tasks {
        if !continues_after_error(lane, row_id, step_index) {
            if is_for_each {
                detail.message = format!("element {}: {}", element_index + 1, detail.message);
            }
            return Err(detail);
        }
        lane.update_task(
            TaskId { row_id, element_index },
            TaskState::Succeeded(Output::Json(build_error_output(lane, detail))),
            |_| {},
        );
    }
    record_output(lane, row_id, RowEvent::StepCompleted { row_id, is_for_each });
    Ok(())
}

/// A row never continues past a task in doubt.
fn continues_after_error(lane: &Lane<'_>, row_id: RowId, step_index: usize) -> bool {
    lane.plan.steps[step_index].on_error == StepOnError::Continue
        && lane.get_row_state(row_id).tasks.iter().all(|task| task.in_doubt_since.is_none())
}

/// The output of a failed step that the row continues from: the response, with the field `error` added.
fn build_error_output(lane: &Lane<'_>, mut detail: ErrorDetail) -> Bytes {
    sanitize_error(&mut detail, &lane.plan.secrets);
    let mut output = vec![b'{'];
    // This fails only for a response that is not an object, which has no fields to keep.
    let _ = json::for_each_field(&lane.plan.secrets.restore_json(detail.output.unwrap_or_default()), |key, value| {
        if key != "error" {
            json::write_key(&mut output, &key);
            output.extend_from_slice(value.as_bytes());
        }
    });
    json::write_key(&mut output, "error");
    json::write_str(&mut output, &detail.message);
    output.push(b'}');
    lane.plan.secrets.seal_json(output.into())
}

/// Appends `event`, which adds a step's output to the row.
fn record_output(lane: &mut Lane<'_>, row_id: RowId, event: RowEvent) {
    lane.append_event(event);
    let output_size = lane.get_row_state(row_id).outputs.last().map_or(0, |(_, output)| output.estimate_size());
    lane.rows.clear_step_cache(row_id, output_size);
}

fn fail_row(lane: &mut Lane<'_>, row_id: RowId, step_index: usize, mut detail: ErrorDetail) {
    sanitize_error(&mut detail, &lane.plan.secrets);
    let (section, step_name) = (lane.plan.steps[step_index].section, lane.plan.schema.get_step_name(step_index));
    tracing::warn!(row = row_id.get_row_number(), step = &**step_name, kind = detail.kind, "failed");
    if section == Section::Steps {
        count_row_failure(lane, row_id, step_index, &detail);
    } else {
        lane.wal.get_counters_mut().hook_failure_count += 1;
    }
    let step_index = step_index as u16;
    lane.append_event(match section {
        // The row keeps the failure that triggered its failed steps.
        Section::Failed => RowEvent::OutputRecorded { row_id, step_index, output: build_error_output(lane, detail) },
        _ => RowEvent::StepFailed { row_id, step_index, detail: Box::new(detail) },
    });
    if section == Section::Steps {
        lane.rows.clear_step_cache(row_id, 0);
        lane.rows.mark_runnable(row_id);
    } else {
        close_row(lane, row_id, RowStatus::Failed);
    }
}

/// Halts the run if `on_error` or `max_failures` requires it.
fn count_row_failure(lane: &mut Lane<'_>, row_id: RowId, step_index: usize, detail: &ErrorDetail) {
    let (plan, run, message) = (lane.plan, &lane.lease.run, &detail.message);
    lane.wal.get_counters_mut().failure_count += u64::from(detail.kind != ErrorDetail::CRASH_KIND);
    let failure_count = lane.chunk.get_other_lanes_counters().failure_count + lane.wal.get_counters().failure_count;
    let max_count =
        plan.job.settings.max_failures.map_or(u64::MAX, |max| max.get_max_count(run.row_count.unwrap_or(0)));
    if plan.steps[step_index].on_error == StepOnError::Stop || plan.job.settings.on_error == RunOnError::Stop {
        let (row_number, step_name) = (row_id.get_row_number().unwrap_or(0), plan.schema.get_step_name(step_index));
        lane.halt_run(format!("row {row_number} failed at {step_name} and `on_error` is \"stop\": {message}"));
    } else if failure_count.saturating_sub(run.failure_baseline) > max_count {
        lane.halt_run(format!(
            "more rows have failed than the {max_count} that `max_failures` allows; the last: {message}"
        ));
    }
}

/// `default_status` applies unless the row has failed.
fn close_row(lane: &mut Lane<'_>, row_id: RowId, default_status: RowStatus) {
    let state = lane.get_row_state(row_id);
    let status = state.get_failure_status().unwrap_or(default_status);
    if !row_id.is_hook() {
        let error_kind = state.failure.as_ref().map(|failure| lane.plan.schema.format_error_kind(failure));
        let counters = lane.wal.get_counters_mut();
        counters.rows.add_rows(status, 1);
        error_kind.inspect(|kind| counters.add_errors(kind, 1));
    }
    if status != RowStatus::InDoubt {
        lane.record_progress();
    }
    lane.append_event(RowEvent::Closed(row_id, status));
    if let Some((_, result)) = lane.wal.get_rows().closed_rows.last().filter(|_| !row_id.is_hook())
        && let Some(update) = compute_keyed_state_update(&lane.plan.schema, result)
    {
        lane.keyed_state.insert_update(update);
    }
    lane.rows.release_row(row_id);
}
