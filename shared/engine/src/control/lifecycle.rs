//! What an operator does to a run. Each operation changes the run record, which workers read every second.

use paceline_job::{Job, JobName, Problem, Section, Vars};

use super::engine::Engine;
use crate::history::cancel_if_matching_is_stalled;
use crate::model::{
    ChainId, HaltHookTotals, InputRef, Phase, RerunKind, Result, RowCounts, RunId, RunRecord, RunState, RunStop, Tuning,
};
use crate::ports::OperatorCommand;
use crate::status::find_superseded_rows;
use crate::storage::{codec, compute_job_digest, keyed_state, keys};

/// Makes `run` use `job`, which must have been stored.
pub(super) fn set_run_job(run: &mut RunRecord, job: &Job) {
    let has_section = |section| job.steps.iter().any(|step| step.section == section);
    run.job_digest = compute_job_digest(job);
    (run.has_done_steps, run.has_halted_steps) = (has_section(Section::Done), has_section(Section::Halted));
}

/// An edited job also discards the run's tuning.
fn set_run_job_if_changed(run: &mut RunRecord, job: Option<&Job>) {
    if let Some(job) = job.filter(|job| compute_job_digest(job) != run.job_digest) {
        set_run_job(run, job);
        run.tuning = Tuning::default();
    }
}

fn create_change_problem(run_id: RunId) -> Problem {
    Problem::new(format!("run {run_id} changed while it was being read")).help("try again")
}

fn reject_if_changed(run: &RunRecord, checked: &RunRecord) -> Result<(), Problem> {
    let is_unchanged =
        run.rerun_index == checked.rerun_index && run.history.successor_ids == checked.history.successor_ids;
    is_unchanged.ok_or_else(|| create_change_problem(run.id))
}

impl Engine {
    pub async fn pause_run(&self, run_id: RunId) -> Result<RunRecord> {
        self.update_run(run_id, |run| {
            self.reject_if_terminal(run)?;
            run.stop.get_or_insert(RunStop::Paused);
            Ok(())
        })
        .await
    }

    /// Ends the run permanently. Its remaining rows stay pending.
    pub async fn cancel_run(&self, run_id: RunId) -> Result<RunRecord> {
        self.update_run(run_id, |run| {
            if run.stop != Some(RunStop::Cancelled) {
                self.reject_if_terminal(run)?;
                (run.stop, run.halt_hooks_pending) = (Some(RunStop::Cancelled), false);
            }
            Ok(())
        })
        .await
    }

    /// Changes the settings that `tuning` has, and keeps the others.
    pub async fn tune_run(&self, run_id: RunId, tuning: &Tuning) -> Result<RunRecord> {
        let run =
            self.update_run(run_id, |run| self.reject_if_terminal(run).map(|()| run.tuning.merge_from(tuning))).await?;
        self.enqueue_chains(&run).await.map(|()| run)
    }

    /// Activates the run, up to `row_limit` rows, and with a corrected `job` if one is given.
    ///
    /// `input` is given by a command that identified the run by its input and vars. The vars then stay as they are.
    pub async fn resume_run(
        &self,
        run_id: RunId,
        job: Option<&Job>,
        input: Option<&InputRef>,
        row_limit: Option<u64>,
    ) -> Result<RunRecord> {
        let (failure_count, vars) = self.validate_and_store_new_job(run_id, job, input.is_some()).await?;
        let halt_hooks = ChainId::HaltHooks { resume_count: self.get_run(run_id).await?.resume_count };
        let hook_counters = self.storage.get_chain(run_id, halt_hooks).await?.record.progress.status.counters;
        let checked_run = self.get_run_if_no_successor_is_matching(run_id).await?;
        let resume = |run: &mut RunRecord| {
            self.reject_if_terminal(run)?;
            reject_if_changed(run, &checked_run)?;
            if let Some(RunStop::Halted { .. }) = run.stop {
                let HaltHookTotals(request_count, resent_count, hook_failure_count) = &mut run.halt_hook_totals;
                *request_count += hook_counters.request_count;
                *resent_count += hook_counters.resent_count;
                *hook_failure_count += hook_counters.hook_failure_count;
                (run.resume_count, run.failure_baseline) = (run.resume_count + 1, failure_count);
            }
            (run.stop, run.halt_hooks_pending, run.row_limit, run.vars) = (None, false, row_limit, vars.clone());
            if let (Some(input), Phase::Intake) = (input, &run.phase) {
                run.input = input.clone();
            }
            set_run_job_if_changed(run, job);
            Ok(())
        };
        let run = self.update_run(run_id, resume).await?;
        self.enqueue_chains(&run).await.map(|()| run)
    }

