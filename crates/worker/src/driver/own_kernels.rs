//! The worker's own kernels, which digest blocks of device memory, store single bytes, and copy from pinned memory.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{LazyLock, OnceLock};

use outboard_abi::cuda::*;
use outboard_blocks::{Digest, DigestKey, LINE_RECORD_BYTES, Seed};
use zerocopy::{FromBytes, IntoBytes};

use super::handle::{Handle, StreamHandle};
use super::mapping::HostBlock;
use super::result::{CudaResult, output, status};
use super::table::Driver;

const WARP_THREADS: u32 = 32;
/// The warps in one thread block of the kernel that digests. Few, so that the block fits beside the program's.
const DIGEST_WARPS: u32 = 2;
/// The kernel that stores bytes has a thread for each word of a line.
const SCATTER_THREADS: u32 = 64;

/// The kernel that copies has this many thread blocks and threads in each, which is enough to keep the bus full.
const COPY_SHAPE: (u32, u32) = (64, 256);

/// The key of a session's digests.
pub struct SessionKey {
    /// What the key is made from.
    pub seed: Seed,
    /// The key.
    pub key: Box<DigestKey>,
}

/// A worker serves one session, so each session has a key of its own.
pub static SESSION_KEY: LazyLock<SessionKey> = LazyLock::new(|| {
    let seed = *SEED.get_or_init(|| {
        let mut seed = Seed::default();
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty()).expect("the kernel has random bytes");
        seed
    });
    SessionKey { seed, key: DigestKey::new(&seed) }
});
static SEED: OnceLock<Seed> = OnceLock::new();

/// Gives [`SESSION_KEY`] the seed that a session has had elsewhere. This must come before the key's first use.
pub fn use_seed(seed: Seed) {
    let _ = SEED.set(seed);
}

/// The kernels in one context. They are unloaded with that context.
#[derive(Clone, Copy)]
pub struct OwnKernels {
    digest: Handle<CUfunc_st>,
    scatter: Handle<CUfunc_st>,
    copy: Handle<CUfunc_st>,
    key_address: u64,
}

/// Pinned memory for the addresses that the GPU is to digest, and for its results.
pub struct DigestBuffer(HostBlock);

impl DigestBuffer {
    /// How many blocks the buffer has entries for.
    pub const ENTRIES: usize = 64 << 10;
    const DIGESTS_OFFSET: usize = DigestBuffer::ENTRIES * size_of::<u64>();

