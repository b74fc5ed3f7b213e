use paceline_engine::Result;
use serde_json::json;

use crate::args::{JobArgs, RepeatArgs};
use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::{dry_run, input, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_args: JobArgs,
    /// Do not read the job's [source]
    #[arg(long, conflicts_with = "input")]
    job_only: bool,
    #[command(flatten)]
    repeat_args: RepeatArgs,
}

pub async fn check_job(context: &CommandContext, Args { job_args, job_only, repeat_args }: &Args) -> Result<u8> {
    let job = input::read_job(&job_args.job)?;
    if job_args.input.is_some() || job.get_source().is_some() && !job_only {
        return dry_run::print_preview(context, job_args, (*repeat_args).into(), 0).await;
    }
    context.engine.compile_job(&job, &job.resolve_vars(&job_args.vars)?).await?;
    match context.prints_json {
        true => terminal::print_json(&json!({ "job": job.name })),
        false => terminal::print_line(format!("{} is a valid job. Name an input to check its columns too.", job.file)),
    }
    Ok(EXIT_SUCCESS)
}
