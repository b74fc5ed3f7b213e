//! The arguments that several commands share.

use std::path::PathBuf;

use clap::Args;
use paceline_engine::StartOptions;

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options")]
pub struct CommonArgs {
    /// Where local runs are kept [default: .paceline]
    #[arg(long, global = true, value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// Work on a deployed stack, not on local state
    #[arg(long, global = true, value_name = "NAME", conflicts_with = "state")]
    pub stack: Option<String>,
    /// Print the outcome as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Args)]
pub struct RunSelector {
    /// A run's id, the start of it, or `last`
    #[arg(value_name = "RUN")]
    pub name: String,
}

#[derive(Args)]
pub struct JobArgs {
    /// The job file or, on a stack, the name of a pushed job
    pub job: PathBuf,
    /// A file, s3://BUCKET/KEY, or - for standard input
    pub input: Option<String>,
    /// Set one of the job's vars
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = parse_assignment)]
    pub vars: Vec<(String, String)>,
}

#[derive(Args, Clone, Copy)]
pub struct RepeatArgs {
    /// Send only what is new, failed or changed since the job's earlier runs
    #[arg(long, conflicts_with = "again")]
    incremental: bool,
    /// Start anew if the last run has finished, and send every row
    #[arg(long)]
    again: bool,
    /// Keep the job's memory although its file or its destination has moved
    #[arg(long)]
    moved: bool,
}

impl From<RepeatArgs> for StartOptions {
    fn from(RepeatArgs { incremental, again, moved }: RepeatArgs) -> Self {
        Self { again, incremental, moved }
    }
}

#[derive(Args, Default)]
pub struct WaitArgs {
    /// Write the outputs to this directory
    #[arg(long = "out", value_name = "DIR")]
    pub output_directory: Option<PathBuf>,
    /// On a stack, return without waiting for the run
    #[arg(long, requires = "stack", conflicts_with = "output_directory")]
    pub detach: bool,
}

pub fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}
