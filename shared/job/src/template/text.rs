//! A template that renders to text, escaping each value for its context.

use std::sync::Arc;

use minijinja::machinery::parse_expr;
use minijinja::{Environment, ErrorKind};

use super::escape::SlotEscape;
use super::expr::describe_undefined_reference;
use super::fragments::{Fragment, SplitTemplate, split_template};
use super::markup::MarkupAnalysis;
use super::printer::{Printer, is_presence_test};
use super::{Escape, Expr, JINJA, describe_jinja_error, find_references};
use crate::value::is_omitted_marker;
use crate::{Scope, value_to_text};

#[derive(Debug, Clone)]
pub struct Template(Representation);

#[derive(Debug, Clone)]
enum Representation {
    Parts(Vec<Part>),
    /// A template with `{% %}` blocks, as the only one in its environment.
    Blocks {
        jinja: Arc<Environment<'static>>,
        source: String,
    },
}

#[derive(Debug, Clone)]
enum Part {
    Literal(String),
    Value(Expr, SlotEscape),
}

impl Template {
    pub(crate) fn compile(source: &str, escape: Escape, constants: &Scope) -> Result<Self, String> {
        let SplitTemplate { fragments, bindings, has_blocks } = split_template(source)?;
        // A template that is only a slot produces a whole document, not a value inside one.
        let is_whole_document = matches!(escape, Escape::Json | Escape::Xml | Escape::Form)
            && fragments
                .iter()
                .filter(|fragment| !matches!(fragment, Fragment::Literal(text) if text.trim().is_empty()))
                .count()
                == 1;
        let mut context = SlotEscape::at_start(if is_whole_document { Escape::None } else { escape });
        let (mut parts, mut replacements) = (Vec::new(), Vec::new());
        let get_slot_range = |fragment: &Fragment| {
            if let Fragment::Slot { range, .. } = fragment { Some(range.clone()) } else { None }
        };
        let slot_ranges: Vec<_> = fragments.iter().filter_map(get_slot_range).collect();
        for fragment in fragments {
            match fragment {
                Fragment::Literal(text) => {
                    context = context.advance_over(&text);
                    parts.push(Part::Literal(text));
                }
                Fragment::Slot { range, is_captured } => {
                    // Captured text is percent-encoded as a whole, where it is output.
                    let context = if is_captured && context == SlotEscape::Url { SlotEscape::None } else { context };
                    let (expression, escape) = match context {
                        SlotEscape::None | SlotEscape::Html => (source[range.clone()].to_owned(), context),
                        SlotEscape::Url => choose_url_escaping(&source[range.clone()]),
                        _ => MarkupAnalysis::new(context, source, &bindings, constants)
                            .choose_slot_escaping(&source[range.clone()])?,
                    };
                    parts.push(Part::Value(Expr::compile(&expression)?, escape));
                    if has_blocks {
                        let checked = add_type_checks(&expression, false);
                        replacements.push((range, format!(" ({checked}) | {} ", escape.get_filter_name())));
                    }
                }
                Fragment::TagExpression { range, is_condition, body_end } => {
                    let expression = &source[range.clone()];
                    let mut body_slots = slot_ranges.iter().filter(|slot| (range.end..body_end).contains(&slot.start));
                    let is_boolean =
                        is_condition && !body_slots.any(|slot| is_presence_test(expression, &source[slot.clone()]));
                    replacements.push((range, add_type_checks(expression, is_boolean)));
                }
            }
        }
        JINJA.template_from_str(source).map_err(|error| describe_jinja_error(&error))?;
        if !has_blocks {
            return Ok(Self(Representation::Parts(parts)));
        }
        let mut rewritten = source.to_owned();
        replacements.into_iter().rev().for_each(|(range, text)| rewritten.replace_range(range, &text));
        if !matches!(escape, Escape::None | Escape::Url) {
            // This marks the output of `set` blocks and macros as safe, so that it is not escaped a second time.
            rewritten = format!("{{% autoescape true %}}{rewritten}{{% endautoescape %}}");
        }
        let mut jinja = JINJA.clone();
        jinja.add_template_owned("template", rewritten).map_err(|error| describe_jinja_error(&error))?;
        Ok(Self(Representation::Blocks { jinja: Arc::new(jinja), source: source.to_owned() }))
    }

    pub(crate) fn from_expr(expr: Expr) -> Self {
        Self(Representation::Parts(vec![Part::Value(expr, SlotEscape::None)]))
    }

    /// The expression, if the template is exactly one.
    pub fn as_expr(&self) -> Option<&Expr> {
        match &self.0 {
            Representation::Parts(parts) if let [Part::Value(expr, _)] = parts.as_slice() => Some(expr),
            _ => None,
        }
    }

