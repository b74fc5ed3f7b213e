//! Histories of several runs of one job, over a file that is edited, reordered, renamed and re-imported between them.
//!
//! The API's log must show no effect twice, and the last run must leave no row unsent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use paceline_engine::ports::Object;
use paceline_engine::{Engine, Error, InputRef, RerunKind, RunId, RunState, StartOptions, StartRequest};
use paceline_job::Job;
use serde_json::Value;
use tokio::time::sleep;

use crate::platform::Platform;
use crate::scenario::Scenario;
use crate::simulation::simulate_operator;
use crate::world::{InputFile, WorldState};

const ROUND_COUNT: usize = 6;
const BAD_AMOUNT: &str = "n/a";
const ELEMENT_COUNT: u64 = 2;

struct HistoryOperator<'a> {
    platform: &'a Arc<Platform>,
    engine: Engine,
    rng: Rng,
    job: Job,
    has_key: bool,
    /// A plain run rightly sends an edited request, so only a history without plain runs has such edits.
    edits_sent_cells: bool,
    /// The columns are `id`, `name` and `amount`.
    rows: Vec<Vec<String>>,
    next_id: u64,
    run_ids: Vec<RunId>,
}

pub fn check_history(seed: u64, is_traced: bool) -> Result<(), String> {
    let (random, mut scenario) = (Scenario::from_core_seed(seed), Scenario::from_row_count(0));
    (scenario.seed, scenario.is_traced, scenario.segment_rows, scenario.faults) = (seed, is_traced, 5, random.faults);
    (scenario.api.doubt_probability, scenario.api.latency_millis) = ([0.0, 0.1][seed as usize % 2], 300);
    let mut last_run = None;
    let state = simulate_operator(&scenario, async |platform| {
        last_run = Some(HistoryOperator::new(platform, seed).play_history().await);
    });
    state.violations.first().cloned().map_or(Ok(()), Err)?;
    let (run_id, row_count) = last_run.ok_or("the history never ended")??;
    check_effects(&state, &state.read_outputs(run_id).1, row_count)
}

fn check_effects(state: &WorldState, results: &[Value], row_count: usize) -> Result<(), String> {
    let mut receipts = BTreeMap::new();
    for effect in &state.api.effects {
        let (call, id) = (&effect.call, effect.call.body.split(' ').next().unwrap_or_default());
        if receipts.insert((id, call.step.as_str(), call.element), effect.receipt).is_some() {
            return Err(format!("an effect came twice: {call:?}"));
        }
    }
    (results.len() == row_count).ok_or_else(|| format!("{} results for {row_count} rows", results.len()))?;
    let may_have_doubts = state.api.doubt_count + state.failed_invocation_count > 0;
    for result in results.iter().filter(|result| result["status"] != "in_doubt" || !may_have_doubts) {
        let (id, steps) = (result["input"]["id"].as_str().unwrap_or_default(), &result["steps"]);
        let charges = (0..ELEMENT_COUNT).map(|element| ("charge", element, &steps["charge"][element as usize]));
        let has_receipt = |(step, element, output): (&str, u64, &Value)| {
            receipts.get(&(id, step, element)).is_some_and(|receipt| output["receipt"] == *receipt)
        };
        let is_sent = result["status"] == "ok" && charges.chain([("create", 0, &steps["create"])]).all(has_receipt);
        is_sent.ok_or_else(|| format!("a row went unsent, or has another row's outputs: {result}"))?;
    }
    Ok(())
}

fn build_history_job(rng: &mut Rng, has_key: bool) -> Job {
    let mut text = format!("lanes = {}\nconcurrency = 3\nmax_streak = 0\n", rng.u8(1..4));
    text += if has_key { "key = 'id'\n" } else { "" };
    text += ["", "chunk.size = 4\n"][rng.usize(..2)];
    let charge_body = "{{ row.id }} {{ steps.create.receipt }} {{ row.amount | int }}";
    let for_each = format!("for_each = 'range({ELEMENT_COUNT})'");
    for (name, body, settings) in [("create", "{{ row.id }} {{ row.name }}", ""), ("charge", charge_body, &for_each)] {
        let (is_idempotent, batch) = (rng.bool(), ["", "", "batch.size = 3"][rng.usize(..3)]);
        text += &format!(
            "[[steps]]\nname = '{name}'\ntype = 'api'\ncall = '{name}'\nversion = 1\nbody = '{body}'\ntimeout = '2s'\n\
             idempotent = {is_idempotent}\n{batch}\n{settings}\n"
        );
    }
    Job::parse("job.toml", &text).expect("the job is valid")
}

impl<'a> HistoryOperator<'a> {
    fn new(platform: &'a Arc<Platform>, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed ^ 0x5eed);
        let has_key = rng.bool();
        let (job, edits_sent_cells) = (build_history_job(&mut rng, has_key), has_key && rng.bool());
        let engine = platform.create_operator_engine();
        Self {
            platform,
            engine,
            rng,
            job,
            has_key,
            edits_sent_cells,
            rows: Vec::new(),
            next_id: 1,
            run_ids: Vec::new(),
        }
    }

