//! A state directory, and the ports that it provides.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use paceline_engine::ports::PortResult;
use paceline_engine::{Ports, Result, RunId};

use crate::blob_store::FileBlobStore;
use crate::disk::to_port_error;
use crate::disk_reserve::DiskReserve;
use crate::output_directory::PreservedFile;
use crate::queue::LocalQueue;
use crate::run_lock::RunLock;
use crate::secret_store::create_secret_store;
use crate::sqlite_schema;
use crate::sqlite_store::SqliteStore;
use crate::state_layout::{self, DATABASE, LOCKS, WRITE_COUNT};

pub struct StateDirectory {
    path: PathBuf,
    ports: Ports,
    blobs: Arc<FileBlobStore>,
    pub queue: Arc<LocalQueue>,
    pub reserve: Arc<DiskReserve>,
}

impl StateDirectory {
    /// Creates the directory and its database if they do not exist.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        state_layout::prepare_state_directory(&path).map_err(to_port_error(&path))?;
        let (queue, reserve) = (Arc::new(LocalQueue::default()), Arc::new(DiskReserve::default()));
        let blobs = Arc::new(FileBlobStore::new(path.clone(), reserve.clone()));
        let ports = Ports {
            store: Arc::new(SqliteStore::open(&path, reserve.clone())?),
            queue: queue.clone(),
            blobs: blobs.clone(),
            secret_store: create_secret_store(&path),
        };
        Ok(Self { path, ports, blobs, queue, reserve })
    }

    pub fn has_state(path: &Path) -> bool {
        path.join(DATABASE).exists() || path.join(WRITE_COUNT).exists() || state_layout::has_run_blobs(path)
    }

    /// Shrinks the database after a deletion.
    pub fn compact_database(&self) {
        // This fails while the disk is full or another process is busy, and then the space is reused instead.
        let _ = sqlite_schema::compact_database(&self.path);
    }

    pub fn get_ports(&self) -> Ports {
        self.ports.clone()
    }

    pub fn get_path(&self) -> &Path {
        &self.path
    }

    /// The `.gitignore` patterns that a user's own file in this directory lacks.
    pub fn find_missing_ignore_patterns(&self) -> Option<String> {
        let patterns = state_layout::STATE_ENTRIES.map(|name| format!("/{name}"));
        (!state_layout::is_ignored_by_git(&self.path)).then(|| patterns.join(" "))
    }

    /// The edited outputs that were kept instead of being replaced or deleted, since the last call.
    pub fn take_preserved_files(&self) -> Vec<PreservedFile> {
        self.blobs.take_preserved_files()
    }

    /// `None` if another process holds the lock.
    pub fn try_lock_run(&self, run_id: RunId) -> PortResult<Option<RunLock>> {
        let path = build_lock_path(&self.path, run_id);
        RunLock::try_acquire(&path).map_err(to_port_error(&path))
    }

    pub fn is_run_locked(&self, run_id: RunId) -> bool {
        RunLock::is_held(&build_lock_path(&self.path, run_id))
    }

    /// Tells whether no process is executing a run.
    pub fn create_abandonment_probe(&self) -> impl Fn(RunId) -> bool + use<> {
        let state_path = self.path.clone();
        move |run_id| !RunLock::is_held(&build_lock_path(&state_path, run_id))
    }

    /// Removes the lock files that killed processes left.
    pub fn remove_stale_locks(&self) {
        for entry in fs::read_dir(self.path.join(LOCKS)).into_iter().flatten().flatten() {
            let run_id = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if let Some(run_id) = run_id.filter(|run_id| !self.is_run_locked(*run_id)) {
                drop(self.try_lock_run(run_id));
            }
        }
    }
}

fn build_lock_path(state_path: &Path, run_id: RunId) -> PathBuf {
    state_path.join(LOCKS).join(&*run_id)
}
