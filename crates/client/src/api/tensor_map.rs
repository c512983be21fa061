//! Tensor maps. Programs edit them, so they get the driver's real bytes, which are remembered by their arguments.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, Tensor};

use crate::api::outputs::set_optional;
use crate::client::root::lock;
use crate::errors::Outcome;
use crate::hostmem::exposure;
use crate::process::current;
use crate::queue::{answers, forward};

/// Does the work of every `cuTensorMapEncode*`.
pub fn encode(tensor: Tensor) -> Outcome<CUtensorMap> {
    let context = current::context()?;
    let client = &mut lock()?;
    exposure::expose(client, context.session, tensor.address)?;
    let request = calls::EncodeTensorMap { tensor: Box::new(tensor.clone()) };
    let question = ("tensor map", context.device.model, tensor);
    Ok(answers::ask_once(client, question, context.target(), request)?.map.0)
}

/// Handles `cuTensorMapReplaceAddress`.
pub fn replace_address(map: &mut CUtensorMap, address: u64) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    exposure::expose(client, context.session, address)?;
    forward::cuTensorMapReplaceAddress(map, address).remember(client, context.target(), &context.device.model)
}

/// Handles `cuTensorMapSetAllocationClass`.
pub fn set_class(map: &mut CUtensorMap, wanted: u32, granted: Option<&mut u32>) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    let mut class = CU_TENSOR_MAP_ALLOC_CLASS_SMALL;
    let call = forward::cuTensorMapSetAllocationClass(map, wanted, &mut class);
    let outcome = call.remember(client, context.target(), &context.device.model);
    set_optional(granted, class);
    outcome
}
