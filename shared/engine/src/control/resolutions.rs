//! Reads an edited `in_doubt.csv`, for `settle --from`.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use paceline_job::{Columns, Problem, ROW_ID_COLUMN, Row, json, trim_blank};

use super::engine::Engine;
use crate::model::{InputRef, OUTPUT_COLUMN, RESOLUTION_COLUMN, RerunKind, Result, RowRef, RunRecord};
use crate::ports::ReadRequest;
use crate::storage::{codec, keys};

const COLUMNS: [&str; 3] = [ROW_ID_COLUMN, RESOLUTION_COLUMN, OUTPUT_COLUMN];

impl Engine {
    /// Stores the file's resolutions for the next rerun of `run`. Returns `None` if it resolves no row.
    pub async fn store_resolutions(&self, run: &RunRecord, input: &InputRef) -> Result<Option<RerunKind>> {
        let (name, in_doubt) = (input.get_name(), self.list_rows_in_doubt(run).await?);
        let required_columns = COLUMNS[..2].iter().map(|column| (*column).to_owned()).collect();
        let request =
            ReadRequest { input: input.clone(), settings: Default::default(), required_columns, position: None };
        let (mut batches, mut resolutions) = (self.input_reader.read_batches(request), BTreeMap::new());
        while let Some(batch) = batches.next().await.transpose()? {
            let columns = Arc::new(Columns::new(batch.columns));
            let indexes =
                COLUMNS.map(|column| columns.get_names().iter().position(|name| Columns::is_own_name(name, column)));
            if let Some(missing) = indexes[..2].iter().position(Option::is_none).filter(|_| batch.rows.row_count > 0) {
                let message = format!("{name} has no column `{}`", COLUMNS[missing]);
                return Err(Problem::new(message).help("edit the run's in_doubt.csv, and name that").into());
            }
            for row in Row::decode_all(&batch.rows.bytes.into(), batch.is_table.then_some(&columns)) {
                let mut cells = Vec::new();
                row.collect_table_cells(&columns, &mut cells);
                let texts =
                    indexes.map(|index| index.and_then(|index| cells.get(index)).map_or_default(|cell| cell.as_text()));
                let [row_id, resolution, output] = texts.each_ref().map(|text| trim_blank(text));
                let add_location = |mut problem: Problem| {
                    problem.message = format!("{name}, at `{}`: {}", row_id.escape_debug(), problem.message);
                    problem
                };
                let Some(kind) = parse_resolution(resolution, output).map_err(add_location)? else { continue };
                let row_index = find_row_in_doubt(run, &in_doubt, row_id).map_err(add_location)?;
                if resolutions.insert(row_index, kind.clone()).is_some_and(|other| other != kind) {
                    return Err(add_location(Problem::new("the row has two different resolutions")).into());
                }
            }
        }
        if resolutions.is_empty() {
            return Ok(None);
        }
        let encoded = codec::encode_value(&resolutions);
        let blob_id = keys::compute_short_hash([&encoded]);
        self.storage.put_blob(&keys::build_resolutions_key(run.id, blob_id), encoded).await?;
        Ok(Some(RerunKind::Resolve { blob_id }))
    }
}

fn find_row_in_doubt(run: &RunRecord, in_doubt: &[u64], row_id: &str) -> Result<u64, Problem> {
    let RowRef { run_id, row_index } = row_id.parse()?;
    if run_id != run.id {
        return Err(Problem::new(format!("this is a row of run {run_id}, not of run {}", run.id)));
    }
    let help = "leave its resolution blank, or start from the run's present in_doubt.csv";
    in_doubt
        .binary_search(&(row_index + 1))
        .map(|_| row_index)
        .map_err(|_| Problem::new("the row is not in doubt").help(help))
}

fn parse_resolution(resolution: &str, output: &str) -> Result<Option<RerunKind>, Problem> {
    let help = "write `applied` if the request had its effect, `not_applied` to send it again, or leave it blank";
    match (resolution.to_lowercase().replace([' ', '-'], "_").as_str(), output) {
        ("", "") => Ok(None),
        ("not_applied", "") => Ok(Some(RerunKind::Retry { in_doubt: true })),
        ("applied", "") => Ok(Some(RerunKind::Settle { rows: Vec::new(), output: None })),
        ("applied", _) => {
            let create_problem = |message| Problem::new(format!("`{OUTPUT_COLUMN}` is not JSON: {message}"));
            let output =
                String::from_utf8_lossy(&json::validate(output.as_bytes()).map_err(create_problem)?).into_owned();
            Ok(Some(RerunKind::Settle { rows: Vec::new(), output: Some(output) }))
        }
        ("" | "not_applied", _) => {
            Err(Problem::new(format!("only an `applied` row takes a `{OUTPUT_COLUMN}`")).help(help))
        }
        _ => Err(Problem::new(format!("`{}` is not a resolution", resolution.escape_debug())).help(help)),
    }
}
