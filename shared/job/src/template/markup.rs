//! Separates the markup that a job's author wrote in the expressions of a `text` body from the data, which is escaped.

use std::collections::HashSet;

use minijinja::Value;
use minijinja::machinery::ast::{BinOpKind, CallArg, Expr as Node, Filter};
use minijinja::machinery::parse_expr;
use minijinja::value::ValueKind;

use super::escape::SlotEscape;
use super::fragments::Binding;
use super::printer::Printer;
use super::syntax_tree::{list_children, list_variables};
use super::{Expr, JINJA};
use crate::Scope;

/// The filters whose result contains no text of their input.
const ENCODING_FILTERS: [&str; 12] =
    ["base64", "bool", "count", "float", "hmac", "int", "length", "md5", "sha1", "sha256", "tojson", "urlencode"];

pub(super) struct MarkupAnalysis<'a> {
    escape: SlotEscape,
    constants: &'a Scope,
    /// The variables that never hold unescaped data.
    verbatim_variables: HashSet<&'a str>,
    /// The local variables that may hold markup.
    markup_variables: HashSet<&'a str>,
}

impl<'a> MarkupAnalysis<'a> {
    /// `bindings` are those of the template `source`.
    pub fn new(escape: SlotEscape, source: &'a str, bindings: &[Binding<'a>], constants: &'a Scope) -> Self {
        let free_variables = match bindings {
            [] => HashSet::new(),
            _ => JINJA.template_from_str(source).map_or_default(|template| template.undeclared_variables(false)),
        };
        let local_variables =
            bindings.iter().map(|binding| binding.name).filter(|name| !free_variables.contains(*name));
        let verbatim_variables = local_variables.chain(["vars", "secret", "range"]).collect();
        let mut analysis = Self { escape, constants, verbatim_variables, markup_variables: HashSet::new() };
        let values: Vec<_> = bindings.iter().map(|binding| parse_expr(&source[binding.value.clone()?]).ok()).collect();
        // A loop can carry a value from a later binding to an earlier one.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (binding, value) in bindings.iter().zip(&values) {
                if !value.as_ref().is_some_and(|value| analysis.is_verbatim(value)) {
                    has_changed |= analysis.verbatim_variables.remove(binding.name);
                }
                if value.as_ref().is_some_and(|value| analysis.contains_markup(value)) {
                    has_changed |= analysis.markup_variables.insert(binding.name);
                }
            }
        }
        analysis
    }

    /// The expression to evaluate for a slot and its escaping, or an error if markup and data are inseparable in it.
    pub fn choose_slot_escaping(&self, expression: &str) -> Result<(String, SlotEscape), String> {
        match parse_expr(expression) {
            Ok(tree) if self.is_verbatim(&tree) => Ok((expression.to_owned(), SlotEscape::None)),
            Ok(tree) if self.contains_markup(&tree) => match self.mark_markup_safe(&tree) {
                Some(marked) => Ok((marked, self.escape)),
                None => Err(format!(
                    "`{}` mixes markup with data, and only data is escaped for the Content-Type; move the markup \
                     outside the {{{{ }}}}, or escape the data in the expression and write `(...) | safe`",
                    expression.trim()
                )),
            },
            _ => Ok((expression.to_owned(), self.escape)),
        }
    }

    /// The source of `node` with `| safe` on each part that is not to be escaped.
    fn mark_markup_safe(&self, node: &Node<'_>) -> Option<String> {
        let format_plain = |node: &Node<'_>| format!("({})", Printer::Plain.format_node(node));
        let mark = |node: &Node<'_>| self.mark_markup_safe(node);
        Some(match node {
            _ if !self.contains_markup(node) => format_plain(node),
            _ if self.is_verbatim(node) => format!("({} | safe)", format_plain(node)),
            Node::IfExpr(branch) => {
                let otherwise = branch.false_expr.as_ref().map_or(Some("''".to_owned()), mark)?;
                format!("({} if {} else {otherwise})", mark(&branch.true_expr)?, format_plain(&branch.test_expr))
            }
            Node::BinOp(binary) if matches!(binary.op, BinOpKind::ScOr) => {
                format!("({} or {})", mark(&binary.left)?, mark(&binary.right)?)
            }
            Node::Filter(filter) => {
                let input = format_plain(filter.expr.as_ref().filter(|input| !self.contains_markup(input))?);
                match (filter.name, &filter.args[..]) {
                    ("default" | "d", [CallArg::Pos(fallback)]) => format!("({input} | default({}))", mark(fallback)?),
                    ("default" | "d", [CallArg::Pos(fallback), CallArg::Pos(flag)]) => {
                        format!("({input} | default({}, {}))", mark(fallback)?, format_plain(flag))
                    }
                    ("join", [CallArg::Pos(separator)]) if self.is_verbatim(separator) => {
                        let escape_filter = self.escape.get_filter_name();
                        format!("({input} | map('{escape_filter}') | join({}) | safe)", format_plain(separator))
                    }
                    _ => return None,
                }
            }
            _ => return None,
        })
    }

    /// Whether the value of `node` consists only of the job's own text and of data that needs no further escaping.
    fn is_verbatim(&self, node: &Node<'_>) -> bool {
        match node {
            _ if self.is_escaped(node) => true,
            Node::Var(variable) => self.verbatim_variables.contains(variable.id),
            Node::GetAttr(access) if matches!(&access.expr, Node::Var(variable) if variable.id == "loop") => {
                !access.name.ends_with("item")
            }
            // Outside a JSON string, a blank number must be written as `null`.
            Node::Filter(filter) if matches!(filter.name, "int" | "length") => self.escape != SlotEscape::JsonValue,
            _ => list_output_children(node).into_iter().all(|child| self.is_verbatim(child)),
        }
    }

    /// Whether the expression itself escapes the value of `node`, or declares it safe.
    fn is_escaped(&self, node: &Node<'_>) -> bool {
        match (node, self.escape) {
            (Node::Slice(slice), SlotEscape::JsonString) => {
                matches!(&slice.expr, Node::Filter(filter) if filter.name == "tojson")
                    && slice.start.as_ref().and_then(Node::as_const) == Some(Value::from(1))
                    && slice.stop.as_ref().is_some_and(|stop| Printer::Plain.format_node(stop) == "-1")
            }
            (Node::Filter(filter), escape) => {
                let is_escape_filter = |name: &str| {
                    matches!(
                        (name, escape),
                        ("safe", _) | ("e" | "escape", SlotEscape::Xml) | ("urlencode", SlotEscape::Form)
                    )
                };
                match (filter.name, &filter.args[..]) {
                    ("map", [CallArg::Pos(name)]) => {
                        name.as_const().is_some_and(|name| name.as_str().is_some_and(is_escape_filter))
                    }
                    (name, _) => is_escape_filter(name),
                }
            }
            _ => false,
        }
    }

    /// Whether escaping the value of `node` could change the meaning of the job's own text, or escape data twice.
    fn contains_markup(&self, node: &Node<'_>) -> bool {
        match node {
            _ if self.is_escaped(node) => true,
            Node::Const(constant) => self.is_markup_value(&constant.value),
            Node::Var(variable) if variable.id != "vars" => self.markup_variables.contains(variable.id),
            _ if let Some(value) = self.evaluate_vars(node) => self.is_markup_value(&value),
            Node::Filter(filter) => self.filter_outputs_markup(filter, &list_children(node)),
            _ => list_output_children(node).into_iter().any(|child| self.contains_markup(child)),
        }
    }

    /// `operands` are the filter's input and arguments.
    fn filter_outputs_markup(&self, filter: &Filter<'_>, operands: &[&Node<'_>]) -> bool {
        operands.iter().enumerate().any(|(index, operand)| match (filter.name, index) {
            (name, _) if ENCODING_FILTERS.contains(&name) => false,
            // `%02d` is not percent-encoding.
            ("format", 0) if let Some(pattern) = operand.as_const() => {
                self.escape.is_markup(&pattern.to_string().replace("%+", "").replace('%', ""))
            }
            (_, 0) | ("default" | "d" | "join" | "format", _) | ("replace" | "regex_replace", 2) => {
                self.contains_markup(operand)
            }
            _ => false,
        })
    }

    /// The value of `node`, if it reads `vars` and no other variable.
    fn evaluate_vars(&self, node: &Node<'_>) -> Option<Value> {
        let variables = list_variables(node);
        let reads_only_vars = !variables.is_empty() && variables.iter().all(|name| *name == "vars");
        reads_only_vars.then(|| Expr::compile(&Printer::Plain.format_node(node)).ok())?.map(|expr| {
            // A missing var has no markup.
            expr.lookup(self.constants).unwrap_or_default()
        })
    }

    fn is_markup_value(&self, value: &Value) -> bool {
        let mut elements = value.try_iter().into_iter().flatten();
        match value.kind() {
            ValueKind::Map => elements.any(|key| self.is_markup_value(&value.get_item(&key).unwrap_or_default())),
            ValueKind::Seq | ValueKind::Iterable => elements.any(|element| self.is_markup_value(&element)),
            _ => value.as_str().is_some_and(|text| self.escape.is_markup(text)),
        }
    }
}

/// The subexpressions whose text can be part of the value of `node`, unlike conditions and subscripts.
fn list_output_children<'n, 'a>(node: &'n Node<'a>) -> Vec<&'n Node<'a>> {
    match node {
        Node::IfExpr(branch) => [&branch.true_expr].into_iter().chain(&branch.false_expr).collect(),
        Node::BinOp(binary) => match binary.op {
            BinOpKind::ScAnd => vec![&binary.right],
            BinOpKind::ScOr | BinOpKind::Concat | BinOpKind::Add | BinOpKind::Mul => list_children(node),
            _ => Vec::new(),
        },
        Node::GetItem(access) => vec![&access.expr],
        Node::Slice(slice) => vec![&slice.expr],
        Node::UnaryOp(_) | Node::Compare(_) | Node::Test(_) => Vec::new(),
        _ => list_children(node),
    }
}
