//! One invocation of the aggregator chain.

use super::multipart_writer::{MultipartWriter, publish_files};
use crate::chain::{Lease, SnapshotTimer, publish_outputs};
use crate::model::{AggregatorState, ChainOutcome, ChainProgress, Continuation, OutputFile, Result};
use crate::output::Renderer;
use crate::plan::Kinds;
use crate::status::StatusReader;
use crate::storage::{ResultReader, SegmentReader, codec};

pub(crate) async fn run_aggregator(lease: &Lease<'_>, kinds: &Kinds, status: StatusReader<'_>) -> Result<()> {
    let run = &lease.run;
    let (mut state, segments): (AggregatorState, _) =
        futures::try_join!(lease.load_snapshot(), SegmentReader::open(lease.storage, run))?;
    // An earlier version wrote fewer files, so its progress cannot be continued.
    if state.multipart.uploads.len() < OutputFile::ALL.len() {
        state = AggregatorState::default();
    }
    let mut renderer = Renderer::open(run, &segments, kinds, state.aggregates).await?;
    let (mut writer, mut snapshot_timer) = (MultipartWriter::new(lease, state.multipart), SnapshotTimer::new(lease));
    if state.cursor == 0 {
        writer.buffers = renderer.render_headers();
    }
    let mut results = ResultReader::new(&segments, state.cursor, run.rerun_index);
    while !results.is_exhausted() {
        renderer.render_rows(results.read_batch().await?, &mut writer).await?;
        if lease.should_stop() || snapshot_timer.is_due() && !results.is_exhausted() {
            let (cursor, aggregates) = (results.get_cursor(), renderer.aggregates.clone());
            let state =
                AggregatorState { cursor, aggregates, finished_at: None, multipart: writer.capture_state().await? };
            let (snapshot, progress) = (codec::encode_value(&state), ChainProgress::from_progress_count(cursor));
            if lease.should_stop() {
                return lease.save_and_release(snapshot, progress, Continuation::IMMEDIATE).await;
            }
            snapshot_timer.save_snapshot(snapshot, progress).await?;
        }
    }

    let (aggregates, row_count) = (renderer.aggregates, segments.manifest.row_count);
    let (paged_counts, recorded_counts) = (aggregates.counts, status.sum_counters(run, None).await?.rows);
    if paged_counts != recorded_counts || recorded_counts.get_completed_count() != row_count {
        let halt = lease.create_halt_continuation(format!(
            "the results do not add up: the input has {row_count} rows, the workers recorded {recorded_counts:?}, \
             and the result pages hold {paged_counts:?}, so a page is missing or damaged"
        ));
        return lease
            .save_and_release(codec::encode_value(&AggregatorState::default()), ChainProgress::default(), halt)
            .await;
    }
    let state = AggregatorState {
        cursor: row_count,
        aggregates,
        finished_at: None,
        multipart: writer.upload_last_parts().await?,
    };
    publish_outputs_and_release(lease, status, state, segments.manifest.is_table).await
}

async fn publish_outputs_and_release(
    lease: &Lease<'_>,
    status: StatusReader<'_>,
    mut state: AggregatorState,
    is_table: bool,
) -> Result<()> {
    // An upload can be completed only once. Recording these leaves no earlier holder one to complete later.
    if state.multipart.uploads.iter().any(|upload| upload.id.is_some()) {
        lease.save_snapshot(codec::encode_value(&state), ChainProgress::from_progress_count(state.cursor)).await?;
    }
    state.finished_at = Some(lease.environment.get_time());
    publish_files(lease, std::mem::take(&mut state.multipart), is_table).await?;
    // The summary is written last, so that a program that waits for it finds the other files complete.
    let summary_files = status.build_summary_files(&lease.run, &state.aggregates, state.finished_at).await?;
    publish_outputs(lease, summary_files.into_files()).await?;
    let progress = ChainProgress::from_progress_count(state.cursor + 1);
    lease.save_and_release(codec::encode_value(&state), progress, Continuation::End(ChainOutcome::Finished)).await
}
