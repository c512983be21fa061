//! [`Body`]: the decoding of one function. It tracks scopes, registers and the frame, and emits instructions.

use std::collections::HashMap;

use super::declaration::{Declaration, Storage, lay_out};
use super::dispatch::dispatch;
use super::lex::Operand;
use super::line::{Class, Line, Type};
use super::module::{Definition, Externals, Module, Symbol, UnitId};
use super::{Error, Result, invalid};
use crate::program::*;

const MAX_FRAME_BYTES: usize = 16 << 20;

/// What a function needs beyond its own code.
#[derive(Default)]
pub struct Uses {
    /// The functions that it calls by name.
    pub functions: Vec<usize>,
    /// Whether it calls a function through a pointer.
    pub calls_pointers: bool,
    /// The shared variables that it names.
    pub shared_variables: Vec<usize>,
    /// Whether it needs its context's heap.
    pub needs_heap: bool,
    /// The size of its local variables.
    pub local_bytes: usize,
    /// The first reason why the simulator cannot run it.
    pub unsupported: Option<String>,
}

/// The names that are declared between a pair of braces.
#[derive(Default)]
struct Scope<'a> {
    names: HashMap<&'a str, Symbol>,
    /// Registers that are declared as `prefix<count>`. Each is allocated when it is first used, as most never are.
    numbered: Vec<Declaration<'a>>,
    /// The end of the frame's variables when the scope opened. The scope's own are freed when it closes.
    outer_frame_end: usize,
}

/// A function that is being decoded.
pub struct Body<'m, 'a> {
    /// The module that has the function.
    pub module: &'m mut Module<'a>,
    /// What the function has been found to need.
    pub uses: Uses,
    /// The guard that emitted instructions get.
    pub guard: Option<Guard>,
    /// The function's description so far.
    pub function: FunctionBody,
    /// The registers that are declared as predicates.
    pub predicates: Vec<Reg>,
    unit: UnitId,
    /// The open scopes, from the outermost in.
    scopes: Vec<Scope<'a>>,
    /// The end of the open scopes' variables in the frame.
    frame_end: usize,
    /// Registers for values that live only within one PTX instruction.
    temporaries: Vec<Reg>,
    /// How many of those the current instruction has taken.
    temporaries_in_use: usize,
}

/// Decodes a function, appends it to the module's program, and returns what it needs.
pub fn decode<'a>(module: &mut Module<'a>, definition: &Definition<'a>) -> Result<Uses> {
    module.tokens.position = definition.body_position;
    let start = module.program.code.len();
    let mut body = Body {
        module,
        uses: Uses::default(),
        guard: None,
        function: FunctionBody { start, register_count: CARRY as usize + 1, ..FunctionBody::default() },
        predicates: Vec::new(),
        unit: definition.unit,
        scopes: vec![Scope::default()],
        frame_end: 0,
        temporaries: Vec::new(),
        temporaries_in_use: 0,
    };
    if definition.kernel.is_some() {
        for (parameter, param) in definition.parameters.iter().zip(lay_out(&definition.parameters)) {
            body.define(parameter.name, Symbol::KernelParam(param.offset));
        }
    } else {
        body.function.parameters = body.declare_slots(&definition.parameters)?;
        body.function.results = body.declare_slots(&definition.results)?;
    }
    body.decode_block()?;
    // A function need not end in `ret`.
    body.guard = None;
    body.emit_flow(Flow::Return);
    body.module.program.functions.push(body.function);
    Ok(body.uses)
}

