//! The top level of a module: its variables, functions and kernels.
//!
//! A text may hold several translation units, each starting with `.version`. They are linked into one program. All
//! names are read before any function's body is decoded, so a body may use a name that is defined after it.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CString;

use super::body::{self, Uses};
use super::declaration::{Declaration, Storage, flatten, lay_out};
use super::lex::{Operand, Tokens};
use super::line::Class;
use super::{Error, Result, invalid};
use crate::device::DEFAULT_SHARED_BYTES;
use crate::program::*;

const MAX_PARAM_BYTES: usize = 32764;

/// Whether a text must define every external name that it uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Externals {
    /// The text is a whole program.
    MustBeDefined,
    /// The text is one input of the linker, and is only being checked.
    MayBeUndefined,
}

/// The number of a translation unit, counting from 1. Each has its own private names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UnitId(usize);

/// The namespace of the names that all units see.
const EXTERNAL: UnitId = UnitId(0);

/// The directive before a top-level name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Linkage {
    /// No directive: the name is private to its unit.
    Private,
    Visible,
    /// `.weak` or `.common`: the first definition counts, and others are ignored.
    Weak,
    Extern,
}

impl Linkage {
    fn namespace(self, unit: UnitId) -> UnitId {
        if self == Linkage::Private { unit } else { EXTERNAL }
    }
}

/// What a name stands for.
#[derive(Clone, Copy, Debug)]
pub enum Symbol {
    /// A register.
    Register(Reg),
    /// A local variable, or a device function's parameter, with its place in the frame.
    Frame(Param),
    /// A kernel's parameter, with its offset.
    KernelParam(usize),
    /// An index into [`Program::globals`].
    Global(usize),
    /// The number of a shared variable.
    Shared(usize),
    /// An index into [`Program::functions`].
    Function(usize),
    /// An index into [`Program::labels`].
    Label(usize),
    /// A `.branchtargets` list, with the position of its first token.
    BranchTargets(usize),
    /// Something that is declared, but that the simulator does not implement.
    Unsupported,
}

/// The heading of a kernel or a device function that has a body.
pub struct Definition<'a> {
    name: &'a str,
    /// The unit whose private names the body sees.
    pub unit: UnitId,
    /// The parameters.
    pub parameters: Vec<Declaration<'a>>,
    /// The results.
    pub results: Vec<Declaration<'a>>,
    /// The position of the first token inside the braces.
    pub body_position: usize,
    /// What the heading says of a kernel. A device function has none.
    pub kernel: Option<Kernel>,
}

#[derive(Clone, Copy)]
struct SharedVariable {
    align: usize,
    /// The size, which is 0 for dynamic shared memory.
    len_bytes: usize,
}

/// A variable whose initial value is read once all names are known.
struct PendingVariable<'a> {
    unit: UnitId,
    symbol: Symbol,
    declaration: Declaration<'a>,
}

/// A module that is being decoded.
pub struct Module<'a> {
    /// The text.
    pub tokens: Tokens<'a>,
    /// The result so far.
    pub program: Program,
    /// Whether an undefined external name is an error.
    pub externals: Externals,
    /// The top-level names, by namespace.
    symbols: HashMap<(UnitId, &'a str), Symbol>,
    /// The index of each constant in the program.
    constant_indices: HashMap<Constant, u32>,
    shared_variables: Vec<SharedVariable>,
}

/// Decodes PTX, or returns a line for the JIT's error log.
pub fn compile(text: &str, externals: Externals) -> std::result::Result<Program, String> {
    let mut module = Module {
        tokens: Tokens::new(text),
        program: Program::default(),
        externals,
        symbols: HashMap::new(),
        constant_indices: HashMap::new(),
        shared_variables: Vec::new(),
    };
    let message = match module.decode() {
        Ok(()) => return Ok(module.program),
        Err(Error::Invalid(message)) => message,
        Err(Error::Unsupported) => "the simulated GPU lacks this form".into(),
    };
    Err(format!("line {}; error: {message}", module.tokens.line()))
}

