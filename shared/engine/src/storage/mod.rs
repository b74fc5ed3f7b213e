//! How each kind of state is encoded, keyed, written and read.

mod bounded_writer;
mod client;
pub(crate) mod codec;
pub(crate) mod handoff;
pub(crate) mod keyed_state;
pub(crate) mod keys;
mod records;
mod response_blobs;
mod result_pages;
mod run_index;
mod saved_files;
mod segments;
mod sorted_files;
mod takeovers;
pub(crate) mod v1;
pub(crate) mod wal;

pub(crate) use bounded_writer::BoundedWriter;
pub(crate) use client::{MAX_PARALLEL_CALLS, Storage, retry_port_call};
pub(crate) use records::{ChainEntry, compute_job_digest};
pub(crate) use response_blobs::ResponseBlobs;
pub(crate) use result_pages::{PageKind, ResultReader, ResultRow, write_result_pages};
pub(crate) use run_index::RunIndexEntry;
pub use saved_files::{FileClaim, FileWriter, SavedFileRegistry};
pub(crate) use segments::{RowIds, SegmentReader, encode_lane_groups};
pub(crate) use sorted_files::{SortedFile, find_next_sorted_key, read_sorted_range};
pub(crate) use takeovers::{Takeovers, load_takeovers, write_takeovers};
