//! The engine's ports on DynamoDB, SQS, S3 and Parameter Store, and the step that calls a Lambda function.

mod blob_store;
mod clients;
pub mod dev;
mod error;
mod lambda;
mod object_store;
mod queue;
mod s3;
mod secret_store;
mod stack;
mod table;
mod upload;

pub use clients::Aws;
pub use lambda::register_steps;
pub use stack::Stack;
pub use upload::Upload;
