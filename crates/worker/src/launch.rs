//! Launches, and how many of their clusters fit on the device.

use std::ffi::c_void;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    ClusterLimit, ClusterOccupancy, ClusterQuestion, EventId, FunctionId, Launch, LaunchAttribute, LaunchConfig,
    ParamForm,
};

use crate::id::Id;
use crate::worker::{Outcome, Worker};

/// A kernel's parameters in the driver's form. It points into the bytes that it was made from, and into itself.
pub struct Params {
    pointers: Vec<*mut c_void>,
    packed_bytes: Option<Box<usize>>,
}

impl Params {
    /// `kernelParams` and `extra`.
    pub fn raw(&mut self) -> (*mut *mut c_void, *mut *mut c_void) {
        match (&self.packed_bytes, self.pointers.is_empty()) {
            (Some(_), _) => (std::ptr::null_mut(), self.pointers.as_mut_ptr()),
            (None, false) => (self.pointers.as_mut_ptr(), std::ptr::null_mut()),
            (None, true) => Default::default(),
        }
    }
}

impl Worker {
    pub fn params(&self, launch: &Launch, bytes: &[u8]) -> Outcome<Params> {
        if launch.param_form == ParamForm::Buffer {
            let mut len = Box::new(bytes.len());
            let (buffer, size) =
                (CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize);
            let list =
                [buffer, bytes.as_ptr() as usize, size, (&raw mut *len) as usize, CU_LAUNCH_PARAM_END_AS_INT as usize];
            return Ok(Params { pointers: list.map(|word| word as _).into(), packed_bytes: Some(len) });
        }
        let layout = self.programs.layouts.get(&Id::of(launch.function)).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let mut pointers = Vec::with_capacity(layout.len());
        for param in layout {
            let param = bytes.get(param.range()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
            pointers.push(param.as_ptr() as _);
        }
        Ok(Params { pointers, packed_bytes: None })
    }

    /// Calls `with` on a launch's configuration in the driver's form.
    fn configured<T>(
        &self,
        stream: CUstream,
        launch: &LaunchConfig,
        with: impl FnOnce(&CUlaunchConfig) -> Outcome<T>,
    ) -> Outcome<T> {
        let attribute = |mut attribute: LaunchAttribute| {
            if let Some(event) = attribute.event_mut() {
                *event = self.handles.get::<EventId>(Id(*event))? as u64;
            }
            let (id, value) = (attribute.id, CUlaunchAttributeValue { pad: *attribute.value.0.pad() });
            Ok(CUlaunchAttribute { id, pad: [0; 4], value })
        };
        let mut attributes = launch.attributes.iter().copied().map(attribute).collect::<Outcome<Vec<_>>>()?;
        let mut config = CUlaunchConfig { sharedMemBytes: launch.shared_bytes, hStream: stream, ..Default::default() };
        [config.gridDimX, config.gridDimY, config.gridDimZ] = launch.grid;
        [config.blockDimX, config.blockDimY, config.blockDimZ] = launch.block;
        if !attributes.is_empty() {
            (config.attrs, config.numAttrs) = (attributes.as_mut_ptr(), attributes.len() as u32);
        }
        with(&config)
    }

    pub fn launch(&mut self, stream: CUstream, launch: &Launch, bytes: &[u8]) -> Outcome {
        self.pay_for_stacks(Id::of(launch.function))?;
        self.issue_launch(stream, launch, bytes)
    }

    pub fn issue_launch(&self, stream: CUstream, launch: &Launch, bytes: &[u8]) -> Outcome {
        let function = self.handles.get::<FunctionId>(Id::of(launch.function))?;
        let mut params = self.params(launch, bytes)?;
        let launch = &launch.config;
        let (list, extra) = params.raw();
        if launch.attributes.is_empty() {
            let ([x, y, z], [width, height, depth], shared) = (launch.grid, launch.block, launch.shared_bytes);
            return cu!(
                self.driver,
                cuLaunchKernel(function, x, y, z, width, height, depth, shared, stream, list, extra)
            );
        }
        self.configured(stream, launch, |config| cu!(self.driver, cuLaunchKernelEx(config, function, list, extra)))
    }

    pub fn cluster_occupancy(&mut self, request: &ClusterOccupancy) -> Outcome {
        let (driver, function) = (self.driver, self.handles.get::<FunctionId>(Id::of(request.function))?);
        let count: i32 = self.configured(std::ptr::null_mut(), &request.config, |config| match request.question {
            ClusterQuestion::ClusterSize => made!(driver, cuOccupancyMaxPotentialClusterSize(_, function, config)),
            ClusterQuestion::ActiveClusters => made!(driver, cuOccupancyMaxActiveClusters(_, function, config)),
        })?;
        self.answer::<ClusterOccupancy>(ClusterLimit { most: count })
    }
}
