//! An open input file, and the size limits that every format applies to it.

use paceline_engine::{Error, Result};
use paceline_job::{Problem, spec};
use serde::de::DeserializeOwned;

use crate::content::Content;

/// The maximum size of one row.
pub const MAX_ROW_BYTES: usize = 16 << 20;
/// The rows of any input may total this many bytes, plus `MAX_EXPANSION` times the size of the file.
pub const UNLIMITED_BYTES: u64 = 64 << 20;
const MAX_EXPANSION: u64 = 1000;

/// An input file with the settings for reading it.
pub struct Input {
    pub name: String,
    pub content: Content,
    pub settings: spec::Input,
    /// The columns that the job uses.
    pub required_columns: Vec<String>,
    pub position: Option<String>,
}

impl Input {
    /// The position at which an earlier read stopped.
    pub fn parse_position<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let position = self.position.as_deref().map(serde_json::from_str).transpose();
        position.map_err(|_| self.create_error("was partly read with other [input] settings", "run the job again"))
    }

    pub fn create_error(&self, message: impl std::fmt::Display, help: impl Into<String>) -> Error {
        Problem::new(format!("{} {message}", self.name)).help(help).into()
    }

    /// `location` is, for example, "line 7".
    pub fn create_error_at(&self, location: impl std::fmt::Display, problem: Problem) -> Error {
        let mut problem = problem;
        problem.message = format!("{}, {location}: {}", self.name, problem.message);
        problem.into()
    }

    pub fn get_max_expanded_size(&self) -> u64 {
        UNLIMITED_BYTES + self.content.get_size() * MAX_EXPANSION
    }

    pub fn create_expansion_problem(&self) -> Problem {
        let limit = format!("{} MiB plus {MAX_EXPANSION} times its size", UNLIMITED_BYTES >> 20);
        Problem::new(format!("{} expands to more than {limit}, which is the limit", self.name))
            .help("export it as uncompressed CSV or JSON Lines")
    }

    pub fn create_corrupt_error(&self, reason: impl std::fmt::Display) -> Error {
        self.create_error(format_args!("is damaged or cut short: {reason}"), "export or copy it again")
    }
}

pub fn create_row_size_problem() -> Problem {
    Problem::new(format!("this row is larger than {} MiB, which is the limit", MAX_ROW_BYTES >> 20))
}
