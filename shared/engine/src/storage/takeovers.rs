//! The unfinished rows of a run that later runs have taken over, and that it therefore must not send.

use std::collections::BTreeMap;

use super::client::Storage;
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::{Result, RowRef, RunId, RunRecord};

/// Each row's input index, and the row that continues it.
pub(crate) type Takeovers = BTreeMap<u64, RowRef>;

impl Stored for Takeovers {
    type V1 = v1::Absent;
}

/// They take effect once the run that they name has been matched.
pub(crate) async fn write_takeovers(
    storage: &Storage,
    run_id: RunId,
    segment_index: usize,
    takeovers: &Takeovers,
) -> Result<()> {
    let Some((_, successor)) = takeovers.first_key_value() else { return Ok(()) };
    // The key has the content's hash, so a replaced lease holder cannot overwrite anything.
    let encoded = codec::encode_value(takeovers);
    let key = keys::build_takeovers_key(run_id, segment_index, successor.run_id, keys::compute_short_hash([&encoded]));
    storage.put_blob(&key, encoded).await
}

pub(crate) async fn load_takeovers(storage: &Storage, run: &RunRecord, segment_index: usize) -> Result<Takeovers> {
    let mut takeovers = Takeovers::new();
    if run.history.successor_ids.is_empty() {
        return Ok(takeovers);
    }
    for key in storage.list_blobs(&keys::build_takeovers_prefix(run.id, segment_index)).await? {
        let mut written: Takeovers = storage.get_blob_value(&key).await?;
        let Some((_, successor)) = written.first_key_value() else { continue };
        if storage.find_run(successor.run_id).await?.is_some_and(|successor| successor.has_started_rows()) {
            takeovers.append(&mut written);
        }
    }
    Ok(takeovers)
}
