//! Writes output files so that a replaced lease holder cannot overwrite a later holder's.

use bytes::Bytes;
use futures::future::try_join_all;

use super::lease::Lease;
use crate::model::Result;
use crate::storage::{keys, retry_port_call};

/// Replaces each of `files`, given by name, only if it is unchanged since the lease was last verified.
pub(crate) async fn publish_outputs(lease: &Lease<'_>, files: Vec<(&'static str, Bytes)>) -> Result<()> {
    let blobs = &lease.storage.blobs;
    let mut pending: Vec<_> =
        files.into_iter().map(|(name, bytes)| (keys::build_output_key(lease.run.id, name), bytes)).collect();
    while !pending.is_empty() {
        let existing = try_join_all(pending.iter().map(|(key, _)| retry_port_call(|| blobs.find_blob(key)))).await?;
        lease.verify_ownership().await?;
        let replace = |index: usize| {
            let ((key, bytes), etag) = (&pending[index], existing[index].as_ref().map(|blob| &*blob.etag));
            retry_port_call(move || blobs.replace_blob(key, etag, bytes.clone()))
        };
        let mut was_replaced = try_join_all((0..pending.len()).map(replace)).await?.into_iter();
        pending.retain(|_| was_replaced.next() == Some(false));
    }
    Ok(())
}
