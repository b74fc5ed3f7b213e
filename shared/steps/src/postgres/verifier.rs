//! Checks a server's certificate as libpq does.
//!
//! rustls alone refuses what PostgreSQL's own instructions produce: a self-signed certificate as its own authority,
//! X.509 version 1, and a host name that is only in the common name.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
    UnixTime,
};
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::{GeneralName, X509Certificate, X509Version};

use crate::tls::{Certificates, PROVIDER, SystemVerifier};

#[derive(Debug, Default)]
pub struct LibpqVerifier {
    /// The certificate must pass one of these. With neither, it is not checked.
    pub own_roots: Option<OwnRoots>,
    pub system_roots: Option<SystemVerifier>,
}

#[derive(Debug)]
pub struct OwnRoots {
    roots: Certificates,
    chain_verifier: Arc<WebPkiServerVerifier>,
    has_revocation_lists: bool,
    checks_name: bool,
}

impl OwnRoots {
    pub fn new(
        mut roots: Certificates,
        revocation_lists: Vec<CertificateRevocationListDer<'static>>,
        checks_name: bool,
    ) -> Result<Self, String> {
        roots.retain(|root| parse_certificate(root).is_ok_and(|root| root.validity().is_valid()));
        let mut store = RootCertStore::empty();
        if store.add_parsable_certificates(roots.iter().cloned()).0 == 0 {
            return Err("every root certificate is expired or malformed".into());
        }
        let has_revocation_lists = !revocation_lists.is_empty();
        let builder = WebPkiServerVerifier::builder_with_provider(store.into(), PROVIDER.clone());
        let chain_verifier = builder.with_crls(revocation_lists).enforce_revocation_expiration().build();
        Ok(Self {
            roots,
            chain_verifier: chain_verifier.map_err(|error| error.to_string())?,
            has_revocation_lists,
            checks_name,
        })
    }

    fn verify_certificate(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let certificate = parse_certificate(der)?;
        let is_trusted_directly = !self.has_revocation_lists
            && certificate.validity().is_valid()
            && self.roots.iter().any(|root| root == der || has_issued_version_1(root, &certificate));
        if !is_trusted_directly {
            match self.chain_verifier.verify_server_cert(der, intermediates, name, &[], now) {
                // The name is checked only after the chain has passed.
                Ok(_)
                | Err(Error::InvalidCertificate(
                    CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
                )) => {}
                Err(error) => return Err(error),
            }
        }
        match !self.checks_name || matches_host(&certificate, &name.to_str()) {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::NotValidForName.into()),
        }
    }
}

fn parse_certificate<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    x509_parser::parse_x509_certificate(der).map(|(_, parsed)| parsed).map_err(|_| CertificateError::BadEncoding.into())
}

/// Whether `root` is an unconstrained authority that signed `certificate`, and that is of version 1.
fn has_issued_version_1(root: &CertificateDer<'_>, certificate: &X509Certificate<'_>) -> bool {
    let Ok(root) = parse_certificate(root) else { return false };
    let may_issue = (root.is_ca() || root.version() == X509Version::V1 && root.subject() == root.issuer())
        && root.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
        && matches!(root.name_constraints(), Ok(None));
    let algorithms = PROVIDER.signature_verification_algorithms.all;
    certificate.version() == X509Version::V1
        && may_issue
        && certificate.issuer() == root.subject()
        && is_signed_by(&root, algorithms, certificate.tbs_certificate.as_ref(), &certificate.signature_value.data)
}

fn is_signed_by(
    signer: &X509Certificate<'_>,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let public_key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    webpki::RawPublicKeyEntity::try_from(&public_key).is_ok_and(|key| {
        algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
    })
}

/// The common name counts only if there is no alternative name of the host's own kind.
fn matches_host(certificate: &X509Certificate<'_>, host: &str) -> bool {
    let Ok(extension) = certificate.subject_alternative_name() else { return false };
    let address = host.parse::<IpAddr>().ok();
    let matches_pattern = |pattern: &str| match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(suffix), Some((_, parent))) => suffix.eq_ignore_ascii_case(parent),
        _ => pattern.eq_ignore_ascii_case(host),
    };
    let mut has_name_of_host_kind = false;
    for name in extension.iter().flat_map(|extension| &extension.value.general_names) {
        let (is_match, is_address) = match name {
            GeneralName::DNSName(pattern) => (matches_pattern(pattern), false),
            GeneralName::IPAddress(bytes) => (address.is_some_and(|address| has_octets(address, bytes)), true),
            _ => continue,
        };
        if is_match {
            return true;
        }
        has_name_of_host_kind |= is_address == address.is_some();
    }
    let common_name = certificate.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
    !has_name_of_host_kind && common_name.is_some_and(matches_pattern)
}

fn has_octets(address: IpAddr, octets: &[u8]) -> bool {
    match address {
        IpAddr::V4(address) => address.octets() == octets,
        IpAddr::V6(address) => address.octets() == octets,
    }
}

impl ServerCertVerifier for LibpqVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verdict =
            self.own_roots.as_ref().map(|roots| roots.verify_certificate(certificate, intermediates, name, now));
        match (verdict, &self.system_roots) {
            (None, None) => Ok(ServerCertVerified::assertion()),
            (None | Some(Err(Error::InvalidCertificate(CertificateError::UnknownIssuer))), Some(system)) => {
                system.verify_server_cert(certificate, intermediates, name, ocsp, now)
            }
            (Some(verdict), _) => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let mut schemes = PROVIDER.signature_verification_algorithms.mapping.iter();
        let algorithms = schemes.find(|(scheme, _)| *scheme == signature.scheme).map_or(&[][..], |(_, found)| found);
        match is_signed_by(&parse_certificate(certificate)?, algorithms, message, signature.signature()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let public_key = parse_certificate(certificate)?.tbs_certificate.subject_pki.raw.into();
        verify_tls13_signature_with_raw_key(
            message,
            &public_key,
            signature,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
