//! The source types. The PostgreSQL source is in the steps crate, with its step.

mod http;
mod s3;

use paceline_engine::Kinds;
use paceline_steps::Services;

pub fn register(kinds: Kinds, services: &Services) -> Kinds {
    kinds
        .source("http", services.bind_services_to_builder(http::build))
        .source("s3", services.bind_services_to_builder(s3::build))
}
