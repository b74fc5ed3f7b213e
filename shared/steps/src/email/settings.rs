//! The keys of an `email` step.

use indexmap::IndexMap;
use paceline_job::{SpannedValue, Text};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::AuthSettings;

/// Sends an email through an SMTP server.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// smtp://HOST:PORT for STARTTLS, or smtps://HOST:PORT. It may hold USER:PASSWORD@.
    pub(super) url: Text,
    pub(super) username: Option<Text>,
    pub(super) password: Option<Text>,
    /// In place of `password`: the source of an OAuth token for `username`.
    pub(super) auth: Option<AuthSettings>,
    /// The name by which the client introduces itself. Defaults to the domain of `from`.
    pub(super) ehlo_name: Option<Text>,
    /// A certificate authority to trust beside the system's: PEM text, or a file of it.
    pub(super) ca: Option<Text>,
    /// A client certificate: PEM text, or a file of it.
    pub(super) client_cert: Option<Text>,
    /// The certificate's private key, unless `client_cert` holds it: PEM text, or a file of it.
    pub(super) client_key: Option<Text>,
    /// A template for one address, with or without a name.
    pub(super) from: Text,
    /// A template for one address, an expression for a list of addresses, or a list of those.
    pub(super) to: SpannedValue,
    /// Like `to`. One that is blank is left out.
    pub(super) cc: Option<SpannedValue>,
    /// Like `cc`.
    pub(super) bcc: Option<SpannedValue>,
    /// Like `cc`.
    pub(super) reply_to: Option<SpannedValue>,
    pub(super) subject: Text,
    /// A template for the plain text.
    pub(super) text: Option<Text>,
    /// A template for the HTML, in which values are escaped.
    pub(super) html: Option<Text>,
    /// The name of a file under `root`, or a list of them. One that is blank is left out.
    pub(super) attachments: Option<SpannedValue>,
    /// The directory, or s3://BUCKET/PREFIX, that contains the attachments.
    pub(super) root: Option<Text>,
    /// More headers, such as List-Unsubscribe.
    #[serde(default)]
    pub(super) headers: IndexMap<String, Text>,
}
