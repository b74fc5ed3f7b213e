//! Progress, halted and done steps. Each execution is a row of its own, so it has every guarantee that a row has.

use paceline_job::spec::Every;
use paceline_job::{Row, Section};

use super::lane::Lane;
use crate::model::time::{Timestamp, to_nanos};
use crate::model::{ChainId, RerunKind, Result, RowContext, RowEvent, RowId, RowState, Summary};
use crate::status::StatusReader;

/// Opens the single row of a done or halted chain, unless an earlier invocation has.
pub(super) async fn open_done_or_halt_hook_row(lane: &mut Lane<'_>, status: StatusReader<'_>) -> Result<()> {
    let (run, rows) = (&lane.lease.run, lane.wal.get_rows());
    if rows.last_hook_result.is_some() || !rows.open_rows.is_empty() {
        return Ok(());
    }
    let (hook_number, mut state) = match lane.lease.token.chain {
        ChainId::HaltHooks { resume_count } => (u64::from(resume_count), RowState::default()),
        ChainId::DoneHooks { rerun_index: rerun_index @ 1.. } => {
            let previous =
                status.get_last_hook_result(run, ChainId::DoneHooks { rerun_index: rerun_index - 1 }).await?;
            if run.rerun_kind == Some(RerunKind::Rewrite) {
                lane.wal.set_last_hook_result(previous);
                return Ok(());
            }
            (0, previous.map_or_default(|result| lane.build_rerun_state(result, run.rerun_kind.as_ref())))
        }
        _ => (0, RowState::default()),
    };
    // A request that is resent must have the same body.
    if !state.is_in_doubt() {
        state.context = Some(build_summary_context(&status.get_summary(run).await?, Vec::new()));
    }
    lane.append_event(RowEvent::Opened(RowId::from_hook_number(hook_number), Some(Box::new(state))));
    Ok(())
}

/// Opens a row for the progress steps that are due by time or, at a chunk's end, by count. Returns whether it did.
///
/// The first lane reports for all lanes.
pub(super) fn open_progress_hook_row_if_due(lane: &mut Lane<'_>, status: StatusReader<'_>, is_chunk_end: bool) -> bool {
    let (plan, run, now) = (lane.plan, &lane.lease.run, lane.now);
    let (steps, chunk_count) = (plan.get_step_range(Section::Progress), lane.wal.get_counters().chunk_count as i64);
    let is_hook_open = lane.wal.get_rows().open_rows.keys().any(|row_id| row_id.is_hook());
    let is_first_lane = matches!(lane.lease.token.chain, ChainId::Lane { lane_index: 0, .. });
    if steps.is_empty() || is_hook_open || chunk_count == 0 || !is_first_lane {
        return false;
    }
    let (control, mut skipped_steps) = (lane.wal.get_control_mut(), Vec::new());
    control.progress_hook_marks.resize(steps.len(), 0);
    for (step_index, mark) in steps.clone().zip(&mut control.progress_hook_marks) {
        let last_run_at = run.updated_at.max(Timestamp::from_unix_nanos(*mark));
        match plan.job.steps[step_index].spec.every {
            Some(Every::Time(interval)) if now >= last_run_at + to_nanos(interval.0) => *mark = now.to_unix_nanos(),
            Some(Every::Chunks(interval)) if is_chunk_end && chunk_count >= *mark + i64::from(interval.get()) => {
                *mark = chunk_count
            }
            None if is_chunk_end && chunk_count > *mark => *mark = chunk_count,
            _ => skipped_steps.push(step_index as u16),
        }
    }
    if skipped_steps.len() == steps.len() {
        return false;
    }
    control.progress_hook_count += 1;
    let row_id = RowId::from_hook_number(control.progress_hook_count);
    let mut counters = lane.chunk.get_other_lanes_counters().clone();
    counters.merge_from(lane.wal.get_counters());
    let context = Some(build_summary_context(&status.summarize_counters(run, &counters), skipped_steps));
    lane.open_row(
        row_id,
        &Row::default(),
        Some(RowState { context, generation: run.rerun_index, ..RowState::default() }),
    );
    true
}

fn build_summary_context(summary: &Summary, skipped_steps: Vec<u16>) -> Box<RowContext> {
    let summary = serde_json::to_vec(summary).expect("a summary serializes").into();
    Box::new(RowContext::Summary { summary, skipped_steps })
}
