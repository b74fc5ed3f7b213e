use std::collections::BTreeMap;

use paceline_engine::ports::{Clock, SystemClock};
use paceline_engine::time::to_nanos;
use paceline_engine::{InputRef, Result, RunRecord, RunState};
use paceline_job::{DurationSpec, Problem};
use serde_json::json;

use crate::context::{Backend, CommandContext};
use crate::exit_code::EXIT_SUCCESS;
use crate::input::UPLOADED_INPUT_PREFIX;
use crate::{execution, outputs, terminal};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Args {
    /// A run's id, the start of it, or `last`
    run: Option<String>,
    /// Every run that ended longer ago than this
    #[arg(long, value_name = "TIME")]
    older_than: Option<DurationSpec>,
    /// What this job remembers between runs
    #[arg(long, value_name = "JOB")]
    memory: Option<String>,
}

pub async fn delete_state(context: &CommandContext, args: &Args) -> Result<u8> {
    let mut runs = Vec::new();
    if let Some(name) = &args.run {
        runs.push(context.find_run_including_deleting(name).await?);
    }
    if let Some(age) = args.older_than {
        let cutoff = SystemClock.get_time() - to_nanos(age.0);
        let is_expired = |run: &RunRecord| run.is_terminal() && run.finished_at.unwrap_or(run.created_at) < cutoff;
        runs.extend(
            context
                .engine
                .list_runs()
                .await?
                .into_iter()
                .filter(|run| is_expired(run) || run.get_state() == RunState::Deleting),
        );
    }
    if let Some(job_name) = &args.memory
        && !context.engine.delete_keyed_state(&job_name.parse()?).await?
    {
        let help = format!("give the job's name, as `{}` shows it", context.command_line.format_arguments("list"));
        return Err(Problem::new(format!("there is no memory of a job named `{job_name}`")).help(help).into());
    }
    announce_what_is_forgotten(context, &runs).await;
    for run in &runs {
        delete_run(context, run).await?;
    }
    if let Backend::Local(state) = &context.backend {
        state.remove_stale_locks();
        state.compact_database();
    }
    let run_ids: Vec<&str> = runs.iter().map(|run| &*run.id).collect();
    match &args.memory {
        _ if context.prints_json => terminal::print_json(&json!({ "deleted": run_ids, "memory": args.memory })),
        Some(job_name) => terminal::print_line(format!("{job_name} remembers nothing now.")),
        None if run_ids.is_empty() => terminal::print_line("No run is that old."),
        None => terminal::print_line(format!("Deleted {}.", run_ids.join(", "))),
    }
    Ok(EXIT_SUCCESS)
}

async fn announce_what_is_forgotten(context: &CommandContext, runs: &[RunRecord]) {
    let sent_runs = runs.iter().filter(|run| run.is_terminal() && run.has_started_rows());
    for (job_name, run) in sent_runs.map(|run| (&run.job_name, run)).collect::<BTreeMap<_, _>>() {
        // A run whose job is damaged can still be deleted.
        terminal::print_notice(match context.engine.load_job(run).await.is_ok_and(|job| job.settings.remember) {
            true => format!(
                "{job_name} will forget the failed and in-doubt rows of the deleted runs. It still remembers the keys \
                 that ended ok, until `{}`.",
                context.format_command("delete --memory", job_name)
            ),
            false => format!("{job_name} will forget what only the deleted runs sent, and would send those rows anew."),
        });
    }
}

async fn delete_run(context: &CommandContext, run: &RunRecord) -> Result<()> {
    match (&context.backend, &run.input) {
        (Backend::Local(state), _) => {
            // For a run that has not ended, the engine's refusal says more than the lock's.
            let _lock = run.is_terminal().then(|| execution::lock_run(context, state, run.id)).transpose()?;
            context.engine.delete_run(run.id).await?;
            outputs::report_preserved_files(state.take_preserved_files());
        }
        (Backend::Stack(stack), InputRef::Object { object, .. })
            if object.bucket == stack.work_bucket && object.key.starts_with(UPLOADED_INPUT_PREFIX) =>
        {
            context.engine.delete_run(run.id).await?;
            // Runs of the same content share one uploaded copy.
            let shares_input = |other: &RunRecord| matches!(&other.input, InputRef::Object { object: shared, .. } if shared.key == object.key);
            if !context.engine.list_runs().await?.iter().any(shares_input) {
                context.engine.get_blob_store().delete_blob(&object.key.parse()?).await?;
            }
        }
        (Backend::Stack(_), _) => context.engine.delete_run(run.id).await?,
    }
    Ok(())
}
