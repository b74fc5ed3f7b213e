//! A job's name, which is part of storage keys and file paths.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use serde::Serialize;

use crate::Problem;

const MAX_NAME_BYTES: usize = 128;

/// Always exactly one path segment, so it cannot refer to anything outside the directory or key prefix it is joined to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct JobName(String);

impl FromStr for JobName {
    type Err = Problem;

    fn from_str(name: &str) -> Result<Self, Problem> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(['/', '\\', '\0']) || name.starts_with('.') {
            return Err(Problem::new(format!("`{}` cannot name a job", name.escape_debug()))
                .help(format!("use up to {MAX_NAME_BYTES} characters, no slash and no leading dot")));
        }
        Ok(Self(name.to_owned()))
    }
}

impl Default for JobName {
    fn default() -> Self {
        Self("job".to_owned())
    }
}

impl Deref for JobName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}
