//! The attributes of functions, and the limits that those set on a launch.

use super::module::resolve_function;
use super::*;
use crate::code::Function;
use crate::device::{self, DEFAULT_SHARED_BYTES, MAX_SHARED_BYTES, MAX_THREADS_PER_BLOCK, REGISTERS_PER_THREAD};

impl Function {
    /// Returns an attribute: the value that the caller set, or else the kernel's own.
    pub fn attribute(&self, state: &State, attribute: CUfunction_attribute) -> Result<c_int> {
        if let Ok(attributes) = state.function_attributes.get(self.id)
            && let Some(value) = attributes.get(&attribute)
        {
            return Ok(*value);
        }
        let kernel = self.kernel();
        let program = &self.instance.program;
        Ok(match attribute {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => {
                kernel.max_threads.unwrap_or(u32::MAX).min(MAX_THREADS_PER_BLOCK) as c_int
            }
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => kernel.shared_bytes as c_int,
            CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES => program.constant_bytes as c_int,
            CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES => kernel.local_bytes as c_int,
            CU_FUNC_ATTRIBUTE_NUM_REGS => REGISTERS_PER_THREAD,
            CU_FUNC_ATTRIBUTE_PTX_VERSION => program.sm as c_int,
            CU_FUNC_ATTRIBUTE_BINARY_VERSION => device::sm() as c_int,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                DEFAULT_SHARED_BYTES.saturating_sub(kernel.shared_bytes) as c_int
            }
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => -1,
            CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET => kernel.required_cluster.is_some().into(),
            CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH..=CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => {
                let axis = attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH;
                kernel.required_cluster.map_or(0, |size| size[axis as usize] as c_int)
            }
            CU_FUNC_ATTRIBUTE_MAX.. => return Err(CUDA_ERROR_INVALID_VALUE),
            _ => 0,
        })
    }

    /// Returns whether the function's attributes allow a block of this size.
    pub fn allows_block(&self, state: &State, threads: u32, dynamic_shared_bytes: usize) -> Result<bool> {
        let max_threads = self.attribute(state, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as u32;
        let max_shared_bytes = self.attribute(state, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)? as usize;
        Ok(threads <= max_threads && dynamic_shared_bytes <= max_shared_bytes)
    }

    /// Returns how many blocks of this size fit on one multiprocessor: none, if the function does not allow the size.
    pub fn occupancy(&self, state: &State, threads: u32, dynamic_shared_bytes: usize) -> Result<u32> {
        valid(threads > 0)?;
        if !self.allows_block(state, threads, dynamic_shared_bytes)? {
            return Ok(0);
        }
        Ok(device::blocks_per_multiprocessor(threads, self.kernel().shared_bytes + dynamic_shared_bytes))
    }

    /// Returns the most blocks that one of the function's clusters can have.
    pub fn max_cluster_blocks(&self, state: &State) -> Result<u32> {
        if device::sm() < 90 {
            return Ok(1);
        }
        let is_portable = self.attribute(state, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)? == 0;
        Ok(if is_portable { 8 } else { 16 })
    }

    /// Checks and returns the size of a launch's clusters, if either the launch or the function asks for clusters.
    pub fn cluster_size(&self, state: &State, requested: Option<[u32; 3]>) -> Result<Option<[u32; 3]>> {
        let required = [
            self.attribute(state, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)? as u32,
            self.attribute(state, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)? as u32,
            self.attribute(state, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)? as u32,
        ];
        let required = (required != [0; 3]).then_some(required);
        let Some(size) = requested.or(required) else { return Ok(None) };
        let fits = (1..=self.max_cluster_blocks(state)?).contains(&saturating_volume(size));
        require(fits && required.is_none_or(|required| required == size), CUDA_ERROR_INVALID_CLUSTER_SIZE)?;
        Ok(Some(size))
    }
}

/// Returns the product of three sizes that have not been checked, or `u32::MAX` if it overflows.
pub fn saturating_volume(size: [u32; 3]) -> u32 {
    size.into_iter().fold(1, u32::saturating_mul)
}

/// Returns the module that has a function.
pub fn cuFuncGetModule(module: Out<CUmodule>, function: FunctionId) -> Result {
    module.write(lock_state()?.functions.get(function)?.module)
}

/// Lends a function's name. As with NVIDIA's driver, the handle may not be a library's kernel.
pub fn cuFuncGetName(name: Out<*const c_char>, function: FunctionId) -> Result {
    name.write(lock_state()?.functions.get(function)?.kernel().name.as_ptr())
}

/// Lends the name of a library's kernel.
pub fn cuKernelGetName(name: Out<*const c_char>, kernel: FunctionId) -> Result {
    let state = lock_state()?;
    let kernel = state.kernels.get(kernel)?;
    let program = &state.libraries.get(kernel.library)?.code.program;
    name.write(program.kernels[kernel.index].name.as_ptr())
}

/// Returns the offset and size of a parameter. As with NVIDIA's driver, the handle may not be a library's kernel.
pub fn cuFuncGetParamInfo(function: FunctionId, index: usize, offset: Out<usize>, len_bytes: Out<usize>) -> Result {
    let state = lock_state()?;
    let param = state.functions.get(function)?.kernel().params.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    len_bytes.write_optional(param.len_bytes);
    offset.write(param.offset)
}

/// Returns an attribute of a function.
pub fn cuFuncGetAttribute(value: Out<c_int>, attribute: CUfunction_attribute, function: FunctionId) -> Result {
    let mut state = lock_state()?;
    let function = resolve_function(&mut state, function, ContextId::NULL)?;
    value.write(function.attribute(&state, attribute)?)
}

/// Sets an attribute of a function. For a library's kernel, it applies in the current context.
pub fn cuFuncSetAttribute(function: FunctionId, attribute: CUfunction_attribute, value: c_int) -> Result {
    let mut state = lock_state()?;
    let function = resolve_function(&mut state, function, ContextId::NULL)?;
    let kernel = function.kernel();
    let allowed = match attribute {
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => 0..=MAX_SHARED_BYTES as c_int - kernel.shared_bytes as c_int,
        CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => -1..=100,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH..=CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => {
            require(kernel.required_cluster.is_none(), CUDA_ERROR_NOT_PERMITTED)?;
            0..=16
        }
        CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => 0..=c_int::MAX,
        CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => 0..=2,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    valid(allowed.contains(&value))?;
    state.function_attributes.entry(function.id).or_default().insert(attribute, value);
    Ok(())
}

/// Only checks its arguments, as there is no cache to configure.
pub fn cuFuncSetCacheConfig(function: FunctionId, cache: CUfunc_cache) -> Result {
    resolve_function(&mut *lock_state()?, function, ContextId::NULL)?;
    valid(cache <= CU_FUNC_CACHE_PREFER_EQUAL)
}

/// Only checks its arguments, as there are no banks to configure.
pub fn cuFuncSetSharedMemConfig(function: FunctionId, banks: CUsharedconfig) -> Result {
    resolve_function(&mut *lock_state()?, function, ContextId::NULL)?;
    valid(banks <= CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE)
}
