//! The driver's functions. The compiler checks each one's signature against `cuda.h`, and no panic leaves one.
//!
//! # Safety
//! Every `unsafe fn` here asks what its namesake in NVIDIA's driver asks: each pointer is null, or valid as that
//! function's documentation says, and a union holds what its tag says. Handles are numbers, and never followed.
#![allow(non_snake_case, clippy::too_many_arguments, reason = "names and signatures are NVIDIA's")]
#![allow(unsafe_op_in_unsafe_fn, reason = "the whole module is the edge, under the one contract above")]

mod array;
mod capture;
mod context;
mod copy;
mod device;
mod event;
mod exec;
mod function;
mod graph;
mod green;
mod host;
mod jit;
mod launch;
mod link;
mod memory;
mod module;
mod node;
mod occupancy;
mod reference;
mod stream;
mod tensor_map;
mod user_object;
mod value;

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::state::{self, Context, Handle, State, enter};
use crate::work::Work;
use crate::{Result, require};

fn valid(condition: bool) -> Result {
    require(condition, CUDA_ERROR_INVALID_VALUE)
}

fn current() -> Result<Arc<Context>> {
    enter()?.current()
}

unsafe fn get<T>(from: *const T) -> Result<T> {
    valid(!from.is_null()).map(|()| from.read_unaligned())
}

unsafe fn put<T>(to: *mut T, value: T) -> Result {
    valid(!to.is_null()).map(|()| to.write_unaligned(value))
}

/// Writes an output that the caller need not ask for.
unsafe fn offer<T>(to: *mut T, value: T) {
    let _ = put(to, value);
}

unsafe fn list<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 { Ok(&[]) } else { valid(!start.is_null()).map(|()| std::slice::from_raw_parts(start, count)) }
}

unsafe fn text<'a>(start: *const c_char) -> Result<&'a CStr> {
    valid(!start.is_null()).map(|()| CStr::from_ptr(start))
}

/// Writes as much of a text as fits, then a NUL, and gives the length written.
unsafe fn put_text(to: *mut c_char, room: usize, text: &str) -> Result<usize> {
    valid(!to.is_null() && room > 0)?;
    let len = text.len().min(room - 1);
    to.copy_from(text.as_ptr().cast(), len);
    put(to.add(len), 0).map(|()| len)
}

fn guard(call: &mut dyn FnMut() -> Result) -> CUresult {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(CUDA_ERROR_UNKNOWN)).err().unwrap_or(CUDA_SUCCESS)
}

macro_rules! table {
    ($($name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {
        /// Every function of `cuda.h`, with ours where we have one.
        struct Table {
            $($name: Option<unsafe fn($($ty),*) -> Result>,)*
        }

        const EMPTY: Table = Table { $($name: None,)* };

        /// The driver function that is exported under `name`, such as `cuMemcpyHtoDAsync_v2`, if the simulator has it.
        pub fn symbol(name: &str) -> Option<*const c_void> {
            $(if const { TABLE.$name.is_some() } && name == stringify!($name) {
                unsafe extern "C" fn export($($arg: $ty),*) -> CUresult {
                    guard(&mut || const { TABLE.$name }.map_or(Err(CUDA_ERROR_NOT_SUPPORTED), |ours| ours($($arg),*)))
                }
                return Some(export as *const c_void);
            })*
            None
        }
    };
}
outboard_abi::for_each_cuda_function!(table);

macro_rules! exports {
    ($($module:ident: $($name:ident)*;)*) => {
        const TABLE: Table = Table { $($($name: Some($module::$name),)*)* ..EMPTY };
    };
}

exports! {
    array: cuArray3DCreate_v2 cuArray3DGetDescriptor_v2 cuArrayDestroy cuArrayGetPlane
        cuDeviceGetTexture1DLinearMaxWidth cuMipmappedArrayCreate cuMipmappedArrayDestroy cuMipmappedArrayGetLevel
        cuSurfObjectCreate cuSurfObjectDestroy cuTexObjectCreate cuTexObjectDestroy cuTexObjectGetTextureDesc;
    capture: cuStreamBeginCaptureToGraph cuStreamBeginCapture_v2 cuStreamEndCapture cuStreamGetCaptureInfo_v3
        cuStreamIsCapturing cuStreamUpdateCaptureDependencies_v2 cuThreadExchangeStreamCaptureMode;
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
    memory: cuMemAddressFree cuMemAddressReserve cuMemAlloc_v2 cuMemCreate cuMemExportToShareableHandle cuMemFree_v2
        cuMemGetInfo_v2 cuMemImportFromShareableHandle cuMemMap cuMemRelease cuMemSetAccess cuMemUnmap
        cuMemGetAddressRange_v2 cuPointerGetAttribute;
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
    user_object: cuGraphReleaseUserObject cuGraphRetainUserObject cuUserObjectCreate cuUserObjectRelease
        cuUserObjectRetain;
    value: cuStreamBatchMemOp_v2 cuStreamWaitValue32_v2 cuStreamWriteValue32_v2 cuStreamWriteValue64_v2;
}
