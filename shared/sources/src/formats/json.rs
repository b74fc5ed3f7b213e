//! A JSON array, at the top or under a path, or else objects one after another. Only one row is held at a time.

use paceline_engine::{Error, Result};
use paceline_job::{Problem, json, suggest_name};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::format::Format;
use crate::batches::BatchWriter;
use crate::input::{Input, MAX_ROW_BYTES, create_row_size_problem};
use crate::objects;
use crate::text::{TextPosition, TextReader};

pub const FORMAT: Format = Format { name: "json", extensions: &["json"], signatures: &[], read_rows };

/// The position after a row.
#[derive(Serialize, Deserialize)]
struct Position {
    mark: TextPosition,
    shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Shape {
    ArrayOfObjects,
    /// Each becomes a row with the one key `value`.
    ArrayOfValues,
    /// Objects with no array around them.
    Sequence,
}

fn read_rows(input: &Input, batches: &mut BatchWriter) -> Result<()> {
    let position: Option<Position> = input.parse_position()?;
    let text = TextReader::open(input, position.as_ref().map(|position| position.mark).unwrap_or_default())?;
    let path: Vec<&str> = input.settings.path.iter().flat_map(|path| path.split_terminator('.')).collect();
    let mut document = Document { input, text };
    let (shape, mut has_row) = match position {
        Some(Position { shape, .. }) => (shape, document.has_next_row(shape)?),
        None => document.seek_first_row(&path)?,
    };
    while has_row {
        document.push_row(shape, batches)?;
        batches.flush_if_full(|| Position { mark: document.text.get_position(), shape })?;
        has_row = document.has_next_row(shape)?;
    }
    document.check_trailing_text(&path)
}

struct Document<'a> {
    input: &'a Input,
    text: TextReader<'a>,
}

