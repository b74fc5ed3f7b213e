//! The ports on a laptop: SQLite and files, both durable through a power failure, and an in-process queue.

mod blob_store;
mod disk;
mod disk_reserve;
mod output_directory;
mod queue;
mod run_lock;
mod secret_store;
mod sqlite_integrity;
mod sqlite_schema;
mod sqlite_store;
mod state_directory;
mod state_layout;

pub use disk_reserve::DiskReserve;
pub use output_directory::{OutputDirectory, PreservedFile, StagedOutput};
pub use queue::LocalQueue;
pub use run_lock::RunLock;
pub use secret_store::create_secret_store;
pub use state_directory::StateDirectory;
