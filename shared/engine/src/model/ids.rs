//! Identifiers of runs, chains, rows and step tasks.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use paceline_job::Problem;
use serde::{Deserialize, Serialize};

/// Twelve lowercase hexadecimal digits, so it is always safe as a path segment or in a storage key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RunId([u8; 12]);

impl RunId {
    pub(crate) fn from_random(random: u64) -> Self {
        format!("{:012x}", random >> 16).parse().expect("48 bits are twelve hexadecimal digits")
    }
}

impl FromStr for RunId {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let digits = <[u8; 12]>::try_from(text.as_bytes()).ok();
        let digits = digits.filter(|digits| digits.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')));
        digits.map(Self).ok_or_else(|| Problem::new(format!("`{}` is not a run id", text.escape_debug())))
    }
}

impl TryFrom<String> for RunId {
    type Error = Problem;

    fn try_from(text: String) -> Result<Self, Problem> {
        text.parse()
    }
}

impl From<RunId> for String {
    fn from(id: RunId) -> String {
        id.to_string()
    }
}

impl Deref for RunId {
    type Target = str;

    fn deref(&self) -> &str {
        str::from_utf8(&self.0).expect("hexadecimal digits are ASCII")
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self)
    }
}

impl fmt::Debug for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self)
    }
}

/// A queue, and the function that consumes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Intake,
    Worker,
    Aggregator,
}

impl Stage {
    pub const ALL: [Stage; 3] = [Stage::Intake, Stage::Worker, Stage::Aggregator];

    pub fn get_name(self) -> &'static str {
        match self {
            Stage::Intake => "intake",
            Stage::Worker => "worker",
            Stage::Aggregator => "aggregator",
        }
    }
}

/// One of a run's chains: a sequence of invocations that own one piece of state.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ChainId {
    Intake,
    Matcher,
    Lane {
        #[serde(rename = "pass")]
        rerun_index: u32,
        #[serde(rename = "lane")]
        lane_index: u16,
    },
    Aggregator {
        #[serde(rename = "pass")]
        rerun_index: u32,
    },
    #[serde(rename = "done")]
    DoneHooks {
        #[serde(rename = "pass")]
        rerun_index: u32,
    },
    /// The halted steps, for the halt that follows `resume_count` resumes.
    #[serde(rename = "halted")]
    HaltHooks {
        #[serde(rename = "resumes")]
        resume_count: u32,
    },
}

impl ChainId {
    pub fn get_stage(self) -> Stage {
        match self {
            ChainId::Intake | ChainId::Matcher => Stage::Intake,
            ChainId::Lane { .. } => Stage::Worker,
            ChainId::Aggregator { .. } | ChainId::DoneHooks { .. } | ChainId::HaltHooks { .. } => Stage::Aggregator,
        }
    }
}

/// This spelling is part of storage keys.
impl fmt::Display for ChainId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ChainId::Intake => write!(formatter, "intake"),
            ChainId::Matcher => write!(formatter, "matcher"),
            ChainId::Lane { rerun_index, lane_index } => write!(formatter, "lane-{rerun_index}-{lane_index}"),
            ChainId::Aggregator { rerun_index } => write!(formatter, "aggregator-{rerun_index}"),
            ChainId::DoneHooks { rerun_index } => write!(formatter, "done-{rerun_index}"),
            ChainId::HaltHooks { resume_count } => write!(formatter, "halted-{resume_count}"),
        }
    }
}

/// Identifies one lease on a chain. `epoch` is higher than that of every earlier lease.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FencingToken {
    pub run_id: RunId,
    pub chain: ChainId,
    pub epoch: u64,
}

/// An input row, or one execution of the progress, halted or done steps. Hooks sort after all input rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct RowId(u64);

impl RowId {
    const HOOK_FLAG: u64 = 1 << 62;

    pub fn from_input_index(index: u64) -> Self {
        Self(index)
    }

    pub fn from_hook_number(number: u64) -> Self {
        Self(Self::HOOK_FLAG + number)
    }

    /// The row's zero-based index in the input, or `None` for a hook.
    pub fn get_input_index(self) -> Option<u64> {
        (self.0 < Self::HOOK_FLAG).then_some(self.0)
    }

    /// The one-based number that users see, or `None` for a hook.
    pub fn get_row_number(self) -> Option<u64> {
        self.get_input_index().map(|index| index + 1)
    }

    pub fn get_hook_number(self) -> Option<u64> {
        self.0.checked_sub(Self::HOOK_FLAG)
    }

    pub fn is_hook(self) -> bool {
        self.0 >= Self::HOOK_FLAG
    }
}

/// A row at its current step, or one element of that step's `for_each`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TaskId {
    pub row_id: RowId,
    pub element_index: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_id_rejects_anything_but_twelve_hex_digits() {
        assert_eq!(&*"0123456789ab".parse::<RunId>().unwrap(), "0123456789ab");
        for text in ["", "..", "../../../../", "0123456789AB", "0123456789abc", "012345/789ab"] {
            assert!(text.parse::<RunId>().is_err(), "{text}");
        }
    }
}
