//! Which closed rows a rerun opens again, and in what state.

use serde::{Deserialize, Serialize};

use super::ids::RunId;
use super::outcome::ErrorDetail;
use super::output::Output;
use super::row::{RowContext, RowResult, RowState, RowStatus, TaskState};
use super::run::{RerunKind, RunRecord};

/// A row whose values are older than those of a row with the same key that has succeeded.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SupersededRow {
    pub row_index: u64,
    pub by_index: u64,
}

/// Why a row must not be sent any more.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Successor {
    /// The input index of a later row with its key that has succeeded.
    Row(u64),
    /// A later run has taken the row over.
    Run(RunId),
}

pub(crate) fn is_selected_for_rerun(kind: &RerunKind, row_number: u64, status: RowStatus) -> bool {
    match (kind, status) {
        (RerunKind::Retry { .. }, RowStatus::Failed) => true,
        (RerunKind::Retry { in_doubt }, RowStatus::InDoubt) => *in_doubt,
        (RerunKind::Settle { rows, .. }, RowStatus::InDoubt) => rows.is_empty() || rows.contains(&row_number),
        (RerunKind::Resolve { .. }, RowStatus::InDoubt) => true,
        _ => false,
    }
}

/// The state in which a row or the done hook starts a rerun. It keeps every output except those of steps that `repeat`.
pub(crate) fn reopen_row(
    run: &RunRecord,
    kind: Option<&RerunKind>,
    result: RowResult,
    repeats: impl Fn(usize) -> bool,
) -> RowState {
    let RowResult { mut outputs, failure, previous_failure, mut context, requests, lineage, .. } = result;
    outputs.retain(|(step_index, _)| !repeats(usize::from(*step_index)));
    // If the row failed again before it reached the step of `previous_failure`, that step's tasks still apply.
    let mut previous_failure = previous_failure.or(failure);
    // Other rows may have changed the keyed state since. A partly executed step must still render as it did.
    let is_partly_executed =
        previous_failure.as_ref().is_some_and(|failure| failure.is_in_doubt() || failure.has_succeeded_tasks());
    if !is_partly_executed && matches!(context.as_deref(), Some(RowContext::KeyedState { .. })) {
        (context, previous_failure) = (None, None);
    }
    let is_hook = matches!(context.as_deref(), Some(RowContext::Summary { .. }));
    let tasks = previous_failure.iter_mut().flat_map(|failure| &mut failure.tasks);
    for task in tasks.filter(|task| matches!(task.state, TaskState::Failed(_))) {
        (task.failed_attempt_count, task.is_resend_forced, task.has_service_error) = (0, false, false);
        (task.throttle_count, task.isolated_throttle_count) = (0, 0);
        match (kind, task.in_doubt_since) {
            (Some(RerunKind::Retry { .. }), None) => {
                (task.state, task.generation, task.batch) = (TaskState::Ready, run.rerun_index, None);
            }
            (Some(RerunKind::Retry { in_doubt: true }), Some(_)) => {
                (task.state, task.in_doubt_since, task.is_resend_forced) =
                    (TaskState::Ready, Some(run.updated_at), true);
            }
            (Some(RerunKind::Settle { rows, output }), Some(_)) if rows.is_empty() || !is_hook => {
                let output = output.clone().unwrap_or(r#"{"settled":true}"#.into());
                (task.state, task.in_doubt_since) = (TaskState::Succeeded(Output::Json(output.into())), None);
            }
            _ => {}
        }
    }
    RowState {
        outputs,
        previous_failure,
        context,
        requests,
        lineage,
        generation: run.rerun_index,
        ..RowState::default()
    }
}

/// The state in which a superseded row starts a rerun: it has failed again, with nothing sent.
pub(crate) fn reopen_superseded_row(result: RowResult, successor: Successor) -> RowState {
    let RowResult { outputs, mut failure, previous_failure, context, requests, lineage, .. } = result;
    if let Some(failure) = failure.as_mut().filter(|failure| failure.detail.kind != ErrorDetail::SUPERSEDED_KIND) {
        let reason = match successor {
            Successor::Row(row_index) => format!("row {} has the same key and succeeded", row_index + 1),
            Successor::Run(run_id) => format!("run {run_id} has taken this row over"),
        };
        let detail = &mut failure.detail;
        detail.kind = ErrorDetail::SUPERSEDED_KIND.into();
        detail.message = format!("not sent again, because {reason}; the error was: {}", detail.message);
    }
    RowState { outputs, failure, previous_failure, context, requests, lineage, ..RowState::default() }
}
