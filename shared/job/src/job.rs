//! Parses a job file, keeping source spans for error messages.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::spanned::convert_toml_to_json;
use crate::{JobName, Problem, Vars, spec, suggest_name, template};

const MAX_JOB_BYTES: usize = 256 * 1024;
const MAX_LANES: u16 = 256;
const MAX_CONCURRENCY: u16 = 4096;
/// The settings that do not affect what is sent.
const TUNING_KEYS: [&str; 22] = [
    "concurrency",
    "lanes",
    "chunk",
    "on_error",
    "max_failures",
    "max_streak",
    "outage_timeout",
    "max_tokens_total",
    "repeat",
    "incremental",
    "schedule",
    "vars",
    "columns",
    "totals",
    "rate",
    "burst",
    "rate_group",
    "reconcile",
    "cost",
    "retry",
    "timeout",
    "every",
];

/// The top-level key under which a step is declared, which determines when it runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Steps,
    Failed,
    Progress,
    Halted,
    Done,
    Source,
}

impl Section {
    pub const ALL: [Section; 6] = [Self::Steps, Self::Failed, Self::Progress, Self::Halted, Self::Done, Self::Source];

    pub fn get_key(self) -> &'static str {
        match self {
            Self::Steps => "steps",
            Self::Failed => "failed",
            Self::Progress => "progress",
            Self::Halted => "halted",
            Self::Done => "done",
            Self::Source => "source",
        }
    }
}

#[derive(Debug, Clone)]
pub struct StepEntry {
    pub section: Section,
    pub name: String,
    pub spec: spec::Step,
    pub span: Range<usize>,
    /// The index in [`Job::steps`].
    pub(crate) index: usize,
}

impl StepEntry {
    /// The step's `reconcile` as an idempotent step of its own.
    pub fn build_lookup_entry(&self) -> Option<StepEntry> {
        let spec::Reconcile { rate, rate_group, retry, timeout, .. } = self.spec.reconcile.clone()?;
        let spec = spec::Step {
            idempotent: Some(true),
            key_lifetime: None,
            rate,
            burst: None,
            rate_group,
            cost: None,
            concurrency: None,
            retry,
            timeout,
            batch: None,
            ..self.spec.clone()
        };
        Some(StepEntry { spec, ..self.clone() })
    }
}

#[derive(Debug, Clone)]
pub struct Job {
    pub name: JobName,
    pub file: String,
    /// The base directory for relative paths in the job.
    pub directory: PathBuf,
    pub text: Arc<str>,
    pub settings: spec::Settings,
    /// The steps of every section, in the order of [`Section::ALL`].
    pub steps: Vec<StepEntry>,
    /// The same document without spans.
    table: Arc<toml::Table>,
}

impl Job {
    /// Returns an error if `step`, which does not use HTTP, sets `retry.on`, which would have no effect.
    pub fn check_no_retry_statuses(&self, step: &StepEntry) -> Result<(), Problem> {
        let message = "`retry.on` lists HTTP statuses, which this step does not receive";
        let create_problem = || self.create_problem(step.span.clone(), message);
        step.spec
            .retry
            .on
            .is_none()
            .ok_or_else(|| create_problem().help("remove it; transient errors are retried by default"))
    }

