//! OAuth 2 grants: client credentials, refresh token and authorization code.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use paceline_engine::ports::SecretStore;
use paceline_engine::step::{Cause, Failure};
use paceline_job::url_encode;
use url::Url;

use super::authorization::create_basic_header;
use super::refresh_store::RefreshStore;
use super::token_endpoint::{TokenEndpoint, TokenResponse, create_auth_failure};
use crate::http::response::HttpResponse;

pub type Params = Vec<(String, String)>;

#[derive(Debug)]
pub struct Grant {
    pub token_url: Url,
    pub client_id: String,
    pub client_secret: Option<String>,
    pub scope: String,
    pub token_params: Params,
    pub refresh_token: Option<String>,
    pub authorization: Option<Authorization>,
}

/// Where and how a person authorizes the client.
#[derive(Debug)]
pub struct Authorization {
    pub url: Url,
    pub params: Params,
    pub redirect_url: Url,
}

pub struct OAuthClient {
    pub grant: Grant,
    /// `None` for the client credentials grant.
    refresh_store: Option<RefreshStore>,
    /// The server requires the client credentials in the form body instead of the `Authorization` header.
    uses_form_credentials: AtomicBool,
}

impl OAuthClient {
    pub fn new(grant: Grant, job_name: &str, secret_store: Arc<dyn SecretStore>) -> Self {
        let Grant { token_url, client_id, scope, token_params, .. } = &grant;
        let owner = match (&grant.refresh_token, &grant.authorization) {
            // Configuring a new refresh token discards the stored rotation.
            (Some(first_token), _) => Some(first_token.clone()),
            // Jobs that share a client may act for different accounts.
            (None, Some(Authorization { url, params, .. })) => {
                Some(serde_json::json!([job_name, url.as_str(), params, scope]).to_string())
            }
            (None, None) => None,
        };
        let refresh_store = owner.map(|owner| {
            let scope_identity = serde_json::json!([scope, token_params]).to_string();
            RefreshStore::new(secret_store, &format!("{token_url} {client_id} {owner}"), &scope_identity)
        });
        Self { grant, refresh_store, uses_form_credentials: false.into() }
    }

    pub async fn fetch_token(&self, endpoint: &TokenEndpoint) -> Result<TokenResponse, Failure> {
        let Some(store) = &self.refresh_store else {
            let grant_type = self.grant.token_params.iter().find(|(name, _)| name == "grant_type");
            let grant_type = grant_type.map_or("client_credentials", |(_, value)| value);
            return self.request_token(endpoint, &self.add_scope(vec![("grant_type", grant_type)])).await;
        };
        store.run_exclusively(endpoint.timeout / 2, self.refresh_token(endpoint, store)).await
    }

    async fn refresh_token(&self, endpoint: &TokenEndpoint, store: &RefreshStore) -> Result<TokenResponse, Failure> {
        let add_login_hint = |mut failure: Failure| {
            if failure.cause == Cause::Denied && self.grant.authorization.is_some() {
                failure.detail.message.insert_str(0, "authorize the job with the `login` command: ");
            }
            failure
        };
        let Some(refresh_token) = store.load_refresh_token().await?.or_else(|| self.grant.refresh_token.clone()) else {
            return Err(add_login_hint(create_auth_failure(Cause::Denied, "no refresh token is stored")));
        };
        endpoint.secrets.add_masked_value(&refresh_token);
        if let Some(shared) = store.take_access_token().await? {
            return Ok(shared);
        }
        let fields = self.add_scope(vec![("grant_type", "refresh_token"), ("refresh_token", &refresh_token)]);
        let mut response = self.request_token(endpoint, &fields).await.map_err(add_login_hint)?;
        response.refresh_token.take_if(|rotated| *rotated == refresh_token);
        store.save_tokens(&response).await?;
        Ok(response)
    }

    /// Exchanges an authorization code, and stores the tokens.
    pub async fn redeem_code(&self, endpoint: &TokenEndpoint, fields: &[(&str, &str)]) -> Result<(), Failure> {
        let store = self.refresh_store.as_ref().expect("a grant with an authorization URL has a store");
        let exchange = async {
            let response = self.request_token(endpoint, fields).await?;
            if response.refresh_token.is_none() {
                let reason = "the provider issued no refresh token; most need the scope \"offline_access\", and Google \
                    needs authorization_params = { access_type = \"offline\", prompt = \"consent\" }";
                return Err(create_auth_failure(Cause::Denied, reason));
            }
            store.save_tokens(&response).await
        };
        store.run_exclusively(endpoint.timeout, exchange).await
    }

    fn add_scope<'a>(&'a self, mut fields: Vec<(&'a str, &'a str)>) -> Vec<(&'a str, &'a str)> {
        fields.extend((!self.grant.scope.is_empty()).then_some(("scope", self.grant.scope.as_str())));
        fields
    }

    async fn request_token(&self, endpoint: &TokenEndpoint, fields: &[(&str, &str)]) -> Result<TokenResponse, Failure> {
        let exchange = async {
            let in_form = self.uses_form_credentials.load(Relaxed);
            let mut response = self.post_grant(endpoint, fields, in_form).await?;
            // Servers differ in whether they read the client credentials from the header or the form.
            if matches!(response.status.as_u16(), 400 | 401 | 403 | 422) && self.grant.client_secret.is_some() {
                let other = self.post_grant(endpoint, fields, !in_form).await?;
                if !other.status.is_client_error() {
                    self.uses_form_credentials.store(!in_form, Relaxed);
                    response = other;
                }
            }
            endpoint.parse_token_response(&response)
        };
        endpoint.apply_timeout(exchange).await
    }

    async fn post_grant(
        &self,
        endpoint: &TokenEndpoint,
        grant_fields: &[(&str, &str)],
        in_form: bool,
    ) -> Result<HttpResponse, Failure> {
        let Grant { token_url, client_id, client_secret, token_params, .. } = &self.grant;
        let params = token_params.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let extra_fields = params.filter(|(name, _)| grant_fields.iter().all(|(taken, _)| taken != name));
        let mut fields: Vec<_> = grant_fields.iter().copied().chain(extra_fields).collect();
        let header = client_secret.as_ref().filter(|_| !in_form).map(|secret| {
            create_basic_header(&url_encode(client_id).to_string(), &url_encode(secret).to_string(), &endpoint.secrets)
        });
        if header.is_none() {
            fields.push(("client_id", client_id));
            fields.extend(client_secret.as_deref().map(|secret| ("client_secret", secret)));
        }
        endpoint.post_form(token_url, &fields, header).await
    }
}
