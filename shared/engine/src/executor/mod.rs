//! One rate-limited attempt and the decision to retry it, for intake and the worker alike.

mod attempt;
mod permit_wait;

pub(crate) use attempt::{AttemptResult, FailureDecision, StepExecutor};
pub(crate) use permit_wait::PermitNeed;
