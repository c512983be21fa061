//! Splits PTX into tokens, and reads operands from them.

use super::{Result, invalid};

/// Deeper brackets than this are refused, so that hostile text cannot overflow the stack.
const MAX_NESTING: usize = 32;

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A register, variable, function or label, plus an offset.
    Name(&'a str, i64),
    Not(&'a str),
    Pair(&'a str, &'a str),
    Integer(i64),
    Single(u32),
    Double(f64),
    /// In braces or parentheses.
    List(Vec<Operand<'a>>),
    /// In square brackets.
    Address(Vec<Operand<'a>>),
    /// The byte of an address that lies so many bits up.
    Byte(u32, Box<Operand<'a>>),
}

pub struct Tokens<'a> {
    text: &'a str,
    tokens: Vec<&'a str>,
    pub position: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let bytes = text.as_bytes();
        let find = |from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
        let in_word = |c: &u8| c.is_ascii_alphanumeric() || b"_$%".contains(c);
        let (mut tokens, mut at) = (Vec::new(), 0);
        while let Some(&first) = bytes.get(at) {
            let start = at;
            at += 1;
            match (first, bytes.get(at)) {
                (b' ' | b'\t' | b'\r' | b'\n', _) => continue,
                (b'/', Some(b'/')) | (b'#', _) => at = find(at, "\n"),
                (b'/', Some(b'*')) => at = find(at + 1, "*/"),
                (b'"', _) => {
                    at = find(at, "\"");
                    tokens.push(&text[start..at]);
                }
                _ if first == b'.' || in_word(&first) => {
                    loop {
                        at += match &bytes[at..] {
                            [b':', b':', ..] => 2,
                            [b'.', ..] if first != b'.' => 1,
                            [b'+' | b'-', ..] if is_decimal_before_exponent(&text[start..at]) => 1,
                            [c, ..] if in_word(c) => 1,
                            _ => break,
                        };
                    }
                    match &text[start..at] {
                        // These end with their line, and say nothing that running needs.
                        ".loc" | ".file" => at = find(at, "\n"),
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

    /// The token at an index; empty past the end.
    pub fn at(&self, index: usize) -> &'a str {
        self.tokens.get(index).copied().unwrap_or("")
    }

    pub fn peek(&self) -> &'a str {
        self.at(self.position)
    }

    pub fn next(&mut self) -> Result<&'a str> {
        self.position += 1;
        self.tokens.get(self.position - 1).copied().map_or_else(|| invalid("the text ends too early"), Ok)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.position += usize::from(found);
        found
    }

    pub fn unexpected<T>(&self) -> Result<T> {
        invalid(format!("syntax error near '{}'", self.at(self.position.saturating_sub(1))))
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.next()? == token { Ok(()) } else { self.unexpected() }
    }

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

    pub fn name(&mut self) -> Result<&'a str> {
        let name = self.next()?;
        if name.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c)) {
            Ok(name)
        } else {
            self.unexpected()
        }
    }

    pub fn count(&mut self) -> Result<usize> {
        match number(self.next()?) {
            Some(Operand::Integer(count @ 0..=0xFF_FFFF_FFFF)) => Ok(count as usize),
            _ => self.unexpected(),
        }
    }

    /// The line of the token read last.
    pub fn line(&self) -> usize {
        let token = self.tokens.get(self.position.saturating_sub(1));
        let offset = token.map_or(self.text.len(), |token| token.as_ptr().addr() - self.text.as_ptr().addr());
        1 + self.text[..offset].matches('\n').count()
    }

    /// Reads operands up to and including `close`.
    pub fn operands(&mut self, close: &str, depth: usize) -> Result<Vec<Operand<'a>>> {
        let mut operands = Vec::new();
        while !self.eat(close) {
            if !operands.is_empty() {
                self.expect(",")?;
            }
            operands.push(self.operand(depth)?);
        }
        Ok(operands)
    }

    pub fn operand(&mut self, depth: usize) -> Result<Operand<'a>> {
        let mut sum = self.product(depth)?;
        // A minus sign is left for the term to read.
        while self.eat("+") || self.peek() == "-" {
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
        while self.eat("*") {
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
        let enclosed = |tokens: &mut Self| tokens.operand(depth + 1).and_then(|it| tokens.expect(")").map(|()| it));
        Ok(match self.next()? {
            "{" => Operand::List(self.operands("}", depth + 1)?),
            "(" => Operand::List(self.operands(")", depth + 1)?),
            "[" => Operand::Address(self.operands("]", depth + 1)?),
            "!" => Operand::Not(self.name()?),
            "-" => match self.term(depth + 1)? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::Single(bits) => Operand::Single(bits ^ 1 << 31),
                Operand::Double(value) => Operand::Double(-value),
                _ => return self.unexpected(),
            },
            "WARP_SZ" => Operand::Integer(32),
            "generic" if self.eat("(") => enclosed(self)?,
            token => match number(token) {
                Some(Operand::Integer(mask)) if self.eat("(") => {
                    Operand::Byte(mask.trailing_zeros() % 64, Box::new(enclosed(self)?))
                }
                Some(number) => number,
                None => {
                    self.position -= 1;
                    let name = self.name()?;
                    if self.eat("|") { Operand::Pair(name, self.name()?) } else { Operand::Name(name, 0) }
                }
            },
        })
    }
}

fn is_decimal_before_exponent(word: &str) -> bool {
    word.strip_suffix(['e', 'E']).is_some_and(|digits| digits.parse::<f64>().is_ok())
}

fn number(token: &str) -> Option<Operand<'static>> {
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
