//! The engine's construction, and its read-only operations.

use std::sync::{Arc, Mutex};

use paceline_job::spec::DEFAULT_CONCURRENCY;
use paceline_job::{Job, Rate, Section, Vars};
use tokio_util::sync::CancellationToken;

use crate::history::{self, AbandonmentProbe, HistorySource, MatcherState, SearchHit};
use crate::model::time::{MINUTE, Nanos, Timestamp};
use crate::model::{BlobKey, ChainId, OutputFile, Result, RowStatus, RunId, RunRecord, RunStatus, Summary};
use crate::plan::{Kinds, LaneResources, Plan, compile_plan};
use crate::ports::{BlobStore, Clock, CommandFormatter, Environment, InputReader, Ports, Queue, SecretStore};
use crate::status::{self, Preview, StatusReader, SummaryFiles};
use crate::storage::{Storage, keys};

/// A replaced secret takes effect after this long, or at once on a resume.
const PLAN_CACHE_LIFETIME: Nanos = 5 * MINUTE;
/// For the state, the input and the standard streams.
const RESERVED_DESCRIPTORS: u64 = 128;

pub struct Engine {
    pub(super) storage: Storage,
    pub(super) environment: Environment,
    pub(super) queue: Arc<dyn Queue>,
    pub(super) input_reader: Arc<dyn InputReader>,
    pub(super) commands: Arc<dyn CommandFormatter>,
    pub(super) kinds: Kinds,
    pub(super) is_abandoned: Box<AbandonmentProbe>,
    /// Holds the earlier runs, if this engine only makes dry runs.
    history_storage: Option<Storage>,
    secret_store: Arc<dyn SecretStore>,
    descriptor_limit: Option<DescriptorLimit>,
    /// The last plan is reused, so that its connections and tokens serve the next chunk too.
    cached_plan: Mutex<Option<CachedPlan>>,
}

/// How many files and sockets the process may have open.
#[derive(Debug, Clone, Copy)]
pub struct DescriptorLimit {
    pub max_count: u64,
    /// Whether one process executes all of a run's lanes.
    pub is_shared_by_lanes: bool,
}

#[derive(Clone)]
struct CachedPlan {
    cache_key: String,
    compiled_at: Timestamp,
    plan: Arc<Plan>,
}

impl Engine {
    pub fn new(
        ports: Ports,
        input_reader: Arc<dyn InputReader>,
        kinds: Kinds,
        commands: Arc<dyn CommandFormatter>,
    ) -> Self {
        Self {
            storage: Storage::new(&ports),
            environment: Environment::default(),
            queue: ports.queue,
            input_reader,
            commands,
            kinds,
            secret_store: ports.secret_store,
            is_abandoned: Box::new(|_| false),
            history_storage: None,
            descriptor_limit: None,
            cached_plan: Mutex::default(),
        }
    }

    /// Replaces the engine's only sources of time and randomness.
    pub fn with_simulated_sources(self, clock: Arc<dyn Clock>, seed: u64) -> Self {
        Self { environment: Environment::new(clock, seed), ..self }
    }

    /// Cancelling `stop_token` stops the engine gracefully: requests in flight finish and are recorded.
    pub fn with_stop_token(mut self, stop_token: CancellationToken) -> Self {
        self.environment.stop_token = stop_token;
        self
    }

    /// `is_abandoned` tells whether no process can be executing a run, so that a later run need not wait for it.
    pub fn with_abandonment_probe(self, is_abandoned: impl Fn(RunId) -> bool + Send + Sync + 'static) -> Self {
        Self { is_abandoned: Box::new(is_abandoned), ..self }
    }

    /// For dry runs: compares them with the runs in `ports`, which are only read.
    pub fn with_history_from(self, ports: Option<&Ports>) -> Self {
        Self { history_storage: ports.map(Storage::new), ..self }
    }

