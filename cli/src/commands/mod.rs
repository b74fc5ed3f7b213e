//! One module for each subcommand, with its arguments. Each entry point returns the exit code.

pub mod cancel;
pub mod check;
pub mod completions;
pub mod delete;
pub mod demo;
pub mod dev;
pub mod init;
pub mod list;
pub mod login;
pub mod pause;
pub mod push;
pub mod results;
pub mod resume;
pub mod retry;
pub mod run;
pub mod schema;
pub mod search;
pub mod settle;
pub mod status;
pub mod submit;
pub mod tune;
