//! Reads an earlier run's results, also those that are only in its log, in terms of the present job's steps.

use std::collections::BTreeMap;

use paceline_job::{Job, Section, StepEntry};

use super::matcher::HistorySource;
use crate::model::{Result, RowContext, RowFailure, RowResult, RowStatus, RunRecord};
use crate::plan::{OutputSchema, Plan, compute_keyed_state_update};
use crate::status::{create_missing_page_error, load_lane_rows};
use crate::storage::keyed_state::write_keyed_state;
use crate::storage::{ResultReader, ResultRow, SegmentReader, Storage};

pub(super) struct PriorRun<'a> {
    pub run: RunRecord,
    pub job: Job,
    pub segments: SegmentReader<'a>,
    /// For each step of `job`, the index of the present job's step that continues it. Only steps with an effect have one.
    pub step_map: Vec<Option<u16>>,
    schema: OutputSchema,
    unpaged: Vec<(u64, RowResult)>,
    unpaged_indexes: BTreeMap<u64, usize>,
}

/// The results that no page holds, in the order in which their rows closed. A request in flight counts as in doubt.
pub(super) async fn load_unpaged_results(storage: &Storage, run: &RunRecord) -> Result<Vec<(u64, RowResult)>> {
    let mut results = Vec::new();
    for chain in run.list_lanes(run.rerun_index).filter(|_| run.final_counts.is_none()) {
        let rows = load_lane_rows(storage, run, chain).await?;
        let open = rows.open_rows.into_iter().filter(|(_, row)| row.has_progress());
        results.extend(rows.closed_rows);
        results
            .extend(open.filter_map(|(row_id, row)| Some((row_id.get_input_index()?, row.into_interrupted_result()))));
    }
    Ok(results)
}

/// A lower bound, from the lanes' last snapshots. No rerun reopens an ok row.
pub(super) async fn count_paged_ok_rows(storage: &Storage, run: &RunRecord) -> Result<i64> {
    if let Some(counts) = run.final_counts {
        return Ok(counts.ok);
    }
    let lanes =
        storage.get_chains(run.id, (0..=run.rerun_index).flat_map(|index| run.list_lanes(index)).collect()).await?;
    Ok(run.history.inherited.ok_count
        + lanes.iter().map(|lane| lane.record.progress.status.counters.rows.ok).sum::<i64>())
}

impl<'a> PriorRun<'a> {
    pub async fn open(source: HistorySource<'a>, plan: &Plan, run: RunRecord) -> Result<Self> {
        let storage = source.storage;
        let (job, segments, unpaged) = futures::try_join!(
            storage.load_job(&run),
            SegmentReader::open(storage, &run),
            load_unpaged_results(storage, &run)
        )?;
        let unpaged_indexes = unpaged.iter().map(|(row_index, _)| *row_index).zip(0..).collect();
        let schema = OutputSchema::compile_from_job(&job, &run.vars, source.kinds)?;
        Ok(Self { step_map: map_steps(&job, plan), run, job, segments, schema, unpaged, unpaged_indexes })
    }

    pub async fn read_batch(&self, results: &mut ResultReader<'_>) -> Result<Vec<ResultRow>> {
        let mut rows = results.read_batch().await?;
        for row in &mut rows {
            if let Some(index) = self.unpaged_indexes.get(&row.row_index) {
                row.result = Some(self.unpaged[*index].1.clone());
            }
        }
        let is_pending = |row: &ResultRow| row.result.as_ref().is_none_or(|result| result.status == RowStatus::Pending);
        match self.run.final_counts.is_some() && rows.iter().any(is_pending) {
            true => Err(create_missing_page_error(self.segments.storage, self.run.id)),
            false => Ok(rows),
        }
    }

    /// What `result` has left as its key's `previous`.
    pub fn build_keyed_state(&self, result: &RowResult) -> RowContext {
        let outputs = compute_keyed_state_update(&self.schema, result).map_or("null".into(), |update| update.outputs);
        RowContext::KeyedState { key: String::new(), version: 0, outputs }
    }

    /// A worker writes keyed state with its snapshots, so a killed one leaves some unwritten.
    pub async fn write_unpaged_keyed_state(&self, source: HistorySource<'_>) -> Result<()> {
        let updates = self.unpaged.iter().filter_map(|(_, result)| compute_keyed_state_update(&self.schema, result));
        write_keyed_state(source.storage, &self.job.name, updates.collect()).await.map(drop)
    }
}

/// The failure whose tasks may have had an effect.
pub(super) fn find_partial_failure(result: &RowResult) -> Option<&RowFailure> {
    let failures = result.previous_failure.iter().chain(&result.failure).map(|failure| &**failure);
    failures.into_iter().find(|failure| failure.is_in_doubt() || failure.has_succeeded_tasks())
}

/// Whether a request that is not naturally idempotent has succeeded or is in doubt.
pub(super) fn has_effect(plan: &Plan, step_map: &[Option<u16>], result: &RowResult) -> bool {
    let partial_index = find_partial_failure(result).map(|failure| failure.step_index);
    let step_indexes = result.outputs.iter().map(|(step_index, _)| *step_index).chain(partial_index);
    let mut present_indexes = step_indexes.filter_map(|step_index| step_map[usize::from(step_index)]);
    present_indexes.any(|step_index| !plan.get_effect(step_index.into()).is_repeatable)
}

/// Default names shift when a step is inserted, so steps match by their settings, then by name, then by type and order.
fn map_steps(job: &Job, plan: &Plan) -> Vec<Option<u16>> {
    let has_effect = |index: &usize| plan.steps[*index].get_effect().is_some();
    let mut unused: Vec<usize> = plan.get_step_range(Section::Steps).filter(has_effect).collect();
    let classifiers: [fn(&Job, &StepEntry) -> Option<String>; 3] = [
        |job, step| Some(job.describe_step(step)),
        |_, step| step.spec.name.as_ref().map(|_| step.name.clone()),
        |_, step| Some(step.spec.kind.as_str().to_owned()),
    ];
    let mut step_map = vec![None; job.steps.len()];
    for classify in classifiers {
        let mut classes: Vec<_> = unused.iter().map(|index| classify(&plan.job, &plan.job.steps[*index])).collect();
        for (step, mapped) in job.steps.iter().zip(&mut step_map) {
            if step.section == Section::Steps
                && mapped.is_none()
                && let class @ Some(_) = classify(job, step)
                && let Some(position) = classes.iter().position(|other| *other == class)
            {
                classes.remove(position);
                *mapped = Some(unused.remove(position) as u16);
            }
        }
    }
    step_map
}
