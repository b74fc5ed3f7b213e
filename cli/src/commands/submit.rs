use std::path::PathBuf;

use paceline_engine::Result;

use crate::args::{JobArgs, RepeatArgs, WaitArgs};
use crate::context::CommandContext;
use crate::{execution, input};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_args: JobArgs,
    /// Follow the run until it stops
    #[arg(long)]
    wait: bool,
    /// Wait, then write the outputs to this directory
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Pause after the first N rows, which the full run keeps
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    #[command(flatten)]
    repeat_args: RepeatArgs,
}

pub async fn submit_run(context: &CommandContext, args: &Args) -> Result<u8> {
    context.require_stack("submit")?;
    let (request, _spool_file) = input::build_start_request(context, &args.job_args, args.repeat_args.into()).await?;
    let detach = !args.wait && args.output_directory.is_none();
    execution::start_run(
        context,
        request,
        args.limit,
        &WaitArgs { output_directory: args.output_directory.clone(), detach },
    )
    .await
}
