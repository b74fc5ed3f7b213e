//! The parts of a response that are stored or that the retry policy decides on.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// The server rejected the row, as it did any earlier attempt with the same request. Fails the row.
    Rejected,
    /// No effect, because of a service error. Fails the row once another request has succeeded.
    Unavailable,
    /// Nothing was sent. If the service has never answered, halts the run when the attempts are exhausted.
    Unreachable,
    /// No effect, and every other row would fail too. Halts the run.
    Denied,
    /// The effect may have happened.
    Unknown,
}

/// Why a row failed, as the results show it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ErrorDetail {
    /// The label under which similar errors are counted, such as "HTTP 422".
    pub kind: String,
    pub message: String,
    /// The server's response, as JSON.
    pub output: Option<Bytes>,
}

impl ErrorDetail {
    /// The request was in flight when its worker crashed.
    pub(crate) const CRASH_KIND: &str = "crash";
    pub(crate) const TEMPLATE_KIND: &str = "template";
    pub(crate) const BAD_ROW_KIND: &str = "bad row";
    /// Not sent, because that could repeat an effect.
    pub(crate) const HELD_KIND: &str = "held";
    pub(crate) const SUPERSEDED_KIND: &str = "superseded";

    pub fn new(kind: impl Into<String>, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into(), output: None }
    }

    pub(crate) fn from_template_error(message: String) -> Self {
        Self::new(Self::TEMPLATE_KIND, message)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenUsage {
    pub input: u64,
    pub output: u64,
}

impl TokenUsage {
    pub(crate) fn get_total(self) -> u64 {
        self.input + self.output
    }
}

impl std::ops::AddAssign for TokenUsage {
    fn add_assign(&mut self, other: Self) {
        self.input += other.input;
        self.output += other.output;
    }
}