    pub(super) fn get_history_source(&self) -> HistorySource<'_> {
        HistorySource {
            storage: self.history_storage.as_ref().unwrap_or(&self.storage),
            is_read_only: self.history_storage.is_some(),
            is_abandoned: &*self.is_abandoned,
            secret_store: &*self.secret_store,
            kinds: &self.kinds,
        }
    }

    pub fn with_descriptor_limit(self, limit: Option<DescriptorLimit>) -> Self {
        Self { descriptor_limit: limit, ..self }
    }

    /// The highest concurrency that the descriptors allow, if that is below the job's.
    pub fn find_concurrency_cap(&self, job: &Job) -> Option<usize> {
        let concurrency = job.settings.concurrency.map_or(DEFAULT_CONCURRENCY, |stated| stated.get().into());
        Some(self.compute_lane_resources(job).max_open_requests).filter(|cap| *cap < concurrency)
    }

    fn compute_lane_resources(&self, job: &Job) -> LaneResources {
        let Some(limit) = self.descriptor_limit else { return LaneResources::default() };
        let lanes_per_process = if limit.is_shared_by_lanes { job.settings.lanes.get().into() } else { 1 };
        // Each step keeps its own connections, and a request in flight may also have a file open.
        let row_steps = job.steps.iter().filter(|step| step.section == Section::Steps);
        let descriptors_per_request = row_steps.filter(|step| self.kinds.may_have_effect(step)).count() + 1;
        let free_count = limit.max_count.saturating_sub(RESERVED_DESCRIPTORS) as usize;
        let max_open_requests = (free_count / lanes_per_process / descriptors_per_request).max(1);
        LaneResources { max_open_requests, lanes_per_process }
    }

    pub fn get_kinds(&self) -> &Kinds {
        &self.kinds
    }

    pub fn get_blob_store(&self) -> &dyn BlobStore {
        &*self.storage.blobs
    }

    /// The blob that holds one of a finished run's output files.
    pub fn get_output_key(run_id: RunId, file_name: &'static str) -> BlobKey {
        keys::build_output_key(run_id, file_name)
    }

    /// Checks everything about a job that needs no input.
    pub async fn compile_job(&self, job: &Job, vars: &Vars) -> Result<Plan> {
        compile_plan(job, vars, &*self.secret_store, &self.kinds).await
    }

    pub async fn find_run(&self, run_id: RunId) -> Result<Option<RunRecord>> {
        self.storage.find_run(run_id).await
    }

    pub async fn get_run(&self, run_id: RunId) -> Result<RunRecord> {
        self.storage.get_run(run_id).await
    }

    /// Newest first.
    pub async fn list_runs(&self) -> Result<Vec<RunRecord>> {
        self.storage.list_runs().await
    }

    pub async fn load_job(&self, run: &RunRecord) -> Result<Job> {
        self.storage.load_job(run).await
    }

    pub async fn get_summary(&self, run: &RunRecord) -> Result<Summary> {
        self.get_status_reader().get_summary(run).await
    }

    /// The fields that a list of runs shows. For a finished run it reads nothing.
    pub async fn get_summary_for_run_list(&self, run: &RunRecord) -> Result<Summary> {
        self.get_status_reader().get_summary_for_run_list(run).await
    }

    pub async fn get_status(&self, run: &RunRecord) -> Result<RunStatus> {
        self.get_status_reader().get_status(run).await
    }

    pub async fn get_rates(&self, run: &RunRecord) -> Result<Vec<Rate>> {
        self.get_status_reader().get_rates(run).await
    }

    /// Streams the run's current outputs to `write`. If `status_filter` is not empty, only rows with those statuses.
    pub async fn export_outputs(
        &self,
        run: &RunRecord,
        status_filter: &[RowStatus],
        write: impl FnMut(OutputFile, &[u8]) -> std::io::Result<()>,
    ) -> Result<SummaryFiles> {
        status::export_outputs(self.get_status_reader(), &self.kinds, run, status_filter, write).await
    }

    pub async fn list_rows_in_doubt(&self, run: &RunRecord) -> Result<Vec<u64>> {
        status::list_rows_in_doubt(&self.storage, run).await
    }

    /// Calls `show_request` with the row number, step name and text of each request of the first `shown_row_count` rows.
    pub async fn preview_run(
        &self,
        run: &RunRecord,
        shown_row_count: u64,
        show_request: impl FnMut(u64, &str, &str),
    ) -> Result<Preview> {
        let plan = self.load_plan(run).await?;
        let preview = status::preview_run(&self.storage, run, &plan, shown_row_count, show_request).await?;
        let matcher: MatcherState = self.storage.load_chain_snapshot(run.id, ChainId::Matcher).await?;
        Ok(Preview { earlier_runs: matcher.matched_at.map(|_| matcher.counts), ..preview })
    }

    /// Calls `show_hit` for each row whose key or one of whose cells contains `text`, in any letter case.
    pub async fn search_run(&self, run: &RunRecord, text: &str, show_hit: impl FnMut(SearchHit)) -> Result<()> {
        match run.has_started_rows() {
            true => history::search_run(&self.storage, &self.kinds, run, text, show_hit).await,
            false => Ok(()),
        }
    }

    pub(super) fn get_status_reader(&self) -> StatusReader<'_> {
        StatusReader { storage: &self.storage, environment: &self.environment, commands: &*self.commands }
    }

    pub(super) async fn load_plan(&self, run: &RunRecord) -> Result<Arc<Plan>> {
        let cache_key =
            format!("{} {} {} {} {:?}", run.id, run.job_digest, run.resume_count, run.rerun_index, run.tuning);
        let cached = self.cached_plan.lock().expect("the lock is not poisoned").clone();
        if let Some(cached) = cached
            && cached.cache_key == cache_key
            && self.environment.get_time() < cached.compiled_at + PLAN_CACHE_LIFETIME
        {
            return Ok(cached.plan);
        }
        let mut plan = self.compile_job(&self.load_job(run).await?, &run.vars).await?;
        plan.apply_tuning(&run.tuning);
        if let Some(cap) = self.find_concurrency_cap(&plan.job) {
            tracing::warn!(concurrency = cap, "concurrency capped by the limit on open files");
        }
        plan.resources = self.compute_lane_resources(&plan.job);
        let cached = CachedPlan { cache_key, compiled_at: self.environment.get_time(), plan: Arc::new(plan) };
        Ok(self.cached_plan.lock().expect("the lock is not poisoned").insert(cached).plan.clone())
    }
}
