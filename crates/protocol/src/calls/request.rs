//! What a client sends to its worker. Calls are numbered from 1 in the order sent; the number is their ticket.

use std::ffi::CString;

use outboard_abi::cuda::*;
use serde::{Deserialize, Serialize};

use crate::calls::Id;
use crate::calls::frame::Raw;
use crate::calls::shapes::{JitOptions, Launch, NodeParams, Side, TensorMap, Transfer};

/// Where a call runs, and what it must not overtake.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Route {
    /// Made current for the call, if there is one.
    pub context: Id,
    pub stream: Id,
    /// The call follows earlier calls that write this object.
    pub reads: Id,
    /// The call follows earlier calls that read or write this object.
    pub writes: Id,
    /// The stream is being captured, so the call is recorded and not run.
    pub captured: bool,
    /// The caller wants the result. Otherwise a failure poisons the context.
    pub reply: bool,
    /// The driver only checks the call, in a stream of its own, and nothing runs. The route names no stream.
    pub dry_run: bool,
}

/// Names what one session offers to others. Random, so that only a process that was told it can fetch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IpcKey(pub [u8; 16]);

/// "Answers" names what a reply's bulk holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// A piece of a call's bulk. It has no number.
    Piece(Piece),
    /// Reserves `base..` for device addresses, and host addresses after them. Answers [`crate::calls::Welcome`].
    Hello {
        session: u8,
        base: u64,
        device_bytes: u64,
        host_bytes: u64,
    },
    /// A line of the table of calls, with its arguments in the bulk. Answers its outputs.
    Driver {
        opcode: u16,
    },

    /// Reported as done when the stream's earlier work is.
    Fence,
    /// A fence that also holds back the stream's later work, until `Release`.
    Hold,
    Release,
    /// No later call runs until these tickets are done.
    Barrier {
        tickets: Vec<u64>,
    },
    /// Holds back the stream's later work, and no other, until that fence is done.
    AwaitFence {
        ticket: u64,
    },
    /// Reports all that has finished, then answers whether the stream's earlier work has (bool).
    QueryStream,
    /// Reports all that has finished, then answers whether the event has (bool).
    QueryEvent {
        event: Id,
    },
    /// Ends the wait of a graph's host node.
    HostNodeDone {
        run: u64,
    },

    /// Answers [`crate::calls::ContextInfo`].
    CreateContext {
        id: Id,
        legacy_stream: Id,
        device: u32,
        kind: ContextKind,
    },
    DestroyContext,
    CreateStream {
        id: Id,
        flags: u32,
        priority: i32,
    },
    DestroyStream,
    /// With `fence`, also a fence.
    RecordEvent {
        event: Id,
        flags: u32,
        fence: bool,
    },
    /// Both events are known to be done. Answers milliseconds (f32).
    ElapsedTime {
        start: Id,
        end: Id,
    },

    /// Answers the bytes granted (u64): none, or at least `need_bytes`.
    AskCredit {
        device: u32,
        need_bytes: u64,
        want_bytes: u64,
    },
    ReturnCredit {
        device: u32,
        bytes: u64,
    },
    /// Answers the bytes that could be granted (u64).
    AvailableMemory {
        device: u32,
    },
    /// Counts memory that the driver allocates itself, such as an array's.
    Charge {
        device: u32,
        bytes: i64,
    },
    /// Puts `count` chunks of device memory behind an address.
    Back {
        device: u32,
        address: u64,
        chunk_bytes: u64,
        count: u32,
    },
    /// Releases the chunks that make up a range.
    Unback {
        address: u64,
        len_bytes: u64,
    },
    /// Answers the start and length (`(u64, u64)`) of the driver's own device memory, such as a variable, at an address.
    LocateAddress {
        address: u64,
    },
    CreateMemory {
        id: Id,
        len_bytes: u64,
        properties: MemoryProperties,
    },
    ReleaseMemory {
        id: Id,
    },
    Map {
        id: Id,
        address: u64,
        len_bytes: u64,
    },
    Unmap {
        address: u64,
        len_bytes: u64,
    },
    SetAccess {
        address: u64,
        len_bytes: u64,
        access: Vec<Raw<CUmemAccessDesc>>,
    },

    /// Offers something to the tenant's other processes. Answers a [`IpcKey`].
    Export(Export),
    Withdraw {
        key: IpcKey,
    },
    ImportChunks {
        key: IpcKey,
        address: u64,
        len_bytes: u64,
    },
    ImportMemory {
        key: IpcKey,
        id: Id,
    },
    /// An interprocess event: a new one, or with a key another process's.
    CreateSharedEvent {
        id: Id,
        key: Option<IpcKey>,
    },
    WaitSharedEvent {
        id: Id,
    },
    DestroySharedEvent {
        id: Id,
    },

    /// Makes host addresses reachable by the GPU: the client's own pages, or else a mirror that is kept in step.
    Pin {
        address: u64,
        len_bytes: u64,
        mirror: bool,
    },
    Unpin {
        address: u64,
    },
    /// The bulk is what the host changed in a mirror.
    Patch {
        address: u64,
    },
    /// Holds the stream until that round of patches has arrived.
    AwaitStep {
        step: u64,
    },
    Stepped {
        step: u64,
    },

    /// The bulk is the rows to upload, packed. With `held`, it fills in for the `Hold` that the stream stands at.
    Upload {
        to: Side,
        extent: [u64; 3],
        held: bool,
    },
    /// A fence, before which the rows arrive, packed.
    Download {
        from: Side,
        extent: [u64; 3],
    },
    Copy(Transfer),
    MemoryOperations {
        operations: Vec<Raw<CUstreamBatchMemOpParams>>,
    },

    /// The bulk is the image, and after a linked fatbin those that it was linked from.
    /// Answers [`crate::calls::JitReport`], also on failure.
    LoadCode {
        id: Id,
        library: bool,
        options: JitOptions,
    },
    UnloadCode {
        id: Id,
    },
    /// Answers the names (`Vec<CString>`).
    ListKernels {
        code: Id,
    },
    /// Answers [`crate::calls::FunctionInfo`]. With no `id` it only checks that a library has the kernel.
    FindFunction {
        code: Id,
        name: CString,
        id: Id,
    },
    /// Answers [`crate::calls::Global`].
    FindGlobal {
        code: Id,
        name: CString,
        managed: bool,
    },
    /// Keeps some pages of the variable at `variable` in step from now on.
    MirrorVariable {
        variable: u64,
        pages: std::ops::Range<u64>,
    },
    /// Loads every kernel of some code into the context. A kernel that cannot be loaded fails when it is used.
    LoadKernels {
        code: Id,
    },
    /// Linker calls answer the linker's [`crate::calls::JitReport`], also on failure.
    CreateLinker {
        id: Id,
        options: JitOptions,
    },
    /// The bulk is the input. A second report follows, for this input's own options.
    AddToLinker {
        id: Id,
        kind: u32,
        name: Option<CString>,
        options: JitOptions,
    },
    /// The image follows the report.
    CompleteLinker {
        id: Id,
    },
    DestroyLinker {
        id: Id,
    },

    /// The bulk is the parameters.
    Launch(Launch),
    /// Answers how many clusters fit, or with `size` the largest cluster (i32).
    ClusterOccupancy {
        launch: Launch,
        size: bool,
    },
    /// Answers the map (`Raw<CUtensorMap>`).
    EncodeTensorMap(Box<TensorMap>),
    /// Answers the object (u64). With no `texture` it is a surface.
    CreateTexture(Box<Texture>),

    BeginCapture {
        into: Option<(Id, Edges)>,
    },
    /// Answers the graph ([`Id`]).
    EndCapture,
    /// Answers the graph and what the next node will depend on (`(Id, Edges)`).
    CaptureInfo,
    UpdateCapture {
        edges: Edges,
        flags: u32,
    },
    /// A host function that the driver runs, as a graph's host node is.
    HostFunction {
        callback: u64,
    },
    /// Answers the node, and the bodies of a conditional one (`(Id, Vec<Id>)`).
    AddNode {
        graph: Id,
        edges: Edges,
        params: Box<NodeParams>,
    },
    /// With an `exec`, changes that and not the graph.
    SetNodeParams {
        exec: Id,
        node: Id,
        params: Box<NodeParams>,
    },
    /// Answers the graph ([`Id`]) that holds a node, and that is itself no node's child.
    OutermostGraph {
        node: Id,
    },
    /// Answers [`NodeParams`].
    GetNodeParams {
        node: Id,
    },
    /// Answers [`Edges`], and for a graph's edges their targets (`(Edges, Vec<Id>)`).
    ListNodes {
        of: Id,
        which: NodeList,
    },
    ChangeEdges {
        graph: Id,
        from: Edges,
        to: Vec<Id>,
        add: bool,
    },
    /// Answers the node at fault, the outcome and whether there are host nodes (`(Id, u32, bool)`), also on failure.
    Instantiate {
        id: Id,
        graph: Id,
        flags: u64,
    },
    /// Answers the outcome and the two nodes at fault (`(u32, Id, Id)`), also on failure.
    UpdateExec {
        exec: Id,
        graph: Id,
    },
    CreateUserObject {
        id: Id,
        callback: u64,
        count: u32,
    },
    /// Answers the text (`Vec<u8>`).
    PrintGraph {
        graph: Id,
        flags: u32,
    },

    /// Answers how many groups there can be, the groups and the rest (`(u32, Vec<Raw<_>>, Raw<CUdevResource>)`).
    SplitResource {
        input: Box<Raw<CUdevResource>>,
        groups: Option<u32>,
        flags: u32,
        min_count: u32,
    },
    DescribeResources {
        id: Id,
        resources: Vec<Raw<CUdevResource>>,
    },

    /// A texture or surface reference of some code, as the kind of `id` says.
    FindReference {
        code: Id,
        name: CString,
        id: Id,
    },
    /// Gives the host access to a mapping of host memory, and mirrors it from now on. With no access, stops that.
    MirrorMapping {
        address: u64,
        access: Raw<CUmemAccessDesc>,
    },
    /// Answers the groups as the driver completed them, their resources if `make`, and the rest.
    SplitResourceAs {
        input: Box<Raw<CUdevResource>>,
        groups: Vec<Raw<CU_DEV_SM_RESOURCE_GROUP_PARAMS>>,
        flags: u32,
        make: bool,
    },
    /// Arrays and memory in it are named by their ids, and devices by their numbers in the session.
    MapArrays {
        list: Vec<Raw<CUarrayMapInfo>>,
    },
    /// Answers the value by which kernels launch an instance (u64).
    DeviceHandle {
        exec: Id,
    },
}

