//! Files that steps read and write by name, in a directory or a bucket.

mod root;
mod save;

pub use root::{FileRef, Root};
pub use save::{SaveError, SaveTarget, StagedFile};
