//! The table of driver calls. Exports, `cuGetProcAddress`, encoding, dispatch, tracing and the page of supported
//! calls all come from it. A name that is not here is exported too, and answers "not supported".
//!
//! A line is `KIND name [= opcode(arguments)] [=> handler];`
//! - With an opcode, the worker makes that very call. Each argument's type says how it travels. Opcodes are never
//!   reused, and a changed signature is a new line.
//! - A handler is a function of the client, which the compiler checks against the call's signature in `cuda.h`.
//!   Without one, the call is forwarded as it is and waits for its answer.
//! - The per-thread variants (`_ptds`, `_ptsz`) of a line come with it.

/// What a call usually costs its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// Answered in the client, also before `cuInit`.
    Early,
    /// Answered in the client.
    Local,
    /// One round trip for each distinct input.
    Remembered,
    /// Sent without waiting.
    Queued,
    /// One round trip.
    Waiting,
}

pub struct Call {
    pub name: &'static str,
    pub cost: Cost,
    pub opcode: Option<u16>,
    pub handler: Option<&'static str>,
}

#[macro_export]
macro_rules! for_each_call { ($side:ident) => { $side! {
    Early cuInit => process::init;
    Early cuDriverGetVersion => process::driver_version;
    Early cuGetErrorName => errors::name;
    Early cuGetErrorString => errors::description;
    Early cuGetProcAddress => lookup::address_v1;
    Early cuGetProcAddress_v2 => lookup::address;
    Early cuGetExportTable => private::table;
    Local cuProfilerStart => diagnostics::switch_profiler;
    Local cuProfilerStop => diagnostics::switch_profiler;
    Early cuLogsCurrent => diagnostics::log_position;
    Early cuLogsDumpToMemory => diagnostics::log_to_memory;
    Early cuLogsDumpToFile => diagnostics::log_to_file;
    Early cuLogsRegisterCallback => diagnostics::listen_to_log;
    Early cuLogsUnregisterCallback => diagnostics::stop_listening_to_log;
    Local cuDeviceRegisterAsyncNotification => diagnostics::listen_to_device;
    Local cuDeviceUnregisterAsyncNotification => diagnostics::stop_listening_to_device;

    Local cuDeviceGet => device::get;
    Local cuDeviceGetCount => device::count;
    Local cuDeviceGetName => device::name;
    Local cuDeviceGetUuid => device::uuid;
    Local cuDeviceGetUuid_v2 => device::uuid;
    Local cuDeviceTotalMem_v2 => device::total_memory;
    Local cuDeviceGetAttribute => device::attribute;
    Local cuDeviceComputeCapability => device::compute_capability;
    Local cuDeviceGetProperties => device::properties;
    Local cuDeviceGetPCIBusId => device::bus_id;
    Local cuDeviceGetByPCIBusId => device::by_bus_id;
    Local cuDeviceCanAccessPeer => device::can_access_peer;
    Local cuDeviceGetHostAtomicCapabilities => device::host_atomics;
    Local cuDeviceGetCliqueCount => device::clique_count;
    Local cuDeviceGetCliqueInfo => device::cliques;
    Local cuDeviceGetExecAffinitySupport => device::affinity_support;
    Waiting cuDeviceGetP2PAttribute = 0x101(value: Out<i32>, which: u32, from: Device, to: Device) => device::peer_attribute;
    Waiting cuDeviceGetTexture1DLinearMaxWidth = 0x102(width: Out<usize>, format: u32, channels: u32, device: Device);
    Waiting cuDeviceGetP2PAtomicCapabilities = 0x103(found: Out<u32>, operation: In<u32>, count: One, from: Device, to: Device) => device::peer_atomics;

    Waiting cuDevicePrimaryCtxRetain => context::primary::retain;
    Waiting cuDevicePrimaryCtxRelease => context::primary::release_v1;
    Waiting cuDevicePrimaryCtxRelease_v2 => context::primary::release;
    Waiting cuDevicePrimaryCtxReset => context::primary::reset;
    Waiting cuDevicePrimaryCtxReset_v2 => context::primary::reset;
    Local cuDevicePrimaryCtxSetFlags => context::primary::set_flags;
    Local cuDevicePrimaryCtxSetFlags_v2 => context::primary::set_flags;
    Local cuDevicePrimaryCtxGetState => context::primary::state;
    Waiting cuCtxCreate_v2 => context::life::create;
    Waiting cuCtxCreate_v3 => context::life::create_v3;
    Waiting cuCtxCreate_v4 => context::life::create_v4;
    Waiting cuCtxDestroy => context::life::destroy;
    Waiting cuCtxDestroy_v2 => context::life::destroy;
    Local cuCtxAttach => context::life::attach;
    Waiting cuCtxDetach => context::life::detach;
    Local cuCtxGetCurrent => context::current::get;
    Local cuCtxSetCurrent => context::current::set;
    Local cuCtxPushCurrent => context::current::push;
    Local cuCtxPushCurrent_v2 => context::current::push;
    Local cuCtxPopCurrent => context::current::pop;
    Local cuCtxPopCurrent_v2 => context::current::pop;
    Local cuCtxGetDevice => context::settings::device;
    Local cuCtxGetDevice_v2 => context::settings::device_of;
    Local cuCtxGetFlags => context::settings::flags;
    Local cuCtxSetFlags => context::settings::set_flags;
    Local cuCtxGetId => context::settings::unique_id;
    Local cuCtxGetApiVersion => context::settings::api_version;
    Local cuCtxGetStreamPriorityRange => context::settings::priority_range;
    Local cuCtxGetLimit = 0x201(value: Out<usize>, limit: u32) => context::settings::limit;
    Waiting cuCtxSetLimit = 0x202(limit: u32, value: usize) => context::settings::set_limit;
    Waiting cuCtxGetCacheConfig = 0x203(config: Out<u32>);
    Waiting cuCtxSetCacheConfig = 0x204(config: u32);
    Waiting cuCtxGetSharedMemConfig = 0x205(config: Out<u32>);
    Waiting cuCtxSetSharedMemConfig = 0x206(config: u32);
    Waiting cuCtxResetPersistingL2Cache = 0x207();
    Waiting cuCtxEnablePeerAccess = 0x208(peer: Handle<Context>, flags: u32) => context::settings::enable_peer;
    Waiting cuCtxDisablePeerAccess = 0x209(peer: Handle<Context>) => context::settings::disable_peer;
    Waiting cuCtxGetExecAffinity = 0x20a(affinity: Out<CUexecAffinityParam>, kind: u32);
    Waiting cuCtxSynchronize => order::synchronize_current;
    Waiting cuCtxSynchronize_v2 => order::synchronize_context;
    Queued cuCtxRecordEvent => event::record_context;
    Queued cuCtxWaitEvent => event::wait_in_context;

    Waiting cuDeviceGetDevResource = 0x281(device: Device, resource: Out<CUdevResource>, kind: u32);
    Waiting cuCtxGetDevResource = 0x282(context: Handle<Context>, resource: Out<CUdevResource>, kind: u32);
    Waiting cuGreenCtxGetDevResource = 0x283(green: Handle<GreenContext>, resource: Out<CUdevResource>, kind: u32);
    Waiting cuDevSmResourceSplitByCount => context::green::split;
    Waiting cuDevSmResourceSplit => context::green::split_as;
    Waiting cuStreamGetDevResource => context::green::resource_of_stream;
    Waiting cuDevResourceGenerateDesc => context::green::describe;
    Waiting cuGreenCtxCreate => context::green::create;
    Waiting cuGreenCtxDestroy => context::green::destroy;
    Local cuCtxFromGreenCtx => context::green::as_context;
    Local cuGreenCtxGetId => context::green::unique_id;
    Queued cuGreenCtxStreamCreate => context::green::create_stream;
    Queued cuGreenCtxRecordEvent => context::green::record_event;
    Queued cuGreenCtxWaitEvent => context::green::wait_event;

    Queued cuStreamCreate => stream::create;
    Queued cuStreamCreateWithPriority => stream::create_with_priority;
    Queued cuStreamDestroy => stream::destroy;
    Queued cuStreamDestroy_v2 => stream::destroy;
    Local cuStreamGetFlags => stream::flags;
    Local cuStreamGetPriority => stream::priority;
    Local cuStreamGetId => stream::unique_id;
    Local cuStreamGetDevice => stream::device;
    Local cuStreamGetCtx => stream::context;
    Local cuStreamGetCtx_v2 => stream::contexts;
    Local cuStreamGetGreenCtx => stream::green_context;
    Waiting cuStreamGetAttribute = 0x301(stream: Stream, which: Attribute, value: Out<CUlaunchAttributeValue>) => stream::attribute;
    Waiting cuStreamSetAttribute = 0x302(stream: Stream, which: Attribute, value: In<CUlaunchAttributeValue>) => stream::set_attribute;
    Waiting cuStreamCopyAttributes => stream::copy_attributes;
    Local cuStreamQuery => order::query_stream;
    Waiting cuStreamSynchronize => order::synchronize_stream;
    Queued cuStreamWaitEvent = 0x304(stream: Stream, event: Handle<Event>, flags: u32) => event::wait_in_stream;
    Queued cuLaunchHostFunc => callback::launch;
    Queued cuLaunchHostFunc_v2 => callback::launch_v2;
    Queued cuStreamAddCallback => callback::add;
    Queued cuStreamWaitValue32 => values::wait32;
    Queued cuStreamWaitValue32_v2 => values::wait32;
    Queued cuStreamWaitValue64 => values::wait64;
    Queued cuStreamWaitValue64_v2 => values::wait64;
    Queued cuStreamWriteValue32 => values::write32;
    Queued cuStreamWriteValue32_v2 => values::write32;
    Queued cuStreamWriteValue64 => values::write64;
    Queued cuStreamWriteValue64_v2 => values::write64;
    Queued cuStreamBatchMemOp => values::batch;
    Queued cuStreamBatchMemOp_v2 => values::batch;

    Queued cuEventCreate = 0x401(event: New<Event>, flags: u32) => event::create;
    Queued cuEventDestroy => event::destroy;
    Queued cuEventDestroy_v2 = 0x402(event: Gone<Event>) => event::destroy;
    Queued cuEventRecord => event::record;
    Queued cuEventRecordWithFlags => event::record_with_flags;
    Local cuEventQuery => event::query;
    Waiting cuEventSynchronize => event::synchronize;
    Waiting cuEventElapsedTime => event::elapsed_time;
    Waiting cuEventElapsedTime_v2 => event::elapsed_time;

    Queued cuMemAlloc_v2 => memory::plain::allocate;
    Queued cuMemAllocPitch_v2 => memory::plain::allocate_pitched;
    Queued cuMemFree_v2 => memory::plain::free;
    Waiting cuMemGetInfo_v2 => memory::plain::info;
    Local cuMemGetAddressRange_v2 => memory::pointers::address_range;
    Local cuPointerGetAttribute => memory::pointers::attribute;
    Local cuPointerGetAttributes => memory::pointers::attributes;
    Local cuPointerSetAttribute => memory::pointers::set_attribute;

    Queued cuMemAllocAsync => memory::pools::allocate;
    Queued cuMemAllocFromPoolAsync => memory::pools::allocate_from;
    Queued cuMemFreeAsync => memory::pools::free;
    Local cuMemPoolCreate => memory::pool_settings::create;
    Local cuMemPoolDestroy => memory::pool_settings::destroy;
    Local cuMemPoolGetAttribute => memory::pool_settings::attribute;
    Local cuMemPoolSetAttribute => memory::pool_settings::set_attribute;
    Local cuMemPoolGetAccess => memory::pool_settings::access;
    Local cuMemPoolSetAccess => memory::pool_settings::set_access;
    Queued cuMemPoolTrimTo => memory::pool_settings::trim_to;
    Local cuDeviceGetDefaultMemPool => memory::pool_settings::default_of_device;
    Local cuDeviceGetMemPool => memory::pool_settings::current_of_device;
    Local cuDeviceSetMemPool => memory::pool_settings::set_for_device;
    Local cuMemGetDefaultMemPool => memory::pool_settings::default_at;
    Local cuMemGetMemPool => memory::pool_settings::current_at;
    Local cuMemSetMemPool => memory::pool_settings::set_at;

    Local cuMemAddressReserve => memory::mapping::reserve;
    Local cuMemAddressFree => memory::mapping::unreserve;
    Local cuMemGetAllocationGranularity => memory::mapping::granularity;
    Queued cuMemCreate => memory::mapping::create;
    Queued cuMemRelease => memory::mapping::release;
    Queued cuMemMap => memory::mapping::map;
    Queued cuMemUnmap => memory::mapping::unmap;
    Queued cuMemSetAccess => memory::mapping::set_access;
    Local cuMemGetAccess => memory::mapping::access;
    Local cuMemRetainAllocationHandle => memory::mapping::retain;
    Local cuMemGetAllocationPropertiesFromHandle => memory::mapping::properties;

    Waiting cuIpcGetMemHandle => memory::sharing::export;
    Waiting cuIpcOpenMemHandle => memory::sharing::open;
    Waiting cuIpcOpenMemHandle_v2 => memory::sharing::open;
    Waiting cuIpcCloseMemHandle => memory::sharing::close;
    Waiting cuIpcGetEventHandle => memory::sharing::export_event;
    Waiting cuIpcOpenEventHandle => memory::sharing::open_event;
    Waiting cuMemExportToShareableHandle => memory::sharing::export_file;
    Waiting cuMemImportFromShareableHandle => memory::sharing::import_file;
    Local cuMemPoolExportToShareableHandle => memory::sharing::export_pool;
    Local cuMemPoolImportFromShareableHandle => memory::sharing::import_pool;
    Waiting cuMemPoolExportPointer => memory::sharing::export_from_pool;
    Waiting cuMemPoolImportPointer => memory::sharing::import_to_pool;

    Waiting cuMemHostAlloc => host::pinned::allocate;
    Waiting cuMemAllocHost_v2 => host::pinned::allocate_plain;
    Waiting cuMemFreeHost => host::pinned::free;
    Local cuMemHostRegister => host::pinned::register;
    Local cuMemHostRegister_v2 => host::pinned::register;
    Waiting cuMemHostUnregister => host::pinned::unregister;
    Remembered cuMemHostGetDevicePointer_v2 => host::pinned::device_pointer;
    Local cuMemHostGetFlags => host::pinned::flags;
    Waiting cuMemAllocManaged => host::managed::allocate;
    Local cuMemAdvise => host::managed::advise_v1;
    Local cuMemAdvise_v2 => host::managed::advise;
    Local cuMemPrefetchAsync => host::managed::prefetch_v1;
    Local cuMemPrefetchAsync_v2 => host::managed::prefetch;
    Local cuMemPrefetchBatchAsync => host::managed::prefetch_batch;
    Local cuMemDiscardAndPrefetchBatchAsync => host::managed::prefetch_batch;
    Local cuMemDiscardBatchAsync => host::managed::discard_batch;
    Local cuMemRangeGetAttribute => host::managed::attribute;
    Local cuMemRangeGetAttributes => host::managed::attributes;
    Local cuStreamAttachMemAsync => host::managed::attach;

    Waiting cuMemcpy => copy::linear::any;
    Queued cuMemcpyAsync => copy::linear::any_async;
    Queued cuMemcpyHtoD_v2 => copy::linear::upload;
    Queued cuMemcpyHtoDAsync_v2 => copy::linear::upload_async;
    Waiting cuMemcpyDtoH_v2 => copy::linear::download;
    Queued cuMemcpyDtoHAsync_v2 => copy::linear::download_async;
    Queued cuMemcpyDtoD_v2 => copy::linear::on_device;
    Queued cuMemcpyDtoDAsync_v2 => copy::linear::on_device_async;
    Queued cuMemcpyPeer => copy::linear::peer;
    Queued cuMemcpyPeerAsync => copy::linear::peer_async;
    Queued cuMemcpyBatchAsync => copy::linear::batch_v1;
    Queued cuMemcpyBatchAsync_v2 => copy::linear::batch;
    Queued cuMemcpyWithAttributesAsync => copy::linear::with_attributes;
    Waiting cuMemcpy2D_v2 => copy::shaped::plane;
    Waiting cuMemcpy2DUnaligned_v2 => copy::shaped::plane;
    Queued cuMemcpy2DAsync_v2 => copy::shaped::plane_async;
    Waiting cuMemcpy3D_v2 => copy::shaped::volume;
    Queued cuMemcpy3DAsync_v2 => copy::shaped::volume_async;
    Queued cuMemcpy3DPeer => copy::shaped::peer;
    Queued cuMemcpy3DPeerAsync => copy::shaped::peer_async;
    Queued cuMemcpy3DBatchAsync => copy::shaped::batch_v1;
    Queued cuMemcpy3DBatchAsync_v2 => copy::shaped::batch;
    Queued cuMemcpy3DWithAttributesAsync => copy::shaped::with_attributes;
    Waiting cuMemcpyHtoA_v2 => copy::shaped::host_to_array;
    Waiting cuMemcpyHtoAAsync_v2 => copy::shaped::host_to_array_async;
    Waiting cuMemcpyAtoH_v2 => copy::shaped::array_to_host;
    Waiting cuMemcpyAtoHAsync_v2 => copy::shaped::array_to_host_async;
    Waiting cuMemcpyDtoA_v2 => copy::shaped::device_to_array;
    Waiting cuMemcpyAtoD_v2 => copy::shaped::array_to_device;
    Waiting cuMemcpyAtoA_v2 => copy::shaped::array_to_array;

    Queued cuMemsetD8_v2 => fill::line::<u8>;
    Queued cuMemsetD16_v2 => fill::line::<u16>;
    Queued cuMemsetD32_v2 => fill::line::<u32>;
    Queued cuMemsetD2D8_v2 => fill::plane::<u8>;
    Queued cuMemsetD2D16_v2 => fill::plane::<u16>;
    Queued cuMemsetD2D32_v2 => fill::plane::<u32>;
    Queued cuMemsetD8Async = 0x501(to: u64, value: u8, count: usize, stream: Stream) => fill::line_async::<u8>;
    Queued cuMemsetD16Async = 0x502(to: u64, value: u16, count: usize, stream: Stream) => fill::line_async::<u16>;
    Queued cuMemsetD32Async = 0x503(to: u64, value: u32, count: usize, stream: Stream) => fill::line_async::<u32>;
    Queued cuMemsetD2D8Async = 0x504(to: u64, pitch: usize, value: u8, width: usize, height: usize, stream: Stream) => fill::plane_async::<u8>;
    Queued cuMemsetD2D16Async = 0x505(to: u64, pitch: usize, value: u16, width: usize, height: usize, stream: Stream) => fill::plane_async::<u16>;
    Queued cuMemsetD2D32Async = 0x506(to: u64, pitch: usize, value: u32, width: usize, height: usize, stream: Stream) => fill::plane_async::<u32>;

    Waiting cuArrayCreate_v2 => array::create_flat;
    Waiting cuArray3DCreate_v2 = 0x601(array: New<Array>, shape: In<CUDA_ARRAY3D_DESCRIPTOR>) => array::create;
    Waiting cuArrayDestroy = 0x602(array: Gone<Array>) => array::destroy;
    Local cuArrayGetDescriptor_v2 => array::flat_shape;
    Local cuArray3DGetDescriptor_v2 = 0x603(shape: Out<CUDA_ARRAY3D_DESCRIPTOR>, array: Handle<Array>) => array::shape;
    Waiting cuMipmappedArrayCreate = 0x604(mipmap: New<Mipmap>, shape: In<CUDA_ARRAY3D_DESCRIPTOR>, levels: u32) => array::create_mipmap;
    Waiting cuMipmappedArrayDestroy = 0x605(mipmap: Gone<Mipmap>) => array::destroy_mipmap;
    Waiting cuMipmappedArrayGetLevel = 0x606(level: Part<Array>, mipmap: Handle<Mipmap>, index: u32) => array::level;
    Waiting cuArrayGetPlane = 0x60b(plane: Part<Array>, array: Handle<Array>, index: u32) => array::plane;
    Waiting cuArrayGetMemoryRequirements = 0x60c(needs: Out<CUDA_ARRAY_MEMORY_REQUIREMENTS>, array: Handle<Array>, device: Device);
    Waiting cuMipmappedArrayGetMemoryRequirements = 0x60d(needs: Out<CUDA_ARRAY_MEMORY_REQUIREMENTS>, mipmap: Handle<Mipmap>, device: Device);
    Waiting cuArrayGetSparseProperties = 0x60e(tiles: Out<CUDA_ARRAY_SPARSE_PROPERTIES>, array: Handle<Array>);
    Waiting cuMipmappedArrayGetSparseProperties = 0x60f(tiles: Out<CUDA_ARRAY_SPARSE_PROPERTIES>, mipmap: Handle<Mipmap>);
    Waiting cuMemMapArrayAsync => array::map;
    Waiting cuTexObjectCreate => texture::create;
    Waiting cuTexObjectDestroy = 0x607(texture: u64) => texture::destroy;
    Local cuTexObjectGetResourceDesc => texture::resource;
    Waiting cuTexObjectGetTextureDesc = 0x608(sampling: Out<CUDA_TEXTURE_DESC>, texture: u64);
    Waiting cuTexObjectGetResourceViewDesc = 0x609(view: Out<CUDA_RESOURCE_VIEW_DESC>, texture: u64);
    Waiting cuSurfObjectCreate => texture::create_surface;
    Waiting cuSurfObjectDestroy = 0x60a(surface: u64) => texture::destroy_surface;
    Local cuSurfObjectGetResourceDesc => texture::surface_resource;

    Remembered cuModuleGetTexRef => code::module::texture;
    Remembered cuModuleGetSurfRef => code::module::surface;
    Waiting cuTexRefCreate = 0x680(texture: Made<TextureRef>);
    Waiting cuTexRefDestroy = 0x681(texture: Gone<TextureRef>) => reference::destroy;
    Waiting cuTexRefSetAddress_v2 = 0x682(offset: Out<usize>, texture: Handle<TextureRef>, address: u64, len: usize) => reference::bind_line;
    Waiting cuTexRefSetAddress2D_v2 => reference::bind_plane;
    Waiting cuTexRefSetAddress2D_v3 = 0x683(texture: Handle<TextureRef>, shape: In<CUDA_ARRAY_DESCRIPTOR>, address: u64, pitch: usize) => reference::bind_plane;
    Waiting cuTexRefSetArray = 0x684(texture: Handle<TextureRef>, array: Handle<Array>, flags: u32) => reference::bind_array;
    Waiting cuTexRefSetMipmappedArray = 0x685(texture: Handle<TextureRef>, mipmap: Handle<Mipmap>, flags: u32) => reference::bind_mipmap;
    Waiting cuTexRefSetFormat = 0x686(texture: Handle<TextureRef>, format: u32, channels: i32) => reference::set_format;
    Waiting cuTexRefSetAddressMode = 0x687(texture: Handle<TextureRef>, axis: i32, mode: u32) => reference::set_address_mode;
    Waiting cuTexRefSetFilterMode = 0x688(texture: Handle<TextureRef>, mode: u32) => reference::set_filter;
    Waiting cuTexRefSetMipmapFilterMode = 0x689(texture: Handle<TextureRef>, mode: u32) => reference::set_level_filter;
    Waiting cuTexRefSetMipmapLevelBias = 0x68a(texture: Handle<TextureRef>, bias: f32) => reference::set_level_bias;
    Waiting cuTexRefSetMipmapLevelClamp = 0x68b(texture: Handle<TextureRef>, least: f32, most: f32) => reference::set_level_clamp;
    Waiting cuTexRefSetMaxAnisotropy = 0x68c(texture: Handle<TextureRef>, most: u32) => reference::set_anisotropy;
    Waiting cuTexRefSetBorderColor = 0x68d(texture: Handle<TextureRef>, colour: Colour) => reference::set_border;
    Waiting cuTexRefSetFlags = 0x68e(texture: Handle<TextureRef>, flags: u32) => reference::set_flags;
    Waiting cuTexRefGetAddress_v2 = 0x690(address: Out<u64>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetArray = 0x691(array: Made<Array>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetMipmappedArray = 0x692(mipmap: Made<Mipmap>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetFormat = 0x693(format: Out<u32>, channels: Out<i32>, texture: Handle<TextureRef>) => reference::format;
    Waiting cuTexRefGetAddressMode = 0x694(mode: Out<u32>, texture: Handle<TextureRef>, axis: i32);
    Waiting cuTexRefGetFilterMode = 0x695(mode: Out<u32>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetMipmapFilterMode = 0x696(mode: Out<u32>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetMipmapLevelBias = 0x697(bias: Out<f32>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetMipmapLevelClamp = 0x698(least: Out<f32>, most: Out<f32>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetMaxAnisotropy = 0x699(most: Out<i32>, texture: Handle<TextureRef>);
    Waiting cuTexRefGetBorderColor = 0x69a(colour: Colour, texture: Handle<TextureRef>) => reference::border;
    Waiting cuTexRefGetFlags = 0x69b(flags: Out<u32>, texture: Handle<TextureRef>);
    Waiting cuSurfRefSetArray = 0x69c(surface: Handle<SurfaceRef>, array: Handle<Array>, flags: u32) => reference::bind_surface;
    Waiting cuSurfRefGetArray = 0x69d(array: Made<Array>, surface: Handle<SurfaceRef>);

    Early cuModuleGetLoadingMode => code::module::loading_mode;
    Waiting cuModuleLoad => code::module::load_file;
    Waiting cuModuleLoadData => code::module::load;
    Waiting cuModuleLoadFatBinary => code::module::load;
    Waiting cuModuleLoadDataEx => code::module::load_with_options;
    Queued cuModuleUnload => code::module::unload;
    Remembered cuModuleGetFunction => code::module::function;
    Remembered cuModuleGetFunctionCount => code::module::function_count;
    Remembered cuModuleEnumerateFunctions => code::module::functions;
    Remembered cuModuleGetGlobal_v2 => code::module::global;
    Waiting cuLibraryLoadData => code::library::load;
    Waiting cuLibraryLoadFromFile => code::library::load_file;
    Queued cuLibraryUnload => code::library::unload;
    Remembered cuLibraryGetKernel => code::library::kernel;
    Remembered cuLibraryGetKernelCount => code::library::kernel_count;
    Remembered cuLibraryEnumerateKernels => code::library::kernels;
    Local cuLibraryGetModule => code::library::module;
    Remembered cuLibraryGetGlobal => code::library::global;
    Remembered cuLibraryGetManaged => code::library::managed;
    Waiting cuLinkCreate => code::linker::create;
    Waiting cuLinkCreate_v2 => code::linker::create;
    Waiting cuLinkAddData => code::linker::add;
    Waiting cuLinkAddData_v2 => code::linker::add;
    Waiting cuLinkAddFile => code::linker::add_file;
    Waiting cuLinkAddFile_v2 => code::linker::add_file;
    Waiting cuLinkComplete => code::linker::complete;
    Queued cuLinkDestroy => code::linker::destroy;

    Remembered cuKernelGetFunction => code::function::of_kernel;
    Local cuKernelGetLibrary => code::function::library;
    Local cuKernelGetName => code::function::name;
    Local cuKernelGetParamInfo => code::function::param;
    Local cuKernelGetParamCount => code::function::param_count;
    Remembered cuKernelGetAttribute => code::attributes::of_kernel;
    Remembered cuKernelSetAttribute => code::attributes::set_for_kernel;
    Remembered cuKernelSetCacheConfig => code::attributes::set_cache_for_kernel;
    Local cuFuncGetModule => code::function::module;
    Local cuFuncGetName => code::function::name;
    Local cuFuncGetParamInfo => code::function::param;
    Local cuFuncGetParamCount => code::function::param_count;
    Local cuFuncIsLoaded => code::function::is_loaded;
    Remembered cuFuncLoad => code::function::load;
    Local cuFuncGetAttribute => code::attributes::of_function;
    Remembered cuFuncSetAttribute = 0x701(function: Handle<Function>, which: u32, value: i32) => code::attributes::set_for_function;
    Remembered cuFuncSetCacheConfig = 0x702(function: Handle<Function>, config: u32) => code::attributes::set_cache_for_function;
    Remembered cuFuncSetSharedMemConfig = 0x703(function: Handle<Function>, config: u32) => code::attributes::set_banks_for_function;

    Queued cuLaunchKernel => launch::plain;
    Queued cuLaunchKernelEx => launch::configured;
    Remembered cuLaunchCooperativeKernel => launch::cooperative;
    Local cuFuncSetBlockShape => code::stepwise::set_block;
    Local cuFuncSetSharedSize => code::stepwise::set_shared;
    Local cuParamSetSize => code::stepwise::set_size;
    Local cuParamSeti => code::stepwise::set_number::<u32>;
    Local cuParamSetf => code::stepwise::set_number::<f32>;
    Local cuParamSetv => code::stepwise::set_bytes;
    Local cuParamSetTexRef => code::stepwise::set_texture;
    Queued cuLaunch => code::stepwise::launch;
    Queued cuLaunchGrid => code::stepwise::launch_grid;
    Queued cuLaunchGridAsync => code::stepwise::launch_in;
    Remembered cuOccupancyMaxActiveBlocksPerMultiprocessor => occupancy::blocks;
    Remembered cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = 0x801(blocks: Out<i32>, function: Handle<Function>, threads: i32, shared: usize, flags: u32) => occupancy::blocks_with_flags;
    Remembered cuOccupancyAvailableDynamicSMemPerBlock = 0x802(shared: Out<usize>, function: Handle<Function>, blocks: i32, threads: i32) => occupancy::shared_memory;
    Remembered cuOccupancyMaxPotentialBlockSize => occupancy::block_size;
    Remembered cuOccupancyMaxPotentialBlockSizeWithFlags = 0x803(grid: Out<i32>, block: Out<i32>, function: Handle<Function>, callback: NoCallback, shared: usize, limit: i32, flags: u32) => occupancy::block_size_with_flags;
    Remembered cuOccupancyMaxActiveClusters => occupancy::clusters;
    Remembered cuOccupancyMaxPotentialClusterSize => occupancy::cluster_size;
    Remembered cuTensorMapEncodeTiled => tensor_map::tiled;
    Remembered cuTensorMapEncodeIm2col => tensor_map::im2col;
    Remembered cuTensorMapEncodeIm2colWide => tensor_map::im2col_wide;
    Remembered cuTensorMapReplaceAddress = 0x804(map: InOut<CUtensorMap>, address: DeviceAddress) => tensor_map::replace_address;
    Remembered cuTensorMapSetAllocationClass = 0x805(map: InOut<CUtensorMap>, wanted: u32, granted: Out<u32>) => tensor_map::set_class;

    Local cuThreadExchangeStreamCaptureMode => graph::capture::exchange_mode;
    Queued cuStreamBeginCapture => graph::capture::begin_v1;
    Queued cuStreamBeginCapture_v2 => graph::capture::begin;
    Waiting cuStreamBeginCaptureToGraph => graph::capture::begin_into;
    Waiting cuStreamEndCapture => graph::capture::end;
    Local cuStreamIsCapturing => graph::capture::status;
    Local cuStreamGetCaptureInfo => graph::capture::info_v1;
    Local cuStreamGetCaptureInfo_v2 => graph::capture::info_v2;
    Local cuStreamGetCaptureInfo_v3 => graph::capture::info;
    Waiting cuStreamUpdateCaptureDependencies => graph::capture::update_v1;
    Waiting cuStreamUpdateCaptureDependencies_v2 => graph::capture::update;

    Waiting cuGraphCreate = 0x901(graph: Made<Graph>, flags: u32);
    Waiting cuGraphClone = 0x902(clone: Made<Graph>, graph: Handle<Graph>) => graph::structure::clone;
    Waiting cuGraphDestroy = 0x903(graph: Gone<Graph>) => graph::structure::destroy;
    Waiting cuGraphDestroyNode = 0x904(node: Gone<Node>) => graph::structure::destroy_node;
    Waiting cuGraphNodeGetType = 0x905(node: Handle<Node>, kind: Out<u32>) => graph::structure::node_type;
    Waiting cuGraphNodeFindInClone = 0x906(found: Part<Node>, node: Handle<Node>, clone: Handle<Graph>);
    Waiting cuGraphChildGraphNodeGetGraph = 0x907(node: Handle<Node>, child: Part<Graph>);
    Waiting cuGraphConditionalHandleCreate = 0x908(handle: Out<u64>, graph: Handle<Graph>, context: Handle<Context>, initial: u32, flags: u32);
    Waiting cuGraphKernelNodeGetAttribute = 0x909(node: Handle<Node>, which: Attribute, value: Out<CUlaunchAttributeValue>);
    Waiting cuGraphKernelNodeSetAttribute = 0x90a(node: Handle<Node>, which: Attribute, value: In<CUlaunchAttributeValue>) => graph::from_device::set_attribute;
    Waiting cuGraphKernelNodeCopyAttributes = 0x90b(to: Handle<Node>, from: Handle<Node>);
    Waiting cuGraphGetId = 0x90c(graph: Handle<Graph>, id: Out<u32>);
    Waiting cuGraphNodeGetLocalId = 0x90d(node: Handle<Node>, id: Out<u32>);
    Waiting cuGraphNodeGetToolsId = 0x90e(node: Handle<Node>, id: Out<u64>);
    Waiting cuGraphNodeGetContainingGraph = 0x90f(node: Handle<Node>, graph: Made<Graph>);
    Waiting cuGraphDebugDotPrint => graph::structure::print;
    Waiting cuGraphGetNodes => graph::structure::nodes;
    Waiting cuGraphGetRootNodes => graph::structure::roots;
    Waiting cuGraphGetEdges => graph::structure::edges_v1;
    Waiting cuGraphGetEdges_v2 => graph::structure::edges;
    Waiting cuGraphNodeGetDependencies => graph::structure::dependencies_v1;
    Waiting cuGraphNodeGetDependencies_v2 => graph::structure::dependencies;
    Waiting cuGraphNodeGetDependentNodes => graph::structure::dependents_v1;
    Waiting cuGraphNodeGetDependentNodes_v2 => graph::structure::dependents;
    Waiting cuGraphAddDependencies => graph::structure::add_edges_v1;
    Waiting cuGraphAddDependencies_v2 => graph::structure::add_edges;
    Waiting cuGraphRemoveDependencies => graph::structure::remove_edges_v1;
    Waiting cuGraphRemoveDependencies_v2 => graph::structure::remove_edges;

    Waiting cuGraphAddNode => graph::nodes::add_any_v1;
    Waiting cuGraphAddNode_v2 => graph::nodes::add_any;
    Waiting cuGraphAddNode_v3 => graph::nodes::add_any;
    Waiting cuGraphNodeSetParams => graph::nodes::set_any;
    Waiting cuGraphNodeSetParams_v2 => graph::nodes::set_any;
    Waiting cuGraphExecNodeSetParams => graph::nodes::update_any;
    Waiting cuGraphNodeGetParams => graph::queries::any;
    Waiting cuGraphAddEmptyNode => graph::nodes::add_empty;
    Waiting cuGraphAddKernelNode => graph::nodes::add::<&CUDA_KERNEL_NODE_PARAMS_v1>;
    Waiting cuGraphAddKernelNode_v2 => graph::nodes::add::<&CUDA_KERNEL_NODE_PARAMS>;
    Waiting cuGraphKernelNodeSetParams => graph::nodes::set::<&CUDA_KERNEL_NODE_PARAMS_v1>;
    Waiting cuGraphKernelNodeSetParams_v2 => graph::nodes::set::<&CUDA_KERNEL_NODE_PARAMS>;
    Waiting cuGraphExecKernelNodeSetParams => graph::nodes::update::<&CUDA_KERNEL_NODE_PARAMS_v1>;
    Waiting cuGraphExecKernelNodeSetParams_v2 => graph::nodes::update::<&CUDA_KERNEL_NODE_PARAMS>;
    Waiting cuGraphKernelNodeGetParams => graph::queries::kernel_v1;
    Waiting cuGraphKernelNodeGetParams_v2 => graph::queries::kernel;
    Waiting cuGraphAddMemcpyNode => graph::nodes::add_in::<&CUDA_MEMCPY3D>;
    Waiting cuGraphMemcpyNodeSetParams => graph::nodes::set::<&CUDA_MEMCPY3D>;
    Waiting cuGraphExecMemcpyNodeSetParams => graph::nodes::update_in::<&CUDA_MEMCPY3D>;
    Waiting cuGraphMemcpyNodeGetParams => graph::queries::copy;
    Waiting cuGraphAddMemsetNode => graph::nodes::add_in::<&CUDA_MEMSET_NODE_PARAMS>;
    Waiting cuGraphMemsetNodeSetParams => graph::nodes::set::<&CUDA_MEMSET_NODE_PARAMS>;
    Waiting cuGraphExecMemsetNodeSetParams => graph::nodes::update_in::<&CUDA_MEMSET_NODE_PARAMS>;
    Waiting cuGraphMemsetNodeGetParams => graph::queries::memset;
    Waiting cuGraphAddHostNode => graph::nodes::add::<&CUDA_HOST_NODE_PARAMS>;
    Waiting cuGraphHostNodeSetParams => graph::nodes::set::<&CUDA_HOST_NODE_PARAMS>;
    Waiting cuGraphExecHostNodeSetParams => graph::nodes::update::<&CUDA_HOST_NODE_PARAMS>;
    Waiting cuGraphHostNodeGetParams => graph::queries::host;
    Waiting cuGraphAddBatchMemOpNode => graph::nodes::add::<&CUDA_BATCH_MEM_OP_NODE_PARAMS>;
    Waiting cuGraphBatchMemOpNodeSetParams => graph::nodes::set::<&CUDA_BATCH_MEM_OP_NODE_PARAMS>;
    Waiting cuGraphExecBatchMemOpNodeSetParams => graph::nodes::update::<&CUDA_BATCH_MEM_OP_NODE_PARAMS>;
    Waiting cuGraphBatchMemOpNodeGetParams => graph::queries::memory_operations;
    Waiting cuGraphAddChildGraphNode => graph::nodes::add::<graph::params::Child>;
    Waiting cuGraphExecChildGraphNodeSetParams => graph::nodes::update::<graph::params::Child>;
    Waiting cuGraphAddEventRecordNode => graph::nodes::add::<graph::params::Record>;
    Waiting cuGraphEventRecordNodeSetEvent => graph::nodes::set::<graph::params::Record>;
    Waiting cuGraphExecEventRecordNodeSetEvent => graph::nodes::update::<graph::params::Record>;
    Waiting cuGraphEventRecordNodeGetEvent => graph::queries::recorded_event;
    Waiting cuGraphAddEventWaitNode => graph::nodes::add::<graph::params::Wait>;
    Waiting cuGraphEventWaitNodeSetEvent => graph::nodes::set::<graph::params::Wait>;
    Waiting cuGraphExecEventWaitNodeSetEvent => graph::nodes::update::<graph::params::Wait>;
    Waiting cuGraphEventWaitNodeGetEvent => graph::queries::awaited_event;
    Waiting cuGraphAddMemAllocNode => graph::memory::add_allocation;
    Local cuGraphMemAllocNodeGetParams => graph::memory::allocation_params;
    Waiting cuGraphAddMemFreeNode => graph::memory::add_free;
    Local cuGraphMemFreeNodeGetParams => graph::memory::free_params;
    Local cuDeviceGetGraphMemAttribute => graph::memory::attribute;
    Local cuDeviceSetGraphMemAttribute => graph::memory::set_attribute;
    Queued cuDeviceGraphMemTrim => graph::memory::trim;

    Waiting cuGraphInstantiate => graph::exec::instantiate_v1;
    Waiting cuGraphInstantiate_v2 => graph::exec::instantiate_v1;
    Waiting cuGraphInstantiateWithFlags => graph::exec::instantiate;
    Waiting cuGraphInstantiateWithParams => graph::exec::instantiate_with_params;
    Waiting cuGraphExecUpdate => graph::exec::update_v1;
    Waiting cuGraphExecUpdate_v2 => graph::exec::update;
    Queued cuGraphLaunch = 0xa01(exec: Handle<GraphExec>, stream: Stream) => graph::exec::launch;
    Queued cuGraphUpload = 0xa02(exec: Handle<GraphExec>, stream: Stream) => graph::exec::upload;
    Queued cuGraphExecDestroy = 0xa03(exec: Gone<GraphExec>) => graph::exec::destroy;
    Waiting cuGraphExecGetFlags = 0xa04(exec: Handle<GraphExec>, flags: Out<u64>);
    Waiting cuGraphExecGetId = 0xa05(exec: Handle<GraphExec>, id: Out<u32>);
    Waiting cuGraphNodeSetEnabled = 0xa06(exec: Handle<GraphExec>, node: Handle<Node>, enabled: u32);
    Waiting cuGraphNodeGetEnabled = 0xa07(exec: Handle<GraphExec>, node: Handle<Node>, enabled: Out<u32>);
    Waiting cuUserObjectCreate => callback::create_user_object;
    Waiting cuUserObjectRetain = 0xa08(object: Handle<UserObject>, count: u32);
    Waiting cuUserObjectRelease = 0xa09(object: Handle<UserObject>, count: u32);
    Waiting cuGraphRetainUserObject = 0xa0a(graph: Handle<Graph>, object: Handle<UserObject>, count: u32, flags: u32);
    Waiting cuGraphReleaseUserObject = 0xa0b(graph: Handle<Graph>, object: Handle<UserObject>, count: u32);
}}}

macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

macro_rules! calls {
    ($($cost:ident $name:ident $(= $opcode:literal($($arg:ident: $ty:ty),*))? $(=> $handler:path)?;)*) => {
        pub const CALLS: &[Call] = &[$(Call {
            name: stringify!($name),
            cost: Cost::$cost,
            opcode: optional!($($opcode)?),
            handler: optional!($(stringify!($handler))?),
        }),*];
    };
}
for_each_call!(calls);

macro_rules! signatures {
    ($($name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {
        /// Every function of `cuda.h`, and the two of `cudaProfiler.h`, with the types of its parameters.
        pub const SIGNATURES: &[(&str, &[&str])] =
            &[$((stringify!($name), &[$(stringify!($ty)),*]),)* ("cuProfilerStart", &[]), ("cuProfilerStop", &[])];
    };
}
for_each_cuda_function!(signatures);

/// The line that a symbol belongs to, and whether the symbol is its per-thread variant.
pub fn line_of(symbol: &str) -> Option<(&'static Call, bool)> {
    let base = symbol.strip_suffix("_ptsz").or(symbol.strip_suffix("_ptds"));
    CALLS.iter().find(|call| call.name == base.unwrap_or(symbol)).map(|call| (call, base.is_some()))
}

/// Every name that the client exports, sorted.
pub fn symbols() -> Vec<&'static str> {
    let mut symbols: Vec<_> = SIGNATURES.iter().map(|(name, _)| *name).chain(crate::CUDA_EXPORTS.lines()).collect();
    symbols.sort_unstable();
    symbols.dedup();
    symbols
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn names_and_opcodes_are_unique_and_in_the_header() {
        let (mut names, mut opcodes) = (HashSet::new(), HashSet::new());
        for call in CALLS {
            assert!(names.insert(call.name), "{} stands twice", call.name);
            assert!(call.opcode.is_none_or(|opcode| opcodes.insert(opcode)), "{} reuses an opcode", call.name);
            assert!(call.opcode.is_some() || call.handler.is_some(), "{} does nothing", call.name);
            assert!(SIGNATURES.iter().any(|(name, _)| *name == call.name), "{} is in no header", call.name);
        }
    }

    #[test]
    fn every_version_names_a_function_of_the_header() {
        for (_, _, _, symbol) in crate::VERSIONS {
            assert!(SIGNATURES.iter().any(|(name, _)| name == symbol), "{symbol}");
        }
    }
}
