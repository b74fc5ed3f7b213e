//! The variables that a template can access.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, Value};
use minijinja::{Error, ErrorKind, State};
use smallvec::SmallVec;

use crate::number_text::could_have_thousands_separator;
use crate::row_value::RowValue;
use crate::{Secrets, json};

pub type Vars = BTreeMap<String, serde_json::Value>;

/// The key under which filters look up the scope. It is not a valid identifier, so templates cannot access it.
const SCOPE_KEY: &str = "the scope";

/// The part of a scope that is the same for every row of a run.
#[derive(Debug, Clone)]
pub struct Globals {
    vars: Value,
    secret: Value,
    run: Vec<(&'static str, Value)>,
    /// In the run's input, `1.200` may mean 1200.
    pub ambiguous_decimal_separator: bool,
}

impl Globals {
    pub fn new(vars: &Vars, secrets: &Arc<Secrets>) -> Self {
        let secrets = secrets.clone();
        let secret = move |name: &str| {
            let value = secrets.get(name).map(Value::from);
            value.ok_or_else(|| Error::new(ErrorKind::InvalidOperation, format!("the secret {name} is not set")))
        };
        let vars = serde_json::to_vec(vars).expect("JSON values serialize");
        Self {
            vars: json::read_value(&vars.into()),
            secret: Value::from_function(secret),
            run: Vec::new(),
            ambiguous_decimal_separator: false,
        }
    }

    pub fn with_run(mut self, id: &str, job: &str, rows: u64, started: &str) -> Self {
        self.run = vec![("id", id.into()), ("job", job.into()), ("rows", rows.into()), ("started", started.into())];
        self
    }
}

#[derive(Debug, Clone)]
pub struct ScopeData {
    pub globals: Arc<Globals>,
    /// The row's number, from 1.
    pub row_number: u64,
    pub row: Value,
    pub steps: Vec<(Arc<str>, Value)>,
    /// Variables that only some steps have, such as `item` and `summary`.
    pub extras: SmallVec<(&'static str, Value), 1>,
}

#[derive(Debug, Clone)]
pub struct Scope(Arc<ScopeData>);

impl From<ScopeData> for Scope {
    fn from(data: ScopeData) -> Self {
        Self(Arc::new(data))
    }
}

impl Scope {
    /// A scope with no row.
    pub fn from_globals(globals: Arc<Globals>) -> Self {
        ScopeData { globals, row_number: 0, row: Value::UNDEFINED, steps: Vec::new(), extras: SmallVec::new() }.into()
    }

    /// The scope of the template that is calling a filter.
    pub(crate) fn from_filter_state(state: &State<'_, '_>) -> Option<Self> {
        state.lookup(SCOPE_KEY)?.downcast_object().map(Self)
    }

    pub fn with_variable(&self, name: &'static str, value: Value) -> Scope {
        let mut data = ScopeData::clone(&self.0);
        data.extras.insert(0, (name, value));
        data.into()
    }

    /// The same scope in another run.
    pub fn with_globals(&self, globals: Arc<Globals>, row_number: u64) -> Scope {
        ScopeData { globals, row_number, ..ScopeData::clone(&self.0) }.into()
    }

    /// Whether the `.` in `text` could be a decimal or a thousands separator in this run's input.
    pub fn is_ambiguous_number(&self, text: &str) -> bool {
        self.0.globals.ambiguous_decimal_separator && could_have_thousands_separator(text)
    }

    pub fn get_row(&self) -> &Value {
        &self.0.row
    }

    pub fn get(&self, name: &str) -> Option<Value> {
        self.0.get_value_by_str(name)
    }

    /// The context for evaluating `source`, which may read the cells that hold a spreadsheet error code that it names.
    pub(crate) fn create_context(&self, source: &str) -> Value {
        if source.contains('#')
            && let Some(row) = self.0.row.downcast_object_ref::<RowValue>()
            && let Some(row) = row.allow_named_error_codes(source)
        {
            return Value::from_object(ScopeData { row: Value::from_object(row), ..ScopeData::clone(&self.0) });
        }
        Value::from_dyn_object(self.0.clone())
    }
}

impl Object for ScopeData {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        Some(match key {
            // A `[[failed]]` hook must be able to report the cell that failed the row.
            "row"
                if self.extras.iter().any(|(name, _)| *name == "error")
                    && let Some(row) = self.row.downcast_object_ref::<RowValue>() =>
            {
                Value::from_object(row.ignore_cell_errors())
            }
            "row" => self.row.clone(),
            "vars" => self.globals.vars.clone(),
            "secret" => self.globals.secret.clone(),
            SCOPE_KEY => Value::from_dyn_object(self.clone()),
            "steps" => Value::from_object(Steps(self.clone())),
            "run" => Value::from_pairs(self.globals.run.iter().cloned().chain([("row", self.row_number.into())])),
            _ => self.extras.iter().find(|(name, _)| *name == key)?.1.clone(),
        })
    }
}

#[derive(Debug)]
struct Steps(Arc<ScopeData>);

impl Object for Steps {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let key = key.as_str()?;
        // Templates most often read a recent step.
        self.0.steps.iter().rfind(|(name, _)| &**name == key).map(|(_, output)| output.clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.steps.iter().map(|(name, _)| Value::from(name.clone())).collect())
    }
}
