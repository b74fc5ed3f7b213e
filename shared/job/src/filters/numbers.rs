//! `int`, `float` and `bool`, which fail where Jinja's would guess.

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, State, Value};

use super::coercion::{convert_text_unless_blank, create_filter_error};
use crate::number_text::{NumberError, normalize_number};
use crate::value::parse_bool;
use crate::{Scope, json};

pub(super) fn register_filters(jinja: &mut Environment<'static>) {
    jinja.add_filter("int", convert_to_int);
    jinja.add_filter("float", convert_to_float);
    jinja.add_filter("bool", convert_to_bool);
}

fn convert_to_int(value: &Value, options: Kwargs) -> Result<Value, Error> {
    let decimal = get_decimal_separator(value, &options)?;
    convert_text_unless_blank(value, |text| {
        if let Ok(integer) = text.parse::<i64>() {
            return Ok(integer.into());
        }
        let number = normalize_number(text, decimal).map_err(|error| create_number_error(text, error))?;
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        if decimal.is_none() && fraction.len() == 3 {
            return Err(create_number_error(text, NumberError::Ambiguous));
        }
        if number.contains('e') {
            return Err(create_filter_error(format!(
                "`{text}` is in scientific notation, in which a spreadsheet drops the last digits of a long number; \
                 export the column again as text"
            )));
        }
        if fraction.contains(|digit| digit != '0') {
            return Err(create_filter_error(format!(
                "`{text}` is not a whole number; use `float`, then `round` if need be"
            )));
        }
        Ok(json::parse_number(whole))
    })
}

fn convert_to_float(state: &State<'_, '_>, value: &Value, options: Kwargs) -> Result<Value, Error> {
    let decimal = get_decimal_separator(value, &options)?;
    convert_text_unless_blank(value, |text| {
        if decimal.is_none() && Scope::from_filter_state(state).is_some_and(|scope| scope.is_ambiguous_number(text)) {
            return Err(create_number_error(text, NumberError::Ambiguous));
        }
        let number = normalize_number(text, decimal).map_err(|error| create_number_error(text, error))?;
        Ok(json::parse_number(&if number.contains(['.', 'e']) { number } else { number + ".0" }))
    })
}

fn convert_to_bool(value: &Value) -> Result<Value, Error> {
    convert_text_unless_blank(value, |text| {
        parse_bool(text).map(Value::from).ok_or_else(|| {
            create_filter_error(format!("`{text}` is not a boolean; use a comparison instead, as in `== 'active'`"))
        })
    })
}

fn get_decimal_separator(value: &Value, options: &Kwargs) -> Result<Option<char>, Error> {
    let separator: Option<char> = options.get("decimal")?;
    options.assert_all_used()?;
    match separator {
        // A typed number from a workbook or JSON has no locale.
        _ if value.as_str().is_none() => Ok(Some('.')),
        None | Some('.' | ',') => Ok(separator),
        Some(_) => Err(create_filter_error("`decimal` is '.' or ','")),
    }
}

fn create_number_error(text: &str, error: NumberError) -> Error {
    create_filter_error(match error {
        NumberError::Ambiguous => format!(
            "`{text}` is ambiguous; specify its decimal separator, as in float(decimal=',') or int(decimal='.')"
        ),
        NumberError::Invalid => format!("`{text}` is not a number"),
    })
}
