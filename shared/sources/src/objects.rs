//! Rows that are JSON objects.

use paceline_job::{Problem, json};

use crate::batches::BatchWriter;

/// Checks `text`, which starts with a brace, and adds it as a row.
pub fn push_object_row(batches: &mut BatchWriter, text: &str) -> Result<(), Problem> {
    let (columns, mut index) = (&mut batches.columns, 0);
    let fields = json::for_each_field(text.as_bytes(), |key, _| {
        // Most rows have the same keys in the same order, which avoids a hash lookup.
        if columns.get_index(index).is_none_or(|known| *known != key) && !columns.contains(key.as_ref()) {
            columns.insert(key.into_owned());
        }
        index += 1;
    });
    fields.map_err(|error| create_json_problem(&error, text.as_bytes()))?;
    let compact = json::compact(text.as_bytes()).map_err(|reason| Problem::new(format!("invalid row: {reason}")))?;
    batches.rows.push_object(&compact);
    Ok(())
}

/// `text` is the value that failed to parse, or empty if it is not buffered.
pub fn create_json_problem(error: &serde_json::Error, text: &[u8]) -> Problem {
    let reason = json::describe_syntax_error(error, text);
    match error.is_eof() {
        true => Problem::new("the JSON is truncated").help("check that the file is complete"),
        false => Problem::new(format!("this is not valid JSON: {reason}")),
    }
}
