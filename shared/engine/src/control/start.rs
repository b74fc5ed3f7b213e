//! Finds or creates the run that a command means. A run is identified by its job, its input's content and its vars.

use paceline_job::{Job, Problem, Vars};

use super::engine::Engine;
use super::lifecycle::set_run_job;
use crate::model::time::Timestamp;
use crate::model::{Error, InputRef, Phase, RepeatPolicy, Result, RunHistory, RunId, RunRecord, RunState};
use crate::ports::OperatorCommand;
use crate::storage::RunIndexEntry;

#[derive(Clone)]
pub struct StartRequest {
    pub job: Job,
    pub vars: Vars,
    pub input: InputRef,
    /// The input's canonical path or URL. `None` for an input that has none, such as a pipe.
    pub input_path: Option<String>,
    pub content_hash: Option<String>,
    pub options: StartOptions,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct StartOptions {
    /// Start a new run if the last one has finished, and send every row.
    pub again: bool,
    /// Send only what is new, failed or changed.
    pub incremental: bool,
    /// Adopt the job's memory although another job file or destination wrote it.
    pub moved: bool,
}

enum RunChoice {
    Existing(Box<RunRecord>),
    /// With the unfinished run that it supersedes.
    New(Option<RunId>),
}

impl StartRequest {
    fn get_policy(&self) -> RepeatPolicy {
        match &self.job.settings {
            _ if self.options.again => RepeatPolicy::Again,
            settings if settings.incremental || self.options.incremental => RepeatPolicy::Incremental,
            settings if settings.repeat => RepeatPolicy::Repeat,
            _ => RepeatPolicy::Refuse,
        }
    }

    fn build_content_identity(&self) -> [String; 4] {
        let vars = serde_json::to_string(&self.vars).expect("JSON values serialize");
        ["content".into(), self.job.name.to_string(), self.content_hash.clone().unwrap_or_default(), vars]
    }

    fn allows_repeat(&self) -> bool {
        self.options.again || self.job.settings.repeat
    }
}

impl Engine {
    /// Returns the run and whether it is new. Nothing executes until the run is resumed or its chains are enqueued.
    pub async fn find_or_create_run(&self, request: &StartRequest) -> Result<(RunRecord, bool)> {
        let (job, content_identity) = (&request.job, request.build_content_identity());
        let content_identity = content_identity.each_ref().map(String::as_str);
        loop {
            let by_content = RunIndexEntry::load_entry(&self.storage, &content_identity).await?;
            let same_content = self.find_run_or_cancel_stale_intake(&by_content, request).await?;
            let by_path = match &request.input_path {
                Some(path) => Some(RunIndexEntry::load_entry(&self.storage, &["place", &job.name, path]).await?),
                None => None,
            };
            // Another process writes the two entries in turn, so `by_path` may be newer than `by_content`.
            if RunIndexEntry::load_entry(&self.storage, &content_identity).await?.run_id != by_content.run_id {
                continue;
            }
            let same_path = match &by_path {
                Some(entry) if entry.run_id != by_content.run_id => {
                    self.find_run_or_cancel_stale_intake(entry, request).await?
                }
                _ => None,
            };
            let (run, is_new) = match self.choose_run(request, same_content, same_path).await? {
                RunChoice::Existing(run) => (*run, false),
                RunChoice::New(replaced_run_id) => {
                    // The record is written first, so that the index never refers to a missing run.
                    let run = self.create_run(self.generate_run_id(), request, replaced_run_id).await?;
                    if !by_content.assign_run(&self.storage, run.id).await? {
                        self.storage.delete_run_state(&run).await?;
                        continue;
                    }
                    (run, true)
                }
            };
            if let Some(entry) = by_path.filter(|entry| entry.run_id != Some(run.id)) {
                entry.assign_run(&self.storage, run.id).await?;
            }
            return Ok((run, is_new));
        }
    }

    /// Creates a run that stops after intake, for [`Self::preview_run`]. Its chains have yet to be enqueued.
    pub async fn create_dry_run(&self, request: &StartRequest) -> Result<RunRecord> {
        let (mut run, _) = self.find_or_create_run(request).await?;
        // The real command would resume an unfinished run of this input, and send only its remaining rows.
        let history = self.get_history_source().storage;
        let stored =
            RunIndexEntry::load_entry(history, &request.build_content_identity().each_ref().map(String::as_str))
                .await?;
        if stored.find_run(history).await?.is_some_and(|stored| stored.has_started_rows() && !stored.is_terminal()) {
            run.history.policy = RepeatPolicy::Incremental;
        }
        // With an empty input the run finishes, and its hooks must not run.
        (run.row_limit, run.has_done_steps, run.has_halted_steps) = (Some(0), false, false);
        self.storage.replace_run(&run, &self.environment).await?;
        self.get_run(run.id).await
    }

