//! The list of subcommands with their help, and the dispatch to each.

use clap::{CommandFactory, Parser, Subcommand};
use paceline_engine::Result;

use crate::args::{CommonArgs, RunSelector};
use crate::commands::{
    cancel, check, completions, delete, demo, dev, init, list, login, pause, push, results, resume, retry, run, schema,
    search, settle, status, submit, tune,
};
use crate::context::{CommandContext, RegisterKinds};

/// Push a long list through something rate-limited, and never send a row twice.
#[derive(Parser)]
#[command(name = "paceline", version, after_help = "Start with: paceline demo")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Run the sample job against a practice API
    #[command(after_help = "Example: paceline demo")]
    Demo(demo::Args),
    /// Write a starter job from an input's header
    #[command(after_help = "Example: paceline init contacts.csv")]
    Init(init::Args),
    /// Check a job and its input, and estimate time and cost
    #[command(after_help = "Example: paceline check job.toml contacts.csv")]
    Check(check::Args),
    /// Authorize a job's OAuth client in the browser, and store its refresh token
    #[command(after_help = "Example: paceline login job.toml")]
    Login(login::Args),
    /// Run a job. The same command again resumes it
    #[command(after_help = "Example: paceline run job.toml contacts.csv --out results")]
    Run(run::Args),
    /// List runs, newest first
    #[command(after_help = "Example: paceline list --stack prod")]
    List(list::Args),
    /// Show how far a run has got
    #[command(after_help = "Example: paceline status last --watch")]
    Status(status::Args),
    /// Print or save a run's results, finished or not
    #[command(after_help = "Example: paceline results last --status failed,in_doubt")]
    Results(results::Args),
    /// Find rows by key or cell across runs, with each step's outcome
    #[command(after_help = "Example: paceline search ann@example.com")]
    Search(search::Args),
    /// Stop a run once the requests in flight have finished
    #[command(after_help = "Example: paceline pause last")]
    Pause(RunSelector),
    /// Go on with a paused, halted or interrupted run
    #[command(after_help = "Example: paceline resume last --job fixed.toml")]
    Resume(resume::Args),
    /// End a run for good, leaving its other rows pending
    #[command(after_help = "Example: paceline cancel 3f9a")]
    Cancel(RunSelector),
    /// Change a run's rate, concurrency or chunks as it goes
    #[command(after_help = "Example: paceline tune last --rate 20/s --concurrency 4")]
    Tune(tune::Args),
    /// Send a finished run's failed rows again
    #[command(after_help = "Example: paceline retry last --job fixed.toml --out results")]
    Retry(retry::Args),
    /// Mark rows in doubt as landed, and run their later steps
    #[command(after_help = "Example: paceline settle last 312 313")]
    Settle(settle::Args),
    /// Delete runs with their rows and results
    #[command(after_help = "Example: paceline delete --older-than 30d")]
    Delete(delete::Args),
    /// Put a job on a stack, so that uploads start it
    #[command(after_help = "Example: paceline push sync.toml --stack prod")]
    Push(push::Args),
    /// Start a run on a stack
    #[command(after_help = "Example: paceline submit sync contacts.csv --stack prod --wait")]
    Submit(submit::Args),
    /// Run a stack on an emulator, with `cargo lambda watch`
    #[command(after_help = "Example: source infra/emulator.sh; ministack & paceline dev")]
    Dev(dev::Args),
    /// Print the job file's JSON Schema, for editors
    #[command(after_help = "Example: paceline schema > paceline.schema.json")]
    Schema,
    /// Print a shell completion script
    #[command(after_help = "Example: source <(paceline completions bash)")]
    Completions(completions::Args),
}

impl Cli {
    /// Returns the exit code.
    pub async fn execute_command(&self, register_kinds: RegisterKinds<'_>) -> Result<u8> {
        let common = &self.common;
        let open = || CommandContext::open(common, register_kinds);
        let open_existing = || CommandContext::open_existing(common, register_kinds);
        let open_temporary = || CommandContext::open_temporary(common, register_kinds);
        let open_for_dry_run = || CommandContext::open_for_dry_run(common, register_kinds);
        match &self.command {
            Command::Demo(args) if args.serve => demo::serve_practice_api().await,
            Command::Demo(args) => demo::run_demo(&open().await?, args).await,
            Command::Init(args) => init::write_starter_job(common, args).await,
            Command::Check(args) => check::check_job(&open_for_dry_run().await?, args).await,
            Command::Run(args) if args.dry_run => run::print_dry_run_requests(&open_for_dry_run().await?, args).await,
            Command::Login(args) => login::log_in(&open_temporary().await?, args).await,
            Command::Run(args) => run::run_job(&open().await?, args).await,
            Command::List(args) => list::list_runs(&open_existing().await?, args).await,
            Command::Status(args) => status::print_status(&open_existing().await?, args).await,
            Command::Results(args) => results::export_results(&open_existing().await?, args).await,
            Command::Search(args) => search::search_rows(&open_existing().await?, args).await,
            Command::Pause(run) => pause::pause_run(&open_existing().await?, run).await,
            Command::Resume(args) => resume::resume_run(&open_existing().await?, args).await,
            Command::Cancel(run) => cancel::cancel_run(&open_existing().await?, run).await,
            Command::Tune(args) => tune::tune_run(&open_existing().await?, args).await,
            Command::Retry(args) => retry::retry_rows(&open_existing().await?, args).await,
            Command::Settle(args) => settle::settle_rows_in_doubt(&open_existing().await?, args).await,
            Command::Delete(args) => delete::delete_state(&open_existing().await?, args).await,
            Command::Push(args) => push::push_job(&open().await?, args).await,
            Command::Submit(args) => submit::submit_run(&open().await?, args).await,
            Command::Dev(args) => dev::run_dev_stack(common, args).await,
            Command::Schema => Ok(schema::print_schema(&open_temporary().await?)),
            Command::Completions(args) => Ok(completions::print_completions(Cli::command(), args)),
        }
    }
}
