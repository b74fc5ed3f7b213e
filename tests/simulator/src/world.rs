//! The state that all of a simulation's processes share, and its record of what happened.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use paceline_cost::Usage;
use paceline_engine::ports::{Item, Key};
use paceline_engine::{Engine, RunId};
use serde_json::Value;
use tokio::time::Instant;

use crate::api::ApiLog;
use crate::scenario::Scenario;

pub struct World {
    pub scenario: Scenario,
    started_at: Instant,
    state: Mutex<WorldState>,
}

#[derive(Default)]
pub struct WorldState {
    pub rng: fastrand::Rng,
    pub items: BTreeMap<Key, Item>,
    pub blobs: BTreeMap<String, Bytes>,
    pub uploads: BTreeMap<String, BTreeMap<u32, Bytes>>,
    /// The inputs of a history. An object's key is its index.
    pub files: Vec<InputFile>,
    pub ports_down_until: Duration,
    pub api: ApiLog,
    pub usage: Usage,
    /// Invocations that crashed, froze, timed out or failed.
    pub failed_invocation_count: u64,
    pub timeout_count: u64,
    pub queued_count: u64,
    pub max_queued_count: u64,
    pub halt_reasons: Vec<String>,
    pub violations: Vec<String>,
    /// Each run and rerun, in the order in which they ended.
    pub outcomes: Vec<RunOutcome>,
    pub events: Vec<(RunId, Duration, OperatorEvent)>,
}

#[derive(Clone)]
pub struct InputFile {
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OperatorEvent {
    LimitReached { completed_count: u64 },
    JobChanged,
    Cancelled,
    GaveUp,
}

/// The outputs of a run that has ended.
pub struct RunOutcome {
    pub run_id: RunId,
    pub ended_at: Duration,
    pub is_rerun: bool,
    pub accepted_bad_rows: bool,
    pub summary: Value,
    pub results: Vec<Value>,
}

pub fn parse_json_lines(bytes: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(bytes).into_iter().flatten().collect()
}

impl WorldState {
    /// A run's `summary.json` and `results.jsonl`.
    pub fn read_outputs(&self, run_id: RunId) -> (Value, Vec<Value>) {
        let read_file =
            |name| self.blobs.get(&*Engine::get_output_key(run_id, name)).map_or_default(|blob| parse_json_lines(blob));
        (read_file("summary.json").pop().unwrap_or_default(), read_file("results.jsonl"))
    }
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let state = WorldState { rng: fastrand::Rng::with_seed(!scenario.seed), ..WorldState::default() };
        Self { scenario: scenario.clone(), started_at: Instant::now(), state: Mutex::new(state) }
    }

    pub fn with_state<T>(&self, access: impl FnOnce(&mut WorldState) -> T) -> T {
        access(&mut self.state.lock().expect("an earlier panic ends the simulation"))
    }

    pub fn get_elapsed(&self) -> Duration {
        self.started_at.elapsed()
    }

    pub fn sample_probability(&self, probability: f64) -> bool {
        probability > 0.0 && self.with_state(|state| state.rng.f64() < probability)
    }

    pub fn record_violation(&self, violation: String) {
        self.with_state(|state| state.violations.push(violation));
    }

    pub fn trace_event(&self, describe: impl FnOnce() -> String) {
        if self.scenario.is_traced {
            println!("{:>10.3} {}", self.get_elapsed().as_secs_f64(), describe());
        }
    }
}
