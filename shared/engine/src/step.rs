//! What a step type implements. The engine provides rate limiting, retries, timeouts and checkpoints.

use std::any::Any;
use std::hash::Hasher;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use paceline_job::Scope;
use serde::{Deserialize, Serialize};

pub use crate::model::{Cause, ErrorDetail, TokenUsage};

/// A step with an effect outside Paceline.
#[async_trait]
pub trait Step: Send + Sync + 'static {
    type Request: Send + Sync + 'static;

    fn profile(&self) -> Profile;

    /// Renders a row's request, deterministically and with no effect. An error fails the row.
    fn prepare(&self, scope: &Scope) -> Result<Self::Request, String>;

    /// Makes one attempt. `requests` has one element unless the profile enables batches.
    async fn send(&self, requests: &[&Self::Request], attempt: &Attempt) -> Reply;

    /// The text that `--dry-run` shows. The engine masks secrets in it.
    fn describe(&self, request: &Self::Request) -> String;

    /// Hashes what makes two requests the same for the server. A request in doubt is resent by key only if unchanged.
    fn hash_request(&self, request: &Self::Request, hasher: &mut dyn Hasher) {
        hasher.write(self.describe(request).as_bytes());
    }

    fn weigh(&self, _request: &Self::Request) -> Weight {
        Weight::default()
    }

    /// The destination of a row's request, if the profile has `has_row_destinations`.
    fn render_destination(&self, _scope: &Scope) -> Result<String, String> {
        Ok(self.profile().destination)
    }
}

/// A step type's defaults.
#[derive(Debug, Clone)]
pub struct Profile {
    /// The recipient of the requests, such as a host and port. Steps with the same destination share their limits.
    pub destination: String,
    /// Whether each row selects its own recipient. Unless the step has a rate, each recipient then throttles alone.
    pub has_row_destinations: bool,
    /// Whether the step is naturally idempotent: a repeated request changes nothing, with or without a key.
    pub idempotent: bool,
    /// Whether `idempotent` holds only because the step records [`Attempt::key`], which another run does not have.
    pub relies_on_key: bool,
    pub timeout: Duration,
    pub concurrency: Option<u16>,
    /// The maximum rows and bytes in a request. `None` if the step cannot batch.
    pub batch: Option<(usize, usize)>,
    /// Whether the step sets [`Weight::cost`].
    pub estimates_cost: bool,
}

impl Profile {
    pub const TIMEOUT: Duration = Duration::from_secs(30);

    pub fn new(destination: impl Into<String>) -> Self {
        Self {
            destination: destination.into(),
            has_row_destinations: false,
            idempotent: false,
            relies_on_key: false,
            timeout: Self::TIMEOUT,
            concurrency: None,
            batch: None,
            estimates_cost: false,
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Weight {
    /// Counts towards a batch's size in bytes.
    pub bytes: usize,
    /// Counts towards weighted limits, unless the job has its own `cost`.
    pub cost: u64,
}

#[derive(Debug, Clone)]
pub struct Attempt {
    /// The idempotency key: the same for every attempt at these rows, and unique otherwise.
    pub key: String,
    /// Whether an earlier attempt may have had its effect.
    pub is_resend: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Outcome,
    /// What the server reports as remaining of its tightest limit.
    pub remaining: Option<RemainingQuota>,
    pub tokens: Option<TokenUsage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RemainingQuota {
    pub request_count: u64,
    pub resets_in: Duration,
}

/// Outputs are valid JSON on one line.
#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// Every row of the request succeeded, with this output.
    Landed(Bytes),
    /// An outcome for each row, in the order of the requests. These failures are not retried.
    Each(Vec<Result<Bytes, Failure>>),
    /// No effect. Every request in the rate group waits, for this long if the server gave a delay.
    Throttled(Option<Duration>),
    Failed(Failure),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub detail: ErrorDetail,
    pub retry: bool,
    /// The minimum delay before a retry.
    pub wait: Option<Duration>,
    /// Whether an outage would cause this failure: a connection error, a timeout, or a server's internal error.
    pub is_service_error: bool,
}

impl Failure {
    /// The failure is a service error, and is retried, if `cause` may be transient.
    pub fn new(cause: Cause, kind: impl Into<String>, message: impl Into<String>) -> Self {
        let retry = !matches!(cause, Cause::Rejected | Cause::Denied);
        Self { cause, detail: ErrorDetail::new(kind, message), retry, wait: None, is_service_error: retry }
    }

    pub fn with_output(mut self, output: Bytes) -> Self {
        self.detail.output = Some(output);
        self
    }

    /// A failure that a retry cannot fix is no service error.
    pub fn with_retry(self, retry: bool) -> Self {
        Self { retry, is_service_error: self.is_service_error && retry, ..self }
    }

    pub(crate) fn may_indicate_outage(&self) -> bool {
        self.is_service_error && !matches!(self.cause, Cause::Rejected | Cause::Denied)
    }
}

impl From<Outcome> for Reply {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, remaining: None, tokens: None }
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        Outcome::Failed(failure).into()
    }
}

impl From<Result<Bytes, Failure>> for Reply {
    fn from(result: Result<Bytes, Failure>) -> Self {
        result.map_or_else(Outcome::Failed, Outcome::Landed).into()
    }
}

/// The output of a `reconcile` lookup.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LookupResult {
    /// The request in doubt had its effect. This is the output that later steps see.
    Applied(Box<serde_json::value::RawValue>),
    NotApplied,
}

