//! The top level of a module: variables, functions and kernels. Several modules in one text are linked.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CString;

use super::body::{self, Uses};
use super::lex::{Operand, Tokens};
use super::line::{Class, Type};
use super::{Error, Result, invalid};
use crate::program::*;

const MAX_PARAM_BYTES: usize = 32764;
const MAX_STATIC_SHARED_BYTES: usize = 48 << 10;
/// The unit that holds every name with external linkage.
const EXTERNAL: usize = 0;

#[derive(Clone, Copy, Debug)]
pub enum Symbol {
    Register(Reg),
    /// A local variable, or a function's parameter, in the frame.
    Frame(Param),
    KernelParam(usize),
    Global(usize),
    Shared(usize),
    Function(usize),
    Label(usize),
    /// A list of labels, as the position of its first token.
    Targets(usize),
    /// Something declared that the simulator has no form for.
    Lacking,
}

#[derive(Clone)]
pub struct Declaration<'a> {
    pub space: &'a str,
    pub name: &'a str,
    /// None for vectors and opaque types.
    pub scalar: Option<Type>,
    pub align: usize,
    pub len_bytes: usize,
    /// The `N` of `name<N>`.
    pub copies: Option<usize>,
    managed: bool,
    reference: Option<Reference>,
    initial: Option<Operand<'a>>,
}

pub struct Definition<'a> {
    name: &'a str,
    pub unit: usize,
    pub is_kernel: bool,
    pub parameters: Vec<Declaration<'a>>,
    pub results: Vec<Declaration<'a>>,
    /// The position of the first token inside the braces.
    pub body: usize,
    kernel: Kernel,
}

pub struct Module<'a> {
    pub tokens: Tokens<'a>,
    pub program: Program,
    pub is_whole: bool,
    symbols: HashMap<(usize, &'a str), Symbol>,
    constants: HashMap<Constant, u32>,
    /// The alignment and length of each shared variable. Dynamic ones have no length.
    shared: Vec<(usize, usize)>,
}

/// Compiles PTX, or gives a line for the JIT's error log. Unless the text `is_whole`, it may use external names
/// that it does not define.
pub fn compile(text: &str, is_whole: bool) -> std::result::Result<Program, String> {
    let mut module = Module {
        tokens: Tokens::new(text),
        program: Program::default(),
        symbols: HashMap::new(),
        constants: HashMap::new(),
        shared: Vec::new(),
        is_whole,
    };
    match module.read() {
        Ok(()) => Ok(module.program),
        Err(Error::Invalid(message)) => Err(format!("line {}; error: {message}", module.tokens.line())),
        Err(Error::Lacking) => Err(format!("line {}; error: the simulated GPU lacks this form", module.tokens.line())),
    }
}

impl<'a> Module<'a> {
    pub fn symbol(&self, unit: usize, name: &'a str) -> Option<Symbol> {
        self.symbols.get(&(unit, name)).or_else(|| self.symbols.get(&(EXTERNAL, name))).copied()
    }

    pub fn constant(&mut self, constant: Constant) -> Src {
        let pool = &mut self.program.constants;
        Src::Const(*self.constants.entry(constant).or_insert_with(|| {
            pool.push(constant);
            pool.len() as u32 - 1
        }))
    }

