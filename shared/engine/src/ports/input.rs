//! Access to users' files and buckets.

use std::ops::{Range, RangeInclusive};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use paceline_job::{RowBuffer, spec};

use super::backend::{Page, PortResult};
use crate::model::{InputRef, Object, Result};

#[derive(Debug, Clone, PartialEq)]
pub struct ObjectMetadata {
    pub size: u64,
    pub etag: String,
    pub modified: jiff::Timestamp,
}

/// The user's own buckets, for inputs and for steps that transfer files.
#[async_trait]
pub trait ObjectStore: Send + Sync {
    async fn find_object(&self, bucket: &str, key: &str) -> PortResult<Option<Object>>;

    /// `None` if the object has been replaced or deleted. `range` must lie inside it and not be empty.
    async fn read_object_range(&self, object: &Object, range: Range<u64>) -> PortResult<Option<Bytes>>;

    async fn list_objects(&self, bucket: &str, prefix: &str, after: Option<&str>) -> PortResult<Page<ObjectMetadata>>;

    /// Streams `file` to the bucket, from its start.
    async fn upload_file(&self, bucket: &str, key: &str, file: std::fs::File) -> PortResult<()>;
}

pub const SEGMENT_ROWS: u32 = 8192;
pub const SEGMENT_BYTES: usize = 1 << 20;

/// The rows of one segment.
#[derive(Debug, Default, PartialEq)]
pub struct RowBatch {
    pub rows: RowBuffer,
    /// A table's header, or the keys that occur in this batch's JSON objects.
    pub columns: Vec<String>,
    pub is_table: bool,
    /// Whether every cell is text, as in a CSV file.
    pub is_text_only: bool,
    /// Whether `1.200` may mean 1200 in this file.
    pub ambiguous_decimal_separator: bool,
    /// Where reading resumes. `None` after the last batch.
    pub position: Option<String>,
    /// The rows that the reader left out since the previous batch. Blank rows and titles above the header are not rows.
    pub omitted_rows: Vec<OmittedRows>,
}

/// Consecutive input rows that were left out for one reason.
#[derive(Debug, Clone, PartialEq)]
pub struct OmittedRows {
    /// Such as "total row", "footer" or "hidden row".
    pub reason: String,
    /// Line or sheet row numbers, from 1.
    pub lines: RangeInclusive<u64>,
}

pub struct ReadRequest {
    pub input: InputRef,
    pub settings: spec::Input,
    /// The columns that the job uses, which help to find the header.
    pub required_columns: Vec<String>,
    pub position: Option<String>,
}

/// Parses files into rows. An invalid file gives a validation error.
pub trait InputReader: Send + Sync {
    fn read_batches(&self, request: ReadRequest) -> BoxStream<'static, Result<RowBatch>>;
}
