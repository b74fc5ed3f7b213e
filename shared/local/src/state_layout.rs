//! The entries of a state directory, and their privacy. The directory may also hold a user's own files.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use paceline_engine::RunId;

use crate::disk::sync_parent;

pub(crate) const DATABASE: &str = "state.db";
pub(crate) const WRITE_COUNT: &str = "state.db-count";
pub(crate) const LOCKS: &str = "locks";
pub(crate) const CREDENTIALS: &str = "credentials";
pub(crate) const STATE_ENTRIES: [&str; 10] = [
    DATABASE,
    "state.db-wal",
    "state.db-shm",
    "state.db-journal",
    WRITE_COUNT,
    "runs",
    "memory",
    LOCKS,
    CREDENTIALS,
    "demo",
];
const IGNORE_ALL: &str = "*\n";
const GITIGNORE: &str = ".gitignore";

/// Rows and results are personal data, so they are private to their owner and ignored by git.
///
/// A directory that holds a user's files keeps its permissions, and only Paceline's entries are ignored.
pub(crate) fn prepare_state_directory(directory: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    if directory.join(GITIGNORE).exists() {
        return Ok(());
    }
    let is_state_entry =
        |entry: fs::DirEntry| STATE_ENTRIES.iter().chain([&GITIGNORE]).any(|name| entry.file_name() == *name);
    let patterns = if fs::read_dir(directory)?.flatten().all(is_state_entry) {
        // This fails for another user's directory, in which each entry is still private.
        let _ = fs::set_permissions(directory, Permissions::from_mode(0o700));
        IGNORE_ALL.to_owned()
    } else {
        STATE_ENTRIES.iter().chain([&GITIGNORE]).map(|name| format!("/{name}\n")).collect()
    };
    match File::create_new(directory.join(GITIGNORE)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        file => file?.write_all(patterns.as_bytes()).and_then(|()| sync_parent(directory)),
    }
}

/// Whether the directory held no user's file when the state was created.
pub(crate) fn is_dedicated_directory(directory: &Path) -> bool {
    fs::read_to_string(directory.join(GITIGNORE)).is_ok_and(|patterns| patterns == IGNORE_ALL)
}

/// False if the directory has a user's `.gitignore` that does not cover the database.
pub(crate) fn is_ignored_by_git(directory: &Path) -> bool {
    let patterns = fs::read_to_string(directory.join(GITIGNORE)).unwrap_or_default();
    patterns.lines().any(|pattern| pattern.trim() == "*" || pattern.contains(DATABASE))
}

/// Whether any run has stored rows, which it does only after the database has its record.
pub(crate) fn has_run_blobs(directory: &Path) -> bool {
    let is_run_with_rows = |run: fs::DirEntry| {
        run.file_name().to_string_lossy().parse::<RunId>().is_ok() && run.path().join("segments").is_dir()
    };
    fs::read_dir(directory.join("runs")).into_iter().flatten().flatten().any(is_run_with_rows)
}
