use std::num::{NonZeroU16, NonZeroU64};

use paceline_engine::{Result, Tuning};
use paceline_job::{DurationSpec, Rate};

use crate::args::RunSelector;
use crate::context::CommandContext;
use crate::summary_text::print_confirmation;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("setting").required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    run: RunSelector,
    /// In place of the job's rates; repeat for more windows
    #[arg(long, group = "setting")]
    rate: Vec<Rate>,
    /// Requests in flight in each lane
    #[arg(long, group = "setting", value_name = "N")]
    concurrency: Option<NonZeroU16>,
    /// Rows in a chunk
    #[arg(long, alias = "chunk", group = "setting", value_name = "ROWS")]
    chunk_size: Option<NonZeroU64>,
    /// How long a chunk starts new work
    #[arg(long, group = "setting", value_name = "TIME")]
    chunk_time: Option<DurationSpec>,
    /// The wait between chunks
    #[arg(long, group = "setting", value_name = "TIME")]
    chunk_pause: Option<DurationSpec>,
}

pub async fn tune_run(context: &CommandContext, args: &Args) -> Result<u8> {
    let tuning = Tuning {
        rate: args.rate.clone(),
        concurrency: args.concurrency,
        chunk_size: args.chunk_size,
        chunk_time: args.chunk_time.map(|time| time.0),
        chunk_pause: args.chunk_pause.map(|time| time.0),
    };
    let run = context.engine.tune_run(context.find_run(&args.run.name).await?.id, &tuning).await?;
    print_confirmation(context, &run, "tuned. The new settings apply within seconds.").await
}