    /// `file` is shown in errors, and its stem is the job's default name.
    pub fn parse(file: &str, text: &str) -> Result<Job, Problem> {
        if text.len() > MAX_JOB_BYTES {
            return Err(Problem::new(format!("{file} is over the 256 KB limit for a job file"))
                .help("the job comes first and the input second: paceline run JOB.toml INPUT"));
        }
        let stem = Path::new(file).file_stem().unwrap_or_default();
        let mut job = Job {
            name: JobName::default(),
            file: file.to_owned(),
            directory: std::path::absolute(file)
                .ok()
                .and_then(|path| Some(path.parent()?.to_owned()))
                .unwrap_or_default(),
            text: text.trim_start_matches('\u{feff}').into(),
            settings: spec::Settings::default(),
            steps: Vec::new(),
            table: Arc::default(),
        };
        let text = job.text.clone();
        let mut document = DeTable::parse(&text).map_err(|error| job.convert_toml_error(&error, &[]))?.into_inner();
        job.table = Arc::new(job.deserialize_table(Spanned::new(0..0, document.clone()), &[])?);
        for section in Section::ALL {
            for (position, table) in job.take_section_tables(&mut document, section)?.into_iter().enumerate() {
                job.add_step(section, position, table)?;
            }
        }
        job.settings = job.deserialize_table(Spanned::new(0..0, document), &Section::ALL.map(Section::get_key))?;
        let (name, span) = match &job.settings.name {
            Some(name) => (name.as_str().into(), name.span()),
            None => (stem.to_string_lossy(), 0..0),
        };
        job.name = name.parse().map_err(|problem: Problem| problem.with_location(file, &text, span))?;
        job.validate_settings()?;
        Ok(job)
    }

