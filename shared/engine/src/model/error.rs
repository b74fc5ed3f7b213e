//! The engine's errors.

use paceline_job::Problem;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A port call failed. If it was a write, it may still have been applied.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct PortError(pub String);

/// Grouped by what the caller should do next.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Fix the job, the input or the command. Nothing was sent.
    #[error("{}", .0.render())]
    Validation(#[from] Problem),
    /// Try again later. No committed state is lost.
    #[error(transparent)]
    Port(#[from] PortError),
    /// Stop: another invocation holds the lease.
    #[error("another worker has taken over this run")]
    Fenced,
    #[error("{0} was written by a newer version of Paceline; upgrade to open it")]
    NewerFormat(String),
    #[error(
        "{0} is missing or damaged, and nothing was sent from it. Restore it from a backup, and resume the run. \
         Output files that were already written are intact, and `results` can skip a damaged segment or page"
    )]
    Corrupt(String),
}
