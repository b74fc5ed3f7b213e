//! Takes `paceline_row_id` out of re-imported rows, so that no template sees it.

use std::sync::Arc;

use paceline_job::{Columns, ROW_ID_COLUMN, Row, trim_blank};

use crate::model::{Result, RowRef};
use crate::ports::RowBatch;
use crate::storage::RowIds;

/// The ids in `batch`, whose first row has the input index `first_index`. A blank id is none.
pub(super) fn extract_row_ids(batch: &mut RowBatch, first_index: u64) -> Result<RowIds> {
    let mut row_ids = RowIds::new();
    let Some(column_index) = batch.columns.iter().position(|name| Columns::is_own_name(name, ROW_ID_COLUMN)) else {
        return Ok(row_ids);
    };
    let columns = batch.is_table.then(|| Arc::new(Columns::new(batch.columns.clone())));
    let name = batch.columns.remove(column_index);
    let encoded = std::mem::take(&mut batch.rows).bytes.into();
    for (row_index, row) in (first_index..).zip(Row::decode_all(&encoded, columns.as_ref())) {
        let text = batch.rows.push_row_without_column(&row, column_index, &name);
        // The cells of a bad row may have shifted.
        if !trim_blank(&text).is_empty() && row.get_parse_error().is_none() {
            let parsed = trim_blank(&text).parse::<RowRef>().map_err(|mut problem| {
                problem.message = format!("row {}: {}", row_index + 1, problem.message);
                problem
            });
            row_ids.insert(row_index, parsed?);
        }
    }
    Ok(row_ids)
}
