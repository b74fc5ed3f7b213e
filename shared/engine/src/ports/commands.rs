//! The commands that the engine suggests in summaries and errors. The front end decides how they are spelt.

use crate::model::RunId;

#[derive(Debug, Clone, Copy)]
pub enum OperatorCommand<'a> {
    Resume(RunId),
    ResumeWithJob(RunId, &'a str),
    Cancel(RunId),
    Retry(RunId),
    RetryWithJob(RunId, &'a str),
    RetryInDoubt(RunId),
    Settle(RunId),
    Delete(RunId),
    Push(&'a str),
}

pub trait CommandFormatter: Send + Sync {
    fn format_command(&self, command: OperatorCommand<'_>) -> String;
}
