//! Converts JSON to template values, which keep their source text.

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use indexmap::IndexMap;
use minijinja::value::{Enumerator, Object, ObjectRepr, Value};
use serde_json::value::RawValue;

use crate::create_invalid_value;
use crate::json_text::for_each_field;
use crate::seal::contains_seal;

/// A step output with this key has a `body` that fails any expression that reads it, for the reason in its `note`.
pub const UNREADABLE_BODY_KEY: &str = "body_unreadable";

pub(crate) const CHANGED_SECRET: &str =
    "this value contains a secret that has changed since it was stored; set the earlier secret, and retry";

/// Converts valid JSON to a value. Objects and arrays are parsed lazily, on first access.
pub fn read_value(json: &Bytes) -> Value {
    match json.first() {
        Some(b'{') => Value::from_object(JsonObject { json: json.clone(), fields: OnceLock::new() }),
        Some(b'[') => Value::from_object(JsonArray { json: json.clone(), elements: OnceLock::new() }),
        Some(b'"') if contains_seal(json) => create_invalid_value(CHANGED_SECRET),
        Some(b'"') => serde_json::from_slice::<String>(json).map_or_else(|_| create_raw_value(json), Value::from),
        Some(b't') => Value::from(true),
        Some(b'f') => Value::from(false),
        Some(b'n') | None => Value::from(()),
        Some(_) => parse_number(&String::from_utf8_lossy(json)),
    }
}

/// Parses a JSON number. One that `i128` and `f64` cannot represent exactly keeps its text.
pub(crate) fn parse_number(text: &str) -> Value {
    if let Ok(integer) = text.parse::<i64>() {
        return Value::from(integer);
    }
    if let Ok(integer) = text.parse::<i128>() {
        return Value::from(integer);
    }
    let digits = |text: &str| -> String {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    match text.parse::<f64>() {
        Ok(float) if text.contains(['.', 'e', 'E']) && digits(&format!("{float:e}")) == digits(text) => {
            Value::from(float)
        }
        _ => create_raw_value(text.as_bytes()),
    }
}

/// The JSON text of a number that no native type represents exactly.
pub(crate) fn get_raw_scalar(value: &Value) -> Option<&str> {
    value.downcast_object_ref::<RawScalar>().map(|raw| raw.0.as_str())
}

fn create_raw_value(json: &[u8]) -> Value {
    Value::from_object(RawScalar(String::from_utf8_lossy(json).into_owned()))
}

pub(crate) fn get_raw_json(value: &Value) -> Option<&[u8]> {
    let object = value.as_object()?;
    let json = object.downcast_ref::<JsonObject>().map(|object| &object.json[..]);
    json.or_else(|| object.downcast_ref::<JsonArray>().map(|array| &array.json[..]))
        .or_else(|| object.downcast_ref::<RawScalar>().map(|number| number.0.as_bytes()))
}

#[derive(Debug)]
struct RawScalar(String);

impl Object for RawScalar {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug)]
struct JsonObject {
    json: Bytes,
    fields: OnceLock<IndexMap<Box<str>, Value>>,
}

impl JsonObject {
    fn get_fields(&self) -> &IndexMap<Box<str>, Value> {
        self.fields.get_or_init(|| {
            let mut fields = IndexMap::<Box<str>, Value>::new();
            let _validated = for_each_field(&self.json, |key, value| {
                fields.insert(key.into(), read_value(&self.json.slice_ref(value.as_bytes())));
            });
            if fields.contains_key(UNREADABLE_BODY_KEY)
                && let Some(note) = fields.get("note")
            {
                fields.insert("body".into(), create_invalid_value(note.to_string()));
            }
            fields
        })
    }
}

impl Object for JsonObject {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.get_fields().get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.get_fields().keys().map(|key| Value::from(&**key)).collect())
    }
}

#[derive(Debug)]
struct JsonArray {
    json: Bytes,
    elements: OnceLock<Vec<Value>>,
}

impl JsonArray {
    fn get_elements(&self) -> &[Value] {
        self.elements.get_or_init(|| {
            let elements: Vec<&RawValue> = serde_json::from_slice(&self.json).unwrap_or_default();
            elements.into_iter().map(|element| read_value(&self.json.slice_ref(element.get().as_bytes()))).collect()
        })
    }
}

impl Object for JsonArray {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_elements().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.get_elements().len())
    }
}
