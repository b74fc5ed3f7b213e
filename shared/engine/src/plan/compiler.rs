//! Compiles a job with its vars and secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use paceline_job::{ColumnUse, Columns, Compiler, Job, Problem, Secrets, Section, StepEntry, Vars};

use super::compiled_step::{CompiledStep, StepKind};
use super::effect_step::EffectStep;
use super::kinds::Kinds;
use super::output_schema::{OutputSchema, take_referenced_steps};
use super::rate_groups::{GroupSelector, RateGroup};
use crate::model::{Manifest, Result, Summary, Tuning};
use crate::ports::SecretStore;
use crate::step::ActionKind;
use crate::storage::{keys, retry_port_call};

pub struct Plan {
    pub job: Job,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) schema: OutputSchema,
    /// In the order of `job.steps`.
    pub(crate) steps: Vec<CompiledStep>,
    pub(crate) rate_groups: Vec<RateGroup>,
    pub(crate) resources: LaneResources,
    /// Whether a row step reads `run`.
    pub(crate) uses_run_values: bool,
    /// The vars that the row steps read, and those that any step, hook or source does.
    step_var_names: BTreeSet<String>,
    sent_var_names: BTreeSet<String>,
    /// The step indexes of each of [`Section::ALL`].
    section_ranges: [Range<usize>; 6],
    column_uses: Vec<ColumnUse>,
}

/// What the process can spare for one lane.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LaneResources {
    /// The requests in flight that the limit on open files allows.
    pub max_open_requests: usize,
    /// The lanes that share the process's memory.
    pub lanes_per_process: usize,
}

impl Default for LaneResources {
    fn default() -> Self {
        Self { max_open_requests: usize::MAX, lanes_per_process: 1 }
    }
}

/// Loads the job's secrets, and checks everything about the job that needs no input.
pub(crate) async fn compile_plan(
    job: &Job,
    vars: &Vars,
    secret_store: &dyn SecretStore,
    kinds: &Kinds,
) -> Result<Plan> {
    let mut values = BTreeMap::new();
    for (name, span) in job.list_secret_names() {
        let value = retry_port_call(|| secret_store.get_secret(&name)).await?;
        let Some(value) = value.filter(|value| !value.is_empty()) else {
            let problem = job.create_problem(span, format!("the secret {name} is not set"));
            return Err(problem.help(secret_store.get_secret_setup_hint(&name)).into());
        };
        values.insert(name, value);
    }
    let secrets = Arc::new(Secrets::new(values));
    Plan::compile(job, vars, secrets.clone(), kinds).map_err(|mut problem| {
        problem.message = secrets.mask(&problem.message).into_owned();
        problem.into()
    })
}

impl Plan {
    fn compile(job: &Job, vars: &Vars, secrets: Arc<Secrets>, kinds: &Kinds) -> Result<Self, Problem> {
        let mut compiler = Compiler::new(job, vars, secrets.clone());
        compiler.known_fields.extend([("summary", Summary::FIELDS), ("error", "step kind message in_doubt reply")]);
        compiler.known_fields.push(("last_run", "started"));
        let mut row_step_use = compiler.run_variable_use.clone();
        let (mut steps, mut rate_groups) = (Vec::new(), Vec::new());
        for (index, entry) in job.steps.iter().enumerate() {
            if index == 0 || job.steps[index - 1].section != entry.section {
                let is_visible =
                    |earlier: &&StepEntry| (earlier.section, entry.section) == (Section::Steps, Section::Failed);
                compiler.earlier_steps =
                    job.steps[..index].iter().filter(is_visible).map(|step| step.name.clone()).collect();
            }
            compiler.variable_names = list_variable_names(entry.section, job.settings.remember);
            steps.push(compile_step(entry, &mut compiler, kinds, &mut rate_groups)?);
            compiler.earlier_steps.push(entry.name.clone());
            if entry.section == Section::Steps {
                row_step_use.clone_from(&compiler.run_variable_use);
            }
        }
        let sent_var_names = compiler.run_variable_use.var_names.clone();
        let schema = OutputSchema::compile(&mut compiler, kinds)?;
        let section_ranges = Section::ALL.map(|section| {
            let find_start = |order: u8| steps.partition_point(|step| (step.section as u8) < order);
            find_start(section as u8)..find_start(section as u8 + 1)
        });
        let column_uses = compiler.into_columns();
        let resources = LaneResources::default();
        Ok(Self {
            job: job.clone(),
            secrets,
            schema,
            steps,
            rate_groups,
            resources,
            uses_run_values: row_step_use.reads_run,
            step_var_names: row_step_use.var_names,
            sent_var_names,
            section_ranges,
            column_uses,
        })
    }

    /// Whether a row step must not be sent twice, even by different runs.
    pub(crate) fn has_unrepeatable_steps(&self) -> bool {
        let steps = &self.steps[self.get_step_range(Section::Steps)];
        steps.iter().filter_map(CompiledStep::get_effect).any(|effect| !effect.is_repeatable)
    }

    /// A var that one side lacks may have replaced a literal, so it makes no difference.
    pub(crate) fn has_same_step_vars(&self, vars: &Vars, other: &Vars) -> bool {
        self.step_var_names
            .iter()
            .all(|name| vars.get(name).zip(other.get(name)).is_none_or(|(left, right)| left == right))
    }

    /// Whether the vars differ at most in those that only columns and totals read.
    pub(crate) fn sends_same_requests_with(&self, vars: &Vars, other: &Vars) -> bool {
        self.sent_var_names.iter().all(|name| vars.get(name) == other.get(name))
    }

