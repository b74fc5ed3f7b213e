//! Evaluates a run's rows without sending anything, for `check` and `--dry-run`.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use paceline_job::spec::{DEFAULT_CONCURRENCY, StepOnError};
use paceline_job::{Row, Scope, ScopeData, Section, Value, json};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::model::time::to_duration;
use crate::model::{
    Amount, ErrorDetail, MatchCounts, Omission, Result, ResultAggregates, RowResult, RowStatus, RunRecord,
};
use crate::output::{add_row_to_totals, initialize_totals};
use crate::plan::{CompiledStep, Plan, StepEvaluation, compute_fingerprints, sanitize_error};
use crate::step::Computed;
use crate::storage::{ResultReader, ResultRow, SegmentReader, Storage};

const MAX_FAILURE_EXAMPLES: u64 = 3;

/// The field names are those of `check --json`.
#[derive(Debug, Default, Serialize)]
pub struct Preview {
    pub rows: u64,
    pub columns: Vec<String>,
    pub omitted: Vec<Omission>,
    /// Rows whose key an earlier row has.
    pub repeated_keys: u64,
    pub skipped: u64,
    /// `None` if the rows are not compared with those of earlier runs.
    pub earlier_runs: Option<MatchCounts>,
    /// Rows that would fail whatever the responses are, and the first few errors.
    pub failing: u64,
    pub failures: Vec<String>,
    /// A step that depends on a response counts as one request for each row.
    pub requests: u64,
    /// The totals that need no response, assuming that every row that can be sent ends ok.
    pub totals: IndexMap<String, Box<RawValue>>,
    /// The shortest duration that the rates and pauses allow.
    #[serde(skip)]
    pub duration: Duration,
    /// The longest mean latency at which a stated `concurrency` allows that duration.
    #[serde(skip)]
    pub max_latency: Option<Duration>,
}

struct StepPreview {
    name: Arc<str>,
    value: Value,
    depends_on_response: bool,
}

struct DryRunEvaluator<'a, F> {
    plan: &'a Plan,
    preview: Preview,
    /// The tasks and their cost, for each step and for each rate group that its rows select.
    task_amounts: Vec<HashMap<String, Amount>>,
    aggregates: ResultAggregates,
    shown_row_count: u64,
    show_request: F,
}

/// Calls `show_request` with the row number, step name and text of each request of the first `shown_row_count` rows.
pub(crate) async fn preview_run(
    storage: &Storage,
    run: &RunRecord,
    plan: &Plan,
    shown_row_count: u64,
    show_request: impl FnMut(u64, &str, &str),
) -> Result<Preview> {
    let segments = SegmentReader::open(storage, run).await?;
    let manifest = &segments.manifest;
    let mut evaluator = DryRunEvaluator {
        plan,
        preview: Preview {
            rows: manifest.row_count,
            columns: manifest.columns.clone(),
            omitted: manifest.omissions.clone(),
            ..Preview::default()
        },
        task_amounts: vec![HashMap::new(); plan.steps.len()],
        aggregates: ResultAggregates::default(),
        shown_row_count,
        show_request,
    };
    initialize_totals(&mut evaluator.aggregates, &plan.schema);
    let (globals, hasher, mut key_hashes) = (run.build_globals(&plan.secrets), RandomState::new(), Vec::new());
    let mut results = ResultReader::new(&segments, 0, 0);
    while !results.is_exhausted() {
        for ResultRow { row_index, row, result } in results.read_batch().await? {
            let key = plan.schema.render_key(&globals, row_index + 1, &row);
            let (key_error, row) =
                (plan.schema.find_key_error(&key), row.transform_json(|json| plan.secrets.restore_json(json)));
            key_hashes.extend(key.unwrap_or_default().map(|key| hasher.hash_one(key)));
            evaluator.evaluate_row(
                &row,
                key_error,
                result.as_ref(),
                plan.schema.build_scope(&globals, row_index + 1, &row, []),
            );
        }
    }
    key_hashes.sort_unstable();
    evaluator.preview.repeated_keys =
        key_hashes.array_windows().filter(|[first, second]| first == second).count() as u64;
    Ok(evaluator.into_preview())
}

/// The error that `step` would have with any response. There is none if a response decides whether it runs.
fn find_response_independent_error(step: &CompiledStep, scope: &Scope) -> Option<String> {
    if step.when.iter().chain(&step.for_each).any(|expr| expr.uses_variable("steps")) {
        return None;
    }
    step.row_expressions.iter().find_map(|expr| expr.eval(scope).err())
}