    pub(crate) fn has_blocks(&self) -> bool {
        matches!(self.0, Representation::Blocks { .. })
    }

    /// Renders the part of a URL template that precedes the first data value, and returns whether that is the whole.
    pub fn render_constant_prefix(&self, scope: &Scope) -> Result<(String, bool), String> {
        let parts = match &self.0 {
            Representation::Parts(parts) => parts,
            Representation::Blocks { source, .. } => {
                let before_blocks = Self::compile(&source[..source.find("{%").unwrap_or(0)], Escape::Url, scope)?;
                return Ok((before_blocks.render_constant_prefix(scope)?.0, false));
            }
        };
        let constant_count = parts.iter().take_while(|part| !matches!(part, Part::Value(_, SlotEscape::Url))).count();
        Ok((render_parts(&parts[..constant_count], scope)?, constant_count == parts.len()))
    }

    /// Renders without escaping. `None` if `omit_if_blank` omits the value.
    pub fn render_optional(&self, scope: &Scope) -> Result<Option<String>, String> {
        let Some(expr) = self.as_expr() else { return self.render(scope).map(Some) };
        let value = expr.eval(scope)?;
        (!is_omitted_marker(&value)).then(|| value_to_text(&value).map(String::from)).transpose()
    }

    pub fn render(&self, scope: &Scope) -> Result<String, String> {
        match &self.0 {
            Representation::Parts(parts) => render_parts(parts, scope),
            Representation::Blocks { jinja, source } => {
                let context = scope.create_context(source);
                let rendered = jinja.get_template("template").and_then(|template| template.render(context));
                rendered.map_err(|error| match error.kind() {
                    ErrorKind::UndefinedError => describe_undefined_reference(source, false, scope),
                    _ => describe_jinja_error(&error),
                })
            }
        }
    }
}

fn render_parts(parts: &[Part], scope: &Scope) -> Result<String, String> {
    let mut out = String::with_capacity(64);
    for part in parts {
        match part {
            Part::Literal(text) => out.push_str(text),
            Part::Value(expr, escape) => escape.write_value(&mut out, &expr.eval(scope)?)?,
        }
    }
    Ok(out)
}

/// The expression to evaluate and its escaping. In a URL, vars and secrets are not encoded.
fn choose_url_escaping(expression: &str) -> (String, SlotEscape) {
    let names = find_references(expression, true);
    let is_constant = |root: &str| ["vars", "secret", "if", "else", "or", "and", "not", "in", "is"].contains(&root);
    if names.iter().all(|name| name.is_filter || is_constant(&name.root)) {
        return (expression.to_owned(), SlotEscape::None);
    }
    // Encoding twice would change the value.
    let unencoded = expression.trim_end().strip_suffix("urlencode").and_then(|rest| rest.trim_end().strip_suffix('|'));
    (unencoded.unwrap_or(expression).to_owned(), SlotEscape::Url)
}

/// A syntax error is left for the template's own parser to report.
fn add_type_checks(expression: &str, is_condition: bool) -> String {
    match parse_expr(expression) {
        Ok(tree) if is_condition => Printer::Checked.format_condition(&tree),
        Ok(tree) => Printer::Checked.format_node(&tree),
        Err(_) => expression.to_owned(),
    }
}

/// The source of each expression in the slots and tags of a template.
pub(crate) fn list_expression_sources(source: &str) -> Vec<&str> {
    let fragments = split_template(source).map_or_default(|split| split.fragments);
    let get_source = |fragment| match fragment {
        Fragment::Literal(_) => None,
        Fragment::Slot { range, .. } | Fragment::TagExpression { range, .. } => Some(source[range].trim()),
    };
    fragments.into_iter().filter_map(get_source).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Globals;

    #[test]
    fn html_values_are_escaped_exactly_once() {
        let scope = Scope::from_globals(Arc::new(Globals::new(&Default::default(), &Default::default())));
        for (source, expected) in [
            ("{% set x %}<b>{{ v }}</b>{% endset %}{{ x }}{{ x | safe }}", "<b>&amp;</b><b>&amp;</b>"),
            ("{% macro bold(x) %}<b>{{ x }}</b>{% endmacro %}{{ bold(v) }}", "<b>&amp;</b>"),
            ("{% if v -%} {{- [v, v] | map('e') | join('<br>') | safe -}} {%- endif %}\n", "&amp;<br>&amp;\n"),
            ("{% with a = v, b = 1 %}{{ ('<b>' ~ a | e) | safe }}{{ '<' ~ a }}{% endwith %}", "<b>&amp;&lt;&amp;"),
        ] {
            let template = Template::compile(source, Escape::Html, &scope).unwrap();
            assert_eq!(template.render(&scope.with_variable("v", "&".into())).as_deref(), Ok(expected), "{source}");
        }
    }
}
