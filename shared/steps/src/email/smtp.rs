//! An SMTP client that sends each command separately, because only a failure after DATA leaves a message in doubt.

use std::sync::OnceLock;
use std::time::Duration;

use http::StatusCode;
use lettre::Message;
use lettre::transport::smtp::Error;
use lettre::transport::smtp::authentication::{Credentials, DEFAULT_MECHANISMS, Mechanism};
use lettre::transport::smtp::client::{AsyncSmtpConnection, Certificate, Identity, TlsParameters};
use lettre::transport::smtp::commands::{Auth as AuthCommand, Data, Mail, Rcpt, Rset};
use lettre::transport::smtp::extension::{ClientId, Extension, MailBodyParameter, MailParameter};
use paceline_engine::step::{Attempt, Cause, Failure, Outcome};
use paceline_job::{Compiler, Problem, StepEntry, Text};
use percent_encoding::percent_decode_str;
use tokio::time::timeout;
use url::Url;

use super::reply::{Phase, classify_reply};
use super::settings::Settings;
use crate::Services;
use crate::http::{Auth, Connector, Credentials as TokenCredentials};
use crate::net::{self, Pool, create_row_failure};
use crate::tls::{TlsCredentials, TlsSettings};

#[derive(PartialEq)]
enum Security {
    None,
    StartTls,
    Tls,
}

pub struct SmtpClient {
    host: String,
    port: u16,
    security: Security,
    tls_credentials: TlsCredentials,
    tls: OnceLock<Result<TlsParameters, String>>,
    ehlo_name: Option<String>,
    username: String,
    password: String,
    /// The source of the token that replaces `password`.
    auth: Auth,
    /// The timeout for connecting, and for the envelope commands.
    command_timeout: Duration,
    connections: Pool<AsyncSmtpConnection>,
}

