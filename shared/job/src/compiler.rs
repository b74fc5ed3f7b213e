//! Compiles a job's templates, and validates every variable, column and filter name that they reference.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::DeTable;

use crate::column_use::Location;
use crate::template::{ExpressionAnalysis, JINJA, Reference, find_references, list_expression_sources};
use crate::{
    ColumnUse, Escape, Expr, Globals, Job, JsonTemplate, Problem, Scope, Secrets, SpannedValue, StepEntry, Template,
    Text, Vars, filters, spec, suggest_name, value_to_text,
};

/// Which of the values that differ between runs some templates read.
#[derive(Debug, Clone, Default)]
pub struct RunVariableUse {
    pub var_names: BTreeSet<String>,
    pub reads_run: bool,
}

pub struct Compiler<'a> {
    pub job: &'a Job,
    pub secrets: Arc<Secrets>,
    /// The variables in scope for the templates being compiled, in addition to `vars`, `run` and `secret`.
    pub variable_names: Vec<&'static str>,
    /// The names of the steps whose outputs those templates may reference.
    pub earlier_steps: Vec<String>,
    /// Variables with a fixed set of fields, each with its space-separated field names.
    pub known_fields: Vec<(&'static str, &'static str)>,
    /// Covers every template compiled so far.
    pub run_variable_use: RunVariableUse,
    vars: &'a Vars,
    constants: Scope,
    columns: IndexMap<String, ColumnUse>,
    row_expressions: Vec<Expr>,
    referenced_steps: Vec<String>,
    step_settings_tables: OnceLock<Vec<Spanned<DeTable<'a>>>>,
}

impl<'a> Compiler<'a> {
    pub fn new(job: &'a Job, vars: &'a Vars, secrets: Arc<Secrets>) -> Self {
        let constants = Scope::from_globals(Arc::new(Globals::new(vars, &secrets)));
        let fields = vec![("run", "id job row rows started")];
        Self {
            job,
            secrets,
            variable_names: Vec::new(),
            earlier_steps: Vec::new(),
            known_fields: fields,
            run_variable_use: RunVariableUse::default(),
            vars,
            constants,
            columns: IndexMap::new(),
            row_expressions: Vec::new(),
            referenced_steps: Vec::new(),
            step_settings_tables: OnceLock::new(),
        }
    }

    /// Deserializes the keys of `step` that are specific to its type.
    pub fn decode_step_settings<T: DeserializeOwned>(&self, step: &StepEntry) -> Result<T, Problem> {
        self.job.deserialize_table(
            self.step_settings_tables.get_or_init(|| self.job.parse_step_settings_tables())[step.index].clone(),
            &spec::Step::KEYS,
        )
    }

    /// Deserializes the keys of the `reconcile` of `step` that describe its request.
    pub fn decode_lookup_settings<T: DeserializeOwned>(&self, step: &StepEntry) -> Result<T, Problem> {
        let table = self.job.parse_lookup_settings_table(step);
        let table = table.ok_or_else(|| self.job.create_problem(step.span.clone(), "`reconcile` must be a table"))?;
        self.job.deserialize_table(table, &spec::Reconcile::KEYS)
    }

    pub fn into_columns(self) -> Vec<ColumnUse> {
        self.columns.into_values().collect()
    }

    /// Drains the expressions compiled since the last call that need only the row, and that are evaluated whenever
    /// their template or expression is. An error from [`Expr::eval`] on one of them fails a row that reaches it.
    pub fn take_row_expressions(&mut self) -> Vec<Expr> {
        std::mem::take(&mut self.row_expressions)
    }

    /// Drains the names of the steps whose outputs the templates compiled since the last call may read.
    pub fn take_referenced_steps(&mut self) -> Vec<String> {
        std::mem::take(&mut self.referenced_steps)
    }

    /// Calls `compile` for expressions whose errors do not fail the row, such as those evaluated on a response.
    pub fn without_row_expressions<T>(&mut self, compile: impl FnOnce(&mut Self) -> T) -> T {
        let outer_count = self.row_expressions.len();
        let compiled = compile(self);
        self.row_expressions.truncate(outer_count);
        compiled
    }

    /// A scope with only vars and secrets.
    pub fn get_constants(&self) -> &Scope {
        &self.constants
    }

    pub fn create_problem(&self, text: &Text, message: impl Into<String>) -> Problem {
        self.job.create_problem(text.span(), message)
    }

