//! Splits PTX into tokens, and reads operands from them.

use super::{Result, invalid};

/// Deeper brackets than this are refused, so that hostile text cannot overflow the stack.
const MAX_NESTING: usize = 32;

/// An operand, or the initial value of a variable, as it is written.
#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A register, variable, function or label, plus an offset.
    Name(&'a str, i64),
    /// A negated predicate: `!p`.
    Not(&'a str),
    /// Two destinations: `a|b`.
    Pair(&'a str, &'a str),
    /// An integer.
    Integer(i64),
    /// The bits of an `f32`, written as `0f...`.
    Single(u32),
    /// Any other floating-point number.
    Double(f64),
    /// Operands in braces or parentheses.
    List(Vec<Operand<'a>>),
    /// Operands in square brackets.
    Address(Vec<Operand<'a>>),
    /// One byte of an address, such as `0xFF00(name)`, with the byte's position in bits.
    Byte(u32, Box<Operand<'a>>),
}

/// The tokens of a text, and how far they have been read.
pub struct Tokens<'a> {
    text: &'a str,
    tokens: Vec<&'a str>,
    /// The index of the next token.
    pub position: usize,
}

impl<'a> Tokens<'a> {
    /// Splits a text into tokens. Comments and line information are dropped.
    pub fn new(text: &'a str) -> Self {
        let bytes = text.as_bytes();
        // The offset just past the next `end`, or the text's length.
        let past = |from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
        let mut tokens = Vec::new();
        let mut at = 0;
        while let Some(&first) = bytes.get(at) {
            let start = at;
            at += 1;
            match (first, bytes.get(at)) {
                (b' ' | b'\t' | b'\r' | b'\n', _) => continue,
                (b'/', Some(b'/')) | (b'#', _) => at = past(at, "\n"),
                (b'/', Some(b'*')) => at = past(at + 1, "*/"),
                (b'"', _) => {
                    at = past(at, "\"");
                    tokens.push(&text[start..at]);
                }
                _ if first == b'.' || is_word_byte(first) => {
                    at = end_of_word(text, start);
                    match &text[start..at] {
                        // These directives end with their line, and say nothing that running needs.
                        ".loc" | ".file" => at = past(at, "\n"),
                        word => tokens.push(word),
                    }
                }
                _ => {
                    at = text.ceil_char_boundary(at);
                    tokens.push(&text[start..at]);
                }
            }
        }
        Tokens { text, tokens, position: 0 }
    }

    /// Returns the token at an index, or an empty one past the end.
    pub fn at(&self, index: usize) -> &'a str {
        self.tokens.get(index).copied().unwrap_or("")
    }

    /// Returns the next token, and leaves it unread.
    pub fn peek(&self) -> &'a str {
        self.at(self.position)
    }

    /// Reads the next token.
    pub fn next(&mut self) -> Result<&'a str> {
        let token = self.peek();
        self.position += 1;
        if token.is_empty() { invalid("the text ends too early") } else { Ok(token) }
    }

    /// Reads the next token if it is the given one, and returns whether it was.
    pub fn accept(&mut self, token: &str) -> bool {
        let is_next = self.peek() == token;
        if is_next {
            self.position += 1;
        }
        is_next
    }

    /// Returns a syntax error that names the token read last.
    pub fn unexpected<T>(&self) -> Result<T> {
        invalid(format!("syntax error near '{}'", self.at(self.position.saturating_sub(1))))
    }

    /// Reads the next token, which must be the given one.
    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.next()? == token { Ok(()) } else { self.unexpected() }
    }

    /// Reads up to and including the given token.
    pub fn skip_past(&mut self, token: &str) -> Result<()> {
        while self.next()? != token {}
        Ok(())
    }

    /// Skips to the end of a block whose opening brace has been read.
    pub fn skip_block(&mut self) -> Result<()> {
        let mut depth = 1;
        while depth > 0 {
            match self.next()? {
                "{" if depth == MAX_NESTING => return invalid("blocks are nested too deeply"),
                "{" => depth += 1,
                "}" => depth -= 1,
                _ => {}
            }
        }
        Ok(())
    }

    /// Reads an identifier.
    pub fn name(&mut self) -> Result<&'a str> {
        let name = self.next()?;
        if name.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c)) {
            Ok(name)
        } else {
            self.unexpected()
        }
    }

    /// Reads a size or a count, which must fit in 40 bits.
    pub fn count(&mut self) -> Result<usize> {
        match parse_number(self.next()?) {
            Some(Operand::Integer(count @ 0..=0xFF_FFFF_FFFF)) => Ok(count as usize),
            _ => self.unexpected(),
        }
    }

    /// Returns the line number of the token read last.
    pub fn line(&self) -> usize {
        let token = self.tokens.get(self.position.saturating_sub(1));
        let offset = token.map_or(self.text.len(), |token| token.as_ptr().addr() - self.text.as_ptr().addr());
        1 + self.text[..offset].matches('\n').count()
    }

    /// Reads a list of operands, up to and including the semicolon that ends it.
    pub fn operands(&mut self) -> Result<Vec<Operand<'a>>> {
        self.list(";", 0)
    }

    /// Reads one operand.
    pub fn operand(&mut self) -> Result<Operand<'a>> {
        self.sum(0)
    }

    /// Reads operands up to and including `close`, inside `depth` pairs of brackets.
    fn list(&mut self, close: &str, depth: usize) -> Result<Vec<Operand<'a>>> {
        let mut operands = Vec::new();
        while !self.accept(close) {
            if !operands.is_empty() {
                self.expect(",")?;
            }
            operands.push(self.sum(depth)?);
        }
        Ok(operands)
    }

    /// Reads an operand, and then a closing parenthesis.
    fn parenthesised(&mut self, depth: usize) -> Result<Operand<'a>> {
        let operand = self.sum(depth)?;
        self.expect(")")?;
        Ok(operand)
    }

    fn sum(&mut self, depth: usize) -> Result<Operand<'a>> {
        let mut sum = self.product(depth)?;
        // A minus sign is left for the term to read.
        while self.accept("+") || self.peek() == "-" {
            match (&mut sum, self.product(depth)?) {
                (Operand::Name(_, total) | Operand::Integer(total), Operand::Integer(term)) => {
                    *total = total.wrapping_add(term)
                }
                _ => return self.unexpected(),
            }
        }
        Ok(sum)
    }

    fn product(&mut self, depth: usize) -> Result<Operand<'a>> {
        let mut product = self.term(depth)?;
        while self.accept("*") {
            let (Operand::Integer(a), Operand::Integer(b)) = (product, self.term(depth)?) else {
                return self.unexpected();
            };
            product = Operand::Integer(a.wrapping_mul(b));
        }
        Ok(product)
    }

    fn term(&mut self, depth: usize) -> Result<Operand<'a>> {
        if depth > MAX_NESTING {
            return invalid("an operand is nested too deeply");
        }
        Ok(match self.next()? {
            "{" => Operand::List(self.list("}", depth + 1)?),
            "(" => Operand::List(self.list(")", depth + 1)?),
            "[" => Operand::Address(self.list("]", depth + 1)?),
            "!" => Operand::Not(self.name()?),
            "-" => match self.term(depth + 1)? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::Single(bits) => Operand::Single(bits ^ 1 << 31),
                Operand::Double(value) => Operand::Double(-value),
                _ => return self.unexpected(),
            },
            "WARP_SZ" => Operand::Integer(32),
            "generic" if self.accept("(") => self.parenthesised(depth + 1)?,
            token => match parse_number(token) {
                Some(Operand::Integer(mask)) if self.accept("(") => {
                    Operand::Byte(mask.trailing_zeros() % 64, Box::new(self.parenthesised(depth + 1)?))
                }
                Some(number) => number,
                None => {
                    self.position -= 1;
                    let name = self.name()?;
                    if self.accept("|") { Operand::Pair(name, self.name()?) } else { Operand::Name(name, 0) }
                }
            },
        })
    }
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_$%".contains(&byte)
}

