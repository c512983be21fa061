//! Finds paths and definitions in the tokens of macros and attributes, which have no grammar that `syn` could parse.

use proc_macro2::{Spacing, TokenStream, TokenTree};

use crate::tree::WrittenPath;

/// The paths in `stream`, at any depth. Fields, methods and a macro's own variables are left out.
pub fn paths(stream: TokenStream) -> Vec<WrittenPath> {
    let tokens: Vec<_> = stream.into_iter().collect();
    let mut found = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => found.extend(paths(group.stream())),
            TokenTree::Ident(first) if starts_path(&tokens, index) => {
                let mut segments = vec![first.to_string()];
                let mut rest = &tokens[index + 1..];
                while let [one, two, TokenTree::Ident(next), after @ ..] = rest
                    && is_separator(one, two)
                {
                    segments.push(next.to_string());
                    rest = after;
                }
                match rest {
                    [bang, TokenTree::Group(_), ..] if is_punct(bang, '!') => segments.last_mut().unwrap().push('!'),
                    [colon, next, ..] if segments.len() == 1 && is_label_end(colon, next) => continue,
                    _ => {}
                }
                found.push(WrittenPath { segments, line: first.span().start().line });
            }
            _ => {}
        }
    }
    found
}

/// The names that a macro with these arguments seems to define: those after a keyword such as `struct`, and those
/// with a capital that begin an entry of a list.
pub fn defined_names(stream: TokenStream) -> Vec<String> {
    const KEYWORDS: &[&str] = &["struct", "enum", "union", "type", "trait", "fn", "const", "static", "pub"];
    let mut names = Vec::new();
    let mut previous = None;
    for token in stream {
        if let TokenTree::Ident(name) = &token {
            let name = name.to_string();
            let is_capitalised = name.starts_with(char::is_uppercase);
            let is_defined = match &previous {
                Some(TokenTree::Ident(keyword)) => KEYWORDS.iter().any(|known| keyword == known),
                Some(TokenTree::Punct(mark)) => is_capitalised && matches!(mark.as_char(), ',' | ';'),
                Some(TokenTree::Group(_)) | None => is_capitalised,
                Some(TokenTree::Literal(_)) => false,
            };
            if is_defined {
                names.push(name);
            }
        }
        previous = Some(token);
    }
    names
}

fn starts_path(tokens: &[TokenTree], index: usize) -> bool {
    match &tokens[..index] {
        [.., one, two] if is_separator(one, two) => false,
        [.., one, two] if is_punct(one, '.') && is_punct(two, '.') => true,
        [.., dollar] if is_punct(dollar, '$') => tokens[index].to_string() == "crate",
        [.., mark] => !is_punct(mark, '.') && !is_punct(mark, '\''),
        [] => true,
    }
}

/// Whether the tokens are the lone `:` or `=` after a field's or an argument's name.
fn is_label_end(mark: &TokenTree, next: &TokenTree) -> bool {
    let is_lone_equals = matches!(mark, TokenTree::Punct(p) if p.as_char() == '=' && p.spacing() == Spacing::Alone);
    is_lone_equals || is_punct(mark, ':') && !is_separator(mark, next)
}

/// Whether the two tokens are `::`.
fn is_separator(one: &TokenTree, two: &TokenTree) -> bool {
    matches!(one, TokenTree::Punct(p) if p.as_char() == ':' && p.spacing() == Spacing::Joint) && is_punct(two, ':')
}

fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(mark) if mark.as_char() == character)
}
