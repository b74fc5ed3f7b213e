//! The rows that no result page holds yet. The summary and the outputs both take their statuses from here.

use crate::model::{
    ChainId, ErrorDetail, Result, RowFailure, RowResult, RowState, RowStateMachine, RowStatus, RunRecord, RunState,
};
use crate::storage::Storage;
use crate::storage::wal::RecoveredLane;

/// Each result has its input index.
pub(super) struct UnpagedResults {
    /// These are in the lane's counters.
    pub closed: Vec<(u64, RowResult)>,
    pub open: Vec<(u64, RowResult)>,
}

/// A lane's rows after the last record of its log.
pub(crate) async fn load_lane_rows(storage: &Storage, run: &RunRecord, chain: ChainId) -> Result<RowStateMachine> {
    let replay = |record| async move { RecoveredLane::replay_log(storage, run, chain, &record).await };
    Ok(storage.read_chain_with_retry(run.id, chain, replay).await?.snapshot.rows)
}

pub(super) async fn load_unpaged_results(storage: &Storage, run: &RunRecord, chain: ChainId) -> Result<UnpagedResults> {
    let rows = load_lane_rows(storage, run, chain).await?;
    let open = rows.open_rows.into_iter().filter_map(|(row_id, row)| Some((row_id.get_input_index()?, *row)));
    let open = open.map(|(row_index, row)| (row_index, convert_open_row_to_result(row, run))).collect();
    Ok(UnpagedResults { closed: rows.closed_rows, open })
}

/// An open row is pending, unless the run is cancelled, in which case no worker will ever close it.
fn convert_open_row_to_result(mut row: RowState, run: &RunRecord) -> RowResult {
    if run.get_state() != RunState::Cancelled {
        return row.into_result(RowStatus::Pending);
    }
    let mut tasks = row.tasks.iter().chain(row.previous_failure.iter().flat_map(|failure| &failure.tasks));
    let may_have_had_effect = tasks.any(|task| task.in_doubt_since.is_some() || task.has_send_intent());
    let status = match row.get_failure_status() {
        Some(status) => status,
        None if may_have_had_effect => {
            let message = "the run was cancelled while this request may have been in flight";
            let detail = ErrorDetail::new("cancelled", message);
            row.failure = Some(Box::new(RowFailure { step_index: row.step_index, detail, tasks: Vec::new() }));
            RowStatus::InDoubt
        }
        None => RowStatus::Pending,
    };
    row.into_result(status)
}
