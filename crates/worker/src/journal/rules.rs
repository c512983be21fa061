//! What each request means for the journal. No match here has a default arm, so a new request needs a rule to compile.

use outboard_abi::cuda::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH;
use outboard_abi::table::Opcode;
use outboard_protocol::calls::{AnyId, CodeId, Mode, NodeParams, Request, TypedId};

use crate::connection::Call;

/// Something that is known by an address or a number, and not by an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ValueKey {
    /// A texture object.
    Texture(u64),
    /// A surface object.
    Surface(u64),
    /// Pinned memory.
    Pinned(u64),
    /// The mirror of a managed variable or of a mapping.
    Mirror(u64),
}

/// What a call is about.
#[derive(Clone, Copy)]
pub enum Target {
    /// The objects that the call makes.
    New,
    /// The first object that the call looks up.
    FirstUsed,
    /// All objects that the call looks up.
    AllUsed,
    /// This object.
    Object(AnyId),
    /// What this code has in the call's context.
    CodeInContext(CodeId),
    /// This value, which is there already.
    Value(ValueKey),
    /// This value, which the call makes.
    NewValue(ValueKey),
    /// The value that the call makes, whose number is the call's answer.
    AnsweredValue(fn(u64) -> ValueKey),
    /// The captures that are open. Such a call counts even if it fails, which may invalidate a capture.
    Captures,
}

/// What a call does to its target.
#[derive(Clone, Copy)]
pub enum Effect {
    /// The call makes or changes the target.
    Changes,
    /// The call overwrites what an earlier call with the same request and this selector has set.
    Sets(u128),
    /// The call destroys the target.
    Destroys,
}

/// How a call is journalled.
#[derive(Clone, Copy)]
pub struct Rule {
    /// What the call does.
    pub effect: Effect,
    /// What the call does it to.
    pub target: Target,
    /// The code or the function that the call uses. Other objects are noted as the call looks them up.
    pub uses: Option<AnyId>,
    /// Whether the answer is a value of the driver's choice, which the program may have stored anywhere.
    pub must_answer_alike: bool,
    /// Whether the driver may give addresses to something that programs can point to.
    pub takes_addresses: bool,
    /// The code of which the call may load a part.
    pub loads: Option<CodeId>,
}

impl Rule {
    fn new(effect: Effect, target: Target) -> Rule {
        Rule { effect, target, uses: None, must_answer_alike: false, takes_addresses: false, loads: None }
    }

    fn changes(target: Target) -> Rule {
        Rule::new(Effect::Changes, target)
    }

    fn destroys(target: Target) -> Rule {
        Rule::new(Effect::Destroys, target)
    }

    fn using(self, uses: Option<impl Into<AnyId>>) -> Rule {
        Rule { uses: uses.map(Into::into), ..self }
    }

    fn taking_addresses(self) -> Rule {
        Rule { takes_addresses: true, ..self }
    }

    fn loading(self, code: CodeId) -> Rule {
        Rule { loads: Some(code), ..self.using(Some(code)).taking_addresses() }
    }

    /// Whether a launch may do something else after the call, or may no longer be possible.
    pub fn may_change_launches(&self, call: &Call) -> bool {
        match call.request {
            Request::UnloadCode(_) | Request::DestroyContext(_) => true,
            Request::Forwarded(_) => matches!(self.effect, Effect::Sets(_)),
            _ => false,
        }
    }

    fn answering_alike(self) -> Rule {
        Rule { must_answer_alike: true, ..self }
    }
}

/// Returns how a call is journalled, or `None` if it leaves nothing that a replay has to make.
#[inline]
pub fn rule_for(call: &Call) -> Option<Rule> {
    match (call.route.mode, &call.request) {
        (Mode::Run, Request::Launch(_)) | (Mode::DryRun, _) => None,
        (Mode::Run, _) => rule_for_request(call),
        (Mode::Capture, Request::Launch(launch)) => Some(Rule::changes(Target::Captures).using(Some(launch.function))),
        (Mode::Capture, _) => Some(Rule::changes(Target::Captures)),
    }
}

fn function_of(params: &NodeParams) -> Option<AnyId> {
    if let NodeParams::Kernel { launch, .. } = params { Some(launch.function.into()) } else { None }
}

