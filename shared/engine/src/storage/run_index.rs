//! Maps an identity, such as a job with an input's content, to a run. Contenders update it by compare-and-swap.

use super::client::Storage;
use super::{codec, keys};
use crate::model::{Result, RunId, RunRecord};
use crate::ports::Key;

pub(crate) struct RunIndexEntry {
    key: Key,
    pub run_id: Option<RunId>,
    version: u64,
}

impl RunIndexEntry {
    pub async fn load_entry(storage: &Storage, identity: &[&str]) -> Result<Self> {
        let key = keys::build_run_index_key(identity);
        let (run_id, version) = storage.get_value(&key).await?.unzip();
        Ok(Self { key, run_id, version: version.unwrap_or(0) })
    }

    pub async fn find_run(&self, storage: &Storage) -> Result<Option<RunRecord>> {
        match self.run_id {
            Some(run_id) => storage.find_run(run_id).await,
            None => Ok(None),
        }
    }

    /// Returns false if another writer has changed the entry since it was loaded.
    pub async fn assign_run(&self, storage: &Storage, run_id: RunId) -> Result<bool> {
        storage.compare_and_swap(&self.key, self.version, codec::encode_value(&run_id)).await
    }

    /// Assigns `identity` to `run_id`, unless its present owner satisfies `keeps_identity`. Returns that owner.
    pub async fn claim_identity_or_get_owner(
        storage: &Storage,
        identity: &[&str],
        run_id: RunId,
        keeps_identity: impl Fn(&RunRecord) -> bool,
    ) -> Result<Option<RunId>> {
        loop {
            let entry = Self::load_entry(storage, identity).await?;
            if entry.run_id == Some(run_id) {
                return Ok(None);
            }
            match entry.find_run(storage).await?.filter(&keeps_identity) {
                Some(owner) => return Ok(Some(owner.id)),
                None if entry.assign_run(storage, run_id).await? => return Ok(None),
                None => {}
            }
        }
    }
}
