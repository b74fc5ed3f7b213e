//! Renders and builds a row's message. A text is one address, so a cell's content cannot add a recipient.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::TryStreamExt;
use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::message::{Attachment, Body, Mailbox, MessageBuilder, MultiPart, SinglePart};
use lettre::{Address, Message};
use minijinja::value::ValueKind;
use paceline_engine::step::{Attempt, Cause, Failure};
use paceline_job::{
    Compiler, Escape, Problem, Scope, SpannedValue, StepEntry, Template, Text, trim_blank, value_to_text,
};

use super::settings::Settings;
use crate::Services;
use crate::files::{FileRef, Root};
use crate::net::create_row_failure;

/// A message is built in memory, and few servers accept a larger one.
const MAX_ATTACHED_BYTES: u64 = 25 << 20;

/// Relays replace `Message-ID`, but keep unknown headers.
const KEY_HEADER: &str = "X-Paceline-Key";

type AddAddress = fn(MessageBuilder, Mailbox) -> MessageBuilder;

pub struct MessageTemplate {
    from: Template,
    addresses: Vec<(&'static str, AddAddress, Template)>,
    /// The subject is the first.
    headers: Vec<(HeaderName, Template)>,
    text: Option<Template>,
    html: Option<Template>,
    attachments: Option<(Arc<Root>, Vec<Template>)>,
}

pub struct EmailMessage {
    from: Mailbox,
    addresses: Vec<(&'static str, AddAddress, Mailbox)>,
    headers: Vec<(HeaderName, String)>,
    text: Option<String>,
    html: Option<String>,
    attachments: Vec<FileRef>,
}

impl MessageTemplate {
    pub fn compile(
        settings: &Settings,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
        services: &Services,
    ) -> Result<Self, Problem> {
        if settings.text.is_none() && settings.html.is_none() {
            return Err(compiler.job.create_problem(entry.span.clone(), "an email needs `text`, `html` or both"));
        }
        let mut addresses = Vec::new();
        let fields: [(_, AddAddress, _); 4] = [
            ("To", MessageBuilder::to, Some(&settings.to)),
            ("Cc", MessageBuilder::cc, settings.cc.as_ref()),
            ("Bcc", MessageBuilder::bcc, settings.bcc.as_ref()),
            ("Reply-To", MessageBuilder::reply_to, settings.reply_to.as_ref()),
        ];
        for (field, add, value) in fields {
            for text in value.map(|value| get_string_list(value, compiler)).transpose()?.unwrap_or_default() {
                addresses.push((field, add, compile_address(&text, compiler)?));
            }
        }
        let mut headers = vec![(HeaderName::new_from_ascii_str("Subject"), compiler.template(&settings.subject)?)];
        for (name, text) in &settings.headers {
            headers.push((
                parse_header_name(name).map_err(|message| compiler.create_problem(text, message))?,
                compiler.template(text)?,
            ));
        }
        let attachments = settings.attachments.as_ref().map(|value| {
            let names = get_string_list(value, compiler)?
                .iter()
                .map(|name| compiler.template(name))
                .collect::<Result<_, _>>()?;
            Ok::<_, Problem>((Root::compile(&settings.root, value.span(), compiler, services)?, names))
        });
        Ok(Self {
            attachments: attachments.transpose()?,
            from: compile_address(&settings.from, compiler)?,
            text: compiler.optional_template(&settings.text)?,
            html: settings.html.as_ref().map(|html| compiler.escaped(html, Escape::Html)).transpose()?,
            addresses,
            headers,
        })
    }

