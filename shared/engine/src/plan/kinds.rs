//! The registry of the step and source types that a job may name.

use indexmap::IndexMap;
use paceline_job::{Compiler, Problem, Section, StepEntry, spec, suggest_name};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::step::{Action, ActionKind, DynStep};

type BuildFn = dyn Fn(&StepEntry, &mut Compiler<'_>) -> Result<Action, Problem> + Send + Sync;

struct Kind {
    build: Box<BuildFn>,
    generate_schema: fn(&mut SchemaGenerator) -> Schema,
    may_have_effect: bool,
}

#[derive(Default)]
pub struct Kinds {
    steps: IndexMap<&'static str, Kind>,
    sources: IndexMap<&'static str, Kind>,
    /// With the step type that it resembles.
    lookup: Option<(&'static str, Kind)>,
}

/// Builds a step from `S`, the keys of its table that are specific to its type.
pub trait Builder<S>: Fn(S, &StepEntry, &mut Compiler<'_>) -> Result<Action, Problem> + Send + Sync + 'static {}

impl<S, F: Fn(S, &StepEntry, &mut Compiler<'_>) -> Result<Action, Problem> + Send + Sync + 'static> Builder<S> for F {}

impl Kind {
    fn new<S: DeserializeOwned + JsonSchema>(build: impl Builder<S>) -> Self {
        Self {
            build: Box::new(move |entry, compiler| build(compiler.decode_step_settings(entry)?, entry, compiler)),
            generate_schema: S::json_schema,
            may_have_effect: true,
        }
    }
}

impl Kinds {
    /// Registers a step type.
    pub fn step<S: DeserializeOwned + JsonSchema>(mut self, name: &'static str, build: impl Builder<S>) -> Self {
        self.steps.insert(name, Kind::new(build));
        self
    }

    /// Registers a step type that always builds an [`Action::compute`].
    pub fn compute_step<S: DeserializeOwned + JsonSchema>(
        mut self,
        name: &'static str,
        build: impl Builder<S>,
    ) -> Self {
        self.steps.insert(name, Kind { may_have_effect: false, ..Kind::new(build) });
        self
    }

    /// Registers a source type.
    ///
    /// A source is a step that sees `position`, which is null at first, and `pages`, the number of pages read. Its
    /// output is `{"rows": [...], "next": POSITION}`, with a null `next` on the last page.
    pub fn source<S: DeserializeOwned + JsonSchema>(mut self, name: &'static str, build: impl Builder<S>) -> Self {
        self.sources.insert(name, Kind::new(build));
        self
    }

    /// Registers the request that `reconcile` describes. Its output is a [`crate::step::LookupResult`].
    ///
    /// The lookups of a step of the type `step_type` count against that step's rate.
    pub fn lookup<S: DeserializeOwned + JsonSchema>(self, step_type: &'static str, build: impl Builder<S>) -> Self {
        let kind = Kind {
            build: Box::new(move |entry, compiler| build(compiler.decode_lookup_settings(entry)?, entry, compiler)),
            generate_schema: S::json_schema,
            may_have_effect: true,
        };
        Self { lookup: Some((step_type, kind)), ..self }
    }

    pub(super) fn has_type_of_lookups(&self, entry: &StepEntry) -> bool {
        self.lookup.as_ref().is_some_and(|(step_type, _)| *step_type == entry.spec.kind.as_str())
    }

    pub(super) fn build_lookup(
        &self,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
    ) -> Result<Box<dyn DynStep>, Problem> {
        match self.lookup.as_ref().map(|(_, kind)| (kind.build)(entry, compiler)).transpose()? {
            Some(Action(ActionKind::Send(step))) => Ok(step),
            _ => Err(compiler.job.create_problem(entry.span.clone(), "this program has no lookup for `reconcile`")),
        }
    }

    pub(crate) fn may_have_effect(&self, entry: &StepEntry) -> bool {
        self.steps.get(entry.spec.kind.as_str()).is_none_or(|kind| kind.may_have_effect)
    }

    pub(super) fn build_action(&self, entry: &StepEntry, compiler: &mut Compiler<'_>) -> Result<Action, Problem> {
        let kinds = if entry.section == Section::Source { &self.sources } else { &self.steps };
        let name = entry.spec.kind.as_str();
        let Some(kind) = kinds.get(name) else {
            let problem = compiler.create_problem(&entry.spec.kind, format!("there is no type `{name}`"));
            return Err(problem.help(suggest_name(name, kinds.keys())));
        };
        (kind.build)(entry, compiler)
    }

    /// The JSON Schema of a job file that uses these types.
    pub fn build_schema(&self) -> Value {
        let mut generator = SchemaGenerator::default();
        let common = spec::Step::json_schema(&mut generator).to_value();
        let mut build_one_of = |kinds: &IndexMap<&str, Kind>| {
            let alternatives = kinds.iter().map(|(name, kind)| {
                let mut schema = (kind.generate_schema)(&mut generator).to_value();
                for (key, property) in common["properties"].as_object().into_iter().flatten() {
                    schema["properties"][key] = property.clone();
                }
                schema["properties"]["type"] = json!({ "const": name });
                json!({ "allOf": [schema, { "required": ["type"] }] })
            });
            json!({ "oneOf": alternatives.collect::<Vec<_>>() })
        };
        let (step, source) = (build_one_of(&self.steps), build_one_of(&self.sources));
        let lookup = self.lookup.as_ref().map(|(_, kind)| (kind.generate_schema)(&mut generator).to_value());
        let mut job = generator.into_root_schema_for::<spec::Settings>().to_value();
        for (key, property) in lookup.iter().filter_map(|lookup| lookup["properties"].as_object()).flatten() {
            job["$defs"]["Reconcile"]["properties"][key] = property.clone();
        }
        job["title"] = json!("Paceline job");
        job["required"] = json!(["steps"]);
        job["$defs"]["AnyStep"] = step;
        for section in Section::ALL {
            job["properties"][section.get_key()] = json!({ "type": "array", "items": { "$ref": "#/$defs/AnyStep" } });
        }
        job["properties"]["source"] = source;
        job
    }
}
