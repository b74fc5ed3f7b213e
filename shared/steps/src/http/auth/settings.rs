//! The keys of `auth`.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use indexmap::IndexMap;
use paceline_job::{Compiler, Problem, SpannedValue, Text};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::authorization::{create_basic_header, create_bearer_header};
use super::credentials::Auth;
use super::google::ServiceAccount;
use super::oauth::{Authorization, Grant, OAuthClient, Params};
use super::session::SessionLogin;
use super::token_endpoint::TokenEndpoint;
use super::token_source::{Issuer, TokenSource};
use crate::Services;
use crate::http::body::{Body, BodyTemplate};
use crate::http::connector::Connector;
use crate::http::fields::Fields;
use crate::http::headers::Headers;
use crate::http::url::parse_url;
use crate::net::{is_loopback, render_credential};

const BASIC: &str = "basic";
const BEARER: &str = "bearer";
const OAUTH: &str = "oauth2";
const SESSION: &str = "session";
const GOOGLE: &str = "google_service_account";
/// Port 0 stands for any free one.
const DEFAULT_REDIRECT_URL: &str = "http://127.0.0.1:0/callback";

type Table = IndexMap<String, SpannedValue>;

/// Credentials. Each value is a template that may use vars and secrets.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuthSettings {
    /// "basic", "bearer", "oauth2", "session" or "google_service_account".
    #[serde(rename = "type")]
    kind: Text,
    /// For basic.
    username: Option<Text>,
    /// For basic.
    password: Option<Text>,
    /// For bearer.
    token: Option<Text>,
    /// For oauth2: where tokens come from.
    token_url: Option<Text>,
    /// For oauth2.
    client_id: Option<Text>,
    /// For oauth2.
    client_secret: Option<Text>,
    /// For oauth2 and google_service_account.
    scopes: Option<Vec<Text>>,
    /// For oauth2: more fields for each request to `token_url`, such as `audience`.
    token_params: Option<Table>,
    /// For oauth2: use this in place of the client credentials grant.
    refresh_token: Option<Text>,
    /// For oauth2: the page on which `paceline login` gets a refresh token.
    authorization_url: Option<Text>,
    /// For oauth2: more query parameters for `authorization_url`.
    authorization_params: Option<Table>,
    /// For oauth2: the loopback URL that is registered with the provider. Defaults to /callback on a free port.
    redirect_url: Option<Text>,
    /// For session: the URL to which the login is posted.
    login_url: Option<Text>,
    /// For session: the login's JSON body.
    json: Option<SpannedValue>,
    /// For session: the login's URL-encoded form.
    form: Option<Table>,
    /// For session: the login's headers.
    headers: Option<IndexMap<String, Text>>,
    /// For session: an expression on `reply` for a bearer token, which is sent in place of the cookies.
    token_from: Option<Text>,
    /// For google_service_account: the JSON key, or the path of its file.
    credentials: Option<Text>,
    /// For google_service_account: the user to act as, under domain-wide delegation.
    subject: Option<Text>,
}

impl AuthSettings {
    /// Refuses the types that yield no OAuth token, for a protocol that takes nothing else.
    pub(crate) fn check_oauth_type(&self, compiler: &Compiler<'_>) -> Result<(), Problem> {
        match self.kind.as_str() {
            kind @ (BASIC | SESSION) => Err(compiler
                .create_problem(&self.kind, format!("this step type has no {kind} auth"))
                .help("set `username` and `password` on the step, or use oauth2, google_service_account or bearer")),
            _ => Ok(()),
        }
    }

