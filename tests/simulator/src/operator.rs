//! Starts a scenario's runs, resumes those that stop, and performs the scenario's operator actions.

use std::sync::Arc;
use std::time::Duration;

use paceline_engine::ports::Object;
use paceline_engine::{Engine, InputRef, OutputFile, RerunKind, RunId, RunRecord, RunState, RunStop, StartRequest};
use paceline_job::Job;
use serde_json::Value;
use tokio::time::sleep;

use crate::job_text::build_job_text;
use crate::platform::Platform;
use crate::world::{OperatorEvent, RunOutcome, World, parse_json_lines};

const MAX_HALTS: usize = 1000;
const MAX_PAUSES: u32 = 3;
/// Each needs a rerun of its own, because each has its own output.
const MAX_SETTLED_ROWS: usize = 3;

struct Operator<'a> {
    platform: &'a Arc<Platform>,
    world: &'a World,
    engine: Engine,
}

pub async fn operate_runs(platform: &Arc<Platform>) {
    let operator = Operator { platform, world: &platform.world, engine: platform.create_operator_engine() };
    let scenario = &operator.world.scenario;
    let job_names: Vec<String> = (0..scenario.run_count).map(|index| format!("job{index}")).collect();
    for job_name in &job_names {
        operator.engine.push_job(&operator.parse_job(job_name, 1)).await.expect("the job is valid");
    }
    for round in 0..if scenario.remember { 2 } else { 1 } {
        let runs = futures::future::join_all(job_names.iter().map(async |job_name| {
            let run_id = operator.start_run(job_name, round).await;
            operator.wait_for_run(run_id, false).await.then_some(run_id)
        }));
        let finished_ids: Vec<RunId> = runs.await.into_iter().flatten().collect();
        for &run_id in finished_ids.iter().filter(|_| scenario.actions.resolves_doubts) {
            operator.resolve_doubts(run_id).await;
        }
        if scenario.actions.retries && !scenario.remember {
            operator.world.with_state(|state| state.api.accepts_bad_rows = true);
            for run_id in finished_ids {
                operator.rerun_rows(run_id, RerunKind::Retry { in_doubt: false }).await;
            }
        }
    }
}

