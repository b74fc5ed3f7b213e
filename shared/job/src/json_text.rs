//! Validates, scans and writes JSON text.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Deeper values are rejected, so that recursion over a value cannot overflow the stack.
pub const MAX_DEPTH: usize = 100;

/// Checks untrusted text, and returns it on one line if it is JSON.
pub fn validate(text: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    let json = serde_json::from_slice::<&RawValue>(text).map_err(|error| {
        format!("{} at line {} column {}", describe_syntax_error(&error, text), error.line(), error.column())
    })?;
    compact(json.get().as_bytes())
}

/// The byte offset in `text` at which parsing it failed with `error`.
pub fn find_error_offset(error: &serde_json::Error, text: &[u8]) -> usize {
    let earlier_lines = text.split_inclusive(|byte| *byte == b'\n').take(error.line().saturating_sub(1));
    (earlier_lines.map(<[u8]>::len).sum::<usize>() + error.column().saturating_sub(1)).min(text.len())
}

/// Describes `error` without its position, naming the token if it is a bare word such as `NaN`.
pub fn describe_syntax_error(error: &serde_json::Error, text: &[u8]) -> String {
    let message = error.to_string();
    let reason = message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason);
    let (before, after) = text.split_at(find_error_offset(error, text));
    let start = before.len() - before.iter().rev().take_while(|byte| byte.is_ascii_alphabetic()).count();
    let end = before.len() + after.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
    match &*String::from_utf8_lossy(&text[start..end]) {
        token @ ("NaN" | "nan" | "Infinity" | "inf" | "undefined" | "None" | "True" | "False") if error.is_syntax() => {
            format!("`{token}` is not a JSON value")
        }
        _ => reason.to_owned(),
    }
}

/// Removes line breaks and indentation from valid JSON, and enforces [`MAX_DEPTH`].
pub fn compact(json: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    let has_breaks = memchr::memchr2(b'\n', b'\r', json).is_some();
    if !has_breaks && memchr::memchr2_iter(b'{', b'[', json).nth(MAX_DEPTH).is_none() {
        return Ok(Cow::Borrowed(json));
    }
    let (mut out, mut depth, mut in_string, mut escaped) = (Vec::with_capacity(json.len()), 0, false, false);
    for &byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'{' | b'[' if depth == MAX_DEPTH => return Err(format!("it is nested more than {MAX_DEPTH} levels deep")),
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ if byte.is_ascii_whitespace() => continue,
            _ => {}
        }
        out.push(byte);
    }
    Ok(Cow::Owned(out))
}

/// Calls `visit` with each field of a JSON object.
pub fn for_each_field<'a>(json: &'a [u8], visit: impl FnMut(Cow<'a, str>, &'a str)) -> serde_json::Result<()> {
    #[derive(serde::Deserialize)]
    struct Key<'a>(#[serde(borrow)] Cow<'a, str>);
    struct Fields<F>(F);

    impl<'a, F: FnMut(Cow<'a, str>, &'a str)> Visitor<'a> for Fields<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a JSON object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
            while let Some((Key(key), value)) = map.next_entry::<Key<'a>, &'a RawValue>()? {
                (self.0)(key, value.get());
            }
            Ok(())
        }
    }

    let mut deserializer = serde_json::Deserializer::from_slice(json);
    deserializer.deserialize_map(Fields(visit))?;
    deserializer.end()
}

pub fn write_str(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("writing to a Vec cannot fail");
}

/// Writes `"key":`, after a comma unless it is the object's first.
pub fn write_key(out: &mut Vec<u8>, key: &str) {
    write_comma(out);
    write_str(out, key);
    out.push(b':');
}

/// Writes a comma unless an object or array has just opened.
pub fn write_comma(out: &mut Vec<u8>) {
    if !matches!(out.last(), Some(b'{' | b'[')) {
        out.push(b',');
    }
}
