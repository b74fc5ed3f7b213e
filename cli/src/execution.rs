//! Executes a run in this process or waits for it on a stack, and then reports its outcome.

use std::time::Duration;

use paceline_engine::{Phase, RerunKind, Result, RunId, RunRecord, RunState, RunStop, StartRequest};
use paceline_job::{Job, Problem, Vars};
use paceline_local::{RunLock, StateDirectory};

use crate::args::WaitArgs;
use crate::context::{Backend, CommandContext};
use crate::exit_code::{EXIT_HALTED, EXIT_REFUSED, EXIT_ROWS_FAILED, EXIT_SUCCESS};
use crate::summary_text::print_summary;
use crate::terminal::print_notice;
use crate::{input, outputs, progress, signals};

const WATCH_INTERVAL: Duration = Duration::from_millis(400);

/// Starts or resumes the run that `request` identifies. Returns the exit code.
pub async fn start_run(
    context: &CommandContext,
    mut request: StartRequest,
    row_limit: Option<u64>,
    wait_args: &WaitArgs,
) -> Result<u8> {
    outputs::check_output_directory(wait_args.output_directory.as_deref(), &request.input)?;
    input::upload_local_input(context, &mut request).await?;
    let (run, is_new) = context.engine.find_or_create_run(&request).await?;
    if run.is_terminal() {
        let (stored_job, is_finished) = (context.engine.load_job(&run).await?, run.get_state() == RunState::Finished);
        let has_same_work = stored_job.sends_same_requests_as(&request.job);
        if is_finished && has_same_work && (!stored_job.has_same_outputs_as(&request.job) || run.vars != request.vars) {
            return rewrite_outputs(context, &run, &request.job, Some(&request.vars), wait_args).await;
        }
        let ending = if is_finished { "has already finished" } else { "was cancelled" };
        let remark = if has_same_work { "" } else { ", with the steps that the job had then" };
        let incremental =
            if is_finished && has_same_work { "" } else { "--incremental to send only what it did not, or " };
        print_notice(format!(
            "Run {} of this input {ending}{remark}.\nNothing was sent. Add {incremental}--again to send every row anew.",
            run.id
        ));
        return report_outcome(context, &run, wait_args).await;
    }
    let resume = async {
        // Another process may have finished it since it was read.
        let run = context.engine.get_run(run.id).await?;
        if run.get_state() == RunState::Finished {
            print_notice(format!("Run {} of this input has already finished. Nothing was sent.", run.id));
            return Ok(run);
        }
        let action = if is_new { "Starting" } else { "Resuming" };
        print_notice(format!("{action} run {} of {} on {}", run.id, run.job_name, run.input.get_name()));
        context.engine.resume_run(run.id, Some(&request.job), Some(&request.input), row_limit).await
    };
    run_to_completion(context, &run, resume, wait_args).await
}

/// Starts a rerun of `kind`. If it would select no row, only applies the changed outputs of `job`.
pub async fn rerun_rows(
    context: &CommandContext,
    run: &RunRecord,
    kind: RerunKind,
    has_selected_rows: bool,
    job: Option<&Job>,
    wait_args: &WaitArgs,
) -> Result<u8> {
    outputs::check_output_directory(wait_args.output_directory.as_deref(), &run.input)?;
    if run.get_state() != RunState::Finished || has_selected_rows {
        return run_to_completion(context, run, context.engine.start_rerun(run.id, &kind, job), wait_args).await;
    }
    if let Some(job) = job
        && !context.engine.load_job(run).await?.has_same_outputs_as(job)
    {
        return rewrite_outputs(context, run, job, None, wait_args).await;
    }
    print_notice(format!("Run {} has nothing for this command to do.", run.id));
    report_outcome(context, run, wait_args).await
}

pub async fn rewrite_outputs(
    context: &CommandContext,
    run: &RunRecord,
    job: &Job,
    vars: Option<&Vars>,
    wait_args: &WaitArgs,
) -> Result<u8> {
    print_notice(format!("Writing the outputs of run {} with the new columns and totals.\nNothing is sent.", run.id));
    run_to_completion(context, run, context.engine.rewrite_outputs(run.id, job, vars), wait_args).await
}