impl Request {
    /// Whether the call runs on arrival, ahead of whatever is parked: what is parked may be waiting for it.
    pub fn is_urgent(&self) -> bool {
        use Request::*;
        matches!(self, Release | HostNodeDone { .. } | Pin { .. } | Unpin { .. } | Patch { .. } | Stepped { .. })
            || matches!(self, Upload { held: true, .. } | QueryStream | QueryEvent { .. })
    }

    /// Whether the worker can have the driver check the call without making it; see [`Route::dry_run`].
    pub fn has_dry_run(&self) -> bool {
        use Request::*;
        matches!(self, Launch(_) | Copy(_) | Upload { .. } | Download { .. } | MemoryOperations { .. } | Driver { .. })
    }

    /// Whether the worker reports the call's ticket as done.
    pub fn is_fence(&self) -> bool {
        use Request::*;
        matches!(self, Fence | Hold | Download { .. } | RecordEvent { fence: true, .. })
    }

    /// The driver's name for the call if it has one, else ours.
    pub fn name(&self) -> String {
        if let Request::Driver { opcode } = self {
            let line = outboard_abi::table::CALLS.iter().find(|call| call.opcode == Some(*opcode));
            return line.map_or(format!("call {opcode:#x}"), |call| call.name.into());
        }
        format!("{self:?}").split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default().into()
    }
}

