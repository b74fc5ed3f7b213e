//! Converts template values to JSON and to text.

use std::borrow::Cow;

use bytes::Bytes;
use minijinja::value::{Value, ValueKind};

use crate::json_reader::{CHANGED_SECRET, get_raw_json};
use crate::json_text::{write_comma, write_key, write_str};
use crate::row_value::RowValue;
use crate::seal::contains_seal;
use crate::value::{OMITTED_MISUSE, Placeholder, is_omitted_marker, unwrap_valid_value};

/// A value as text: null is empty, and lists and tables are JSON.
pub fn value_to_text(value: &Value) -> Result<Cow<'_, str>, String> {
    Ok(match value.as_str() {
        Some(text) => text.into(),
        None if value.kind() == ValueKind::None => "".into(),
        None if let Some(placeholder) = value.downcast_object_ref::<Placeholder>() => placeholder.format_label().into(),
        None => String::from_utf8_lossy(&to_bytes(value)?).into_owned().into(),
    })
}

pub fn to_bytes(value: &Value) -> Result<Bytes, String> {
    let mut out = Vec::new();
    write_value(&mut out, value)?;
    Ok(out.into())
}

pub fn write_value(out: &mut Vec<u8>, value: &Value) -> Result<(), String> {
    if let Some(text) = value.as_str() {
        write_str(out, text);
    } else if let Some(json) = get_raw_json(value) {
        (!contains_seal(json)).ok_or(CHANGED_SECRET)?;
        out.extend_from_slice(json);
    } else if let Some(placeholder) = value.downcast_object_ref::<Placeholder>() {
        write_str(out, &placeholder.format_label());
    } else if let Some(row) = value.downcast_object_ref::<RowValue>() {
        row.write_json(out)?;
    } else {
        write_computed_value(out, value)?;
    }
    Ok(())
}

fn write_computed_value(out: &mut Vec<u8>, value: &Value) -> Result<(), String> {
    let elements = || value.try_iter().map_err(|error| error.to_string());
    match value.kind() {
        ValueKind::None => out.extend_from_slice(b"null"),
        ValueKind::Bool => out.extend_from_slice(if value.is_true() { b"true" } else { b"false" }),
        ValueKind::Number if f64::try_from(value.clone()).is_ok_and(|float| !float.is_finite()) => {
            return Err(format!("{value} cannot be represented in JSON"));
        }
        ValueKind::Number => out.extend_from_slice(value.to_string().as_bytes()),
        ValueKind::Map => {
            out.push(b'{');
            for key in elements()? {
                let field = value.get_item(&key).unwrap_or_default();
                if !is_omitted_marker(&field) {
                    write_key(out, &key.to_string());
                    write_value(out, &field).map_err(|error| format!("`{key}`: {error}"))?;
                }
            }
            out.push(b'}');
        }
        ValueKind::Seq | ValueKind::Iterable => {
            out.push(b'[');
            for element in elements()?.filter(|element| !is_omitted_marker(element)) {
                write_comma(out);
                write_value(out, &element)?;
            }
            out.push(b']');
        }
        ValueKind::Undefined => return Err("the value is missing".into()),
        ValueKind::Invalid => return unwrap_valid_value(value.clone()).map(drop),
        _ if is_omitted_marker(value) => return Err(OMITTED_MISUSE.into()),
        kind => return Err(format!("a value of type {kind} cannot be written as JSON")),
    }
    Ok(())
}