/// `activate_run` is awaited once this process is known to be the only one that executes the run.
pub async fn run_to_completion(
    context: &CommandContext,
    run: &RunRecord,
    activate_run: impl Future<Output = Result<RunRecord>>,
    wait_args: &WaitArgs,
) -> Result<u8> {
    let mut signal_receiver = signals::cancel_on_signal(context.stop_token.clone());
    let run = match &context.backend {
        Backend::Local(state) => execute_locally(context, state, run, activate_run).await?,
        Backend::Stack(_) if wait_args.detach => {
            print_summary(context, &context.engine.get_summary(&activate_run.await?).await?, false);
            return Ok(EXIT_SUCCESS);
        }
        Backend::Stack(_) => watch_run(context, activate_run.await?.id).await?,
    };
    match (signal_receiver.try_recv(), &context.backend) {
        (Ok(exit_code), Backend::Stack(_)) => {
            print_notice(format!("The run goes on. To stop it: {}", context.format_command("pause", &run.id)));
            Ok(exit_code)
        }
        (Ok(exit_code), _) if run.is_active() => report_outcome(context, &run, wait_args).await.map(|_| exit_code),
        (_, Backend::Local(state)) if state.reserve.disk_full.is_cancelled() && run.is_active() => {
            let (path, hint) = (state.get_path().display(), format_resume_hint(context, run.id));
            print_notice(format!("Halted: the disk that holds {path} is full. {hint}"));
            Ok(EXIT_HALTED)
        }
        _ => report_outcome(context, &run, wait_args).await,
    }
}

fn format_resume_hint(context: &CommandContext, run_id: RunId) -> String {
    format!("Nothing that was recorded is lost.\nOnce that is fixed: {}", context.format_command("resume", &run_id))
}

pub fn lock_run(context: &CommandContext, state: &StateDirectory, run_id: RunId) -> Result<RunLock> {
    state.try_lock_run(run_id)?.ok_or_else(|| {
        let help = format!("follow it with `{} --watch`", context.format_command("status", &run_id));
        Problem::new(format!("another process is working on run {run_id}")).help(help).into()
    })
}

async fn execute_locally(
    context: &CommandContext,
    state: &StateDirectory,
    run: &RunRecord,
    activate_run: impl Future<Output = Result<RunRecord>>,
) -> Result<RunRecord> {
    let _lock = lock_run(context, state, run.id)?;
    state.reserve.allocate_space(state.get_path())?;
    // This process has the lock, so any holder of one of the run's leases has exited.
    context.engine.expire_leases(run).await?;
    let run = activate_run.await?;
    if let Some(cap) = context.engine.find_concurrency_cap(&context.engine.load_job(&run).await?) {
        print_notice(format!("The limit on open files caps `concurrency` at {cap}. `ulimit -Hn` shows that limit."));
    }
    let processing = state.queue.process_messages(&context.engine, run.id, &context.stop_token);
    let result = progress::show_progress_during(context, run.id, processing).await;
    outputs::report_preserved_files(state.take_preserved_files());
    result.inspect_err(|_| print_notice(format!("Halted by the error below. {}", format_resume_hint(context, run.id))))
}

/// Waits for a run that another process executes.
pub async fn watch_run(context: &CommandContext, run_id: RunId) -> Result<RunRecord> {
    let wait_until_stopped = async {
        loop {
            let run = context.engine.get_run(run_id).await?;
            if !run.is_active() || context.is_interrupted(&run) || context.stop_token.is_cancelled() {
                return Ok(run);
            }
            context.stop_token.run_until_cancelled(tokio::time::sleep(WATCH_INTERVAL)).await;
        }
    };
    progress::show_progress_during(context, run_id, wait_until_stopped).await
}

/// Writes the outputs, prints the summary, and returns the exit code.
pub async fn report_outcome(context: &CommandContext, run: &RunRecord, wait_args: &WaitArgs) -> Result<u8> {
    if let Phase::Refused { reason } = &run.phase {
        print_notice(format!("{reason}\nNothing was sent."));
        if let Backend::Local(_) = context.backend {
            context.engine.delete_run(run.id).await?;
        }
        return Ok(EXIT_REFUSED);
    }
    let summary = outputs::write_outputs(context, run, wait_args.output_directory.as_deref()).await?;
    print_summary(context, &summary, context.is_interrupted(run));
    let is_complete = run.get_state() == RunState::Finished || run.stop == Some(RunStop::LimitReached);
    Ok(match (is_complete, summary.has_failures_or_doubts()) {
        (false, _) => EXIT_HALTED,
        (true, true) => EXIT_ROWS_FAILED,
        (true, false) => EXIT_SUCCESS,
    })
}
