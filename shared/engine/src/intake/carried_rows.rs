//! Appends the failed rows of `last_run` to a source's rows, since a source that reads it will not list them again.

use std::collections::HashSet;
use std::sync::Arc;

use paceline_job::{ROW_ID_COLUMN, Row};

use super::segment_writer::SegmentWriter;
use crate::chain::Lease;
use crate::model::{Result, RowRef, RowStatus, RunRecord};
use crate::plan::Plan;
use crate::ports::RowBatch;
use crate::storage::{ResultReader, ResultRow, SegmentReader, Storage, keys};

/// Leaves out a row if the source has listed its key again or, with no key, its cells.
pub(super) async fn append_carried_rows(
    lease: &Lease<'_>,
    plan: &Plan,
    history: &Storage,
    writer: &mut SegmentWriter<'_>,
) -> Result<()> {
    let Some((run_id, _)) = lease.run.history.last_run else { return Ok(()) };
    let has_failed_rows =
        |run: &RunRecord| run.has_started_rows() && run.final_counts.is_none_or(|counts| counts.failed > 0);
    let Some(last_run) = history.find_run(run_id).await?.filter(has_failed_rows) else { return Ok(()) };
    let (earlier, listed) = (SegmentReader::open(history, &last_run).await?, writer.open_written_segments().await?);
    let globals = lease.run.build_neutral_globals(&Arc::default());
    let hash_row = |segments: &SegmentReader<'_>, row: &Row| match plan.schema.render_key(&globals, 0, row) {
        Ok(Some(key)) => keys::compute_short_hash([key]),
        _ => segments.hash_cells(row),
    };
    let is_failed = |_, status| status == RowStatus::Failed;
    let open_failed_rows = || ResultReader::new(&earlier, 0, last_run.rerun_index).with_filter(&is_failed);
    let (mut results, mut carried_hashes) = (open_failed_rows(), HashSet::new());
    while !results.is_exhausted() {
        carried_hashes.extend(results.read_batch().await?.iter().map(|failed| hash_row(&earlier, &failed.row)));
    }
    for segment_index in 0..listed.manifest.segments.len() {
        listed
            .read_segment(segment_index)
            .await?
            .for_each(|(_, row)| _ = carried_hashes.remove(&hash_row(&listed, &row)));
    }
    let mut results = open_failed_rows();
    while !results.is_exhausted() {
        let columns = earlier.manifest.columns.iter().cloned().chain([ROW_ID_COLUMN.to_owned()]).collect();
        let mut batch = RowBatch { columns, ..RowBatch::default() };
        for ResultRow { row_index, row, .. } in results.read_batch().await? {
            if carried_hashes.contains(&hash_row(&earlier, &row)) {
                let mut json = Vec::new();
                row.write_json_with_id(&mut json, RowRef { run_id, row_index });
                batch.rows.push_object(&json);
            }
        }
        writer.append_batch(batch).await?;
    }
    Ok(())
}
