//! A function's body: its scopes, registers and frame, and the operands of its instructions.

use std::collections::HashMap;

use super::lex::Operand;
use super::line::{Class, Line, Type, U32, U64};
use super::module::{Declaration, Definition, Module, Symbol, lay_out};
use super::{Error, Result, access, asynchronous, control, convert, float, integer, invalid, matrix};
use crate::device::MULTIPROCESSORS;
use crate::program::*;

const MAX_FRAME_BYTES: usize = 16 << 20;

/// Instructions of PTX that the simulator has in no form. Any other unknown word is not PTX.
const UNBUILT: &str = "alloca applypriority clusterlaunchcontrol discard fabric istypep multimem setmaxnreg \
    stackrestore stacksave suq sured tcgen05 tensormap tld4 txq vabsdiff vadd vmad vmax vmin vset vshl vshr vsub wgmma";

/// What a function needs beyond its own code.
#[derive(Default)]
pub struct Uses {
    pub functions: Vec<usize>,
    pub calls_pointers: bool,
    pub shared: Vec<usize>,
    pub heap: bool,
    pub local_bytes: usize,
    pub obstacle: Option<String>,
}

#[derive(Default)]
struct Scope<'a> {
    names: HashMap<&'a str, Symbol>,
    /// Registers declared as `prefix<count>`. Each gets a place when first used, as most are not.
    numbered: Vec<Declaration<'a>>,
    /// The frame's end when the scope opened.
    frame_end: usize,
}

pub struct Body<'m, 'a> {
    pub module: &'m mut Module<'a>,
    pub uses: Uses,
    pub guard: Option<(Reg, bool)>,
    unit: usize,
    function: Function,
    scopes: Vec<Scope<'a>>,
    predicates: Vec<Reg>,
    frame_end: usize,
    /// Registers for values that live within one PTX instruction, and how many of them are taken.
    scratch: (Vec<Reg>, usize),
}

/// Decodes a function, and appends it to the module's program.
pub fn decode<'a>(module: &mut Module<'a>, definition: &Definition<'a>) -> Result<Uses> {
    module.tokens.position = definition.body;
    let function = Function { start: module.program.code.len(), registers: CARRY as usize + 1, ..Function::default() };
    let mut body = Body {
        module,
        uses: Uses::default(),
        guard: None,
        unit: definition.unit,
        function,
        scopes: vec![Scope::default()],
        predicates: Vec::new(),
        frame_end: 0,
        scratch: (Vec::new(), 0),
    };
    if definition.is_kernel {
        for (parameter, place) in definition.parameters.iter().zip(lay_out(&definition.parameters)) {
            body.define(parameter.name, Symbol::KernelParam(place.offset));
        }
    } else {
        body.function.parameters = body.places(&definition.parameters)?;
        body.function.results = body.places(&definition.results)?;
    }
    body.block()?;
    body.guard = None;
    body.flow(Flow::Return);
    body.module.program.functions.push(body.function);
    Ok(body.uses)
}

