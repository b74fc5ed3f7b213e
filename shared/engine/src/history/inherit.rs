//! Copies the results of the paired rows from the earlier runs, as candidates for the input's rows.
//!
//! A candidate's status is `Pending` if its row takes over an unfinished one. It has a `context` if its row follows a
//! finished one under `remember`.

use paceline_job::Problem;

use super::fence::REPEAT_HELP;
use super::identity::{join_words, split_word};
use super::matcher::{MatchStage, Matcher};
use super::pairing::{PairKind, RowPair};
use super::prior_run::{PriorRun, has_effect};
use super::translator::ResultTranslator;
use crate::model::{RepeatPolicy, Result, RowRef, RowState, RowStatus, RunId, RunRecord};
use crate::storage::{
    ResultReader, ResultRow, Takeovers, find_next_sorted_key, load_takeovers, read_sorted_range, write_takeovers,
};

/// The candidates in memory. For a reordered input, fewer would mean more and smaller pages.
const MAX_BUFFERED_ROWS: usize = 8192;
const MAX_BUFFERED_BYTES: usize = 4 << 20;

/// Copies the candidates from one segment of one run. Returns that run if it must be waited for.
pub(super) async fn inherit_results<'a>(
    matcher: &mut Matcher<'a>,
    cached: &mut Option<PriorRun<'a>>,
) -> Result<Option<RunId>> {
    let (lease, source, state) = (matcher.lease, matcher.source, &matcher.state);
    let Some(location) = find_next_sorted_key::<2>(lease.storage, &state.pair_files, state.cursor).await? else {
        matcher.flush_buffers().await?;
        let state = &mut matcher.state;
        state.pair_files = std::mem::take(&mut state.redirected_files);
        state.enter_stage(if state.pair_files.is_empty() { MatchStage::Decide } else { MatchStage::Inherit });
        return Ok(None);
    };
    let (ordinal, start_index) = split_word(location);
    let run_id = state.find_run(ordinal).expect("a pair has the ordinal of a listed run").id;
    if cached.as_ref().is_none_or(|prior| prior.run.id != run_id) {
        *cached = None;
        if let Some(mut run) = source.storage.find_run(run_id).await?.filter(RunRecord::has_started_rows) {
            if !source.fence_run(lease, &mut run).await? {
                return reject_concurrent_repeat(matcher, &run, location).await.map(|()| Some(run_id));
            }
            *cached = Some(PriorRun::open(source, matcher.plan, run).await?);
        }
    }
    let Some(prior) = cached.as_ref().filter(|prior| u64::from(start_index) < prior.segments.manifest.row_count) else {
        matcher.state.cursor = join_words(ordinal + 1, 0);
        return Ok(None);
    };
    let segment_index = prior.segments.manifest.find_segment_index(start_index.into());
    let end = join_words(ordinal, prior.segments.manifest.get_row_range(segment_index).end as u32);
    let pairs = read_pairs(matcher, location, end - 1).await?;
    copy_segment(matcher, prior, segment_index, pairs).await?;
    matcher.state.cursor = end;
    Ok(None)
}

/// Sorted by location.
async fn read_pairs(matcher: &Matcher<'_>, first: u64, last: u64) -> Result<Vec<RowPair>> {
    let mut records = read_sorted_range(matcher.lease.storage, &matcher.state.pair_files, first..=last).await?;
    records.sort_unstable();
    Ok(records.into_iter().map(RowPair::decode).collect())
}

/// Waiting for `run` would only lead to a refusal if it has a row with the same requests.
async fn reject_concurrent_repeat(matcher: &Matcher<'_>, run: &RunRecord, location: u64) -> Result<()> {
    let (pair, name) = (read_pairs(matcher, location, location).await?[0], matcher.lease.run.input.get_name());
    let is_repeat = !matcher.inherits_by_identity()
        && pair.kind == PairKind::SameRequest
        && matcher.source.storage.load_job(run).await?.describe_row_steps() == matcher.plan.job.describe_row_steps();
    let message = format!("run {} is in progress, and has rows of {name}, such as row {}", run.id, pair.row_index + 1);
    Ok((!is_repeat).ok_or_else(|| Problem::new(message).help(REPEAT_HELP))?)
}

