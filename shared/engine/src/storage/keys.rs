//! The key of every item and blob. Keys are built only from validated names, numbers and digests.

use std::fmt;

use paceline_job::JobName;

use crate::model::{BlobKey, ChainId, FencingToken, RunId};
use crate::ports::Key;

pub const RUNS_PARTITION: &str = "runs";
/// The runs that the watchdog checks.
pub const ACTIVE_PARTITION: &str = "active";
pub const SCHEDULES_PARTITION: &str = "schedules";

pub fn build_key(partition: &str, sort: &str) -> Key {
    Key { partition: partition.to_owned(), sort: sort.to_owned() }
}

fn build_blob_key(key: fmt::Arguments<'_>) -> BlobKey {
    key.to_string().try_into().expect("every segment is a literal, a number or a validated name")
}

/// A fixed-length name for a list of strings. It also keeps their text out of the keys.
pub fn compute_digest(parts: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

pub fn compute_short_hash(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(part.as_ref());
    }
    u64::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

pub fn build_run_key(run_id: RunId) -> Key {
    build_key(RUNS_PARTITION, &run_id)
}

/// Each activation has its own entry, so a delayed delete of the previous entry cannot remove it.
pub fn build_active_key(run_id: RunId, activation_count: u32) -> Key {
    build_key(ACTIVE_PARTITION, &format!("{run_id}/{activation_count}"))
}

pub fn build_schedule_key(job_name: &JobName) -> Key {
    build_key(SCHEDULES_PARTITION, job_name)
}

pub fn build_run_index_key(identity: &[&str]) -> Key {
    build_key(&format!("pointer/{}", compute_digest(identity)), "run")
}

pub fn build_run_partition(run_id: RunId) -> String {
    format!("run/{run_id}")
}

pub fn build_job_key(run_id: RunId, job_digest: &str) -> Key {
    build_key(&build_run_partition(run_id), &format!("job/{job_digest}"))
}

pub fn build_chain_key(run_id: RunId, chain: ChainId) -> Key {
    build_key(&build_run_partition(run_id), &chain.to_string())
}

/// `chain` is a [`ChainId`], or the sort key of its record.
pub fn build_wal_partition(run_id: RunId, chain: impl fmt::Display) -> String {
    format!("log/{run_id}/{chain}")
}

pub fn build_limiter_key(rate_group: &str) -> Key {
    build_key(&format!("limit/{}", compute_digest(&[rate_group])), "usage")
}

pub fn build_saved_file_key(location: &str) -> Key {
    build_key(&format!("saved/{}", compute_digest(&[location])), "file")
}

/// Also the partition of the job's keyed state items.
pub fn build_keyed_state_prefix(job_name: &JobName) -> BlobKey {
    build_blob_key(format_args!("memory/{job_name}"))
}

pub fn build_keyed_state_key(job_name: &JobName, row_key: &str) -> Key {
    build_key(&build_keyed_state_prefix(job_name), &compute_digest(&[row_key]))
}

pub fn build_keyed_state_blob_key(job_name: &JobName, content_hash: blake3::Hash) -> BlobKey {
    build_blob_key(format_args!("memory/{job_name}/{content_hash}"))
}

pub fn build_memory_owner_key(job_name: &JobName) -> Key {
    build_key(&build_keyed_state_prefix(job_name), "owner")
}

/// `step_vars` are the values of the vars that the job's steps use.
pub fn build_job_index_key(job_name: &str, step_vars: &str) -> Key {
    build_key(&format!("index/{}", compute_digest(&[job_name, step_vars])), "files")
}

pub fn build_pushed_job_key(job_name: &JobName) -> BlobKey {
    build_blob_key(format_args!("jobs/{job_name}.toml"))
}

pub fn build_run_prefix(run_id: RunId) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}"))
}

/// The prefixes of all of a run's blobs except its outputs.
pub fn build_internal_prefixes(run_id: RunId) -> [BlobKey; 4] {
    ["segments", "pages", "responses", "spill"].map(|kind| build_blob_key(format_args!("runs/{run_id}/{kind}")))
}

pub fn build_segment_key(run_id: RunId, segment_index: usize, epoch: u64) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/segments/{segment_index:07}-{epoch}"))
}

pub fn build_lane_groups_key(segment_key: &BlobKey) -> BlobKey {
    build_blob_key(format_args!("{segment_key}.lanes"))
}

