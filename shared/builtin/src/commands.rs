//! Spells the engine's suggested commands as `paceline` command lines.

use std::fmt::Display;

use paceline_engine::ports::{CommandFormatter, OperatorCommand};

#[derive(Clone)]
pub struct CommandLine {
    /// Appended to every command, such as " --stack prod".
    pub backend_flags: String,
}

impl CommandLine {
    pub fn for_stack(stack_name: &str) -> Self {
        Self { backend_flags: format!(" --stack {stack_name}") }
    }

    pub fn format_arguments(&self, arguments: impl Display) -> String {
        format!("paceline {arguments}{}", self.backend_flags)
    }
}

impl CommandFormatter for CommandLine {
    fn format_command(&self, command: OperatorCommand<'_>) -> String {
        self.format_arguments(match command {
            OperatorCommand::Resume(run_id) => format!("resume {run_id}"),
            OperatorCommand::ResumeWithJob(run_id, file) => format!("resume {run_id} --job {file}"),
            OperatorCommand::Cancel(run_id) => format!("cancel {run_id}"),
            OperatorCommand::Retry(run_id) => format!("retry {run_id}"),
            OperatorCommand::RetryWithJob(run_id, file) => format!("retry {run_id} --job {file}"),
            OperatorCommand::RetryInDoubt(run_id) => format!("retry {run_id} --in-doubt"),
            OperatorCommand::Settle(run_id) => format!("settle {run_id}"),
            OperatorCommand::Delete(run_id) => format!("delete {run_id}"),
            OperatorCommand::Push(file) => format!("push {file}"),
        })
    }
}
