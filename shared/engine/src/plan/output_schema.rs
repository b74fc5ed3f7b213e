//! The part of a job that defines its outputs. It needs no secrets, so anyone can render a run's results.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use paceline_job::{
    Compiler, Expr, Globals, Job, Problem, Row, Scope, ScopeData, Section, Template, Text, Vars, json, spec,
    strip_seals, trim_blank,
};

use super::kinds::Kinds;
use crate::model::RowFailure;
use crate::storage::keys;

pub(crate) struct OutputSchema {
    step_names: Vec<Arc<str>>,
    /// For each step, according to its type.
    may_have_effect: Vec<bool>,
    key: Option<Template>,
    requires_key: bool,
    /// The sorted indexes of the steps whose outputs `columns` and `totals` may read.
    pub referenced_steps: Vec<u16>,
    pub columns: Vec<(String, Expr)>,
    pub totals: Vec<(String, AggregateKind, Expr)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum AggregateKind {
    Sum,
    Count,
    CountBy,
}

fn split_total(total: &spec::Total) -> (AggregateKind, &Text) {
    match total {
        spec::Total::Sum(text) => (AggregateKind::Sum, text),
        spec::Total::Count(text) => (AggregateKind::Count, text),
        spec::Total::CountBy(text) => (AggregateKind::CountBy, text),
    }
}

impl OutputSchema {
    /// For readers of results, which have no plan.
    pub fn compile_from_job(job: &Job, vars: &Vars, kinds: &Kinds) -> Result<Self, Problem> {
        Self::compile(&mut Compiler::new(job, vars, Arc::default()), kinds)
    }

    pub fn compile(compiler: &mut Compiler<'_>, kinds: &Kinds) -> Result<Self, Problem> {
        let (steps, settings) = (&compiler.job.steps, &compiler.job.settings);
        let total_texts = settings.totals.values().map(|total| split_total(total).1);
        let mut texts = settings.key.iter().chain(settings.columns.values()).chain(total_texts);
        if let Some(text) = texts.find(|text| text.as_str().contains("secret(")) {
            return Err(compiler.create_problem(text, "a secret here would be written to the results"));
        }
        compiler.variable_names = vec!["row"];
        let key = settings.key.as_ref().map(|key| compiler.compile_key(key)).transpose()?;
        compiler.variable_names.push("steps");
        compiler.earlier_steps =
            steps.iter().filter(|step| step.section == Section::Steps).map(|step| step.name.clone()).collect();
        let columns = settings.columns.iter().map(|(name, text)| Ok((name.clone(), compiler.expr(text)?)));
        let columns = columns.collect::<Result<_, Problem>>()?;
        let totals = settings.totals.iter().map(|(name, total)| {
            let (kind, text) = split_total(total);
            Ok((name.clone(), kind, compiler.expr(text)?))
        });
        Ok(Self {
            totals: totals.collect::<Result<_, Problem>>()?,
            referenced_steps: take_referenced_steps(compiler),
            requires_key: settings.remember,
            step_names: steps.iter().map(|step| step.name.as_str().into()).collect(),
            may_have_effect: steps.iter().map(|step| kinds.may_have_effect(step)).collect(),
            key,
            columns,
        })
    }

    pub fn get_step_name(&self, step_index: impl Into<usize>) -> &Arc<str> {
        &self.step_names[step_index.into()]
    }

    pub fn may_have_effect(&self, step_index: impl Into<usize>) -> bool {
        self.may_have_effect[step_index.into()]
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// `row_number` is 0 for a hook.
    pub fn build_scope(
        &self,
        globals: &Arc<Globals>,
        row_number: u64,
        row: &Row,
        outputs: impl IntoIterator<Item = (u16, Bytes)>,
    ) -> ScopeData {
        let steps =
            outputs.into_iter().map(|(index, output)| (self.get_step_name(index).clone(), json::read_value(&output)));
        let (globals, row) = (globals.clone(), row.clone().into_value());
        ScopeData { globals, row_number, row, steps: steps.collect(), extras: Default::default() }
    }

    /// The label under which `failure` is counted.
    pub fn format_error_kind(&self, failure: &RowFailure) -> String {
        format!("{}: {}", self.get_step_name(failure.step_index), failure.detail.kind)
    }

    /// `None` if the job has no key, or the row's is blank or missing. A secret in a source's row stays masked.
    pub fn render_key(&self, globals: &Arc<Globals>, row_number: u64, row: &Row) -> Result<Option<String>, String> {
        let Some(template) = &self.key else { return Ok(None) };
        let scope = Scope::from(self.build_scope(globals, row_number, &row.transform_json(strip_seals), []));
        match template.render(&scope) {
            Ok(key) => Ok(Some(key).filter(|key| !trim_blank(key).is_empty())),
            Err(_) if template.as_expr().is_some_and(|expr| matches!(expr.try_lookup(&scope), Ok(None))) => Ok(None),
            Err(message) => Err(format!("`key`: {message}")),
        }
    }

    /// Why a row whose key rendered as `key` must not be sent.
    pub fn find_key_error(&self, key: &Result<Option<String>, String>) -> Option<String> {
        match key {
            Ok(None) if self.requires_key => {
                Some("the row's `key` is blank, so `remember` could never recognise it".into())
            }
            key => key.as_ref().err().cloned(),
        }
    }

    /// The lane of a row in a job that has a key.
    pub fn find_lane(&self, globals: &Arc<Globals>, row_index: u64, row: &Row, lane_count: u16) -> u16 {
        let key = self.render_key(globals, row_index + 1, row).unwrap_or_default();
        (key.map_or(row_index, |key| keys::compute_short_hash([key])) % u64::from(lane_count)) as u16
    }
}

/// The sorted indexes of the steps that the templates compiled since the last call may read.
pub(super) fn take_referenced_steps(compiler: &mut Compiler<'_>) -> Vec<u16> {
    let names: HashSet<String> = compiler.take_referenced_steps().into_iter().collect();
    compiler.job.steps.iter().zip(0..).filter(|(step, _)| names.contains(&step.name)).map(|(_, index)| index).collect()
}
