use paceline_engine::Result;

use crate::args::{JobArgs, RepeatArgs, WaitArgs};
use crate::context::CommandContext;
use crate::{dry_run, execution, input, other_state};

const DEFAULT_DRY_RUN_ROWS: u64 = 5;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_args: JobArgs,
    #[command(flatten)]
    wait_args: WaitArgs,
    /// Pause after the first N rows, which the full run keeps
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Show the requests, and send nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    repeat_args: RepeatArgs,
}

pub async fn run_job(context: &CommandContext, args: &Args) -> Result<u8> {
    let (request, _spool_file) = input::build_start_request(context, &args.job_args, args.repeat_args.into()).await?;
    other_state::reject_unfinished_run_in_other_state(context, &request.job).await?;
    execution::start_run(context, request, args.limit, &args.wait_args).await
}

pub async fn print_dry_run_requests(context: &CommandContext, args: &Args) -> Result<u8> {
    dry_run::print_preview(context, &args.job_args, args.repeat_args.into(), args.limit.unwrap_or(DEFAULT_DRY_RUN_ROWS))
        .await
}
