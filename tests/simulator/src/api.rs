//! An unreliable API that honours idempotency keys, and logs every request and effect.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use paceline_engine::step::{Cause, Failure, LookupResult, Outcome};
use serde_json::json;

use crate::scenario::{ApiBehavior, LatencyShape, Scenario};

/// The step of a call that asks whether the step named in its body has had its effect.
pub const LOOKUP_STEP: &str = "lookup";

/// One task's part of a request.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub run_id: String,
    pub step: String,
    /// 0 for a source, and for a hook that belongs to no row.
    pub row_number: u64,
    pub element: u64,
    pub body: String,
}

#[derive(Debug)]
pub struct Arrival {
    pub arrived_at: Duration,
    pub invocation_id: u64,
    pub invocation_started_at: Duration,
    pub job_version: u32,
    pub calls: Vec<Call>,
    pub is_throttled: bool,
}

#[derive(Debug)]
pub struct Effect {
    pub applied_at: Duration,
    pub call: Call,
    pub receipt: usize,
}

/// For each call of a request, its output if it succeeded.
type Outputs = Vec<Option<Bytes>>;

#[derive(Debug, Default)]
pub struct ApiLog {
    pub arrivals: Vec<Arrival>,
    pub effects: Vec<Effect>,
    /// Calls that arrived again after their effect.
    pub replay_count: u64,
    /// Calls that were left in doubt on purpose.
    pub doubt_count: u64,
    pub accepts_bad_rows: bool,
    pub key_conflicts: Vec<String>,
    pub max_latency: Duration,
    /// When each of its workers is next free.
    worker_free_times: Vec<Duration>,
    requests_by_key: BTreeMap<String, (Vec<Call>, Option<Outputs>)>,
}

fn create_failure(cause: Cause) -> Failure {
    let failure = Failure::new(cause, format!("{cause:?}"), "injected");
    if cause == Cause::Unreachable { failure } else { failure.with_output("{}".into()) }
}

impl ApiLog {
    pub fn sample_latency(&mut self, behavior: &ApiBehavior, rng: &mut Rng, now: Duration) -> Duration {
        let millis = behavior.latency_millis;
        let mut latency = Duration::from_millis(match behavior.latency_shape {
            LatencyShape::Wide => rng.u64(millis / 2..=millis * 3 / 2),
            LatencyShape::LongTail if rng.u32(..20) == 0 => rng.u64(millis..=millis * 8),
            LatencyShape::Narrow | LatencyShape::LongTail => rng.u64(millis * 4 / 5..=millis * 6 / 5),
        });
        self.worker_free_times.resize(behavior.worker_count.unwrap_or(0), Duration::ZERO);
        if let Some(free_at) = self.worker_free_times.iter_mut().min() {
            *free_at = now.max(*free_at) + latency;
            latency = *free_at - now;
        }
        self.max_latency = self.max_latency.max(latency);
        latency
    }

    /// `None` if the API never responds.
    pub fn handle_request(
        &mut self,
        scenario: &Scenario,
        rng: &mut Rng,
        arrival: Arrival,
        key: String,
        honours_keys: bool,
    ) -> Option<Outcome> {
        let (calls, now) = (arrival.calls.clone(), arrival.arrived_at);
        let first_calls = &self.requests_by_key.entry(key.clone()).or_insert_with(|| (calls.clone(), None)).0;
        if *first_calls != calls {
            self.key_conflicts.push(format!("the key {key} came with {first_calls:?} and then with {calls:?}"));
        }
        if let Some(refusal) = self.admit_request(scenario, rng, arrival) {
            return Some(refusal);
        }
        let leaves_doubt = rng.f64() < scenario.api.doubt_probability;
        if calls[0].step == LOOKUP_STEP {
            return Some(if leaves_doubt {
                Outcome::Failed(create_failure(Cause::Unknown))
            } else {
                self.look_up_effect(&calls[0]).into()
            });
        }
        if calls[0].step == "page" && !leaves_doubt {
            return Some(Outcome::Landed(build_page(scenario, &calls[0].body)));
        }
        let last_step = format!("s{}", scenario.steps.len() - 1);
        let is_bad_row =
            |call: &Call| scenario.api.bad_row_modulus.is_some_and(|modulus| call.row_number.is_multiple_of(modulus));
        let are_bad: Vec<bool> =
            calls.iter().map(|call| !self.accepts_bad_rows && call.step == last_step && is_bad_row(call)).collect();
        // Some APIs reject a whole batch for one bad row, and others respond for each row.
        let is_rejected = are_bad.contains(&true) && (calls.len() == 1 || scenario.seed.is_multiple_of(2));
        let outputs = match self.requests_by_key[&key].1.clone().filter(|_| honours_keys) {
            Some(outputs) => {
                self.replay_count += outputs.iter().flatten().count() as u64;
                outputs
            }
            None if calls[0].step == "page" || is_rejected || leaves_doubt && rng.bool() => Vec::new(),
            None => {
                let outputs: Outputs = calls
                    .iter()
                    .zip(are_bad)
                    .map(|(call, is_bad)| self.apply_call(scenario, rng, call, is_bad, now))
                    .collect();
                self.requests_by_key.insert(key, (calls.clone(), honours_keys.then(|| outputs.clone())));
                outputs
            }
        };
        if leaves_doubt {
            self.doubt_count += calls.len() as u64;
            return rng.bool().then(|| Outcome::Failed(create_failure(Cause::Unknown)));
        }
        Some(self.build_outcome(scenario, rng, outputs))
    }

