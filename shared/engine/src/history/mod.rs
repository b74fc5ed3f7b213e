//! The matcher, which compares a run's rows with those of its job's earlier runs before any is sent.
//!
//! It indexes the earlier runs that are not in the job's index yet (`run_list`, `indexing`), and pairs the input's
//! rows with their entries (`join`). It stops those runs from sending (`fence`), copies the paired results (`inherit`),
//! and decides what each row still needs (`decide`). A run's workers do no index work.

mod decide;
mod fence;
mod identity;
mod index;
mod indexing;
mod inherit;
mod invocation;
mod join;
mod matcher;
mod memory_owner;
mod pairing;
mod prior_run;
mod run_list;
mod search;
mod translator;

pub(crate) use fence::cancel_if_matching_is_stalled;
pub(crate) use invocation::run_matcher;
pub(crate) use matcher::{AbandonmentProbe, HistorySource, MatcherState};
pub(crate) use search::search_run;
pub use search::{SearchHit, StepOutcome};
