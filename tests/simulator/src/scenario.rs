//! What a seed selects: the job's shape, the API's behaviour, the operator's actions and the faults.

use std::time::Duration;

use fastrand::Rng;
use paceline_engine::step::Cause;

#[derive(Debug, Clone)]
pub struct Scenario {
    pub seed: u64,
    pub is_traced: bool,
    pub row_count: u64,
    pub segment_rows: u64,
    /// If set, the rows come from a paged source instead of a file.
    pub page_size: Option<u64>,
    /// Concurrent runs, which share one rate limit.
    pub run_count: usize,
    pub steps: Vec<StepShape>,
    pub concurrency: Option<u64>,
    pub lane_count: u64,
    /// The number of distinct keys.
    pub key_count: Option<u64>,
    /// Rows whose key has succeeded before are skipped, and the job is run twice.
    pub remember: bool,
    pub rates: Vec<&'static str>,
    pub burst: Option<u64>,
    /// Each row step has a rate group for each value of the row number modulo this.
    pub group_count: Option<u64>,
    pub timeout_seconds: u64,
    pub outage_timeout: &'static str,
    pub has_hooks: bool,
    pub chunk_setting: &'static str,
    pub failure_setting: &'static str,
    pub time_budget: Duration,
    pub actions: OperatorActions,
    pub api: ApiBehavior,
    pub faults: Faults,
}

#[derive(Debug, Clone, Default)]
pub struct StepShape {
    pub is_idempotent: bool,
    pub has_reconcile: bool,
    pub batch_size: Option<u64>,
    /// Runs for `row % 4` elements.
    pub has_for_each: bool,
    /// The step's `when` is false for the multiples of this.
    pub when_modulus: Option<u64>,
    /// A filter before the step skips the rows that are 1 modulo this.
    pub filter_modulus: Option<u64>,
    /// Only the last step, which the API rejects rows at, has one.
    pub on_error: Option<&'static str>,
}

#[derive(Debug, Clone, Default)]
pub struct OperatorActions {
    /// Starts with `--limit`, and resumes in full once that is reached.
    pub row_limit: Option<u64>,
    /// Resumes a paused or halted run with version 2 of the job.
    pub changes_job: bool,
    /// Cancels at this poll of the run.
    pub cancel_at_poll: Option<u64>,
    /// Looks the rows in doubt up in the API, and settles or resends them.
    pub resolves_doubts: bool,
    /// Makes the API accept the bad rows, and retries them.
    pub retries: bool,
}

#[derive(Debug, Clone, Default)]
pub struct ApiBehavior {
    pub latency_millis: u64,
    pub latency_shape: LatencyShape,
    /// How many requests it processes at once. The others wait in a queue.
    pub worker_count: Option<usize>,
    pub response_bytes: usize,
    /// The multiples of this are rejected at the last step.
    pub bad_row_modulus: Option<u64>,
    /// The probability of a 503 or 429.
    pub refusal_probability: f64,
    /// The probability of a response that leaves the request in doubt.
    pub doubt_probability: f64,
    /// The probability that the response to a batch omits one of its rows.
    pub omission_probability: f64,
    /// In seconds from the start.
    pub outage: Option<std::ops::Range<u64>>,
    /// The failure of each request during the outage. By default the seed selects one that has no effect.
    pub outage_cause: Option<Cause>,
    /// During the outage, every second request succeeds.
    pub is_outage_partial: bool,
    /// The multiples of this always get a service error with no effect.
    pub failing_row_modulus: Option<u64>,
    /// The probability of a spurious throttle, and its delay in seconds.
    pub spurious_throttles: Option<(f64, u64)>,
    /// The multiples of this are always throttled.
    pub throttled_row_modulus: Option<u64>,
    /// Requests in any second, beyond which it throttles.
    pub hidden_limit: Option<usize>,
    /// A row that crashes whichever invocation sends it.
    pub poison_row: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum LatencyShape {
    /// Within a fifth of `latency_millis`.
    #[default]
    Narrow,
    /// From half of it to one and a half times.
    Wide,
    /// One response in twenty takes up to eight times as long.
    LongTail,
}

/// Probabilities are for each port call, request, message or poll.
#[derive(Debug, Clone, Default)]
pub struct Faults {
    pub crash: f64,
    pub freeze: f64,
    /// The call fails, and is not applied, applied, or applied later.
    pub port_error: f64,
    /// Every port call fails for some seconds.
    pub port_outage: f64,
    pub message: f64,
    pub pause: f64,
    pub clock_skew_millis: i64,
    pub store_latency_millis: u64,
}

impl Scenario {
    /// One step, a fast API and no faults.
    pub fn from_row_count(row_count: u64) -> Self {
        Self {
            seed: 0,
            is_traced: false,
            row_count,
            segment_rows: 8192,
            page_size: None,
            run_count: 1,
            steps: vec![StepShape::default()],
            concurrency: Some(16),
            lane_count: 1,
            key_count: None,
            remember: false,
            rates: Vec::new(),
            burst: None,
            group_count: None,
            timeout_seconds: 2,
            outage_timeout: "1h",
            has_hooks: false,
            chunk_setting: "",
            failure_setting: "",
            time_budget: Duration::from_secs(120),
            actions: OperatorActions::default(),
            api: ApiBehavior { latency_millis: 50, ..ApiBehavior::default() },
            faults: Faults { store_latency_millis: 10, ..Faults::default() },
        }
    }

