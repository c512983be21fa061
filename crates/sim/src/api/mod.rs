//! The driver's functions, in one file for each subject. They check arguments and choose error codes.
//!
//! To add a function, write it under NVIDIA's name and add the name to the list at the end of this file. The compiler
//! checks its parameters against `cuda.h`. Each parameter has its C type, or one that is safer to use:
//!
//! | In `cuda.h` | Here |
//! |---|---|
//! | a handle, such as `CUstream` | its id, such as [`StreamId`] |
//! | a pointer to one value | [`Out`], [`In`] or [`InOut`] |
//! | a string | [`Text`] |
//!
//! A function that needs more of its caller, such as an array's length or a union's tag, is an `unsafe fn` and says
//! what it needs. That is never more than NVIDIA's documentation of the function demands.
#![allow(non_snake_case, clippy::too_many_arguments, reason = "names and signatures are NVIDIA's")]

mod args;
mod array;
mod capture;
mod checkpoint;
mod context;
mod copy;
mod device;
mod event;
mod exec;
mod function;
mod graph;
mod green;
mod host;
mod image;
mod launch;
mod link;
mod mem_op;
mod memory;
mod module;
mod node;
mod occupancy;
mod reference;
mod stream;
mod tensor_map;
mod texture;
mod user_object;
mod virtual_memory;

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::Arc;

use outboard_abi::cuda::*;

use self::args::{FromRaw, In, InOut, Out, OutArray, Text, slice};
use crate::handle::*;
use crate::objects::Context;
use crate::state::{self, State, check_callable, lock_state};
use crate::work::Work;
use crate::{Result, require};

/// Fails with `CUDA_ERROR_INVALID_VALUE` unless the condition holds.
fn valid(condition: bool) -> Result {
    require(condition, CUDA_ERROR_INVALID_VALUE)
}

/// Returns the thread's current context, unless the thread may not call the driver or the context has failed.
fn current_context() -> Result<Arc<Context>> {
    lock_state()?.current_context()
}

/// Runs a driver function, and turns its outcome or its panic into a code.
fn guard(call: &mut dyn FnMut() -> Result) -> CUresult {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => CUDA_SUCCESS,
        Ok(Err(code)) => code,
        Err(_panic) => CUDA_ERROR_UNKNOWN,
    }
}

