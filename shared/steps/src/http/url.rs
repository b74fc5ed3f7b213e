//! Parses and formats HTTP URLs.

use url::Url;

/// The host and port.
pub fn get_destination(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default())
}

/// The error omits `text`, which may contain a secret.
pub fn parse_url(text: &str) -> Result<Url, String> {
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
            Err("the URL must start with http:// or https://".into())
        }
        Err(error) => Err(format!("the URL is not valid: {error}")),
    }
}

pub fn strip_credentials(mut url: Url) -> Url {
    if !url.username().is_empty() || url.password().is_some() {
        let _has_a_host = (url.set_username(""), url.set_password(None));
    }
    url
}
