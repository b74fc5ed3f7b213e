//! Renders row results as lines of the output files, and aggregates them.

use std::sync::Arc;

use paceline_job::{Cell, ERROR_COLUMN, Globals, ROW_ID_COLUMN, STATUS_COLUMN, Scope, strip_seals, value_to_text};

use super::csv_writer::{BYTE_ORDER_MARK, CsvWriter};
use super::json_lines::{OutputBuffers, OutputSink, RowView, write_json_line};
use super::totals::{add_row_to_totals, initialize_totals};
use crate::model::{
    Comparison, OUTPUT_COLUMN, OutputFile, RESOLUTION_COLUMN, Result, ResultAggregates, RowRef, RowResult, RowStatus,
    RunRecord,
};
use crate::plan::{Kinds, OutputSchema};
use crate::storage::{ResponseBlobs, ResultRow, SegmentReader};

/// The CSV column that holds each row of a sparse input as JSON.
const INPUT_COLUMN: &str = "paceline_input";

pub(crate) struct Renderer<'a> {
    segments: &'a SegmentReader<'a>,
    blobs: ResponseBlobs<'a>,
    schema: OutputSchema,
    globals: Arc<Globals>,
    pub aggregates: ResultAggregates,
    /// The statuses of the rows to write. Empty means all.
    pub status_filter: &'a [RowStatus],
}

impl<'a> Renderer<'a> {
    pub async fn open(
        run: &RunRecord,
        segments: &'a SegmentReader<'a>,
        kinds: &Kinds,
        mut aggregates: ResultAggregates,
    ) -> Result<Self> {
        let schema = OutputSchema::compile_from_job(&segments.storage.load_job(run).await?, &run.vars, kinds)?;
        initialize_totals(&mut aggregates, &schema);
        let (blobs, globals) = (ResponseBlobs::new(segments.storage, run.id), run.build_globals(&Arc::default()));
        Ok(Self { segments, blobs, schema, globals, aggregates, status_filter: &[] })
    }

    pub fn render_headers(&self) -> OutputBuffers {
        let render_header = |first_columns: &[&str], added_columns: &[&str]| {
            let mut writer = CsvWriter::new(BYTE_ORDER_MARK.to_vec(), self.get_delimiter());
            first_columns.iter().for_each(|name| writer.write_cell(name));
            match self.segments.manifest.is_sparse() {
                true => writer.write_cell(INPUT_COLUMN),
                false => self.segments.columns.get_names().iter().for_each(|name| writer.write_cell(name)),
            }
            added_columns.iter().for_each(|name| writer.write_cell(name));
            writer.end_row();
            writer.into_bytes()
        };
        let job_columns = self.schema.columns.iter().map(|(name, _)| name.as_str());
        let result_columns: Vec<&str> = job_columns.chain([STATUS_COLUMN, ERROR_COLUMN]).collect();
        [
            Vec::new(),
            render_header(&[], &result_columns),
            render_header(&[], &[ERROR_COLUMN, ROW_ID_COLUMN]),
            Vec::new(),
            render_header(&[ROW_ID_COLUMN, RESOLUTION_COLUMN, OUTPUT_COLUMN], &[ERROR_COLUMN]),
        ]
    }

    pub async fn render_rows(&mut self, mut rows: Vec<ResultRow>, sink: &mut impl OutputSink) -> Result<()> {
        for ResultRow { row, .. } in rows.iter_mut().filter(|_| !self.segments.manifest.is_table) {
            *row = row.transform_json(strip_seals);
        }
        let (mut cells, needs_scope) = (Vec::new(), !(self.schema.columns.is_empty() && self.schema.totals.is_empty()));
        let mut writers = [(); 3].map(|()| CsvWriter::new(Vec::new(), self.get_delimiter()));
        for row in &rows {
            let view = self.build_row_view(row);
            let scope = if needs_scope { Some(self.load_scope(&view).await?) } else { None };
            self.aggregate_row(&view, scope.as_ref());
            self.aggregates.reused_count += u64::from(list_steps(&row.result, Comparison::Same).next().is_some());
            if self.status_filter.is_empty() || self.status_filter.contains(&view.status) {
                write_json_line(sink, &self.schema, &self.blobs, &view).await?;
                self.write_csv_rows(&mut writers, &view, scope.as_ref(), &mut cells);
                if view.status == RowStatus::Failed && !self.segments.manifest.is_table {
                    let failed_json = &mut sink.get_buffers()[OutputFile::FailedJson as usize];
                    view.row.write_json_with_id(failed_json, self.get_row_id(&view));
                    failed_json.push(b'\n');
                }
            }
        }
        for (file, writer) in
            [OutputFile::ResultsCsv, OutputFile::FailedCsv, OutputFile::InDoubtCsv].into_iter().zip(writers)
        {
            sink.get_buffers()[file as usize].extend_from_slice(&writer.into_bytes());
        }
        sink.flush_buffers().await
    }

