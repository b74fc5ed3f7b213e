//! One invocation of the matcher chain.

use paceline_job::Problem;

use super::decide::decide_rows;
use super::fence::{REPEAT_HELP, cancel_replaced_run};
use super::indexing::{index_input_segment, index_run_segment};
use super::inherit::inherit_results;
use super::join::join_identity_range;
use super::matcher::{HistorySource, MatchStage, Matcher, MatcherState};
use super::run_list::list_runs;
use crate::chain::{Lease, SnapshotTimer};
use crate::model::{ChainOutcome, ChainProgress, Continuation, RepeatPolicy, Result};
use crate::plan::Plan;
use crate::storage::{SegmentReader, codec, keys};

pub(crate) async fn run_matcher(lease: &Lease<'_>, plan: &Plan, source: HistorySource<'_>) -> Result<()> {
    let (state, segments): (MatcherState, _) =
        futures::try_join!(lease.load_snapshot(), SegmentReader::open(lease.storage, &lease.run))?;
    let (entries, pairs, candidates) = Default::default();
    let mut matcher =
        Matcher { lease, plan, source, segments: &segments, state, entries, pairs, candidates, written_count: 0 };
    let (mut snapshot_timer, mut prior_run) = (SnapshotTimer::new(lease), None);
    loop {
        let awaited_run_id = match matcher.state.stage {
            MatchStage::ListRuns => list_runs(&mut matcher).await?,
            MatchStage::IndexRuns => index_run_segment(&mut matcher, &mut prior_run).await.map(|()| None)?,
            MatchStage::IndexInput => index_input_segment(&mut matcher).await.map(|()| None)?,
            MatchStage::Join => join_identity_range(&mut matcher).await.map(|()| None)?,
            MatchStage::Inherit => inherit_results(&mut matcher, &mut prior_run).await?,
            MatchStage::Decide => decide_rows(&mut matcher).await.map(|()| None)?,
            MatchStage::Finished => None,
        };
        matcher.state.progress_count += u64::from(awaited_run_id.is_none());
        let next = match awaited_run_id {
            Some(run_id) => Some(lease.wait_for_run(format!("run {run_id} of the same job to end or be paused"))),
            None if matcher.state.stage == MatchStage::Finished => {
                finish_matching(&matcher).await?;
                Some(Continuation::End(ChainOutcome::Finished))
            }
            None if lease.should_stop() => Some(Continuation::IMMEDIATE),
            None if snapshot_timer.is_due() => lease.has_run_changed().await.then_some(Continuation::IMMEDIATE),
            None => continue,
        };
        matcher.flush_buffers().await?;
        let snapshot = codec::encode_value(&matcher.state);
        let progress = ChainProgress::from_progress_count(matcher.state.progress_count);
        match next {
            Some(next) => return lease.save_and_release(snapshot, progress, next).await,
            None => snapshot_timer.save_snapshot(snapshot, progress).await?,
        }
    }
}

async fn finish_matching(matcher: &Matcher<'_>) -> Result<()> {
    let (lease, state, run) = (matcher.lease, &matcher.state, &matcher.lease.run);
    if matcher.source.is_read_only {
        return Ok(());
    }
    if let (Some((_, sender_id)), 1.., RepeatPolicy::Refuse) =
        (state.sender, state.counts.repeated, matcher.get_policy())
    {
        let (count, row_count) = (state.counts.repeated, matcher.segments.manifest.row_count);
        let name = run.input.get_name();
        let message = format!(
            "{count} of the {row_count} rows of {name} would repeat a request that run {sender_id} or an earlier one sent"
        );
        return Err(Problem::new(message).help(REPEAT_HELP).into());
    }
    cancel_replaced_run(lease, matcher.source).await?;
    if !state.input_files.is_empty() {
        let mut blob_keys = lease.storage.list_blobs(&keys::build_match_files_prefix(run.id, run.id)).await?;
        blob_keys.extend(lease.storage.list_blobs(&keys::build_candidates_prefix(run.id)).await?);
        matcher.save_state_and_delete_blobs(blob_keys).await?;
    }
    Ok(())
}