    /// The type-specific keys of each step. They borrow from `self.text`, so `Job` cannot store them.
    pub(crate) fn parse_step_settings_tables(&self) -> Vec<Spanned<DeTable<'_>>> {
        let mut tables = self.parse_step_tables();
        tables.iter_mut().for_each(|table| drop(take_common_step_keys(table)));
        tables
    }

    /// The keys of a step's `reconcile` that describe its request.
    pub(crate) fn parse_lookup_settings_table(&self, step: &StepEntry) -> Option<Spanned<DeTable<'_>>> {
        let value = self.parse_step_tables().swap_remove(step.index).into_inner().remove("reconcile")?;
        let (span, DeValue::Table(mut table)) = (value.span(), value.into_inner()) else { return None };
        spec::Reconcile::KEYS.iter().for_each(|key| drop(table.remove(*key)));
        Some(Spanned::new(span, table))
    }

    fn parse_step_tables(&self) -> Vec<Spanned<DeTable<'_>>> {
        let mut document = DeTable::parse(&self.text).expect("`Job::parse` validated the text").into_inner();
        let tables = Section::ALL.map(|section| self.take_section_tables(&mut document, section).unwrap_or_default());
        tables.into_iter().flatten().collect()
    }

    pub fn get_source(&self) -> Option<&StepEntry> {
        self.steps.iter().find(|step| step.section == Section::Source)
    }

    pub fn create_problem(&self, span: Range<usize>, message: impl Into<String>) -> Problem {
        Problem::new(message).with_location(&self.file, &self.text, span)
    }

    /// The job's vars with `overrides` applied, each read as the type of its default.
    pub fn resolve_vars(&self, overrides: &[(String, String)]) -> Result<Vars, Problem> {
        let mut vars: Vars =
            self.settings.vars.iter().map(|(name, value)| (name.clone(), convert_toml_to_json(value))).collect();
        for (name, text) in overrides {
            let value = match vars.get(name) {
                None if !self.text.contains(name.as_str()) => {
                    return Err(Problem::new(format!("{} has no var `{name}`", self.file)).help(if vars.is_empty() {
                        "add it to [vars], and use it as {{ vars.NAME }}".into()
                    } else {
                        suggest_name(name, vars.keys())
                    }));
                }
                None | Some(serde_json::Value::String(_)) => text.as_str().into(),
                Some(default) => serde_json::from_str(text).map_err(|_| {
                    Problem::new(format!("`{text}` has the wrong type for the var `{name}`"))
                        .help(format!("write it like its default, {default}"))
                })?,
            };
            vars.insert(name.clone(), value);
        }
        Ok(vars)
    }

    /// Every name passed to `secret()`, with the span of its first use.
    pub fn list_secret_names(&self) -> Vec<(String, Range<usize>)> {
        fn collect_names(value: &toml::Value, names: &mut BTreeSet<String>) {
            match value {
                toml::Value::String(text) => names.extend(template::find_secret_names(text)),
                toml::Value::Array(list) => list.iter().for_each(|value| collect_names(value, names)),
                toml::Value::Table(table) => table.values().for_each(|value| collect_names(value, names)),
                _ => {}
            }
        }
        let mut names = BTreeSet::new();
        self.table.values().for_each(|value| collect_names(value, &mut names));
        let span = |name: &str| {
            let call = self.text.find("secret(").unwrap_or(0);
            self.text[call..].find(name).map_or(0..0, |at| call + at..call + at + name.len())
        };
        names.into_iter().map(|name| (name.clone(), span(&name))).collect()
    }

    /// Whether the jobs differ only in rate, retry, timeout and reporting settings, which may change during a run.
    pub fn sends_same_requests_as(&self, other: &Job) -> bool {
        self.get_settings_that_affect_requests() == other.get_settings_that_affect_requests()
    }

    pub fn has_same_outputs_as(&self, other: &Job) -> bool {
        let outputs = |job: &Job| ["columns", "totals"].map(|key| job.table.get(key).map(ToString::to_string));
        outputs(self) == outputs(other)
    }

    /// The `key`, `remember` and row steps as text that is equal for jobs that render a row in the same way.
    pub fn describe_row_steps(&self) -> String {
        let settings = self.get_settings_that_affect_requests();
        serde_json::json!([settings["key"], settings["remember"], settings["steps"]]).to_string()
    }

    /// The step's settings, other than its name and those that may change during a run.
    pub fn describe_step(&self, step: &StepEntry) -> String {
        let position = step.index - self.steps.partition_point(|other| (other.section as u8) < step.section as u8);
        let section = &self.table[step.section.get_key()];
        let mut settings = convert_toml_to_json(section.get(position).unwrap_or(section));
        remove_tuning_keys(&mut settings);
        settings.as_object_mut().map(|table| table.remove("name"));
        settings.to_string()
    }

    pub fn reads_last_run(&self) -> bool {
        self.get_source().is_some_and(|source| self.describe_step(source).contains("last_run"))
    }

    fn get_settings_that_affect_requests(&self) -> serde_json::Value {
        let mut job = convert_toml_to_json(&toml::Value::Table(toml::Table::clone(&self.table)));
        remove_tuning_keys(&mut job);
        for section in Section::ALL {
            match job.get_mut(section.get_key()) {
                Some(serde_json::Value::Array(steps)) => steps.iter_mut().for_each(remove_tuning_keys),
                Some(step) => remove_tuning_keys(step),
                None => {}
            }
        }
        job
    }

    fn take_section_tables<'a>(
        &self,
        document: &mut DeTable<'a>,
        section: Section,
    ) -> Result<Vec<Spanned<DeTable<'a>>>, Problem> {
        let key = section.get_key();
        let Some(value) = document.remove(key) else { return Ok(Vec::new()) };
        let span = value.span();
        let create_shape_error = || match section {
            Section::Source => self.create_problem(span.clone(), "a job has one source").help("write it as [source]"),
            _ => self
                .create_problem(span.clone(), format!("`{key}` is a list of steps"))
                .help(format!("start each with [[{key}]]")),
        };
        let values = match (section, value.get_ref()) {
            (Section::Source, _) => vec![value],
            (_, DeValue::Array(list)) => list.iter().cloned().collect(),
            _ => return Err(create_shape_error()),
        };
        let table = |value: Spanned<DeValue<'a>>| match (value.span(), value.into_inner()) {
            (span, DeValue::Table(table)) => Ok(Spanned::new(span, table)),
            _ => Err(create_shape_error()),
        };
        values.into_iter().map(table).collect()
    }

    fn add_step(&mut self, section: Section, position: usize, mut table: Spanned<DeTable<'_>>) -> Result<(), Problem> {
        let span = table.span();
        let spec: spec::Step = self.deserialize_table(take_common_step_keys(&mut table), &[])?;
        let name = match (&spec.name, section) {
            (Some(name), _) => name.as_str().to_owned(),
            (None, Section::Source) => "source".to_owned(),
            (None, Section::Steps) => format!("step{}", position + 1),
            (None, _) => format!("{}{}", section.get_key(), position + 1),
        };
        if self.steps.iter().any(|step| step.name == name) {
            let span = spec.name.as_ref().map_or(span, |name| name.span());
            return Err(self
                .create_problem(span, format!("two steps are named `{name}`"))
                .help("give each its own `name`"));
        }
        self.steps.push(StepEntry { section, name, spec, span, index: self.steps.len() });
        Ok(())
    }

    fn validate_settings(&self) -> Result<(), Problem> {
        let settings = &self.settings;
        let at = |key: &str, message: String| {
            self.create_problem(self.text.find(key).map_or(0..0, |at| at..at + key.len()), message)
        };
        if !self.steps.iter().any(|step| step.section == Section::Steps) {
            return Err(Problem::new(format!("{} has no steps", self.file))
                .help("add [[steps]] with type = \"http\" and a url, or let `paceline init INPUT` write a job"));
        }
        if settings.lanes.get() > MAX_LANES {
            return Err(at("lanes", format!("a job may have {MAX_LANES} lanes at most")));
        }
        if settings.concurrency.is_some_and(|concurrency| concurrency.get() > MAX_CONCURRENCY) {
            return Err(at("concurrency", format!("`concurrency` may be {MAX_CONCURRENCY} at most"))
                .help("add `lanes` for more"));
        }
        if settings.remember && settings.key.is_none() {
            return Err(at("remember", "`remember` needs a `key`".into())
                .help("add key = \"COLUMN\" to say which rows are the same"));
        }
        Ok(())
    }

    pub(crate) fn deserialize_table<T: DeserializeOwned>(
        &self,
        table: Spanned<DeTable<'_>>,
        other_keys: &[&str],
    ) -> Result<T, Problem> {
        let value = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
        T::deserialize(ValueDeserializer::from(value)).map_err(|error| self.convert_toml_error(&error, other_keys))
    }

    /// Converts a deserialization error to a [`Problem`], with a suggestion for an unknown key or value.
    fn convert_toml_error(&self, error: &toml::de::Error, other_keys: &[&str]) -> Problem {
        let (message, span) = (error.message(), error.span().unwrap_or(0..0));
        let mut quoted = message.split('`').skip(1).step_by(2);
        match quoted.next() {
            Some(key) if message.starts_with("unknown field") => {
                let known = quoted.chain(other_keys.iter().copied().filter(|other| *other != key));
                self.create_problem(span, format!("unknown key `{key}`")).help(suggest_name(key, known))
            }
            Some(value) if message.starts_with("unknown variant") => {
                self.create_problem(span, format!("unknown value `{value}`")).help(suggest_name(value, quoted))
            }
            Some(key) if message.starts_with("missing field") => {
                self.create_problem(span, format!("`{key}` is missing here"))
            }
            _ if let Some((_, integer_type)) = message.split_once("nonzero ") => {
                let range = match integer_type {
                    "u16" => format!("from 1 to {}", u16::MAX),
                    "u32" => format!("from 1 to {}", u32::MAX),
                    _ => "above 0".to_owned(),
                };
                self.create_problem(span, format!("this must be a whole number {range}"))
            }
            _ if message.ends_with("expected a string") => self
                .create_problem(span, message)
                .help("put it in quotes, with its unit if it has one, like \"20s\" or \"5/s\""),
            _ => self.create_problem(span, message),
        }
    }
}

fn remove_tuning_keys(value: &mut serde_json::Value) {
    value.as_object_mut().into_iter().for_each(|table| table.retain(|key, _| !TUNING_KEYS.contains(&key.as_str())));
}

fn take_common_step_keys<'a>(step: &mut Spanned<DeTable<'a>>) -> Spanned<DeTable<'a>> {
    let common = spec::Step::KEYS.iter().filter_map(|key| step.get_mut().remove_entry(*key)).collect();
    Spanned::new(step.span(), common)
}
