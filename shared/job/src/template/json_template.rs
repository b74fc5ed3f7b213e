//! A JSON value whose strings are templates.

use bytes::Bytes;

use super::{Expr, Template};
use crate::value::{OMITTED_MISUSE, is_omitted_marker};
use crate::{Scope, json};

/// Stored as constant JSON fragments that alternate with template slots.
#[derive(Debug, Clone, Default)]
pub struct JsonTemplate {
    slots: Vec<(Vec<u8>, TemplateSlot)>,
    tail: Vec<u8>,
}

#[derive(Debug, Clone)]
enum TemplateSlot {
    /// A string that is exactly one expression keeps that expression's type.
    /// `key_length` is that of the `"key":` that ends the preceding fragment, or 0 outside an object.
    Typed {
        expr: Expr,
        key_length: usize,
    },
    Text(Template),
}

impl JsonTemplate {
    pub(crate) fn compile<E>(
        tree: &serde_json::Value,
        template: &mut impl FnMut(&str) -> Result<Template, E>,
    ) -> Result<Self, E> {
        let mut compiled = Self::default();
        compiled.append_value(tree, 0, template)?;
        Ok(compiled)
    }

    fn append_value<E>(
        &mut self,
        tree: &serde_json::Value,
        key_length: usize,
        template: &mut impl FnMut(&str) -> Result<Template, E>,
    ) -> Result<(), E> {
        match tree {
            serde_json::Value::String(text) if text.contains('{') => {
                let template = template(text)?;
                let slot = template
                    .as_expr()
                    .cloned()
                    .map_or(TemplateSlot::Text(template), |expr| TemplateSlot::Typed { expr, key_length });
                self.slots.push((std::mem::take(&mut self.tail), slot));
            }
            serde_json::Value::Array(elements) => {
                self.tail.push(b'[');
                for element in elements {
                    json::write_comma(&mut self.tail);
                    self.append_value(element, 0, template)?;
                }
                self.tail.push(b']');
            }
            serde_json::Value::Object(fields) => {
                self.tail.push(b'{');
                for (key, value) in fields {
                    json::write_key(&mut self.tail, key);
                    self.append_value(value, serde_json::Value::from(key.as_str()).to_string().len() + 1, template)?;
                }
                self.tail.push(b'}');
            }
            fixed => self.tail.extend_from_slice(fixed.to_string().as_bytes()),
        }
        Ok(())
    }

    /// Whether a value that is exactly one expression reads the variable `name`.
    pub fn uses_variable(&self, name: &str) -> bool {
        self.slots.iter().any(|(_, slot)| matches!(slot, TemplateSlot::Typed { expr, .. } if expr.uses_variable(name)))
    }

    pub fn render(&self, scope: &Scope) -> Result<Bytes, String> {
        self.render_optional(scope)?.ok_or_else(|| OMITTED_MISUSE.into())
    }

    /// `None` if `omit_if_blank` omits the whole value.
    pub fn render_optional(&self, scope: &Scope) -> Result<Option<Bytes>, String> {
        let mut out = Vec::with_capacity(256);
        for (prefix, slot) in &self.slots {
            append_fragment(&mut out, prefix);
            match slot {
                TemplateSlot::Typed { expr, key_length } => match expr.eval(scope)? {
                    value if is_omitted_marker(&value) => {
                        out.truncate(out.len() - key_length);
                        out.pop_if(|last| *last == b',');
                    }
                    value => json::write_value(&mut out, &value)?,
                },
                TemplateSlot::Text(template) => json::write_str(&mut out, &template.render(scope)?),
            }
        }
        append_fragment(&mut out, &self.tail);
        Ok((!out.is_empty()).then(|| out.into()))
    }
}

/// Drops the fragment's leading comma if every earlier member of its object or array was omitted.
fn append_fragment(out: &mut Vec<u8>, fragment: &[u8]) {
    match (out.last(), fragment) {
        (Some(b'{' | b'['), [b',', rest @ ..]) => out.extend_from_slice(rest),
        _ => out.extend_from_slice(fragment),
    }
}
