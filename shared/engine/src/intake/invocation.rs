//! One invocation of the intake chain.

use futures::StreamExt;
use paceline_job::Problem;

use super::carried_rows::append_carried_rows;
use super::paginator::read_source;
use super::segment_writer::SegmentWriter;
use crate::chain::Lease;
use crate::model::{ChainOutcome, Continuation, InputRef, Result};
use crate::plan::Plan;
use crate::ports::{InputReader, ReadRequest};
use crate::storage::Storage;

/// `history` holds the job's earlier runs.
pub(crate) async fn run_intake(
    lease: &Lease<'_>,
    plan: &Plan,
    input_reader: &dyn InputReader,
    history: &Storage,
) -> Result<()> {
    let mut writer = SegmentWriter::open(lease, plan).await?;
    let next = match (&lease.run.input, plan.job.get_source()) {
        (InputRef::Source, Some(_)) => read_source(lease, plan, &mut writer).await?,
        (InputRef::Source, None) => {
            return Err(Problem::new(format!("{} has no [source]", plan.job.file)).help("name an input file").into());
        }
        (_, None) => read_file(lease, plan, input_reader, &mut writer).await?,
        (_, Some(source)) => {
            let problem =
                plan.job.create_problem(source.span.clone(), "this job reads its source, so it takes no input file");
            let help = "`retry` sends a run's failed rows again; a copy of the job without [source] takes a file";
            return Err(problem.help(help).into());
        }
    };
    if matches!(next, Continuation::End(ChainOutcome::Finished)) {
        append_carried_rows(lease, plan, history, &mut writer).await?;
    }
    writer.release_lease(next).await
}

async fn read_file(
    lease: &Lease<'_>,
    plan: &Plan,
    input_reader: &dyn InputReader,
    writer: &mut SegmentWriter<'_>,
) -> Result<Continuation> {
    let mut batches = input_reader.read_batches(ReadRequest {
        input: lease.run.input.clone(),
        settings: plan.job.settings.input.clone(),
        required_columns: plan.list_required_columns(),
        position: writer.manifest.position.clone(),
    });
    while let Some(batch) = batches.next().await {
        writer.append_batch(batch?).await?;
        if writer.manifest.position.is_none() {
            return Ok(Continuation::End(ChainOutcome::Finished));
        }
        if lease.should_stop() {
            return Ok(Continuation::IMMEDIATE);
        }
    }
    let (name, row_count) = (lease.run.input.get_name(), writer.manifest.row_count);
    Err(Problem::new(format!("{name} is damaged: the reader stopped after {row_count} rows")).into())
}