/// Whether an earlier run has sent the step, or may have, and this one would not.
fn is_inherited(
    result: &RowResult,
    step: &CompiledStep,
    step_index: usize,
    scope: &Scope,
    depends_on_response: bool,
) -> bool {
    let Some(effect) = step.get_effect() else { return false };
    let inherited = result.lineage.as_ref().and_then(|lineage| lineage.find_step(step_index));
    let is_partial =
        result.previous_failure.as_ref().is_some_and(|failure| usize::from(failure.step_index) == step_index);
    result.status != RowStatus::Pending
        || inherited.is_some_and(|inherited| match effect.is_repeatable {
            true => {
                !is_partial
                    && !depends_on_response
                    && compute_fingerprints(step, scope, true).as_ref() == Some(&inherited.fingerprints)
            }
            false => !is_partial || step.for_each.is_none(),
        })
}

impl<F: FnMut(u64, &str, &str)> DryRunEvaluator<'_, F> {
    /// `inherited` is what the row has from an earlier run.
    fn evaluate_row(
        &mut self,
        row: &Row,
        key_error: Option<String>,
        inherited: Option<&RowResult>,
        mut data: ScopeData,
    ) {
        data.extras.push(("previous", Value::from(())));
        let mut outputs: Vec<Option<StepPreview>> = Vec::new();
        let (steps, mut has_sent) = (self.plan.get_step_range(Section::Steps), false);
        // After a filter that depends on a response, the row may never reach a step that would fail.
        let mut may_be_skipped = false;
        for step_index in steps.clone() {
            let (step, name) = (&self.plan.steps[step_index], self.plan.schema.get_step_name(step_index));
            let referenced = step
                .referenced_steps
                .iter()
                .filter_map(|index| outputs.get(usize::from(*index).checked_sub(steps.start)?)?.as_ref());
            let depends_on_response = referenced.clone().any(|output| output.depends_on_response);
            data.steps = referenced.map(|output| (output.name.clone(), output.value.clone())).collect();
            let scope = Scope::from(data.clone());
            let result = match row.get_parse_error() {
                Some(message) => Err(message.to_owned()),
                None if inherited
                    .is_some_and(|result| is_inherited(result, step, step_index, &scope, depends_on_response)) =>
                {
                    Ok(None)
                }
                None => {
                    self.evaluate_step(step_index, &scope, data.row_number, key_error.as_deref(), depends_on_response)
                }
            };
            may_be_skipped |=
                depends_on_response && step.get_effect().is_none() && !matches!(result, Ok(Some(Computed::Output(_))));
            let value = match result {
                Ok(Some(Computed::Skip)) if !has_sent => return self.preview.skipped += 1,
                Ok(Some(Computed::Skip)) if !depends_on_response => return,
                Ok(Some(Computed::Pass | Computed::Skip)) => {
                    outputs.push(None);
                    continue;
                }
                Ok(Some(Computed::Output(output))) => Some(json::read_value(&output)),
                Ok(None) => None,
                Err(message) => match if depends_on_response {
                    find_response_independent_error(step, &scope)
                } else {
                    Some(message)
                } {
                    Some(message) if !has_sent || !may_be_skipped && step.on_error != StepOnError::Continue => {
                        return self.record_failure(data.row_number, name, &message);
                    }
                    _ => {
                        self.show_request_text(data.row_number, name, || "depends on an earlier reply".into());
                        self.count_task(step_index, &scope, 0);
                        None
                    }
                },
            };
            has_sent |= value.is_none();
            outputs.push(Some(StepPreview {
                name: name.clone(),
                depends_on_response: depends_on_response || value.is_none(),
                value: value.unwrap_or_else(|| Value::from_object(json::Placeholder(format!("steps.{name}")))),
            }));
        }
        data.steps = outputs.into_iter().flatten().map(|output| (output.name, output.value)).collect();
        add_row_to_totals(&mut self.aggregates, &self.plan.schema, data.row_number, &data.into());
    }

    /// `None` if the step would send requests.
    fn evaluate_step(
        &mut self,
        step_index: usize,
        scope: &Scope,
        row_number: u64,
        key_error: Option<&str>,
        depends_on_response: bool,
    ) -> Result<Option<Computed>, String> {
        let step = &self.plan.steps[step_index];
        let is_condition_unknown =
            depends_on_response && step.when.as_ref().is_some_and(|when| when.uses_variable("steps"));
        let scopes = match step.evaluate_row(scope, !is_condition_unknown).map_err(|detail| detail.message)? {
            StepEvaluation::Computed(computed) => return Ok(Some(computed)),
            StepEvaluation::Send { .. } if let Some(message) = key_error => return Err(message.to_owned()),
            StepEvaluation::Send { items: None } => vec![scope.clone()],
            StepEvaluation::Send { items: Some(items) } => {
                items.into_iter().map(|item| scope.with_variable("item", item)).collect()
            }
        };
        let (effect, name) = (self.plan.get_effect(step_index), self.plan.schema.get_step_name(step_index));
        for scope in scopes {
            let (request, weight) = effect.prepare_request(&scope).map_err(|detail| detail.message)?;
            let lookup = effect.reconcile.as_ref().map(|reconcile| &reconcile.lookup);
            let lookup = lookup.map(|lookup| lookup.prepare_request(&scope).map(|(request, _)| (lookup, request)));
            let lookup = lookup.transpose().map_err(|detail| format!("`reconcile`: {}", detail.message))?;
            self.count_task(step_index, &scope, weight.cost);
            self.show_request_text(row_number, name, || effect.step.describe_request(&request));
            if let Some((lookup, request)) = lookup {
                self.show_request_text(row_number, &format!("{name}, if in doubt"), || {
                    lookup.step.describe_request(&request)
                });
            }
        }
        Ok(None)
    }

    fn count_task(&mut self, step_index: usize, scope: &Scope, cost: u64) {
        let Some(effect) = self.plan.steps[step_index].get_effect() else { return };
        let has_rate = !self.plan.rate_groups[effect.group.index].rules.is_empty();
        let group_name = (has_rate && self.plan.has_row_groups(effect)).then(|| effect.render_group_name(scope));
        let amount =
            self.task_amounts[step_index].entry(group_name.and_then(Result::ok).unwrap_or_default()).or_default();
        *amount = *amount + Amount::for_request(cost);
    }

    fn record_failure(&mut self, row_number: u64, step_name: &str, message: &str) {
        self.show_request_text(row_number, step_name, || format!("would fail: {message}"));
        self.preview.failing += 1;
        if self.preview.failing <= MAX_FAILURE_EXAMPLES {
            let mut detail = ErrorDetail::from_template_error(message.to_owned());
            sanitize_error(&mut detail, &self.plan.secrets);
            self.preview.failures.push(format!("row {row_number}, {step_name}: {}", detail.message));
        }
    }

    fn show_request_text(&mut self, row_number: u64, step_name: &str, build_text: impl FnOnce() -> String) {
        if row_number <= self.shown_row_count {
            (self.show_request)(row_number, step_name, &self.plan.secrets.mask(&build_text()));
        }
    }

    fn into_preview(self) -> Preview {
        let (plan, mut preview) = (self.plan, self.preview);
        let (mut group_amounts, mut step_loads) = (HashMap::<_, Amount>::new(), Vec::new());
        for (step, amounts) in plan.steps.iter().zip(self.task_amounts) {
            let Some(effect) = step.get_effect() else { continue };
            let previous_count = preview.requests;
            for (group_name, tasks) in amounts {
                let request_count = (tasks.requests as u64).div_ceil(effect.max_batch_rows as u64);
                let group_amount = group_amounts.entry((effect.group.index, group_name)).or_default();
                *group_amount = *group_amount + Amount { requests: request_count as i64, ..tasks };
                preview.requests += request_count;
            }
            let has_rate = !plan.rate_groups[effect.group.index].rules.is_empty();
            let default_limit = (!has_rate && plan.job.settings.concurrency.is_none()).then_some(DEFAULT_CONCURRENCY);
            step_loads.push((effect.concurrency.or(default_limit), preview.requests - previous_count));
        }
        step_loads.push((plan.job.settings.concurrency.map(|stated| stated.get().into()), preview.requests));
        let durations = group_amounts.into_iter().flat_map(|((group_index, _), amount)| {
            plan.rate_groups[group_index].rules.iter().map(move |rule| rule.compute_min_duration(amount))
        });
        let (chunk, lane_count) = (plan.job.settings.chunk, u64::from(plan.job.settings.lanes.get()));
        let pause_count = chunk.size.map_or(0, |size| preview.rows.saturating_sub(1) / size / lane_count);
        preview.duration = to_duration(durations.max().unwrap_or(0)).max(chunk.pause.0.mul_f64(pause_count as f64));
        let compute_max_latency = |(limit, request_count): (Option<usize>, u64)| {
            let wave_count = request_count as f64 / (limit? as u64 * lane_count) as f64;
            (wave_count > 1.0).then(|| preview.duration.div_f64(wave_count))
        };
        preview.max_latency = step_loads.into_iter().filter_map(compute_max_latency).min();
        preview.totals = self.aggregates.serialize_totals();
        for (name, ..) in plan.schema.totals.iter().filter(|(.., expr)| expr.uses_variable("steps")) {
            preview.totals.shift_remove(name);
        }
        preview
    }
}