    pub(crate) fn serialize_step_vars(&self, vars: &Vars) -> String {
        let values: Vec<_> = self.step_var_names.iter().map(|name| (name, vars.get(name))).collect();
        serde_json::to_string(&values).expect("JSON values serialize")
    }

    pub(crate) fn hash_secrets(&self) -> u64 {
        let names = self.job.list_secret_names();
        keys::compute_short_hash(
            names.iter().flat_map(|(name, _)| [name, self.secrets.get(name).unwrap_or_default(), "\0"]),
        )
    }

    pub(crate) fn get_step_range(&self, section: Section) -> Range<usize> {
        self.section_ranges[section as usize].clone()
    }

    pub(crate) fn get_effect(&self, step_index: usize) -> &EffectStep {
        self.steps[step_index].get_effect().expect("only a step with an effect has tasks")
    }

    /// Whether the rows of `effect` may be in different rate groups. A rate covers all the hosts that rows select.
    pub(crate) fn has_row_groups(&self, effect: &EffectStep) -> bool {
        match effect.group.selector {
            GroupSelector::Constant => false,
            GroupSelector::Template(_) => true,
            GroupSelector::Destination => self.rate_groups[effect.group.index].rules.is_empty(),
        }
    }

    pub(crate) fn list_required_columns(&self) -> Vec<String> {
        self.column_uses.iter().filter(|column| !column.optional).map(|column| column.name.clone()).collect()
    }

    /// Fails if the job uses a column that the input lacks, or uses its text as a number or boolean.
    pub(crate) fn check_columns(&self, input_name: &str, manifest: &Manifest) -> Result<(), Problem> {
        let columns = Columns::new(manifest.columns.clone());
        let check = |column: &ColumnUse| {
            column.check_column_exists(&self.job, input_name, &columns, manifest.is_table)?;
            if manifest.is_text_only { column.reject_text_used_as_number(&self.job, input_name) } else { Ok(()) }
        };
        self.column_uses.iter().try_for_each(check)
    }

    /// The tuned rates replace those of the row steps' groups that have any or, if no group has, of all those groups.
    pub(crate) fn apply_tuning(&mut self, tuning: &Tuning) {
        tuning.apply_to_job_settings(&mut self.job.settings);
        if tuning.rate.is_empty() {
            return;
        }
        let has_no_rates = self.rate_groups.iter().all(|group| group.rules.is_empty());
        for effect in self.steps[self.get_step_range(Section::Steps)].iter().filter_map(CompiledStep::get_effect) {
            let group = &mut self.rate_groups[effect.group.index];
            if has_no_rates || !group.rules.is_empty() {
                group.replace_rates(&tuning.rate);
            }
        }
    }
}

fn list_variable_names(section: Section, has_keyed_state: bool) -> Vec<&'static str> {
    let names: &[&str] = match section {
        Section::Steps => &["row", "steps"],
        Section::Failed => &["row", "steps", "error"],
        Section::Progress | Section::Halted | Section::Done => &["summary", "steps"],
        Section::Source => &["last_run"],
    };
    names.iter().copied().chain((has_keyed_state && names.contains(&"row")).then_some("previous")).collect()
}

fn compile_step(
    entry: &StepEntry,
    compiler: &mut Compiler<'_>,
    kinds: &Kinds,
    rate_groups: &mut Vec<RateGroup>,
) -> Result<CompiledStep, Problem> {
    let (spec, job) = (&entry.spec, compiler.job);
    let reject_if =
        |is_invalid: bool, message: &str| (!is_invalid).ok_or_else(|| job.create_problem(entry.span.clone(), message));
    reject_if(spec.every.is_some() && entry.section != Section::Progress, "`every` belongs on a [[progress]] step")?;
    reject_if(spec.rerun && entry.section != Section::Done, "`rerun` belongs on a [[done]] step")?;
    let is_per_row = spec.when.is_some() || spec.for_each.is_some() || spec.batch.is_some();
    reject_if(is_per_row && entry.section == Section::Source, "a source takes no `when`, `for_each` or `batch`")?;
    reject_if(spec.reconcile.is_some() && entry.section == Section::Source, "a source has no effect to `reconcile`")?;

    let (when, for_each) = (compiler.optional_expr(&spec.when)?, compiler.optional_expr(&spec.for_each)?);
    compiler.variable_names.extend(for_each.is_some().then_some("item"));
    let kind = match kinds.build_action(entry, compiler)?.0 {
        ActionKind::Compute(compute) => {
            let has_send_settings =
                !spec.rate.0.is_empty() || spec.burst.is_some() || spec.batch.is_some() || spec.reconcile.is_some();
            reject_if(
                has_send_settings,
                "this step sends nothing, so it takes no `rate`, `burst`, `batch` or `reconcile`",
            )?;
            StepKind::Compute(compute)
        }
        ActionKind::Send(step) => {
            let mut effect = EffectStep::compile(step, entry, None, compiler, rate_groups)?;
            effect.compile_reconcile(entry, compiler, kinds, rate_groups)?;
            StepKind::Effect(Box::new(effect))
        }
    };
    let (referenced_steps, row_expressions) = (take_referenced_steps(compiler), compiler.take_row_expressions());
    Ok(CompiledStep {
        section: entry.section,
        when,
        for_each,
        on_error: spec.on_error,
        kind,
        referenced_steps,
        row_expressions,
    })
}
