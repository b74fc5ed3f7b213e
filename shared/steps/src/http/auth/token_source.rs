//! One token for all requests with the same `auth`, renewed before it expires or after a rejection.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use paceline_engine::step::Failure;

use super::google::ServiceAccount;
use super::oauth::OAuthClient;
use super::session::SessionLogin;
use super::token::Token;
use super::token_endpoint::TokenEndpoint;

static SOURCES: Mutex<Vec<Weak<TokenSource>>> = Mutex::new(Vec::new());

pub enum Issuer {
    OAuth(Box<OAuthClient>),
    Google(Box<ServiceAccount>),
    Session(Box<SessionLogin>),
}

pub struct TokenSource {
    /// Equal for sources whose tokens are interchangeable.
    identity: String,
    pub(super) issuer: Issuer,
    pub(super) endpoint: TokenEndpoint,
    state: tokio::sync::Mutex<TokenState>,
}

#[derive(Default)]
struct TokenState {
    token: Option<Arc<Token>>,
    /// The last renewal failure, which is also returned to the requests that were waiting for that renewal.
    failure: Option<(Instant, Failure)>,
}

impl TokenSource {
    /// Steps of one job with the same credentials share a source, since one's renewal may revoke another's tokens.
    pub(super) fn get_or_create(
        issuer: Issuer,
        client_certificate_hash: Option<&str>,
        endpoint: TokenEndpoint,
    ) -> Arc<Self> {
        let identity = match &issuer {
            Issuer::OAuth(client) => format!("{:?}", client.grant),
            Issuer::Google(account) => account.get_identity(),
            Issuer::Session(login) => login.get_identity(),
        } + client_certificate_hash.unwrap_or_default();
        let mut sources = SOURCES.lock().expect("the lock is not poisoned");
        sources.retain(|source| source.strong_count() > 0);
        let is_same = |source: &Arc<Self>| {
            Arc::ptr_eq(&source.endpoint.secrets, &endpoint.secrets) && source.identity == identity
        };
        sources.iter().filter_map(Weak::upgrade).find(is_same).unwrap_or_else(|| {
            let source = Arc::new(Self { identity, issuer, endpoint, state: Default::default() });
            sources.push(Arc::downgrade(&source));
            source
        })
    }

    /// The sources of every compiled job that is still in memory.
    pub(super) fn list_sources() -> Vec<Arc<Self>> {
        SOURCES.lock().expect("the lock is not poisoned").iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) async fn get_token(&self) -> Result<Arc<Token>, Failure> {
        let requested_at = Instant::now();
        let mut state = self.state.lock().await;
        if let Some(token) = state.token.as_ref().filter(|token| token.is_valid_at(requested_at)) {
            return Ok(token.clone());
        }
        if let Some((_, failure)) = state.failure.as_ref().filter(|(at, _)| *at >= requested_at) {
            return Err(failure.clone());
        }
        match Box::pin(self.fetch_token(state.token.as_deref())).await {
            Ok(token) => Ok(state.token.insert(Arc::new(token)).clone()),
            Err(failure) => Err(state.failure.insert((Instant::now(), failure)).1.clone()),
        }
    }

    async fn fetch_token(&self, previous: Option<&Token>) -> Result<Token, Failure> {
        let endpoint = &self.endpoint;
        let response = match &self.issuer {
            Issuer::OAuth(client) => client.fetch_token(endpoint).await?,
            Issuer::Google(account) => endpoint.apply_timeout(account.fetch_token(endpoint)).await?,
            Issuer::Session(login) => {
                return Ok(Token::new(endpoint.apply_timeout(login.log_in(endpoint)).await?, None, true, previous));
            }
        };
        Ok(Token::new(endpoint.create_bearer_proof(&response.access_token)?, response.renew_after, false, previous))
    }
}