impl SmtpClient {
    pub fn compile(
        settings: &Settings,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<Self, Problem> {
        let url = Url::parse(&compiler.constant(&settings.url)?).ok();
        let Some(url) = url.filter(|url| matches!(url.scheme(), "smtp" | "smtps") && url.has_host()) else {
            let problem = compiler.create_problem(&settings.url, "this is not the URL of an SMTP server");
            return Err(problem.help("write it like smtp://HOST:587 or smtps://HOST:465"));
        };
        let mut part = |setting: &Option<Text>, in_url: &str| match setting {
            Some(text) => net::render_credential(text, compiler),
            None => Ok(percent_decode_str(in_url).decode_utf8_lossy().into_owned()),
        };
        let (username, password) =
            (part(&settings.username, url.username())?, part(&settings.password, url.password().unwrap_or_default())?);
        let proof_count = usize::from(!password.is_empty()) + usize::from(settings.auth.is_some());
        if proof_count != usize::from(!username.is_empty()) {
            let message = "authentication requires both `username` and `password`, or `username` and `auth`";
            return Err(compiler.job.create_problem(entry.span.clone(), message));
        }
        let tls =
            TlsSettings { ca: &settings.ca, client_cert: &settings.client_cert, client_key: &settings.client_key };
        let tls_credentials = tls.load_credentials(compiler)?;
        let auth = match &settings.auth {
            Some(auth) => {
                auth.check_oauth_type(compiler)?;
                auth.compile(&Connector::compile(&None, tls_credentials.clone(), entry, compiler)?, compiler, services)?
            }
            None => Auth::None,
        };
        let ehlo_name = settings.ehlo_name.as_ref().map(|text| {
            let name = url::Host::parse(&compiler.constant(text)?);
            name.map(|name| name.to_string())
                .map_err(|_| compiler.create_problem(text, "`ehlo_name` is not a host name"))
        });
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
        let security = match url.scheme() {
            "smtps" => Security::Tls,
            _ if net::is_loopback(&host) && settings.ca.is_none() && settings.client_cert.is_none() => Security::None,
            _ => Security::StartTls,
        };
        Ok(Self {
            port: url.port().unwrap_or(if security == Security::Tls { 465 } else { 587 }),
            host,
            security,
            tls_credentials,
            tls: OnceLock::new(),
            ehlo_name: ehlo_name.transpose()?,
            username,
            password,
            auth,
            command_timeout: net::get_connect_timeout(entry),
            connections: Pool::default(),
        })
    }

    pub fn get_destination(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// Returns the server's reply to the message.
    pub async fn send_message(&self, message: &Message, attempt: &Attempt) -> Result<String, Outcome> {
        let on_timeout = |_| self.create_unreachable_outcome("timed out");
        let credentials = self.auth.get_credentials().await.map_err(Outcome::Failed)?;
        let acquisition = timeout(self.command_timeout, self.acquire_connection(message, &credentials));
        let (mut connection, content) = (acquisition.await.map_err(on_timeout)??, message.formatted());
        let envelope_result = timeout(
            self.command_timeout,
            self.begin_mail_transaction(&mut connection, message, content.is_ascii(), attempt),
        )
        .await
        .map_err(on_timeout)?;
        let create_unknown_outcome = |reason| {
            Outcome::Failed(Failure::new(
                Cause::Unknown,
                "connection lost",
                format!("no reply to the message data: {reason}"),
            ))
        };
        let result = match envelope_result {
            Ok(()) => match connection.message(&content).await {
                Ok(reply) if u16::from(reply.code()) < 300 => Ok(reply),
                Ok(reply) => Err(create_unknown_outcome(format!("unexpected reply code {}", reply.code()))),
                Err(error) if error.status().is_some() => Err(self.classify_error(&error, Phase::Message(attempt))),
                Err(error) => Err(create_unknown_outcome(net::get_root_cause(&error))),
            },
            Err(outcome) => Err(outcome),
        };
        if !matches!(&result, Err(Outcome::Failed(failure)) if failure.cause != Cause::Rejected) {
            self.connections.put_idle(connection);
        }
        result.map(|reply| format!("{} {}", reply.code(), reply.message().collect::<Vec<_>>().join(" ")))
    }

    async fn acquire_connection(
        &self,
        message: &Message,
        credentials: &TokenCredentials<'_>,
    ) -> Result<AsyncSmtpConnection, Outcome> {
        // RSET discards the state of a rejected message, and verifies that the connection is open.
        if let Some(mut used) = self.connections.take_idle()
            && timeout(self.command_timeout / 2, used.command(Rset)).await.is_ok_and(|reply| reply.is_ok())
        {
            return Ok(used);
        }
        // Relays refuse an address or a bare host name, which is all that a laptop or a function has.
        let sender_domain = message.envelope().from().map_or("", |sender| sender.domain());
        let hello = ClientId::Domain(self.ehlo_name.as_deref().unwrap_or(sender_domain).to_owned());
        let failure = |error: Error| self.classify_error(&error, Phase::Setup);
        let tls = (self.security == Security::Tls).then(|| self.get_tls_parameters()).transpose()?;
        let address = (self.host.as_str(), self.port);
        let mut connection =
            AsyncSmtpConnection::connect_tokio1(address, None, &hello, tls, None).await.map_err(failure)?;
        if self.security == Security::StartTls {
            if !connection.can_starttls() {
                let message =
                    format!("{} does not offer STARTTLS, and mail is not sent unencrypted", self.get_destination());
                return Err(Outcome::Failed(Failure::new(Cause::Denied, "no TLS", message)));
            }
            connection.starttls(self.get_tls_parameters()?, &hello).await.map_err(failure)?;
        }
        if let Some(token) = credentials.get_bearer_token() {
            let mut result = self.log_in_with_token(&mut connection, token).await.map_err(failure);
            let denial = match &mut result {
                Err(Outcome::Failed(failure)) if failure.cause == Cause::Denied => Some(failure),
                Err(_) => return result.map(|()| connection),
                Ok(()) => None,
            };
            let status = if denial.is_some() { StatusCode::UNAUTHORIZED } else { StatusCode::OK };
            if credentials.get_token().is_some_and(|token| token.record_status(status))
                && let Some(failure) = denial
            {
                (failure.cause, failure.retry) = (Cause::Unreachable, true);
            }
            result?;
        } else if !self.username.is_empty() {
            let login = Credentials::new(self.username.clone(), self.password.clone());
            connection.auth(DEFAULT_MECHANISMS, &login).await.map_err(failure)?;
        }
        Ok(connection)
    }

    async fn log_in_with_token(&self, connection: &mut AsyncSmtpConnection, token: &str) -> Result<(), Error> {
        let login = Credentials::new(self.username.clone(), token.to_owned());
        // Gmail reports a bad token as a challenge, and sends its verdict only after an empty line.
        if connection.command(AuthCommand::new(Mechanism::Xoauth2, login, None)?).await?.has_code(334) {
            connection.command("\r\n").await?;
        }
        Ok(())
    }

    /// Sends MAIL, RCPT and DATA. If one recipient is rejected, the message is sent to none.
    async fn begin_mail_transaction(
        &self,
        connection: &mut AsyncSmtpConnection,
        message: &Message,
        is_ascii: bool,
        attempt: &Attempt,
    ) -> Result<(), Outcome> {
        let (envelope, mut options) = (message.envelope(), Vec::new());
        let has_non_ascii_address =
            envelope.to().iter().chain(envelope.from()).any(|address| !address.to_string().is_ascii());
        if has_non_ascii_address {
            if !connection.server_info().supports_feature(Extension::SmtpUtfEight) {
                return Err(Outcome::Failed(create_row_failure(
                    attempt,
                    "SMTPUTF8",
                    "the server does not support SMTPUTF8, which a non-ASCII address requires",
                )));
            }
            options.push(MailParameter::SmtpUtfEight);
        }
        options.extend((!is_ascii).then_some(MailParameter::Body(MailBodyParameter::EightBitMime)));
        let failure = |error: Error| self.classify_error(&error, Phase::Message(attempt));
        connection.command(Mail::new(envelope.from().cloned(), options)).await.map_err(failure)?;
        for recipient in envelope.to() {
            let reply = connection.command(Rcpt::new(recipient.clone(), Vec::new())).await;
            reply.map_err(|error| self.classify_error(&error, Phase::Recipient(attempt)))?;
        }
        // lettre treats any reply below 400 as success, but without a 354 the server would parse the message as
        // commands.
        match u16::from(connection.command(Data).await.map_err(failure)?.code()) {
            354 => Ok(()),
            code => Err(self.create_unreachable_outcome(&format!("DATA returned {code}"))),
        }
    }

    /// Classifies an error that precedes acceptance of the message.
    fn classify_error(&self, error: &Error, phase: Phase<'_>) -> Outcome {
        let reason = net::get_root_cause(error);
        match error.status() {
            Some(code) => classify_reply(code.into(), &reason, phase),
            None => self.create_unreachable_outcome(&reason),
        }
    }

    fn create_unreachable_outcome(&self, reason: &str) -> Outcome {
        Outcome::Failed(net::create_unreachable_failure(&self.get_destination(), reason))
    }

    fn get_tls_parameters(&self) -> Result<TlsParameters, Outcome> {
        let build = || {
            let mut builder = TlsParameters::builder(self.host.clone());
            for authority in &self.tls_credentials.authorities {
                builder = builder.add_root_certificate(Certificate::from_der(authority.to_vec())?);
            }
            if let Some(identity) = &self.tls_credentials.identity {
                // Despite its name, with rustls `from_pem` takes one certificate in DER.
                builder =
                    builder.identify_with(Identity::from_pem(identity.get_certificate(), identity.key_pem.as_bytes())?);
            }
            builder.build_rustls()
        };
        let tls = self.tls.get_or_init(|| build().map_err(|error| net::get_root_cause(&error)));
        tls.clone().map_err(|reason| Outcome::Failed(Failure::new(Cause::Denied, "TLS", reason)))
    }
}
