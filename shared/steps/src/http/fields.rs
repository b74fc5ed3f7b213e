//! The fields of a query, a form or a multipart body.

use std::borrow::Cow;

use indexmap::IndexMap;
use minijinja::value::ValueKind;
use paceline_job::{Compiler, JsonTemplate, Problem, Scope, SpannedValue, Value, json, value_to_text};

pub(super) type Pairs<'a> = Vec<(Cow<'a, str>, String)>;

/// The fields of a query or a form.
pub(super) struct Fields(Vec<Field>);

impl Fields {
    pub fn compile(table: &IndexMap<String, SpannedValue>, compiler: &mut Compiler<'_>) -> Result<Self, Problem> {
        table.iter().map(|(name, value)| Field::compile(name, value, compiler)).collect::<Result<_, _>>().map(Self)
    }

    /// A table, and a list that holds a table or a list, are written as `name[0][key]`.
    pub fn render(&self, scope: &Scope) -> Result<Pairs<'_>, String> {
        let mut pairs = Vec::new();
        for field in &self.0 {
            let values = field.evaluate(scope)?;
            match values {
                FieldValue::List(elements) if elements.iter().any(is_container) => {
                    field.append_nested(field.name.as_str().into(), &elements.into(), &mut pairs)?;
                }
                values => {
                    for value in values.as_slice() {
                        field.append_nested(field.name.as_str().into(), value, &mut pairs)?;
                    }
                }
            }
        }
        Ok(pairs)
    }
}

pub(super) fn encode_form<N: AsRef<str>, V: AsRef<str>>(pairs: &[(N, V)]) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

pub(super) struct Field {
    name: String,
    template: JsonTemplate,
    /// The field carries a source's `cursor`, which is null on the first page.
    omits_null: bool,
    /// The job writes the table itself, so `omit_if_blank` may have emptied it.
    allows_empty_table: bool,
}

enum FieldValue {
    One(Value),
    List(Vec<Value>),
}

impl FieldValue {
    fn as_slice(&self) -> &[Value] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::List(values) => values,
        }
    }
}

fn is_container(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Map | ValueKind::Seq)
}

impl Field {
    pub fn compile(name: &str, value: &SpannedValue, compiler: &mut Compiler<'_>) -> Result<Self, Problem> {
        let template = compiler.json(value)?;
        let (omits_null, allows_empty_table) = (template.uses_variable("cursor"), value.as_text().is_none());
        Ok(Self { name: name.to_owned(), template, omits_null, allows_empty_table })
    }

    /// The values of a multipart field. A list repeats the field, and a table is JSON text.
    pub fn render_values(&self, scope: &Scope) -> Result<Vec<String>, String> {
        self.evaluate(scope)?.as_slice().iter().map(|value| value_to_text(value).map(String::from)).collect()
    }

    /// A missing field can widen a request to every record, so only `omit_if_blank` drops one.
    fn evaluate(&self, scope: &Scope) -> Result<FieldValue, String> {
        let Some(rendered) = self.template.render_optional(scope)? else { return Ok(FieldValue::List(Vec::new())) };
        let value = json::read_value(&rendered);
        let values = match value.kind() {
            ValueKind::Seq => FieldValue::List(value.try_iter().map_err(|error| error.to_string())?.collect()),
            _ => FieldValue::One(value),
        };
        if values.as_slice().is_empty() || !self.omits_null && values.as_slice().iter().any(Value::is_none) {
            return Err(describe_missing_value(&self.name));
        }
        Ok(values)
    }

    fn append_nested<'a>(&self, name: Cow<'a, str>, value: &Value, pairs: &mut Pairs<'a>) -> Result<(), String> {
        if !is_container(value) {
            match value.is_none() {
                true if self.omits_null => {}
                true => return Err(describe_missing_value(&name)),
                false => pairs.push((name, value_to_text(value)?.into())),
            }
            return Ok(());
        }
        let is_table = value.kind() == ValueKind::Map;
        let mut members = value.try_iter().map_err(|error| error.to_string())?.enumerate().peekable();
        if members.peek().is_none() && !(is_table && self.allows_empty_table) {
            return Err(describe_missing_value(&name));
        }
        for (index, member) in members {
            let (key, member) = match is_table {
                true => (member.to_string(), value.get_item(&member).unwrap_or_default()),
                false => (index.to_string(), member),
            };
            // Servers decode a name before they split it, so no encoding keeps such a key from changing the structure.
            if key.is_empty() || key.contains(['[', ']']) {
                return Err(format!("the key `{key}` in the field `{name}` is empty or contains a square bracket"));
            }
            self.append_nested(format!("{name}[{key}]").into(), &member, pairs)?;
        }
        Ok(())
    }
}

fn describe_missing_value(name: &str) -> String {
    format!(
        "the field `{name}` has no value; add `| omit_if_blank` to leave it out, or `| default('', true)` to send it empty"
    )
}