    /// Reopens the rows of a finished run that `kind` selects.
    pub async fn start_rerun(&self, run_id: RunId, kind: &RerunKind, job: Option<&Job>) -> Result<RunRecord> {
        self.start_rerun_with_vars(run_id, kind, job, None).await
    }

    /// Writes a finished run's outputs with the columns and totals of `job`, and with `vars` if they are given.
    pub async fn rewrite_outputs(&self, run_id: RunId, job: &Job, vars: Option<&Vars>) -> Result<RunRecord> {
        self.start_rerun_with_vars(run_id, &RerunKind::Rewrite, Some(job), vars).await
    }

    async fn start_rerun_with_vars(
        &self,
        run_id: RunId,
        kind: &RerunKind,
        job: Option<&Job>,
        new_vars: Option<&Vars>,
    ) -> Result<RunRecord> {
        let (failure_count, vars) = self.validate_and_store_new_job(run_id, job, *kind == RerunKind::Rewrite).await?;
        let (vars, checked_run) = (new_vars.unwrap_or(&vars), self.get_run_if_no_successor_is_matching(run_id).await?);
        let has_superseded_rows = self.store_superseded_rows(&checked_run, kind).await?;
        let reopen = |run: &mut RunRecord| {
            if run.get_state() != RunState::Finished {
                self.reject_if_terminal(run)?;
                let resume = self.commands.format_command(OperatorCommand::Resume(run_id));
                let help = format!("finish it first, with `{resume}` and --job FIXED.toml if need be");
                return Err(Problem::new(format!("run {run_id} has not finished")).help(help));
            }
            reject_if_changed(run, &checked_run)?;
            (checked_run.get_state() == RunState::Finished).ok_or_else(|| create_change_problem(run_id))?;
            run.has_superseded_rows = has_superseded_rows;
            run.phase = if *kind == RerunKind::Rewrite { Phase::Aggregating } else { Phase::Processing };
            (run.rerun_index, run.rerun_kind) = (run.rerun_index + 1, Some(kind.clone()));
            (run.stop, run.row_limit, run.finished_at, run.final_counts) = (None, None, None, None);
            (run.failure_baseline, run.vars) = (failure_count, vars.clone());
            set_run_job_if_changed(run, job);
            Ok(())
        };
        let run = self.update_run(run_id, reopen).await?;
        self.enqueue_chains(&run).await.map(|()| run)
    }

    /// Releases the run's leases at once. The caller must know that their holders have exited.
    pub async fn expire_leases(&self, run: &RunRecord) -> Result<()> {
        for mut entry in self.storage.get_active_chains(run).await? {
            if entry.record.lease_expires_at.take().is_some() {
                self.storage.replace_chain(run.id, &entry).await?;
            }
        }
        Ok(())
    }

    /// Deletes a terminal run with its rows and results. It is marked first, so no rerun can start meanwhile.
    pub async fn delete_run(&self, run_id: RunId) -> Result<()> {
        let mark_deleting = |run: &mut RunRecord| {
            if !run.is_terminal() {
                let cancel = self.commands.format_command(OperatorCommand::Cancel(run_id));
                return Err(Problem::new(format!("run {run_id} has not ended")).help(format!("end it first: {cancel}")));
            }
            (run.phase, run.stop, run.row_count, run.final_counts) =
                (Phase::Deleting, None, None, Some(RowCounts::default()));
            (run.has_done_steps, run.has_halted_steps, run.history) = (false, false, Default::default());
            Ok(())
        };
        self.storage.delete_run_state(&self.update_run(run_id, mark_deleting).await?).await
    }

    /// Deletes what a job remembers between runs. Returns whether there was anything.
    pub async fn delete_keyed_state(&self, job_name: &JobName) -> Result<bool> {
        keyed_state::delete_keyed_state(&self.storage, job_name).await
    }

