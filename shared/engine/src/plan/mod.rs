//! Compiles a job into a plan, and evaluates its steps.

mod compiled_step;
mod compiler;
mod effect_step;
mod fingerprint;
mod keyed_state;
mod kinds;
mod masking;
mod output_schema;
mod rate_groups;

pub(crate) use compiled_step::{CompiledStep, StepEvaluation};
pub use compiler::Plan;
pub(crate) use compiler::{LaneResources, compile_plan};
pub(crate) use effect_step::EffectStep;
pub(crate) use fingerprint::{RowEvaluator, compute_fingerprints};
pub(crate) use keyed_state::compute_keyed_state_update;
pub use kinds::Kinds;
pub(crate) use masking::sanitize_error;
pub(crate) use output_schema::{AggregateKind, OutputSchema};
