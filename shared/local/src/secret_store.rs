//! Secrets from environment variables, and stored credentials in private files.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use paceline_engine::ports::{BlobKey, CredentialLock, PortError, PortResult, SecretStore};

use crate::disk::{create_parents, ignore_not_found, to_port_error, write_atomically};
use crate::state_layout::{CREDENTIALS, prepare_state_directory};

struct LocalSecretStore {
    state_directory: PathBuf,
}

/// `state_directory` is created only when a credential is stored.
pub fn create_secret_store(state_directory: &Path) -> Arc<dyn SecretStore> {
    Arc::new(LocalSecretStore { state_directory: state_directory.to_owned() })
}

impl LocalSecretStore {
    fn build_credential_path(&self, name: &str) -> PortResult<PathBuf> {
        let key = BlobKey::try_from(format!("{CREDENTIALS}/{name}")).map_err(|problem| PortError(problem.message))?;
        Ok(self.state_directory.join(&*key))
    }
}

#[async_trait]
impl SecretStore for LocalSecretStore {
    async fn get_secret(&self, name: &str) -> PortResult<Option<String>> {
        Ok(std::env::var(name).ok())
    }

    fn get_secret_setup_hint(&self, name: &str) -> String {
        format!("set it in the environment: export {name}=...")
    }

    async fn get_credential(&self, name: &str) -> PortResult<Option<String>> {
        let path = self.build_credential_path(name)?;
        ignore_not_found(std::fs::read_to_string(&path)).map_err(to_port_error(&path))
    }

    async fn put_credential(&self, name: &str, value: &str) -> PortResult<()> {
        let path = self.build_credential_path(name)?;
        let result =
            prepare_state_directory(&self.state_directory).and_then(|()| write_atomically(&path, value.as_bytes()));
        result.map_err(to_port_error(&path))
    }

    async fn try_lock_credential(&self, name: &str) -> PortResult<Option<CredentialLock>> {
        // The credential's own file is replaced by each write, so it cannot carry the lock.
        let path = self.build_credential_path(name)?.with_added_extension("lock");
        let file = prepare_state_directory(&self.state_directory)
            .and_then(|()| create_parents(&path))
            .and_then(|()| File::options().append(true).create(true).open(&path))
            .map_err(to_port_error(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(CredentialLock::new(async move { drop(file) }))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(to_port_error(&path)(error)),
        }
    }
}
