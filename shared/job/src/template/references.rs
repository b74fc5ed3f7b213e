//! Finds the names that a template uses, so that they can be checked before a run.

use std::ops::Range;
use std::sync::LazyLock;

use minijinja::machinery::{Span, Token, tokenize};
use regex::Regex;

/// A name and the literal keys after it, such as `row['First Name']`.
#[derive(Debug, Clone)]
pub(crate) struct Reference {
    pub root: String,
    pub keys: Vec<String>,
    pub span: Range<usize>,
    /// Followed by `| default` or `is defined`, so it may be missing.
    pub optional: bool,
    pub is_filter: bool,
    /// Followed by `(`; `keys` then holds the first argument if that is a literal.
    pub is_call: bool,
}

fn get_string_literal<'a>(token: &'a Token<'_>) -> Option<&'a str> {
    match token {
        Token::Str(text) => Some(text),
        Token::String(text) => Some(text),
        _ => None,
    }
}

pub(crate) fn find_references(source: &str, is_expression: bool) -> Vec<Reference> {
    let (tokens, spans): (Vec<Token<'_>>, Vec<Span>) =
        tokenize(source, is_expression, super::create_syntax_config()).map_while(Result::ok).unzip();
    let mut found = Vec::new();
    for (start, token) in tokens.iter().enumerate() {
        let before = start.checked_sub(1).map(|index| &tokens[index]);
        let (Token::Ident(root), false) = (token, matches!(before, Some(Token::Dot))) else { continue };
        let (mut keys, mut next) = (Vec::new(), start + 1);
        loop {
            let (key, length) = match &tokens[next..] {
                [Token::Dot, Token::Ident(key), ..] => (Some(*key), 2),
                [Token::BracketOpen, key, Token::BracketClose, ..] => (get_string_literal(key), 3),
                _ => (None, 0),
            };
            let Some(key) = key else { break };
            keys.push(key.to_owned());
            next += length;
        }
        let is_call = keys.is_empty() && matches!(tokens.get(next), Some(Token::ParenOpen));
        if let (true, [_, argument, Token::ParenClose, ..]) = (is_call, &tokens[next..]) {
            keys.extend(get_string_literal(argument).map(str::to_owned));
        }
        let optional = matches!(
            &tokens[next..],
            [Token::Pipe, Token::Ident("default" | "d"), ..]
                | [Token::Ident("is"), Token::Ident("defined" | "undefined"), ..]
                | [Token::Ident("is"), Token::Ident("not"), Token::Ident("defined" | "undefined"), ..]
        );
        let span = spans[start].start_offset as usize..spans[next - 1].end_offset as usize;
        found.push(Reference {
            root: (*root).to_owned(),
            keys,
            span,
            optional,
            is_filter: matches!(before, Some(Token::Pipe)),
            is_call,
        });
    }
    found
}

/// The names passed to `secret()` in a string that may be a template, an expression or neither.
pub(crate) fn find_secret_names(text: &str) -> Vec<String> {
    static CALL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?-u)\bsecret\s*\(\s*['"]([\w./-]+)['"]\s*\)"#).expect("a valid pattern"));
    if !text.contains("secret") {
        return Vec::new();
    }
    CALL.captures_iter(text).map(|call| call[1].to_owned()).collect()
}
