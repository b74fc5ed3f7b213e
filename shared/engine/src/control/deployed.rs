//! Jobs that were pushed to a stack, and the events and schedules that start them.

use paceline_job::{Job, JobName, Problem};

use super::engine::Engine;
use super::schedule::Schedule;
use super::start::{StartOptions, StartRequest};
use crate::model::time::Timestamp;
use crate::model::{Error, InputRef, Phase, Result, RunId, RunRecord};
use crate::ports::OperatorCommand;
use crate::storage::{RunIndexEntry, codec, keys, retry_port_call};

impl Engine {
    /// Makes the job available under its name. Runs in progress keep the version that they started with.
    pub async fn push_job(&self, job: &Job) -> Result<()> {
        self.compile_job(job, &job.resolve_vars(&[])?).await?;
        let (is_scheduled, schedule_key) = (Schedule::from_job(job)?.is_some(), keys::build_schedule_key(&job.name));
        self.storage.put_blob(&keys::build_pushed_job_key(&job.name), job.text.to_string().into()).await?;
        match is_scheduled {
            true => self.storage.overwrite_item(&schedule_key, codec::encode_value(&self.environment.get_time())).await,
            false => self.storage.delete_item(&schedule_key).await,
        }
    }

    pub async fn load_pushed_job(&self, name: &str) -> Result<Job> {
        let text = match name.parse::<JobName>().map(|name| keys::build_pushed_job_key(&name)) {
            Ok(key) => retry_port_call(|| self.storage.blobs.get_blob(&key)).await?,
            Err(_) => None,
        };
        let Some(text) = text else {
            let push = self.commands.format_command(OperatorCommand::Push("JOB.toml"));
            let help = format!("upload to JOB/FILE in the inbox bucket, after `{push}`");
            return Err(Problem::new(format!("no job named `{name}` has been pushed")).help(help).into());
        };
        let mut job = Job::parse(&format!("{name}.toml"), &String::from_utf8_lossy(&text))?;
        job.directory = Default::default();
        Ok(job)
    }

    /// Starts a pushed job once, however often `event_id` is delivered. A refusal is recorded as a run too.
    pub async fn start_run_for_event(
        &self,
        event_id: &str,
        job_name: &str,
        input: InputRef,
        vars: &[(String, String)],
    ) -> Result<RunRecord> {
        let run_id = loop {
            let entry = RunIndexEntry::load_entry(&self.storage, &["event", event_id]).await?;
            let new_id = self.generate_run_id();
            match entry.run_id {
                Some(run_id) => break run_id,
                None if entry.assign_run(&self.storage, new_id).await? => break new_id,
                None => {}
            }
        };
        let run = match self.find_run(run_id).await? {
            Some(run) => run,
            None => match self.build_start_request(run_id, job_name, &input, vars).await {
                Err(Error::Validation(problem)) => self.create_refused_run(run_id, job_name, input, problem).await?,
                request => self.create_run(run_id, &request?, None).await?,
            },
        };
        self.storage.mark_run_active(&run).await?;
        self.apply_run_transitions(run_id).await?;
        self.get_run(run_id).await
    }

    /// Several missed ticks start one run.
    pub(super) async fn start_scheduled_runs(&self) -> Result<()> {
        for (name, item) in self.storage.list_items(keys::SCHEDULES_PARTITION).await? {
            let handled_until: Timestamp =
                codec::decode_value(&item.body, keys::build_key(keys::SCHEDULES_PARTITION, &name))?;
            let schedule = Schedule::from_job(&self.load_pushed_job(&name).await?)?;
            let last_tick = schedule.and_then(|schedule| schedule.find_last_tick(self.environment.get_time()));
            if let Some(tick) = last_tick.filter(|tick| *tick > handled_until) {
                self.start_run_for_event(
                    &format!("tick/{name}/{}", tick.to_unix_nanos()),
                    &name,
                    InputRef::Source,
                    &[],
                )
                .await?;
                let key = keys::build_schedule_key(&name.parse()?);
                self.storage.compare_and_swap(&key, item.version, codec::encode_value(&tick)).await?;
            }
        }
        Ok(())
    }

    async fn create_refused_run(
        &self,
        run_id: RunId,
        job_name: &str,
        input: InputRef,
        problem: Problem,
    ) -> Result<RunRecord> {
        tracing::error!(metric.RunsRefused = 1, run = &*run_id, reason = problem.message, "refused");
        let mut run = RunRecord::new(run_id, job_name, input, self.environment.get_time());
        run.phase = Phase::Refused { reason: problem.render() };
        self.storage.replace_run(&run, &self.environment).await.map(|_| run)
    }

    async fn build_start_request(
        &self,
        run_id: RunId,
        job_name: &str,
        input: &InputRef,
        vars: &[(String, String)],
    ) -> Result<StartRequest> {
        let job = self.load_pushed_job(job_name).await?;
        let vars = job.resolve_vars(vars)?;
        if *input == InputRef::Source {
            let identity = ["source", &job.name, &serde_json::to_string(&vars).expect("JSON values serialize")];
            let owner_id = RunIndexEntry::claim_identity_or_get_owner(&self.storage, &identity, run_id, |owner| {
                !owner.is_terminal()
            })
            .await?;
            if let Some(owner_id) = owner_id {
                return Err(Problem::new(format!("run {owner_id} of this job has not finished"))
                    .help("resume it or cancel it")
                    .into());
            }
        }
        Ok(StartRequest {
            job,
            vars,
            input: input.clone(),
            input_path: None,
            content_hash: None,
            options: StartOptions::default(),
        })
    }
}
