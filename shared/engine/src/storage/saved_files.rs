//! Records the files that steps have saved, so that a step replaces only a file that Paceline wrote.

use serde::{Deserialize, Serialize};

use super::client::Storage;
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::Result;
use crate::ports::Ports;

/// The step task that saves a file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FileWriter {
    pub run_id: String,
    /// Such as "row 3 at step fetch".
    pub label: String,
    /// Distinguishes the elements of a `for_each`.
    pub item_hash: String,
}

#[derive(Default, Serialize, Deserialize)]
struct SavedFileRecord {
    writer: FileWriter,
    content_hashes: Vec<String>,
}

impl Stored for SavedFileRecord {
    type V1 = v1::Absent;
}

pub enum FileClaim {
    /// The file is Paceline's if its content has one of these hashes.
    Granted { content_hashes: Vec<String> },
    /// Another task of the same run saves to this location.
    Conflict { label: String },
}

pub struct SavedFileRegistry(Storage);

impl SavedFileRegistry {
    pub fn new(ports: &Ports) -> Self {
        Self(Storage::new(ports))
    }

    /// Whether `location`, a canonical path or an S3 URL, is part of Paceline's own state.
    pub fn is_reserved_location(&self, location: &str) -> bool {
        self.0.blobs.is_reserved_location(location)
    }

    /// Reserves `location` for `writer`, and replaces the recorded hashes if `new_hashes` is given.
    pub async fn claim_file(
        &self,
        location: &str,
        writer: &FileWriter,
        new_hashes: Option<&[String]>,
    ) -> Result<FileClaim> {
        let key = keys::build_saved_file_key(location);
        loop {
            let (record, version) = self.0.get_value::<SavedFileRecord>(&key).await?.unwrap_or_default();
            if record.writer.run_id == writer.run_id && record.writer != *writer {
                return Ok(FileClaim::Conflict { label: record.writer.label });
            }
            let content_hashes = new_hashes.map_or(record.content_hashes, <[String]>::to_vec);
            let record = SavedFileRecord { writer: writer.clone(), content_hashes };
            if self.0.compare_and_swap(&key, version, codec::encode_value(&record)).await? {
                return Ok(FileClaim::Granted { content_hashes: record.content_hashes });
            }
        }
    }
}