    /// Compiles with `names` in scope as well.
    pub fn with_variables<T>(&mut self, names: &[&'static str], compile: impl FnOnce(&mut Self) -> T) -> T {
        let outer_count = self.variable_names.len();
        self.variable_names.extend(names);
        let compiled = compile(self);
        self.variable_names.truncate(outer_count);
        compiled
    }

    pub fn template(&mut self, text: &Text) -> Result<Template, Problem> {
        self.escaped(text, Escape::None)
    }

    pub fn escaped(&mut self, text: &Text, escape: Escape) -> Result<Template, Problem> {
        self.compile_template_at(text.as_str(), text.span(), escape)
    }

    /// A table of templates, such as headers.
    pub fn templates(&mut self, table: &IndexMap<String, SpannedValue>) -> Result<Vec<(String, Template)>, Problem> {
        let compile = |(name, value): (&String, &SpannedValue)| {
            let source = match value.to_json() {
                serde_json::Value::String(text) => text,
                other => other.to_string(),
            };
            Ok((name.clone(), self.compile_template_at(&source, value.span(), Escape::None)?))
        };
        table.iter().map(compile).collect()
    }

    pub fn json(&mut self, value: &SpannedValue) -> Result<JsonTemplate, Problem> {
        JsonTemplate::compile(&value.to_json(), &mut |source| {
            self.compile_template_at(source, value.span(), Escape::None)
        })
    }

    /// An expression, with or without `{{ }}` around it.
    pub fn expr(&mut self, text: &Text) -> Result<Expr, Problem> {
        if text.as_str().trim_start().starts_with("{{") {
            // Unlike a template, a condition tolerates a missing value.
            let template = self.without_row_expressions(|compiler| {
                compiler.compile_template_at(text.as_str().trim(), text.span(), Escape::None)
            })?;
            let expr = template
                .as_expr()
                .ok_or_else(|| self.create_problem(text, "this must be one expression").help("leave out the {{ }}"))?;
            self.row_expressions.extend(
                ExpressionAnalysis::parse(expr.get_source())
                    .map_or_default(|analysis| analysis.list_row_only_conversions()),
            );
            return Ok(expr.clone());
        }
        let expr = Expr::compile(text.as_str()).map_err(|message| {
            let problem = self.create_problem(text, format!("invalid expression: {message}"));
            if text.as_str().contains(" = ") { problem.help("compare with ==") } else { problem }
        })?;
        self.check_references(text.as_str(), text.span(), true)?;
        if let Some(analysis) = self.analyze_expression(expr.get_source(), &text.span())? {
            self.row_expressions.extend(analysis.list_row_only_conversions());
        }
        Ok(expr)
    }

    pub fn optional_expr(&mut self, text: &Option<Text>) -> Result<Option<Expr>, Problem> {
        text.as_ref().map(|text| self.expr(text)).transpose()
    }

    pub fn optional_template(&mut self, text: &Option<Text>) -> Result<Option<Template>, Problem> {
        text.as_ref().map(|text| self.template(text)).transpose()
    }

    /// Renders a template that may use only vars and secrets.
    pub fn constant(&mut self, text: &Text) -> Result<String, Problem> {
        let names = std::mem::take(&mut self.variable_names);
        let template = self.template(text);
        self.variable_names = names;
        template?.render(&self.constants).map_err(|message| self.create_problem(text, message))
    }

    /// A column's name, or a template.
    pub fn compile_key(&mut self, text: &Text) -> Result<Template, Problem> {
        if text.as_str().contains("{{") {
            return self.template(text);
        }
        self.record_column_use(
            text.as_str(),
            false,
            Location { fragment: text.as_str().to_owned(), near: text.span() },
        );
        Ok(Template::from_expr(Expr::from_column_name(text.as_str())))
    }

    fn compile_template_at(&mut self, source: &str, span: Range<usize>, escape: Escape) -> Result<Template, Problem> {
        let template = Template::compile(source, escape, &self.constants)
            .map_err(|message| self.job.create_problem(span.clone(), format!("invalid template: {message}")))?;
        self.check_references(source, span.clone(), false)?;
        for expression in list_expression_sources(source) {
            match self.analyze_expression(expression, &span)?.filter(|_| !template.has_blocks()) {
                Some(analysis) if analysis.depends_only_on_row() => {
                    self.row_expressions.extend(Expr::compile(expression))
                }
                Some(analysis) => self.row_expressions.extend(analysis.list_row_only_conversions()),
                None => {}
            }
        }
        Ok(template)
    }

    /// Records the columns that `source` uses as numbers or booleans, and masks the values it derives from secrets.
    /// Returns an error if it uses a response header as a number or a boolean, which would fail only after the request.
    fn analyze_expression<'s>(
        &mut self,
        source: &'s str,
        span: &Range<usize>,
    ) -> Result<Option<ExpressionAnalysis<'s>>, Problem> {
        let Some(analysis) = ExpressionAnalysis::parse(source) else { return Ok(None) };
        if self.variable_names.iter().any(|name| matches!(*name, "reply" | "page"))
            && let Some(header) = analysis.find_typed_header_use()
        {
            let message = format!("`{header}` is text, and is used here as a number or a boolean");
            let problem = self.job.create_problem(span.clone(), message);
            return Err(problem.help("convert it first with `| int`, `| float` or `| bool`"));
        }
        for typed_use in analysis.list_numeric_or_boolean_column_uses() {
            if let Some(column) = self.columns.get_mut(&typed_use.column) {
                column
                    .typed_use
                    .get_or_insert((typed_use.kind, Location { fragment: source.to_owned(), near: span.clone() }));
            }
        }
        for value in analysis.list_secret_derivations().iter().filter_map(|expr| expr.eval(&self.constants).ok()) {
            // Text that contains the secret, such as `Bearer TOKEN`, is masked only in that part.
            if (value.as_str().is_some() || value.is_number())
                && let Ok(text) = value_to_text(&value)
                && self.secrets.mask(&text) == text
            {
                self.secrets.add_masked_value(&text);
            }
        }
        Ok(Some(analysis))
    }

    fn record_column_use(&mut self, name: &str, optional: bool, location: Location) {
        let create_column = || ColumnUse { name: name.to_owned(), optional, location, typed_use: None };
        self.columns.entry(name.to_owned()).or_insert_with(create_column).optional |= optional;
    }

    fn check_references(&mut self, source: &str, span: Range<usize>, is_expression: bool) -> Result<(), Problem> {
        let free_variables = match is_expression {
            true => JINJA.compile_expression_owned(source.to_owned()).map(|expr| expr.undeclared_variables(false)),
            false => JINJA.template_from_str(source).map(|template| template.undeclared_variables(false)),
        };
        let free_variables = free_variables.unwrap_or_default();
        for reference in &find_references(source, is_expression) {
            match (reference.root.as_str(), reference.keys.first()) {
                ("steps", Some(name)) if self.earlier_steps.iter().rev().any(|step| step == name) => {
                    self.referenced_steps.push(name.clone());
                }
                ("steps", _) => self.referenced_steps.extend_from_slice(&self.earlier_steps),
                ("vars", Some(name)) => drop(self.run_variable_use.var_names.insert(name.clone())),
                ("vars", None) => self.run_variable_use.var_names.extend(self.vars.keys().cloned()),
                ("run", _) => self.run_variable_use.reads_run = true,
                _ => {}
            }
            // `undeclared_variables` misses the operand of a slice. Only a block can shadow a variable.
            let is_job_variable = self.variable_names.contains(&reference.root.as_str()) && !source.contains("{%");
            if !reference.is_filter && !is_job_variable && !free_variables.contains(&reference.root) {
                continue;
            }
            let location = Location { fragment: source[reference.span.clone()].to_owned(), near: span.clone() };
            if let Err((message, help)) = self.check_reference(reference) {
                return Err(location.create_problem(self.job, message).help(help));
            }
            if let ("row", [column, ..]) = (reference.root.as_str(), reference.keys.as_slice()) {
                self.record_column_use(column, reference.optional, location);
            }
        }
        Ok(())
    }

    fn check_reference(&self, reference: &Reference) -> Result<(), (String, String)> {
        let (root, key) = (reference.root.as_str(), reference.keys.first().map(String::as_str));
        let check_known = |description: &str, name: &str, known: Vec<&str>| match known.contains(&name) {
            true => Ok(()),
            false => Err((format!("there is no {description} `{name}`"), suggest_name(name, known))),
        };
        if reference.is_filter {
            return check_known("filter", root, filters::list_filter_names());
        }
        let roots = self.variable_names.iter().copied().chain(["vars", "run", "secret"]);
        if !JINJA.globals().any(|(name, _)| name == root) {
            check_known("variable", root, roots.collect())?;
        }
        match (root, key) {
            ("secret", Some(name)) if self.secrets.get(name).is_some() => Ok(()),
            ("secret", _) => Err((
                "the argument of secret() must be a string literal".into(),
                "write it like secret('API_TOKEN')".into(),
            )),
            (_, None) => Ok(()),
            _ if reference.optional => Ok(()),
            ("vars", Some(name)) => {
                check_known("var", name, self.vars.keys().map(String::as_str).collect()).map_err(|(message, help)| {
                    (message, format!("{help}\nto make a new one, add it to [vars] or pass --var {name}=VALUE"))
                })
            }
            (_, Some(name))
                if let Some((_, fields)) = self.known_fields.iter().find(|(variable, _)| *variable == root) =>
            {
                check_known(&format!("field of `{root}` named"), name, fields.split_whitespace().collect())
            }
            ("steps", Some(name)) if self.earlier_steps.iter().rev().any(|step| step == name) => Ok(()),
            ("steps", Some(name)) => {
                check_known("earlier step named", name, self.earlier_steps.iter().map(String::as_str).collect())
            }
            ("previous", Some(name)) => {
                check_known("step named", name, self.job.steps.iter().map(|step| step.name.as_str()).collect())
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn row_expressions_are_those_that_every_evaluation_reaches() {
        let job = Job::parse("job.toml", "[[steps]]\ntype = 'set'").unwrap();
        let vars = Vars::new();
        let mut compiler = Compiler::new(&job, &vars, Arc::default());
        compiler.variable_names = vec!["row", "item"];
        let source = "{{ row.a }} {{ item ~ row.b | int }} {{ row.c | int if item }} {{ item and row.d > 1 }} {{ [row.e > 1, item] }}";
        compiler.compile_template_at(source, 0..0, Escape::None).unwrap();
        compiler.compile_template_at("{% if item %}{{ row.f | int }}{% endif %}", 0..0, Escape::None).unwrap();
        let expressions = compiler.take_row_expressions();
        assert_eq!(expressions.iter().map(Expr::get_source).collect::<Vec<_>>(), ["row.a", "row.b | int", "row.e > 1"]);
        assert!(compiler.take_row_expressions().is_empty());
    }

    #[test]
    fn every_way_to_read_a_step_output_is_recorded() {
        let job = Job::parse("job.toml", "[[steps]]\ntype = 'set'").unwrap();
        let vars = Vars::new();
        let mut compiler = Compiler::new(&job, &vars, Arc::default());
        (compiler.variable_names, compiler.earlier_steps) = (vec!["row", "steps"], vec!["a".into(), "b".into()]);
        for (source, expected) in [
            ("{{ steps.a.id[:5] }}", &["a"][..]),
            ("{% for x in steps['b'][1:] %}{{ x }}{% endfor %}", &["b"]),
            ("{% macro f(x=steps.a) %}{{ x }}{% endmacro %}{{ f() }}", &["a"]),
            ("{% set steps = steps %}{{ steps | tojson }}", &["a", "b", "a", "b", "a", "b"]),
            ("{{ steps[row.name] }}", &["a", "b"]),
            ("steps {{ row.steps }}", &[]),
        ] {
            compiler.compile_template_at(source, 0..0, Escape::None).unwrap();
            assert_eq!(compiler.take_referenced_steps(), expected, "{source}");
        }
    }

    #[test]
    fn only_an_unconverted_cell_is_refused_as_text() {
        let job = Job::parse("job.toml", "[[steps]]\ntype = 'set'").unwrap();
        let vars = Vars::new();
        let mut compiler = Compiler::new(&job, &vars, Arc::default());
        compiler.variable_names = vec!["row"];
        let source =
            "{{ row.a > 1 }}{{ row.b | int > 1 }}{{ row.c == '1' }}{% if row['d'] == true %}{{ 2 * row.e }}{% endif %}";
        compiler.compile_template_at(source, 0..0, Escape::None).unwrap();
        let refused = compiler
            .into_columns()
            .into_iter()
            .filter(|column| column.reject_text_used_as_number(&job, "in.csv").is_err());
        assert_eq!(refused.map(|column| column.name).collect::<Vec<_>>(), ["a", "d", "e"]);
    }
}
