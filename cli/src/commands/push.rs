use std::path::PathBuf;

use paceline_engine::Result;
use serde_json::json;

use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::input;
use crate::terminal::{print_json, print_line};

#[derive(clap::Args)]
pub struct Args {
    job: PathBuf,
}

pub async fn push_job(context: &CommandContext, args: &Args) -> Result<u8> {
    let (stack, job) = (context.require_stack("push")?, input::read_job(&args.job)?);
    context.engine.push_job(&job).await?;
    let (name, inbox) = (&job.name, format!("s3://{}/{}/", stack.inbox_bucket, job.name));
    match (&job.settings.schedule, job.get_source()) {
        _ if context.prints_json => print_json(&json!({ "job": name, "inbox": inbox })),
        (Some(schedule), _) => print_line(format!("Pushed {name}. It starts at {}.", schedule.as_str())),
        (None, Some(_)) => {
            print_line(format!("Pushed {name}. Start it with: {}", context.format_command("submit", name)))
        }
        (None, None) => print_line(format!("Pushed {name}. An upload to {inbox} starts it.")),
    }
    Ok(EXIT_SUCCESS)
}
