//! A step's URL template, in which row data cannot change the URL's structure.

use std::sync::Arc;

use paceline_job::{Compiler, DATA_MARK, Escape, Problem, Scope, Template, Text};
use percent_encoding::percent_decode_str;
use url::Url;

use super::allowed_hosts::AllowedHosts;
use super::url::{get_destination, parse_url};

pub struct UrlTemplate {
    template: Template,
    kind: UrlKind,
}

enum UrlKind {
    Constant(Arc<Url>),
    /// Only the path and query depend on the row.
    ConstantHost(Url),
    /// The row selects a host that matches `allowed_hosts`.
    RowHost {
        allowed_hosts: AllowedHosts,
        /// The rendered prefix and the text of the template, if the request has credentials.
        credentialed_template: Option<String>,
    },
}

impl UrlTemplate {
    pub fn compile(
        text: &Text,
        allowed_hosts: &AllowedHosts,
        has_credentials: bool,
        compiler: &mut Compiler<'_>,
    ) -> Result<Self, Problem> {
        let template = compiler.escaped(text, Escape::Url)?;
        let problem = |message| compiler.create_problem(text, message);
        let (prefix, is_constant) = template.render_constant_prefix(compiler.get_constants()).map_err(problem)?;
        let kind = if is_constant {
            UrlKind::Constant(Arc::new(parse_url(&prefix).map_err(problem)?))
        } else if find_path_start(&prefix) < prefix.len() {
            UrlKind::ConstantHost(parse_url(&prefix).map_err(problem)?)
        } else if allowed_hosts.is_empty() {
            return Err(problem("a row could choose the host of this URL".into()).help(
                "put a / after the host, or name the hosts that it may choose: allow_hosts = [\"*.example.com\"]",
            ));
        } else {
            let credentialed_template = has_credentials.then(|| format!("{prefix} {}", text.as_str()));
            UrlKind::RowHost { allowed_hosts: allowed_hosts.clone(), credentialed_template }
        };
        Ok(Self { template, kind })
    }

    /// The constant prefix of every URL, unless the row selects the host.
    pub fn get_base_url(&self) -> Option<&Url> {
        match &self.kind {
            UrlKind::Constant(url) => Some(url),
            UrlKind::ConstantHost(url) => Some(url),
            UrlKind::RowHost { .. } => None,
        }
    }

    pub fn get_destination(&self) -> String {
        match &self.kind {
            UrlKind::Constant(url) => get_destination(url),
            UrlKind::ConstantHost(url) => get_destination(url),
            UrlKind::RowHost { allowed_hosts, .. } => allowed_hosts.format_destination(),
        }
    }

    pub fn render(&self, scope: &Scope) -> Result<Arc<Url>, String> {
        match &self.kind {
            UrlKind::Constant(url) => Ok(url.clone()),
            UrlKind::ConstantHost(base) => {
                // Joining is twice as fast as parsing the host again. The `/.` prefix keeps `//` from starting a host.
                let marked = self.template.render(scope)?;
                let rest = strip_data_marks(&["/.", &marked[find_path_start(&marked)..]].concat(), 2)?;
                base.join(&rest).map(Arc::new).map_err(|error| format!("the URL is not valid: {error}"))
            }
            UrlKind::RowHost { allowed_hosts, credentialed_template } => {
                let marked = decode_host(&self.template.render(scope)?);
                let url = parse_url(&strip_data_marks(&marked, find_path_start(&marked))?)?;
                if !url.username().is_empty() || url.password().is_some() {
                    return Err("a URL from a row cannot contain a user name or password".into());
                }
                if !allowed_hosts.contains(&url) {
                    return Err(format!("{} is not in `allow_hosts`", get_destination(&url)));
                }
                if credentialed_template
                    .as_ref()
                    .is_some_and(|template| !allowed_hosts.allows_credentials(&url, template))
                {
                    return Err(format!(
                        "credentials are sent only by HTTPS on its default port; to allow {0}, add \"{0}\" to `allow_hosts`",
                        url.origin().ascii_serialization()
                    ));
                }
                Ok(Arc::new(url))
            }
        }
    }
}

/// The byte offset at which the host and port end.
fn find_path_start(url: &str) -> usize {
    let host = url.find("://").map_or(0, |at| at + 3);
    url[host..].find(['/', '\\', '?', '#']).map_or(url.len(), |at| host + at)
}

/// Removes each [`DATA_MARK`]. Fails if row data forms an empty, `.` or `..` path segment.
fn strip_data_marks(marked: &str, path_start: usize) -> Result<String, String> {
    let path = marked[path_start..].split(['?', '#']).next().unwrap_or_default();
    for segment in path.split('/').filter(|segment| segment.contains(DATA_MARK)) {
        if segment.chars().all(|c| c == '.' || c == DATA_MARK) && segment.matches('.').count() <= 2 {
            let value = segment.replace(DATA_MARK, "");
            let value = if value.is_empty() { "empty".into() } else { format!("`{value}`") };
            return Err(format!("a value in the URL's path is {value}, which would name another resource"));
        }
    }
    Ok(marked.replace(DATA_MARK, ""))
}

/// Decodes a data value that starts the URL, or the colon before a port.
fn decode_host(marked: &str) -> String {
    let Some(rest) = marked.strip_prefix(DATA_MARK) else {
        let (host, path) = marked.split_at(find_path_start(marked));
        return host.replace("%3A", ":") + path;
    };
    let (value, rest) = rest.split_at(rest.find(['/', '?', '#', DATA_MARK]).unwrap_or(rest.len()));
    percent_decode_str(value).decode_utf8_lossy().trim().to_owned() + rest
}
