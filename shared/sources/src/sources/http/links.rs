//! The URLs of pages.

use paceline_job::{Secrets, url_encode};
use paceline_steps::http::{HttpResponse, Url, get_destination, parse_url, strip_credentials};

use super::request::Request;

/// The target of `rel="next"` in the reply's `Link` headers.
pub fn find_next_link(response: &HttpResponse) -> Option<&str> {
    let headers = response.headers.get_all("link").iter().filter_map(|value| str::from_utf8(value.as_bytes()).ok());
    // A URL may hold commas and semicolons, but no angle brackets.
    let mut links = headers.flat_map(|header| header.split('<')).filter_map(|link| link.split_once('>'));
    let is_next = |attribute: &str| {
        let (name, kinds) = attribute.split_once('=').unwrap_or_default();
        let mut kinds = kinds.split([' ', '"', '\'', ',']);
        name.trim().eq_ignore_ascii_case("rel") && kinds.any(|kind| kind.eq_ignore_ascii_case("next"))
    };
    links.find(|(_, attributes)| attributes.split(';').any(is_next)).map(|(url, _)| url.trim())
}

/// Resolves `link` to an absolute URL without the job's secret parameters. Fails if its origin differs from the source's.
pub fn to_stored_url(link: &str, request: &Request, secrets: &Secrets) -> Result<String, String> {
    let url = request.http.url.join(link).map_err(|error| format!("the next URL is not valid: {error}"))?;
    if url.origin() != request.base.origin() {
        let other = format!("{}://{}", url.scheme(), get_destination(&url));
        return Err(format!("the next URL is on another host, {other}, which must not get this API's credentials"));
    }
    let secret: Vec<&str> = iter_secret_pairs(&request.base, secrets).map(get_pair_name).collect();
    let url = replace_query(&url, iter_query_pairs(&url).filter(|pair| !secret.contains(&get_pair_name(pair))));
    Ok(strip_credentials(url).into())
}

/// Parses a stored URL, and restores the query parameters of `base` that contain secrets.
pub fn from_stored_url(stored: &str, base: &Url, secrets: &Secrets) -> Result<Url, String> {
    let url = parse_url(stored)?;
    if url.origin() != base.origin() {
        return Err("the source's host has changed since the last page".into());
    }
    Ok(replace_query(&url, iter_query_pairs(&url).chain(iter_secret_pairs(base, secrets))))
}

pub fn set_query_param(url: &Url, name: &str, value: &str) -> Url {
    let encoded = url_encode(name).to_string();
    let pair = format!("{encoded}={}", url_encode(value));
    replace_query(
        url,
        iter_query_pairs(url).filter(|other| ![name, &encoded].contains(&get_pair_name(other))).chain([pair.as_str()]),
    )
}

/// The query's pairs are not re-encoded, because an API may have signed them.
fn iter_query_pairs(url: &Url) -> impl Iterator<Item = &str> {
    url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty())
}

fn iter_secret_pairs<'a>(url: &'a Url, secrets: &Secrets) -> impl Iterator<Item = &'a str> {
    iter_query_pairs(url).filter(|pair| secrets.mask(pair) != *pair)
}

fn get_pair_name(pair: &str) -> &str {
    pair.split_once('=').map_or(pair, |(name, _)| name)
}

fn replace_query<'a>(url: &Url, pairs: impl Iterator<Item = &'a str>) -> Url {
    let (mut url, query) = (url.clone(), pairs.collect::<Vec<_>>().join("&"));
    url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
    url
}