fn rule_for_request(call: &Call) -> Option<Rule> {
    use Request::*;
    use Target::*;
    Some(match &call.request {
        Forwarded(it) => return rule_for_opcode(call, it.opcode),

        CreateContext(_) => Rule::changes(New).taking_addresses(),
        // The handle of an instance that kernels launch is a device address.
        Instantiate(it) if it.flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0 => {
            Rule::changes(New).taking_addresses()
        }
        DescribeResources(_) | CreateStream(_) | Instantiate(_) | CreateUserObject(_) => Rule::changes(New),
        DestroyContext(_) => Rule::destroys(Object(call.route.context?.into())),
        DestroyStream(_) => Rule::destroys(Object(call.route.stream?.into())),

        Pin(it) => Rule::changes(NewValue(ValueKey::Pinned(it.address))),
        Unshare(it) => Rule::changes(Value(ValueKey::Pinned(it.address))),
        MirrorPart(it) => Rule::changes(Value(ValueKey::Pinned(it.pinned))),
        Unpin(it) => Rule::destroys(Value(ValueKey::Pinned(it.address))),
        MirrorVariable(it) => Rule::changes(NewValue(ValueKey::Mirror(it.pages.start))),
        MirrorMapping(it) => Rule::changes(NewValue(ValueKey::Mirror(it.address))),
        UnmirrorMapping(it) => Rule::destroys(Value(ValueKey::Mirror(it.address))),

        LoadCode(it) => Rule::changes(New).loading(it.id),
        UnloadCode(it) => Rule::destroys(Object(it.id.into())),
        FindFunction(it) => Rule::changes(New).loading(it.code),
        FindReference(it) => Rule::changes(New).loading(it.code),
        LoadKernels(it) => Rule::changes(CodeInContext(it.code)).loading(it.code),
        FindGlobal(it) => Rule::changes(CodeInContext(it.code)).loading(it.code).answering_alike(),

        CreateTexture(_) => Rule::changes(AnsweredValue(ValueKey::Texture)).answering_alike(),
        CreateSurface(_) => Rule::changes(AnsweredValue(ValueKey::Surface)).answering_alike(),

        BeginCapture(_) | EndCapture(_) | GetCapturePoint(_) | UpdateCapture(_) => Rule::changes(Captures),
        AddNode(it) => Rule::changes(FirstUsed).using(function_of(&it.params)),
        SetNodeParams(it) => Rule::new(Effect::Sets(it.node.bits().into()), FirstUsed).using(function_of(&it.params)),
        ChangeEdges(_) => Rule::changes(FirstUsed),
        // A listing gives ids to the nodes that a capture has made.
        ListNodes(_) => Rule::changes(New),
        UpdateExec(_) => Rule::new(Effect::Sets(0), FirstUsed),
        GetDeviceHandle(_) => Rule::new(Effect::Sets(0), FirstUsed).answering_alike(),

        // Work, and questions.
        Unknown(_) | Barrier(_) | AwaitFence(_) | AwaitPatchRound(_) | Fence(_) | OrderedFence(_) => return None,
        Hold(_) | Release(_) | SplitResourceByCount(_) | SplitResource(_) | QueryStream(_) => return None,
        MemoryOperations(_) | RecordEvent(_) | QueryEvent(_) | ElapsedTime(_) | AvailableMemory(_) => return None,
        LocateAddress(_) | Upload(_) | Download(_) | CopyMemory(_) | ListKernels(_) | CheckKernel(_) => return None,
        Launch(_) | ClusterOccupancy(_) | EncodeTensorMap(_) | GetNodeParams(_) | PrintGraph(_) => return None,
        FindOutermostOwner(_) | HostFunction(_) | HostNodeDone(_) | UploadedToMirror(_) => return None,
        AwaitCardWrites(_) | SyncClock(_) | TimeNextCall(_) => return None,

        // A move takes what these leave from the worker's tables.
        Hello(_) | AskCredit(_) | ReturnCredit(_) | Charge(_) | CreateChunks(_) | ReleaseChunks(_) => return None,
        CreateMemory(_) | ReleaseMemory(_) | MapMemory(_) | UnmapMemory(_) | SetAccess(_) => return None,
        PatchMirror(_) | EndPatchRound(_) | OpenCardMirror(_) | MakeRoom(_) => return None,
        ExportIpc(_) | WithdrawExport(_) | ImportChunks(_) | ImportMemory(_) | CreateSharedEvent(_) => return None,
        WaitSharedEvent(_) | DestroySharedEvent(_) => return None,

        // A move is refused, or else it ends the connection.
        OpenPeer(_) | PassMessage(_) | ClosePeer(_) => return None,

        // A session does not move while it has what these leave.
        MapArrays(_) => return None,
        CreateLinker(_) | AddToLinker(_) | CompleteLinker(_) | DestroyLinker(_) => return None,
    })
}

/// The size of an id among a forwarded call's inputs.
const ID: usize = size_of::<u64>();
/// The size of the number of an attribute, a limit or an axis there.
const NUMBER: usize = size_of::<u32>();

