//! Text, patterns and JSON.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};
use regex::{Captures, Regex};

use super::coercion::{coerce_to_text, convert_text_unless_blank, create_filter_error};
use crate::value::Omitted;
use crate::{json, trim_blank, url_encode};

/// The interpreter charges for a result only after it is allocated, so replacements are checked against this first.
const MAX_REPLACEMENT_BYTES: usize = 64 << 20;

pub(super) fn register_filters(jinja: &mut Environment<'static>) {
    // The built-in versions render null as "None".
    jinja.add_filter("lower", |value: &Value| map_text_unless_null(value, |text| text.to_lowercase().into()));
    jinja.add_filter("upper", |value: &Value| map_text_unless_null(value, |text| text.to_uppercase().into()));
    jinja.add_filter("string", |value: &Value| map_text_unless_null(value, |text| text.into()));
    jinja.add_filter("capitalize", |value: &Value| map_text_unless_null(value, |text| capitalize(text).into()));
    jinja.add_filter("title", |value: &Value| {
        map_text_unless_null(value, |text| {
            text.split_inclusive([' ', '-', '(', '\n', '\t']).map(capitalize).collect::<String>().into()
        })
    });
    jinja.add_filter("replace", |value: &Value, from: &str, to: &str| {
        check_replacement_size(value, to, |text| text.matches(from).count())?;
        map_text_unless_null(value, |text| text.replace(from, to).into())
    });
    jinja.add_filter("trim", |value: &Value, characters: Option<&str>| {
        map_text_unless_null(value, |text| {
            characters.map_or(trim_blank(text), |characters| text.trim_matches(|c| characters.contains(c))).into()
        })
    });
    jinja.add_filter("truncate", |value: &Value, length: usize| {
        map_text_unless_null(value, |text| text.chars().take(length).collect::<String>().into())
    });
    jinja.add_filter("urlencode", |value: &Value| {
        map_text_unless_null(value, |text| url_encode(text).to_string().into())
    });
    jinja.add_filter("url_host", |value: &Value| {
        let text = coerce_to_text(value)?;
        let (text, scheme) = (trim_blank(&text), if text.contains("://") { "" } else { "https://" });
        let host = url::Url::parse(&format!("{scheme}{text}")).ok().and_then(|url| url.host_str().map(String::from));
        host.ok_or_else(|| create_filter_error(format!("`{text}` is not a URL with a host")))
    });
    wrap_builtin_text_filters(jinja);
    jinja.add_filter("omit_if_blank", |value: Value| {
        let is_blank = value.is_undefined()
            || value.kind() == ValueKind::Seq && value.len() == Some(0)
            || value.is_none()
            || value.as_str().is_some_and(|text| trim_blank(text).is_empty());
        if is_blank { Value::from_object(Omitted) } else { value }
    });

    jinja.add_filter("regex_match", |value: &Value, pattern: &str| {
        Ok::<_, Error>(get_cached_regex(pattern)?.is_match(&coerce_to_text(value)?))
    });
    jinja.add_filter("regex_find", |value: &Value, pattern: &str| {
        Ok::<_, Error>(
            get_cached_regex(pattern)?
                .captures(&coerce_to_text(value)?)
                .map_or(Value::from(()), get_first_capture_group),
        )
    });
    jinja.add_filter("regex_findall", |value: &Value, pattern: &str| {
        Ok::<Vec<Value>, Error>(
            get_cached_regex(pattern)?.captures_iter(&coerce_to_text(value)?).map(get_first_capture_group).collect(),
        )
    });
    jinja.add_filter("regex_replace", |value: &Value, pattern: &str, replacement: &str| {
        let regex = get_cached_regex(pattern)?;
        check_replacement_size(value, replacement, |text| regex.find_iter(text).count())?;
        map_text_unless_null(value, |text| regex.replace_all(text, replacement).as_ref().into())
    });

    jinja.add_filter("tojson", |value: &Value| {
        Ok::<_, Error>(String::from_utf8_lossy(&json::to_bytes(value).map_err(create_filter_error)?).into_owned())
    });
    jinja.add_filter("fromjson", |value: &Value| {
        convert_text_unless_blank(value, |text| {
            let valid = json::validate(text.as_bytes())
                .map_err(|reason| create_filter_error(format!("the value is not JSON: {reason}")))?;
            Ok(json::read_value(&Bytes::from(valid.into_owned())))
        })
    });
}