    /// A run must not send while a later one is reading its results.
    async fn get_run_if_no_successor_is_matching(&self, run_id: RunId) -> Result<RunRecord> {
        let run = self.get_run(run_id).await?;
        // One run of a job is matched at a time, so only the last can be.
        if let Some(&successor_id) = run.history.successor_ids.last()
            && cancel_if_matching_is_stalled(&self.storage, &self.environment, &*self.is_abandoned, successor_id)
                .await?
        {
            let message = format!("run {successor_id} is comparing its rows with those of run {run_id}");
            return Err(Problem::new(message).help("try again once it has started sending, or cancel it").into());
        }
        Ok(run)
    }

    /// Returns whether the next rerun of `run` has any superseded rows.
    async fn store_superseded_rows(&self, run: &RunRecord, kind: &RerunKind) -> Result<bool> {
        if run.get_state() != RunState::Finished || *kind == RerunKind::Rewrite {
            return Ok(false);
        }
        let by_segment = find_superseded_rows(&self.storage, &self.kinds, run).await?;
        if by_segment.values().all(Vec::is_empty) || !matches!(kind, RerunKind::Retry { .. }) {
            return Ok(false);
        }
        for (segment_index, rows) in by_segment {
            let key = keys::build_superseded_rows_key(run.id, run.rerun_index + 1, segment_index);
            self.storage.put_blob(&key, codec::encode_value(&rows)).await?;
        }
        Ok(true)
    }

    /// Applies `change` by compare-and-swap.
    async fn update_run(
        &self,
        run_id: RunId,
        change: impl Fn(&mut RunRecord) -> Result<(), Problem>,
    ) -> Result<RunRecord> {
        loop {
            let mut run = self.get_run(run_id).await?;
            let was_active = run.is_active();
            change(&mut run)?;
            run.activation_count += u32::from(run.is_active() && !was_active);
            if self.storage.replace_run(&run, &self.environment).await? {
                return Ok(RunRecord { version: run.version + 1, ..run });
            }
        }
    }

    fn reject_if_terminal(&self, run: &RunRecord) -> Result<(), Problem> {
        match run.get_state() {
            RunState::Finished => {
                let retry = self.commands.format_command(OperatorCommand::Retry(run.id));
                Err(Problem::new(format!("run {} has finished", run.id))
                    .help(format!("`{retry}` sends its failed rows again")))
            }
            state if run.is_terminal() => Err(Problem::new(format!("run {} has ended: it is {state}", run.id))),
            _ => Ok(()),
        }
    }

    /// Validates and stores a `job` that is to replace the run's. Returns the failures so far and the new vars.
    async fn validate_and_store_new_job(
        &self,
        run_id: RunId,
        job: Option<&Job>,
        keeps_vars: bool,
    ) -> Result<(u64, Vars)> {
        let run = self.get_run(run_id).await?;
        let failure_count = self.get_status_reader().sum_counters(&run, None).await?.failure_count;
        let Some(job) = job.filter(|job| compute_job_digest(job) != run.job_digest) else {
            return Ok((failure_count, run.vars));
        };
        let old_job = self.load_job(&run).await?;
        let list_steps = |job: &Job| job.steps.iter().map(|step| (step.section, step.name.clone())).collect::<Vec<_>>();
        let get_key = |job: &Job| job.settings.key.as_ref().map(|key| key.as_str().to_owned());
        if list_steps(job) != list_steps(&old_job) || get_key(job) != get_key(&old_job) {
            let names: Vec<&str> = old_job.steps.iter().map(|step| step.name.as_str()).collect();
            let help = format!("keep its `key`, and its steps in their order: {}", names.join(", "));
            return Err(Problem::new(format!("{} does not fit run {run_id}", job.file)).help(help).into());
        }
        // A var takes the corrected job's default, unless the command line had set it.
        let (old_defaults, mut vars) = (old_job.resolve_vars(&[])?, job.resolve_vars(&[])?);
        vars.extend(
            run.vars.clone().into_iter().filter(|(name, value)| keeps_vars || old_defaults.get(name) != Some(value)),
        );
        let plan = self.compile_job(job, &vars).await?;
        if run.row_count.is_some_and(|row_count| row_count > 0) {
            plan.check_columns(run.input.get_name(), &self.storage.load_manifest(run_id).await?)?;
        }
        self.storage.store_job(run_id, job).await?;
        Ok((failure_count, vars))
    }
}
