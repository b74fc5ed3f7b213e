//! Jinja templates and expressions, compiled once.

mod analysis;
mod escape;
mod expr;
mod fragments;
mod json_template;
mod markup;
mod printer;
mod references;
mod syntax_tree;
mod text;

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, UndefinedBehavior};

pub(crate) use analysis::ExpressionAnalysis;
pub use escape::{DATA_MARK, Escape};
pub use expr::Expr;
pub use json_template::JsonTemplate;
pub(crate) use references::{Reference, find_references, find_secret_names};
pub use text::Template;
pub(crate) use text::list_expression_sources;

/// The work limit of one evaluation. A unit is one instruction, or 64 bytes of data.
const MAX_FUEL: u64 = 4_000_000;

pub(crate) static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    jinja.set_syntax(create_syntax_config());
    // Both would print the whole scope, secrets included.
    jinja.set_debug(false);
    jinja.remove_global("debug");
    crate::filters::register_filters(&mut jinja);
    jinja.set_fuel(Some(MAX_FUEL));
    escape::register_escape_filters(&mut jinja);
    jinja
});

fn create_syntax_config() -> SyntaxConfig {
    SyntaxConfig::builder().keep_trailing_newline(true).build().expect("the default delimiters are valid")
}

fn describe_jinja_error(error: &minijinja::Error) -> String {
    if error.kind() == ErrorKind::OutOfFuel {
        return format!(
            "the template exceeds the limit of {MAX_FUEL} operations or {} MB of data",
            MAX_FUEL * 64 / 1_000_000
        );
    }
    error.detail().map_or_else(|| error.kind().to_string(), str::to_owned)
}
