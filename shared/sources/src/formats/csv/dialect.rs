//! Detects a file's delimiter from its first rows.

use std::cmp::Reverse;

use paceline_job::Problem;

use super::split::{Dialect, Splitter};
use crate::table::{Record, header};
use crate::text::TextPosition;

pub const DELIMITERS: [u8; 4] = *b",;\t|";

/// The start of a file's text.
pub struct TextPrefix<'a> {
    pub text: &'a str,
    pub position: TextPosition,
    pub is_complete: bool,
}

/// The first non-blank rows, as parsed with one dialect.
#[derive(Default)]
pub struct Sample {
    pub rows: Vec<Record>,
    /// The number of lines that failed to parse.
    malformed_count: usize,
    /// At least one delimiter is not followed by a space.
    has_unspaced_delimiter: bool,
}

impl TextPrefix<'_> {
    pub fn parse_sample(&self, dialect: Dialect) -> Sample {
        let (mut sample, mut splitter) = (Sample::default(), Splitter::new(dialect));
        let (mut rest, mut position, mut record) = (self.text, self.position, Record::default());
        while !rest.is_empty() && sample.rows.len() + sample.malformed_count < header::SAMPLE_ROWS {
            let length = match splitter.split_record(rest.as_bytes(), self.is_complete) {
                Ok(length) => {
                    splitter.fill_record(&rest[..length], &mut record);
                    record.line = position.get_line_number();
                    if !record.is_blank() {
                        // After the first row, an empty or quoted cell is no evidence of either style.
                        let allowed: &[u8] =
                            if sample.rows.is_empty() { b" " } else { &[b' ', b'"', b'\r', b'\n', dialect.delimiter] };
                        sample.has_unspaced_delimiter |=
                            splitter.iter_bytes_after_delimiters(rest.as_bytes()).any(|byte| !allowed.contains(&byte));
                        sample.rows.push(record.clone());
                    }
                    length
                }
                Err(_) => {
                    sample.malformed_count += 1;
                    rest.find(['\n', '\r']).unwrap_or(rest.len())
                }
            };
            let (passed, after) = rest.split_at(rest.len().min(length + 1));
            (rest, position) = (after, position.advance_over(passed.as_bytes()));
        }
        sample
    }

    /// `default_dialect` is derived from the file name.
    pub fn detect_dialect(&self, default_dialect: Dialect, required_columns: &[String]) -> Result<Dialect, Problem> {
        let dialects = DELIMITERS.map(|delimiter| Dialect { delimiter, ..default_dialect });
        let samples = dialects.map(|dialect| {
            let sample = self.parse_sample(dialect);
            (Dialect { is_spaced: !sample.has_unspaced_delimiter, ..dialect }, sample)
        });
        let is_default = |dialect: &Dialect| dialect.delimiter == default_dialect.delimiter;

        let with_columns = samples.iter().filter_map(|(dialect, sample)| {
            let index = header::find_row_with_columns(&sample.rows, required_columns)?;
            Some((*dialect, (sample.rows[index].get_width(), Reverse(index), is_default(dialect))))
        });
        if let Some((dialect, _)) = with_columns.max_by_key(|(_, rank)| *rank) {
            return Ok(dialect);
        }
        let mut ranked = samples.map(|(dialect, sample)| (dialect, sample.score_consistency()));
        ranked.sort_by_key(|(dialect, score)| Reverse((*score, is_default(dialect))));
        let [(best, score), (second, next), ..] = ranked;
        // Tabs rarely occur in data, so a tab wins a tie.
        match [best, second].into_iter().find(|dialect| dialect.delimiter == b'\t') {
            _ if score.is_none() || score > next => Ok(best),
            Some(tab) => Ok(tab),
            None => {
                let [best, second] = [best, second].map(|dialect| char::from(dialect.delimiter));
                let help = format!("under [input], set delimiter = \"{best}\" or delimiter = \"{second}\"");
                Err(Problem::new(format!("the cells could be split at `{best}` or at `{second}`")).help(help))
            }
        }
    }
}

impl Sample {
    /// The number of rows with the most common width (or the first row's), minus malformed lines. `None` for one
    /// column.
    fn score_consistency(&self) -> Option<isize> {
        let widths = || self.rows.iter().map(Record::get_width);
        let rows_of = |width: usize| widths().filter(|other| *other == width).count();
        let most_common_width = widths().max_by_key(|width| (rows_of(*width), *width));
        let width = most_common_width.into_iter().chain(widths().next()).find(|width| *width > 1)?;
        Some(rows_of(width) as isize - self.malformed_count as isize)
    }
}