impl<'a> Module<'a> {
    /// Returns what a top-level name stands for in a unit.
    pub fn symbol(&self, unit: UnitId, name: &'a str) -> Option<Symbol> {
        self.symbols.get(&(unit, name)).or_else(|| self.symbols.get(&(EXTERNAL, name))).copied()
    }

    /// Returns a constant as an operand, and adds it to the program unless it is there.
    pub fn constant(&mut self, constant: Constant) -> Src {
        let constants = &mut self.program.constants;
        Src::Const(*self.constant_indices.entry(constant).or_insert_with(|| {
            constants.push(constant);
            constants.len() as u32 - 1
        }))
    }

    fn decode(&mut self) -> Result<()> {
        let (definitions, variables) = self.read_top_level()?;
        for PendingVariable { unit, symbol, declaration } in &variables {
            self.initialise(*unit, *symbol, declaration)?;
        }
        let mut uses = Vec::new();
        for definition in &definitions {
            uses.push(body::decode(self, definition)?);
        }
        let device_functions: Vec<usize> =
            (0..definitions.len()).filter(|&index| definitions[index].kernel.is_none()).collect();
        for (function, definition) in definitions.into_iter().enumerate() {
            if let Some(kernel) = definition.kernel {
                let kernel = self.complete_kernel(Kernel { function, ..kernel }, &uses, &device_functions)?;
                self.program.kernels.push(kernel);
            }
        }
        Ok(())
    }

    /// Reads the whole text and defines its top-level names, but skips the functions' bodies.
    fn read_top_level(&mut self) -> Result<(Vec<Definition<'a>>, Vec<PendingVariable<'a>>)> {
        let mut definitions = Vec::new();
        let mut variables = Vec::new();
        let mut unit = EXTERNAL;
        let mut next_linkage = Linkage::Private;
        while !self.tokens.peek().is_empty() {
            // A linkage directive applies only to what follows it directly.
            let linkage = std::mem::replace(&mut next_linkage, Linkage::Private);
            match self.tokens.next()? {
                ".version" => {
                    unit = UnitId(unit.0 + 1);
                    self.tokens.next()?;
                }
                _ if unit == EXTERNAL => return invalid("the text does not start with .version"),
                ".target" => {
                    self.tokens.name()?;
                    while self.tokens.accept(",") {
                        self.tokens.name()?;
                    }
                }
                ".address_size" => self.tokens.expect("64")?,
                ".pragma" => self.tokens.skip_past(";")?,
                ".section" => {
                    self.tokens.skip_past("{")?;
                    self.tokens.skip_block()?;
                }
                ".visible" => next_linkage = Linkage::Visible,
                ".weak" | ".common" => next_linkage = Linkage::Weak,
                ".extern" => next_linkage = Linkage::Extern,
                ".alias" => {
                    let [Operand::Name(alias, _), Operand::Name(name, _)] = self.tokens.operands()?[..] else {
                        return self.tokens.unexpected();
                    };
                    self.symbols.insert((unit, alias), self.symbol(unit, name).unwrap_or(Symbol::Unsupported));
                }
                directive @ (".entry" | ".func") => {
                    let Some(mut definition) = self.read_definition(unit)? else { continue };
                    if directive == ".func" {
                        definition.kernel = None;
                    }
                    if self.is_first_definition(unit, definition.name, linkage)? {
                        let symbol = Symbol::Function(definitions.len());
                        self.symbols.insert((linkage.namespace(unit), definition.name), symbol);
                        definitions.push(definition);
                    }
                }
                directive => {
                    let Some(storage @ (Storage::Global | Storage::Const | Storage::Shared)) =
                        Storage::parse(directive)
                    else {
                        return self.tokens.unexpected();
                    };
                    for declaration in self.tokens.declarations(storage)? {
                        if let Some(symbol) = self.define_variable(unit, &declaration, linkage)? {
                            variables.push(PendingVariable { unit, symbol, declaration });
                        }
                    }
                }
            }
        }
        Ok((definitions, variables))
    }

