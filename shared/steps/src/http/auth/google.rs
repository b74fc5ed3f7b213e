//! Google service accounts, which exchange a signed JWT for an access token.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use paceline_engine::step::{Cause, Failure};
use paceline_job::Compiler;
use rustls::SignatureScheme;
use rustls::sign::Signer;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::token_endpoint::{TokenEndpoint, TokenResponse, create_auth_failure};
use crate::http::url::parse_url;
use crate::tls::parse_private_key;

const DEFAULT_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
/// Google accepts an hour at most. The margin allows for a clock that is ahead.
const ASSERTION_LIFETIME_SECONDS: i64 = 1800;

pub struct ServiceAccount {
    token_url: Url,
    signer: Box<dyn Signer>,
    header: Value,
    /// The claims other than the times.
    claims: Value,
}

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: String,
    private_key_id: Option<String>,
    token_uri: Option<String>,
}

impl ServiceAccount {
    /// `credentials` is the JSON of a key file, or the file's path.
    pub fn load(
        credentials: &str,
        scope: &str,
        subject: Option<&str>,
        compiler: &Compiler<'_>,
    ) -> Result<Self, String> {
        let text = match credentials.trim_start().starts_with('{') {
            true => credentials.to_owned(),
            false => std::fs::read_to_string(compiler.job.directory.join(credentials))
                .map_err(|error| format!("`credentials` is neither JSON nor the path of a readable file: {error}"))?,
        };
        let file: KeyFile = serde_json::from_str(&text)
            .map_err(|_| "`credentials` is not a service account's JSON key, with `client_email` and `private_key`")?;
        compiler.secrets.add_masked_value(&file.private_key);
        let signer = parse_private_key(&file.private_key)?.choose_scheme(&[SignatureScheme::RSA_PKCS1_SHA256]);
        let audience = file.token_uri.as_deref().unwrap_or(DEFAULT_TOKEN_URL);
        let mut header = json!({ "alg": "RS256", "typ": "JWT" });
        let mut claims = json!({ "iss": file.client_email, "scope": scope, "aud": audience });
        if let Some(key_id) = file.private_key_id {
            header["kid"] = key_id.into();
        }
        if let Some(subject) = subject {
            claims["sub"] = subject.into();
        }
        let signer = signer.ok_or("the `private_key` in `credentials` is not an RSA key")?;
        Ok(Self { token_url: parse_url(audience)?, signer, header, claims })
    }

    pub fn get_identity(&self) -> String {
        format!("{} {}", self.header, self.claims)
    }

    pub async fn fetch_token(&self, endpoint: &TokenEndpoint) -> Result<TokenResponse, Failure> {
        let (mut claims, now) = (self.claims.clone(), jiff::Timestamp::now().as_second());
        claims["iat"] = now.into();
        claims["exp"] = (now + ASSERTION_LIFETIME_SECONDS).into();
        let message = [&self.header, &claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = self
            .signer
            .sign(message.as_bytes())
            .map_err(|error| create_auth_failure(Cause::Denied, &error.to_string()))?;
        let assertion = format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature));
        endpoint.secrets.add_masked_value(&assertion);
        let fields = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &assertion)];
        endpoint.parse_token_response(&endpoint.post_form(&self.token_url, &fields, None).await?)
    }
}