impl Operator<'_> {
    fn parse_job(&self, job_name: &str, version: u32) -> Job {
        Job::parse(job_name, &build_job_text(&self.world.scenario, version)).expect("the job is valid")
    }

    fn record_event(&self, run_id: RunId, event: OperatorEvent) {
        self.world.trace_event(|| format!("operator {run_id} {event:?}"));
        self.world.with_state(|state| state.events.push((run_id, self.world.get_elapsed(), event)));
    }

    /// A trial starts as the CLI starts it. Any other run starts from an event, which is redelivered until it is handled.
    async fn start_run(&self, job_name: &str, round: u32) -> RunId {
        let (scenario, event_id) = (&self.world.scenario, &format!("{job_name}/{round}"));
        let object =
            Object { bucket: "inbox".into(), key: job_name.into(), version: None, etag: String::new(), size: 0 };
        let input = &if scenario.page_size.is_some() {
            InputRef::Source
        } else {
            InputRef::Object { name: "rows".into(), object }
        };
        if let Some(row_limit) = scenario.actions.row_limit {
            let (job, content_hash) = (self.parse_job(job_name, 1), Some(String::new()));
            let request = StartRequest {
                job,
                vars: Default::default(),
                input: input.clone(),
                input_path: None,
                content_hash,
                options: Default::default(),
            };
            let (run, _) = self.engine.find_or_create_run(&request).await.expect("the run is new");
            return self.engine.resume_run(run.id, None, None, Some(row_limit)).await.expect("a new run starts").id;
        }
        loop {
            let start = |engine: Arc<Engine>| async move {
                engine.start_run_for_event(event_id, job_name, input.clone(), &[]).await
            };
            match self.platform.run_invocation(start).await {
                Some(Ok(run)) if !self.world.sample_probability(scenario.faults.message) => return run.id,
                _ => sleep(Duration::from_secs(5)).await,
            }
        }
    }

    /// Returns whether the run finished.
    async fn wait_for_run(&self, run_id: RunId, is_rerun: bool) -> bool {
        let (scenario, mut pause_count) = (&self.world.scenario, 0);
        for poll_number in 1_u64.. {
            sleep(Duration::from_millis((poll_number * poll_number * 50).min(1_800_000))).await;
            let run = self.engine.get_run(run_id).await.expect("the operator meets no faults");
            match &run.stop {
                _ if run.is_terminal() => {
                    self.record_outcome(&run, is_rerun).await;
                    return run.get_state() == RunState::Finished;
                }
                // The run may have finished meanwhile, in which case these commands are refused.
                _ if !is_rerun && scenario.actions.cancel_at_poll == Some(poll_number) => {
                    if self.engine.cancel_run(run_id).await.is_ok() {
                        self.record_event(run_id, OperatorEvent::Cancelled);
                        sleep(Duration::from_hours(4)).await;
                    }
                }
                Some(RunStop::Halted { reason }) if !run.is_active() => {
                    let halt_count = self
                        .world
                        .with_state(|state| (state.halt_reasons.push(reason.clone()), state.halt_reasons.len()).1);
                    let is_permanent = scenario.api.poison_row.is_some()
                        || scenario.api.hidden_limit == Some(0)
                        || reason.contains("add up")
                        || reason.contains("damaged");
                    if is_permanent || halt_count > MAX_HALTS {
                        self.record_event(run_id, OperatorEvent::GaveUp);
                        break;
                    }
                    self.resume_run(&run, run.row_limit).await;
                }
                Some(RunStop::Paused) => self.resume_run(&run, run.row_limit).await,
                Some(RunStop::LimitReached) => {
                    let summary = self.engine.get_summary(&run).await.expect("the operator meets no faults");
                    self.record_event(
                        run_id,
                        OperatorEvent::LimitReached { completed_count: summary.counts.get_completed_count() },
                    );
                    self.resume_run(&run, None).await;
                }
                None if pause_count < MAX_PAUSES && self.world.sample_probability(scenario.faults.pause) => {
                    pause_count += 1;
                    let _ = self.engine.pause_run(run_id).await;
                }
                _ => {}
            }
        }
        false
    }

    async fn resume_run(&self, run: &RunRecord, row_limit: Option<u64>) {
        let job = self.world.scenario.actions.changes_job.then(|| self.parse_job(&run.job_name, 2));
        self.engine.resume_run(run.id, job.as_ref(), None, row_limit).await.expect("a stopped run resumes");
        if job.is_some() {
            self.record_event(run.id, OperatorEvent::JobChanged);
        }
    }

    async fn rerun_rows(&self, run_id: RunId, kind: RerunKind) {
        self.world.trace_event(|| format!("operator {run_id} {kind:?}"));
        self.engine.start_rerun(run_id, &kind, None).await.expect("a finished run can be rerun");
        self.wait_for_run(run_id, true).await;
    }

    /// Settles rows whose request had its effect, and resends the others once no such row is left.
    async fn resolve_doubts(&self, run_id: RunId) {
        for settled_count in 0..=MAX_SETTLED_ROWS {
            let (summary, results) = self.world.with_state(|state| state.read_outputs(run_id));
            let in_doubt: Vec<&Value> = results.iter().filter(|line| line["status"] == "in_doubt").collect();
            let Some((line, receipt)) =
                in_doubt.iter().find_map(|line| Some((*line, self.find_receipt(run_id, line)?)))
            else {
                if !in_doubt.is_empty() && summary["done"]["status"] != "in_doubt" {
                    self.rerun_rows(run_id, RerunKind::Retry { in_doubt: true }).await;
                }
                return;
            };
            let (row_number, step) =
                (line["row"].as_u64().unwrap_or(0), line["error"]["step"].as_str().unwrap_or_default());
            // One output cannot stand for several elements.
            if settled_count == MAX_SETTLED_ROWS || line["steps"][step].is_array() {
                return;
            }
            self.rerun_rows(
                run_id,
                RerunKind::Settle { rows: vec![row_number], output: Some(format!(r#"{{"receipt":{receipt}}}"#)) },
            )
            .await;
            let line = self.world.with_state(|state| state.read_outputs(run_id).1.swap_remove(row_number as usize - 1));
            if line["error"]["step"] == step {
                self.world.record_violation(format!("row {row_number} was settled, and is still {line}"));
            }
        }
    }

    /// The receipt of an effect that the row had at the step at which it stopped.
    fn find_receipt(&self, run_id: RunId, line: &Value) -> Option<usize> {
        self.world.with_state(|state| {
            let mut effects = state.api.effects.iter().filter(|effect| effect.call.run_id == *run_id);
            let effect = effects
                .find(|effect| line["row"] == effect.call.row_number && line["error"]["step"] == effect.call.step);
            effect.map(|effect| effect.receipt)
        })
    }

    /// A cancelled run has no stored outputs, so they are exported.
    async fn record_outcome(&self, run: &RunRecord, is_rerun: bool) {
        let (summary, results) = if run.get_state() == RunState::Cancelled {
            let mut lines = Vec::new();
            let collect_lines = |file, bytes: &[u8]| {
                lines.extend(if file == OutputFile::ResultsJson { bytes } else { &[] });
                Ok(())
            };
            let files =
                self.engine.export_outputs(run, &[], collect_lines).await.expect("the operator meets no faults");
            let counts = self.engine.get_summary(run).await.expect("the operator meets no faults").counts;
            if counts != files.summary.counts {
                self.world.record_violation(format!(
                    "`status` counts {counts:?}, and the results {:?}",
                    files.summary.counts
                ));
            }
            (serde_json::json!(files.summary), parse_json_lines(&lines))
        } else {
            self.world.with_state(|state| state.read_outputs(run.id))
        };
        self.world.with_state(|state| {
            let (ended_at, accepted_bad_rows) = (self.world.get_elapsed(), state.api.accepts_bad_rows);
            state.outcomes.push(RunOutcome { run_id: run.id, ended_at, is_rerun, accepted_bad_rows, summary, results });
        });
    }
}