fn rule_for_opcode(call: &Call, opcode: Opcode) -> Option<Rule> {
    use Opcode::*;
    use Target::*;
    let first_inputs = |len: usize| call.payload.iter().take(len).rev().fold(0, |all, byte| all << 8 | *byte as u128);
    let sets = |selector_bytes: usize, target| Rule::new(Effect::Sets(first_inputs(selector_bytes)), target);
    let context = || Some(Object(call.route.context?.into()));
    Some(match opcode {
        cuCtxSetLimit => sets(NUMBER, context()?),
        cuCtxSetCacheConfig | cuCtxSetSharedMemConfig => sets(0, context()?),
        cuCtxEnablePeerAccess | cuCtxDisablePeerAccess => Rule::changes(context()?),
        cuStreamSetAttribute => sets(NUMBER, Object(call.route.stream?.into())),

        cuEventCreate | cuArray3DCreate_v2 | cuMipmappedArrayCreate | cuTexRefCreate => Rule::changes(New),
        cuGraphCreate | cuGraphClone => Rule::changes(New),
        // These questions may give an object its id.
        cuMipmappedArrayGetLevel | cuArrayGetPlane | cuTexRefGetArray | cuTexRefGetMipmappedArray => Rule::changes(New),
        cuSurfRefGetArray | cuGraphNodeFindInClone | cuGraphChildGraphNodeGetGraph => Rule::changes(New),
        cuGraphNodeGetContainingGraph => Rule::changes(New),

        cuEventDestroy_v2 | cuArrayDestroy | cuMipmappedArrayDestroy | cuTexRefDestroy => Rule::destroys(FirstUsed),
        cuGraphDestroy | cuGraphExecDestroy => Rule::destroys(FirstUsed),
        cuTexObjectDestroy => Rule::destroys(Value(ValueKey::Texture(first_inputs(ID) as u64))),
        cuSurfObjectDestroy => Rule::destroys(Value(ValueKey::Surface(first_inputs(ID) as u64))),

        cuTexRefSetAddress_v2 | cuTexRefSetAddress2D_v3 | cuTexRefSetArray => sets(ID, FirstUsed),
        cuTexRefSetMipmappedArray | cuTexRefSetFormat | cuTexRefSetFilterMode => sets(ID, FirstUsed),
        cuTexRefSetMipmapFilterMode | cuTexRefSetMipmapLevelBias | cuTexRefSetMipmapLevelClamp => sets(ID, FirstUsed),
        cuTexRefSetMaxAnisotropy | cuTexRefSetBorderColor | cuTexRefSetFlags | cuSurfRefSetArray => sets(ID, FirstUsed),
        cuFuncSetCacheConfig | cuFuncSetSharedMemConfig => sets(ID, FirstUsed),
        cuTexRefSetAddressMode | cuFuncSetAttribute | cuGraphKernelNodeSetAttribute => sets(ID + NUMBER, FirstUsed),
        cuGraphNodeSetEnabled => sets(ID + ID, FirstUsed),

        cuGraphDestroyNode | cuGraphKernelNodeCopyAttributes => Rule::changes(FirstUsed),
        cuGraphConditionalHandleCreate => Rule::changes(FirstUsed).taking_addresses().answering_alike(),
        cuUserObjectRetain | cuUserObjectRelease => Rule::changes(FirstUsed),
        cuGraphRetainUserObject | cuGraphReleaseUserObject => Rule::changes(AllUsed),

        // Work, and questions.
        cuDeviceGetP2PAttribute | cuDeviceGetTexture1DLinearMaxWidth | cuDeviceGetP2PAtomicCapabilities => return None,
        cuCtxGetLimit | cuCtxGetCacheConfig | cuCtxGetSharedMemConfig | cuCtxResetPersistingL2Cache => return None,
        cuCtxGetExecAffinity | cuDeviceGetDevResource | cuCtxGetDevResource | cuGreenCtxGetDevResource => return None,
        cuStreamGetAttribute | cuStreamWaitEvent | cuMemsetD8Async | cuMemsetD16Async | cuMemsetD32Async => {
            return None;
        }
        cuMemsetD2D8Async | cuMemsetD2D16Async | cuMemsetD2D32Async | cuArray3DGetDescriptor_v2 => return None,
        cuArrayGetMemoryRequirements | cuMipmappedArrayGetMemoryRequirements => return None,
        cuArrayGetSparseProperties | cuMipmappedArrayGetSparseProperties | cuTexObjectGetTextureDesc => return None,
        cuTexObjectGetResourceViewDesc | cuTexRefGetAddress_v2 | cuTexRefGetFormat => return None,
        cuTexRefGetAddressMode | cuTexRefGetFilterMode | cuTexRefGetMipmapFilterMode => return None,
        cuTexRefGetMipmapLevelBias | cuTexRefGetMipmapLevelClamp | cuTexRefGetMaxAnisotropy => return None,
        cuTexRefGetBorderColor | cuTexRefGetFlags | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags => {
            return None;
        }
        cuOccupancyAvailableDynamicSMemPerBlock | cuOccupancyMaxPotentialBlockSizeWithFlags => return None,
        cuTensorMapReplaceAddress | cuTensorMapSetAllocationClass | cuGraphNodeGetType | cuGraphGetId => return None,
        cuGraphKernelNodeGetAttribute | cuGraphNodeGetLocalId | cuGraphNodeGetToolsId | cuGraphLaunch => return None,
        cuGraphUpload | cuGraphExecGetFlags | cuGraphExecGetId | cuGraphNodeGetEnabled => return None,
    })
}
