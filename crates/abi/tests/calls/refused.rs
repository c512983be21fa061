//! Why each exported name that has no line in the table is refused.

pub struct Reason {
    pub title: &'static str,
    pub text: &'static str,
    /// Names with spaces between them. One that ends in `*` stands for a family. Per-thread variants come with it.
    pub names: &'static str,
}

impl Reason {
    pub fn patterns(&self) -> impl Iterator<Item = &'static str> {
        self.names.split_whitespace()
    }
}

pub fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |family| name.starts_with(family))
}

pub const REASONS: &[Reason] = &[
    Reason {
        title: "Graphics and video interop",
        text: "The other API's objects are on the client's machine, and the GPU is not.",
        names: "cuEGL* cuGL* cuGraphics* cuVDPAU* cuDeviceGetLuid cuStreamBeginCaptureToCig cuStreamEndCaptureToCig",
    },
    Reason {
        title: "External memory and semaphores",
        text: "They stand for objects of Vulkan, NvSci or another driver on the GPU's own machine.",
        names: "cuImportExternalMemory cuImportExternalSemaphore cuDestroyExternalMemory cuDestroyExternalSemaphore
            cuExternalMemory* cuSignalExternalSemaphoresAsync cuWaitExternalSemaphoresAsync
            cuGraphAddExternalSemaphores* cuGraphExecExternalSemaphores* cuGraphExternalSemaphores*
            cuDeviceGetNvSciSyncAttributes",
    },
    Reason {
        title: "The 32-bit forms from before CUDA 3.2",
        text: "Their addresses and sizes have 32 bits. Since CUDA 3.2, `cuda.h` turns each name into a later form. \
            A program that loads the library by hand must ask for that form, such as `cuMemAlloc_v2`.",
        names: "cuArray3DCreate cuArray3DGetDescriptor cuArrayCreate cuArrayGetDescriptor cuCtxCreate cuDeviceTotalMem
            cuMemAlloc cuMemAllocHost cuMemAllocPitch cuMemFree cuMemGetAddressRange cuMemGetInfo
            cuMemHostGetDevicePointer cuMemcpy2D cuMemcpy2DAsync cuMemcpy2DUnaligned cuMemcpy3D cuMemcpy3DAsync
            cuMemcpyAtoA cuMemcpyAtoD cuMemcpyAtoH cuMemcpyAtoHAsync cuMemcpyDtoA cuMemcpyDtoD cuMemcpyDtoDAsync
            cuMemcpyDtoH cuMemcpyDtoHAsync cuMemcpyHtoA cuMemcpyHtoAAsync cuMemcpyHtoD cuMemcpyHtoDAsync cuMemsetD16
            cuMemsetD2D16 cuMemsetD2D32 cuMemsetD2D8 cuMemsetD32 cuMemsetD8 cuModuleGetGlobal
            cuTexRefGetAddress cuTexRefSetAddress cuTexRefSetAddress2D",
    },
    Reason {
        title: "Checkpointing",
        text: "The driver saves a process on its own machine, and the program is not one.",
        names: "cuCheckpoint*",
    },
    Reason {
        title: "Profiling and core dumps",
        text: "They would act on the worker, and leave their results on the server.",
        names: "cuProfilerInitialize cuCoredump*",
    },
    Reason {
        title: "Multicast, fabrics and GPUDirect RDMA",
        text: "They tie a GPU to switches or network cards of its own machine. The device attributes for multicast, \
            fabric handles, RDMA and dma-buf are 0.",
        names: "cuMulticast* cuLogicalEndpoint* cuFabricCpyBatchAsync cuDeviceGetFabricClusterUuid
            cuFlushGPUDirectRDMAWrites cuMemGetHandleForAddressRange",
    },
    Reason {
        title: "Other features whose device attribute is 0",
        text: "The decompression engine needs memory of its own kind, unified function pointers need the program's \
            addresses on the server, and residency is told only where managed memory migrates. A cooperative launch \
            on several devices is deprecated, and would tie streams together that the worker parks one by one.",
        names: "cuMemBatchDecompressAsync cuLibraryGetUnifiedFunction cuMemGetLocationInfo
            cuLaunchCooperativeKernelMultiDevice",
    },
    Reason {
        title: "In no public header",
        text: "NVIDIA's library exports them, but their signatures are not published.",
        names: "cuMemGetAttribute cuMemGetAttribute_v2",
    },
    Reason {
        title: "Capturing over an existing graph",
        text: "The driver would call the program back from inside each captured call, and those are queued. Capture \
            a new graph, and use `cuGraphExecUpdate`.",
        names: "cuStreamBeginRecaptureToGraph",
    },
];
