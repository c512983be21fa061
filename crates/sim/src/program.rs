//! [`Program`]: decoded PTX, which can run in any context. `ptx` makes it, and `run` interprets it.
//!
//! One instruction works on a whole warp. A *lane* is one thread of a warp, and a *mask* is a set of lanes, with one
//! bit for each. A register holds 64 bits for each lane, of which only those of its PTX type have meaning: whatever
//! reads the register ignores the rest.

use std::collections::BTreeMap;
use std::ffi::CString;

pub use outboard_image::cubin::Param;

use crate::number::Format;
use crate::raw::Access;

/// The number of lanes in a warp.
pub const WARP_SIZE: usize = 32;
/// The mask of all lanes.
pub const ALL_LANES: u32 = u32::MAX;
/// The values of one register in every lane.
pub type Row = [u64; WARP_SIZE];
/// The number of a register in its function.
pub type Reg = u32;

/// The register that holds the local address of the running function's frame.
pub const FRAME: Reg = 0;
/// The register that takes results which nothing reads.
pub const SINK: Reg = 1;
/// The register that holds the carry flag. A function's own registers follow it.
pub const CARRY: Reg = 2;

// Each state space but global memory has a window of 4 GiB among the generic addresses, where no process has memory.

/// The generic address at which shared memory starts.
pub const SHARED_WINDOW: u64 = 0xFFFF_0001 << 32;
/// The generic address at which a thread's local memory starts.
pub const LOCAL_WINDOW: u64 = 0xFFFF_0002 << 32;
/// The generic address at which a kernel's parameters start.
pub const PARAM_WINDOW: u64 = 0xFFFF_0003 << 32;
/// The value of a pointer to the program's first function. The others count up from it.
pub const CODE_WINDOW: u64 = 0xFFFF_0004 << 32;
/// The shared address at which a block's variables start, after the part that a real GPU reserves.
pub const SHARED_START: usize = crate::device::RESERVED_SHARED_BYTES;
/// From this bit up, a shared address says whose memory it is: 0 for the block's own, or 1 plus a rank in the cluster.
pub const SHARED_RANK_SHIFT: u32 = 24;

/// Returns the lanes of a mask, in rising order.
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        if mask == 0 {
            return None;
        }
        // The remainder changes nothing, but tells the compiler that the lane needs no bounds check.
        let lane = mask.trailing_zeros() as usize % WARP_SIZE;
        mask &= mask - 1;
        Some(lane)
    })
}

/// Returns the lanes of a mask for which a test holds, as a mask.
pub fn lanes_where(mask: u32, test: impl Fn(usize) -> bool) -> u32 {
    lanes(mask).filter(|&lane| test(lane)).fold(0, |found, lane| found | 1 << lane)
}

/// A source operand.
#[derive(Clone, Copy, Debug)]
pub enum Src {
    /// A register of the running function.
    Reg(Reg),
    /// An index into [`Program::constants`].
    Const(u32),
}

/// What stands for an operand that an instruction does not have. Any register would do.
pub const UNUSED: Src = Src::Reg(FRAME);

/// A value that is the same in every lane, and is known before a kernel starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    /// A number.
    Value(u64),
    /// The address of one of [`Program::globals`], which differs between contexts.
    Global(usize),
    /// The address of a shared variable, which differs between kernels.
    Shared(usize),
}

/// The code of an arithmetic instruction: it computes a result from four operands, in each lane of a mask.
pub type Alu = Box<dyn Fn(&mut Row, u32, [&Row; 4]) + Send + Sync>;

/// Makes the code for a warp from a function for one lane. The function is inlined into the loop over the lanes, so an
/// instruction costs one indirect call and not 32.
pub fn alu(compute: impl Fn(u64, u64, u64, u64) -> u64 + Send + Sync + 'static) -> Alu {
    Box::new(move |result, mask, [a, b, c, d]| {
        // The compiler can vectorise the loop over all lanes.
        if mask == ALL_LANES {
            for lane in 0..WARP_SIZE {
                result[lane] = compute(a[lane], b[lane], c[lane], d[lane]);
            }
        } else {
            for lane in lanes(mask) {
                result[lane] = compute(a[lane], b[lane], c[lane], d[lane]);
            }
        }
    })
}

