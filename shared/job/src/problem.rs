//! A user-facing error with a source span, a message and a suggested fix.

use std::ops::Range;
use std::sync::Arc;

use miette::{Diagnostic, GraphicalReportHandler, GraphicalTheme, NamedSource, SourceSpan};

#[derive(Debug, Clone, thiserror::Error, Diagnostic)]
#[error("{message}")]
pub struct Problem {
    pub message: String,
    #[help]
    pub help: Option<String>,
    #[source_code]
    file: Option<Arc<NamedSource<Arc<str>>>>,
    #[label]
    span: Option<SourceSpan>,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), help: None, file: None, span: None }
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    pub(crate) fn with_location(mut self, name: &str, text: &Arc<str>, span: Range<usize>) -> Self {
        self.file = Some(Arc::new(NamedSource::new(name, text.clone())));
        self.span = Some(span.into());
        self
    }

    /// The message with its excerpt and help, as plain text.
    pub fn render(&self) -> String {
        let mut theme = GraphicalTheme::unicode_nocolor();
        theme.characters.error = "error:".into();
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false).with_context_lines(1);
        let mut text = String::new();
        match handler.render_report(&mut text, self) {
            Ok(()) => text.trim().to_owned(),
            Err(_) => self.message.clone(),
        }
    }
}

/// Suggests the entry of `known` that is most similar to `unknown_name`, or lists the entries if none is similar.
pub fn suggest_name<S: AsRef<str>>(unknown_name: &str, known: impl IntoIterator<Item = S>) -> String {
    const MAX_LISTED_NAMES: usize = 30;
    let known: Vec<S> = known.into_iter().collect();
    let similarity = |name: &str| strsim::jaro_winkler(&unknown_name.to_lowercase(), &name.to_lowercase());
    let nearest =
        known.iter().map(|name| (similarity(name.as_ref()), name.as_ref())).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        None => "none are defined".into(),
        Some((score, name)) if score > 0.8 => format!("did you mean `{name}`?"),
        Some(_) => {
            let listed: Vec<String> =
                known.iter().take(MAX_LISTED_NAMES).map(|name| format!("`{}`", name.as_ref())).collect();
            let more = if known.len() > MAX_LISTED_NAMES { ", ..." } else { "" };
            format!("choose from {}{more}", listed.join(", "))
        }
    }
}
