//! Reads a finished run's statuses before a rerun.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::model::{Error, Output, Result, RowCounts, RowResult, RowStatus, RunId, RunRecord, SupersededRow};
use crate::plan::{Kinds, OutputSchema};
use crate::storage::{ResultReader, ResultRow, SegmentReader, Storage, keys};

/// The rows that did not succeed although a later row with their key sent a request and did, in input order.
///
/// They are listed by segment index, and each segment with a row that did not succeed has a list.
///
/// Fails if a result page is missing, since a rerun would then select rows by an older result.
pub(crate) async fn find_superseded_rows(
    storage: &Storage,
    kinds: &Kinds,
    run: &RunRecord,
) -> Result<BTreeMap<usize, Vec<SupersededRow>>> {
    let schema = OutputSchema::compile_from_job(&storage.load_job(run).await?, &run.vars, kinds)?;
    if !schema.has_key() && run.rerun_index == 0 {
        return Ok(BTreeMap::new());
    }
    let (segments, globals) = (SegmentReader::open(storage, run).await?, run.build_globals(&Arc::default()));
    let (mut results, mut counts) = (ResultReader::new(&segments, 0, run.rerun_index), RowCounts::default());
    let (mut unsuccessful, mut superseded) = (HashMap::<u64, Vec<u64>>::new(), BTreeMap::<_, Vec<_>>::new());
    let has_sent_request = |result: &RowResult| {
        let is_empty_for_each = |output: &Output| output.get_inline_json().is_some_and(|json| json == "[]");
        result.outputs.iter().any(|(index, output)| schema.may_have_effect(*index) && !is_empty_for_each(output))
    };
    while !results.is_exhausted() {
        let (ResultRow { row_index, row, result }, status) = results.read_next_row_status().await?;
        counts.add_rows(status, 1);
        let hash_key = || Some(keys::compute_short_hash([schema.render_key(&globals, row_index + 1, &row).ok()??]));
        match status {
            RowStatus::Failed | RowStatus::InDoubt => {
                superseded.entry(segments.manifest.find_segment_index(row_index)).or_default();
                hash_key().inspect(|key_hash| unsuccessful.entry(*key_hash).or_default().push(row_index));
            }
            RowStatus::Ok if !unsuccessful.is_empty() && result.as_ref().is_none_or(has_sent_request) => {
                for earlier_index in hash_key().and_then(|key_hash| unsuccessful.remove(&key_hash)).unwrap_or_default()
                {
                    let rows = superseded.entry(segments.manifest.find_segment_index(earlier_index)).or_default();
                    rows.push(SupersededRow { row_index: earlier_index, by_index: row_index });
                }
            }
            _ => {}
        }
    }
    check_final_counts(storage, run, counts)?;
    superseded.values_mut().for_each(|rows| rows.sort_by_key(|row: &SupersededRow| row.row_index));
    Ok(superseded)
}

/// Fails if the run has finished with other counts than `paged_counts`, which its result pages give.
pub(super) fn check_final_counts(storage: &Storage, run: &RunRecord, paged_counts: RowCounts) -> Result<()> {
    let is_consistent = run.final_counts.is_none_or(|counts| counts == paged_counts);
    is_consistent.ok_or_else(|| create_missing_page_error(storage, run.id))
}

pub(crate) fn create_missing_page_error(storage: &Storage, run_id: RunId) -> Error {
    Error::Corrupt(format!("a result page in {}/pages", storage.blobs.get_location(&keys::build_run_prefix(run_id))))
}
