//! Admission control: opens only as many rows as keep the steps busy.

use std::collections::BTreeSet;

use futures::future::try_join;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use paceline_job::{Row, Section};

use super::completion::Completion;
use super::inherited::skip_taken_row;
use super::lane::Lane;
use super::task_queue::TaskQueue;
use crate::model::{Result, RowEvent, RowId, StepTask, reopen_superseded_row};
use crate::storage::load_takeovers;

/// These bound a lane's memory, however many rows wait.
const MAX_OPEN_ROWS: usize = 10_000;
const MAX_OPEN_BYTES: usize = 12 << 20;
const MAX_LOOKUPS: usize = 128;
const MAX_PARALLEL_SEGMENT_READS: usize = 8;

/// Activates the rows that the previous chunk left open.
pub(super) async fn restore_open_rows(lane: &mut Lane<'_>) -> Result<()> {
    if let Some(partition) = lane.prefetcher.get_partition() {
        let open_indexes = lane.wal.get_rows().list_open_indexes();
        let segment_indexes: BTreeSet<usize> =
            open_indexes.map(|index| partition.segments.manifest.find_segment_index(index)).collect();
        let storage = lane.lease.storage;
        let read_segment = |index| try_join(partition.read_rows(index), load_takeovers(storage, partition.run, index));
        let mut reads = stream::iter(segment_indexes).map(read_segment).buffered(MAX_PARALLEL_SEGMENT_READS);
        while let Some((rows, takeovers)) = reads.try_next().await? {
            for (row_index, row) in rows {
                let row_id = RowId::from_input_index(row_index);
                let Some(state) = lane.wal.get_rows().open_rows.get(&row_id) else { continue };
                if takeovers.contains_key(&row_index) {
                    skip_taken_row(lane, row_id);
                    continue;
                }
                // A waiting row must not count towards `chunk.size`, or waiting rows alone could fill every chunk.
                if !state.tasks.iter().any(StepTask::is_delayed) {
                    lane.chunk.count_started_row();
                }
                lane.activate_row(row_id, &row);
            }
        }
    }
    let hook_ids: Vec<RowId> =
        lane.wal.get_rows().open_rows.keys().copied().filter(|row_id| row_id.is_hook()).collect();
    hook_ids.into_iter().for_each(|row_id| lane.activate_row(row_id, &Row::default()));
    Ok(())
}

/// Returns whether a row was opened.
pub(super) fn admit_next_row(lane: &mut Lane<'_>) -> bool {
    if !has_open_row_capacity(lane) || has_task_backlog(lane) || lane.wal.has_backpressure() || !lane.may_start_rows() {
        return false;
    }
    let Some(pending) = lane.prefetcher.pop_row() else { return false };
    let state = pending.previous_result.map(|result| {
        let counters = lane.wal.get_counters_mut();
        counters.rows.add_rows(result.status, -1);
        if let Some(failure) = &result.failure {
            counters.add_errors(&lane.plan.schema.format_error_kind(failure), -1);
        }
        match pending.superseded_by {
            Some(successor) => reopen_superseded_row(result, successor),
            None => {
                lane.build_rerun_state(result, pending.resolution.as_deref().or(lane.lease.run.rerun_kind.as_ref()))
            }
        }
    });
    let row_id = RowId::from_input_index(pending.row_index);
    if pending.superseded_by.is_some() && lane.lease.run.rerun_kind.is_none() {
        lane.append_event(RowEvent::Opened(row_id, state.map(Box::new)));
        skip_taken_row(lane, row_id);
        return true;
    }
    lane.chunk.count_started_row();
    lane.open_row(row_id, &pending.row, state);
    true
}

/// Whether more rows will be opened without any having to close first.
pub(super) fn can_admit_more_rows(lane: &Lane<'_>) -> bool {
    has_open_row_capacity(lane) && lane.may_start_rows() && lane.prefetcher.can_supply_rows(lane.wal.get_rows())
}

pub(super) fn prefetch_rows(lane: &mut Lane<'_>) {
    let required_count = lane.chunk.get_remaining_row_count().max(is_collecting_batch_members(lane).into());
    if lane.prefetcher.needs_rows(required_count)
        && lane.may_start_rows()
        && let Some(load) = lane.prefetcher.start_loading(lane.wal.get_rows(), lane.rows.get_globals())
    {
        lane.start_operation(load.map(Completion::RowsLoaded));
    }
}

fn has_open_row_capacity(lane: &Lane<'_>) -> bool {
    let (open_count, max_streak) = (lane.rows.get_active_count(), lane.plan.job.settings.max_streak as usize);
    // While a step only fails, a few rows are enough to reach `max_streak`.
    let is_probing = max_streak > 0
        && open_count >= max_streak
        && lane.queues.list_steps().iter().any(|step| step.failed_attempt_count >= max_streak);
    let is_full = is_probing
        || lane.chunk.is_serial_mode() && open_count > 0
        || lane.rows.get_active_bytes() >= MAX_OPEN_BYTES
        || lane.chunk.get_remaining_row_count() == 0;
    open_count < MAX_OPEN_ROWS.max(3 * lane.get_base_concurrency()) && (!is_full || is_collecting_batch_members(lane))
}

/// A batch in doubt must be resent whole, so the chunk admits rows until it has all the members.
fn is_collecting_batch_members(lane: &Lane<'_>) -> bool {
    lane.queues.list_queues().any(TaskQueue::is_collecting_batch_members)
}

fn has_task_backlog(lane: &Lane<'_>) -> bool {
    let has_long_queue = |step_index: usize| {
        let effect = lane.plan.steps[step_index].get_effect();
        effect.is_some_and(|effect| {
            lane.queues.count_backlog(step_index) >= effect.max_batch_rows + lane.get_base_concurrency()
        })
    };
    lane.lookup_count >= MAX_LOOKUPS
        || lane.plan.get_step_range(Section::Steps).chain(lane.plan.get_step_range(Section::Failed)).any(has_long_queue)
}
