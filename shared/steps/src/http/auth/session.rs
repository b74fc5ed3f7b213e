//! A login that returns cookies or a token.

use http::Method;
use http::header::{CONTENT_TYPE, HeaderMap};
use paceline_engine::step::Failure;
use paceline_job::{Expr, Scope, value_to_text};
use url::Url;

use super::cookies::CookieJar;
use super::token::Proof;
use super::token_endpoint::TokenEndpoint;
use crate::http::body::Body;
use crate::http::redirect::{get_location, has_password_field, is_sign_in_url};
use crate::http::response::HttpResponse;

const MAX_REDIRECTS: usize = 5;

pub struct SessionLogin {
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Body,
    pub token_from: Option<Expr>,
    /// The vars and secrets, for `token_from`.
    pub constants: Scope,
}

impl SessionLogin {
    pub fn get_identity(&self) -> String {
        let token_from = self.token_from.as_ref().map(Expr::get_source);
        format!("{} {:?} {} {token_from:?}", self.url, self.headers, self.body.describe())
    }

    pub async fn log_in(&self, endpoint: &TokenEndpoint) -> Result<Proof, Failure> {
        let cookies = CookieJar::default();
        let (url, response) = self.send_login(endpoint, &cookies).await?;
        // Sites answer a wrong password with the form again, and with the cookie of an anonymous session.
        if (url == self.url || is_sign_in_url(&url)) && response.is_web_page() && has_password_field(&response.body) {
            return Err(endpoint.classify_refusal(&response, "the login led back to a sign-in page"));
        }
        let is_accepted = response.status.as_u16() < 400;
        let Some(token_from) = &self.token_from else {
            return match is_accepted && !cookies.is_empty() {
                true => Ok(Proof::Cookies(cookies)),
                false => {
                    Err(endpoint.classify_refusal(&response, "the login set no cookie; `token_from` reads a token"))
                }
            };
        };
        let value = token_from.eval(&self.constants.with_variable("reply", response.to_value())).ok();
        let token = value.as_ref().and_then(|value| value_to_text(value).ok());
        match token.filter(|token| is_accepted && !token.is_empty()) {
            Some(token) => endpoint.create_bearer_proof(token.trim_prefix("Bearer ")),
            None => Err(endpoint.classify_refusal(&response, "`token_from` found no token in the reply")),
        }
    }

    /// Follows redirects within the origin, since any of them may set the session's cookie. Returns the last URL too.
    async fn send_login(&self, endpoint: &TokenEndpoint, cookies: &CookieJar) -> Result<(Url, HttpResponse), Failure> {
        let (mut url, mut is_post, mut redirect_count) = (self.url.clone(), true, 0);
        loop {
            let mut headers = self.headers.clone();
            cookies.add_header(&mut headers, &url);
            if !is_post {
                headers.remove(CONTENT_TYPE);
            }
            let (method, body) = if is_post { (Method::POST, &self.body) } else { (Method::GET, &Body::None) };
            let response = endpoint.send_request(&method, &url, &headers, body).await?;
            cookies.store_cookies(&response.headers, &url);
            cookies.mask_values(&endpoint.secrets, |_| true);
            let location = get_location(&url, response.status, &response.headers);
            match location.filter(|location| location.origin() == url.origin() && redirect_count < MAX_REDIRECTS) {
                Some(location) => url = location,
                None => return Ok((url, response)),
            }
            is_post &= matches!(response.status.as_u16(), 307 | 308);
            redirect_count += 1;
        }
    }
}
