//! An expression such as `row.Plan == 'pro'`.

use std::sync::Arc;

use minijinja::machinery::parse_expr;
use minijinja::{ErrorKind, Expression, Value};

use super::printer::Printer;
use super::{JINJA, describe_jinja_error, find_references};
use crate::value::unwrap_valid_value;
use crate::{Scope, suggest_name, value_to_condition};

#[derive(Debug, Clone)]
pub struct Expr {
    source: Arc<str>,
    form: Representation,
}

#[derive(Debug, Clone)]
enum Representation {
    /// A variable and its attribute keys, resolved without the interpreter.
    Path(String, Vec<String>),
    Jinja(Arc<Expression<'static, 'static>>),
}

impl Expr {
    pub(crate) fn compile(source: &str) -> Result<Self, String> {
        let source = source.trim();
        let tree = parse_expr(source).map_err(|error| describe_jinja_error(&error))?;
        let form = match find_references(source, true).as_slice() {
            [only] if only.span == (0..source.len()) && !only.keys.is_empty() => {
                Representation::Path(only.root.clone(), only.keys.clone())
            }
            _ => {
                let compiled = JINJA.compile_expression_owned(Printer::Checked.format_node(&tree));
                Representation::Jinja(Arc::new(compiled.map_err(|error| describe_jinja_error(&error))?))
            }
        };
        Ok(Self { source: source.into(), form })
    }

    pub(crate) fn from_column_name(name: &str) -> Self {
        Self {
            source: format!("row['{name}']").into(),
            form: Representation::Path("row".into(), vec![name.to_owned()]),
        }
    }

    pub fn get_source(&self) -> &str {
        &self.source
    }

    /// Whether the expression is only a variable and its keys, such as `page.body.items`.
    pub fn is_plain_lookup(&self) -> bool {
        matches!(self.form, Representation::Path(..))
    }

    /// Whether the expression reads the top-level variable `name`, such as `steps`.
    pub fn uses_variable(&self, name: &str) -> bool {
        match &self.form {
            Representation::Path(root, _) => root == name,
            Representation::Jinja(_) => find_references(self.get_source(), true)
                .iter()
                .any(|reference| !reference.is_filter && reference.root == name),
        }
    }

    /// Evaluates the expression. The result is undefined if the data lacks the field.
    pub fn lookup(&self, scope: &Scope) -> Result<Value, String> {
        self.try_lookup(scope)?.ok_or_else(|| describe_undefined_reference(&self.source, true, scope))
    }

    /// Like [`Self::lookup`], but returns `None` if an operand is undefined.
    pub fn try_lookup(&self, scope: &Scope) -> Result<Option<Value>, String> {
        match &self.form {
            Representation::Path(root, keys) => {
                let mut value = scope.get(root).unwrap_or_default();
                // Column and step names are validated at compile time.
                let validated_depth =
                    if root == "row" { keys.len() } else { usize::from(root == "steps" || root == "previous") };
                for (depth, key) in keys.iter().enumerate() {
                    let inner = unwrap_valid_value(value.get_attr(key).unwrap_or_default())
                        .map_err(|reason| format!("`{}`: {reason}", self.source))?;
                    // A misspelled key must not be treated as an optional field that the response omits.
                    if inner.is_undefined() && depth >= validated_depth && has_similar_key(key, &value) {
                        let (reason, source) = (describe_undefined_reference(&self.source, true, scope), &self.source);
                        return Err(format!("{reason} If the name is correct, write `{source} | default(none)`"));
                    }
                    value = inner;
                }
                Ok(Some(value))
            }
            Representation::Jinja(expression) => match expression.eval(scope.create_context(&self.source)) {
                Err(error) if error.kind() == ErrorKind::UndefinedError => Ok(None),
                outcome => {
                    outcome.map(Some).map_err(|error| format!("`{}`: {}", self.source, describe_jinja_error(&error)))
                }
            },
        }
    }

    /// Evaluates the expression. An undefined result is an error.
    pub fn eval(&self, scope: &Scope) -> Result<Value, String> {
        let value = self.lookup(scope)?;
        if value.is_undefined() { Err(describe_undefined_reference(&self.source, true, scope)) } else { Ok(value) }
    }

    pub fn is_true(&self, scope: &Scope) -> Result<bool, String> {
        value_to_condition(&self.lookup(scope)?).map_err(|reason| format!("`{}`: {reason}", self.source))
    }

    /// The elements of a list. Null counts as an empty one.
    pub fn eval_list(&self, scope: &Scope) -> Result<Vec<Value>, String> {
        self.convert_to_list(&self.eval(scope)?)
    }

    /// Like [`Self::eval_list`], but a missing list also counts as an empty one. A misspelled key is still an error.
    pub fn eval_optional_list(&self, scope: &Scope) -> Result<Vec<Value>, String> {
        match self.try_lookup(scope)? {
            Some(value) if !value.is_undefined() => self.convert_to_list(&value),
            _ => self.check_field_spelling(scope).map(|()| Vec::new()),
        }
    }

    /// Fails if a plain lookup inside the expression misses a key that the data has in a similar spelling.
    fn check_field_spelling(&self, scope: &Scope) -> Result<(), String> {
        let mut lookups =
            find_references(&self.source, true).into_iter().filter(|found| !found.optional && !found.is_call);
        lookups.try_for_each(|found| {
            let path =
                Self { source: self.source[found.span].into(), form: Representation::Path(found.root, found.keys) };
            path.try_lookup(scope).map(drop)
        })
    }

    fn convert_to_list(&self, value: &Value) -> Result<Vec<Value>, String> {
        use minijinja::value::ValueKind::{Iterable, None, Seq};
        match value.kind() {
            None => Ok(Vec::new()),
            Seq | Iterable => Ok(value.try_iter().map_err(|error| describe_jinja_error(&error))?.collect()),
            kind => Err(format!("`{}` is a {kind}, not a list", self.source)),
        }
    }
}

/// Whether `object` has a key that differs from `key` by one letter, or in its case and separators alone.
fn has_similar_key(key: &str, object: &Value) -> bool {
    let normalize = |name: &str| name.replace(['_', '-'], "").to_lowercase();
    let digits = |name: &str| name.replace(|c: char| !c.is_ascii_digit(), "");
    let normalized_key = normalize(key);
    let is_similar = |other: &str| {
        let max_distance = usize::from(key.len().max(other.len()) > 2);
        strsim::osa_distance(&normalized_key, &normalize(other)) <= max_distance && digits(key) == digits(other)
    };
    let fields = object.as_object().and_then(|object| object.try_iter_pairs());
    fields.into_iter().flatten().any(|(other, _)| other.as_str().is_some_and(is_similar))
}

/// Describes the first reference in `source` that is undefined in `scope`.
pub(super) fn describe_undefined_reference(source: &str, is_expression: bool, scope: &Scope) -> String {
    for reference in find_references(source, is_expression).iter().filter(|found| !found.optional && !found.is_call) {
        let (Some(mut value), mut path) = (scope.get(&reference.root), reference.root.clone()) else { continue };
        for key in &reference.keys {
            let inner = value.get_attr(key).unwrap_or_default();
            if inner.is_undefined() {
                let known = value.as_object().and_then(|object| object.try_iter_pairs());
                let hint = known.map(|pairs| format!("; {}", suggest_name(key, pairs.map(|(key, _)| key.to_string()))));
                return format!("`{path}` has no `{key}`{}", hint.unwrap_or_default());
            }
            (value, path) = (inner, format!("{path}.{key}"));
        }
    }
    format!("a value is missing in `{source}`; `| default(...)` gives it one")
}
