//! A request's body: JSON, a form, text, a file, or a multipart mix of fields and files.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use paceline_engine::step::{Attempt, Failure};
use paceline_job::{Compiler, JsonTemplate, Problem, Scope, SpannedValue, Template, json};
use serde::Deserialize;

use super::fields::{Field, Fields, encode_form};
use crate::files::{FileRef, Root};

type ByteStream = BoxStream<'static, io::Result<Bytes>>;

#[derive(Clone)]
pub enum Body {
    None,
    Bytes(Bytes),
    /// Files are opened for each attempt, and streamed.
    Parts(Vec<BodyPart>),
}

#[derive(Clone)]
pub enum BodyPart {
    Bytes(Bytes),
    File(FileRef),
}

impl Body {
    /// The size of the pieces in which a larger body is handed to the connection.
    pub(super) const CHUNK_BYTES: usize = 64 * 1024;

    /// Opens the body's files, and returns its content with its length.
    pub(super) async fn open_stream(&self, attempt: &Attempt) -> Result<(ByteStream, u64), Failure> {
        let split = |bytes: Bytes| {
            let starts = stream::iter((0..bytes.len()).step_by(Self::CHUNK_BYTES));
            let length = bytes.len() as u64;
            (
                starts.map(move |start| Ok(bytes.slice(start..bytes.len().min(start + Self::CHUNK_BYTES)))).boxed(),
                length,
            )
        };
        let parts = match self {
            Body::None => &[][..],
            Body::Bytes(bytes) => return Ok(split(bytes.clone())),
            Body::Parts(parts) => parts,
        };
        let (mut streams, mut length) = (Vec::new(), 0);
        for part in parts {
            let (chunks, size) = match part {
                BodyPart::Bytes(bytes) => split(bytes.clone()),
                BodyPart::File(file) => file.open(attempt).await.map(|opened| (opened.chunks, opened.size))?,
            };
            length += size;
            streams.push(chunks);
        }
        Ok((stream::iter(streams).flatten().boxed(), length))
    }

    /// The body as text, with files by name.
    pub fn describe(&self) -> String {
        let part = |part: &BodyPart| match part {
            BodyPart::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            BodyPart::File(file) => format!("<the file {}>", file.name),
        };
        match self {
            Body::None => String::new(),
            Body::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            Body::Parts(parts) => parts.iter().map(part).collect(),
        }
    }
}

pub(super) enum BodyTemplate {
    None,
    /// The row, or `summary` in a hook without a row.
    Row,
    Json(JsonTemplate),
    Form(Fields),
    Text(Template),
    File(Arc<Root>, Template),
    Multipart(Vec<(String, PartTemplate)>),
}

impl BodyTemplate {
    /// The content type, if it is the same for every row.
    pub fn get_media_type(&self) -> Option<&'static str> {
        match self {
            Self::Row | Self::Json(_) => Some("application/json"),
            Self::Form(_) => Some("application/x-www-form-urlencoded"),
            Self::Text(_) => Some("text/plain; charset=utf-8"),
            Self::None | Self::File(..) | Self::Multipart(_) => None,
        }
    }

    /// Also returns the content type, if it depends on the row.
    pub fn render(&self, scope: &Scope) -> Result<(Body, Option<String>), String> {
        let bytes = match self {
            Self::None => return Ok((Body::None, None)),
            Self::Row => render_default_body(scope)?,
            Self::Json(template) => template.render(scope)?,
            Self::Form(fields) => encode_form(&fields.render(scope)?).into(),
            Self::Text(template) => template.render(scope)?.into(),
            Self::File(root, name) => {
                let file = root.resolve_file(&name.render(scope)?)?;
                let media_type = file.guess_media_type().to_owned();
                return Ok((Body::Parts(vec![BodyPart::File(file)]), Some(media_type)));
            }
            Self::Multipart(parts) => return render_multipart(parts, scope),
        };
        Ok((Body::Bytes(bytes), None))
    }
}

fn render_default_body(scope: &Scope) -> Result<Bytes, String> {
    let mut out = Vec::with_capacity(256);
    match scope.get("summary").or_else(|| scope.get("row")).filter(|value| !value.is_undefined()) {
        Some(value) => json::write_value(&mut out, &value)?,
        None => out.extend_from_slice(b"{}"),
    }
    Ok(out.into())
}

pub(super) enum PartTemplate {
    Field(Field),
    File(Arc<Root>, JsonTemplate),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FilePart {
    file: serde_json::Value,
    filename: Option<serde_json::Value>,
    content_type: Option<String>,
}

impl PartTemplate {
    /// The job's structure decides whether a part is a file, so row data cannot turn a field into a file reference.
    pub fn compile(
        name: &str,
        value: &SpannedValue,
        compiler: &mut Compiler<'_>,
        root: impl FnOnce(&mut Compiler<'_>) -> Result<Arc<Root>, Problem>,
    ) -> Result<Self, Problem> {
        let shape = value.to_json();
        if shape.get("file").is_none() {
            return Field::compile(name, value, compiler).map(Self::Field);
        }
        FilePart::deserialize(shape).map_err(|error| compiler.job.create_problem(value.span(), error.to_string()))?;
        Ok(Self::File(root(compiler)?, compiler.json(value)?))
    }
}

fn render_multipart(parts: &[(String, PartTemplate)], scope: &Scope) -> Result<(Body, Option<String>), String> {
    let quoted = |text: &str| text.replace('"', "%22").replace('\r', "%0D").replace('\n', "%0A").replace('\\', "%5C");
    let plain = |value: serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let mut rendered: Vec<(String, BodyPart)> = Vec::new();
    for (name, part) in parts {
        let head = format!("Content-Disposition: form-data; name=\"{}\"", quoted(name));
        match part {
            PartTemplate::Field(field) => {
                let values = field.render_values(scope)?;
                rendered.extend(values.into_iter().map(|value| (head.clone(), BodyPart::Bytes(value.into()))));
            }
            PartTemplate::File(root, template) => {
                let part: FilePart =
                    serde_json::from_slice(&template.render(scope)?).map_err(|error| error.to_string())?;
                let file = root.resolve_file(&plain(part.file))?;
                let filename = quoted(&part.filename.map_or_else(|| file.get_base_name().to_owned(), plain));
                let media_type = part.content_type.as_deref().unwrap_or(file.guess_media_type());
                super::headers::parse_header_value(&http::header::CONTENT_TYPE, media_type)?;
                rendered.push((
                    format!("{head}; filename=\"{filename}\"\r\nContent-Type: {media_type}"),
                    BodyPart::File(file),
                ));
            }
        }
    }
    let boundary = derive_boundary(&rendered, scope);
    let mut parts = Vec::new();
    for (head, content) in rendered {
        let head = BodyPart::Bytes(format!("--{boundary}\r\n{head}\r\n\r\n").into());
        parts.extend([head, content, BodyPart::Bytes(Bytes::from_static(b"\r\n"))]);
    }
    parts.push(BodyPart::Bytes(format!("--{boundary}--\r\n").into()));
    Ok((Body::Parts(parts), Some(format!("multipart/form-data; boundary={boundary}"))))
}

/// A hash of the run and the parts: stable across attempts, and not predictable by the author of a field or file.
fn derive_boundary(parts: &[(String, BodyPart)], scope: &Scope) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(scope.get("run").unwrap_or_default().to_string().as_bytes());
    for (head, content) in parts {
        hasher.update(head.as_bytes());
        if let BodyPart::Bytes(bytes) = content {
            hasher.update(bytes);
        }
    }
    hasher.finalize().to_hex()[..40].to_owned()
}