    /// Makes a buffer, which must be pinned before it is used.
    pub fn new() -> CudaResult<DigestBuffer> {
        let len_bytes = DigestBuffer::DIGESTS_OFFSET + DigestBuffer::ENTRIES * size_of::<Digest>();
        HostBlock::new(len_bytes).map(DigestBuffer).ok_or(CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// Returns the buffer's memory, to pin or unpin it.
    pub fn memory(&self) -> &HostBlock {
        &self.0
    }

    fn bytes_of_digests(entries: &Range<usize>) -> Range<usize> {
        let offset_of = |entry| DigestBuffer::DIGESTS_OFFSET + entry * size_of::<Digest>();
        offset_of(entries.start)..offset_of(entries.end)
    }

    /// Returns the digests in some entries, whose kernel has finished.
    pub fn digests(&mut self, entries: Range<usize>) -> &[Digest] {
        let bytes = &self.0.bytes_mut()[DigestBuffer::bytes_of_digests(&entries)];
        <[Digest]>::ref_from_bytes(bytes).expect("the bytes are whole digests, in aligned memory")
    }
}

impl Driver {
    /// Loads the kernels into the current context. The driver may wait for that context's work.
    ///
    /// They can be used after [`Driver::store_digest_key`].
    pub(crate) fn load_own_kernels(&self) -> CudaResult<OwnKernels> {
        let digests = self.load_own_module(concat!(include_str!("digest.ptx"), "\0"))?;
        let stores = self.load_own_module(concat!(include_str!("scatter.ptx"), "\0"))?;
        let copies = self.load_own_module(concat!(include_str!("copy.ptx"), "\0"))?;
        // SAFETY: the module is the driver's own, the name is a string, and the size is not asked for.
        let key_address =
            output(|out| unsafe { (self.cuModuleGetGlobal_v2)(out, null_mut(), digests.0, c"key".as_ptr()) })?;
        Ok(OwnKernels {
            digest: self.own_function(digests, c"digest")?,
            scatter: self.own_function(stores, c"scatter")?,
            copy: self.own_function(copies, c"copy")?,
            key_address,
        })
    }

    /// Gives the kernels of the current context the session's key.
    pub(crate) fn store_digest_key(&self, kernels: OwnKernels) -> CudaResult {
        // The legacy stream would spoil a capture of the program's.
        let stream = self.create_private_stream()?;
        let stored = self.write_device(stream, kernels.key_address, SESSION_KEY.key.as_bytes());
        self.destroy_stream(stream).and(stored)
    }

    fn load_own_module(&self, ptx: &'static str) -> CudaResult<Handle<CUmod_st>> {
        let ptx = CStr::from_bytes_with_nul(ptx.as_bytes()).or(Err(CUDA_ERROR_INVALID_PTX))?;
        // SAFETY: PTX is a string, and the only other pointer is the output.
        output(|module| unsafe { (self.cuModuleLoadData)(module, ptx.as_ptr().cast()) }).map(Handle)
    }

    fn own_function(&self, module: Handle<CUmod_st>, name: &CStr) -> CudaResult<Handle<CUfunc_st>> {
        // SAFETY: the module is the driver's own, the name is a string, and the only other pointer is the output.
        output(|function| unsafe { (self.cuModuleGetFunction)(function, module.0, name.as_ptr()) }).map(Handle)
    }

    /// Has a stream digest the blocks at some addresses, into the buffer's entries from `first_entry` on.
    pub(crate) fn digest_blocks(
        &self,
        stream: StreamHandle,
        kernels: OwnKernels,
        addresses: &[u64],
        buffer: &mut DigestBuffer,
        first_entry: usize,
    ) -> CudaResult {
        let entries = first_entry..first_entry + addresses.len();
        let mut digests = buffer.0.start_of(&DigestBuffer::bytes_of_digests(&entries))?;
        let list_bytes = entries.start * size_of::<u64>()..entries.end * size_of::<u64>();
        let mut list = buffer.0.start_of(&list_bytes)?;
        buffer.0.bytes_mut()[list_bytes].copy_from_slice(addresses.as_bytes());
        let mut count = addresses.len() as u32;
        let grid = count.div_ceil(DIGEST_WARPS);
        let params = &mut [(&raw mut list).cast(), (&raw mut digests).cast(), (&raw mut count).cast()];
        // SAFETY: these are the kernel's parameters, and both lists have `count` entries in the buffer.
        unsafe { self.launch_own(stream, kernels.digest, grid, DIGEST_WARPS * WARP_THREADS, params) }
    }

    /// Has a stream store the line records in a part of a pinned block. `control` is the offset of two words there,
    /// which `scatter.ptx` describes.
    pub(crate) fn scatter_lines(
        &self,
        stream: StreamHandle,
        kernels: OwnKernels,
        memory: &HostBlock,
        records: Range<usize>,
        control: usize,
    ) -> CudaResult {
        let grid = (records.len() / LINE_RECORD_BYTES) as u32;
        let mut records = memory.start_of(&records)?;
        let mut control = memory.start_of(&(control..control + 2 * size_of::<u32>()))?;
        let params = &mut [(&raw mut records).cast(), (&raw mut control).cast()];
        // SAFETY: these are the kernel's parameters, and both lie in the block.
        unsafe { self.launch_own(stream, kernels.scatter, grid, SCATTER_THREADS, params) }
    }

    /// Has a stream copy a part of a pinned block to device memory, with a kernel. All must be multiples of 16 bytes.
    pub(crate) fn copy_by_kernel(
        &self,
        stream: StreamHandle,
        kernels: OwnKernels,
        memory: &HostBlock,
        part: Range<usize>,
        mut target: CUdeviceptr,
    ) -> CudaResult {
        let mut source = memory.start_of(&part)?;
        let mut count = u32::try_from(part.len() / 16).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        let params = &mut [(&raw mut target).cast(), (&raw mut source).cast(), (&raw mut count).cast()];
        // SAFETY: these are the kernel's parameters, and the source lies in the block.
        unsafe { self.launch_own(stream, kernels.copy, COPY_SHAPE.0, COPY_SHAPE.1, params) }
    }

    /// # Safety
    /// `params` must point to the function's parameters.
    unsafe fn launch_own(
        &self,
        stream: StreamHandle,
        function: Handle<CUfunc_st>,
        grid: u32,
        threads: u32,
        params: &mut [*mut c_void],
    ) -> CudaResult {
        let params = params.as_mut_ptr();
        // SAFETY: the handles are the driver's own, and the caller vouches for the parameters.
        status(unsafe { (self.cuLaunchKernel)(function.0, grid, 1, 1, threads, 1, 1, 0, stream.0, params, null_mut()) })
    }
}
