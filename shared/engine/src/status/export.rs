//! Renders the outputs of a run that may not have finished.

use std::collections::BTreeMap;

use super::open_rows::load_unpaged_results;
use super::reader::{StatusReader, SummaryFiles};
use super::rerun_check::check_final_counts;
use crate::model::{Error, OutputFile, PortError, Result, ResultAggregates, RowResult, RowStatus, RunRecord};
use crate::output::{OutputBuffers, OutputSink, Renderer};
use crate::plan::Kinds;
use crate::storage::{ResultReader, SegmentReader, Storage};

struct CallbackSink<F> {
    buffers: OutputBuffers,
    write: F,
}

impl<F: FnMut(OutputFile, &[u8]) -> std::io::Result<()>> OutputSink for CallbackSink<F> {
    fn get_buffers(&mut self) -> &mut OutputBuffers {
        &mut self.buffers
    }

    async fn flush_buffers(&mut self) -> Result<()> {
        for (file, buffer) in OutputFile::ALL.into_iter().zip(&mut self.buffers) {
            (self.write)(file, buffer)
                .map_err(|error| PortError(format!("cannot write {}: {error}", file.get_name())))?;
            buffer.clear();
        }
        Ok(())
    }
}

/// Streams the outputs to `write`. If `status_filter` is not empty, they hold only the rows with those statuses.
///
/// A segment whose rows or results are damaged is skipped, and reported once the others have been written.
pub(crate) async fn export_outputs(
    status: StatusReader<'_>,
    kinds: &Kinds,
    run: &RunRecord,
    status_filter: &[RowStatus],
    write: impl FnMut(OutputFile, &[u8]) -> std::io::Result<()>,
) -> Result<SummaryFiles> {
    let mut unpaged = BTreeMap::<u64, RowResult>::new();
    for chain in run.list_lanes(run.rerun_index) {
        let lane = load_unpaged_results(status.storage, run, chain).await?;
        unpaged.extend(lane.closed.into_iter().chain(lane.open));
    }
    let segments = SegmentReader::open(status.storage, run).await?;
    let mut renderer = Renderer::open(run, &segments, kinds, ResultAggregates::default()).await?;
    renderer.status_filter = status_filter;
    let mut sink = CallbackSink { buffers: renderer.render_headers(), write };
    sink.flush_buffers().await?;
    let (mut results, mut first_damage) = (ResultReader::new(&segments, 0, run.rerun_index), None);
    while !results.is_exhausted() {
        let segment_end =
            segments.manifest.get_row_range(segments.manifest.find_segment_index(results.get_cursor())).end;
        match results.read_batch().await {
            Err(error @ Error::Corrupt(_)) => {
                first_damage.get_or_insert(error);
                results = ResultReader::new(&segments, segment_end, run.rerun_index);
            }
            rows => {
                let mut rows = rows?;
                rows.iter_mut().for_each(|row| row.result = unpaged.remove(&row.row_index).or(row.result.take()));
                renderer.render_rows(rows, &mut sink).await?;
            }
        }
    }
    first_damage.map_or_else(|| check_final_counts(status.storage, run, renderer.aggregates.counts), Err)?;
    status.get_summary_files(run, Some(renderer.aggregates)).await
}

/// The numbers of a finished run's rows in doubt, in order.
pub(crate) async fn list_rows_in_doubt(storage: &Storage, run: &RunRecord) -> Result<Vec<u64>> {
    let (segments, mut row_numbers) = (SegmentReader::open(storage, run).await?, Vec::new());
    let mut results = ResultReader::new(&segments, 0, run.rerun_index);
    while !results.is_exhausted() {
        let (row, status) = results.read_next_row_status().await?;
        row_numbers.extend((status == RowStatus::InDoubt).then_some(row.row_index + 1));
    }
    Ok(row_numbers)
}
