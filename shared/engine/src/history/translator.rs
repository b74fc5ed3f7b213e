//! Converts an earlier run's results to the present job's step indexes, and copies their response blobs.

use std::collections::BTreeSet;
use std::sync::Arc;

use paceline_job::spec::StepOnError;
use paceline_job::{Globals, Row, json};

use super::identity::get_origin;
use super::matcher::{HistorySource, Matcher};
use super::prior_run::{PriorRun, find_partial_failure};
use crate::chain::Lease;
use crate::model::{
    Comparison, Error, Fingerprints, InheritedStep, Lineage, Output, RequestRecord, Result, RowContext, RowFailure,
    RowResult, RowState, RowStatus, StepTask, TaskState,
};
use crate::plan::{Plan, RowEvaluator, compile_plan};
use crate::storage::{ResponseBlobs, keys};

pub(super) struct ResultTranslator<'t, 'a> {
    prior: &'t PriorRun<'t>,
    plan: &'a Plan,
    lease: &'a Lease<'a>,
    source: HistorySource<'a>,
    blobs: ResponseBlobs<'a>,
    has_same_steps: bool,
    /// Whether the recorded request hashes are fingerprints: they depend on no `run` value and no replaced secret.
    has_neutral_hashes: bool,
    /// Compiled when first needed. The inner value is `None` if that fails, as when a secret is no longer set.
    prior_plan: Option<Option<Plan>>,
    neutral_globals: Option<Arc<Globals>>,
    copied_blob_ids: BTreeSet<u64>,
}

impl<'t, 'a> ResultTranslator<'t, 'a> {
    pub fn new(matcher: &Matcher<'a>, prior: &'t PriorRun<'t>, has_same_steps: bool) -> Self {
        let Matcher { plan, lease, source, .. } = *matcher;
        Self {
            prior,
            plan,
            lease,
            source,
            blobs: ResponseBlobs::new(source.storage, prior.run.id),
            has_same_steps,
            has_neutral_hashes: prior.segments.manifest.secrets_hash == Some(plan.hash_secrets())
                && !plan.uses_run_values,
            prior_plan: None,
            neutral_globals: None,
            copied_blob_ids: BTreeSet::new(),
        }
    }

    /// The candidate has only what was sent: no computed output, and no failure that had no effect.
    pub async fn translate_result(&mut self, row_index: u64, row: &Row, result: &RowResult) -> Result<RowResult> {
        let map_step = |step_index: u16| self.prior.step_map[usize::from(step_index)];
        let (mut candidate, mut sent_indexes) = (RowState::default(), smallvec::SmallVec::<u16, 4>::new());
        for (earlier_index, output) in &result.outputs {
            let Some(step_index) = map_step(*earlier_index).filter(|_| self.is_sent(*earlier_index, output)) else {
                continue;
            };
            let records = result.requests.iter().filter(|record| record.step_index == *earlier_index);
            candidate.requests.extend(records.map(|record| RequestRecord { step_index, ..*record }));
            candidate.outputs.push((step_index, output.clone()));
            sent_indexes.push(*earlier_index);
        }
        if let Some(failure) = find_partial_failure(result)
            && let Some(step_index) = map_step(failure.step_index)
        {
            let tasks = failure.tasks.iter().map(|task| task.build_inherited_task()).collect();
            candidate.previous_failure =
                Some(Box::new(RowFailure { step_index, detail: failure.detail.clone(), tasks }));
            sent_indexes.push(failure.step_index);
        }
        let mut lineage = Lineage {
            origin: get_origin(&self.prior.run, row_index, Some(result)),
            steps: Default::default(),
            min_state_version: None,
        };
        for earlier_index in sent_indexes {
            let step_index = self.prior.step_map[usize::from(earlier_index)].expect("only mapped steps are listed");
            let fingerprints = self.find_fingerprints(earlier_index, row, result).await?;
            lineage.steps.push(InheritedStep { step_index, fingerprints, comparison: None });
        }
        let tasks = candidate.previous_failure.iter_mut().flat_map(|failure| &mut failure.tasks);
        let task_outputs = tasks
            .filter_map(|task| if let TaskState::Succeeded(output) = &mut task.state { Some(output) } else { None });
        let outputs = candidate.outputs.iter_mut().map(|(_, output)| output).chain(task_outputs);
        for blob_id in outputs.flat_map(Output::detach_from_batch).collect::<Vec<_>>() {
            self.copy_response_blob(blob_id).await?;
        }
        candidate.lineage = Some(Box::new(lineage));
        Ok(candidate.into_result(result.status))
    }

