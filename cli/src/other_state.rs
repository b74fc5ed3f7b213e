//! The default state is in the working directory, so the same command from another one would not see the job's runs.

use std::path::Path;

use paceline_engine::RunId;
use paceline_job::{Job, Problem};
use paceline_local::StateDirectory;

use crate::context::{Backend, CommandContext, DEFAULT_STATE_DIRECTORY, quote_for_shell};

/// Looks in the nearest default state directory at or above the job file, unless a flag has chosen the state.
pub async fn reject_unfinished_run_in_other_state(context: &CommandContext, job: &Job) -> Result<(), Problem> {
    let (Backend::Local(state), "") = (&context.backend, context.command_line.backend_flags.as_str()) else {
        return Ok(());
    };
    let job_directory = job.directory.canonicalize().unwrap_or_default();
    let mut paths = job_directory.ancestors().map(|directory| directory.join(DEFAULT_STATE_DIRECTORY));
    if let Some(path) = paths.find(|path| StateDirectory::has_state(path))
        && path.canonicalize().ok() != state.get_path().canonicalize().ok()
        && let Some(run_id) = find_unfinished_run(context, &path, job, &job_directory).await
    {
        let message = format!("run {run_id} of {} is unfinished, in the state directory {}", job.file, path.display());
        let help = format!(
            "add --state {} to use that state, or --state {DEFAULT_STATE_DIRECTORY} to ignore it",
            quote_for_shell(&path)
        );
        return Err(Problem::new(message).help(help));
    }
    Ok(())
}

/// State that cannot be read may be unrelated, and so blocks nothing.
async fn find_unfinished_run(
    context: &CommandContext,
    state_path: &Path,
    job: &Job,
    job_directory: &Path,
) -> Option<RunId> {
    let ports = StateDirectory::open(state_path).ok()?.get_ports();
    let engine = paceline_builtin::create_engine(ports, &context.aws, context.command_line.clone(), |kinds| kinds);
    for run in engine.list_runs().await.ok()?.iter().filter(|run| run.job_name == *job.name && !run.is_terminal()) {
        if engine.load_job(run).await.ok()?.directory.canonicalize().is_ok_and(|directory| directory == job_directory) {
            return Some(run.id);
        }
    }
    None
}