pub fn build_row_ids_key(segment_key: &BlobKey) -> BlobKey {
    build_blob_key(format_args!("{segment_key}.ids"))
}

/// The files that the matcher of `writer_id` stores with the run `owner_id`.
pub fn build_match_files_prefix(owner_id: RunId, writer_id: RunId) -> BlobKey {
    build_blob_key(format_args!("runs/{owner_id}/spill/match-{writer_id}"))
}

pub fn build_match_file_key(owner_id: RunId, token: FencingToken, kind: &'static str, serial: u64) -> BlobKey {
    build_blob_key(format_args!("{}/{kind}-{}-{serial}", build_match_files_prefix(owner_id, token.run_id), token.epoch))
}

/// The run with which a blob is stored.
pub fn parse_run_id(key: &BlobKey) -> Option<&str> {
    key.strip_prefix("runs/")?.split('/').next()
}

pub fn build_candidates_prefix(run_id: RunId) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/spill/candidates"))
}

pub fn build_candidate_pages_prefix(run_id: RunId, segment_index: usize) -> BlobKey {
    build_blob_key(format_args!("{}/{segment_index:07}", build_candidates_prefix(run_id)))
}

pub fn build_takeovers_prefix(run_id: RunId, segment_index: usize) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/spill/taken/{segment_index:07}"))
}

pub fn build_takeovers_key(run_id: RunId, segment_index: usize, successor_id: RunId, hash: u64) -> BlobKey {
    build_blob_key(format_args!("{}/{successor_id}-{hash:016x}", build_takeovers_prefix(run_id, segment_index)))
}

pub fn build_resolutions_key(run_id: RunId, blob_id: u64) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/spill/resolutions-{blob_id:016x}"))
}

pub fn build_response_key(run_id: RunId, blob_id: u64) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/responses/{blob_id:016x}"))
}

pub fn build_superseded_rows_key(run_id: RunId, rerun_index: u32, segment_index: usize) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/spill/superseded-{rerun_index}-{segment_index}"))
}

pub fn build_pages_prefix(run_id: RunId, segment_index: usize) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/pages/{segment_index:07}"))
}

/// The name ends with the range of the page's row indexes, so that a reader can skip it unread.
pub fn build_page_key(prefix: &BlobKey, token: FencingToken, serial: u64, rows: std::ops::Range<u64>) -> BlobKey {
    let FencingToken { chain, epoch, .. } = token;
    build_blob_key(format_args!("{prefix}/{chain}-{epoch}-{serial}_{}_{}", rows.start, rows.end))
}

pub const PACK_SUFFIX: &str = ".pack";

pub fn build_pack_key(page_key: &BlobKey) -> BlobKey {
    build_blob_key(format_args!("{page_key}{PACK_SUFFIX}"))
}

/// For a value too large for an item. No two leases share an epoch, so none overwrites another's blob.
pub fn build_spill_key(token: FencingToken, kind: &'static str, number: u64) -> BlobKey {
    let FencingToken { run_id, chain, epoch } = token;
    build_blob_key(format_args!("runs/{run_id}/spill/{chain}-{epoch}-{kind}-{number}"))
}

/// Not a spill key of its lease, because a later holder may still need it after a crash.
pub fn build_handoff_blob_key(sender: FencingToken, record_index: u64) -> BlobKey {
    let FencingToken { run_id, chain, epoch } = sender;
    build_blob_key(format_args!("runs/{run_id}/spill/handoff-{chain}-{epoch}-{record_index}"))
}

pub fn build_spill_prefix(run_id: RunId) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/spill"))
}

/// Whether `key` is the spill key of an earlier lease on the chain of `token`.
pub fn is_earlier_spill_key(key: &str, token: FencingToken) -> bool {
    let suffix = key.strip_prefix(&format!("{}/{}-", build_spill_prefix(token.run_id), token.chain));
    suffix.and_then(|suffix| suffix.split_once('-')?.0.parse().ok()).is_some_and(|epoch: u64| epoch < token.epoch)
}

pub fn build_outputs_prefix(run_id: RunId) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/out"))
}

pub fn build_output_key(run_id: RunId, file_name: &'static str) -> BlobKey {
    build_blob_key(format_args!("runs/{run_id}/out/{file_name}"))
}