    async fn choose_run(
        &self,
        request: &StartRequest,
        same_content: Option<RunRecord>,
        same_path: Option<RunRecord>,
    ) -> Result<RunChoice> {
        let (input_name, job) = (request.input.get_name(), &request.job);
        let is_incremental = request.get_policy() == RepeatPolicy::Incremental;
        let replace_or_reject = |change: &str, run: &RunRecord, resume: OperatorCommand<'_>| {
            if is_incremental && run.vars == request.vars {
                return Ok(RunChoice::New(Some(run.id)));
            }
            let [resume, cancel] =
                [resume, OperatorCommand::Cancel(run.id)].map(|command| self.commands.format_command(command));
            let incremental =
                if run.vars == request.vars { "add --incremental to send only what it has not, " } else { "" };
            let help = format!("{incremental}go on with `{resume}`, or give it up with `{cancel}` and add --again");
            Err(Problem::new(format!("{change} under the unfinished run {}", run.id)).help(help).into())
        };
        let has_same_steps =
            async |run: &RunRecord| self.load_job(run).await.map(|stored| stored.sends_same_requests_as(job));
        let ended_run = match (same_content, same_path) {
            (Some(run), _) if !run.is_terminal() => {
                if has_same_steps(&run).await? {
                    return Ok(RunChoice::Existing(run.into()));
                }
                let resume = OperatorCommand::ResumeWithJob(run.id, &job.file);
                return replace_or_reject(&format!("the steps of {} have changed", job.file), &run, resume);
            }
            (_, Some(run)) if !run.is_terminal() => {
                let subject = if run.content_hash == request.content_hash {
                    "the vars have".into()
                } else {
                    format!("{input_name} has")
                };
                return replace_or_reject(&format!("{subject} changed"), &run, OperatorCommand::Resume(run.id));
            }
            _ if request.allows_repeat() => None,
            (None, Some(run)) => {
                let plan = self.compile_job(job, &request.vars).await?;
                // The matcher refuses no repeat of these jobs, though one may be billed or unintended.
                let is_unchecked = !is_incremental && (job.settings.remember || !plan.has_unrepeatable_steps());
                if run.content_hash != request.content_hash && is_unchecked {
                    let help = "add --incremental to send only what is new, failed or changed, or --again to send every row anew";
                    return Err(Problem::new(format!("{input_name} has changed since run {} went through it", run.id))
                        .help(help)
                        .into());
                }
                let is_same_work =
                    run.content_hash == request.content_hash && plan.sends_same_requests_with(&request.vars, &run.vars);
                is_same_work.then_some(run)
            }
            (same_content, _) => same_content,
        };
        Ok(match ended_run {
            Some(run) if !is_incremental || run.get_state() == RunState::Finished && has_same_steps(&run).await? => {
                RunChoice::Existing(run.into())
            }
            _ => RunChoice::New(None),
        })
    }

    /// The entry's run, unless it is being deleted, or has sent nothing and cannot continue as `request` asks.
    async fn find_run_or_cancel_stale_intake(
        &self,
        entry: &RunIndexEntry,
        request: &StartRequest,
    ) -> Result<Option<RunRecord>> {
        let Some(run) = entry.find_run(&self.storage).await? else { return Ok(None) };
        let matches_request = run.content_hash == request.content_hash
            && run.vars == request.vars
            && run.get_state() != RunState::Cancelled
            && (run.history.policy == request.get_policy() || !request.options.again && !request.options.incremental);
        Ok(match run.phase {
            Phase::Refused { .. } | Phase::Deleting => None,
            Phase::Intake | Phase::Matching
                if matches_request && self.load_job(&run).await?.sends_same_requests_as(&request.job) =>
            {
                Some(run)
            }
            Phase::Intake | Phase::Matching => self.cancel_run(run.id).await.map(|_| None)?,
            _ => Some(run),
        })
    }

    async fn find_last_run(&self, StartRequest { job, vars, .. }: &StartRequest) -> Result<Option<(RunId, Timestamp)>> {
        if !job.reads_last_run() {
            return Ok(None);
        }
        let is_earlier_run = |run: &&RunRecord| run.job_name == *job.name && run.get_state() == RunState::Finished;
        let runs = self.get_history_source().storage.list_runs().await?;
        // A missing secret is reported by the run's intake.
        let plan = match self.compile_job(job, vars).await {
            Err(Error::Validation(_)) => return Ok(None),
            plan => plan?,
        };
        let last_run = runs.iter().filter(is_earlier_run).find(|run| plan.sends_same_requests_with(vars, &run.vars));
        Ok(last_run.map(|run| (run.id, run.created_at)))
    }

    pub(super) fn generate_run_id(&self) -> RunId {
        RunId::from_random(self.environment.generate_random())
    }

    /// Stores a new run, or returns the run that already has `run_id`.
    pub(super) async fn create_run(
        &self,
        run_id: RunId,
        request: &StartRequest,
        replaced_run_id: Option<RunId>,
    ) -> Result<RunRecord> {
        let job = &request.job;
        let mut run = RunRecord::new(run_id, &job.name, request.input.clone(), self.environment.get_time());
        set_run_job(&mut run, job);
        (run.vars, run.content_hash) = (request.vars.clone(), request.content_hash.clone());
        (run.lane_count, run.allows_repeat) = (job.settings.lanes.get(), request.allows_repeat());
        run.history = RunHistory {
            policy: request.get_policy(),
            has_memory: job.settings.remember,
            replaced_run_id,
            last_run: self.find_last_run(request).await?,
            accepts_moved_job: request.options.moved,
            ..RunHistory::default()
        };
        self.storage.store_job(run_id, job).await?;
        self.storage.replace_run(&run, &self.environment).await?;
        self.get_run(run_id).await
    }
}
