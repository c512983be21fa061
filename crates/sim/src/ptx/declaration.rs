//! Reads declarations of variables, registers and parameters.

use super::lex::{Operand, Tokens};
use super::line::Type;
use super::{Result, invalid};
use crate::program::{Param, ReferenceKind};

/// The state space that a declaration starts with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    /// `.reg`
    Register,
    /// `.local`
    Local,
    /// `.param`
    Param,
    /// `.shared`
    Shared,
    /// `.global`
    Global,
    /// `.const`
    Const,
}

impl Storage {
    /// Returns the state space that a directive names.
    pub fn parse(directive: &str) -> Option<Storage> {
        Some(match directive {
            ".reg" => Storage::Register,
            ".local" => Storage::Local,
            ".param" => Storage::Param,
            ".shared" => Storage::Shared,
            ".global" => Storage::Global,
            ".const" => Storage::Const,
            _ => return None,
        })
    }
}

/// The declaration of one name.
#[derive(Clone)]
pub struct Declaration<'a> {
    /// Where the variable lies.
    pub storage: Storage,
    /// The variable's name.
    pub name: &'a str,
    /// The type of the variable or of an array's elements, unless that is a vector or an opaque type.
    pub scalar: Option<Type>,
    /// The alignment in bytes.
    pub align: usize,
    /// The size of the whole variable, which is 0 for an array with no length.
    pub len_bytes: usize,
    /// The `N` of `name<N>`, which declares the registers `name0` and up.
    pub numbered_count: Option<usize>,
    /// Whether the variable is in managed memory.
    pub is_managed: bool,
    /// The kind of reference that the variable is, if any.
    pub reference: Option<ReferenceKind>,
    /// The initial value.
    pub initial: Option<Operand<'a>>,
}

impl<'a> Tokens<'a> {
    /// Reads the declarations that follow a state space, up to and including the semicolon.
    pub fn declarations(&mut self, storage: Storage) -> Result<Vec<Declaration<'a>>> {
        let template = self.declared_type(storage)?;
        let mut declarations = vec![self.declarator(template.clone())?];
        while self.accept(",") {
            declarations.push(self.declarator(template.clone())?);
        }
        self.expect(";")?;
        Ok(declarations)
    }

    /// Reads a function's list of parameters or of results, if one comes next.
    pub fn parameters(&mut self) -> Result<Vec<Declaration<'a>>> {
        let mut parameters = Vec::new();
        if !self.accept("(") {
            return Ok(parameters);
        }
        while !self.accept(")") {
            if !parameters.is_empty() {
                self.expect(",")?;
            }
            let Some(storage @ (Storage::Param | Storage::Register)) = Storage::parse(self.next()?) else {
                return self.unexpected();
            };
            let template = self.declared_type(storage)?;
            parameters.push(self.declarator(template)?);
        }
        Ok(parameters)
    }

    /// Reads the directives between a state space and the first name. Returns a declaration that has no name yet.
    fn declared_type(&mut self, storage: Storage) -> Result<Declaration<'a>> {
        let mut scalar = None;
        let mut align = 1;
        let mut vector_len = 1;
        let mut is_managed = false;
        let mut is_pointer = false;
        let mut reference = None;
        while self.peek().starts_with('.') {
            match self.next()? {
                // After `.ptr`, an alignment or a state space is that of what the pointer leads to.
                ".align" if is_pointer => drop(self.count()?),
                ".global" | ".const" | ".shared" | ".local" if is_pointer => {}
                ".ptr" => is_pointer = true,
                ".align" => align = self.count()?,
                ".v2" => vector_len = 2,
                ".v4" => vector_len = 4,
                ".texref" => reference = Some(ReferenceKind::Texture),
                ".surfref" => reference = Some(ReferenceKind::Surface),
                ".samplerref" => {}
                ".attribute" => {
                    is_managed = self.at(self.position + 1) == ".managed";
                    self.skip_past(")")?;
                }
                directive => match Type::parse(&directive[1..]) {
                    Some(ty) => scalar = Some(ty),
                    None => return self.unexpected(),
                },
            }
        }
        if !align.is_power_of_two() || align > 1 << 16 {
            return invalid(format!("{align} is not an alignment"));
        }
        let len_bytes = scalar.map_or(0, Type::bytes) * vector_len;
        Ok(Declaration {
            storage,
            name: "",
            scalar: scalar.filter(|_| vector_len == 1),
            align: align.max(len_bytes),
            len_bytes,
            numbered_count: None,
            is_managed,
            reference,
            initial: None,
        })
    }

    /// Reads a name with its array sizes and initial value, and completes a declaration with them.
    fn declarator(&mut self, mut declaration: Declaration<'a>) -> Result<Declaration<'a>> {
        let element_bytes = declaration.len_bytes;
        declaration.name = self.name()?;
        if self.accept("<") {
            declaration.numbered_count = Some(self.count()?);
            self.expect(">")?;
        }
        while self.accept("[") {
            let count = if self.peek() == "]" { 0 } else { self.count()? };
            declaration.len_bytes = declaration.len_bytes.saturating_mul(count).min(1 << 40);
            self.expect("]")?;
        }
        if self.accept("=") {
            let initial = self.operand()?;
            if declaration.len_bytes == 0 {
                declaration.len_bytes = flatten(&initial).len() * element_bytes;
            }
            declaration.initial = Some(initial);
        }
        Ok(declaration)
    }
}

/// Returns where each of a kernel's parameters lies among its arguments.
pub fn lay_out(parameters: &[Declaration]) -> Vec<Param> {
    let mut params = Vec::new();
    let mut end: usize = 0;
    for parameter in parameters {
        let offset = end.next_multiple_of(parameter.align);
        params.push(Param { offset, len_bytes: parameter.len_bytes });
        end = offset + parameter.len_bytes;
    }
    params
}

/// Returns the values in an initialiser, with its nested lists opened.
pub fn flatten<'a, 'b>(operand: &'b Operand<'a>) -> Vec<&'b Operand<'a>> {
    match operand {
        Operand::List(list) => list.iter().flat_map(flatten).collect(),
        value => vec![value],
    }
}
