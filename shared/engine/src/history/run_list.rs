//! Selects the earlier runs with which a run is compared, and those of them that the index lacks.

use std::collections::HashSet;

use super::fence::lock_job_or_get_owner;
use super::identity::join_words;
use super::index::{IndexedRun, JobIndex, build_index_key};
use super::matcher::{MatchStage, Matcher, MatcherState};
use super::memory_owner::check_memory_owner;
use crate::model::{Result, RunId, RunRecord};
use crate::plan::Plan;

/// Returns the run to wait for, if any.
pub(super) async fn list_runs(matcher: &mut Matcher<'_>) -> Result<Option<RunId>> {
    let (lease, plan, source, run) = (matcher.lease, matcher.plan, matcher.source, &matcher.lease.run);
    if !matcher.pairs_by_identity() && matcher.segments.manifest.row_id_segments.is_empty() {
        matcher.state.enter_stage(MatchStage::Finished);
        return Ok(None);
    }
    if !source.is_read_only
        && let Some(owner_id) = lock_job_or_get_owner(lease, source).await?
    {
        return Ok(Some(owner_id));
    }
    let mut runs = source.storage.list_runs().await?;
    runs.retain(|other| other.id != run.id && other.has_started_rows() && is_compared_with(plan, run, other));
    runs.reverse();
    if plan.job.settings.remember && !source.is_read_only {
        check_memory_owner(lease, plan).await?;
        // Which row of a key is its last is known only once the run has stopped.
        for other in runs.iter().filter(|other| other.final_counts.is_none()) {
            if source.is_sending(lease, other).await? {
                return Ok(Some(other.id));
            }
        }
    }
    let latest_at = runs.iter().map(RunRecord::get_order_time).max().unwrap_or_default();
    let mut state = MatcherState { progress_count: matcher.state.progress_count, ..MatcherState::default() };
    state.matched_at = Some(lease.environment.get_time().max(latest_at + 1));
    if runs.is_empty() {
        (state.stage, state.counts.new) = (MatchStage::Finished, matcher.segments.manifest.row_count);
        matcher.state = state;
        return Ok(None);
    }
    state.index = match source.is_read_only || !matcher.pairs_by_identity() {
        true => JobIndex::new(plan),
        false => JobIndex::load_index(lease.storage, &build_index_key(plan, run), plan, &runs).await?,
    };
    let existing_ids: HashSet<&str> = runs.iter().map(|other| &*other.id).collect();
    let deleted = state.index.runs.iter().zip(0..).filter(|(other, _)| !existing_ids.contains(&*other.id));
    state.deleted_ordinals = deleted.map(|(_, ordinal)| ordinal).collect();
    (state.stage, state.cursor) = (MatchStage::IndexRuns, join_words(state.index.runs.len() as u32, 0));
    let indexed: HashSet<_> = state.index.runs.iter().map(|other| (other.id.to_string(), other.rerun_index)).collect();
    for other in runs.iter().filter(|other| !indexed.contains(&(other.id.to_string(), other.rerun_index))) {
        match other.is_terminal() && (other.final_counts.is_some() || !source.is_sending(lease, other).await?) {
            true => state.index.runs.push(IndexedRun::from_run(other)),
            false => state.unfinished_runs.push(IndexedRun::from_run(other)),
        }
    }
    matcher.state = state;
    if !matcher.pairs_by_identity() {
        matcher.state.enter_stage(MatchStage::IndexInput);
    }
    Ok(None)
}

/// An unfinished run of the same job file under another name counts too.
fn is_compared_with(plan: &Plan, run: &RunRecord, other: &RunRecord) -> bool {
    let is_renamed_copy = other.job_digest == run.job_digest && !other.is_terminal() && !plan.job.settings.remember;
    (other.job_name == run.job_name || is_renamed_copy) && plan.has_same_step_vars(&run.vars, &other.vars)
}