    pub fn render(&self, scope: &Scope) -> Result<EmailMessage, String> {
        let render = |template: &Option<Template>| template.as_ref().map(|template| template.render(scope)).transpose();
        let mut message = EmailMessage {
            from: parse_mailbox(&self.from.render(scope)?)?,
            addresses: Vec::new(),
            headers: Vec::new(),
            text: render(&self.text)?,
            html: render(&self.html)?,
            attachments: Vec::new(),
        };
        for (field, add, template) in &self.addresses {
            for text in render_addresses(template, scope)?.iter().filter(|text| !trim_blank(text).is_empty()) {
                message.addresses.push((field, *add, parse_mailbox(text)?));
            }
        }
        if !message.addresses.iter().any(|(field, ..)| *field == "To") {
            return Err("`to` is blank".into());
        }
        for (name, template) in &self.headers {
            let text = template.render(scope)?.trim().to_owned();
            if text.contains(|c: char| c.is_control() && c != '\t') {
                return Err(format!("the header {name} cannot contain a line break or another control character"));
            }
            message.headers.push((name.clone(), text));
        }
        if let Some((root, names)) = &self.attachments {
            let names = names.iter().map(|name| name.render(scope)).collect::<Result<Vec<_>, _>>()?;
            message.attachments = names
                .iter()
                .filter(|name| !name.is_empty())
                .map(|name| root.resolve_file(name))
                .collect::<Result<_, _>>()?;
        }
        Ok(message)
    }
}

/// A template that is one expression may yield a list.
fn render_addresses(template: &Template, scope: &Scope) -> Result<Vec<String>, String> {
    match template.as_expr().map(|expr| expr.eval(scope)).transpose()? {
        Some(list) if matches!(list.kind(), ValueKind::Seq | ValueKind::Iterable) => {
            list.try_iter().into_iter().flatten().map(|entry| value_to_text(&entry).map(String::from)).collect()
        }
        _ => Ok(vec![template.render(scope)?]),
    }
}

fn get_string_list(value: &SpannedValue, compiler: &Compiler<'_>) -> Result<Vec<Text>, Problem> {
    value.as_texts().ok_or_else(|| compiler.job.create_problem(value.span(), "expected a string, or a list of strings"))
}

/// Validates a constant address at compile time.
fn compile_address(text: &Text, compiler: &mut Compiler<'_>) -> Result<Template, Problem> {
    if compiler.constant(text).is_ok() {
        let template = compiler.template(text)?;
        let help = "write it like \"Name <name@example.com>\", and several as a list";
        let to_problem = |message| compiler.create_problem(text, message).help(help);
        for address in render_addresses(&template, compiler.get_constants()).map_err(to_problem)? {
            (!address.trim().is_empty()).then(|| parse_mailbox(&address)).transpose().map_err(to_problem)?;
        }
        return Ok(template);
    }
    compiler.template(text)
}

fn parse_header_name(name: &str) -> Result<HeaderName, String> {
    const RESERVED_HEADERS: [&str; 10] =
        ["from", "sender", "to", "cc", "bcc", "reply-to", "subject", "date", "message-id", "mime-version"];
    let lower = name.to_lowercase();
    if RESERVED_HEADERS.contains(&lower.as_str())
        || lower.starts_with("content-")
        || name.eq_ignore_ascii_case(KEY_HEADER)
    {
        return Err(format!("{name} cannot be set in `headers`"));
    }
    let name_if_valid = HeaderName::new_from_ascii(name.to_owned()).ok().filter(|_| !name.contains(char::is_control));
    name_if_valid.ok_or_else(|| format!("`{name}` is not a valid header name"))
}

/// lettre encodes word by word. A reader would then drop the spaces between two encoded words, and decode a subject
/// that merely looks like one, so such a value is encoded as a whole.
fn encode_header(name: &HeaderName, text: &str) -> HeaderValue {
    // With the header's name and the delimiters, a line stays within the 76 characters that RFC 2047 allows.
    const MAX_WORD_BYTES: usize = 39;
    let is_subject = *name == "Subject";
    let has_repeated_space = text.contains("  ") || text.contains('\t');
    if !(has_repeated_space && (is_subject || !text.is_ascii()) || is_subject && text.contains("=?")) {
        return HeaderValue::new(name.clone(), text.to_owned());
    }
    let (mut words, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let (word, tail) = rest.split_at(rest.floor_char_boundary(MAX_WORD_BYTES));
        words.push(format!("=?utf-8?b?{}?=", BASE64_STANDARD.encode(word)));
        rest = tail;
    }
    HeaderValue::dangerous_new_pre_encoded(name.clone(), text.to_owned(), words.join("\r\n "))
}

/// Reads `address` or `Name <address>`. The name is any text, so `Doe, Jane` needs no quotes.
fn parse_mailbox(text: &str) -> Result<Mailbox, String> {
    let text = trim_blank(text);
    let (name, address) = text.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')).unwrap_or(("", text));
    let name = name.trim().trim_matches('"');
    let hides_another = name.contains(['<', '>']) || name.contains('@') && name.contains([',', ';']);
    let address = trim_blank(address).parse().ok().filter(|_| !hides_another && !text.contains(char::is_control));
    let address = address.ok_or_else(|| format!("`{text}` is not one email address"))?;
    Ok(Mailbox::new((!name.is_empty()).then(|| name.to_owned()), convert_domain_to_ascii(address)))
}

/// Every server accepts the IDNA form of a domain, and only some accept UTF-8.
fn convert_domain_to_ascii(address: Address) -> Address {
    let domain = (!address.domain().is_ascii()).then(|| url::Host::parse(address.domain()).ok()).flatten();
    domain.and_then(|domain| Address::new(address.user(), domain.to_string()).ok()).unwrap_or(address)
}

impl EmailMessage {
    /// The same for every attempt, so that a message in doubt can be looked for in the server's log.
    pub fn derive_message_id(&self, attempt: &Attempt) -> String {
        let domain =
            url::Host::parse(self.from.email.domain()).map_or("paceline.invalid".into(), |host| host.to_string());
        format!("<{}@{domain}>", attempt.key)
    }