    fn look_up_effect(&self, lookup: &Call) -> LookupResult {
        let is_match = |Effect { call, .. }: &&Effect| {
            (call.row_number, call.element, &call.step, &call.run_id)
                == (lookup.row_number, lookup.element, &lookup.body, &lookup.run_id)
        };
        self.effects.iter().rfind(is_match).map_or(LookupResult::NotApplied, |effect| {
            LookupResult::Applied(
                serde_json::value::to_raw_value(&json!({ "receipt": effect.receipt })).expect("valid JSON"),
            )
        })
    }

    /// Logs the arrival. Returns the outcome if the request is throttled or refused with no effect.
    fn admit_request(&mut self, scenario: &Scenario, rng: &mut Rng, mut arrival: Arrival) -> Option<Outcome> {
        let (behavior, now) = (&scenario.api, arrival.arrived_at);
        let last_second =
            self.arrivals.iter().rev().take_while(|earlier| earlier.arrived_at + Duration::from_secs(1) > now);
        let is_throttled = behavior
            .hidden_limit
            .is_some_and(|limit| last_second.filter(|earlier| !earlier.is_throttled).count() >= limit);
        let (row_number, call_count) = (arrival.calls[0].row_number, arrival.calls.len() as u64);
        let is_row_selected =
            |modulus: Option<u64>| row_number > 0 && modulus.is_some_and(|modulus| row_number.is_multiple_of(modulus));
        let delay_seconds = match behavior.spurious_throttles {
            Some((probability, seconds)) if rng.f64() < probability => Some(seconds),
            _ => (is_throttled || is_row_selected(behavior.throttled_row_modulus)).then_some(1),
        };
        arrival.is_throttled = delay_seconds.is_some();
        self.arrivals.push(arrival);
        if let Some(seconds) = delay_seconds {
            return Some(Outcome::Throttled(Some(Duration::from_secs(seconds))));
        }
        let is_spared = behavior.is_outage_partial && self.arrivals.len().is_multiple_of(2);
        if behavior.outage.as_ref().is_some_and(|outage| outage.contains(&now.as_secs())) && !is_spared {
            let default_cause = [Cause::Unreachable, Cause::Denied, Cause::Unavailable][scenario.seed as usize % 3];
            let cause = behavior.outage_cause.unwrap_or(default_cause);
            self.doubt_count += if cause == Cause::Unknown { call_count } else { 0 };
            return Some(Outcome::Failed(create_failure(cause)));
        }
        if is_row_selected(behavior.failing_row_modulus) {
            return Some(Outcome::Failed(create_failure(Cause::Unavailable)));
        }
        (rng.f64() < behavior.refusal_probability).then(|| match rng.bool() {
            true => Outcome::Failed(create_failure(Cause::Unavailable)),
            false => Outcome::Throttled(rng.bool().then(|| Duration::from_millis(rng.u64(..5000)))),
        })
    }

    fn apply_call(
        &mut self,
        scenario: &Scenario,
        rng: &mut Rng,
        call: &Call,
        is_bad: bool,
        now: Duration,
    ) -> Option<Bytes> {
        let padding: String = (0..scenario.api.response_bytes / 16).map(|_| format!("{:016x}", rng.u64(..))).collect();
        let receipt = (!is_bad).then_some(self.effects.len())?;
        self.effects.push(Effect { applied_at: now, call: call.clone(), receipt });
        Some(format!(r#"{{"receipt":{receipt},"padding":"{padding}"}}"#).into())
    }

    fn build_outcome(&mut self, scenario: &Scenario, rng: &mut Rng, outputs: Outputs) -> Outcome {
        match outputs.as_slice() {
            [] => return Outcome::Failed(create_failure(Cause::Rejected)),
            [Some(output)] => return Outcome::Landed(output.clone()),
            _ => {}
        }
        let mut results: Vec<_> =
            outputs.into_iter().map(|output| output.ok_or_else(|| create_failure(Cause::Rejected))).collect();
        if scenario.api.omission_probability > 0.0 && rng.f64() < scenario.api.omission_probability {
            let omitted_index = rng.usize(..results.len());
            results[omitted_index] = Err(create_failure(Cause::Unknown));
            self.doubt_count += 1;
        }
        Outcome::Each(results)
    }
}

/// `position` is the number of rows read so far, or empty at first.
fn build_page(scenario: &Scenario, position: &str) -> Bytes {
    let start: u64 = position.parse().unwrap_or(0);
    let end = scenario.row_count.min(start + scenario.page_size.unwrap_or(1));
    let build_row = |number: u64| json!({ "id": number.to_string(), "key": scenario.get_row_key(number).to_string() });
    let rows: Vec<_> = (start + 1..=end).map(build_row).collect();
    json!({ "rows": rows, "next": (end < scenario.row_count).then_some(end) }).to_string().into()
}
