//! Decoded code, ready to run on any context. One instruction works on a whole warp.
//!
//! A register holds 64 bits, of which only those of its type have meaning: whatever reads it ignores the rest.

use std::ffi::CString;

pub use outboard_image::cubin::Param;

pub const WARP_SIZE: usize = 32;
/// One register of every lane.
pub type Row = [u64; WARP_SIZE];
pub type Reg = u32;

/// Holds the local address of the running function's frame.
pub const FRAME: Reg = 0;
/// Takes results that nobody wants.
pub const SINK: Reg = 1;
pub const CARRY: Reg = 2;

// Generic addresses of the other state spaces. No process has memory there.
pub const SHARED_WINDOW: u64 = 0xFFFF_0001 << 32;
pub const LOCAL_WINDOW: u64 = 0xFFFF_0002 << 32;
pub const PARAM_WINDOW: u64 = 0xFFFF_0003 << 32;
pub const CODE_WINDOW: u64 = 0xFFFF_0004 << 32;
/// A block's variables start here, after the part that a real card reserves.
pub const SHARED_START: usize = 1024;
/// From this bit up, a shared address holds 0 for the block's own memory, or one more than a rank in the cluster.
pub const SHARED_RANK_SHIFT: u32 = 24;

/// The lanes of a mask, in rising order.
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize % WARP_SIZE;
        (mask != 0).then(|| mask &= mask - 1).map(|()| lane)
    })
}

#[derive(Clone, Copy, Debug)]
pub enum Src {
    Reg(Reg),
    /// An index into [`Program::constants`].
    Const(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Value(u64),
    /// The address of one of [`Program::globals`], which differs between contexts.
    Global(usize),
    /// The address of a shared variable, which differs between kernels.
    Shared(usize),
}

/// Computes the lanes of a mask from up to four operands.
pub type Alu = Box<dyn Fn(&mut Row, u32, [&Row; 4]) + Send + Sync>;

pub fn alu(f: impl Fn(u64, u64, u64, u64) -> u64 + Send + Sync + 'static) -> Alu {
    Box::new(move |out, mask, [a, b, c, d]| {
        if mask == u32::MAX {
            (0..WARP_SIZE).for_each(|i| out[i] = f(a[i], b[i], c[i], d[i]));
        } else {
            lanes(mask).for_each(|i| out[i] = f(a[i], b[i], c[i], d[i]));
        }
    })
}

/// Gives the new contents of memory from the old and two operands.
pub type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateSpace {
    Generic,
    /// Constant memory too.
    Global,
    Shared,
    Local,
    /// A kernel's parameters, or a function's, which lie in its frame.
    Param,
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub space: StateSpace,
    pub base: Src,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    ClusterSize(usize),
    ClusterRank,
    ClusterBlocks,
    IsExplicitCluster,
    Lane,
    Warp,
    Multiprocessor,
    /// The lanes below, at and above the reader's own.
    LaneMask([bool; 3]),
    ActiveMask,
    /// Shifted right by so many bits.
    Clock(u32),
    Timer(u32),
    Workspace(u32),
    GridId,
    Graph,
    DynamicShared,
    TotalShared,
}

#[derive(Clone, Copy, Debug)]
pub enum Collective {
    Sync,
    Elect,
    ShuffleUp,
    ShuffleDown,
    ShuffleButterfly,
    ShuffleIndex,
    All,
    Any,
    Uniform,
    Ballot,
    /// Compares the bits of the mask.
    MatchAny(u64),
    MatchAll(u64),
    Reduce(fn(u32, u32) -> u32),
}

#[derive(Clone, Copy, Debug)]
pub enum Tally {
    Count,
    All,
    Any,
}

/// Where an argument or a result is kept.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Value(Src),
    Frame(Param),
}

#[derive(Clone, Copy, Debug)]
pub enum Builtin {
    Printf,
    AssertFail,
    Malloc,
    Free,
    SetConditional,
    Runtime(Runtime),
}

/// The functions of the device's runtime that the simulator has.
#[derive(Clone, Copy, Debug)]
pub enum Runtime {
    PrepareLaunch,
    Launch,
    LaunchGraph,
    SetParam,
    SetEnabled,
    SetGrid,
    LastError,
}