    /// The optional features have their own generator, so adding one does not change what a seed's core selects.
    pub fn from_seed(seed: u64) -> Self {
        let (mut scenario, rng) = (Self::from_core_seed(seed), &mut Rng::with_seed(seed.rotate_left(32) ^ 1));
        scenario.page_size = choose_optional_value(rng, 5, 1..8);
        for step in &mut scenario.steps {
            (step.when_modulus, step.filter_modulus) =
                (choose_optional_value(rng, 5, 2..5), choose_optional_value(rng, 6, 2..6));
        }
        let last_step = scenario.steps.last_mut().expect("a job has a step");
        last_step.on_error =
            choose_element(rng, &[None, None, None, None, Some("continue"), Some("continue"), Some("stop")]);
        scenario.api.omission_probability = choose_element(rng, &[0.0, 0.0, 0.2]);
        let actions = &mut scenario.actions;
        (actions.row_limit, actions.changes_job) = (choose_optional_value(rng, 5, 0..12), rng.bool());
        actions.resolves_doubts = rng.bool() && !scenario.remember;
        actions.cancel_at_poll = choose_optional_value(rng, 4, 1..9).filter(|_| !scenario.remember && !actions.retries);
        scenario
    }

    /// Like [`Self::from_seed`], and for two seeds in three with the features that keep an unattended run going.
    pub fn from_seed_with_pacing(seed: u64) -> Self {
        let (mut scenario, rng) = (Self::from_seed(seed), &mut Rng::with_seed(seed.rotate_left(32) ^ 2));
        if rng.u32(..3) == 0 {
            return scenario;
        }
        scenario.concurrency = scenario.concurrency.filter(|_| rng.u32(..3) == 0);
        let has_request_rate = scenario.rates.iter().any(|rate| !rate.contains("tokens") && !rate.contains("day"));
        scenario.burst = choose_optional_value(rng, 3, 2..30).filter(|_| has_request_rate);
        scenario.group_count = choose_optional_value(rng, 4, 2..40);
        scenario.outage_timeout = choose_element(rng, &["1h", "1h", "30s", "0s"]);
        scenario.steps.iter_mut().for_each(|step| step.has_reconcile = rng.u32(..3) == 0);
        let api = &mut scenario.api;
        api.outage = api.outage.take().or((rng.u32(..6) == 0).then(|| rng.u64(..4)..rng.u64(4..200)));
        api.outage_cause = choose_element(rng, &[None, None, Some(Cause::Unknown)]);
        api.latency_shape = choose_element(rng, &[LatencyShape::Narrow, LatencyShape::Wide, LatencyShape::LongTail]);
        api.is_outage_partial = rng.u32(..4) == 0;
        api.failing_row_modulus = choose_optional_value(rng, 8, 8..30);
        // Short chunks and slow responses make handoffs frequent.
        if scenario.concurrency.is_none() && rng.bool() {
            (scenario.chunk_setting, api.latency_millis) =
                ("chunk = { time = \"300ms\" }", choose_element(rng, &[200, 900]));
        }
        if api.latency_shape == LatencyShape::LongTail {
            api.latency_millis = api.latency_millis.min(200);
        }
        scenario
    }