    /// Returns the last run, which is incremental and has no bad cell, and its row count.
    async fn play_history(mut self) -> Result<(RunId, usize), String> {
        for _ in 0..ROUND_COUNT {
            let mut started_ids = Vec::new();
            for _ in 0..self.rng.u8(1..3) {
                self.edit_rows();
                let incremental = self.edits_sent_cells || self.rng.u8(..3) > 0;
                let name = format!("rows-{}.csv", self.rng.u8(..3));
                started_ids.extend(self.start_run(&name, self.build_input_file(), incremental).await.ok());
            }
            started_ids.extend(self.revisit_earlier_run().await);
            for run_id in started_ids {
                self.stop_or_finish_run(run_id).await;
            }
        }
        self.rows.iter_mut().for_each(|row| row[2] = "7".into());
        let run_id = self.start_run("last.csv", self.build_input_file(), true).await?;
        let state = self.wait_for_run(run_id).await;
        (state == RunState::Finished).ok_or_else(|| format!("the last run is {state}"))?;
        Ok((run_id, self.rows.len()))
    }

    fn edit_rows(&mut self) {
        let rng = &mut self.rng;
        for row in &mut self.rows {
            match rng.u8(..6) {
                0 | 1 if row[2] == BAD_AMOUNT => row[2] = "7".into(),
                2 if self.edits_sent_cells => row[1] = format!("name{}", rng.u8(..)),
                _ => {}
            }
        }
        self.rows.retain(|_| !self.has_key || rng.u8(..12) > 0);
        for id in self.next_id..self.next_id + rng.u64(1..6) {
            let amount = if rng.u8(..4) == 0 { BAD_AMOUNT } else { "7" };
            self.rows.push(vec![id.to_string(), "name".into(), amount.into()]);
            self.next_id = id + 1;
        }
        if rng.bool() {
            rng.shuffle(&mut self.rows);
        }
    }

    fn build_input_file(&self) -> InputFile {
        InputFile { columns: vec!["id", "name", "amount"], rows: self.rows.clone() }
    }

    async fn start_run(&mut self, name: &str, file: InputFile, incremental: bool) -> Result<RunId, String> {
        let world = &self.platform.world;
        let key = world.with_state(|state| (state.files.len().to_string(), state.files.push(file)).0);
        let object = Object { bucket: "files".into(), key: key.clone(), version: None, etag: String::new(), size: 0 };
        let request = StartRequest {
            job: self.job.clone(),
            vars: Default::default(),
            input: InputRef::Object { name: name.into(), object },
            input_path: Some(name.into()),
            content_hash: Some(key),
            options: StartOptions { incremental, ..StartOptions::default() },
        };
        let start = async {
            self.engine.resume_run(self.engine.find_or_create_run(&request).await?.0.id, None, None, None).await
        };
        let run_id = start.await.map(|run| run.id).map_err(|error| error.to_string())?;
        world.trace_event(|| format!("operator {run_id} starts on {name}, incremental: {incremental}"));
        self.run_ids.push(run_id);
        Ok(run_id)
    }

    /// Resumes, retries or re-imports an earlier run, while the new ones are in progress. That may be refused.
    async fn revisit_earlier_run(&mut self) -> Option<RunId> {
        sleep(Duration::from_millis(self.rng.u64(..3000))).await;
        let run_id = *self.rng.choice(&self.run_ids)?;
        self.platform.world.trace_event(|| format!("operator {run_id} is revisited"));
        let result = match self.engine.get_run(run_id).await.ok()?.get_state() {
            RunState::Finished if self.rng.bool() => return self.reimport_failed_rows(run_id).await,
            RunState::Finished => self.engine.start_rerun(run_id, &RerunKind::Retry { in_doubt: false }, None).await,
            _ => self.engine.resume_run(run_id, None, None, None).await,
        };
        assert!(matches!(result, Ok(_) | Err(Error::Validation(_))), "{result:?}");
        result.ok().map(|run| run.id)
    }

    async fn reimport_failed_rows(&mut self, run_id: RunId) -> Option<RunId> {
        let key = Engine::get_output_key(run_id, "failed.csv");
        let csv = self.platform.world.with_state(|state| state.blobs[&*key].clone());
        let correct_line = |line: &str| {
            let cells: Vec<&str> = line.split(',').collect();
            [cells[0], cells[1], "7", cells[cells.len() - 1]].map(String::from).into()
        };
        let rows = String::from_utf8_lossy(&csv).lines().skip(1).map(correct_line).collect();
        let file = InputFile { columns: vec!["id", "name", "amount", "paceline_row_id"], rows };
        self.start_run("failed.csv", file, false).await.ok()
    }

    async fn stop_or_finish_run(&mut self, run_id: RunId) {
        sleep(Duration::from_millis(self.rng.u64(..6000))).await;
        // The run may have ended meanwhile, in which case these commands are refused.
        match self.rng.u8(..4) {
            0 => drop(self.engine.cancel_run(run_id).await),
            1 => drop(self.engine.pause_run(run_id).await),
            _ => drop(self.wait_for_run(run_id).await),
        }
    }

    async fn wait_for_run(&self, run_id: RunId) -> RunState {
        let mut delay = Duration::from_millis(200);
        loop {
            let run = self.engine.get_run(run_id).await.expect("the operator meets no faults");
            match run.get_state() {
                // It is refused while a later run is being matched.
                RunState::Halted => drop(self.engine.resume_run(run_id, None, None, None).await),
                state if !run.is_active() => return state,
                _ => {}
            }
            delay = (delay * 5 / 4).min(Duration::from_mins(10));
            sleep(delay).await;
        }
    }
}

#[test]
fn no_history_repeats_an_effect_or_leaves_a_row_unsent() {
    assert_eq!(crate::simulation::count_failures(0..40, |seed| check_history(seed, false)), 0);
}
