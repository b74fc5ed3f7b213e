//! The traits that backends implement.

mod backend;
mod commands;
mod environment;
mod input;

pub use backend::{
    BlobMetadata, BlobStore, CredentialLock, Item, Key, KeyValueStore, MAX_DELAY, Page, Part, PortResult, Ports,
    PutOutcome, Queue, SecretStore,
};
pub use commands::{CommandFormatter, OperatorCommand};
pub(crate) use environment::Environment;
pub use environment::{Clock, SystemClock};
pub use input::{
    InputReader, ObjectMetadata, ObjectStore, OmittedRows, ReadRequest, RowBatch, SEGMENT_BYTES, SEGMENT_ROWS,
};

pub use crate::model::{BlobKey, Object, PortError};