/// The code of an atomic instruction: it returns the new value in memory, from the old value and two operands.
pub type AtomicUpdate = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

/// One of PTX's kinds of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateSpace {
    /// Any of the others, as the address says.
    Generic,
    /// Global memory, which here includes constant memory.
    Global,
    /// A block's shared memory.
    Shared,
    /// A thread's local memory.
    Local,
    /// A kernel's parameters, or a function's, which lie in its frame in local memory.
    Param,
}

/// An operand that is an address: `base` plus `offset`.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    /// The memory that the address is in.
    pub space: StateSpace,
    /// The part that may differ between lanes.
    pub base: Src,
    /// The part that is written in the instruction.
    pub offset: u64,
}

/// A special register. A `usize` is the axis: 0 for x, 1 for y and 2 for z.
#[derive(Clone, Copy, Debug)]
pub enum Special {
    /// `%tid`
    Thread(usize),
    /// `%ntid`
    BlockSize(usize),
    /// `%ctaid`
    Block(usize),
    /// `%nctaid`
    GridSize(usize),
    /// `%clusterid`
    Cluster(usize),
    /// `%nclusterid`
    ClusterCount(usize),
    /// `%cluster_ctaid`
    BlockInCluster(usize),
    /// `%cluster_nctaid`
    ClusterSize(usize),
    /// `%cluster_ctarank`
    ClusterRank,
    /// `%cluster_nctarank`
    ClusterBlocks,
    /// `%is_explicit_cluster`
    IsExplicitCluster,
    /// `%laneid`
    Lane,
    /// `%warpid`
    Warp,
    /// `%smid`
    Multiprocessor,
    /// `%lanemask_*`: a mask that has the lanes below the reader's, its own lane, or the lanes above.
    LaneMask { below: bool, own: bool, above: bool },
    /// The result of `activemask`.
    ActiveMask,
    /// `%clock64`, shifted right.
    Clock { shift: u32 },
    /// `%globaltimer`, shifted right.
    Timer { shift: u32 },
    /// The address of a cooperative launch's workspace, shifted right.
    Workspace { shift: u32 },
    /// `%gridid`
    GridId,
    /// `%current_graph_exec`
    CurrentGraph,
    /// `%dynamic_smem_size`
    DynamicSharedBytes,
    /// `%total_smem_size`
    TotalSharedBytes,
}

/// An instruction for which some lanes of a warp wait for each other.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// `bar.warp.sync`
    Sync,
    /// `elect`
    Elect,
    /// `shfl.up`
    ShuffleUp,
    /// `shfl.down`
    ShuffleDown,
    /// `shfl.bfly`
    ShuffleButterfly,
    /// `shfl.idx`
    ShuffleIndex,
    /// `vote.all`
    All,
    /// `vote.any`
    Any,
    /// `vote.uni`
    Uniform,
    /// `vote.ballot`
    Ballot,
    /// `match.any`, with the bits of a value that are compared.
    MatchAny(u64),
    /// `match.all`, with the bits of a value that are compared.
    MatchAll(u64),
    /// `redux`, with the function that joins two values.
    Reduce(fn(u32, u32) -> u32),
}

/// How `bar.red` joins the predicates of all threads at a barrier.
#[derive(Clone, Copy, Debug)]
pub enum ReductionKind {
    /// `.popc`
    Count,
    /// `.and`
    All,
    /// `.or`
    Any,
}

/// The reduction that `bar.red` adds to a barrier.
#[derive(Clone, Copy, Debug)]
pub struct BarrierReduction {
    /// How the predicates are joined.
    pub kind: ReductionKind,
    /// Each thread's predicate.
    pub predicate: Src,
    /// The register for the result.
    pub to: Reg,
}

/// Where an argument or a result of a call is kept.
#[derive(Clone, Copy, Debug)]
pub enum Slot {
    /// In a register, or as a constant.
    Value(Src),
    /// In the function's frame.
    Frame(Param),
}

