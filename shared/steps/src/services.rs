//! The ports that step builders need.

use std::sync::Arc;

use paceline_engine::SavedFileRegistry;
use paceline_engine::ports::{ObjectStore, SecretStore};
use paceline_engine::step::Action;
use paceline_job::{Compiler, Problem, StepEntry};

#[derive(Clone)]
pub struct Services {
    pub objects: Arc<dyn ObjectStore>,
    pub secret_store: Arc<dyn SecretStore>,
    pub saved_files: Arc<SavedFileRegistry>,
}

type Build<S> = fn(S, &StepEntry, &mut Compiler<'_>, &Services) -> Result<Action, Problem>;

impl Services {
    pub fn bind_services_to_builder<S>(
        &self,
        build: Build<S>,
    ) -> impl Fn(S, &StepEntry, &mut Compiler<'_>) -> Result<Action, Problem> + use<S> {
        let services = self.clone();
        move |settings, entry, compiler| build(settings, entry, compiler, &services)
    }
}
