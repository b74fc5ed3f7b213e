//! File operations that survive a power failure.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use paceline_engine::ports::PortError;

pub(crate) fn to_port_error(path: &Path) -> impl FnOnce(io::Error) -> PortError {
    move |error| PortError(format!("{}: {error}", path.display()))
}

/// Creates the missing ancestors of `path`, accessible only to their owner.
pub(crate) fn create_parents(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|parent| !parent.is_empty() && !parent.is_dir()) else { return Ok(()) };
    create_parents(parent)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
    sync_parent(parent)
}

/// Makes the directory entry of `path` durable.
pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new(".")))?.sync_all()
}

/// Only the file's owner can read it.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    create_parents(path)?;
    let mut file = AtomicWriteFile::options().mode(0o600).open(path)?;
    file.write_all(bytes)?;
    file.commit()
}

/// Converts a `NotFound` error to `None`.
pub(crate) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
