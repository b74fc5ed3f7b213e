//! Splits a record into cells.
//!
//! The `csv` crate accepts any quoting, so one missing quote would merge rows unnoticed. This refuses it.

use std::ops::Range;

use paceline_job::spec::Quoting;
use paceline_job::{Cell, Problem};
use serde::{Deserialize, Serialize};

use crate::table::{MAX_WIDTH, Record};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Dialect {
    pub delimiter: u8,
    pub quoting: Quoting,
    /// A space follows each delimiter, and is not part of the cell.
    pub is_spaced: bool,
}

/// Why a record could not be split, with the byte offset of the invalid cell.
pub enum SplitError {
    /// The text ends before the record does.
    Unfinished,
    OpenQuote(usize),
    TextAfterQuote(usize),
    TooWide,
}

impl SplitError {
    pub fn into_problem(self) -> (usize, Problem) {
        const HELP: &str = "a cell in quotes must end in one, and doubles any inside; \
                            for a file with other rules, set quoting = \"backslash\" or \"none\" under [input]";
        match self {
            Self::Unfinished => (0, crate::input::create_row_size_problem()),
            Self::OpenQuote(at) => (at, Problem::new("a quote opens here and is never closed").help(HELP)),
            Self::TextAfterQuote(at) => {
                (at, Problem::new("a quote opens here and is not closed at the cell's end").help(HELP))
            }
            Self::TooWide => (0, Problem::new(format!("this row has more than {MAX_WIDTH} cells, which is the limit"))),
        }
    }
}

pub struct Splitter {
    pub dialect: Dialect,
    /// The cells of the last record split, and whether each has escapes in it.
    cells: Vec<(Range<usize>, bool)>,
}

impl Splitter {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, cells: Vec::new() }
    }

    /// The length of the record at the start of `text`, without its line end.
    pub fn split_record(&mut self, text: &[u8], is_complete: bool) -> Result<usize, SplitError> {
        let Dialect { delimiter, quoting, is_spaced } = self.dialect;

        let spaces = |from: usize| text[from..].iter().take_while(|byte| **byte == b' ' && delimiter != b' ').count();
        self.cells.clear();

        let mut start = 0;
        loop {
            let quote = start + spaces(start);
            let end = if text.get(quote) == Some(&b'"') && quoting != Quoting::None {
                let (close, has_escapes) =
                    find_closing_quote(text, quote + 1, quoting).ok_or(SplitError::OpenQuote(quote))?;
                self.cells.push((quote + 1..close, has_escapes));
                close + 1 + spaces(close + 1)
            } else {
                let end = memchr::memchr3(delimiter, b'\n', b'\r', &text[start..]).map_or(text.len(), |at| start + at);
                self.cells.push((start..end, false));
                end
            };
            match text.get(end) {
                Some(&byte) if byte == delimiter && self.cells.len() == MAX_WIDTH => return Err(SplitError::TooWide),
                Some(&byte) if byte == delimiter => {
                    start = end + 1 + usize::from(is_spaced && text.get(end + 1) == Some(&b' '));
                }
                Some(b'\n' | b'\r') => return Ok(end),
                Some(_) => return Err(SplitError::TextAfterQuote(quote)),
                None => return if is_complete { Ok(end) } else { Err(SplitError::Unfinished) },
            }
        }
    }

    /// The byte after each delimiter in `text`, the record that was split last.
    pub fn iter_bytes_after_delimiters(&self, text: &[u8]) -> impl Iterator<Item = u8> {
        let after = |end: usize| text[end..].iter().skip_while(|byte| **byte != self.dialect.delimiter).nth(1).copied();
        self.cells[..self.cells.len() - 1].iter().map(move |(range, _)| after(range.end).unwrap_or(b'\n'))
    }

    /// Puts the cells of `text`, the record that was split last, into `record`.
    pub fn fill_record(&self, text: &str, record: &mut Record) {
        record.reset(text);
        for (range, has_escapes) in &self.cells {
            match has_escapes {
                true => record.push_cell(Cell::Text(&unescape(&text[range.clone()], self.dialect.quoting))),
                false => record.push_range(range.clone()),
            }
        }
    }
}

fn is_escape(first: u8, second: Option<u8>, quoting: Quoting) -> bool {
    match (first, second) {
        (b'"', Some(b'"')) => true,
        (b'\\', Some(b'"' | b'\\')) => quoting == Quoting::Backslash,
        _ => false,
    }
}

fn find_closing_quote(text: &[u8], mut at: usize, quoting: Quoting) -> Option<(usize, bool)> {
    let mut has_escapes = false;
    loop {
        at += memchr::memchr2(b'"', b'\\', &text[at..])?;
        if is_escape(text[at], text.get(at + 1).copied(), quoting) {
            (at, has_escapes) = (at + 2, true);
        } else if text[at] == b'"' {
            return Some((at, has_escapes));
        } else {
            at += 1;
        }
    }
}

fn unescape(cell: &str, quoting: Quoting) -> String {
    let (bytes, mut plain, mut from) = (cell.as_bytes(), String::with_capacity(cell.len()), 0);
    let mut escaped = None;
    for at in memchr::memchr2_iter(b'"', b'\\', bytes) {
        if escaped != Some(at) && is_escape(bytes[at], bytes.get(at + 1).copied(), quoting) {
            plain.push_str(&cell[from..at]);
            (from, escaped) = (at + 1, Some(at + 1));
        }
    }
    plain + &cell[from..]
}
