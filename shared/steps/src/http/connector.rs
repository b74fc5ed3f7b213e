//! Configures reqwest: proxy, TLS and protocol, with no redirect and no resend of its own.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use paceline_job::{Compiler, Problem, Secrets, StepEntry, Text};
use reqwest::{ClientBuilder, Proxy};
use rustls::ClientConfig;
use url::Url;

use super::url::parse_url;
use crate::net;
use crate::tls::{self, SystemVerifier, TlsCredentials};

pub const ALPN_HTTP1: &[u8] = b"http/1.1";
pub const ALPN_HTTP2: &[u8] = b"h2";

/// Servers wait a second or more before they close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// hyper's defaults of 100 headers and 16 KB would make a successful response unreadable, and its request in doubt.
const MAX_HEADER_COUNT: usize = 500;
const MAX_HEADER_BYTES: u32 = 128 * 1024;
/// Keeps a NAT from forgetting a connection on which a slow response is awaited.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

/// How a step connects to any origin.
pub struct Connector {
    tls: ClientConfig,
    proxies: Matcher,
    /// The environment's proxy does not apply to loopback.
    bypasses_loopback: bool,
    pub timeout: Duration,
    /// A hash of the client certificate, to which a server may bind its tokens.
    pub client_certificate_hash: Option<String>,
    secrets: Arc<Secrets>,
}

impl Connector {
    pub fn compile(
        proxy: &Option<Text>,
        tls: TlsCredentials,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
    ) -> Result<Arc<Self>, Problem> {
        let proxies = match proxy {
            None => Matcher::from_system(),
            Some(text) => match compiler.constant(text)?.as_str() {
                "" => Matcher::builder().build_lossy(),
                address => {
                    let url = parse_url(address).map_err(|message| compiler.create_problem(text, message))?;
                    Matcher::builder().all(url.as_str()).build_lossy()
                }
            },
        };
        let verifier = Arc::new(SystemVerifier::new(tls.authorities));
        Ok(Arc::new(Self {
            tls: tls::create_config(verifier, tls.identity.as_ref(), rustls::DEFAULT_VERSIONS),
            proxies,
            bypasses_loopback: proxy.is_none(),
            timeout: net::get_connect_timeout(entry),
            client_certificate_hash: tls.identity.map(|identity| blake3::hash(identity.get_certificate()).to_string()),
            secrets: compiler.secrets.clone(),
        }))
    }

    /// A builder for a client that connects only to the origin of `url`, and offers `alpn_protocols` over TLS.
    pub fn create_builder(&self, url: &Url, alpn_protocols: &[&[u8]]) -> reqwest::Result<ClientBuilder> {
        let mut tls = self.tls.clone();
        tls.alpn_protocols = alpn_protocols.iter().map(|protocol| protocol.to_vec()).collect();
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .retry(reqwest::retry::never())
            .redirect(reqwest::redirect::Policy::none())
            .referer(false)
            .no_decompression()
            .no_proxy()
            .user_agent(concat!("paceline/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(self.timeout)
            .tcp_keepalive(TCP_KEEPALIVE)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_max_headers(MAX_HEADER_COUNT)
            .http1_allow_obsolete_multiline_headers_in_responses(true)
            .http1_allow_spaces_after_header_name_in_responses(true)
            .http1_ignore_invalid_headers_in_responses(true)
            .http2_max_header_list_size(MAX_HEADER_BYTES);
        let Some(intercept) = self.find_proxy(url) else { return Ok(builder) };
        let mut proxy = Proxy::all(intercept.uri().to_string())?;
        if let Some(header) = intercept.basic_auth() {
            self.secrets.add_masked_value(header.to_str().unwrap_or_default().trim_prefix("Basic "));
            proxy = proxy.custom_http_auth(header.clone());
        }
        Ok(builder.proxy(proxy))
    }

    fn find_proxy(&self, url: &Url) -> Option<Intercept> {
        let is_bypassed = self.bypasses_loopback && url.host_str().is_some_and(net::is_loopback);
        let origin: Uri = url.origin().ascii_serialization().parse().ok().filter(|_| !is_bypassed)?;
        self.proxies.intercept(&origin)
    }
}