    fn read(&mut self) -> Result<()> {
        let (mut definitions, mut initialisers) = (Vec::new(), Vec::new());
        let (mut unit, mut linkage) = (EXTERNAL, "");
        while !self.tokens.peek().is_empty() {
            let home = if linkage.is_empty() { unit } else { EXTERNAL };
            match self.tokens.next()? {
                ".version" => {
                    unit += 1;
                    self.tokens.next()?;
                }
                _ if unit == EXTERNAL => return invalid("the text does not start with .version"),
                ".target" => while self.tokens.name().map(|_| self.tokens.eat(","))? {},
                ".address_size" => self.tokens.expect("64")?,
                ".pragma" => self.tokens.skip_past(";")?,
                ".section" => self.tokens.skip_past("{").and_then(|()| self.tokens.skip_block())?,
                word @ (".visible" | ".weak" | ".extern" | ".common") => {
                    linkage = word;
                    continue;
                }
                ".alias" => {
                    let [Operand::Name(alias, _), Operand::Name(name, _)] = self.tokens.operands(";", 0)?[..] else {
                        return self.tokens.unexpected();
                    };
                    self.symbols.insert((unit, alias), self.symbol(unit, name).unwrap_or(Symbol::Lacking));
                }
                word @ (".entry" | ".func") => {
                    if let Some(definition) = self.definition(unit, word == ".entry")?
                        && self.is_new(home, definition.name, linkage)?
                    {
                        self.symbols.insert((home, definition.name), Symbol::Function(definitions.len()));
                        definitions.push(definition);
                    }
                }
                space @ (".global" | ".const" | ".shared") => {
                    for variable in self.declarations(space)? {
                        let is_dynamic = space == ".shared" && variable.len_bytes == 0;
                        let home = if is_dynamic { unit } else { home };
                        if is_dynamic
                            || (linkage != ".extern" || !self.is_whole) && self.is_new(home, variable.name, linkage)?
                        {
                            let symbol = self.variable(&variable);
                            self.symbols.insert((home, variable.name), symbol);
                            initialisers.push((unit, symbol, variable));
                        }
                    }
                }
                _ => return self.tokens.unexpected(),
            }
            linkage = "";
        }
        initialisers.iter().try_for_each(|(unit, symbol, variable)| self.initialise(*unit, *symbol, variable))?;
        let uses = definitions.iter().map(|definition| body::decode(self, definition)).collect::<Result<Vec<_>>>()?;
        let helpers: Vec<usize> = (0..definitions.len()).filter(|&index| !definitions[index].is_kernel).collect();
        for (function, definition) in definitions.into_iter().enumerate().filter(|(_, it)| it.is_kernel) {
            let kernel = self.kernel(Kernel { function, ..definition.kernel }, &uses, &helpers)?;
            self.program.kernels.push(kernel);
        }
        Ok(())
    }

    fn is_new(&self, unit: usize, name: &'a str, linkage: &str) -> Result<bool> {
        match self.symbols.contains_key(&(unit, name)) {
            true if matches!(linkage, "" | ".visible") => invalid(format!("'{name}' is defined twice")),
            known => Ok(!known),
        }
    }

