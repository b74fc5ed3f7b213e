use std::path::PathBuf;

use paceline_engine::{Result, RunState, RunStop};

use crate::args::{RunSelector, WaitArgs};
use crate::context::CommandContext;
use crate::{execution, input, outputs, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunSelector,
    /// Go on with a corrected job
    #[arg(long, value_name = "FILE")]
    job: Option<PathBuf>,
    /// Pause again after the input's first N rows [default: the limit of a trial that has not reached it]
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    #[command(flatten)]
    wait_args: WaitArgs,
}

pub async fn resume_run(context: &CommandContext, args: &Args) -> Result<u8> {
    let (run, job) = (context.find_run(&args.run.name).await?, args.job.as_deref().map(input::read_job).transpose()?);
    outputs::check_output_directory(args.wait_args.output_directory.as_deref(), &run.input)?;
    if run.get_state() == RunState::Finished && job.is_none() {
        terminal::print_notice(format!("Run {} has already finished. Nothing was sent.", run.id));
        return execution::report_outcome(context, &run, &args.wait_args).await;
    }
    // A trial that stopped before its limit keeps that limit.
    let row_limit = args.limit.or(run.row_limit.filter(|_| run.stop != Some(RunStop::LimitReached)));
    execution::run_to_completion(
        context,
        &run,
        context.engine.resume_run(run.id, job.as_ref(), None, row_limit),
        &args.wait_args,
    )
    .await
}