/// A function that the driver supplies to kernels.
#[derive(Clone, Copy, Debug)]
pub enum Builtin {
    /// `vprintf`
    Printf,
    /// `__assertfail`
    AssertFail,
    /// `malloc`
    Malloc,
    /// `free`
    Free,
    /// `cudaGraphSetConditional`
    SetConditional,
    /// Another function of the device runtime.
    Runtime(RuntimeCall),
}

/// A function of CUDA's device runtime that the simulator has.
#[derive(Clone, Copy, Debug)]
pub enum RuntimeCall {
    /// Describes a launch, and returns a buffer for its arguments.
    PrepareLaunch,
    /// Makes the launch that a buffer was prepared for.
    Launch,
    /// Launches an executable graph.
    LaunchGraph,
    /// Changes bytes of a kernel node's arguments.
    SetParam,
    /// Enables or disables a kernel node.
    SetEnabled,
    /// Changes a kernel node's grid.
    SetGrid,
    /// Returns the thread's last error.
    LastError,
}

impl RuntimeCall {
    /// Returns the function that has a name in PTX.
    pub fn named(name: &str) -> Option<RuntimeCall> {
        Some(match name.strip_prefix("__cudaCDP2").or(name.strip_prefix("cuda"))? {
            "GetParameterBufferV2" => RuntimeCall::PrepareLaunch,
            "LaunchDeviceV2" | "LaunchDeviceV2_ptsz" => RuntimeCall::Launch,
            "GraphLaunch" => RuntimeCall::LaunchGraph,
            "GraphKernelNodeSetParam" => RuntimeCall::SetParam,
            "GraphKernelNodeSetEnabled" => RuntimeCall::SetEnabled,
            "GraphKernelNodeSetGridDim" => RuntimeCall::SetGrid,
            "GetLastError" | "PeekAtLastError" => RuntimeCall::LastError,
            _ => return None,
        })
    }
}

/// The target of a call.
#[derive(Clone, Copy, Debug)]
pub enum Callee {
    /// An index into [`Program::functions`].
    Function(usize),
    /// A function pointer, which may differ between lanes.
    Pointer(Src),
    /// A function that the driver supplies.
    Builtin(Builtin),
}

/// A call of a function.
pub struct Call {
    /// The function.
    pub callee: Callee,
    /// Where the caller keeps each argument.
    pub arguments: Vec<Slot>,
    /// Where the caller wants each result.
    pub results: Vec<Slot>,
}

/// What an access outside a surface does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// It is a fault.
    Trap,
    /// It goes to the nearest element inside.
    Clamp,
    /// A load gives zeros, and a store is dropped.
    Zero,
}

/// A use of a texture or a surface.
pub struct TextureAccess {
    /// The handle of the texture or surface.
    pub object: Src,
    /// The layer, if the texture has layers.
    pub layer: Option<Src>,
    /// The position along each axis.
    pub coordinates: Vec<Src>,
    /// What is done there.
    pub op: TextureOp,
}

/// What is done with a texture or a surface.
pub enum TextureOp {
    /// `tex`: samples a texture, with one register for each channel.
    Sample { to: Vec<Reg>, has_float_coordinates: bool },
    /// `suld`: loads consecutive elements of a surface.
    Load { to: Vec<Reg>, element_bytes: usize, boundary: Boundary },
    /// `sust`: stores consecutive elements of a surface.
    Store { from: Vec<Src>, element_bytes: usize, boundary: Boundary },
}

/// The type of a matrix's elements.
#[derive(Clone, Copy)]
pub struct Element {
    /// The width of an element.
    pub bits: u32,
    /// Whether an element is a signed integer.
    pub is_signed: bool,
    /// The format, if an element is a floating-point number.
    pub format: Option<Format>,
}

/// A matrix that is spread over the registers of a warp.
pub struct Fragment {
    /// The registers that hold each lane's elements. Narrow elements are packed, from the low bits up.
    pub registers: Vec<Src>,
    /// The type of the elements.
    pub element: Element,
    /// The number of the matrix's rows.
    pub rows: usize,
    /// The number of the matrix's columns.
    pub columns: usize,
    /// For each element of each lane in turn, its index in the matrix, counting row after row.
    pub positions: Vec<usize>,
}