impl<'a> Body<'_, 'a> {
    /// Declares a device function's parameters or results, and returns where each is kept.
    fn declare_slots(&mut self, declarations: &[Declaration<'a>]) -> Result<Vec<Slot>> {
        let mut slots = Vec::new();
        for declaration in declarations {
            self.declare(declaration)?;
            slots.push(self.slot(&Operand::Name(declaration.name, 0))?);
        }
        Ok(slots)
    }

    fn innermost_scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the scope of the parameters is never closed")
    }

    fn define(&mut self, name: &'a str, symbol: Symbol) {
        self.innermost_scope().names.insert(name, symbol);
    }

    /// Allocates a register of a type, or two in a row for 128 bits. A vector register, with no type, is unsupported.
    fn allocate_register(&mut self, ty: Option<Type>) -> Symbol {
        let Some(ty) = ty else { return Symbol::Unsupported };
        let register = self.function.register_count as Reg;
        self.function.register_count += ty.bytes().div_ceil(8);
        if ty.class == Class::Predicate {
            self.predicates.push(register);
        }
        Symbol::Register(register)
    }

    fn allocate_in_frame(&mut self, declaration: &Declaration) -> Result<Symbol> {
        let Declaration { storage, align, len_bytes, .. } = *declaration;
        let offset = self.frame_end.next_multiple_of(align);
        self.frame_end = offset + len_bytes;
        if self.frame_end > MAX_FRAME_BYTES {
            return invalid("the function uses too much local memory");
        }
        self.function.frame_bytes = self.function.frame_bytes.max(self.frame_end);
        if storage == Storage::Local {
            self.uses.local_bytes += len_bytes;
        }
        Ok(Symbol::Frame(Param { offset, len_bytes }))
    }

    fn declare(&mut self, declaration: &Declaration<'a>) -> Result<()> {
        let symbol = match declaration.storage {
            Storage::Register if declaration.numbered_count.is_some() => {
                self.innermost_scope().numbered.push(declaration.clone());
                return Ok(());
            }
            Storage::Register => self.allocate_register(declaration.scalar),
            Storage::Local | Storage::Param => self.allocate_in_frame(declaration)?,
            Storage::Shared | Storage::Global | Storage::Const => self.module.add_variable(declaration),
        };
        self.define(declaration.name, symbol);
        self.module.initialise(self.unit, symbol, declaration)
    }

    /// Decodes a block whose opening brace has been read, up to and including its closing brace.
    fn decode_block(&mut self) -> Result<()> {
        self.scopes.push(Scope { outer_frame_end: self.frame_end, ..Scope::default() });
        self.declare_labels();
        loop {
            let token = self.module.tokens.next()?;
            if let Some(storage) = Storage::parse(token) {
                for declaration in self.module.tokens.declarations(storage)? {
                    self.declare(&declaration)?;
                }
                continue;
            }
            match token {
                "}" => break,
                "{" => self.decode_block()?,
                ";" => {}
                ".pragma" | ".callprototype" | ".calltargets" | ".branchtargets" => {
                    self.module.tokens.skip_past(";")?
                }
                name if self.module.tokens.peek() == ":" => {
                    self.module.tokens.next()?;
                    if let Some(Symbol::Label(label)) = self.look_up(name) {
                        self.module.program.labels[label] = self.module.program.code.len();
                    }
                }
                _ => {
                    self.module.tokens.position -= 1;
                    self.decode_instruction()?;
                }
            }
        }
        if let Some(scope) = self.scopes.pop() {
            self.frame_end = scope.outer_frame_end;
        }
        Ok(())
    }

    /// Declares the labels of the block that starts here, since a branch may come before its label.
    fn declare_labels(&mut self) {
        let mut depth = 0;
        for position in self.module.tokens.position.. {
            let tokens = &self.module.tokens;
            match tokens.at(position) {
                "" | "}" if depth == 0 => break,
                "{" => depth += 1,
                "" | "}" => depth -= 1,
                ":" if depth == 0 => {
                    let name = tokens.at(position - 1);
                    let labels = &mut self.module.program.labels;
                    let symbol = match tokens.at(position + 1) {
                        ".branchtargets" => Symbol::BranchTargets(position + 2),
                        _ => Symbol::Label(labels.len()),
                    };
                    // `decode_block` sets the label's true place when it gets there.
                    labels.push(self.function.start);
                    self.define(name, symbol);
                }
                _ => {}
            }
        }
    }

    fn decode_instruction(&mut self) -> Result<()> {
        self.guard = None;
        self.temporaries_in_use = 0;
        if self.module.tokens.accept("@") {
            let is_negated = self.module.tokens.accept("!");
            let name = self.module.tokens.name()?;
            self.guard = Some(Guard { predicate: self.destination(&Operand::Name(name, 0))?, is_negated });
        }
        let tokens = &mut self.module.tokens;
        let word = tokens.name()?;
        let mut modifiers: Vec<&str> = word.split('.').collect();
        let opcode = modifiers.remove(0);
        // Spaces may stand between modifiers.
        while tokens.peek().starts_with('.') {
            modifiers.push(&tokens.next()?[1..]);
        }
        let mut line = Line { opcode, modifiers, operands: tokens.operands()? };
        match dispatch(self, &mut line) {
            Ok(()) if line.modifiers.is_empty() => {}
            Ok(()) | Err(Error::Unsupported) => self.emit_unsupported(&format!("the instruction {word}")),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns what a name stands for, from the innermost scope outwards. A numbered register is allocated on first
    /// use.
    pub fn look_up(&mut self, name: &'a str) -> Option<Symbol> {
        let declares_name = |declaration: &&Declaration| {
            let number = name.strip_prefix(declaration.name).and_then(|digits| digits.parse::<usize>().ok());
            number.zip(declaration.numbered_count).is_some_and(|(number, count)| number < count)
        };
        for depth in (0..self.scopes.len()).rev() {
            let scope = &self.scopes[depth];
            if let Some(symbol) = scope.names.get(name) {
                return Some(*symbol);
            }
            if let Some(declaration) = scope.numbered.iter().find(declares_name) {
                let symbol = self.allocate_register(declaration.scalar);
                self.scopes[depth].names.insert(name, symbol);
                return Some(symbol);
            }
        }
        self.module.symbol(self.unit, name)
    }

    /// Like [`Body::look_up`], but fails if the name is unknown or unsupported.
    pub fn resolve(&mut self, name: &'a str) -> Result<Symbol> {
        match self.look_up(name) {
            Some(Symbol::Unsupported) => return Err(Error::Unsupported),
            Some(symbol) => return Ok(symbol),
            None => {}
        }
        // A part of a vector register, or a selector of a video instruction, is written after a dot.
        if let Some((whole, _)) = name.split_once('.')
            && self.look_up(whole).is_some()
        {
            return Err(Error::Unsupported);
        }
        if self.module.externals == Externals::MayBeUndefined && !name.starts_with('%') {
            return Err(Error::Unsupported);
        }
        invalid(format!("unknown symbol '{name}'"))
    }

    /// Returns a register that is free until the end of the current PTX instruction.
    pub fn temporary(&mut self) -> Reg {
        if self.temporaries_in_use == self.temporaries.len() {
            self.temporaries.push(self.function.register_count as Reg);
            self.function.register_count += 1;
        }
        let register = self.temporaries[self.temporaries_in_use];
        self.temporaries_in_use += 1;
        register
    }

    /// Appends an instruction, under the current guard.
    pub fn emit(&mut self, op: Op) {
        self.module.program.code.push(Instruction { guard: self.guard, op });
    }

    /// Appends an instruction that decides where lanes go.
    pub fn emit_flow(&mut self, flow: Flow) {
        self.emit(Op::Flow(flow));
    }

    /// Records that the function needs something that the simulator lacks, and emits a trap in its place.
    pub fn emit_unsupported(&mut self, what: &str) {
        self.uses.unsupported.get_or_insert(format!("it lacks {what}"));
        self.emit_flow(Flow::Trap);
    }

    /// Appends an instruction that computes a register from up to four operands.
    pub fn emit_alu(&mut self, to: Reg, from: &[Src], compute: Alu) {
        let from = std::array::from_fn(|index| from.get(index).copied().unwrap_or(UNUSED));
        self.emit(Op::Alu { compute, to, from });
    }

    /// Appends an instruction that copies an operand to a register.
    pub fn emit_move(&mut self, to: Reg, from: Src) {
        self.emit_alu(to, &[from], alu(|a, _, _, _| a));
    }

    /// Appends an instruction of the usual shape: a destination, and then `count` sources of one type.
    pub fn emit_simple(&mut self, line: &Line<'a>, count: usize, ty: Type, compute: Alu) -> Result<()> {
        let to = self.destination(line.operand(0)?)?;
        let from = self.sources(line, count, ty)?;
        self.emit_alu(to, &from, compute);
        Ok(())
    }

    /// Appends an instruction that computes a temporary, and returns that as an operand.
    pub fn compute(&mut self, from: &[Src], compute: Alu) -> Src {
        let to = self.temporary();
        self.emit_alu(to, from, compute);
        Src::Reg(to)
    }
}