    /// Reads what follows a state space's name, up to and including the semicolon.
    pub fn declarations(&mut self, space: &'a str) -> Result<Vec<Declaration<'a>>> {
        let shape = self.shape(space)?;
        let mut all = vec![self.declarator(shape.clone())?];
        while self.tokens.eat(",") {
            all.push(self.declarator(shape.clone())?);
        }
        self.tokens.expect(";").map(|()| all)
    }

    fn shape(&mut self, space: &'a str) -> Result<Declaration<'a>> {
        let (mut scalar, mut align, mut elements, mut managed, mut is_pointer) = (None, 1, 1, false, false);
        let mut reference = None;
        while self.tokens.peek().starts_with('.') {
            match self.tokens.next()? {
                // After `.ptr`, an alignment is that of what the pointer leads to.
                ".align" if is_pointer => drop(self.tokens.count()?),
                ".align" => align = self.tokens.count()?,
                ".ptr" => is_pointer = true,
                ".global" | ".const" | ".shared" | ".local" if is_pointer => {}
                ".v2" => elements = 2,
                ".v4" => elements = 4,
                ".texref" => reference = Some(Reference::Texture),
                ".surfref" => reference = Some(Reference::Surface),
                ".samplerref" => {}
                ".attribute" => {
                    managed = self.tokens.at(self.tokens.position + 1) == ".managed";
                    self.tokens.skip_past(")")?;
                }
                word => scalar = Some(Type::parse(&word[1..]).map_or_else(|| self.tokens.unexpected(), Ok)?),
            }
        }
        if !align.is_power_of_two() || align > 1 << 16 {
            return invalid(format!("{align} is not an alignment"));
        }
        let len_bytes = scalar.map_or(0, Type::bytes) * elements;
        let (scalar, align) = (scalar.filter(|_| elements == 1), align.max(len_bytes));
        Ok(Declaration { space, name: "", scalar, align, len_bytes, copies: None, managed, reference, initial: None })
    }

    fn declarator(&mut self, mut it: Declaration<'a>) -> Result<Declaration<'a>> {
        let element_bytes = it.len_bytes;
        it.name = self.tokens.name()?;
        if self.tokens.eat("<") {
            it.copies = Some(self.tokens.count()?);
            self.tokens.expect(">")?;
        }
        while self.tokens.eat("[") {
            let count = if self.tokens.peek() == "]" { 0 } else { self.tokens.count()? };
            it.len_bytes = it.len_bytes.saturating_mul(count).min(1 << 40);
            self.tokens.expect("]")?;
        }
        if self.tokens.eat("=") {
            let initial = it.initial.insert(self.tokens.operand(0)?);
            if it.len_bytes == 0 {
                it.len_bytes = flatten(initial).len() * element_bytes;
            }
        }
        Ok(it)
    }

    /// Makes room for a variable that outlives a call.
    pub fn variable(&mut self, variable: &Declaration) -> Symbol {
        let Declaration { len_bytes, managed, reference, .. } = *variable;
        if variable.space == ".shared" {
            self.shared.push((variable.align, len_bytes));
            return Symbol::Shared(self.shared.len() - 1);
        }
        if variable.space == ".const" {
            self.program.constant_bytes += len_bytes;
        }
        self.program.globals.push(Global {
            name: variable.name.into(),
            len_bytes,
            managed,
            reference,
            ..Global::default()
        });
        Symbol::Global(self.program.globals.len() - 1)
    }

    pub fn initialise(&mut self, unit: usize, symbol: Symbol, variable: &Declaration<'a>) -> Result<()> {
        let (Symbol::Global(index), Some(initial)) = (symbol, &variable.initial) else { return Ok(()) };
        let ty = variable.scalar.filter(|ty| ty.bits <= 64 && ty.class != Class::Predicate).ok_or(Error::Lacking)?;
        let (mut bytes, mut relocations) = (Vec::new(), Vec::new());
        for element in flatten(initial) {
            let (shift, element) =
                if let Operand::Byte(shift, inner) = element { (*shift, &**inner) } else { (0, element) };
            let value = match *element {
                Operand::Name(name, addend) => match self.symbol(unit, name) {
                    Some(Symbol::Function(function)) => CODE_WINDOW + function as u64,
                    Some(Symbol::Global(global)) => {
                        let at = Param { offset: bytes.len(), len_bytes: ty.bytes() };
                        relocations.push(Relocation { at, global, addend: addend as u64, shift });
                        0
                    }
                    // Tables of virtual functions name this, and a call to it is a fault.
                    None if name == "__cxa_pure_virtual" || !self.is_whole => 0,
                    _ => return invalid(format!("unknown symbol '{name}' in the value of '{}'", variable.name)),
                },
                _ => ty.literal(element).ok_or(Error::Lacking)?,
            };
            bytes.extend_from_slice(&(value >> shift).to_le_bytes()[..ty.bytes()]);
        }
        if bytes.len() > variable.len_bytes {
            return invalid(format!("too many values for '{}'", variable.name));
        }
        let global = &mut self.program.globals[index];
        (global.initial, global.relocations) = (bytes, relocations);
        Ok(())
    }

    fn parameters(&mut self) -> Result<Vec<Declaration<'a>>> {
        let mut all = Vec::new();
        if self.tokens.eat("(") {
            while !self.tokens.eat(")") {
                if !all.is_empty() {
                    self.tokens.expect(",")?;
                }
                let space @ (".param" | ".reg") = self.tokens.next()? else { return self.tokens.unexpected() };
                let shape = self.shape(space)?;
                all.push(self.declarator(shape)?);
            }
        }
        Ok(all)
    }

    /// Reads a function's heading and skips its body. One with no body gives nothing.
    fn definition(&mut self, unit: usize, is_kernel: bool) -> Result<Option<Definition<'a>>> {
        let (results, name, parameters) = (self.parameters()?, self.tokens.name()?, self.parameters()?);
        let mut kernel = Kernel { name: CString::new(name).unwrap_or_default(), ..Kernel::default() };
        loop {
            let directive = self.tokens.next()?;
            match directive {
                ";" => return Ok(None),
                "{" => break,
                ".pragma" => self.tokens.skip_past(";")?,
                _ if !directive.starts_with('.') => return self.tokens.unexpected(),
                _ => {}
            }
            let mut sizes = [1; 3];
            for size in &mut sizes {
                if self.tokens.peek().starts_with(|c: char| c.is_ascii_digit()) {
                    *size = self.tokens.count()?.min(1 << 16) as u32;
                    self.tokens.eat(",");
                }
            }
            match directive {
                ".maxntid" | ".reqntid" => {
                    kernel.max_threads = Some(sizes.into_iter().fold(1, u32::saturating_mul));
                    kernel.required_block = (directive == ".reqntid").then_some(sizes);
                }
                ".reqnctapercluster" => kernel.required_cluster = Some(sizes),
                _ => {}
            }
        }
        let body = self.tokens.position;
        self.tokens.skip_block()?;
        kernel.params = lay_out(&parameters);
        Ok(Some(Definition { name, unit, is_kernel, parameters, results, body, kernel }))
    }

    /// Completes a kernel with what the functions that it can reach need.
    fn kernel(&self, mut kernel: Kernel, uses: &[Uses], helpers: &[usize]) -> Result<Kernel> {
        let (mut reached, mut pending, mut shared) = (BTreeSet::new(), vec![kernel.function], BTreeSet::new());
        while let Some(function) = pending.pop() {
            if reached.insert(function) {
                let uses = &uses[function];
                pending.extend(uses.functions.iter().chain(helpers.iter().filter(|_| uses.calls_pointers)));
                shared.extend(uses.shared.iter().copied());
                kernel.uses_heap |= uses.heap;
                kernel.local_bytes += uses.local_bytes;
                kernel.obstacle = kernel.obstacle.or_else(|| uses.obstacle.clone());
            }
        }
        let (dynamic, fixed): (Vec<usize>, Vec<usize>) = shared.iter().partition(|&&it| self.shared[it].1 == 0);
        let mut end = SHARED_START;
        for variable in fixed {
            let (align, len_bytes) = self.shared[variable];
            kernel.shared_addresses.push((variable, end.next_multiple_of(align)));
            end = end.next_multiple_of(align) + len_bytes;
        }
        kernel.shared_bytes = end - SHARED_START;
        kernel.dynamic_start = end.next_multiple_of(dynamic.iter().map(|&it| self.shared[it].0).fold(16, usize::max));
        kernel.shared_addresses.extend(dynamic.iter().map(|&variable| (variable, kernel.dynamic_start)));
        kernel.shared_addresses.sort_unstable();
        if kernel.shared_bytes > MAX_STATIC_SHARED_BYTES || kernel.param_bytes() > MAX_PARAM_BYTES {
            return invalid(format!("kernel {:?} uses too much shared or parameter memory", kernel.name));
        }
        Ok(kernel)
    }
}

/// Where each of a kernel's parameters lies.
pub fn lay_out(parameters: &[Declaration]) -> Vec<Param> {
    let place = |end: &mut usize, it: &Declaration| {
        let offset = end.next_multiple_of(it.align);
        *end = offset + it.len_bytes;
        Some(Param { offset, len_bytes: it.len_bytes })
    };
    parameters.iter().scan(0, place).collect()
}

fn flatten<'a, 'b>(operand: &'b Operand<'a>) -> Vec<&'b Operand<'a>> {
    if let Operand::List(list) = operand { list.iter().flat_map(flatten).collect() } else { vec![operand] }
}
