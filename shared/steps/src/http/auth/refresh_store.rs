//! The tokens of a refresh token grant, which processes share through the secret store.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use paceline_engine::ports::{PortError, SecretStore};
use paceline_engine::step::{Cause, Failure};
use serde::{Deserialize, Serialize};

use super::token_endpoint::{TokenResponse, create_auth_failure};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Lets the default attempts outlast the lock of a worker that crashed.
const LOCK_RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct RefreshStore {
    store: Arc<dyn SecretStore>,
    refresh_token_name: String,
    access_token_name: String,
    created_at: SystemTime,
    state: Mutex<LocalState>,
}

#[derive(Default)]
struct LocalState {
    /// A rotated refresh token that the secret store has not accepted yet.
    unsaved_refresh_token: Option<String>,
    /// Identifies the access token that this process used last, and now needs to replace.
    last_issued_at: Option<SystemTime>,
}

#[derive(Serialize, Deserialize)]
struct SharedAccessToken {
    value: String,
    issued_at: SystemTime,
    renew_after: Option<Duration>,
}

impl RefreshStore {
    /// One refresh token belongs to `grant_identity`, and one access token to it together with `scope_identity`.
    pub fn new(store: Arc<dyn SecretStore>, grant_identity: &str, scope_identity: &str) -> Self {
        let hash = |text: &str| blake3::hash(text.as_bytes()).to_hex()[..32].to_owned();
        Self {
            store,
            refresh_token_name: format!("oauth-{}", hash(grant_identity)),
            access_token_name: format!("access-{}", hash(&format!("{grant_identity} {scope_identity}"))),
            created_at: SystemTime::now(),
            state: Mutex::default(),
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, LocalState> {
        self.state.lock().expect("the lock is not poisoned")
    }

    /// Runs `exchange` while no other process can. A server may revoke the grant if a refresh token is used twice.
    pub async fn run_exclusively<T>(
        &self,
        timeout: Duration,
        exchange: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(lock) = self.store.try_lock_credential(&self.refresh_token_name).await.map_err(convert_error)? {
                let result = exchange.await;
                lock.release().await;
                return result;
            }
            if Instant::now() >= deadline {
                let failure = create_auth_failure(Cause::Unreachable, "another process is using the refresh token");
                return Err(Failure { wait: Some(LOCK_RETRY_DELAY), ..failure });
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }

    /// The stored access token, if it is usable and is not the one that this process is replacing.
    pub async fn take_access_token(&self) -> Result<Option<TokenResponse>, Failure> {
        let stored = self.store.get_credential(&self.access_token_name).await.map_err(convert_error)?;
        let Some(token) = stored.and_then(|text| serde_json::from_str::<SharedAccessToken>(&text).ok()) else {
            return Ok(None);
        };
        let age = token.issued_at.elapsed().unwrap_or_default();
        let renew_after = token.renew_after.map(|renew_after| renew_after.saturating_sub(age));
        // A token with no stated lifetime may have expired if it predates this process.
        let is_usable = renew_after.map_or(token.issued_at >= self.created_at, |remaining| !remaining.is_zero());
        let is_new = self.lock_state().last_issued_at.replace(token.issued_at) != Some(token.issued_at);
        Ok((is_usable && is_new).then_some(TokenResponse {
            access_token: token.value,
            refresh_token: None,
            renew_after,
        }))
    }

    pub async fn load_refresh_token(&self) -> Result<Option<String>, Failure> {
        self.save_refresh_token().await?;
        self.store.get_credential(&self.refresh_token_name).await.map_err(convert_error)
    }

    pub async fn save_tokens(&self, response: &TokenResponse) -> Result<(), Failure> {
        let issued_at = SystemTime::now();
        *self.lock_state() =
            LocalState { unsaved_refresh_token: response.refresh_token.clone(), last_issued_at: Some(issued_at) };
        self.save_refresh_token().await?;
        let token =
            SharedAccessToken { value: response.access_token.clone(), issued_at, renew_after: response.renew_after };
        let text = serde_json::to_string(&token).expect("the time is after 1970");
        // If this fails, as for a token over the store's size limit, other processes refresh for themselves.
        let _optional = self.store.put_credential(&self.access_token_name, &text).await;
        Ok(())
    }

    async fn save_refresh_token(&self) -> Result<(), Failure> {
        let Some(token) = self.lock_state().unsaved_refresh_token.clone() else { return Ok(()) };
        self.store.put_credential(&self.refresh_token_name, &token).await.map_err(convert_error)?;
        self.lock_state().unsaved_refresh_token = None;
        Ok(())
    }
}

fn convert_error(error: PortError) -> Failure {
    create_auth_failure(Cause::Unreachable, &format!("the secret store failed: {error}"))
}