async fn copy_segment(
    matcher: &mut Matcher<'_>,
    prior: &PriorRun<'_>,
    segment_index: usize,
    mut pairs: Vec<RowPair>,
) -> Result<()> {
    let (lease, plan, source) = (matcher.lease, matcher.plan, matcher.source);
    let get_row_index = |pair: &RowPair| u64::from(split_word(pair.location).1);
    let taken = load_takeovers(source.storage, &prior.run, segment_index).await?;
    for pair in pairs.extract_if(.., |pair| taken.contains_key(&get_row_index(pair))) {
        let successor = taken[&get_row_index(&pair)];
        let location =
            matcher.state.find_ordinal(successor.run_id).map(|ordinal| join_words(ordinal, successor.row_index as u32));
        let location = location.filter(|_| pair.kind != PairKind::Obsolete);
        matcher.pairs.extend(location.map(|location| RowPair { location, ..pair }.encode()));
    }
    let Some(first_index) = pairs.first().map(get_row_index) else { return Ok(()) };
    let is_paired = |row_index: u64, _| pairs.binary_search_by_key(&row_index, get_row_index).is_ok();
    let mut results = ResultReader::new(&prior.segments, first_index, prior.run.rerun_index).with_filter(&is_paired);
    let has_same_steps = prior.job.describe_row_steps() == plan.job.describe_row_steps();
    let mut translator = ResultTranslator::new(matcher, prior, has_same_steps);
    let (mut takeovers, mut remaining, mut buffered_bytes) = (Takeovers::new(), pairs.iter().peekable(), 0);
    while remaining.peek().is_some() {
        for ResultRow { row_index, row, result } in prior.read_batch(&mut results).await? {
            let result = result.unwrap_or_else(|| RowState::default().into_result(RowStatus::Pending));
            let is_unfinished = !matches!(result.status, RowStatus::Ok | RowStatus::Skipped);
            // A filter may have skipped the row before it could continue what it had inherited.
            let is_interrupted = result.status == RowStatus::Skipped
                && result.lineage.as_ref().is_some_and(|lineage| !lineage.steps.is_empty());
            let has_effect = has_effect(plan, &prior.step_map, &result);
            while let Some(pair) = remaining.next_if(|pair| get_row_index(pair) == row_index) {
                if pair.kind == PairKind::Follower {
                    let follower = (has_effect && (is_unfinished || is_interrupted))
                        .then(|| translator.build_follower(row_index, &result));
                    matcher.candidates.extend(follower.map(|follower| (pair.row_index.into(), follower)));
                    continue;
                }
                // Otherwise it is another request for the same key, which the earlier run may still send.
                let is_same_row = matcher.inherits_by_identity()
                    || pair.kind == PairKind::Linked
                    || pair.kind == PairKind::SameRequest
                        && !has_effect
                        && (has_same_steps || result.failure.is_some());
                if is_unfinished && is_same_row {
                    takeovers.insert(row_index, RowRef { run_id: lease.run.id, row_index: pair.row_index.into() });
                }
                // Under `remember`, a row does not continue a finished one, which has left its outputs as `previous`.
                let is_remembered =
                    plan.job.settings.remember && !is_unfinished && !is_interrupted && pair.kind != PairKind::Linked;
                let may_repeat = matches!(matcher.get_policy(), RepeatPolicy::Again | RepeatPolicy::Repeat);
                if pair.kind != PairKind::Obsolete && !(is_remembered && (may_repeat || result.status != RowStatus::Ok))
                {
                    let mut candidate = translator.translate_result(row_index, &row, &result).await?;
                    if is_remembered {
                        candidate.context = Some(Box::new(prior.build_keyed_state(&result)));
                    }
                    candidate.status = if is_unfinished && is_same_row { RowStatus::Pending } else { RowStatus::Ok };
                    buffered_bytes += candidate.estimate_size();
                    matcher.candidates.push((pair.row_index.into(), candidate));
                }
            }
            let sender = has_effect.then_some((prior.run.get_order_time(), prior.run.id));
            matcher.state.sender = matcher.state.sender.max(sender);
        }
        if buffered_bytes >= MAX_BUFFERED_BYTES {
            buffered_bytes = 0;
            matcher.flush_buffers().await?;
        }
    }
    if !source.is_read_only {
        write_takeovers(source.storage, prior.run.id, segment_index, &takeovers).await?;
    }
    let buffered_bytes: usize = matcher.candidates.iter().map(|(_, candidate)| candidate.estimate_size()).sum();
    if matcher.candidates.len() >= MAX_BUFFERED_ROWS || buffered_bytes >= MAX_BUFFERED_BYTES {
        matcher.flush_buffers().await?;
    }
    Ok(())
}
