//! Runs the sample job, on the real engine, against a practice API on loopback.

mod api;

use std::path::PathBuf;

use paceline_engine::ports::PortError;
use paceline_engine::{Result, StartRequest};
use paceline_job::{Job, Problem};
use paceline_local::OutputDirectory;

use crate::args::WaitArgs;
use crate::context::{Backend, CommandContext};
use crate::exit_code::{EXIT_ROWS_FAILED, EXIT_SUCCESS};
use crate::{execution, outputs, terminal};

const JOB_NAME: &str = "samplesconfig.toml";
const JOB_TEXT: &str = include_str!("samplesconfig.toml");
const INPUT_NAME: &str = "contacts.csv";
const ROW_COUNT: usize = 200;

#[derive(clap::Args)]
pub struct Args {
    /// Write the outputs to this directory
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Only serve the practice API, for your own jobs
    #[arg(long)]
    pub serve: bool,
}

pub async fn run_demo(context: &CommandContext, args: &Args) -> Result<u8> {
    let Backend::Local(state) = &context.backend else {
        return Err(Problem::new("the demo runs on this machine").help("leave out --stack").into());
    };
    let (url, path) = (api::start_server().await?, state.get_path().join("demo"));
    let directory = OutputDirectory::new(&path);
    let files = [(JOB_NAME, JOB_TEXT), (INPUT_NAME, &generate_contacts())]
        .map(|(name, text)| directory.stage_bytes(name, text.as_bytes()));
    let preserved = files.into_iter().collect::<Result<_, _>>().and_then(|files| directory.commit_files(files));
    outputs::report_preserved_files(preserved.map_err(|error| PortError(format!("{}: {error}", path.display())))?);
    terminal::print_notice(format!(
        "Syncing {ROW_COUNT} contacts to a practice API on this machine. It allows {} requests\na second, and rejects bad addresses.\n",
        api::REQUESTS_PER_SECOND
    ));

    let job_path = path.join(JOB_NAME);
    let job = Job::parse(&job_path.to_string_lossy(), JOB_TEXT)?;
    let vars = job.resolve_vars(&[("api".into(), url)])?;
    let input = paceline_sources::create_file_input_ref(&path.join(INPUT_NAME), INPUT_NAME)?;
    let request = StartRequest {
        job,
        vars,
        input,
        input_path: None,
        content_hash: Some("demo".into()),
        options: paceline_engine::StartOptions { again: true, ..Default::default() },
    };
    let wait_args = WaitArgs { output_directory: args.output_directory.clone(), detach: false };
    let exit_code = execution::start_run(context, request, None, &wait_args).await?;
    // The demo's input has rows that are meant to fail.
    if !matches!(exit_code, EXIT_SUCCESS | EXIT_ROWS_FAILED) {
        return Ok(exit_code);
    }
    let [results, demo] =
        ["results last --status failed", "demo"].map(|arguments| context.command_line.format_arguments(arguments));
    terminal::print_notice(format!(
        "\nThe API rejected some rows on purpose. Things to try:\n  \
         Open report.html, in the results directory.\n  \
         Read the job: {}\n  \
         {results}\n  \
         {demo}, then Ctrl-C, then the same again: no repeats.\n  \
         paceline init YOUR.csv, to start a job of your own.",
        job_path.display()
    ));
    Ok(EXIT_SUCCESS)
}

pub async fn serve_practice_api() -> Result<u8> {
    let url = api::start_server().await?;
    terminal::print_line(format!(
        "The practice API takes POST {url}/contacts, {} a second. Ctrl-C ends it.",
        api::REQUESTS_PER_SECOND
    ));
    std::future::pending().await
}

fn generate_contacts() -> String {
    let format_row = |number: usize| {
        let email = match number % 50 {
            17 => format!("contact{number}.example.com"),
            33 => String::new(),
            _ => format!(" Contact{number}@example.com"),
        };
        let plan = if number.is_multiple_of(4) { "pro" } else { "free" };
        format!("{email},Company {number},{plan},{}\n", 1 + number % 9)
    };
    "Email,Company,Plan,Seats\n".to_owned() + &(1..=ROW_COUNT).map(format_row).collect::<String>()
}
