//! Files in, rows out, through the same port that the engine uses.

mod bucket;
mod csv;
mod excel;
mod input_refs;
mod json;
mod parquet;
mod properties;
mod write;

use std::sync::Arc;

use futures::TryStreamExt;
use paceline_engine::ports::{InputReader, Object, ReadRequest, RowBatch};
use paceline_engine::{Error, InputRef, Result};
use paceline_job::{Columns, Row};
use paceline_sources::FileReader;

use crate::bucket::Bucket;

/// A file, and the job that reads it.
#[derive(Clone, Default)]
struct Case {
    name: String,
    bytes: Vec<u8>,
    /// The job's `[input]` table.
    settings: String,
    required_columns: Vec<String>,
}

fn create_case(name: &str, bytes: impl AsRef<[u8]>) -> Case {
    Case { name: name.into(), bytes: bytes.as_ref().into(), ..Case::default() }
}

fn load_fixture(name: &str) -> Case {
    create_case(name, std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap())
}

impl Case {
    fn with_settings(self, settings: &str) -> Self {
        Self { settings: settings.into(), ..self }
    }

    fn with_required_columns(self, columns: &[&str]) -> Self {
        Self { required_columns: columns.iter().map(|name| name.to_string()).collect(), ..self }
    }

    fn create_input_ref(&self) -> InputRef {
        let (key, size) = (self.name.clone(), self.bytes.len() as u64);
        let object = Object { bucket: "inbox".into(), key, version: None, etag: "1".into(), size };
        InputRef::Object { name: self.name.clone(), object }
    }

    fn read_input(&self, input_ref: InputRef, bucket: Bucket, position: Option<String>) -> Result<Vec<RowBatch>> {
        let settings = toml::from_str(&self.settings).unwrap();
        let request =
            ReadRequest { input: input_ref, settings, required_columns: self.required_columns.clone(), position };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { FileReader::new(Arc::new(bucket)).read_batches(request).try_collect().await })
    }

    fn read_batches_from(&self, position: Option<String>) -> Result<Vec<RowBatch>> {
        self.read_input(self.create_input_ref(), Bucket::with_object(self.bytes.clone()), position)
    }

    #[track_caller]
    fn read_rows(&self) -> Vec<Row> {
        match self.read_batches_from(None) {
            Ok(batches) => batches.into_iter().flat_map(decode_batch).collect(),
            Err(error) => panic!("{error}\n{:.500}", self.bytes.escape_ascii().to_string()),
        }
    }

    /// Each row as JSON.
    #[track_caller]
    fn read_json_rows(&self) -> Vec<String> {
        self.read_rows().iter().map(format_row_json).collect()
    }

    #[track_caller]
    fn assert_refused(&self, expected_parts: &[&str]) {
        let Err(Error::Validation(problem)) = self.read_batches_from(None) else {
            panic!("read as {:?}", self.read_json_rows())
        };
        let message = problem.render();
        assert!(expected_parts.iter().all(|words| message.contains(words)), "{expected_parts:?} is not in:\n{message}");
    }
}

fn decode_batch(batch: RowBatch) -> Vec<Row> {
    let columns = batch.is_table.then(|| Arc::new(Columns::new(batch.columns)));
    Row::decode_all(&batch.rows.bytes.into(), columns.as_ref())
}

fn format_row_json(row: &Row) -> String {
    let mut json = Vec::new();
    row.write_json(&mut json);
    String::from_utf8(json).unwrap()
}
