//! Graphs that kernels launch, and nodes that they update. Kernels are given these handles, so the program gets the
//! driver's own values.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, Ordering::*};

use parking_lot::Mutex;

use crate::flatten;
use crate::prelude::*;

const UPDATABLE: CUlaunchAttributeID = CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE;

/// Our ids of instances that kernels can launch, by the handles that the program has.
static INSTANCES: Mutex<BTreeMap<u64, Id>> = Mutex::new(BTreeMap::new());
static ANY_INSTANCES: AtomicBool = AtomicBool::new(false);

/// Every argument that is an instance passes through here.
pub fn id_of(handle: u64) -> Id {
    ANY_INSTANCES.load(Acquire).then(|| INSTANCES.lock().get(&handle).copied()).flatten().unwrap_or(Id(handle))
}

/// The handle for the program, of an instance that kernels can launch.
pub(super) fn handle_of(client: &mut Client, target: Target, exec: Id) -> Outcome<Id> {
    let handle = client.ask(target, calls::GetDeviceHandle { exec: exec.typed()? })?.handle;
    if *INSTANCES.lock().entry(handle).or_insert(exec) != exec {
        return refuse("a graph for launch from the device with the same handle as another server's");
    }
    ANY_INSTANCES.store(true, Release);
    Ok(Id(handle))
}

pub(super) fn forget(exec: Id) {
    INSTANCES.lock().retain(|_, id| *id != exec);
}

/// Writes a node's handle for kernels into the program's `value`, if that asks for one.
fn hand_out(node: impl FnOnce() -> Outcome<Id>, value: Items<CUlaunchAttributeValue>) -> Outcome {
    let mut found = flat::CUlaunchAttributeValue::default();
    if flatten::attribute_value(UPDATABLE, value)?.deviceUpdatableKernelNode().deviceUpdatable == 0 {
        return Ok(());
    }
    remote::cuGraphKernelNodeGetAttribute(node()?, UPDATABLE, &mut found).relay()?;
    let offset = offset_of!(CUlaunchAttributeValue, deviceUpdatableKernelNode.devNode);
    Items::at(value.address() + offset as u64).set(0, found.deviceUpdatableKernelNode().devNode)
}

pub fn set_attribute(node: Id, which: CUlaunchAttributeID, value: Items<CUlaunchAttributeValue>) -> Outcome {
    remote::cuGraphKernelNodeSetAttribute(node, which, &flatten::attribute_value(which, value)?).relay()?;
    if which == UPDATABLE { hand_out(|| Ok(node), value) } else { Ok(()) }
}

/// The node of the launch that a stream has just captured.
fn last_node(stream: Id) -> Outcome<Id> {
    let mut client = lock()?;
    let lane = client.lane(stream)?;
    let edges = client.ask(lane.target(), calls::GetCapturePoint)?.dependencies;
    edges.nodes.last().copied().map(Id::of).ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// For a launch that has succeeded.
pub fn after_launch(config: &CUlaunchConfig) -> Outcome {
    for index in 0..config.numAttrs as usize {
        if let (UPDATABLE, value) = flatten::attribute_at(config, index)? {
            hand_out(|| last_node(Id(config.hStream as u64)), value)?;
        }
    }
    Ok(())
}
