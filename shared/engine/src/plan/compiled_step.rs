//! A compiled step, and its evaluation for one row. The worker, `check` and `--dry-run` all use it.

use paceline_job::{Expr, Scope, Section, Value, json, spec};

use super::effect_step::EffectStep;
use crate::model::{ErrorDetail, join_json_array};
use crate::step::{ComputeFn, Computed};

const MAX_FOR_EACH_ELEMENTS: usize = 100_000;

pub(crate) struct CompiledStep {
    pub section: Section,
    pub when: Option<Expr>,
    pub for_each: Option<Expr>,
    pub on_error: spec::StepOnError,
    pub kind: StepKind,
    /// The indexes of the steps whose outputs its templates may read.
    pub referenced_steps: Vec<u16>,
    /// The parts of its templates that need only the row, so that `check` can evaluate them without any response.
    pub row_expressions: Vec<Expr>,
}

pub(crate) enum StepKind {
    Compute(Box<ComputeFn>),
    Effect(Box<EffectStep>),
}

pub(crate) enum StepEvaluation {
    /// The step sends nothing for this row.
    Computed(Computed),
    /// The step sends one request, or one for each of the `for_each` items.
    Send { items: Option<Vec<Value>> },
}

impl CompiledStep {
    pub fn get_effect(&self) -> Option<&EffectStep> {
        match &self.kind {
            StepKind::Effect(effect) => Some(effect),
            StepKind::Compute(_) => None,
        }
    }

    /// Evaluates the step's `when` if `checks_condition`, then its `for_each`, then its computation if it has one.
    pub fn evaluate_row(&self, scope: &Scope, checks_condition: bool) -> Result<StepEvaluation, ErrorDetail> {
        if let Some(when) = self.when.as_ref().filter(|_| checks_condition)
            && !when.is_true(scope).map_err(ErrorDetail::from_template_error)?
        {
            return Ok(StepEvaluation::Computed(Computed::Pass));
        }
        let items = self.for_each.as_ref().map(|list| list.eval_list(scope));
        let items = items.transpose().map_err(ErrorDetail::from_template_error)?;
        if let Some(count) = items.as_ref().map(Vec::len).filter(|count| *count > MAX_FOR_EACH_ELEMENTS) {
            let message = format!("`for_each` has {count} elements, and the limit is {MAX_FOR_EACH_ELEMENTS}");
            return Err(ErrorDetail::new("too large", message));
        }
        let computed = match (&self.kind, items) {
            (StepKind::Effect(_), items) => return Ok(StepEvaluation::Send { items }),
            (StepKind::Compute(compute), None) => compute(scope),
            (StepKind::Compute(compute), Some(items)) => compute_for_each(compute, scope, items),
        };
        computed.map(StepEvaluation::Computed).map_err(ErrorDetail::from_template_error)
    }
}

/// The output is the array of the items' outputs or, for a filter, of the items that pass.
fn compute_for_each(compute: &ComputeFn, scope: &Scope, items: Vec<Value>) -> Result<Computed, String> {
    let mut outputs = Vec::new();
    for item in items {
        match compute(&scope.with_variable("item", item.clone()))? {
            Computed::Skip => {}
            Computed::Pass => outputs.push(json::to_bytes(&item)?),
            Computed::Output(output) => outputs.push(output),
        }
    }
    Ok(Computed::Output(join_json_array(outputs)))
}
