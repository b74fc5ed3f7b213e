//! The built-in step types, one module each.

mod batching;
mod email;
mod files;
mod filter;
pub mod http;
mod llm;
mod net;
mod postgres;
mod services;
mod set;
mod tls;

use paceline_engine::Kinds;

pub use self::services::Services;
pub use self::tls::TlsSettings;

pub fn register(kinds: Kinds, services: &Services) -> Kinds {
    kinds
        .compute_step("filter", filter::build)
        .compute_step("set", set::build)
        .step("http", services.bind_services_to_builder(http::build))
        .step("llm", services.bind_services_to_builder(llm::build))
        .step("postgres", postgres::build)
        .step("email", services.bind_services_to_builder(email::build))
        .lookup("http", services.bind_services_to_builder(http::lookup::build))
        .source("postgres", postgres::source::build)
}