    /// Returns whether a name is still undefined. Fails if it is defined, unless its linkage allows that.
    fn is_first_definition(&self, unit: UnitId, name: &'a str, linkage: Linkage) -> Result<bool> {
        let is_defined = self.symbols.contains_key(&(linkage.namespace(unit), name));
        if is_defined && matches!(linkage, Linkage::Private | Linkage::Visible) {
            return invalid(format!("'{name}' is defined twice"));
        }
        Ok(!is_defined)
    }

    /// Defines a top-level variable, unless its definition is elsewhere.
    fn define_variable(
        &mut self,
        unit: UnitId,
        declaration: &Declaration<'a>,
        linkage: Linkage,
    ) -> Result<Option<Symbol>> {
        let mut namespace = linkage.namespace(unit);
        if declaration.storage == Storage::Shared && declaration.len_bytes == 0 {
            // Dynamic shared memory is declared `.extern`, but no unit defines it.
            namespace = unit;
        } else {
            let is_only_declared = linkage == Linkage::Extern && self.externals == Externals::MustBeDefined;
            if is_only_declared || !self.is_first_definition(unit, declaration.name, linkage)? {
                return Ok(None);
            }
        }
        let symbol = self.add_variable(declaration);
        self.symbols.insert((namespace, declaration.name), symbol);
        Ok(Some(symbol))
    }

    /// Adds a variable in global, constant or shared memory to the program.
    pub fn add_variable(&mut self, declaration: &Declaration) -> Symbol {
        let Declaration { storage, name, align, len_bytes, is_managed, reference, .. } = *declaration;
        if storage == Storage::Shared {
            self.shared_variables.push(SharedVariable { align, len_bytes });
            return Symbol::Shared(self.shared_variables.len() - 1);
        }
        if storage == Storage::Const {
            self.program.constant_bytes += len_bytes;
        }
        self.program.globals.push(Global { name: name.into(), len_bytes, is_managed, reference, ..Global::default() });
        Symbol::Global(self.program.globals.len() - 1)
    }

    /// Gives a variable in global or constant memory the initial value in its declaration, if that has one.
    pub fn initialise(&mut self, unit: UnitId, symbol: Symbol, declaration: &Declaration<'a>) -> Result<()> {
        let (Symbol::Global(index), Some(initial)) = (symbol, &declaration.initial) else { return Ok(()) };
        let ty =
            declaration.scalar.filter(|ty| ty.bits <= 64 && ty.class != Class::Predicate).ok_or(Error::Unsupported)?;
        let mut bytes = Vec::new();
        let mut relocations = Vec::new();
        for element in flatten(initial) {
            let (shift, element) = match element {
                Operand::Byte(shift, address) => (*shift, &**address),
                whole => (0, whole),
            };
            let value = match *element {
                Operand::Name(name, addend) => match self.symbol(unit, name) {
                    Some(Symbol::Function(function)) => CODE_WINDOW + function as u64,
                    Some(Symbol::Global(global)) => {
                        let at = Param { offset: bytes.len(), len_bytes: ty.bytes() };
                        relocations.push(Relocation { at, global, addend: addend as u64, shift });
                        0
                    }
                    // Tables of virtual functions name this function, and a call of it is a fault.
                    None if name == "__cxa_pure_virtual" => 0,
                    None if self.externals == Externals::MayBeUndefined => 0,
                    _ => return invalid(format!("unknown symbol '{name}' in the value of '{}'", declaration.name)),
                },
                _ => ty.literal(element).ok_or(Error::Unsupported)?,
            };
            bytes.extend_from_slice(&(value >> shift).to_le_bytes()[..ty.bytes()]);
        }
        if bytes.len() > declaration.len_bytes {
            return invalid(format!("too many values for '{}'", declaration.name));
        }
        let global = &mut self.program.globals[index];
        global.initial = bytes;
        global.relocations = relocations;
        Ok(())
    }