    pub(crate) fn compile(
        &self,
        connector: &Arc<Connector>,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<Auth, Problem> {
        self.check_keys(connector, compiler)?;
        // No value may depend on the row.
        let variable_names = std::mem::take(&mut compiler.variable_names);
        let auth = compiler.without_row_expressions(|compiler| self.compile_kind(connector, compiler, services));
        compiler.variable_names = variable_names;
        auth
    }

    fn compile_kind(
        &self,
        connector: &Arc<Connector>,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<Auth, Problem> {
        let issuer = match self.kind.as_str() {
            BASIC => {
                let (username, password) =
                    (render_or_empty(&self.username, compiler)?, render_or_empty(&self.password, compiler)?);
                return Ok(Auth::Fixed(create_basic_header(&username, &password, &compiler.secrets)));
            }
            BEARER => {
                let header = create_bearer_header(&render_or_empty(&self.token, compiler)?);
                return header.map(Auth::Fixed).map_err(|message| compiler.create_problem(&self.kind, message));
            }
            OAUTH => {
                let grant = self.compile_grant(compiler)?;
                Issuer::OAuth(OAuthClient::new(grant, &compiler.job.name, services.secret_store.clone()).into())
            }
            SESSION => Issuer::Session(self.compile_session_login(compiler)?.into()),
            _ => {
                let (credentials, scope) =
                    (render_or_empty(&self.credentials, compiler)?, self.render_scope(compiler)?);
                let subject = self.subject.as_ref().map(|text| compiler.constant(text)).transpose()?;
                let account = ServiceAccount::load(&credentials, &scope, subject.as_deref(), compiler);
                let span = self.credentials.as_ref().unwrap_or(&self.kind);
                Issuer::Google(account.map_err(|message| compiler.create_problem(span, message))?.into())
            }
        };
        let endpoint = TokenEndpoint::new(connector.clone(), compiler.secrets.clone());
        Ok(Auth::Issued(TokenSource::get_or_create(issuer, connector.client_certificate_hash.as_deref(), endpoint)))
    }

    fn compile_grant(&self, compiler: &mut Compiler<'_>) -> Result<Grant, Problem> {
        let redirect_url = match &self.redirect_url {
            Some(text) => Some(render_url(text, compiler)?)
                .filter(|url| url.scheme() == "http" && url.host_str().is_some_and(is_loopback))
                .ok_or_else(|| {
                    let problem = compiler.create_problem(text, "`redirect_url` must be an http:// URL on loopback");
                    problem.help("write it like http://localhost:8400/callback, and register it with the provider")
                })?,
            None => DEFAULT_REDIRECT_URL.parse().expect("a valid URL"),
        };
        let authorization = self.authorization_url.as_ref().map(|text| {
            let params = self.render_params(&self.authorization_params, compiler)?;
            Ok::<_, Problem>(Authorization { url: render_url(text, compiler)?, params, redirect_url })
        });
        let mut render = |text: &Option<Text>| text.as_ref().map(|text| render_credential(text, compiler)).transpose();
        Ok(Grant {
            authorization: authorization.transpose()?,
            client_id: render(&self.client_id)?.unwrap_or_default(),
            client_secret: render(&self.client_secret)?,
            refresh_token: render(&self.refresh_token)?,
            token_url: render_url(self.token_url.as_ref().expect("`check_keys` requires it"), compiler)?,
            scope: self.render_scope(compiler)?,
            token_params: self.render_params(&self.token_params, compiler)?,
        })
    }

    fn compile_session_login(&self, compiler: &mut Compiler<'_>) -> Result<SessionLogin, Problem> {
        let template = match (&self.json, &self.form) {
            (Some(value), None) => BodyTemplate::Json(compiler.json(value)?),
            (None, Some(table)) => BodyTemplate::Form(Fields::compile(table, compiler)?),
            (None, None) => BodyTemplate::None,
            _ => return Err(compiler.create_problem(&self.kind, "session auth takes `json` or `form`, not both")),
        };
        let mut headers = Headers::compile(&self.headers.clone().unwrap_or_default(), compiler)?;
        headers.insert_default(ACCEPT, HeaderValue::from_static("application/json, */*;q=0.9"));
        if let Some(media_type) = template.get_media_type() {
            headers.insert_default(CONTENT_TYPE, HeaderValue::from_static(media_type));
        }
        let constants = compiler.get_constants().clone();
        let to_problem = |message| compiler.create_problem(&self.kind, message);
        Ok(SessionLogin {
            headers: headers.to_map(&headers.render(&constants).map_err(to_problem)?),
            body: match template.render(&constants).map_err(to_problem)?.0 {
                Body::None => Body::Bytes(Bytes::new()),
                body => body,
            },
            url: render_url(self.login_url.as_ref().expect("`check_keys` requires it"), compiler)?,
            token_from: compiler.with_variables(&["reply"], |compiler| compiler.optional_expr(&self.token_from))?,
            constants,
        })
    }

    fn render_scope(&self, compiler: &mut Compiler<'_>) -> Result<String, Problem> {
        let scopes = self.scopes.iter().flatten().map(|scope| compiler.constant(scope));
        Ok(scopes.collect::<Result<Vec<_>, _>>()?.join(" "))
    }

    fn render_params(&self, table: &Option<Table>, compiler: &mut Compiler<'_>) -> Result<Params, Problem> {
        let Some(table) = table else { return Ok(Vec::new()) };
        let fields = Fields::compile(table, compiler)?;
        let pairs =
            fields.render(compiler.get_constants()).map_err(|message| compiler.create_problem(&self.kind, message))?;
        Ok(pairs.into_iter().map(|(name, value)| (name.into_owned(), value)).collect())
    }

    // Validated manually, because a tagged enum loses the spans of its values.
    fn check_keys(&self, connector: &Connector, compiler: &Compiler<'_>) -> Result<(), Problem> {
        let kind = self.kind.as_str();
        let problem = |message: String| compiler.create_problem(&self.kind, message);
        let kinds = [BASIC, BEARER, OAUTH, SESSION, GOOGLE];
        if !kinds.contains(&kind) {
            return Err(
                problem(format!("there is no auth type `{kind}`")).help(paceline_job::suggest_name(kind, kinds))
            );
        }
        let needs_secret = self.refresh_token.is_none()
            && self.authorization_url.is_none()
            && self.token_params.is_none()
            && connector.client_certificate_hash.is_none();
        let has_login_key = self.authorization_params.is_some() || self.redirect_url.is_some();
        for (key, is_set, owner, is_required) in [
            ("username", self.username.is_some(), BASIC, true),
            ("password", self.password.is_some(), BASIC, false),
            ("token", self.token.is_some(), BEARER, true),
            ("token_url", self.token_url.is_some(), OAUTH, true),
            ("client_id", self.client_id.is_some(), OAUTH, true),
            ("client_secret", self.client_secret.is_some(), OAUTH, needs_secret),
            ("scopes", self.scopes.is_some(), if kind == GOOGLE { GOOGLE } else { OAUTH }, kind == GOOGLE),
            ("token_params", self.token_params.is_some(), OAUTH, false),
            ("refresh_token", self.refresh_token.is_some(), OAUTH, false),
            ("authorization_url", self.authorization_url.is_some(), OAUTH, has_login_key),
            ("authorization_params", self.authorization_params.is_some(), OAUTH, false),
            ("redirect_url", self.redirect_url.is_some(), OAUTH, false),
            ("login_url", self.login_url.is_some(), SESSION, true),
            ("json", self.json.is_some(), SESSION, false),
            ("form", self.form.is_some(), SESSION, false),
            ("headers", self.headers.is_some(), SESSION, false),
            ("token_from", self.token_from.is_some(), SESSION, false),
            ("credentials", self.credentials.is_some(), GOOGLE, true),
            ("subject", self.subject.is_some(), GOOGLE, false),
        ] {
            if is_set && owner != kind {
                return Err(problem(format!("`{key}` belongs to {owner} auth, not {kind}")));
            }
            if !is_set && is_required && owner == kind {
                return Err(problem(format!("{kind} auth needs `{key}`")));
            }
        }
        Ok(())
    }
}

fn render_or_empty(text: &Option<Text>, compiler: &mut Compiler<'_>) -> Result<String, Problem> {
    text.as_ref().map_or(Ok(String::new()), |text| render_credential(text, compiler))
}

fn render_url(text: &Text, compiler: &mut Compiler<'_>) -> Result<Url, Problem> {
    parse_url(&render_credential(text, compiler)?).map_err(|message| compiler.create_problem(text, message))
}
