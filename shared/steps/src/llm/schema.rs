//! A step's JSON Schema: the form that providers can enforce, and the validation of an answer.

use paceline_job::{Job, Problem, SpannedValue, json};
use serde_json::Value;
use serde_json::value::RawValue;

pub struct Schema {
    pub json: Value,
    /// The schema in the subset that providers enforce, if it has an equivalent there.
    pub strict_json: Option<Value>,
    validator: jsonschema::Validator,
}

impl Schema {
    pub fn compile(value: &SpannedValue, job: &Job) -> Result<Self, Problem> {
        let problem = |reason: String| job.create_problem(value.span(), format!("this is not a JSON Schema: {reason}"));
        let json = match value.to_json() {
            Value::String(text) => serde_json::from_str(&text).map_err(|error| problem(error.to_string()))?,
            table => table,
        };
        let validator = jsonschema::validator_for(&json).map_err(|error| problem(error.to_string()))?;
        let mut strict_json = json.clone();
        Ok(Self { strict_json: close_objects(&mut strict_json).then_some(strict_json), json, validator })
    }

    /// For the system prompt, because not every server enforces a schema.
    pub fn format_instruction(&self) -> String {
        format!("Answer with JSON that meets this JSON Schema, and nothing else:\n{}", self.json)
    }

    /// Extracts and validates the JSON in `text`, preserving its numbers exactly.
    pub fn parse_and_validate(&self, text: &str) -> Result<Vec<u8>, String> {
        let whole_error = match json::validate(text.as_bytes()) {
            Ok(json) => return self.validate(&json).map(|_| json.into_owned()),
            Err(error) => format!("the completion is not JSON: {error}"),
        };
        let text = text.split_once("</think>").map_or(text, |(_, answer)| answer);
        let sole_value =
            [text].into_iter().chain(extract_fenced_block(text)).find(|text| json::validate(text.as_bytes()).is_ok());
        let (mut accepted, mut error) = (None::<(Value, Vec<u8>)>, whole_error);
        for candidate in sole_value.map_or_else(|| find_embedded_values(text), |value| vec![value]) {
            let Ok(json) = json::validate(candidate.as_bytes()) else { continue };
            match (self.validate(&json), &accepted) {
                (Ok(value), None) => accepted = Some((value, json.into_owned())),
                (Ok(value), Some((earlier, _))) if value == *earlier => {}
                (Ok(_), Some(_)) => return Err("the completion has several JSON values that match the schema".into()),
                (Err(mismatch), _) => error = mismatch,
            }
        }
        accepted.map(|(_, json)| json).ok_or(error)
    }

    fn validate(&self, json: &[u8]) -> Result<Value, String> {
        let value: Value =
            serde_json::from_slice(json).map_err(|error| format!("the completion is not JSON: {error}"))?;
        self.validator.validate(&value).map_err(|error| match error.instance_path().as_str() {
            "" => format!("the completion does not match the schema: {error}"),
            path => format!("the completion does not match the schema at {path}: {error}"),
        })?;
        Ok(value)
    }
}

/// Forbids unlisted properties, as providers require. Returns false if an object has optional or free-form properties,
/// which enforcement would take away from the model or force it to invent.
fn close_objects(schema: &mut Value) -> bool {
    let Some(schema) = schema.as_object_mut() else { return false };
    let has_type = |name: &str| match schema.get("type") {
        Some(Value::Array(types)) => types.iter().any(|entry| entry == name),
        other => other.is_some_and(|entry| entry == name),
    };
    if ["allOf", "oneOf", "not", "if", "patternProperties"].iter().any(|keyword| schema.contains_key(*keyword)) {
        return false;
    }
    if has_type("object") || schema.contains_key("properties") {
        let (Some(Value::Object(properties)), Some(Value::Array(required))) =
            (schema.get("properties"), schema.get("required"))
        else {
            return false;
        };
        let is_closed = required.len() == properties.len()
            && properties.keys().all(|name| required.iter().any(|entry| entry == name));
        if !is_closed || *schema.entry("additionalProperties").or_insert(false.into()) != false {
            return false;
        }
    }
    schema.iter_mut().all(|(keyword, value)| match (keyword.as_str(), value) {
        ("properties" | "$defs" | "definitions", Value::Object(schemas)) => schemas.values_mut().all(close_objects),
        ("anyOf", Value::Array(schemas)) => schemas.iter_mut().all(close_objects),
        ("items", schema) => close_objects(schema),
        _ => true,
    })
}

/// The text between the first and last code fence. Other fences are inside JSON strings.
fn extract_fenced_block(text: &str) -> Option<&str> {
    let (inside, _) = text.split_once("```")?.1.rsplit_once("```")?;
    Some(inside.strip_prefix("json").or(inside.strip_prefix("JSON")).unwrap_or(inside))
}

/// The outermost JSON objects and arrays in prose. None if JSON breaks off, since its parts are not the answer.
fn find_embedded_values(mut text: &str) -> Vec<&str> {
    let mut values = Vec::new();
    while let Some(start) = text.find(['{', '[']) {
        let rest = &text[start..];
        match serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>().next() {
            Some(Ok(value)) => {
                values.push(value.get());
                text = &rest[value.get().len()..];
            }
            _ if rest[1..].trim_start().starts_with(['"', '{', '[']) => return Vec::new(),
            _ => text = &rest[1..],
        }
    }
    values
}
