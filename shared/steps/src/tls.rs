//! A step's certificate authorities and client certificate, and the TLS configuration that uses them.

use std::sync::{Arc, LazyLock, OnceLock};

use paceline_job::{Compiler, Problem, Text};
use rustls::client::WantsClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, InconsistentKeys, SignatureScheme, SupportedProtocolVersion,
};
use rustls_platform_verifier::Verifier;

pub type Certificates = Vec<CertificateDer<'static>>;

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

/// The step keys that configure TLS. Each is PEM text, or the path of a file of it.
#[derive(Clone, Copy)]
pub struct TlsSettings<'a> {
    pub ca: &'a Option<Text>,
    pub client_cert: &'a Option<Text>,
    pub client_key: &'a Option<Text>,
}

#[derive(Clone)]
pub struct TlsCredentials {
    pub authorities: Certificates,
    pub identity: Option<Identity>,
}

/// A client certificate with its private key.
#[derive(Clone)]
pub struct Identity {
    pub key_pem: String,
    key: Arc<CertifiedKey>,
}

impl TlsSettings<'_> {
    pub fn load_credentials(self, compiler: &mut Compiler<'_>) -> Result<TlsCredentials, Problem> {
        let mut read = |text: &Text| {
            let value = compiler.constant(text)?;
            read_pem(&value, compiler).map_err(|message| compiler.create_problem(text, message))
        };
        let mut read_optional = |text: &Option<Text>| text.as_ref().map(&mut read).transpose();
        let (ca_pem, certificate_pem, key_pem) =
            (read_optional(self.ca)?, read_optional(self.client_cert)?, read_optional(self.client_key)?);
        let authorities = self
            .ca
            .as_ref()
            .zip(ca_pem)
            .map(|(text, pem)| parse_certificates(&pem).map_err(|message| compiler.create_problem(text, message)));
        if let (None, Some(text)) = (self.client_cert, self.client_key) {
            return Err(compiler.create_problem(text, "`client_key` needs a `client_cert`"));
        }
        let identity = self.client_cert.as_ref().zip(certificate_pem).map(|(text, pem)| {
            Identity::parse(key_pem.unwrap_or_else(|| pem.clone()), &pem)
                .map_err(|message| compiler.create_problem(self.client_key.as_ref().unwrap_or(text), message))
        });
        Ok(TlsCredentials {
            authorities: authorities.transpose()?.unwrap_or_default(),
            identity: identity.transpose()?,
        })
    }
}

impl Identity {
    pub fn parse(key_pem: String, certificate_pem: &str) -> Result<Self, String> {
        let certificates =
            parse_certificates(certificate_pem).map_err(|message| format!("the client certificate: {message}"))?;
        let key = CertifiedKey::new(certificates, parse_private_key(&key_pem)?);
        // Other errors mean that rustls cannot parse the certificate, as for X.509 v1, which the server may accept.
        if key.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
            return Err("the private key does not belong to the client certificate".into());
        }
        Ok(Self { key_pem, key: Arc::new(key) })
    }

    /// The client's own certificate, without the rest of its chain.
    pub fn get_certificate(&self) -> &CertificateDer<'static> {
        &self.key.cert[0]
    }
}

pub fn read_pem(pem_or_path: &str, compiler: &Compiler<'_>) -> Result<String, String> {
    match pem_or_path.contains("-----BEGIN") {
        true => Ok(pem_or_path.to_owned()),
        false => std::fs::read(compiler.job.directory.join(pem_or_path))
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
            .map_err(|error| format!("cannot read {pem_or_path}: {error}")),
    }
}

pub fn parse_certificates(pem: &str) -> Result<Certificates, String> {
    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Certificates, _>>().ok();
    certificates.filter(|found| !found.is_empty()).ok_or_else(|| "no PEM certificate was found".into())
}

pub fn parse_private_key(pem: &str) -> Result<Arc<dyn rustls::sign::SigningKey>, String> {
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .map_err(|_| "no unencrypted PEM private key was found; `openssl pkey -in KEY` decrypts one")?;
    PROVIDER.key_provider.load_private_key(key).map_err(|error| format!("the private key is not usable: {error}"))
}

pub fn create_config(
    verifier: Arc<dyn ServerCertVerifier>,
    identity: Option<&Identity>,
    versions: &[&'static SupportedProtocolVersion],
) -> ClientConfig {
    let builder: ConfigBuilder<ClientConfig, WantsClientCert> = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(versions)
        .expect("the provider supports every version")
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.key.clone()))),
        None => builder.with_no_client_auth(),
    }
}

/// The platform verifier, created at the first handshake, because loading its roots takes longer than a short run.
#[derive(Debug)]
pub struct SystemVerifier {
    extra_roots: Certificates,
    loaded: OnceLock<Result<Verifier, rustls::Error>>,
}

impl SystemVerifier {
    pub fn new(extra_roots: Certificates) -> Self {
        Self { extra_roots, loaded: OnceLock::new() }
    }
}

impl ServerCertVerifier for SystemVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verifier =
            self.loaded.get_or_init(|| Verifier::new_with_extra_roots(self.extra_roots.clone(), PROVIDER.clone()));
        verifier.as_ref().map_err(Clone::clone)?.verify_server_cert(certificate, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
