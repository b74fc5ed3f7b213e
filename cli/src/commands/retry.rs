use std::path::PathBuf;

use paceline_engine::{RerunKind, Result};

use crate::args::{RunSelector, WaitArgs};
use crate::context::CommandContext;
use crate::{execution, input};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunSelector,
    /// Use a corrected job
    #[arg(long, value_name = "FILE")]
    job: Option<PathBuf>,
    /// Also resend the rows in doubt, which may repeat them
    #[arg(long)]
    in_doubt: bool,
    #[command(flatten)]
    wait_args: WaitArgs,
}

pub async fn retry_rows(context: &CommandContext, args: &Args) -> Result<u8> {
    let (run, job) = (context.find_run(&args.run.name).await?, args.job.as_deref().map(input::read_job).transpose()?);
    let summary = context.engine.get_summary(&run).await?;
    let has_selected_rows = summary.has_failures() || args.in_doubt && summary.has_doubts();
    let kind = RerunKind::Retry { in_doubt: args.in_doubt };
    execution::rerun_rows(context, &run, kind, has_selected_rows, job.as_ref(), &args.wait_args).await
}
