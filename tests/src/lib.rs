//! Helpers for the end-to-end tests.

mod api;
mod cli;
pub mod emulator;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use api::{MockApi, Request, Response};
pub use cli::{Output, Process, TestDirectory, get_executable_path, get_workspace_root};

/// Waits for a condition, and fails the test if it does not become true within two minutes.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A CSV with the columns `id` and `name`, and ids from 1.
pub fn create_numbered_csv(row_count: usize) -> String {
    (1..=row_count).fold("id,name\n".to_owned(), |csv, id| csv + &format!("{id},name {id}\n"))
}

/// The files at any depth under `directory`.
pub fn find_files(directory: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { find_files(&path) } else { vec![path] }).collect()
}