impl Document<'_> {
    /// Advances to the first row, and returns the document's shape and whether a row exists.
    fn seek_first_row(&mut self, path: &[&str]) -> Result<(Shape, bool)> {
        for key in path {
            self.seek_to_object_key(key)?;
        }
        if self.consume_if(b'[')? {
            let shape = if self.peek_token()? == Some(b'{') { Shape::ArrayOfObjects } else { Shape::ArrayOfValues };
            return Ok((shape, !self.consume_if(b']')?));
        }
        match (path.last(), self.peek_token()?) {
            (Some(key), _) => {
                Err(self.create_error(format!("`{key}` is not an array"), "correct `path` under [input]"))
            }
            (None, Some(b'{')) => self.reject_object_that_wraps_rows().map(|()| (Shape::Sequence, true)),
            (None, Some(_)) => Err(self.create_syntax_error("an array or an object")),
            (None, None) => Ok((Shape::Sequence, false)),
        }
    }

    /// Advances to the value of `target_key` in the next object.
    fn seek_to_object_key(&mut self, target_key: &str) -> Result<()> {
        if !self.consume_if(b'{')? {
            return Err(self.create_error(
                format!("there is no object here to hold `{target_key}`"),
                "correct `path` under [input]",
            ));
        }
        let mut keys = Vec::new();
        let mut has_key = !self.consume_if(b'}')?;
        while has_key {
            let key = self.read_key()?;
            if key == target_key {
                return Ok(());
            }
            if keys.len() < 100 && key.len() < 100 {
                keys.push(key);
            }
            self.skip_value()?;
            has_key = self.consume_comma_or_closing_token(b'}')?;
        }
        Err(self.input.create_error(
            format_args!("has no `{target_key}` where `path` under [input] leads"),
            suggest_name(target_key, keys),
        ))
    }

    /// A single object that contains an array is ambiguous: it could be one row, or a wrapper around the rows.
    fn reject_object_that_wraps_rows(&mut self) -> Result<()> {
        let length = self.buffer_next_value(Shape::Sequence)?;
        let is_alone = self.text.peek(length + 4096)?[length..].trim_ascii().is_empty();
        let (object, mut keys) = (self.text.decode_prefix(length)?, Vec::new());
        let _checked_as_a_row = json::for_each_field(object.as_bytes(), |key, _| keys.push(key));
        let target_key = &self.input.required_columns;
        let has_required_columns =
            !target_key.is_empty() && target_key.iter().all(|name| keys.iter().any(|key| key == name));
        match find_largest_array(object, 4).filter(|_| is_alone && !has_required_columns) {
            Some((_, path)) => Err(self.input.create_error(
                "is one object, not an array of rows",
                format!("under [input], set path = \"{path}\" for the array in it, or format = \"jsonl\" for one row"),
            )),
            None => Ok(()),
        }
    }

    fn has_next_row(&mut self, shape: Shape) -> Result<bool> {
        if shape == Shape::Sequence {
            Ok(self.peek_token()?.is_some())
        } else {
            self.consume_comma_or_closing_token(b']')
        }
    }

    fn push_row(&mut self, shape: Shape, batches: &mut BatchWriter) -> Result<()> {
        let length = self.buffer_next_value(shape)?;
        let value = self.text.decode_prefix(length)?;
        let pushed = match (value.starts_with('{'), shape == Shape::ArrayOfValues) {
            (true, false) => objects::push_object_row(batches, value),
            (false, true) => objects::push_object_row(batches, &format!("{{\"value\":{value}}}")),
            _ => Err(Problem::new("the rows mix objects with other values").help("make every row an object")),
        };
        pushed.map_err(|problem| self.text.create_error(0, problem))?;
        self.text.consume(length);
        Ok(())
    }

    /// Validates the text after the rows, so that a truncated or concatenated file is rejected.
    fn check_trailing_text(&mut self, path: &[&str]) -> Result<()> {
        for target_key in path.iter().rev() {
            while self.consume_comma_or_closing_token(b'}')? {
                if self.read_key()? == *target_key {
                    return Err(
                        self.create_error(format!("there is a second `{target_key}`"), "keep the rows in one array")
                    );
                }
                self.skip_value()?;
            }
        }
        match self.peek_token()? {
            Some(_) => Err(self.create_error("there is more after the end of the JSON", "keep the rows in one array")),
            None => Ok(()),
        }
    }

    fn read_key(&mut self) -> Result<String> {
        if self.peek_token()? != Some(b'"') {
            return Err(self.create_syntax_error("a key in double quotes"));
        }
        let length = self.buffer_next_value(Shape::ArrayOfValues)?;
        let key = serde_json::from_str(self.text.decode_prefix(length)?);
        let key = key.map_err(|error| self.text.create_error(0, objects::create_json_problem(&error, &[])))?;
        self.text.consume(length);
        if self.consume_if(b':')? { Ok(key) } else { Err(self.create_syntax_error("`:`")) }
    }

    /// Validates and skips a value of any size.
    fn skip_value(&mut self) -> Result<()> {
        // `from_reader` would consume one byte past a number.
        if !matches!(self.peek_token()?, Some(b'{' | b'[' | b'"')) {
            let length = self.buffer_next_value(Shape::ArrayOfValues)?;
            self.text.consume(length);
            return Ok(());
        }
        match IgnoredAny::deserialize(&mut serde_json::Deserializer::from_reader(&mut self.text)) {
            Ok(_) => Ok(()),
            Err(error) if error.is_io() => Err(std::io::Error::from(error)
                .downcast()
                .unwrap_or_else(|error| self.input.create_corrupt_error(error))),
            Err(error) => Err(self.text.create_error(0, objects::create_json_problem(&error, &[]))),
        }
    }

    /// Buffers the whole next value at the start of the window, and returns its length.
    fn buffer_next_value(&mut self, shape: Shape) -> Result<usize> {
        if self.peek_token()?.is_none() {
            return Err(self.create_syntax_error("a value"));
        }
        loop {
            let window = self.text.get_window();
            let is_final = self.text.is_at_end() || window.len() > MAX_ROW_BYTES;
            let mut values = serde_json::Deserializer::from_slice(window).into_iter::<IgnoredAny>();
            match (values.next(), values.byte_offset()) {
                // At the end of the window, a number may continue and an error may be due to missing input.
                (Some(Ok(_)), length) if length <= MAX_ROW_BYTES && (is_final || length < window.len()) => {
                    return Ok(length);
                }
                _ if !is_final => self.text.fill_buffer()?,
                (Some(Err(error)), _) if self.text.is_at_end() || !error.is_eof() => {
                    let offset = json::find_error_offset(&error, window);
                    return Err(self.text.create_error(offset, objects::create_json_problem(&error, window)));
                }
                _ if shape == Shape::Sequence => {
                    let help = "if the rows are an array inside it, set `path` under [input], such as \"data.items\"";
                    return Err(self.text.create_error(0, create_row_size_problem().help(help)));
                }
                _ => return Err(self.text.create_error(0, create_row_size_problem())),
            }
        }
    }

    fn peek_token(&mut self) -> Result<Option<u8>> {
        self.text.skip_while(|byte| byte.is_ascii_whitespace())
    }

    fn consume_if(&mut self, byte: u8) -> Result<bool> {
        let is_next = self.peek_token()? == Some(byte);
        self.text.consume(usize::from(is_next));
        Ok(is_next)
    }

    /// True after a comma, and false after `end`.
    fn consume_comma_or_closing_token(&mut self, end: u8) -> Result<bool> {
        let has_comma = self.consume_if(b',')?;
        if has_comma || self.consume_if(end)? {
            return Ok(has_comma);
        }
        Err(self.create_syntax_error(&format!("`,` or `{}`", char::from(end))))
    }

    fn create_syntax_error(&self, expected: &str) -> Error {
        match self.text.get_window() {
            [] => self.create_error("the JSON is truncated", "check that the file is complete"),
            _ => self.text.create_error(0, Problem::new(format!("this is not valid JSON: expected {expected}"))),
        }
    }

    fn create_error(&self, message: impl Into<String>, help: &str) -> Error {
        self.text.create_error(0, Problem::new(message).help(help))
    }
}

/// The size and path of the largest array within `depth` levels of an object.
fn find_largest_array(object: &str, depth: u8) -> Option<(usize, String)> {
    let fields: indexmap::IndexMap<String, &RawValue> = serde_json::from_str(object).ok().filter(|_| depth > 0)?;
    let arrays = fields.into_iter().filter_map(|(key, value)| match value.get() {
        array if array.starts_with('[') => Some((array.len(), key)),
        inner => find_largest_array(inner, depth - 1).map(|(size, path)| (size, format!("{key}.{path}"))),
    });
    arrays.max()
}