/// An instruction of the tensor cores.
pub enum MatrixOp {
    /// Computes the product of the first two matrices, plus the third.
    Multiply { to: Fragment, from: [Fragment; 3], saturates: bool },
    /// Moves a matrix from one arrangement in registers to another.
    Move { to: Fragment, from: Fragment },
    /// Loads a matrix from memory, or stores it.
    Transfer { fragment: Fragment, at: Address, layout: MatrixLayout, access: Access },
}

/// How a matrix lies in memory. Each stride counts elements.
#[derive(Clone, Copy)]
pub enum MatrixLayout {
    /// Lane `n` gives the address of row `n`.
    RowPerLane,
    /// The rows lie a stride apart.
    RowMajor { stride: Src },
    /// The columns lie a stride apart.
    ColumnMajor { stride: Src },
}

/// What an instruction does.
pub enum Op {
    /// Computes a register from up to four operands.
    Alu { compute: Alu, to: Reg, from: [Src; 4] },
    /// Reads a special register.
    Special { to: Reg, which: Special },
    /// Loads consecutive elements into registers.
    Load(Load),
    /// Stores consecutive elements.
    Store { at: Address, element_bytes: usize, from: Box<[Src]> },
    /// Changes an element atomically, and returns its old value.
    Atomic { at: Address, element_bytes: usize, update: AtomicUpdate, to: Reg, from: [Src; 2] },
    /// Copies between two state spaces.
    Copy(Box<AsyncCopy>),
    /// Uses a texture or a surface.
    Texture(Box<TextureAccess>),
    /// Uses the tensor cores.
    Matrix(Box<MatrixOp>),
    /// Orders the thread's accesses for the host and for other processes.
    Fence,
    /// Decides where lanes go next, or when.
    Flow(Flow),
}

/// A load of one or more consecutive elements.
pub struct Load {
    /// The address of the first element.
    pub at: Address,
    /// The size of each element.
    pub element_bytes: usize,
    /// Whether each element is extended by its sign.
    pub is_signed: bool,
    /// The register for each element.
    pub to: Box<[Reg]>,
    /// Whether the load is volatile or ordered, so that a thread may be using it to wait for another.
    pub may_poll: bool,
}

/// A `cp.async`, which here finishes at once.
pub struct AsyncCopy {
    /// The destination.
    pub to: Address,
    /// The source.
    pub from: Address,
    /// The size of the pieces in which the bytes are copied. Both addresses must be aligned to it.
    pub piece_bytes: usize,
    /// How many bytes are written.
    pub len_bytes: Src,
    /// How many of those come from the source. The rest are zeros.
    pub source_bytes: Src,
}

/// An instruction that decides where lanes go next, or when.
pub enum Flow {
    /// Jumps to a label, which is an index into [`Program::labels`].
    Branch(usize),
    /// Calls a function.
    Call(Box<Call>),
    /// Returns from a function, or ends the thread if the function is the kernel.
    Return,
    /// Ends the thread.
    Exit,
    /// Ends the kernel with a fault.
    Trap,
    /// Sleeps for a number of nanoseconds.
    Sleep(Src),
    /// Arrives at one of the block's barriers, which with no `threads` is for the whole block.
    Barrier { id: Src, threads: Option<Src>, waits: bool, reduction: Option<BarrierReduction> },
    /// Arrives at the cluster's barrier.
    ClusterArrive,
    /// Waits until the cluster's barrier has opened.
    ClusterWait,
    /// Waits for the lanes in `members`, and gives a value and a predicate. With no `members`, the lanes that execute
    /// the instruction together take part.
    Collective { kind: Collective, to: [Reg; 2], from: [Src; 3], members: Option<Src> },
}

impl Flow {
    /// Returns the instruction that only waits for some lanes of the warp.
    pub fn sync_lanes(members: Src) -> Flow {
        Flow::Collective { kind: Collective::Sync, to: [SINK; 2], from: [UNUSED; 3], members: Some(members) }
    }
}

/// The condition in `@p` or `@!p` before an instruction.
#[derive(Clone, Copy)]
pub struct Guard {
    /// The register that is tested.
    pub predicate: Reg,
    /// Whether the instruction runs where the predicate is false.
    pub is_negated: bool,
}