impl From<LookupResult> for Outcome {
    fn from(result: LookupResult) -> Self {
        Self::Landed(serde_json::to_vec(&result).expect("a lookup result serializes").into())
    }
}

/// The result of a step with no effect.
pub enum Computed {
    Pass,
    Skip,
    Output(Bytes),
}

pub(crate) type ComputeFn = dyn Fn(&Scope) -> Result<Computed, String> + Send + Sync;

/// A compiled step, with or without an effect.
pub struct Action(pub(crate) ActionKind);

pub(crate) enum ActionKind {
    Compute(Box<ComputeFn>),
    Send(Box<dyn DynStep>),
}

impl Action {
    pub fn send(step: impl Step) -> Self {
        Self(ActionKind::Send(Box::new(step)))
    }

    pub fn compute(compute: impl Fn(&Scope) -> Result<Computed, String> + Send + Sync + 'static) -> Self {
        Self(ActionKind::Compute(Box::new(compute)))
    }
}

pub(crate) type DynRequest = Box<dyn Any + Send + Sync>;

/// [`Step`] with its request type erased, so that a plan can hold steps of different types.
#[async_trait]
pub(crate) trait DynStep: Send + Sync {
    fn get_profile(&self) -> Profile;
    fn prepare_request(&self, scope: &Scope) -> Result<(DynRequest, Weight), String>;
    fn render_row_destination(&self, scope: &Scope) -> Result<String, String>;
    fn describe_request(&self, request: &DynRequest) -> String;
    fn compute_request_hash(&self, request: &DynRequest) -> u64;
    async fn send_requests(&self, requests: &[DynRequest], attempt: &Attempt) -> Reply;
}

fn downcast_request<S: Step>(request: &DynRequest) -> &S::Request {
    request.downcast_ref().expect("a step receives only its own requests")
}

#[async_trait]
impl<S: Step> DynStep for S {
    fn get_profile(&self) -> Profile {
        self.profile()
    }

    fn prepare_request(&self, scope: &Scope) -> Result<(DynRequest, Weight), String> {
        let request = self.prepare(scope)?;
        let weight = self.weigh(&request);
        Ok((Box::new(request), weight))
    }

    fn render_row_destination(&self, scope: &Scope) -> Result<String, String> {
        self.render_destination(scope)
    }

    fn describe_request(&self, request: &DynRequest) -> String {
        self.describe(downcast_request::<S>(request))
    }

    fn compute_request_hash(&self, request: &DynRequest) -> u64 {
        let mut hasher = twox_hash::XxHash64::default();
        self.hash_request(downcast_request::<S>(request), &mut hasher);
        hasher.finish()
    }

    async fn send_requests(&self, requests: &[DynRequest], attempt: &Attempt) -> Reply {
        let requests: smallvec::SmallVec<&S::Request, 1> = requests.iter().map(downcast_request::<S>).collect();
        self.send(&requests, attempt).await
    }
}