    pub async fn build_mime_message(&self, message_id: &str, attempt: &Attempt) -> Result<Message, Failure> {
        let mut head = Message::builder().from(self.from.clone()).message_id(Some(message_id.to_owned()));
        head = head.raw_header(HeaderValue::new(HeaderName::new_from_ascii_str(KEY_HEADER), attempt.key.clone()));
        head = self.addresses.iter().fold(head, |head, (_, add, mailbox)| add(head, mailbox.clone()));
        head = self.headers.iter().fold(head, |head, (name, text)| head.raw_header(encode_header(name, text)));
        let mut parts: Vec<SinglePart> =
            [self.text.clone().map(SinglePart::plain), self.html.clone().map(SinglePart::html)]
                .into_iter()
                .flatten()
                .collect();
        let alternatives =
            |parts: Vec<SinglePart>| parts.into_iter().fold(MultiPart::alternative().build(), MultiPart::singlepart);
        let message = match (parts.len(), self.load_attachments(attempt).await?) {
            (1, files) if files.is_empty() => head.singlepart(parts.remove(0)),
            (_, files) if files.is_empty() => head.multipart(alternatives(parts)),
            (_, files) => head.multipart(
                files.into_iter().fold(MultiPart::mixed().multipart(alternatives(parts)), MultiPart::singlepart),
            ),
        };
        message.map_err(|error| create_row_failure(attempt, "email", error.to_string()))
    }

    async fn load_attachments(&self, attempt: &Attempt) -> Result<Vec<SinglePart>, Failure> {
        let (mut parts, mut total) = (Vec::new(), 0);
        for file in &self.attachments {
            let opened = file.open(attempt).await?;
            total += opened.size;
            if total > MAX_ATTACHED_BYTES {
                return Err(create_row_failure(
                    attempt,
                    "too large",
                    format!("the attachments are over the limit of {} MB", MAX_ATTACHED_BYTES >> 20),
                ));
            }
            let content: Vec<u8> = opened.chunks.map_ok(Vec::from).try_concat().await.map_err(|error| {
                Failure::new(Cause::Unavailable, "file", format!("cannot read {}: {error}", file.name))
            })?;
            // Base64 keeps a text file's line endings as they are.
            let body = Body::new_with_encoding(content, lettre::message::header::ContentTransferEncoding::Base64)
                .expect("base64 holds any bytes");
            let media_type = ContentType::parse(file.guess_media_type()).expect("known media types parse");
            parts.push(Attachment::new(file.get_base_name().to_owned()).body(body, media_type));
        }
        Ok(parts)
    }

    pub fn describe(&self) -> String {
        let mut lines = vec![format!("From: {}", self.from)];
        lines.extend(self.addresses.iter().map(|(field, _, mailbox)| format!("{field}: {mailbox}")));
        lines.extend(self.headers.iter().map(|(name, text)| format!("{name}: {text}")));
        lines.extend(self.attachments.iter().map(|file| format!("Attached: {}", file.name)));
        lines.extend(self.text.iter().chain(&self.html).map(|body| format!("\n{body}")));
        lines.join("\n")
    }
}
