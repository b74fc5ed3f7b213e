//! The channel from the parser thread to intake.

use paceline_engine::Result;
use paceline_engine::ports::{PortError, RowBatch};

pub type Sender = tokio::sync::mpsc::Sender<Result<RowBatch>>;

pub fn create_cancelled_error() -> PortError {
    PortError("the read was cancelled".into())
}
