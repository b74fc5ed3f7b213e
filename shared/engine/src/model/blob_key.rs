//! The names of blobs, and values that may be stored in one.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use bytes::Bytes;
use paceline_job::Problem;
use serde::{Deserialize, Serialize};

/// A relative path with no empty or dot-prefixed segment, so it cannot leave the state directory or a key prefix.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BlobKey(String);

impl TryFrom<String> for BlobKey {
    type Error = Problem;

    fn try_from(key: String) -> Result<Self, Problem> {
        let is_valid =
            |segment: &str| !segment.is_empty() && !segment.starts_with('.') && !segment.contains(['\\', '\0']);
        match key.split('/').all(is_valid) {
            true => Ok(Self(key)),
            false => Err(Problem::new(format!("`{}` is not a valid blob key", key.escape_debug()))),
        }
    }
}

impl FromStr for BlobKey {
    type Err = Problem;

    fn from_str(key: &str) -> Result<Self, Problem> {
        key.to_owned().try_into()
    }
}

impl Deref for BlobKey {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for BlobKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// An encoded value inside an item, or the key of the blob that holds it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Payload {
    Inline(Bytes),
    Blob(BlobKey),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blob_key_cannot_leave_its_prefix() {
        assert!("runs/0123456789ab/out/results.csv".parse::<BlobKey>().is_ok());
        for key in ["", "/etc", "runs/", "runs//a", "memory/..", "memory/../..", "./a", "a\\..\\b", "a\0"] {
            assert!(key.parse::<BlobKey>().is_err(), "{key}");
        }
    }
}