/// Returns the offset just past the word that begins at `start`.
///
/// An instruction with all its modifiers, such as `ld.shared::cta.u32`, is one word. A directive ends at the next dot.
fn end_of_word(text: &str, start: usize) -> usize {
    let bytes = text.as_bytes();
    let is_directive = bytes[start] == b'.';
    let mut at = start + 1;
    loop {
        at += match bytes[at..] {
            [b':', b':', ..] => 2,
            [b'.', ..] if !is_directive => 1,
            [b'+' | b'-', ..] if is_decimal_before_exponent(&text[start..at]) => 1,
            [byte, ..] if is_word_byte(byte) => 1,
            _ => return at,
        };
    }
}

/// Returns whether a word is the start of a number such as `1.5e-3`, up to its exponent's sign.
fn is_decimal_before_exponent(word: &str) -> bool {
    word.strip_suffix(['e', 'E']).is_some_and(|digits| digits.parse::<f64>().is_ok())
}

fn parse_number(token: &str) -> Option<Operand<'static>> {
    let integer = |digits: &str, radix| {
        u64::from_str_radix(digits.trim_end_matches('U'), radix).ok().map(|value| Operand::Integer(value as i64))
    };
    match token.as_bytes() {
        [b'0', b'x' | b'X', ..] => integer(&token[2..], 16),
        [b'0', b'b' | b'B', ..] => integer(&token[2..], 2),
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&token[2..], 16).ok().map(Operand::Single),
        [b'0', b'd' | b'D', ..] => u64::from_str_radix(&token[2..], 16).ok().map(f64::from_bits).map(Operand::Double),
        [b'0'..=b'9', ..] if token.contains(['.', 'e', 'E']) => token.parse().ok().map(Operand::Double),
        [b'0', ..] => integer(token, 8),
        [b'1'..=b'9', ..] => integer(token, 10),
        _ => None,
    }
}