    /// Reads a function's heading as if it were a kernel's, and skips its body. Returns nothing if it has no body.
    fn read_definition(&mut self, unit: UnitId) -> Result<Option<Definition<'a>>> {
        let results = self.tokens.parameters()?;
        let name = self.tokens.name()?;
        let parameters = self.tokens.parameters()?;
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
            let size = self.read_size()?;
            match directive {
                ".maxntid" | ".reqntid" => {
                    kernel.max_threads = Some(size.into_iter().fold(1, u32::saturating_mul));
                    kernel.required_block = (directive == ".reqntid").then_some(size);
                }
                ".reqnctapercluster" => kernel.required_cluster = Some(size),
                _ => {}
            }
        }
        let body_position = self.tokens.position;
        self.tokens.skip_block()?;
        kernel.params = lay_out(&parameters);
        Ok(Some(Definition { name, unit, parameters, results, body_position, kernel: Some(kernel) }))
    }

    /// Reads up to three numbers after a directive. Those that are left out are 1.
    fn read_size(&mut self) -> Result<[u32; 3]> {
        let mut size = [1; 3];
        for len in &mut size {
            if self.tokens.peek().starts_with(|first: char| first.is_ascii_digit()) {
                *len = self.tokens.count()?.min(1 << 16) as u32;
                self.tokens.accept(",");
            }
        }
        Ok(size)
    }

    /// Adds to a kernel what all functions that it can reach need. A call through a pointer can reach any device
    /// function.
    fn complete_kernel(&self, mut kernel: Kernel, uses: &[Uses], device_functions: &[usize]) -> Result<Kernel> {
        let mut reached = BTreeSet::new();
        let mut pending = vec![kernel.function];
        let mut shared_variables = BTreeSet::new();
        while let Some(function) = pending.pop() {
            let is_new = reached.insert(function);
            if !is_new {
                continue;
            }
            let uses = &uses[function];
            pending.extend(&uses.functions);
            if uses.calls_pointers {
                pending.extend(device_functions);
            }
            shared_variables.extend(uses.shared_variables.iter().copied());
            kernel.uses_heap |= uses.needs_heap;
            kernel.local_bytes += uses.local_bytes;
            if kernel.unsupported.is_none() {
                kernel.unsupported = uses.unsupported.clone();
            }
        }
        self.lay_out_shared_memory(&mut kernel, &shared_variables);
        if kernel.shared_bytes > DEFAULT_SHARED_BYTES || kernel.param_bytes() > MAX_PARAM_BYTES {
            return invalid(format!("kernel {:?} uses too much shared or parameter memory", kernel.name));
        }
        Ok(kernel)
    }

    /// Gives each of a kernel's shared variables an address. The static ones come first; all dynamic ones share one.
    fn lay_out_shared_memory(&self, kernel: &mut Kernel, variables: &BTreeSet<usize>) {
        let mut end = SHARED_START;
        let mut dynamic_variables = Vec::new();
        let mut dynamic_align = 16;
        for &variable in variables {
            let SharedVariable { align, len_bytes } = self.shared_variables[variable];
            if len_bytes == 0 {
                dynamic_variables.push(variable);
                dynamic_align = align.max(dynamic_align);
                continue;
            }
            let address = end.next_multiple_of(align);
            kernel.shared_addresses.insert(variable, address);
            end = address + len_bytes;
        }
        kernel.shared_bytes = end - SHARED_START;
        kernel.dynamic_shared_start = end.next_multiple_of(dynamic_align);
        for variable in dynamic_variables {
            kernel.shared_addresses.insert(variable, kernel.dynamic_shared_start);
        }
    }
}
