//! Finds the header among a table's first rows. An ambiguous header is an error.

use std::collections::HashSet;

use paceline_job::{Columns, Problem};

use super::{Record, names};

/// How many rows that are not blank make a sample.
pub const SAMPLE_ROWS: usize = 100;

/// The first row of the sample that names every one of `required_columns`.
pub fn find_row_with_columns(sample: &[Record], required_columns: &[String]) -> Option<usize> {
    let names_all = |record: &Record| {
        let names = names::make_unique_names(&record.iter_texts().collect::<Vec<_>>());
        let names: HashSet<String> = names.iter().map(|name| Columns::normalize_name(name)).collect();
        required_columns.iter().all(|name| names.contains(&Columns::normalize_name(name)))
    };
    if required_columns.is_empty() { None } else { sample.iter().position(names_all) }
}

/// The header's index in a sample that is not empty. An error comes with its line.
pub fn find_header_index(sample: &[Record], required_columns: &[String]) -> Result<usize, (u64, Problem)> {
    let create_ambiguity_error = |index: usize| {
        let (first, other) = (sample[0].line, sample[index].line);
        let help =
            format!("under [input], set header_row = {first}, or header_row = {other} to leave out what is above");
        (first, Problem::new("this could be the header or a title above it").help(help))
    };
    if let Some(index) = find_row_with_columns(sample, required_columns) {
        // A row of data can hold a column's name too, but then the rows above are as full as it is.
        let most = sample[index].iter_filled_indexes().count().max(2) - 1;
        let is_under_titles = sample[..index].iter().all(|above| above.iter_filled_indexes().count() <= most);
        return if is_under_titles { Ok(index) } else { Err(create_ambiguity_error(index)) };
    }
    let index = count_title_rows(sample);
    let (header, below) = (&sample[index], sample.get(index + 1));
    if !required_columns.is_empty() {
        // The engine refuses this header, and names the column that it lacks.
        return Ok(index);
    }
    let value = header.iter_texts().find(|text| looks_like_data(text));
    if index > 0 {
        let follows_gap = header.line > sample[index - 1].line + 1;
        let precedes_data = below.is_some_and(|below| below.iter_texts().any(looks_like_data));
        return if value.is_none() && (follows_gap || precedes_data) {
            Ok(index)
        } else {
            Err(create_ambiguity_error(index))
        };
    }
    let Some(value) = value else { return Ok(0) };
    let value: String = value.chars().take(40).collect();
    let help = format!(
        "under [input], set header_row = 0 if there is no header, or header_row = {} if this is it",
        header.line
    );
    Err((header.line, Problem::new(format!("`{value}` looks like a value, not a column's name")).help(help)))
}

/// Titles are the first rows that fill at most half as many cells as is usual, and stop short of the last column.
fn count_title_rows(sample: &[Record]) -> usize {
    let get_typical = |measure: fn(&Record) -> usize| {
        let mut measures: Vec<usize> = sample.iter().map(measure).collect();
        measures.sort_unstable();
        measures[measures.len() * 2 / 3]
    };
    let count = |record: &Record| record.iter_filled_indexes().count();
    let last_index = |record: &Record| record.iter_filled_indexes().next_back().unwrap_or(0);
    let (typical_count, typical_last_index) = (get_typical(count), get_typical(last_index));
    sample
        .iter()
        .take_while(|record| count(record) * 2 <= typical_count && last_index(record) < typical_last_index)
        .count()
}

/// A number, a date, an email address or a URL.
pub fn looks_like_data(text: &str) -> bool {
    let text = text.trim();
    let is_numeric = text.chars().all(|c| c.is_ascii_digit() || "+-.,/: ()TZ".contains(c));
    let is_address = text.split_once('@').is_some_and(|(user, host)| !user.is_empty() && host.contains('.'));
    let has_digits = !text.starts_with(['T', 'Z']) && text.contains(|c: char| c.is_ascii_digit());
    is_numeric && has_digits || !text.contains(' ') && (is_address || text.contains("://"))
}