    pub fn from_core_seed(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let has_large_responses = rng.u32(..300) == 0;
        let row_count =
            if has_large_responses { 150 } else { choose_element(rng, &[0, 1, 2, 5, 10, 10, 20, 20, 40, 70]) };
        let generate_step = |rng: &mut Rng| StepShape {
            is_idempotent: rng.bool(),
            batch_size: choose_optional_value(rng, 4, 2..9),
            has_for_each: rng.u32(..4) == 0,
            ..StepShape::default()
        };
        let key_count = (rng.u32(..3) == 0).then(|| choose_element(rng, &[1, 3, 15, 1000]));
        let rates: [&[&str]; 10] = [
            &[],
            &[],
            &[],
            &["5/s"],
            &["100/s"],
            &["3/s", "10/10s"],
            &["5/min"],
            &["20/s", "30/20min"],
            &["100 tokens/s", "50/s"],
            &["1500 tokens/min"],
        ];
        let chunk_settings = [
            "",
            "",
            "chunk = { size = 1 }",
            "chunk = { size = 4, pause = \"5s\" }",
            "chunk = { size = 9 }",
            "chunk = { time = \"300ms\" }",
        ];
        let failure_settings =
            ["", "", "", "on_error = \"stop\"", "max_failures = 2", "max_streak = 3", "max_streak = 0"];
        let choose_probability = |rng: &mut Rng, max: f64| if rng.bool() { max * rng.f64() } else { 0.0 };
        Self {
            seed,
            segment_rows: choose_element(rng, &[3, 16, 8192]),
            run_count: choose_element(rng, &[1, 1, 1, 2]),
            steps: (0..rng.usize(1..=3)).map(|_| generate_step(rng)).collect(),
            concurrency: Some(choose_element(rng, &[1, 2, 4, 16])),
            lane_count: choose_element(rng, &[1, 1, 1, 2, 4]),
            remember: key_count.is_some() && rng.u32(..3) == 0,
            key_count,
            rates: if rng.u32(..100) == 0 && row_count <= 20 {
                vec!["25/day"]
            } else {
                choose_element(rng, &rates).to_vec()
            },
            has_hooks: rng.bool(),
            chunk_setting: choose_element(rng, &chunk_settings),
            failure_setting: choose_element(rng, &failure_settings),
            time_budget: Duration::from_secs(choose_element(rng, &[8, 30, 120])),
            actions: OperatorActions { retries: rng.u32(..3) == 0, ..OperatorActions::default() },
            api: ApiBehavior {
                latency_millis: choose_element(rng, &[1, 50, 50, 900]),
                response_bytes: if has_large_responses {
                    90_000
                } else {
                    choose_element(rng, &[0, 0, 0, 0, 0, 0, 200, 2_000])
                },
                bad_row_modulus: rng.bool().then(|| rng.u64(2..12)),
                refusal_probability: choose_probability(rng, 0.2),
                doubt_probability: choose_probability(rng, 0.1),
                outage: (rng.u32(..8) == 0).then(|| rng.u64(..4)..rng.u64(4..400)),
                ..ApiBehavior::default()
            },
            faults: Faults {
                crash: choose_probability(rng, 0.02),
                freeze: choose_probability(rng, 0.01),
                port_error: choose_probability(rng, 0.1),
                port_outage: choose_probability(rng, 0.003),
                message: choose_probability(rng, 0.3),
                pause: choose_probability(rng, 0.3),
                clock_skew_millis: choose_element(rng, &[0, 3]),
                store_latency_millis: choose_element(rng, &[1, 10, 10, 150]),
            },
            ..Self::from_row_count(row_count)
        }
    }

    pub fn get_row_key(&self, row_number: u64) -> u64 {
        row_number % self.key_count.unwrap_or(u64::MAX)
    }

    /// The most requests that a lane may have in flight.
    pub fn get_max_concurrency(&self) -> u64 {
        self.concurrency.unwrap_or(if self.rates.is_empty() { 16 } else { 16 + 3 * self.row_count })
    }

    pub fn get_max_batch_size(&self) -> u64 {
        self.steps.iter().filter_map(|step| step.batch_size).max().unwrap_or(1)
    }
}

impl ApiBehavior {
    /// Whether a request may fail, with no effect, through no fault of the job.
    pub fn has_refusals(&self) -> bool {
        self.refusal_probability > 0.0
            || self.outage.is_some()
            || self.failing_row_modulus.or(self.throttled_row_modulus).is_some()
    }
}

impl StepShape {
    pub fn is_filtered_out(&self, row_number: u64) -> bool {
        self.filter_modulus.is_some_and(|modulus| row_number % modulus == 1)
    }

    pub fn is_bypassed(&self, row_number: u64) -> bool {
        self.when_modulus.is_some_and(|modulus| row_number.is_multiple_of(modulus))
    }
}

fn choose_element<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A value of `range`, once in `odds` times.
fn choose_optional_value(rng: &mut Rng, odds: u32, range: std::ops::Range<u64>) -> Option<u64> {
    (rng.u32(..odds) == 0).then(|| rng.u64(range))
}
