//! The file lock of the one process that executes or deletes a run. The kernel releases it when that process exits.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::disk::create_parents;

pub struct RunLock {
    file: File,
    path: PathBuf,
}

impl RunLock {
    pub(crate) fn try_acquire(path: &Path) -> io::Result<Option<Self>> {
        create_parents(path)?;
        // `is_held` takes the lock for an instant, and must not be mistaken for a holder.
        for _ in 0..20 {
            let file = File::options().append(true).create(true).open(path)?;
            match file.try_lock() {
                // The previous holder may have unlinked this file before releasing it.
                Ok(()) if fs::metadata(path).ok().map(|linked| linked.ino()) == Some(file.metadata()?.ino()) => {
                    return Ok(Some(Self { file, path: path.to_owned() }));
                }
                Ok(()) | Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(None)
    }

    pub(crate) fn is_held(path: &Path) -> bool {
        File::open(path).is_ok_and(|file| file.try_lock_shared().is_err())
    }
}

impl Drop for RunLock {
    /// A lock file is always empty, so a file with content is not Paceline's.
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
