use paceline_engine::{Result, RunState};
use serde_json::json;

use crate::args::RunSelector;
use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::summary_text::{format_state, format_summary};
use crate::terminal::{self, format_count, format_field};
use crate::{execution, progress};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunSelector,
    /// Follow the run until it stops
    #[arg(long)]
    watch: bool,
}

pub async fn print_status(context: &CommandContext, args: &Args) -> Result<u8> {
    let mut run = context.find_run_including_deleting(&args.run.name).await?;
    if args.watch {
        run = execution::watch_run(context, run.id).await?;
    }
    let (status, is_interrupted) = (context.engine.get_status(&run).await?, context.is_interrupted(&run));
    let rates: Vec<String> = context.engine.get_rates(&run).await?.iter().map(ToString::to_string).collect();
    if context.prints_json {
        let mut value = serde_json::to_value(&status).expect("a status serializes");
        (value["state"], value["rate"]) = (json!(format_state(run.get_state(), is_interrupted)), json!(rates));
        terminal::print_json(&value);
        return Ok(EXIT_SUCCESS);
    }
    let mut fields = Vec::new();
    if run.get_state() == RunState::Running && !is_interrupted {
        let limit = if rates.is_empty() { "no limit stated".into() } else { format!("limit {}", rates.join(", ")) };
        fields.push(format_field(
            "pace",
            format!("{} requests, {limit}", terminal::format_throughput(status.requests_per_second)),
        ));
        fields.extend(progress::format_bottleneck(&status).map(|bottleneck| format_field("now", bottleneck)));
        let remaining_time = progress::format_remaining_time(&status).map_or_default(|time| format!(", {time}"));
        fields.push(format_field("progress", format!("chunk {}{remaining_time}", format_count(status.summary.chunk))));
    }
    fields.extend(progress::format_wait(&status).map(|wait| format_field("now", wait)));
    terminal::print_line(format_summary(context, &status.summary, is_interrupted, fields));
    Ok(EXIT_SUCCESS)
}