impl<'a> Body<'_, 'a> {
    fn places(&mut self, declarations: &[Declaration<'a>]) -> Result<Vec<Place>> {
        let place = |it: &Declaration<'a>| self.declare(it).and_then(|()| self.place(&Operand::Name(it.name, 0)));
        declarations.iter().map(place).collect()
    }

    fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the function's own scope is never closed")
    }

    fn define(&mut self, name: &'a str, symbol: Symbol) {
        self.scope().names.insert(name, symbol);
    }

    /// A 128-bit register takes two places in a row.
    fn register(&mut self, ty: Option<Type>) -> Symbol {
        let Some(ty) = ty else { return Symbol::Lacking };
        let first = self.function.registers;
        self.function.registers += ty.bytes().div_ceil(8);
        if ty.class == Class::Predicate {
            self.predicates.push(first as Reg);
        }
        Symbol::Register(first as Reg)
    }

    fn declare(&mut self, it: &Declaration<'a>) -> Result<()> {
        let symbol = match it.space {
            ".reg" if it.copies.is_some() => {
                self.scope().numbered.push(it.clone());
                return Ok(());
            }
            ".reg" => self.register(it.scalar),
            ".local" | ".param" => {
                let offset = self.frame_end.next_multiple_of(it.align);
                self.frame_end = offset + it.len_bytes;
                if self.frame_end > MAX_FRAME_BYTES {
                    return invalid("the function uses too much local memory");
                }
                self.function.frame_bytes = self.function.frame_bytes.max(self.frame_end);
                self.uses.local_bytes += if it.space == ".local" { it.len_bytes } else { 0 };
                Symbol::Frame(Param { offset, len_bytes: it.len_bytes })
            }
            _ => self.module.variable(it),
        };
        self.define(it.name, symbol);
        self.module.initialise(self.unit, symbol, it)
    }

    /// Decodes up to and including the closing brace.
    fn block(&mut self) -> Result<()> {
        self.scopes.push(Scope { frame_end: self.frame_end, ..Scope::default() });
        self.find_labels();
        loop {
            match self.module.tokens.next()? {
                "}" => break,
                "{" => self.block()?,
                ";" => {}
                ".pragma" | ".callprototype" | ".calltargets" | ".branchtargets" => {
                    self.module.tokens.skip_past(";")?
                }
                space @ (".reg" | ".local" | ".param" | ".shared" | ".global" | ".const") => {
                    self.module.declarations(space)?.iter().try_for_each(|it| self.declare(it))?
                }
                name if self.module.tokens.eat(":") => {
                    if let Some(Symbol::Label(label)) = self.lookup(name) {
                        self.module.program.labels[label] = self.module.program.code.len();
                    }
                }
                _ => {
                    self.module.tokens.position -= 1;
                    self.instruction()?;
                }
            }
        }
        self.frame_end = self.scopes.pop().map_or(0, |scope| scope.frame_end);
        Ok(())
    }

    /// Declares the labels of the block that starts here, since branches go forward too.
    fn find_labels(&mut self) {
        let mut depth = 0;
        for at in self.module.tokens.position.. {
            let tokens = &self.module.tokens;
            match tokens.at(at) {
                "" | "}" if depth == 0 => break,
                "{" => depth += 1,
                "" | "}" => depth -= 1,
                ":" if depth == 0 => {
                    let (name, labels) = (tokens.at(at - 1), &mut self.module.program.labels);
                    let is_list = tokens.at(at + 1) == ".branchtargets";
                    let symbol = if is_list { Symbol::Targets(at + 2) } else { Symbol::Label(labels.len()) };
                    labels.push(self.function.start);
                    self.define(name, symbol);
                }
                _ => {}
            }
        }
    }

    fn instruction(&mut self) -> Result<()> {
        (self.guard, self.scratch.1) = (None, 0);
        if self.module.tokens.eat("@") {
            let wanted = !self.module.tokens.eat("!");
            let name = self.module.tokens.name()?;
            self.guard = Some((self.destination(&Operand::Name(name, 0))?, wanted));
        }
        let tokens = &mut self.module.tokens;
        let word = tokens.name()?;
        let mut modifiers: Vec<&str> = word.split('.').collect();
        while tokens.peek().starts_with('.') {
            modifiers.push(&tokens.next()?[1..]);
        }
        let line = &mut Line { opcode: modifiers.remove(0), modifiers, operands: tokens.operands(";", 0)? };
        match self.dispatch(line) {
            Ok(()) if line.modifiers.is_empty() => Ok(()),
            Ok(()) | Err(Error::Lacking) => {
                self.lacks(format!("the instruction {word}"));
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    fn dispatch(&mut self, line: &mut Line<'a>) -> Result<()> {
        match line.opcode {
            "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" if line.is_float() => {
                float::arithmetic(self, line)
            }
            "fma" | "rcp" | "sqrt" | "rsqrt" | "sin" | "cos" | "lg2" | "ex2" | "tanh" | "copysign" | "testp" => {
                float::arithmetic(self, line)
            }
            "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" | "addc" | "subc" | "madc"
            | "rem" | "mul24" | "mad24" | "sad" | "dp4a" | "dp2a" => integer::arithmetic(self, line),
            "and" | "or" | "xor" | "not" | "cnot" | "lop3" | "shl" | "shr" | "shf" | "popc" | "clz" | "brev"
            | "bfind" | "bfe" | "bfi" | "bmsk" | "szext" | "prmt" | "fns" => integer::bits(self, line),
            "set" | "setp" => convert::compare(self, line),
            "selp" | "slct" => convert::select(self, line),
            "mov" => convert::mov(self, line),
            "cvt" => convert::cvt(self, line),
            "ld" | "ldu" | "st" => access::load_or_store(self, line),
            "atom" | "red" => access::atomic(self, line),
            "cp" => asynchronous::copy(self, line),
            "mbarrier" => asynchronous::barrier(self, line),
            "mma" | "wmma" | "ldmatrix" | "stmatrix" | "movmatrix" => matrix::decode(self, line),
            opcode if opcode.starts_with('v') && opcode.ends_with(['2', '4']) => integer::in_parallel(self, line),
            "cvta" | "isspacep" | "mapa" | "getctarank" => access::address(self, line),
            "tex" | "suld" | "sust" => access::image(self, line),
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "brkpt" | "nanosleep" => control::jump(self, line),
            "bar" | "barrier" => control::barrier(self, line),
            "shfl" | "vote" | "match" | "redux" | "elect" | "activemask" => control::collective(self, line),
            // Hints and orderings. One thread runs all kernels, and starts none before its stream gets there.
            "membar" | "fence" | "prefetch" | "prefetchu" | "pmevent" | "griddepcontrol" | "createpolicy" => {
                line.modifiers.clear();
                self.emit(Op::Fence);
                Ok(())
            }
            opcode if UNBUILT.split(' ').any(|known| known == opcode) => Err(Error::Lacking),
            opcode => invalid(format!("'{opcode}' is not an instruction")),
        }
    }

    pub fn lacks(&mut self, what: String) {
        self.uses.obstacle.get_or_insert(format!("it lacks {what}"));
        self.flow(Flow::Trap);
    }

    pub fn lookup(&mut self, name: &'a str) -> Option<Symbol> {
        for depth in (0..self.scopes.len()).rev() {
            let scope = &self.scopes[depth];
            if let Some(symbol) = scope.names.get(name) {
                return Some(*symbol);
            }
            let number = |it: &Declaration| name.strip_prefix(it.name)?.parse::<usize>().ok();
            if let Some(it) = scope.numbered.iter().find(|it| number(it).is_some_and(|n| Some(n) < it.copies)) {
                let symbol = self.register(it.scalar);
                self.scopes[depth].names.insert(name, symbol);
                return Some(symbol);
            }
        }
        self.module.symbol(self.unit, name)
    }

    pub fn known(&mut self, name: &'a str) -> Result<Symbol> {
        match self.lookup(name) {
            Some(Symbol::Lacking) => Err(Error::Lacking),
            Some(symbol) => Ok(symbol),
            // A part of a vector register, or a selector of a video instruction.
            None if name.split_once('.').is_some_and(|(whole, _)| self.lookup(whole).is_some()) => Err(Error::Lacking),
            None if !self.module.is_whole && !name.starts_with('%') => Err(Error::Lacking),
            None => invalid(format!("unknown symbol '{name}'")),
        }
    }

    pub fn is_predicate(&mut self, operand: &Operand<'a>) -> bool {
        matches!(operand, Operand::Not(_)) || self.destination(operand).is_ok_and(|it| self.predicates.contains(&it))
    }

    pub fn emit(&mut self, op: Op) {
        self.module.program.code.push(Instruction { guard: self.guard, op });
    }

    pub fn flow(&mut self, flow: Flow) {
        self.emit(Op::Flow(flow));
    }

    pub fn value(&mut self, value: u64) -> Src {
        self.module.constant(Constant::Value(value))
    }

    pub fn temporary(&mut self) -> Reg {
        if self.scratch.1 == self.scratch.0.len() {
            self.scratch.0.push(self.function.registers as Reg);
            self.function.registers += 1;
        }
        self.scratch.1 += 1;
        self.scratch.0[self.scratch.1 - 1]
    }

    pub fn assign(&mut self, to: Reg, from: &[Src], f: Alu) {
        let from = std::array::from_fn(|index| from.get(index).copied().unwrap_or(Src::Reg(FRAME)));
        self.emit(Op::Alu { f, to, from });
    }

    pub fn copy(&mut self, to: Reg, from: Src) {
        self.assign(to, &[from], alu(|a, _, _, _| a));
    }

    pub fn compute(&mut self, from: &[Src], f: Alu) -> Src {
        let to = self.temporary();
        self.assign(to, from, f);
        Src::Reg(to)
    }

    /// The `count` operands after the first, which must be all that there are.
    pub fn sources(&mut self, line: &Line<'a>, count: usize, ty: Type) -> Result<Vec<Src>> {
        line.operand(count)?;
        if line.operands.len() > count + 1 {
            return Err(Error::Lacking);
        }
        line.operands[1..].iter().map(|operand| self.source(operand, ty)).collect()
    }

    /// Emits an instruction of the usual shape: a destination, then `count` sources.
    pub fn simple(&mut self, line: &Line<'a>, count: usize, ty: Type, f: Alu) -> Result<()> {
        let (to, from) = (self.destination(line.operand(0)?)?, self.sources(line, count, ty)?);
        self.assign(to, &from, f);
        Ok(())
    }

    pub fn destination(&mut self, operand: &Operand<'a>) -> Result<Reg> {
        match *operand {
            Operand::Name("_", 0) => Ok(SINK),
            Operand::Name(name, 0) => match self.known(name)? {
                Symbol::Register(register) => Ok(register),
                _ => invalid(format!("'{name}' is not a register")),
            },
            Operand::Pair(..) | Operand::List(_) => Err(Error::Lacking),
            _ => invalid("a result must go to a register"),
        }
    }

    /// The registers of `a|b`, or of `a` alone.
    pub fn destinations(&mut self, operand: &Operand<'a>) -> Result<[Reg; 2]> {
        let Operand::Pair(first, second) = *operand else { return Ok([self.destination(operand)?, SINK]) };
        Ok([self.destination(&Operand::Name(first, 0))?, self.destination(&Operand::Name(second, 0))?])
    }

    /// The two places of a 128-bit register.
    pub fn halves(&mut self, operand: &Operand<'a>) -> Result<[Reg; 2]> {
        let low = self.destination(operand)?;
        self.function.registers = self.function.registers.max(low as usize + 2);
        Ok([low, if low == SINK { SINK } else { low + 1 }])
    }

    pub fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Src> {
        match operand {
            Operand::Name(..) => Ok(match self.base_and_offset(operand)? {
                (base, 0) => base,
                (base, offset) => self.compute(&[base], alu(move |a, _, _, _| a.wrapping_add(offset))),
            }),
            Operand::Not(name) => {
                let predicate = self.source(&Operand::Name(name, 0), U32)?;
                Ok(self.compute(&[predicate], alu(|a, _, _, _| !a)))
            }
            Operand::List(list) if list.len() == 1 => self.source(&list[0], ty),
            _ => ty.literal(operand).map(|value| self.value(value)).ok_or(Error::Lacking),
        }
    }

    fn base_and_offset(&mut self, operand: &Operand<'a>) -> Result<(Src, u64)> {
        let Operand::Name(name, offset) = *operand else { return Ok((self.source(operand, U64)?, 0)) };
        if name.starts_with('%')
            && self.lookup(name).is_none()
            && let Some(special) = self.special(name)?
        {
            return Ok((special, offset as u64));
        }
        let (base, start) = match self.known(name)? {
            Symbol::Register(register) => (Src::Reg(register), 0),
            Symbol::Frame(place) => (Src::Reg(FRAME), place.offset),
            Symbol::KernelParam(start) => (self.value(PARAM_WINDOW), start),
            Symbol::Global(index) => (self.module.constant(Constant::Global(index)), 0),
            Symbol::Shared(index) => {
                self.uses.shared.push(index);
                (self.module.constant(Constant::Shared(index)), 0)
            }
            Symbol::Function(index) => (self.value(CODE_WINDOW + index as u64), 0),
            _ => return invalid(format!("'{name}' has no value")),
        };
        Ok((base, (start as u64).wrapping_add(offset as u64)))
    }

    pub fn address(&mut self, operand: &Operand<'a>, space: StateSpace) -> Result<Address> {
        let Operand::Address(inner) = operand else { return invalid("an address must be in square brackets") };
        let [inner] = &inner[..] else { return Err(Error::Lacking) };
        let (base, offset) = self.base_and_offset(inner)?;
        // A variable's name says which space it is in.
        let space = match (space, if let Operand::Name(name, _) = inner { self.lookup(name) } else { None }) {
            (StateSpace::Generic, Some(Symbol::Shared(_))) => StateSpace::Shared,
            (StateSpace::Generic, Some(Symbol::Frame(_))) => StateSpace::Local,
            _ => space,
        };
        Ok(Address { space, base, offset })
    }

    pub fn place(&mut self, operand: &Operand<'a>) -> Result<Place> {
        if let Operand::Name(name, 0) = operand
            && let Some(Symbol::Frame(place)) = self.lookup(name)
        {
            return Ok(Place::Frame(place));
        }
        self.source(operand, U64).map(Place::Value)
    }

    fn special(&mut self, name: &str) -> Result<Option<Src>> {
        let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
        let axis = ["x", "y", "z"].iter().position(|it| *it == axis).ok_or(Error::Lacking)?;
        let which = match &name[1..] {
            "tid" => Special::Thread(axis),
            "ntid" => Special::BlockSize(axis),
            "ctaid" => Special::Block(axis),
            "nctaid" => Special::GridSize(axis),
            "clusterid" => Special::Cluster(axis),
            "nclusterid" => Special::Clusters(axis),
            "cluster_ctaid" => Special::BlockInCluster(axis),
            "cluster_nctaid" => Special::ClusterSize(axis),
            "cluster_ctarank" => Special::ClusterRank,
            "cluster_nctarank" => Special::ClusterBlocks,
            "is_explicit_cluster" => Special::IsExplicitCluster,
            "laneid" => Special::Lane,
            "warpid" => Special::Warp,
            "smid" => Special::Multiprocessor,
            "lanemask_lt" => Special::LaneMask([true, false, false]),
            "lanemask_le" => Special::LaneMask([true, true, false]),
            "lanemask_eq" => Special::LaneMask([false, true, false]),
            "lanemask_ge" => Special::LaneMask([false, true, true]),
            "lanemask_gt" => Special::LaneMask([false, false, true]),
            "clock" | "clock64" => Special::Clock(0),
            "clock_hi" => Special::Clock(32),
            "globaltimer" | "globaltimer_lo" => Special::Timer(0),
            "globaltimer_hi" => Special::Timer(32),
            // Cooperative groups find the grid's barrier through these two.
            "envreg1" => Special::Workspace(32),
            "envreg2" => Special::Workspace(0),
            "gridid" => Special::GridId,
            "current_graph_exec" => Special::Graph,
            "dynamic_smem_size" => Special::DynamicShared,
            "total_smem_size" => Special::TotalShared,
            "nsmid" => return Ok(Some(self.value(MULTIPROCESSORS.into()))),
            "nwarpid" => return Ok(Some(self.value(64))),
            // Cooperative groups keep the state of tiles wider than a warp there.
            "reserved_smem_offset_begin" | "reserved_smem_offset_0" => return Ok(Some(self.value(0))),
            "reserved_smem_offset_1" => return Ok(Some(self.value(64))),
            "reserved_smem_offset_end" | "reserved_smem_offset_cap" => {
                return Ok(Some(self.value(SHARED_START as u64)));
            }
            other if ["envreg", "pm", "aggr_", "current_"].iter().any(|it| other.starts_with(it)) => {
                return Err(Error::Lacking);
            }
            _ => return Ok(None),
        };
        let to = self.temporary();
        self.emit(Op::Special { to, which });
        Ok(Some(Src::Reg(to)))
    }
}
