//! Launches, and how many of their clusters fit on the device.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ClusterQuestion, EventId, Launch, LaunchAttribute, LaunchConfig, ParamForm};

use super::code::Function;
use super::handle::{Handle, HandleTable, StreamHandle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

/// A kernel's parameters in the driver's form, which points into the bytes that it was made from.
pub(super) struct KernelParams<'a> {
    /// One pointer for each parameter, or else the list of tags and values that describes one buffer.
    pointers: Vec<*mut c_void>,
    /// The size of the one buffer, to which `pointers` then points.
    buffer_len: Option<Box<usize>>,
    bytes: PhantomData<&'a [u8]>,
}

impl<'a> KernelParams<'a> {
    /// Refuses a list of parameters that is too short for the function. The driver checks the size of a buffer itself.
    pub fn new(function: &Function, form: ParamForm, bytes: &'a [u8]) -> CudaResult<KernelParams<'a>> {
        match form {
            ParamForm::List => {
                let mut pointers = Vec::with_capacity(function.params.len());
                for param in &function.params {
                    let param = bytes.get(param.range()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
                    pointers.push(param.as_ptr() as *mut c_void);
                }
                Ok(KernelParams { pointers, buffer_len: None, bytes: PhantomData })
            }
            ParamForm::Buffer => {
                let mut len = Box::new(bytes.len());
                let pointers = vec![
                    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as *mut c_void,
                    bytes.as_ptr() as *mut c_void,
                    CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as *mut c_void,
                    (&raw mut *len).cast(),
                    CU_LAUNCH_PARAM_END_AS_INT as *mut c_void,
                ];
                Ok(KernelParams { pointers, buffer_len: Some(len), bytes: PhantomData })
            }
        }
    }

    /// Returns the argument that the driver calls `kernelParams`.
    pub fn list(&mut self) -> *mut *mut c_void {
        if self.buffer_len.is_none() && !self.pointers.is_empty() { self.pointers.as_mut_ptr() } else { null_mut() }
    }

    /// Returns the argument that the driver calls `extra`.
    pub fn extra(&mut self) -> *mut *mut c_void {
        if self.buffer_len.is_some() { self.pointers.as_mut_ptr() } else { null_mut() }
    }
}

/// A launch's configuration in the driver's form, with the attributes to which it points.
struct RawConfig {
    config: CUlaunchConfig,
    _attributes: Vec<CUlaunchAttribute>,
}

impl RawConfig {
    fn new(stream: StreamHandle, wanted: &LaunchConfig, handles: &impl HandleTable) -> CudaResult<RawConfig> {
        let attributes = wanted.attributes.iter().map(|attribute| raw_attribute(*attribute, handles));
        let mut attributes = attributes.collect::<CudaResult<Vec<_>>>()?;
        let mut config =
            CUlaunchConfig { sharedMemBytes: wanted.shared_bytes, hStream: stream.0, ..Default::default() };
        [config.gridDimX, config.gridDimY, config.gridDimZ] = wanted.grid;
        [config.blockDimX, config.blockDimY, config.blockDimZ] = wanted.block;
        if !attributes.is_empty() {
            config.attrs = attributes.as_mut_ptr();
            config.numAttrs = attributes.len() as u32;
        }
        Ok(RawConfig { config, _attributes: attributes })
    }
}

/// Returns an attribute in the driver's form, with an event's handle in place of its id.
fn raw_attribute(mut attribute: LaunchAttribute, handles: &impl HandleTable) -> CudaResult<CUlaunchAttribute> {
    if let Some(event) = attribute.event_mut() {
        *event = handles.get_by_bits::<EventId>(*event)?.address() as u64;
    }
    let value = CUlaunchAttributeValue { pad: *attribute.value.0.pad() };
    Ok(CUlaunchAttribute { id: attribute.id, pad: [0; 4], value })
}

impl Driver {
    /// Puts a launch of `function` into a stream. `params` are the bytes of the kernel's parameters.
    pub(crate) fn launch(
        &self,
        stream: StreamHandle,
        function: &Function,
        launch: &Launch,
        params: &[u8],
        handles: &impl HandleTable,
    ) -> CudaResult {
        let mut params = KernelParams::new(function, launch.param_form, params)?;
        let list = params.list();
        let extra = params.extra();
        let function = function.handle.0;
        if !launch.config.attributes.is_empty() {
            let raw = RawConfig::new(stream, &launch.config, handles)?;
            // SAFETY: the handles are the driver's own, and `params` and `raw` outlive the call.
            return status(unsafe { (self.cuLaunchKernelEx)(&raw.config, function, list, extra) });
        }
        let LaunchConfig { grid: [x, y, z], block: [width, height, depth], shared_bytes, .. } = launch.config;
        // SAFETY: the handles are the driver's own, and `params` has this function's layout and outlives the call.
        let code = unsafe {
            (self.cuLaunchKernel)(function, x, y, z, width, height, depth, shared_bytes, stream.0, list, extra)
        };
        status(code)
    }

    /// Answers a question about the clusters of a launch.
    pub(crate) fn cluster_occupancy(
        &self,
        function: Handle<CUfunc_st>,
        config: &LaunchConfig,
        question: ClusterQuestion,
        handles: &impl HandleTable,
    ) -> CudaResult<i32> {
        let raw = RawConfig::new(StreamHandle::NULL, config, handles)?;
        let ask = match question {
            ClusterQuestion::ClusterSize => self.cuOccupancyMaxPotentialClusterSize,
            ClusterQuestion::ActiveClusters => self.cuOccupancyMaxActiveClusters,
        };
        // SAFETY: the handles are the driver's own, and `raw` outlives the call.
        output(|count| unsafe { ask(count, function.0, &raw.config) })
    }
}