/// All but the last belong to the next call. With `keep`, the worker puts the piece in its tenant's cache.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Piece {
    Plain {
        keep: bool,
    },
    /// An LZ4 block.
    Packed {
        len_bytes: u32,
        keep: bool,
    },
    /// To be taken from the cache. The worker says at once whether it was there.
    Known {
        len_bytes: u32,
        hash: [u8; 32],
    },
    /// The oldest piece that was not there. Its call, and all later ones, have been waiting for it.
    Supplied,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ContextKind {
    Primary,
    Created { flags: u32 },
    Green { id: Id, resources: Id, flags: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryProperties {
    pub location_type: u32,
    /// A device of the session, or a NUMA node.
    pub location_id: i32,
    pub handle_types: u32,
    pub compression: u8,
    pub rdma: u8,
    pub usage: u16,
}

impl MemoryProperties {
    /// Ordinary memory of one of the session's devices.
    pub fn on_device(device: u32, handle_types: u32) -> MemoryProperties {
        let location_type = CU_MEM_LOCATION_TYPE_DEVICE;
        MemoryProperties { location_type, location_id: device as i32, handle_types, compression: 0, rdma: 0, usage: 0 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Export {
    Chunks { address: u64, len_bytes: u64 },
    Memory(Id),
    Event(Id),
}

/// Nodes, with the data of the edge to each. `data` is empty if all edges are ordinary.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edges {
    pub nodes: Vec<Id>,
    pub data: Vec<Raw<CUgraphEdgeData>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum NodeList {
    Nodes,
    Roots,
    Edges,
    Dependencies,
    Dependents,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Texture {
    /// An array in it is named by its id.
    pub resource: Raw<CUDA_RESOURCE_DESC>,
    pub texture: Option<Raw<CUDA_TEXTURE_DESC>>,
    pub view: Option<Raw<CUDA_RESOURCE_VIEW_DESC>>,
}
