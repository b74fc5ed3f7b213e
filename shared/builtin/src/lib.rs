//! Assembles an engine with the built-in step types, sources and formats.

mod commands;

use std::sync::Arc;

pub use commands::CommandLine;
use paceline_aws::Aws;
use paceline_engine::{DescriptorLimit, Engine, Kinds, Ports, SavedFileRegistry};
use paceline_sources::FileReader;
use paceline_steps::Services;
use rustix::process::{Resource, getrlimit};

/// `register_kinds` may add custom step types.
pub fn create_engine(
    ports: Ports,
    aws: &Aws,
    command_line: CommandLine,
    register_kinds: impl FnOnce(Kinds) -> Kinds,
) -> Engine {
    let services = Services {
        objects: Arc::new(aws.clone()),
        secret_store: ports.secret_store.clone(),
        saved_files: Arc::new(SavedFileRegistry::new(&ports)),
    };
    let kinds = paceline_steps::register(Kinds::default(), &services);
    let kinds = paceline_sources::register(kinds, &services);
    let kinds = paceline_aws::register_steps(kinds, aws);
    Engine::new(ports, Arc::new(FileReader::new(services.objects)), register_kinds(kinds), Arc::new(command_line))
}

/// This process's limit on open files, if it has one.
pub fn get_descriptor_limit(is_shared_by_lanes: bool) -> Option<DescriptorLimit> {
    getrlimit(Resource::Nofile).current.map(|max_count| DescriptorLimit { max_count, is_shared_by_lanes })
}
