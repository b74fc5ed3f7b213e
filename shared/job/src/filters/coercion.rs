//! Converts the input of a filter to text, and creates filter errors.

use std::borrow::Cow;

use minijinja::{Error, ErrorKind, Value};

pub fn create_filter_error(message: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

pub fn coerce_to_text(value: &Value) -> Result<Cow<'_, str>, Error> {
    if value.is_undefined() {
        return Err(ErrorKind::UndefinedError.into());
    }
    crate::value_to_text(value).map_err(create_filter_error)
}

/// Applies a conversion to trimmed text. A blank converts to null.
pub fn convert_text_unless_blank(
    value: &Value,
    conversion: impl FnOnce(&str) -> Result<Value, Error>,
) -> Result<Value, Error> {
    match crate::trim_blank(&coerce_to_text(value)?) {
        "" => Ok(Value::from(())),
        trimmed => conversion(trimmed),
    }
}
