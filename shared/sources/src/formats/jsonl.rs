//! JSON Lines: an object on each line.

use paceline_engine::Result;
use paceline_job::Problem;

use super::format::Format;
use crate::batches::BatchWriter;
use crate::input::{Input, MAX_ROW_BYTES, create_row_size_problem};
use crate::objects;
use crate::text::TextReader;

pub const FORMAT: Format = Format { name: "jsonl", extensions: &["jsonl", "ndjson"], signatures: &[], read_rows };

const JSON_DOCUMENT_HINT: &str =
    "each line must be one whole object; for other JSON, set format = \"json\" under [input]";

fn read_rows(input: &Input, batches: &mut BatchWriter) -> Result<()> {
    let mut text = TextReader::open(input, input.parse_position()?.unwrap_or_default())?;
    while text.skip_while(|byte| byte.is_ascii_whitespace())?.is_some() {
        let length = buffer_next_line(&mut text)?;
        // Concatenated files keep their byte order marks.
        let line = text.decode_prefix(length)?.trim_start_matches('\u{FEFF}').trim_ascii();
        let pushed = match line.bytes().next() {
            Some(b'{') => objects::push_object_row(batches, line),
            Some(_) => Err(Problem::new("this is not a JSON object")),
            None => Ok(()),
        };
        pushed.map_err(|problem| text.create_error(0, problem.help(JSON_DOCUMENT_HINT)))?;
        text.consume(length);
        batches.flush_if_full(|| text.get_position())?;
    }
    Ok(())
}

fn buffer_next_line(text: &mut TextReader<'_>) -> Result<usize> {
    loop {
        let end = memchr::memchr2(b'\n', b'\r', text.get_window());
        let length = end.unwrap_or(text.get_window().len());
        if length > MAX_ROW_BYTES {
            return Err(text.create_error(0, create_row_size_problem().help(JSON_DOCUMENT_HINT)));
        }
        if end.is_some() || text.is_at_end() {
            return Ok(length);
        }
        text.fill_buffer()?;
    }
}
