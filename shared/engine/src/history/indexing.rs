//! Writes the index entries of the earlier runs' rows and of the input's, one segment at a time.

use super::identity::{IndexEntry, RowIdentifier, get_origin, join_words, split_word};
use super::index::build_index_key;
use super::matcher::{MatchStage, Matcher};
use super::prior_run::{PriorRun, count_paged_ok_rows, has_effect};
use crate::model::{Error, Result, RowResult, RowStatus, RunRecord};
use crate::status::create_missing_page_error;
use crate::storage::{ResultReader, ResultRow, keys};

pub(super) async fn index_run_segment<'a>(matcher: &mut Matcher<'a>, cached: &mut Option<PriorRun<'a>>) -> Result<()> {
    let (run_ordinal, start_index) = split_word(matcher.state.cursor);
    let Some(run_id) = matcher.state.find_run(run_ordinal).map(|run| run.id) else {
        *cached = None;
        save_index(matcher).await?;
        matcher.state.enter_stage(MatchStage::IndexInput);
        return Ok(());
    };
    if cached.as_ref().is_none_or(|prior| prior.run.id != run_id) {
        *cached = match matcher.source.storage.find_run(run_id).await?.filter(RunRecord::has_started_rows) {
            Some(run) => {
                if start_index == 0 {
                    matcher.state.unseen_ok_count = count_paged_ok_rows(matcher.source.storage, &run).await?;
                }
                Some(PriorRun::open(matcher.source, matcher.plan, run).await?)
            }
            None => None,
        };
    }
    let Some(prior) = cached.as_ref().filter(|prior| u64::from(start_index) < prior.segments.manifest.row_count) else {
        // The rows of a lost page must not be taken as unsent.
        if cached.is_some() && matcher.state.unseen_ok_count > 0 {
            return Err(create_missing_page_error(matcher.source.storage, run_id));
        }
        matcher.flush_buffers().await?;
        matcher.state.cursor = join_words(run_ordinal + 1, 0);
        return Ok(());
    };
    if start_index == 0 && !matcher.source.is_read_only {
        prior.write_unpaged_keyed_state(matcher.source).await?;
    }
    let (manifest, has_ended) = (&prior.segments.manifest, (run_ordinal as usize) < matcher.state.index.runs.len());
    let end_index = manifest.get_row_range(manifest.find_segment_index(start_index.into())).end;
    let identifier = RowIdentifier::new(matcher.plan, &matcher.lease.run, &prior.segments);
    let mut results = ResultReader::new(&prior.segments, start_index.into(), prior.run.rerun_index);
    while results.get_cursor() < end_index {
        for ResultRow { row_index, row, result } in prior.read_batch(&mut results).await? {
            let result = result.as_ref();
            matcher.state.unseen_ok_count -= i64::from(result.is_some_and(|result| result.status == RowStatus::Ok));
            let entry = (result.is_some() || !has_ended).then(|| identifier.identify_row(row_index, &row, result));
            let Some(entry) = entry.flatten() else { continue };
            let has_effect = result.is_some_and(|result| has_effect(matcher.plan, &prior.step_map, result));
            // Under `remember` only a key's last row matters, so its rows replace each other.
            let (has_result, remembers) =
                (result.is_some_and(|result| !is_held(result)), matcher.plan.job.settings.remember);
            let origin = if has_result && remembers { 0 } else { get_origin(&prior.run, row_index, result) };
            matcher.entries.push(IndexEntry { run_ordinal, origin, has_result, has_effect, ..entry }.encode());
        }
    }
    matcher.state.cursor = join_words(run_ordinal, end_index as u32);
    matcher.flush_buffers_if_full().await
}

/// Such a row must not hide the unfinished row that it follows.
fn is_held(result: &RowResult) -> bool {
    result.requests.is_empty()
        && result.lineage.as_ref().is_some_and(|lineage| lineage.min_state_version.is_some())
        && !result.failure.as_ref().is_some_and(|failure| failure.is_in_doubt())
}

pub(super) async fn save_index(matcher: &Matcher<'_>) -> Result<()> {
    let (lease, index) = (matcher.lease, &matcher.state.index);
    if matcher.source.is_read_only || index.runs.is_empty() {
        return Ok(());
    }
    // A cancelled run no longer has the job's lock.
    lease.verify_ownership().await?;
    (!lease.storage.get_run(lease.run.id).await?.is_terminal()).ok_or(Error::Fenced)?;
    index.save_index(lease.storage, &build_index_key(matcher.plan, &lease.run), lease.token).await
}

pub(super) async fn index_input_segment(matcher: &mut Matcher<'_>) -> Result<()> {
    let (segments, segment_index) = (matcher.segments, matcher.state.cursor as usize);
    if segment_index == segments.manifest.segments.len() {
        matcher.flush_buffers().await?;
        matcher.state.enter_stage(MatchStage::Join);
        return Ok(());
    }
    let identifier = RowIdentifier::new(matcher.plan, &matcher.lease.run, segments);
    let row_ids = segments.read_row_ids(segment_index).await?;
    for (row_index, row) in segments.read_segment(segment_index).await? {
        let link = row_ids.get(&row_index).and_then(|earlier| {
            let origin = join_words(matcher.state.find_ordinal(earlier.run_id)?, earlier.row_index as u32);
            // The identity only spreads these entries over the ranges of the join.
            let (identity, row_index) = (keys::compute_short_hash([row_index.to_le_bytes()]), row_index as u32);
            Some(IndexEntry { identity, row_index, origin, is_linked: true, ..IndexEntry::default() })
        });
        let identify = || matcher.pairs_by_identity().then(|| identifier.identify_row(row_index, &row, None))?;
        matcher.entries.extend(link.or_else(identify).map(IndexEntry::encode));
    }
    matcher.state.cursor += 1;
    matcher.flush_buffers_if_full().await
}
