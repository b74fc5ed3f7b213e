//! Disk space that is released when a write finds none, so that the requests in flight can still be recorded.

use std::fs::File;
use std::path::Path;
use std::sync::Mutex;

use paceline_engine::ports::{PortError, PortResult};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use crate::disk::to_port_error;

const RESERVE_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct DiskReserve {
    /// An unlinked file.
    file: Mutex<Option<File>>,
    /// Cancelled once the disk is full.
    pub disk_full: CancellationToken,
}

impl DiskReserve {
    pub fn allocate_space(&self, directory: &Path) -> PortResult<()> {
        let file = tempfile::tempfile_in(directory).map_err(to_port_error(directory))?;
        // On any other error, the file system cannot preallocate, and the run works without a reserve.
        if let Err(Errno::NOSPC | Errno::DQUOT) =
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES)
        {
            return Err(PortError(format!("the disk that holds {} is full", directory.display())));
        }
        *self.file.lock().expect("the lock is not poisoned") = Some(file);
        Ok(())
    }

    pub(crate) fn release_space(&self) {
        self.file.lock().expect("the lock is not poisoned").take();
        self.disk_full.cancel();
    }
}