    fn build_row_view<'r>(&self, ResultRow { row_index, row, result }: &'r ResultRow) -> RowView<'r> {
        RowView {
            row_number: row_index + 1,
            row,
            key: self.schema.render_key(&self.globals, row_index + 1, row).unwrap_or_default(),
            status: result.as_ref().map_or(RowStatus::Pending, |result| result.status),
            outputs: result.as_ref().map_or(&[][..], |result| &result.outputs),
            failure: result.as_ref().and_then(|result| result.failure.as_deref()),
            changed_step_names: list_steps(result, Comparison::ChangedNotSent)
                .map(|index| self.schema.get_step_name(index).to_string())
                .collect(),
        }
    }

    async fn load_scope(&self, view: &RowView<'_>) -> Result<Scope> {
        let mut outputs = Vec::new();
        for (step_index, output) in view.outputs {
            if self.schema.referenced_steps.binary_search(step_index).is_ok() {
                outputs.push((*step_index, strip_seals(self.blobs.load_output(output).await?)));
            }
        }
        Ok(self.schema.build_scope(&self.globals, view.row_number, view.row, outputs).into())
    }

    /// `cells` is a buffer that is reused between rows.
    fn write_csv_rows<'r>(
        &self,
        [results, failed, in_doubt]: &mut [CsvWriter; 3],
        view: &RowView<'r>,
        scope: Option<&Scope>,
        cells: &mut Vec<Cell<'r>>,
    ) {
        let columns = &self.segments.columns;
        cells.clear();
        match self.segments.manifest.is_sparse() {
            true => cells.extend(view.row.get_json_text().map(Cell::Text)),
            false => view.row.collect_table_cells(columns, cells),
        }
        let (named_cells, surplus_cells) = cells.split_at(cells.len().min(columns.get_names().len()));
        let error = match view.failure {
            Some(failure) => format!("{}: {}", self.schema.get_step_name(failure.step_index), failure.detail.message),
            None if view.changed_step_names.is_empty() => String::new(),
            None => format!("changed_not_sent: {}", view.changed_step_names.join(", ")),
        };
        write_cells(results, named_cells);
        for (scope, (_, expr)) in scope.iter().cycle().zip(&self.schema.columns) {
            match expr.try_lookup(scope) {
                Ok(value) => results.write_cell(&value_to_text(&value.unwrap_or_default()).unwrap_or_default()),
                Err(message) => results.write_cell(&format!("#ERROR {message}")),
            }
        }
        results.write_cell(view.status.get_name());
        results.write_cell(&error);
        results.end_row();
        if view.status == RowStatus::Failed {
            write_cells(failed, named_cells);
            failed.write_cell(&error);
            failed.write_cell(&self.get_row_id(view).to_string());
            write_cells(failed, surplus_cells);
            failed.end_row();
        } else if view.status == RowStatus::InDoubt {
            [&self.get_row_id(view).to_string(), "", ""].iter().for_each(|text| in_doubt.write_cell(text));
            write_cells(in_doubt, named_cells);
            in_doubt.write_cell(&error);
            in_doubt.end_row();
        }
    }

    /// `1.200` must be as ambiguous in a re-imported file as it was in the input.
    fn get_delimiter(&self) -> u8 {
        if self.segments.manifest.ambiguous_decimal_separator { b';' } else { b',' }
    }

    fn get_row_id(&self, view: &RowView<'_>) -> RowRef {
        RowRef { run_id: self.segments.run_id, row_index: view.row_number - 1 }
    }

    fn aggregate_row(&mut self, view: &RowView<'_>, scope: Option<&Scope>) {
        self.aggregates.counts.add_rows(view.status, 1);
        self.aggregates.pending_count += u64::from(view.status == RowStatus::Pending);
        self.aggregates.changed_not_sent_count += u64::from(!view.changed_step_names.is_empty());
        match (view.status, view.failure, scope) {
            (RowStatus::Ok, _, Some(scope)) => {
                add_row_to_totals(&mut self.aggregates, &self.schema, view.row_number, scope)
            }
            (RowStatus::Failed | RowStatus::InDoubt, Some(failure), _) => {
                let kind = self.schema.format_error_kind(failure);
                self.aggregates.record_error(kind, view.row_number, view.key.as_deref(), &failure.detail.message);
            }
            _ => {}
        }
    }
}

fn list_steps(result: &Option<RowResult>, comparison: Comparison) -> impl Iterator<Item = u16> {
    let lineage = result.as_ref().and_then(|result| result.lineage.as_ref());
    lineage.into_iter().flat_map(move |lineage| lineage.list_step_indexes(comparison))
}

fn write_cells(writer: &mut CsvWriter, cells: &[Cell<'_>]) {
    cells.iter().for_each(|cell| writer.write_cell(&cell.as_text()));
}
