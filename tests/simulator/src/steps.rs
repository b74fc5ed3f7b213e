//! The simulated jobs' step types: `api`, which is also a source and a lookup, and the filter `keep`.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use paceline_engine::Kinds;
use paceline_engine::step::{Action, Attempt, Computed, Profile, Reply, Step};
use paceline_job::{Compiler, Scope, StepEntry, Template, Text, Value};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{Arrival, Call};
use crate::process::Process;

#[derive(Deserialize, JsonSchema)]
struct ApiSettings {
    call: String,
    body: Text,
    version: u32,
}

#[derive(Deserialize, JsonSchema)]
struct FilterSettings {
    keep: Text,
}

struct ApiStep {
    process: Arc<Process>,
    name: String,
    body: Template,
    job_version: u32,
    batch_size: Option<usize>,
    honours_keys: bool,
}

pub fn register_kinds(process: &Arc<Process>) -> Kinds {
    let process = process.clone();
    let build_api_step = move |settings: ApiSettings, entry: &StepEntry, compiler: &mut Compiler<'_>| {
        Ok(Action::send(ApiStep {
            process: process.clone(),
            name: settings.call,
            body: compiler.template(&settings.body)?,
            job_version: settings.version,
            batch_size: entry.spec.batch.as_ref().map(|batch| batch.size.get().into()),
            honours_keys: entry.spec.idempotent == Some(true),
        }))
    };
    let build_filter = |settings: FilterSettings, _: &StepEntry, compiler: &mut Compiler<'_>| {
        let keep = compiler.expr(&settings.keep)?;
        Ok(Action::compute(move |scope| Ok(if keep.is_true(scope)? { Computed::Pass } else { Computed::Skip })))
    };
    Kinds::default()
        .step("api", build_api_step.clone())
        .lookup("api", build_api_step.clone())
        .source("api", build_api_step)
        .compute_step("keep", build_filter)
}

#[async_trait]
impl Step for ApiStep {
    type Request = Call;

    fn profile(&self) -> Profile {
        Profile { batch: self.batch_size.map(|size| (size, 1 << 20)), ..Profile::new("api") }
    }

    fn prepare(&self, scope: &Scope) -> Result<Call, String> {
        let get_run_field = |field| scope.get("run").and_then(|run| run.get_attr(field).ok()).unwrap_or_default();
        let to_number = |value: Option<Value>| value.and_then(|value| value.as_usize()).unwrap_or(0) as u64;
        Ok(Call {
            run_id: get_run_field("id").to_string(),
            step: self.name.clone(),
            row_number: to_number(Some(get_run_field("row"))),
            element: to_number(scope.get("item")),
            body: match scope.get("position") {
                Some(position) => to_number(Some(position)).to_string(),
                None => self.body.render(scope)?,
            },
        })
    }

    fn describe(&self, call: &Call) -> String {
        format!("{call:?}")
    }

    fn hash_request(&self, call: &Call, mut hasher: &mut dyn Hasher) {
        (&call.step, call.element, &call.body).hash(&mut hasher);
    }

    async fn send(&self, calls: &[&Call], attempt: &Attempt) -> Reply {
        let (world, (invocation_id, invocation_started_at)) =
            (self.process.world.clone(), self.process.get_invocation());
        let (calls, key): (Vec<Call>, _) = (calls.iter().copied().cloned().collect(), attempt.key.clone());
        if calls.iter().any(|call| Some(call.row_number) == world.scenario.api.poison_row) {
            self.process.inject_crash().await;
        }
        let (job_version, honours_keys) = (self.job_version, self.honours_keys);
        // A request that has been sent arrives, whatever happens to its sender.
        let response = tokio::spawn(async move {
            let mut rng = world.with_state(|state| state.rng.fork());
            tokio::time::sleep(Duration::from_millis(rng.u64(..=3))).await;
            world.trace_event(|| format!("{:04x} request {key}", invocation_id as u16));
            let arrived_at = world.get_elapsed();
            let arrival =
                Arrival { arrived_at, invocation_id, invocation_started_at, job_version, calls, is_throttled: false };
            let outcome = world.with_state(|state| {
                state.api.handle_request(&world.scenario, &mut state.rng, arrival, key, honours_keys)
            });
            let latency = world.with_state(|state| state.api.sample_latency(&world.scenario.api, &mut rng, arrived_at));
            tokio::time::sleep(latency).await;
            outcome
        });
        self.process.maybe_inject_fault().await;
        let outcome = response.await.expect("the API does not panic");
        self.process.maybe_inject_fault().await;
        match outcome {
            Some(outcome) => outcome.into(),
            None => std::future::pending().await,
        }
    }
}