/// Defines [`symbol`] from the signatures of all functions of `cuda.h`.
macro_rules! define_symbol {
    ($($name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {
        /// A placeholder for each function of `cuda.h`, so that every name resolves. `symbol` returns none of them.
        #[allow(dead_code, reason = "a function that the simulator has hides its placeholder")]
        mod placeholders {
            use super::*;

            $(pub fn $name($(_: $ty),*) -> Result {
                Err(CUDA_ERROR_NOT_SUPPORTED)
            })*
        }

        /// Returns the address of the driver function that has a name such as `cuMemcpyHtoDAsync_v2`, if the simulator
        /// has that function. Its signature, and the rules for calling it, are those of `cuda.h`.
        #[allow(unsafe_code, unused_unsafe, reason = "a function with no parameters has nothing to vouch for")]
        pub fn symbol(name: &str) -> Option<*const c_void> {
            $(if const { is_exported(stringify!($name)) } && name == stringify!($name) {
                unsafe extern "C" fn export($($arg: $ty),*) -> CUresult {
                    // SAFETY: the C caller guarantees what NVIDIA's documentation demands of the arguments. That covers
                    // what the types of our function's parameters need, and what its own safety section needs.
                    guard(&mut || unsafe { functions::$name($(FromRaw::from_raw($arg)),*) })
                }
                return Some(export as *const c_void);
            })*
            None
        }
    };
}
outboard_abi::for_each_cuda_function!(define_symbol);

/// Returns whether the list below has a name. It is a `const fn` so that no code is generated for the placeholders.
const fn is_exported(name: &str) -> bool {
    let mut index = 0;
    while index < EXPORTED.len() {
        // `==` on strings is not `const`, and no two functions of `cuda.h` differ only in case.
        if EXPORTED[index].eq_ignore_ascii_case(name) {
            return true;
        }
        index += 1;
    }
    false
}

/// Declares which functions the simulator has, and in which file each is.
macro_rules! exports {
    ($($module:ident: $($name:ident)*;)*) => {
        const EXPORTED: &[&str] = &[$($(stringify!($name),)*)*];

        /// Every function of `cuda.h`: ours if we have it, and otherwise its placeholder.
        mod functions {
            pub(super) use super::placeholders::*;
            $(pub(super) use super::$module::{$($name),*};)*
        }
    };
}

exports! {
    array: cuArray3DCreate_v2 cuArray3DGetDescriptor_v2 cuArrayDestroy cuArrayGetPlane
        cuMipmappedArrayCreate cuMipmappedArrayDestroy cuMipmappedArrayGetLevel;
    capture: cuStreamBeginCaptureToGraph cuStreamBeginCapture_v2 cuStreamEndCapture cuStreamGetCaptureInfo_v3
        cuStreamIsCapturing cuStreamUpdateCaptureDependencies_v2 cuThreadExchangeStreamCaptureMode;
    checkpoint: cuCheckpointProcessCheckpoint cuCheckpointProcessLock cuCheckpointProcessRestore
        cuCheckpointProcessUnlock;
    context: cuCtxCreate_v2 cuCtxDestroy_v2 cuCtxDisablePeerAccess cuCtxEnablePeerAccess cuCtxGetCacheConfig
        cuCtxGetExecAffinity cuCtxGetLimit cuCtxGetSharedMemConfig cuCtxGetStreamPriorityRange
        cuCtxResetPersistingL2Cache cuCtxSetCacheConfig cuCtxSetCurrent cuCtxSetLimit cuCtxSetSharedMemConfig
        cuCtxSynchronize cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxReset_v2 cuDevicePrimaryCtxRetain;
    copy: cuMemcpy3DAsync_v2 cuMemcpyAsync cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoH_v2
        cuMemcpyHtoDAsync_v2 cuMemcpyHtoD_v2 cuMemsetD16Async cuMemsetD2D16Async cuMemsetD2D32Async cuMemsetD2D8Async
        cuMemsetD32Async cuMemsetD8Async;
    device: cuDeviceCanAccessPeer cuDeviceGet cuDeviceGetAttribute cuDeviceGetCount cuDeviceGetName
        cuDeviceGetP2PAtomicCapabilities cuDeviceGetP2PAttribute cuDeviceGetPCIBusId cuDeviceGetUuid cuDeviceGetUuid_v2
        cuDeviceTotalMem_v2 cuDriverGetVersion cuInit;
    event: cuEventCreate cuEventDestroy_v2 cuEventElapsedTime cuEventQuery cuEventRecord cuEventRecordWithFlags
        cuEventSynchronize cuIpcGetEventHandle cuIpcOpenEventHandle;
    exec: cuGraphExecDestroy cuGraphExecGetFlags cuGraphExecUpdate_v2 cuGraphInstantiateWithFlags
        cuGraphInstantiateWithParams cuGraphLaunch cuGraphNodeGetEnabled cuGraphNodeSetEnabled cuGraphUpload;
    function: cuFuncGetAttribute cuFuncGetModule cuFuncGetName cuFuncGetParamInfo cuFuncSetAttribute
        cuFuncSetCacheConfig cuFuncSetSharedMemConfig cuKernelGetName;
    graph: cuGraphAddDependencies_v2 cuGraphClone cuGraphConditionalHandleCreate cuGraphCreate cuGraphDebugDotPrint
        cuGraphDestroy cuGraphDestroyNode cuGraphExecGetId cuGraphGetEdges_v2 cuGraphGetId cuGraphGetNodes
        cuGraphGetRootNodes cuGraphNodeFindInClone cuGraphNodeGetContainingGraph cuGraphNodeGetDependencies_v2
        cuGraphNodeGetDependentNodes_v2 cuGraphNodeGetLocalId cuGraphNodeGetToolsId cuGraphNodeGetType
        cuGraphRemoveDependencies_v2;
    green: cuCtxFromGreenCtx cuCtxGetDevResource cuDevResourceGenerateDesc cuDevSmResourceSplit
        cuDevSmResourceSplitByCount cuDeviceGetDevResource cuGreenCtxCreate cuGreenCtxDestroy cuGreenCtxGetDevResource;
    host: cuMemFreeHost cuMemHostAlloc cuMemHostRegister_v2 cuMemHostUnregister;
    launch: cuLaunchCooperativeKernel cuLaunchKernel cuLaunchKernelEx;
    link: cuLinkAddData_v2 cuLinkComplete cuLinkCreate_v2 cuLinkDestroy;
    mem_op: cuStreamBatchMemOp_v2 cuStreamWaitValue32_v2 cuStreamWriteValue32_v2 cuStreamWriteValue64_v2;
    memory: cuMemAlloc_v2 cuMemFree_v2 cuMemGetAddressRange_v2 cuMemGetInfo_v2 cuPointerGetAttribute;
    module: cuKernelGetFunction cuLibraryEnumerateKernels cuLibraryGetGlobal cuLibraryGetKernel cuLibraryGetKernelCount
        cuLibraryGetManaged cuLibraryGetModule cuLibraryLoadData cuLibraryUnload cuModuleEnumerateFunctions
        cuModuleGetFunction cuModuleGetFunctionCount cuModuleGetGlobal_v2 cuModuleLoadData cuModuleLoadDataEx
        cuModuleUnload;
    node: cuGraphAddChildGraphNode cuGraphAddNode_v2 cuGraphBatchMemOpNodeGetParams cuGraphChildGraphNodeGetGraph
        cuGraphEventRecordNodeGetEvent cuGraphEventWaitNodeGetEvent cuGraphExecKernelNodeSetParams_v2
        cuGraphExecNodeSetParams cuGraphHostNodeGetParams cuGraphKernelNodeCopyAttributes cuGraphKernelNodeGetAttribute
        cuGraphKernelNodeGetParams_v2 cuGraphKernelNodeSetAttribute cuGraphKernelNodeSetParams_v2
        cuGraphMemcpyNodeGetParams cuGraphMemsetNodeGetParams cuGraphNodeSetParams;
    occupancy: cuOccupancyAvailableDynamicSMemPerBlock cuOccupancyMaxActiveBlocksPerMultiprocessor
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxActiveClusters
        cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags cuOccupancyMaxPotentialClusterSize;
    reference: cuModuleGetSurfRef cuModuleGetTexRef cuSurfRefGetArray cuSurfRefSetArray cuTexRefCreate cuTexRefDestroy
        cuTexRefGetAddressMode cuTexRefGetAddress_v2 cuTexRefGetArray cuTexRefGetBorderColor cuTexRefGetFilterMode
        cuTexRefGetFlags cuTexRefGetFormat cuTexRefGetMaxAnisotropy cuTexRefGetMipmapFilterMode
        cuTexRefGetMipmapLevelBias cuTexRefGetMipmapLevelClamp cuTexRefGetMipmappedArray cuTexRefSetAddress2D_v3
        cuTexRefSetAddressMode cuTexRefSetAddress_v2 cuTexRefSetArray cuTexRefSetBorderColor cuTexRefSetFilterMode
        cuTexRefSetFlags cuTexRefSetFormat cuTexRefSetMaxAnisotropy cuTexRefSetMipmapFilterMode
        cuTexRefSetMipmapLevelBias cuTexRefSetMipmapLevelClamp cuTexRefSetMipmappedArray;
    stream: cuLaunchHostFunc cuStreamCopyAttributes cuStreamCreate cuStreamCreateWithPriority cuStreamDestroy_v2
        cuStreamGetAttribute cuStreamQuery cuStreamSetAttribute cuStreamSynchronize cuStreamWaitEvent;
    tensor_map: cuTensorMapEncodeIm2col cuTensorMapEncodeTiled cuTensorMapReplaceAddress cuTensorMapSetAllocationClass;
    texture: cuDeviceGetTexture1DLinearMaxWidth cuSurfObjectCreate cuSurfObjectDestroy cuTexObjectCreate
        cuTexObjectDestroy cuTexObjectGetTextureDesc;
    user_object: cuGraphReleaseUserObject cuGraphRetainUserObject cuUserObjectCreate cuUserObjectRelease
        cuUserObjectRetain;
    virtual_memory: cuMemAddressFree cuMemAddressReserve cuMemCreate cuMemExportToShareableHandle
        cuMemImportFromShareableHandle cuMemMap cuMemRelease cuMemSetAccess cuMemUnmap;
}
