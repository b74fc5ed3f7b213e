//! The authorization code flow with PKCE, by which `paceline login` gets a refresh token.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};
use url::Url;

use super::oauth::{Authorization, OAuthClient};
use super::token_source::{Issuer, TokenSource};
use crate::tls::PROVIDER;

/// An `oauth2` with an `authorization_url`.
pub struct BrowserLogin(Arc<TokenSource>);

pub struct PendingLogin<'a> {
    login: &'a BrowserLogin,
    /// The page that the user opens.
    pub authorization_url: Url,
    redirect_url: String,
    state: String,
    code_verifier: String,
}

impl BrowserLogin {
    /// The distinct logins of the compiled jobs that this process holds.
    pub fn list_logins() -> Vec<Self> {
        TokenSource::list_sources().into_iter().map(Self).filter(|login| login.find_client().is_some()).collect()
    }

    fn find_client(&self) -> Option<(&OAuthClient, &Authorization)> {
        let Issuer::OAuth(client) = &self.0.issuer else { return None };
        Some((client, client.grant.authorization.as_ref()?))
    }

    fn get_client(&self) -> (&OAuthClient, &Authorization) {
        self.find_client().expect("`list_logins` returns only such sources")
    }

    /// The loopback port of the redirect URL. 0 stands for any free one.
    pub fn get_redirect_port(&self) -> u16 {
        self.get_client().1.redirect_url.port_or_known_default().unwrap_or_default()
    }

    /// `port` is the one on which the caller waits for the redirect.
    pub fn start_login(&self, port: u16) -> PendingLogin<'_> {
        let (client, authorization) = self.get_client();
        let mut redirect_url = authorization.redirect_url.clone();
        redirect_url.set_port(Some(port)).expect("an HTTP URL has a port");
        // Providers compare it as text, and register one without a path with no trailing slash.
        let redirect_url = match redirect_url.path() {
            "/" => redirect_url.as_str().trim_suffix('/').to_owned(),
            _ => redirect_url.into(),
        };
        let (state, code_verifier) = (generate_nonce(), generate_nonce());
        let mut authorization_url = authorization.url.clone();
        authorization_url
            .query_pairs_mut()
            .append_pair("response_type", "code")
            .append_pair("client_id", &client.grant.client_id)
            .append_pair("redirect_uri", &redirect_url)
            .append_pair("state", &state)
            .append_pair("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&code_verifier)))
            .append_pair("code_challenge_method", "S256")
            .extend_pairs((!client.grant.scope.is_empty()).then_some(("scope", &client.grant.scope)))
            .extend_pairs(&authorization.params);
        PendingLogin { login: self, authorization_url, redirect_url, state, code_verifier }
    }
}

impl PendingLogin<'_> {
    /// Stores the refresh token. Returns `None` if `query` is not that of this login's redirect.
    pub async fn complete_login(&self, query: &str) -> Option<Result<(), String>> {
        let find_param = |name: &str| {
            url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value)
        };
        find_param("state").filter(|state| *state == self.state)?;
        let Some(code) = find_param("code") else {
            let reason = ["error", "error_description"].into_iter().filter_map(find_param).collect::<Vec<_>>();
            return Some(Err(format!("the provider refused the authorization: {}", reason.join(": "))));
        };
        let endpoint = &self.login.0.endpoint;
        let fields = [
            ("grant_type", "authorization_code"),
            ("code", &code),
            ("redirect_uri", &self.redirect_url),
            ("code_verifier", &self.code_verifier),
        ];
        let result = self.login.get_client().0.redeem_code(endpoint, &fields).await;
        Some(result.map_err(|failure| endpoint.secrets.mask(&failure.detail.message).into_owned()))
    }
}

fn generate_nonce() -> String {
    let mut bytes = [0; 32];
    PROVIDER.secure_random.fill(&mut bytes).expect("the system has a source of randomness");
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}