impl Runtime {
    pub fn named(name: &str) -> Option<Runtime> {
        Some(match name.strip_prefix("__cudaCDP2").or(name.strip_prefix("cuda"))? {
            "GetParameterBufferV2" => Runtime::PrepareLaunch,
            "LaunchDeviceV2" | "LaunchDeviceV2_ptsz" => Runtime::Launch,
            "GraphLaunch" => Runtime::LaunchGraph,
            "GraphKernelNodeSetParam" => Runtime::SetParam,
            "GraphKernelNodeSetEnabled" => Runtime::SetEnabled,
            "GraphKernelNodeSetGridDim" => Runtime::SetGrid,
            "GetLastError" | "PeekAtLastError" => Runtime::LastError,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Callee {
    Function(usize),
    Pointer(Src),
    Builtin(Builtin),
}

pub struct Call {
    pub callee: Callee,
    pub arguments: Vec<Place>,
    pub results: Vec<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    Trap,
    Clamp,
    Zero,
}

/// A use of a texture or a surface.
pub struct ImageAccess {
    pub object: Src,
    pub layer: Option<Src>,
    pub coordinates: Vec<Src>,
    pub kind: ImageOp,
}

pub enum ImageOp {
    Sample { to: Vec<Reg>, float_coordinates: bool },
    Load { to: Vec<Reg>, bytes: usize, boundary: Boundary },
    Store { from: Vec<Src>, bytes: usize, boundary: Boundary },
}

#[derive(Clone, Copy)]
pub struct Element {
    pub bits: u32,
    pub signed: bool,
    pub format: Option<crate::number::Format>,
}

/// A matrix in the registers of a warp.
pub struct Fragment {
    pub registers: Vec<Src>,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    /// Where each element of each lane belongs, counting row after row.
    pub places: Vec<usize>,
}

pub enum Matrix {
    /// The product of the first two, plus the third.
    Multiply {
        to: Fragment,
        from: [Fragment; 3],
        saturate: bool,
    },
    Move {
        to: Fragment,
        from: Fragment,
    },
    /// With no stride, each lane gives the address of one row.
    Transfer {
        fragment: Fragment,
        at: Address,
        stride: Option<Src>,
        by_columns: bool,
        store: bool,
    },
}

pub enum Op {
    Alu {
        f: Alu,
        to: Reg,
        from: [Src; 4],
    },
    Special {
        to: Reg,
        which: Special,
    },
    /// `polls` marks a load by which a thread may be waiting for another.
    Load {
        at: Address,
        bytes: usize,
        signed: bool,
        to: Box<[Reg]>,
        polls: bool,
    },
    Store {
        at: Address,
        bytes: usize,
        from: Box<[Src]>,
    },
    Atomic {
        at: Address,
        bytes: usize,
        update: Update,
        to: Reg,
        from: [Src; 2],
    },
    /// Fills `len` bytes in aligned pieces: the first `valid` with copies, and the rest with zeros.
    Copy {
        to: Address,
        from: Address,
        piece_bytes: usize,
        len: Src,
        valid: Src,
    },
    Image(Box<ImageAccess>),
    Matrix(Box<Matrix>),
    Fence,
    Flow(Flow),
}

/// Instructions that decide where lanes go next, or when.
pub enum Flow {
    /// An index into [`Program::labels`].
    Branch(usize),
    Call(Box<Call>),
    Return,
    Exit,
    Trap,
    Sleep(Src),
    Barrier {
        id: Src,
        threads: Option<Src>,
        wait: bool,
        tally: Option<(Tally, Reg, Src)>,
    },
    ClusterArrive,
    ClusterWait,
    /// With no `members`, whichever lanes are there take part.
    Collective {
        kind: Collective,
        to: [Reg; 2],
        from: [Src; 3],
        members: Option<Src>,
    },
}

pub struct Instruction {
    /// A predicate, and the value that it must have.
    pub guard: Option<(Reg, bool)>,
    pub op: Op,
}

#[derive(Default)]
pub struct Function {
    pub start: usize,
    pub registers: usize,
    pub frame_bytes: usize,
    pub parameters: Vec<Place>,
    pub results: Vec<Place>,
}

#[derive(Default)]
pub struct Kernel {
    pub name: CString,
    /// An index into [`Program::functions`].
    pub function: usize,
    /// Why the kernel cannot be run, as the end of a sentence.
    pub obstacle: Option<String>,
    pub params: Vec<Param>,
    pub shared_bytes: usize,
    /// The address of each shared variable that it uses, in order of variable.
    pub shared_addresses: Vec<(usize, usize)>,
    /// The address of its dynamic shared memory.
    pub dynamic_start: usize,
    pub local_bytes: usize,
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
    pub uses_heap: bool,
}

impl Kernel {
    pub fn param_bytes(&self) -> usize {
        self.params.iter().map(|param| param.offset + param.len_bytes).max().unwrap_or(0)
    }
}

/// Part of a variable's first value that is part of an address.
pub struct Relocation {
    pub at: Param,
    pub global: usize,
    pub addend: u64,
    pub shift: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reference {
    Texture,
    Surface,
}

#[derive(Default)]
pub struct Global {
    pub name: String,
    pub len_bytes: usize,
    pub managed: bool,
    /// Zeros follow.
    pub initial: Vec<u8>,
    pub relocations: Vec<Relocation>,
    /// Its address is then the handle of that texture or surface.
    pub reference: Option<Reference>,
}

#[derive(Default)]
pub struct Program {
    pub code: Vec<Instruction>,
    pub labels: Vec<usize>,
    pub constants: Vec<Constant>,
    pub functions: Vec<Function>,
    pub kernels: Vec<Kernel>,
    pub globals: Vec<Global>,
    pub constant_bytes: usize,
    /// The architecture that the code was written for, 90 for 9.0.
    pub sm: u32,
}
