//! The keyed state that a lane has produced but not yet written.

use std::collections::HashMap;

use bytes::Bytes;

use crate::model::RowContext;
use crate::storage::keyed_state::KeyedStateUpdate;

#[derive(Default)]
pub(super) struct KeyedStateCache {
    unwritten: HashMap<String, (u64, Bytes)>,
}

impl KeyedStateCache {
    pub fn find_unwritten_state(&self, key: &str) -> Option<RowContext> {
        let (version, outputs) = self.unwritten.get(key)?.clone();
        Some(RowContext::KeyedState { key: key.to_owned(), version, outputs })
    }

    pub fn insert_update(&mut self, KeyedStateUpdate { key, version, outputs }: KeyedStateUpdate) {
        self.unwritten.insert(key, (version, outputs));
    }

    pub fn evict_written_keys(&mut self, written: Vec<(String, u64)>) {
        for (key, version) in written {
            if self.unwritten.get(&key).is_some_and(|(latest_version, _)| *latest_version == version) {
                self.unwritten.remove(&key);
            }
        }
    }
}
