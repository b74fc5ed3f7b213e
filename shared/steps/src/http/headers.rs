//! A step's headers. Those that are the same for every row are built once.

use http::header::{CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, TRANSFER_ENCODING};
use indexmap::IndexMap;
use paceline_job::{Compiler, Escape, Problem, Scope, Template, Text};

pub type Header = (HeaderName, HeaderValue);

pub struct Headers {
    constant: Vec<Header>,
    templated: Vec<(HeaderName, Template)>,
}

/// The error omits `text`, which may contain a secret.
pub fn parse_header_value(name: &HeaderName, text: &str) -> Result<HeaderValue, String> {
    HeaderValue::from_bytes(text.as_bytes())
        .map_err(|_| format!("the header {name} cannot contain a line break or another control character"))
}

impl Headers {
    pub fn compile(table: &IndexMap<String, Text>, compiler: &mut Compiler<'_>) -> Result<Self, Problem> {
        let mut headers = Self { constant: Vec::new(), templated: Vec::new() };
        for (name, text) in table {
            let name = HeaderName::from_bytes(name.as_bytes())
                .map_err(|_| compiler.create_problem(text, format!("`{name}` is not a valid header name")))?;
            let (template, constants) = (compiler.template(text)?, compiler.get_constants());
            if template.render_optional(constants) == Ok(None)
                && !template
                    .as_expr()
                    .is_some_and(|expr| compiler.variable_names.iter().any(|name| expr.uses_variable(name)))
            {
                continue;
            }
            let prefix = compiler.escaped(text, Escape::Url)?.render_constant_prefix(compiler.get_constants());
            let (prefix, is_constant) = prefix.map_err(|message| compiler.create_problem(text, message))?;
            if name == CONTENT_LENGTH || name == TRANSFER_ENCODING || name == HOST && !is_constant {
                return Err(compiler
                    .create_problem(text, format!("Paceline sets {name} itself"))
                    .help("leave this header out"));
            }
            if is_constant {
                let value = parse_header_value(&name, prefix.trim())
                    .map_err(|message| compiler.create_problem(text, message))?;
                headers.constant.push((name, value));
            } else {
                headers.templated.push((name, template));
            }
        }
        Ok(headers)
    }

    pub fn contains(&self, name: &HeaderName) -> bool {
        self.constant
            .iter()
            .map(|(name, _)| name)
            .chain(self.templated.iter().map(|(name, _)| name))
            .any(|set| set == name)
    }

    /// Adds a header unless the job sets it.
    pub fn insert_default(&mut self, name: HeaderName, value: HeaderValue) {
        if !self.contains(&name) {
            self.constant.push((name, value));
        }
    }

    /// The headers that depend on the row.
    pub fn render(&self, scope: &Scope) -> Result<Vec<Header>, String> {
        let mut headers = Vec::new();
        for (name, template) in &self.templated {
            if let Some(text) = template.render_optional(scope)? {
                headers.push((name.clone(), parse_header_value(name, &text)?));
            }
        }
        Ok(headers)
    }

    pub fn get_constant(&self, name: &HeaderName) -> Option<&str> {
        self.constant.iter().find(|(other, _)| other == name)?.1.to_str().ok()
    }

    pub fn chain_row_headers<'a>(&'a self, row_headers: &'a [Header]) -> impl Iterator<Item = &'a Header> {
        self.constant.iter().chain(row_headers)
    }

    pub fn to_map(&self, row_headers: &[Header]) -> HeaderMap {
        // Capacity for the headers that the client adds, to avoid reallocation.
        const CLIENT_HEADER_COUNT: usize = 5;
        let mut map = HeaderMap::with_capacity(self.constant.len() + row_headers.len() + CLIENT_HEADER_COUNT);
        for (name, value) in self.chain_row_headers(row_headers) {
            map.append(name, value.clone());
        }
        map
    }
}