    /// The candidate of a row that must wait for another to finish what `result` began.
    pub fn build_follower(&self, row_index: u64, result: &RowResult) -> RowResult {
        let version =
            if let Some(RowContext::KeyedState { version, .. }) = result.context.as_deref() { *version } else { 0 };
        let origin = get_origin(&self.prior.run, row_index, None);
        let lineage = Lineage { origin, steps: Default::default(), min_state_version: Some(version + 1) };
        RowState { lineage: Some(Box::new(lineage)), ..RowState::default() }.into_result(RowStatus::Ok)
    }

    /// False for an empty `for_each`, and for the error of a step that the row continued from.
    fn is_sent(&self, step_index: u16, output: &Output) -> bool {
        let (spec, json) = (&self.prior.job.steps[usize::from(step_index)].spec, output.get_inline_json());
        let mut is_error = false;
        if let Some(json) = json.filter(|_| spec.on_error == StepOnError::Continue) {
            // This fails only for an output that is not an object.
            let _ = json::for_each_field(json, |name, value| is_error = name == "error" && value.starts_with('"'));
        }
        !is_error && !(spec.for_each.is_some() && json.is_some_and(|json| json == "[]"))
    }

    async fn copy_response_blob(&mut self, blob_id: u64) -> Result<()> {
        if !self.copied_blob_ids.insert(blob_id) {
            return Ok(());
        }
        let bytes = self.source.storage.get_blob(&keys::build_response_key(self.prior.run.id, blob_id)).await?;
        self.lease.storage.put_blob(&keys::build_response_key(self.lease.run.id, blob_id), bytes).await
    }

    /// Prefers what was recorded, since the job or a file may have changed after the request was sent.
    async fn find_fingerprints(&mut self, step_index: u16, row: &Row, result: &RowResult) -> Result<Fingerprints> {
        let inherited = result.lineage.as_ref().and_then(|lineage| lineage.find_step(step_index.into()));
        let failure = find_partial_failure(result).filter(|failure| failure.step_index == step_index);
        let is_for_each = self.prior.job.steps[usize::from(step_index)].spec.for_each.is_some();
        let recorded: Option<Fingerprints> = match (inherited, failure) {
            (Some(step), _) if step.comparison != Some(Comparison::Same) => return Ok(step.fingerprints.clone()),
            (Some(step), _) => Some(step.fingerprints.clone()),
            (None, Some(failure)) => failure.tasks.iter().map(|task: &StepTask| task.request_hash).collect(),
            (None, None) => {
                let record = result.requests.iter().find(|record| record.step_index == step_index && !is_for_each);
                record.and_then(|record| Some([record.request_hash?].into()))
            }
        };
        match recorded {
            Some(recorded) if self.has_neutral_hashes => Ok(recorded),
            _ => Ok(self.render_fingerprints(step_index.into(), row, result).await?.unwrap_or_default()),
        }
    }

    /// Renders the earlier requests with the present secrets, which compares secrets by name.
    async fn render_fingerprints(
        &mut self,
        step_index: usize,
        row: &Row,
        result: &RowResult,
    ) -> Result<Option<Fingerprints>> {
        let (prior, source) = (self.prior, self.source);
        if !self.has_same_steps && self.prior_plan.is_none() {
            self.prior_plan =
                Some(match compile_plan(&prior.job, &prior.run.vars, source.secret_store, source.kinds).await {
                    Err(Error::Validation(_)) => None,
                    plan => Some(plan?),
                });
        }
        let Some(plan) = self.prior_plan.as_ref().map_or(Some(self.plan), Option::as_ref) else { return Ok(None) };
        let globals = self.neutral_globals.get_or_insert_with(|| prior.run.build_neutral_globals(&plan.secrets));
        let mut evaluator = RowEvaluator::new(plan, globals, 0, row, result.context.as_deref());
        for (earlier_index, step) in plan.steps[..step_index].iter().enumerate() {
            let output = result.outputs.iter().find(|(index, _)| usize::from(*index) == earlier_index);
            match (step.get_effect(), output) {
                // A request that needs the output of a failed step cannot be rendered either.
                (None, _) => drop(evaluator.evaluate_step(earlier_index)),
                (Some(_), Some((_, output))) => {
                    evaluator.add_output(earlier_index, self.blobs.load_output(output).await?)
                }
                (Some(_), None) => {}
            }
        }
        Ok(evaluator.compute_fingerprints(step_index, false))
    }
}
