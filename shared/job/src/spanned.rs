//! Values of the job file, with their source spans.

use std::ops::Range;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

/// A string in the job file.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Text(#[schemars(with = "String")] Spanned<String>);

/// Any value in the job file.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct SpannedValue(#[schemars(with = "serde_json::Value")] Spanned<toml::Value>);

impl Text {
    pub fn as_str(&self) -> &str {
        self.0.get_ref()
    }

    pub fn span(&self) -> Range<usize> {
        self.0.span()
    }
}

impl SpannedValue {
    /// The value, if it is a string.
    pub fn as_text(&self) -> Option<Text> {
        Some(Text(Spanned::new(self.span(), self.0.get_ref().as_str()?.to_owned())))
    }

    /// The strings, if the value is a string or a list of them.
    pub fn as_texts(&self) -> Option<Vec<Text>> {
        let values = self.0.get_ref().as_array().map_or(std::slice::from_ref(self.0.get_ref()), Vec::as_slice);
        values.iter().map(|value| SpannedValue(Spanned::new(self.span(), value.clone())).as_text()).collect()
    }

    pub fn to_json(&self) -> serde_json::Value {
        convert_toml_to_json(self.0.get_ref())
    }

    pub fn span(&self) -> Range<usize> {
        self.0.span()
    }
}

/// TOML as JSON, with dates as their text.
pub(crate) fn convert_toml_to_json(value: &toml::Value) -> serde_json::Value {
    match value {
        toml::Value::String(text) => text.as_str().into(),
        toml::Value::Integer(number) => (*number).into(),
        toml::Value::Float(number) => (*number).into(),
        toml::Value::Boolean(flag) => (*flag).into(),
        toml::Value::Datetime(date) => date.to_string().into(),
        toml::Value::Array(list) => list.iter().map(convert_toml_to_json).collect(),
        toml::Value::Table(table) => {
            table.iter().map(|(key, value)| (key.clone(), convert_toml_to_json(value))).collect()
        }
    }
}