/// Wraps the built-in filters that convert their input to text, so that null and booleans print as they do in a slot.
fn wrap_builtin_text_filters(jinja: &mut Environment<'static>) {
    fn apply_builtin_filter(
        state: &mut State<'_, '_>,
        name: &str,
        input: Value,
        rest: Vec<Value>,
    ) -> Result<Value, Error> {
        state.apply_filter(&format!("_builtin_{name}"), &[vec![input], rest].concat())
    }
    let convert_to_plain_text = |value: Value| match value.kind() {
        // With a safe element, the built-in would HTML-escape the rest.
        kind if matches!(kind, ValueKind::None | ValueKind::Bool) || value.is_safe() => {
            coerce_to_text(&value).map_or_default(Value::from)
        }
        _ => value,
    };
    jinja.add_filter("_builtin_format", minijinja::filters::format);
    jinja.add_filter("format", move |state: &mut State<'_, '_>, format: Value, arguments: Rest<ValueOrKwargs>| {
        apply_builtin_filter(
            state,
            "format",
            format,
            arguments.into_values().into_iter().map(convert_to_plain_text).collect(),
        )
    });
    jinja.add_filter("_builtin_join", minijinja::filters::join);
    jinja.add_filter("join", move |state: &mut State<'_, '_>, list: Value, arguments: Rest<ValueOrKwargs>| {
        let list = if list.is_undefined() { list } else { list.try_iter()?.map(convert_to_plain_text).collect() };
        apply_builtin_filter(state, "join", list, arguments.into_values())
    });
    jinja.add_filter("safe", |value: &Value| {
        map_text_unless_null(value, |text| Value::from_safe_string(text.to_owned()))
    });
    for name in ["e", "escape"] {
        jinja.add_filter(name, |state: &mut State<'_, '_>, value: Value| match value.is_none() {
            true => Ok(value),
            false => minijinja::filters::escape(state, &value),
        });
    }
}

fn check_replacement_size(
    value: &Value,
    replacement: &str,
    count_matches: impl FnOnce(&str) -> usize,
) -> Result<(), Error> {
    let text = value.as_str().unwrap_or_default();
    let exceeds_limit = |match_count: usize| match_count.saturating_mul(replacement.len()) > MAX_REPLACEMENT_BYTES;
    match exceeds_limit(text.len() + 1) && exceeds_limit(count_matches(text)) {
        true => {
            Err(create_filter_error(format!("the result exceeds the limit of {} MiB", MAX_REPLACEMENT_BYTES >> 20)))
        }
        false => Ok(()),
    }
}

fn map_text_unless_null(value: &Value, change: impl FnOnce(&str) -> Value) -> Result<Value, Error> {
    if value.is_none() { Ok(value.clone()) } else { Ok(change(&coerce_to_text(value)?)) }
}

fn capitalize(text: &str) -> String {
    let (first, rest) = text.split_at(text.chars().next().map_or(0, char::len_utf8));
    first.to_uppercase() + &rest.to_lowercase()
}

fn get_first_capture_group(found: Captures<'_>) -> Value {
    found.get(1).or(found.get(0)).map_or("", |group| group.as_str()).into()
}

fn get_cached_regex(pattern: &str) -> Result<Arc<Regex>, Error> {
    const MAX_CACHED_PATTERNS: usize = 256;
    static CACHE: LazyLock<Mutex<HashMap<String, Arc<Regex>>>> = LazyLock::new(Mutex::default);
    let mut cache = CACHE.lock().expect("the lock is not poisoned");
    if let Some(regex) = cache.get(pattern) {
        return Ok(regex.clone());
    }
    if cache.len() == MAX_CACHED_PATTERNS {
        cache.clear();
    }
    let regex = Arc::new(Regex::new(pattern).map_err(|error| create_filter_error(error.to_string()))?);
    cache.insert(pattern.to_owned(), regex.clone());
    Ok(regex)
}
