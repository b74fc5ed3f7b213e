//! The `paceline` command. Each subcommand is a thin layer over the engine, the same for local state and a stack.

mod args;
mod commands;
mod context;
mod dry_run;
mod execution;
mod exit_code;
mod grammar;
mod input;
mod other_state;
mod outputs;
mod progress;
mod signals;
mod summary_text;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use paceline_engine::{Error, Kinds};

/// Runs the command line. `register_kinds` may add custom step types.
pub fn main(register_kinds: impl Fn(Kinds) -> Kinds) -> ExitCode {
    let cli = grammar::Cli::parse();
    raise_open_file_limit();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("the runtime can be created");
    let exit_code = runtime.block_on(cli.execute_command(&register_kinds)).unwrap_or_else(|error| {
        terminal::print_notice(if let Error::Validation(_) = error {
            error.to_string()
        } else {
            format!("error: {error}")
        });
        match error {
            Error::Validation(_) | Error::NewerFormat(_) => exit_code::EXIT_REFUSED,
            _ => exit_code::EXIT_HALTED,
        }
    });
    // A thread that reads the input may still be blocked, and has no state to save.
    runtime.shutdown_background();
    exit_code.into()
}

/// The usual soft limit is below what a high `concurrency` needs.
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    // On failure the soft limit stays as it was.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum.or(Some(10_240)), ..limit });
}
