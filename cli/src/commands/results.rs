use std::io::{ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use paceline_engine::{OutputFile, Result, RowStatus};

use crate::args::{RunSelector, WaitArgs};
use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::summary_text::print_summary;
use crate::terminal::replace_control_characters;
use crate::{execution, input, outputs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunSelector,
    /// Only these: ok, skipped, failed, in_doubt, pending
    #[arg(long, value_delimiter = ',', value_parser = parse_row_status)]
    status: Vec<RowStatus>,
    /// Print results.csv, not results.jsonl
    #[arg(long, conflicts_with_all = ["output_directory", "json"])]
    csv: bool,
    /// Write all the outputs to this directory
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Write a finished run's outputs again, with this job's columns and totals. Nothing is sent
    #[arg(long, value_name = "FILE", conflicts_with_all = ["status", "csv"])]
    job: Option<PathBuf>,
}

fn parse_row_status(text: &str) -> Result<RowStatus, String> {
    let name = text.to_lowercase().replace('-', "_");
    let status = RowStatus::ALL.into_iter().find(|status| status.get_name() == name);
    status.ok_or_else(|| paceline_job::suggest_name(text, RowStatus::ALL.map(RowStatus::get_name)))
}

pub async fn export_results(context: &CommandContext, args: &Args) -> Result<u8> {
    let run = context.find_run(&args.run.name).await?;
    outputs::check_output_directory(args.output_directory.as_deref(), &run.input)?;
    if let Some(path) = &args.job {
        let wait_args = WaitArgs { output_directory: args.output_directory.clone(), detach: false };
        return execution::rewrite_outputs(context, &run, &input::read_job(path)?, None, &wait_args).await;
    }
    if let Some(directory) = &args.output_directory {
        let summary = match args.status.as_slice() {
            [] => outputs::write_outputs(context, &run, Some(directory)).await?,
            status_filter => outputs::render_outputs(&context.engine, &run, status_filter, directory).await?,
        };
        print_summary(context, &summary, context.is_interrupted(&run));
        return Ok(EXIT_SUCCESS);
    }
    let (printed_file, mut is_pipe_closed) =
        (if args.csv { OutputFile::ResultsCsv } else { OutputFile::ResultsJson }, false);
    let print = |file, bytes: &[u8]| {
        let mut stdout = std::io::stdout();
        let result = match file == printed_file {
            true if stdout.is_terminal() => {
                stdout.write_all(replace_control_characters(&String::from_utf8_lossy(bytes)).as_bytes())
            }
            true => stdout.write_all(bytes),
            false => Ok(()),
        };
        result.inspect_err(|error| is_pipe_closed = error.kind() == ErrorKind::BrokenPipe)
    };
    let result = context.engine.export_outputs(&run, &args.status, print).await;
    if is_pipe_closed { Ok(EXIT_SUCCESS) } else { result.map(|_| EXIT_SUCCESS) }
}