/// One instruction. An instruction of PTX may become several.
pub struct Instruction {
    /// The condition under which a lane executes the instruction.
    pub guard: Option<Guard>,
    /// What the instruction does.
    pub op: Op,
}

/// The code of a kernel or of a device function.
#[derive(Default)]
pub struct FunctionBody {
    /// The index in [`Program::code`] of the first instruction.
    pub start: usize,
    /// The number of registers that the function uses.
    pub register_count: usize,
    /// The local memory that each call takes.
    pub frame_bytes: usize,
    /// Where a device function expects each argument.
    pub parameters: Vec<Slot>,
    /// Where a device function leaves each result.
    pub results: Vec<Slot>,
}

/// What a launch needs to know of a kernel. It covers all functions that the kernel can reach.
#[derive(Default)]
pub struct Kernel {
    /// The kernel's name.
    pub name: CString,
    /// The index of the kernel's code in [`Program::functions`].
    pub function: usize,
    /// Why the simulator cannot run the kernel, as a clause such as "it lacks the instruction ...".
    pub unsupported: Option<String>,
    /// Where each parameter lies among the kernel's arguments.
    pub params: Vec<Param>,
    /// The size of the static shared memory.
    pub shared_bytes: usize,
    /// The shared address of each shared variable that the kernel uses, by the variable's number.
    pub shared_addresses: BTreeMap<usize, usize>,
    /// The shared address at which the dynamic shared memory starts.
    pub dynamic_shared_start: usize,
    /// The size of each thread's local variables.
    pub local_bytes: usize,
    /// The most threads that a block may have.
    pub max_threads: Option<u32>,
    /// The only size that a block may have.
    pub required_block: Option<[u32; 3]>,
    /// The only size that a cluster may have.
    pub required_cluster: Option<[u32; 3]>,
    /// Whether the kernel needs its context's heap, for `malloc` or for the device runtime.
    pub uses_heap: bool,
}

impl Kernel {
    /// Returns the size of all the kernel's arguments together.
    pub fn param_bytes(&self) -> usize {
        self.params.iter().map(|param| param.offset + param.len_bytes).max().unwrap_or(0)
    }
}

/// Bytes of a variable's initial value that hold `(address of a global + addend) >> shift`.
pub struct Relocation {
    /// Where the bytes lie in the variable.
    pub at: Param,
    /// The index in [`Program::globals`] of the variable whose address is taken.
    pub global: usize,
    /// What is added to the address.
    pub addend: u64,
    /// How many low bits are dropped, since PTX can write an address one byte at a time.
    pub shift: u32,
}

/// The type of a variable that is a reference.
#[derive(Clone, Copy, PartialEq)]
pub enum ReferenceKind {
    /// `.texref`
    Texture,
    /// `.surfref`
    Surface,
}

/// A variable in global or constant memory.
#[derive(Default)]
pub struct Global {
    /// The variable's name.
    pub name: String,
    /// The variable's size.
    pub len_bytes: usize,
    /// Whether the host can use the variable too, and all contexts share it.
    pub is_managed: bool,
    /// The first bytes of the initial value. The rest are zeros.
    pub initial: Vec<u8>,
    /// The parts of the initial value that are addresses.
    pub relocations: Vec<Relocation>,
    /// The kind of reference that the variable is, if any. Its address is then the reference's handle.
    pub reference: Option<ReferenceKind>,
}

/// The decoded code and the variables of a module.
#[derive(Default)]
pub struct Program {
    /// The instructions of all functions.
    pub code: Vec<Instruction>,
    /// The index in `code` of each label.
    pub labels: Vec<usize>,
    /// The operands that are not registers.
    pub constants: Vec<Constant>,
    /// The code of the kernels and device functions.
    pub functions: Vec<FunctionBody>,
    /// The kernels.
    pub kernels: Vec<Kernel>,
    /// The variables in global and constant memory.
    pub globals: Vec<Global>,
    /// The size of the variables in constant memory.
    pub constant_bytes: usize,
    /// The architecture that the code was written for: 90 for 9.0.
    pub sm: u32,
}
