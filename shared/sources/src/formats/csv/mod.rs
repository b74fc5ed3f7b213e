//! CSV and TSV.

mod dialect;
mod split;

use paceline_engine::Result;
use paceline_job::spec::Quoting;
use paceline_job::{ERROR_COLUMN, Problem};
use serde::{Deserialize, Serialize};

use self::dialect::{DELIMITERS, TextPrefix};
use self::split::{Dialect, SplitError, Splitter};
use super::format::Format;
use crate::batches::BatchWriter;
use crate::input::{Input, MAX_ROW_BYTES, create_row_size_problem};
use crate::table::{Record, RecordContext, RowWriter, Table, equals_word_ignoring_case_and_spaces};
use crate::text::{TextPosition, TextReader};

pub const CSV: Format = Format {
    name: "csv",
    extensions: &["csv"],
    signatures: &[],
    read_rows: |input, batches| read_rows(input, batches, b','),
};
pub const TSV: Format = Format {
    name: "tsv",
    extensions: &["tsv", "tab"],
    signatures: &[],
    read_rows: |input, batches| read_rows(input, batches, b'\t'),
};

/// The number of leading bytes that are searched for the header.
const HEAD_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Position<T> {
    mark: TextPosition,
    dialect: Dialect,
    table: T,
}

fn read_rows(input: &Input, batches: &mut BatchWriter, default_delimiter: u8) -> Result<()> {
    let (mut records, table) = match input.parse_position::<Position<Table>>()? {
        Some(Position { mark, dialect, table }) => (Records::new(TextReader::open(input, mark)?, dialect), table),
        None => read_header(input, default_delimiter)?,
    };
    let mut writer = RowWriter::new(table, &input.settings, batches);
    let to_error = |(line, problem)| input.create_error_at(format_args!("line {line}"), problem);
    // Spreadsheets use semicolons where the comma is the decimal mark.
    batches.is_text_only = true;
    batches.ambiguous_decimal_separator = records.splitter.dialect.delimiter == b';';
    while records.read_next()? {
        let get_line = || records.text.get_position().get_line_number();
        writer.push_record(&records.record, records.context, get_line, batches).map_err(to_error)?;
        records.consume_record();
        if writer.is_at_resumable_position() {
            batches.flush_if_full(|| Position {
                mark: records.text.get_position(),
                dialect: records.splitter.dialect,
                table: &writer.table,
            })?;
        }
    }
    writer.finish(batches).map_err(to_error)
}

/// Reads up to the first row.
fn read_header(input: &Input, default_delimiter: u8) -> Result<(Records<'_>, Table)> {
    let settings = &input.settings;
    let mut text = TextReader::open(input, TextPosition::default())?;
    let declared = take_excel_separator_line(&mut text)?;
    let configured = settings.delimiter.map(validate_delimiter).transpose()?.or(declared);
    skip_to_line(&mut text, settings.header_row.unwrap_or(0))?;
    text.skip_while(is_line_end)?;

    let bytes = text.peek(HEAD_BYTES)?;
    let (is_complete, lossy) = (bytes.len() < HEAD_BYTES, String::from_utf8_lossy(bytes).into_owned());
    let head = TextPrefix { text: &lossy, position: text.get_position(), is_complete };
    let default_dialect =
        Dialect { delimiter: configured.unwrap_or(default_delimiter), quoting: settings.quoting, is_spaced: false };
    let dialect = match configured {
        Some(_) => default_dialect,
        None => head
            .detect_dialect(default_dialect, &input.required_columns)
            .map_err(|problem| text.create_error(0, problem))?,
    };
    let sample = head.parse_sample(dialect).rows;
    let table = Table::new(input, &sample);

    // Sampling skipped invalid quotes and bytes, so the lines up to the header are parsed again strictly.
    let mut records = Records::new(text, dialect);
    let last_line = table.as_ref().map_or_else(|(line, _)| *line, |table| table.header_line);
    while records.read_next()? {
        if sample.is_empty() && !records.record.is_blank() {
            let problem = Problem::new("the first row does not end within the file's first MiB, which is the limit");
            return Err(records.text.create_error(0, problem));
        }
        if !sample.is_empty() && records.text.get_position().get_line_number() > last_line {
            break;
        }
        records.consume_record();
    }
    match table {
        Ok(table) => Ok((records, table)),
        Err((line, problem)) => Err(input.create_error_at(format_args!("line {line}"), problem)),
    }
}

fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

fn validate_delimiter(delimiter: char) -> Result<u8, Problem> {
    let byte = u8::try_from(delimiter).ok().filter(|byte| byte.is_ascii() && !b"\"\n\r".contains(byte));
    let help = "under [input], use an ASCII character other than a quote or a line end";
    byte.ok_or_else(|| Problem::new(format!("{delimiter:?} cannot be a delimiter")).help(help))
}

/// Excel's way to name the delimiter: a first line such as `sep=;`.
fn take_excel_separator_line(text: &mut TextReader<'_>) -> Result<Option<u8>> {
    let line = text.peek(16)?.split(|byte| is_line_end(*byte)).next().unwrap_or_default();
    let (length, lower) = (line.len(), String::from_utf8_lossy(line).to_lowercase());
    let Some(&[delimiter]) = lower.trim_matches(['"', ' ']).strip_prefix("sep=").map(str::as_bytes) else {
        return Ok(None);
    };
    text.consume(length);
    Ok(Some(validate_delimiter(delimiter.into())?))
}

/// Skips lines without parsing them, because the text above `header_row` need not be CSV.
fn skip_to_line(text: &mut TextReader<'_>, line: u64) -> Result<()> {
    let mut mark = text.get_position();
    while mark.get_line_number() < line && !text.peek(1)?.is_empty() {
        mark = mark.advance_over(&text.get_window()[..1]);
        text.consume(1);
    }
    Ok(())
}

/// The delimiter, if `head` is the start of a failed.csv or results.csv, possibly saved again by a spreadsheet.
pub fn detect_output_file_delimiter(head: &[u8]) -> Option<char> {
    let head =
        TextPrefix { text: &String::from_utf8_lossy(head), position: TextPosition::default(), is_complete: true };
    let has_error_column = |&delimiter: &u8| {
        let sample = head.parse_sample(Dialect { delimiter, quoting: Quoting::Doubled, is_spaced: false }).rows;
        sample.first().is_some_and(|header| {
            header.line == 1 && header.iter_texts().any(|name| equals_word_ignoring_case_and_spaces(ERROR_COLUMN, name))
        })
    };
    let is_candidate = !head.text.starts_with(['{', '[']) && head.text.to_ascii_lowercase().contains("paceline");
    is_candidate.then(|| DELIMITERS.into_iter().find(has_error_column))?.map(char::from)
}

struct Records<'a> {
    text: TextReader<'a>,
    splitter: Splitter,
    /// The record at the start of the text's window, and its length there.
    record: Record,
    length: usize,
    context: RecordContext,
}

impl<'a> Records<'a> {
    fn new(text: TextReader<'a>, dialect: Dialect) -> Self {
        Self {
            text,
            splitter: Splitter::new(dialect),
            record: Record::default(),
            length: 0,
            context: RecordContext::default(),
        }
    }

    /// Reads the next record and leaves it in the window, so that an error can name its line. False at the end.
    fn read_next(&mut self) -> Result<bool> {
        let text = &mut self.text;
        // The window starts with the previous record's line end.
        self.context.follows_blank_line =
            matches!(text.peek(3)?, [b'\r', b'\n', b'\r' | b'\n'] | [b'\n', b'\r' | b'\n', ..] | [b'\r', b'\r', ..]);
        if text.skip_while(is_line_end)?.is_none() {
            return Ok(false);
        }
        self.length = loop {
            let can_read_more = !text.is_at_end() && text.get_window().len() <= MAX_ROW_BYTES;
            match self.splitter.split_record(text.get_window(), text.is_at_end()) {
                Ok(length) if length > MAX_ROW_BYTES => return Err(text.create_error(0, create_row_size_problem())),
                Ok(length) => break length,
                Err(SplitError::Unfinished | SplitError::OpenQuote(_)) if can_read_more => text.fill_buffer()?,
                Err(SplitError::OpenQuote(at)) if !text.is_at_end() => {
                    return Err(text.create_error(
                        at,
                        create_row_size_problem().help("look for a quote here that is never closed"),
                    ));
                }
                Err(error) => {
                    let (at, problem) = error.into_problem();
                    return Err(text.create_error(at, problem));
                }
            }
        };
        self.context.is_unterminated = self.length == text.get_window().len();
        self.splitter.fill_record(text.decode_prefix(self.length)?, &mut self.record);
        Ok(true)
    }

    fn consume_record(&mut self) {
        self.text.consume(self.length);
    }
}
