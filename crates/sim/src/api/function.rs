//! What functions and kernels say of themselves, and their settings.

use super::*;
use crate::code::Function;
use crate::device::{self, *};
use crate::program::{Kernel, Program};

/// A function or a library's kernel, on one device.
pub struct Subject {
    program: Arc<Program>,
    index: usize,
    device: usize,
    /// Whose settings count, in order.
    handles: [Option<Handle>; 2],
}

impl Subject {
    pub fn of(function: &Function) -> Subject {
        let Function { instance, index, handle, library_kernel, .. } = function;
        let handles = [Some(*handle), *library_kernel];
        Subject { program: instance.program.clone(), index: *index, device: instance.context.device, handles }
    }

    fn of_kernel(state: &State, kernel: Handle, device: usize) -> Result<Subject> {
        let &(library, index) = state.kernels.get(kernel)?;
        Ok(Subject {
            program: state.libraries.get(library)?.program.clone(),
            index,
            device,
            handles: [Some(kernel), None],
        })
    }

    pub fn of_either(state: &mut State, function: CUfunction) -> Result<Subject> {
        super::module::function(state, function.addr(), State::current).map(|function| Subject::of(&function))
    }

    pub fn kernel(&self) -> &Kernel {
        &self.program.kernels[self.index]
    }

    pub fn get(&self, state: &State, attribute: CUfunction_attribute) -> Result<c_int> {
        let setting = |handle: &Handle| state.attributes.get(*handle).ok()?.get(&(self.device, attribute));
        if let Some(value) = self.handles.iter().flatten().find_map(setting) {
            return Ok(*value);
        }
        let kernel = self.kernel();
        Ok(match attribute {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => {
                kernel.max_threads.unwrap_or(u32::MAX).min(MAX_THREADS_PER_BLOCK) as _
            }
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => kernel.shared_bytes as _,
            CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES => self.program.constant_bytes as _,
            CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES => kernel.local_bytes as _,
            CU_FUNC_ATTRIBUTE_NUM_REGS => REGISTERS_PER_THREAD,
            CU_FUNC_ATTRIBUTE_PTX_VERSION => self.program.sm as _,
            CU_FUNC_ATTRIBUTE_BINARY_VERSION => device::sm() as _,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                DEFAULT_SHARED_BYTES.saturating_sub(kernel.shared_bytes) as _
            }
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => -1,
            CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET => kernel.required_cluster.is_some().into(),
            CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH..=CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => {
                let axis = attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH;
                kernel.required_cluster.map_or(0, |size| size[axis as usize] as _)
            }
            CU_FUNC_ATTRIBUTE_MAX.. => return Err(CUDA_ERROR_INVALID_VALUE),
            _ => 0,
        })
    }

    fn set(&self, state: &mut State, attribute: CUfunction_attribute, value: c_int) -> Result {
        let allowed = match attribute {
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                0..=MAX_SHARED_BYTES as c_int - self.kernel().shared_bytes as c_int
            }
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => -1..=100,
            CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH..=CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => {
                require(self.kernel().required_cluster.is_none(), CUDA_ERROR_NOT_PERMITTED)?;
                0..=16
            }
            CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => 0..=c_int::MAX,
            CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => 0..=2,
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        valid(allowed.contains(&value))?;
        state.attributes.0.entry(self.handles[0].unwrap_or(0)).or_default().insert((self.device, attribute), value);
        Ok(())
    }

    /// Whether a block of this size may be launched.
    pub fn admits(&self, state: &State, threads: u64, dynamic_shared_bytes: usize) -> Result<bool> {
        Ok(threads <= self.get(state, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as u64
            && dynamic_shared_bytes <= self.get(state, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)? as usize)
    }

    pub fn occupancy(&self, state: &State, threads: u64, dynamic_shared_bytes: usize) -> Result<u32> {
        valid(threads > 0)?;
        if !self.admits(state, threads, dynamic_shared_bytes)? {
            return Ok(0);
        }
        Ok(blocks_per_multiprocessor(threads as u32, self.kernel().shared_bytes + dynamic_shared_bytes))
    }

    pub fn largest_cluster(&self, state: &State) -> Result<u32> {
        let beyond_portable = self.get(state, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)? != 0;
        Ok(if device::sm() < 90 { 1 } else { 8 << u32::from(beyond_portable) })
    }

    /// The size of a launch's clusters, if it or the function asks for any.
    pub fn cluster(&self, state: &State, asked: Option<[u32; 3]>) -> Result<Option<[u32; 3]>> {
        let axis = |axis| self.get(state, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis).map(|it| it as u32);
        let required = Some([axis(0)?, axis(1)?, axis(2)?]).filter(|size| *size != [0; 3]);
        let Some(size) = asked.or(required) else { return Ok(None) };
        let blocks = size.into_iter().fold(1, u32::saturating_mul);
        let fits = (1..=self.largest_cluster(state)?).contains(&blocks) && required.is_none_or(|it| it == size);
        require(fits, CUDA_ERROR_INVALID_CLUSTER_SIZE).map(|()| Some(size))
    }

    unsafe fn param_info(&self, index: usize, offset: *mut usize, len: *mut usize) -> Result {
        let param = self.kernel().params.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        offer(len, param.len_bytes);
        put(offset, param.offset)
    }
}

/// A function and no kernel, for calls in which a real driver insists on that.
fn only_function(function: CUfunction) -> Result<Subject> {
    enter()?.functions.get(function.addr()).map(|function| Subject::of(function))
}

fn only_kernel(kernel: CUkernel) -> Result<Subject> {
    Subject::of_kernel(&*enter()?, kernel.addr(), 0)
}

pub unsafe fn cuFuncGetModule(module: *mut CUmodule, function: CUfunction) -> Result {
    put(module, enter()?.functions.get(function.addr())?.module as CUmodule)
}

pub unsafe fn cuFuncGetName(name: *mut *const c_char, function: CUfunction) -> Result {
    put(name, only_function(function)?.kernel().name.as_ptr())
}

pub unsafe fn cuKernelGetName(name: *mut *const c_char, kernel: CUkernel) -> Result {
    put(name, only_kernel(kernel)?.kernel().name.as_ptr())
}

pub unsafe fn cuFuncGetParamInfo(function: CUfunction, index: usize, offset: *mut usize, len: *mut usize) -> Result {
    only_function(function)?.param_info(index, offset, len)
}

pub unsafe fn cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: CUfunction) -> Result {
    let mut state = enter()?;
    put(value, Subject::of_either(&mut state, function)?.get(&state, attribute)?)
}

pub unsafe fn cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int) -> Result {
    let mut state = enter()?;
    Subject::of_either(&mut state, function)?.set(&mut state, attribute, value)
}

// There are no caches or banks to configure.

pub unsafe fn cuFuncSetCacheConfig(function: CUfunction, cache: CUfunc_cache) -> Result {
    Subject::of_either(&mut *enter()?, function).and(valid(cache <= CU_FUNC_CACHE_PREFER_EQUAL))
}

pub unsafe fn cuFuncSetSharedMemConfig(function: CUfunction, banks: CUsharedconfig) -> Result {
    Subject::of_either(&mut *enter()?, function).and(valid(banks <= CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE))
}
