//! Moves large responses from rows to blobs, so that state and memory grow only with the data.

use bytes::Bytes;
use futures::FutureExt;

use super::completion::{Completion, SpilledResponses};
use super::lane::Lane;
use crate::executor::AttemptResult;
use crate::model::{Output, RowId, TaskId, TaskState};
use crate::step::Outcome;
use crate::storage::ResponseBlobs;

/// A batch's response is copied to each row if it is this small, or if the copies together are.
const MAX_COPIED_BYTES: usize = 1024;
const MAX_TOTAL_COPIED_BYTES: usize = 32 * 1024;
const MAX_INLINE_FOR_EACH_BYTES: usize = 1 << 20;

pub(super) fn is_too_large_to_copy(response: &[u8], task_count: usize) -> bool {
    response.len() > MAX_COPIED_BYTES && response.len() * (task_count - 1) > MAX_TOTAL_COPIED_BYTES
}

/// Keyed state outlives the run and its blobs, so a job with `remember` keeps every output inline.
pub(super) fn may_spill_responses(lane: &Lane<'_>) -> bool {
    lane.has_input_rows() && !lane.plan.job.settings.remember
}

/// Returns the id of the blob that holds a batch's response. If the write fails, each row gets a copy instead.
pub(super) async fn spill_batch_response(
    blobs: &ResponseBlobs<'_>,
    result: &AttemptResult,
    task_count: usize,
) -> Option<u64> {
    match &result.response.as_ref()?.outcome {
        Outcome::Landed(json) if is_too_large_to_copy(json, task_count) => {
            blobs.write_blob(std::slice::from_ref(json)).await.ok()
        }
        _ => None,
    }
}

/// Counts the output of a `for_each` element, and starts a spill once the row holds enough of them.
pub(super) fn spill_for_each_outputs_if_large(lane: &mut Lane<'_>, row_id: RowId, output_size: usize) {
    if !lane.rows.add_output_size_and_begin_spill(row_id, output_size, MAX_INLINE_FOR_EACH_BYTES)
        || !may_spill_responses(lane)
    {
        return;
    }
    let state = lane.get_row_state(row_id);
    let inline_outputs = state.tasks.iter().zip(0..).filter_map(|(task, element_index)| match &task.state {
        TaskState::Succeeded(Output::Json(json)) => Some((element_index, json.clone())),
        _ => None,
    });
    let (element_indexes, outputs): (Vec<u32>, Vec<Bytes>) = inline_outputs.unzip();
    let (blobs, step_index) = (lane.response_blobs.clone(), state.step_index);
    let write = async move { blobs.write_blob(&outputs).await };
    lane.start_operation(write.map(move |blob_id| {
        Completion::ResponsesSpilled(blob_id.map(|blob_id| SpilledResponses {
            row_id,
            step_index,
            element_indexes,
            blob_id,
        }))
    }));
}

/// Replaces the outputs with references, unless the row has left that step.
pub(super) fn complete_spill(lane: &mut Lane<'_>, spilled: SpilledResponses) {
    let SpilledResponses { row_id, step_index, element_indexes, blob_id } = spilled;
    let Some(state) = lane.wal.get_rows().open_rows.get(&row_id) else { return };
    if state.step_index == step_index && !state.tasks.is_empty() {
        for (element_index, index) in element_indexes.into_iter().zip(0..) {
            let state = TaskState::Succeeded(Output::Spilled { blob_id, index });
            lane.update_task(TaskId { row_id, element_index }, state, |_| {});
        }
    }
    lane.rows.end_spill(row_id);
}
