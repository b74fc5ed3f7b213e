//! Turns libpq's TLS parameters into a TLS configuration.

use std::sync::Arc;

use paceline_job::Compiler;
use rustls::pki_types::CertificateRevocationListDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, SupportedProtocolVersion};
use tokio_postgres::config::SslMode;

use super::connection_string::Parameters;
use super::verifier::{LibpqVerifier, OwnRoots};
use crate::tls::{self, Identity, SystemVerifier, TlsCredentials};

const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

pub struct Encryption {
    pub mode: SslMode,
    pub config: ClientConfig,
}

/// The content of the file that a parameter names or, like libpq, of its default under `~/.postgresql`.
fn read_file(path: Option<&str>, default_name: &str, compiler: &Compiler<'_>) -> Result<Option<String>, String> {
    match path {
        Some(path) => tls::read_pem(path, compiler).map(Some),
        None => Ok(std::env::home_dir()
            .and_then(|home| std::fs::read_to_string(home.join(".postgresql").join(default_name)).ok())),
    }
}

impl Encryption {
    /// Consumes the TLS parameters. `credentials` holds the step's own keys.
    pub fn compile(
        parameters: &mut Parameters,
        credentials: TlsCredentials,
        compiler: &Compiler<'_>,
    ) -> Result<Self, String> {
        let (mode, verifier) = compile_verifier(parameters, credentials.authorities, compiler)?;
        let identity = compile_identity(parameters, credentials.identity, compiler)?;
        let mut config = tls::create_config(Arc::new(verifier), identity.as_ref(), &compile_versions(parameters)?);
        config.enable_sni = parameters.take("sslsni").is_none_or(|value| value == "1");
        // `sslnegotiation=direct` requires it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(Self { mode, config })
    }
}

fn compile_verifier(
    parameters: &mut Parameters,
    mut roots: tls::Certificates,
    compiler: &Compiler<'_>,
) -> Result<(SslMode, LibpqVerifier), String> {
    let (mode, root_path, list_path) =
        (parameters.take("sslmode"), parameters.take("sslrootcert"), parameters.take("sslcrl"));
    let mut mode = mode.as_deref().unwrap_or("prefer");
    if !MODES.contains(&mode) {
        return Err(format!("there is no sslmode `{mode}`; expected one of {}", MODES.join(", ")));
    }
    let names_roots = root_path.is_some() || !roots.is_empty();
    let root_pem = match root_path.as_deref() {
        // Anyone can get a certificate from the system's authorities, so only its name proves anything.
        Some("system") => {
            mode = "verify-full";
            None
        }
        _ if mode == "disable" => return Ok((SslMode::Disable, LibpqVerifier::default())),
        None if names_roots => None,
        path => read_file(path, "root.crt", compiler)?,
    };
    let trusts_system = root_pem.is_none() && (mode == "verify-full" || mode == "verify-ca" && roots.is_empty());
    roots.extend(root_pem.as_deref().map(tls::parse_certificates).transpose()?.unwrap_or_default());
    let mut verifier =
        LibpqVerifier { own_roots: None, system_roots: trusts_system.then(|| SystemVerifier::new(Vec::new())) };
    if !roots.is_empty() {
        let lists = read_file(list_path.as_deref(), "root.crl", compiler)?.map(|pem| {
            let lists = CertificateRevocationListDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
            lists.ok().filter(|lists| !lists.is_empty()).ok_or("no PEM revocation list was found in `sslcrl`")
        });
        verifier.own_roots = Some(OwnRoots::new(roots, lists.transpose()?.unwrap_or_default(), mode == "verify-full")?);
    }
    if trusts_system && list_path.is_some() {
        return Err("`sslcrl` needs a file as `sslrootcert`".into());
    }
    let is_optional = matches!(mode, "allow" | "prefer") && !names_roots;
    Ok((if is_optional { SslMode::Prefer } else { SslMode::Require }, verifier))
}

fn compile_identity(
    parameters: &mut Parameters,
    configured: Option<Identity>,
    compiler: &Compiler<'_>,
) -> Result<Option<Identity>, String> {
    let (certificate_path, key_path) = (parameters.take("sslcert"), parameters.take("sslkey"));
    match parameters.take("sslcertmode").as_deref() {
        Some("disable") => return Ok(None),
        Some("allow") | None if configured.is_some() => return Ok(configured),
        Some("allow") | None => {}
        Some(_) => return Err("Paceline supports only `allow` and `disable` as `sslcertmode`".into()),
    }
    let Some(certificate_pem) = read_file(certificate_path.as_deref(), "postgresql.crt", compiler)? else {
        return Ok(None);
    };
    let key_pem = read_file(key_path.as_deref(), "postgresql.key", compiler)?;
    Identity::parse(key_pem.unwrap_or_else(|| certificate_pem.clone()), &certificate_pem).map(Some)
}

fn compile_versions(parameters: &mut Parameters) -> Result<Vec<&'static SupportedProtocolVersion>, String> {
    let mut take_bound = |name: &str, default: &str| parameters.take(name).unwrap_or(default.into()).to_lowercase();
    let range = take_bound("ssl_min_protocol_version", "tlsv1.2")..=take_bound("ssl_max_protocol_version", "tlsv1.3");
    let supported = [("tlsv1.3", &rustls::version::TLS13), ("tlsv1.2", &rustls::version::TLS12)];
    let versions: Vec<_> = supported
        .into_iter()
        .filter(|(name, _)| range.contains(&(*name).to_owned()))
        .map(|(_, version)| version)
        .collect();
    (!versions.is_empty()).then_some(versions).ok_or("its TLS versions include neither TLSv1.2 nor TLSv1.3".into())
}
