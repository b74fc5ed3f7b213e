//! Renders a row's requests in the form in which runs compare them: without `run` values.

use std::sync::Arc;

use bytes::Bytes;
use paceline_job::{Globals, Row, Scope, ScopeData, Section, Value, json};

use super::compiled_step::{CompiledStep, StepEvaluation};
use super::compiler::Plan;
use crate::model::{ErrorDetail, Fingerprints, RowContext, combine_hashes};
use crate::step::Computed;

/// Evaluates a row's steps in order, with the outputs that the caller supplies for those that have an effect.
pub(crate) struct RowEvaluator<'p> {
    plan: &'p Plan,
    data: ScopeData,
}

/// Empty if the step sends nothing for this row, and `None` if its requests cannot be rendered.
pub(crate) fn compute_fingerprints(step: &CompiledStep, scope: &Scope, checks_condition: bool) -> Option<Fingerprints> {
    let effect = step.get_effect()?;
    let hash_request =
        |scope: &Scope| Some(effect.step.compute_request_hash(&effect.step.prepare_request(scope).ok()?.0));
    match step.evaluate_row(scope, checks_condition).ok()? {
        StepEvaluation::Computed(_) => Some(Fingerprints::new()),
        StepEvaluation::Send { items: None } => hash_request(scope).map(|hash| [hash].into()),
        StepEvaluation::Send { items: Some(items) } => {
            items.into_iter().map(|item| hash_request(&scope.with_variable("item", item))).collect()
        }
    }
}

impl<'p> RowEvaluator<'p> {
    /// For fingerprints, `globals` are the run's neutral ones and `row_number` is 0.
    pub fn new(
        plan: &'p Plan,
        globals: &Arc<Globals>,
        row_number: u64,
        row: &Row,
        context: Option<&RowContext>,
    ) -> Self {
        let row = row.transform_json(|json| plan.secrets.restore_json(json));
        let mut data = plan.schema.build_scope(globals, row_number, &row, []);
        data.extras.extend(match context {
            Some(RowContext::KeyedState { outputs, .. }) => {
                Some(("previous", json::read_value(&plan.secrets.restore_json(outputs.clone()))))
            }
            _ => plan.job.settings.remember.then(|| ("previous", Value::from(()))),
        });
        Self { plan, data }
    }

    /// `json` may have sealed secrets.
    pub fn add_output(&mut self, step_index: usize, json: Bytes) {
        let value = json::read_value(&self.plan.secrets.restore_json(json));
        self.data.steps.push((self.plan.schema.get_step_name(step_index).clone(), value));
    }

    /// Also keeps a computed output for the later steps.
    pub fn evaluate_step(&mut self, step_index: usize) -> Result<StepEvaluation, ErrorDetail> {
        let evaluation = self.plan.steps[step_index].evaluate_row(&self.data.clone().into(), true)?;
        if let StepEvaluation::Computed(Computed::Output(output)) = &evaluation {
            self.add_output(step_index, output.clone());
        }
        Ok(evaluation)
    }

    pub fn compute_fingerprints(&self, step_index: usize, checks_condition: bool) -> Option<Fingerprints> {
        compute_fingerprints(&self.plan.steps[step_index], &self.data.clone().into(), checks_condition)
    }

    /// Ignores filters, and conditions that may differ between runs.
    pub fn hash_first_request(mut self) -> Option<u64> {
        for step_index in self.plan.get_step_range(Section::Steps) {
            let step = &self.plan.steps[step_index];
            if step.get_effect().is_none() {
                // A request that needs the output of a failed step cannot be rendered either.
                let _ = self.evaluate_step(step_index);
                continue;
            }
            let is_stable = step.when.iter().all(|when| !when.uses_variable("run") && !when.uses_variable("previous"));
            let fingerprints = self.compute_fingerprints(step_index, is_stable)?;
            if !fingerprints.is_empty() {
                return Some(fingerprints.into_iter().fold(0, combine_hashes));
            }
        }
        None
    }
}
