//! The keys of an `http` step.

use http::Method;
use indexmap::IndexMap;
use paceline_job::{Compiler, Escape, Problem, SpannedValue, StepEntry, Text};
use schemars::JsonSchema;
use serde::Deserialize;

use super::auth::AuthSettings;
use super::body::{BodyTemplate, PartTemplate};
use super::fields::Fields;
use super::request::has_default_body;
use crate::Services;
use crate::files::Root;
use crate::tls::TlsSettings;

/// Calls an HTTP API.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A template. Values from rows and steps are percent-encoded.
    pub url: Text,
    /// Defaults to POST.
    pub method: Option<Text>,
    /// The hosts that a row may choose, such as "*.example.com".
    #[serde(default)]
    pub allow_hosts: Vec<Text>,
    /// Added to the URL. A list repeats its name, and `omit_if_blank` leaves it out.
    #[serde(default)]
    pub query: IndexMap<String, SpannedValue>,
    /// A template for each header.
    #[serde(default)]
    pub headers: IndexMap<String, Text>,
    /// A JSON body. A POST, PUT or PATCH with no body given sends the row.
    pub json: Option<SpannedValue>,
    /// A URL-encoded form as the body.
    pub form: Option<IndexMap<String, SpannedValue>>,
    /// A multipart form as the body. A part written { file = "NAME" } is a file under `root`.
    pub multipart: Option<IndexMap<String, SpannedValue>>,
    /// Text as the body.
    pub text: Option<Text>,
    /// The name of a file under `root`, streamed as the body.
    pub file: Option<Text>,
    /// The name of a file under `root`, to which the reply's body is written.
    pub save: Option<Text>,
    /// The directory, or s3://BUCKET/PREFIX, that contains every file this step reads or writes.
    pub root: Option<Text>,
    pub auth: Option<AuthSettings>,
    /// A proxy's URL, or "" for none. Defaults to what HTTP_PROXY, HTTPS_PROXY and NO_PROXY say.
    pub proxy: Option<Text>,
    /// A certificate authority to trust beside the system's: PEM text, or a file of it.
    pub ca: Option<Text>,
    /// A client certificate: PEM text, or a file of it.
    pub client_cert: Option<Text>,
    /// The certificate's private key, unless `client_cert` holds it: PEM text, or a file of it.
    pub client_key: Option<Text>,
    /// Statuses that count as success beside 2xx.
    #[serde(default)]
    pub also_ok: Vec<u16>,
    /// An expression on `reply`. A 2xx response for which it is false fails the row.
    pub ok_if: Option<Text>,
    /// An expression on `reply`, for APIs that throttle with another status than 429.
    pub throttled_if: Option<Text>,
    /// What to keep in place of the status and body: an expression on `reply`, or a table of templates.
    pub output: Option<SpannedValue>,
}

impl Settings {
    /// The settings of a step that has only a `url`.
    pub fn new(url: Text) -> Self {
        Self {
            url,
            method: None,
            allow_hosts: Vec::new(),
            query: IndexMap::new(),
            headers: IndexMap::new(),
            json: None,
            form: None,
            multipart: None,
            text: None,
            file: None,
            save: None,
            root: None,
            auth: None,
            proxy: None,
            ca: None,
            client_cert: None,
            client_key: None,
            also_ok: Vec::new(),
            ok_if: None,
            throttled_if: None,
            output: None,
        }
    }

    pub(super) fn get_tls_settings(&self) -> TlsSettings<'_> {
        TlsSettings { ca: &self.ca, client_cert: &self.client_cert, client_key: &self.client_key }
    }

    /// Whether any part of the request carries a credential.
    pub(super) fn has_credentials(&self) -> bool {
        let fields = self.form.iter().chain(&self.multipart).chain([&self.query]).flat_map(IndexMap::values);
        let values = fields.chain(&self.json).map(|value| value.to_json().to_string());
        let texts = self.headers.values().chain(&self.text).chain([&self.url]).map(|text| text.as_str().to_owned());
        let is_credential_header =
            |name: &String| ["authorization", "cookie", "x-api-key"].contains(&name.to_lowercase().as_str());
        self.auth.is_some()
            || self.headers.keys().any(is_credential_header)
            || values.chain(texts).any(|text| text.contains("secret("))
    }

    pub(super) fn compile_method(&self, default: Method, compiler: &mut Compiler<'_>) -> Result<Method, Problem> {
        const KNOWN: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
        let Some(text) = &self.method else { return Ok(default) };
        let name = compiler.constant(text)?.to_uppercase();
        name.parse().ok().filter(|_| KNOWN.contains(&name.as_str())).ok_or_else(|| {
            compiler
                .create_problem(text, format!("there is no method `{name}`"))
                .help(paceline_job::suggest_name(&name, KNOWN))
        })
    }

    pub(super) fn compile_body(
        &self,
        method: &Method,
        content_type: Option<&str>,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<BodyTemplate, Problem> {
        let mut given = Vec::new();
        if let Some(value) = &self.json {
            given.push(BodyTemplate::Json(compiler.json(value)?));
        }
        if let Some(table) = &self.form {
            given.push(BodyTemplate::Form(Fields::compile(table, compiler)?));
        }
        if let Some(text) = &self.text {
            given.push(BodyTemplate::Text(compiler.escaped(text, choose_text_escape(content_type, entry))?));
        }
        if let Some(name) = &self.file {
            given.push(BodyTemplate::File(
                Root::compile(&self.root, name.span(), compiler, services)?,
                compiler.template(name)?,
            ));
        }
        if let Some(table) = &self.multipart {
            let part = |(name, value): (&String, &SpannedValue)| {
                let root = |compiler: &mut Compiler<'_>| Root::compile(&self.root, value.span(), compiler, services);
                Ok((name.clone(), PartTemplate::compile(name, value, compiler, root)?))
            };
            given.push(BodyTemplate::Multipart(table.iter().map(part).collect::<Result<_, Problem>>()?));
        }
        if given.len() > 1 {
            let problem = compiler.job.create_problem(entry.span.clone(), "this step has more than one body");
            return Err(problem.help("keep one of `json`, `form`, `multipart`, `text` and `file`"));
        }
        Ok(given.pop().unwrap_or(if has_default_body(method) { BodyTemplate::Row } else { BodyTemplate::None }))
    }
}

/// The escaping for the values in a `text` body.
fn choose_text_escape(content_type: Option<&str>, entry: &StepEntry) -> Escape {
    let essence = content_type.unwrap_or_default().split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    match essence.as_str() {
        _ if essence.contains("json") => Escape::Json,
        _ if essence.ends_with("xml") => Escape::Xml,
        "application/x-www-form-urlencoded" => Escape::Form,
        _ if entry.spec.batch.is_some() => Escape::Line,
        _ => Escape::None,
    }
}
