//! The credentials of a step, and those of one request.

use std::sync::Arc;

use http::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use paceline_engine::step::Failure;
use paceline_job::Secrets;
use percent_encoding::percent_decode_str;
use url::Url;

use super::authorization::create_basic_header;
use super::cookies::CookieJar;
use super::token::{Proof, Token};
use super::token_source::TokenSource;

pub enum Auth {
    None,
    Fixed(HeaderValue),
    Issued(Arc<TokenSource>),
}

pub enum Credentials<'a> {
    None,
    Fixed(&'a HeaderValue),
    Issued(Arc<Token>),
}

impl Auth {
    /// Basic credentials from a URL such as `https://user:password@host`.
    pub fn from_url(url: &Url, secrets: &Secrets) -> Self {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        match (url.username(), url.password()) {
            ("", None) => Self::None,
            (username, password) => {
                Self::Fixed(create_basic_header(&decode(username), &decode(password.unwrap_or_default()), secrets))
            }
        }
    }

    pub async fn get_credentials(&self) -> Result<Credentials<'_>, Failure> {
        Ok(match self {
            Self::None => Credentials::None,
            Self::Fixed(header) => Credentials::Fixed(header),
            // Boxed to keep the future of a request small.
            Self::Issued(source) => Credentials::Issued(Box::pin(source.get_token()).await?),
        })
    }
}

impl Credentials<'_> {
    pub fn add_headers(&self, headers: &mut HeaderMap, url: &Url) {
        if let Some(header) = self.get_header() {
            headers.insert(AUTHORIZATION, header.clone());
        } else if let Some(cookies) = self.get_cookies() {
            cookies.add_header(headers, url);
        }
    }

    pub fn get_bearer_token(&self) -> Option<&str> {
        self.get_header()?.to_str().ok()?.strip_prefix("Bearer ")
    }

    pub fn get_cookies(&self) -> Option<&CookieJar> {
        match &self.get_token()?.proof {
            Proof::Cookies(cookies) => Some(cookies),
            Proof::Bearer(_) => None,
        }
    }

    pub fn get_token(&self) -> Option<&Token> {
        if let Self::Issued(token) = self { Some(token) } else { None }
    }

    fn get_header(&self) -> Option<&HeaderValue> {
        match self {
            Self::None => None,
            Self::Fixed(header) => Some(header),
            Self::Issued(token) => token.proof.get_header(),
        }
    }
}
