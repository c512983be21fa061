//! CUDA's device runtime, through which kernels launch kernels and graphs, and update the nodes of graphs.
//!
//! What a kernel launches starts when that kernel has ended, which is as late as CUDA allows.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};

use outboard_abi::cuda::*;
use zerocopy::IntoBytes;

use super::builtin::Arguments;
use super::env::Env;
use super::{Fault, Launch};
use crate::code::Function;
use crate::device::{MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_THREADS_PER_BLOCK, is_within};
use crate::handle::{DeviceNodeId, ExecId, FunctionId, Id, ModuleId};
use crate::lock;
use crate::program::{CODE_WINDOW, Kernel, RuntimeCall};

/// The handle `cudaStreamTailLaunch`.
const TAIL_STREAM: u64 = 3;
/// The handle `cudaStreamGraphTailLaunch`.
const GRAPH_TAIL_STREAM: u64 = 1 << 56;

/// What a kernel can launch.
pub enum ChildWork {
    /// Another kernel of the same module.
    Kernel(Arc<Launch>),
    /// An executable graph.
    Graph(ExecId),
}

/// A launch that a kernel has made.
pub struct ChildLaunch {
    /// What is launched.
    pub work: ChildWork,
    /// Whether it is a tail launch. A kernel then follows its parent's other children, and a graph follows the whole
    /// graph that its parent is part of.
    pub is_tail: bool,
}

/// The launches of one running kernel.
#[derive(Default)]
pub struct Children {
    /// The launches whose arguments the kernel is still writing, by the address of the buffer for those.
    prepared: HashMap<u64, Launch>,
    /// The launches that the kernel has made, in order.
    pub launched: Vec<ChildLaunch>,
}

/// What kernels have changed of a kernel node.
#[derive(Default)]
struct NodeUpdate {
    /// The changed bytes of the arguments, by offset.
    argument_bytes: BTreeMap<u64, u8>,
    grid: Option<[u32; 3]>,
    is_disabled: bool,
}

/// The changes to each node that kernels may update.
static UPDATES: Mutex<BTreeMap<DeviceNodeId, NodeUpdate>> = Mutex::new(BTreeMap::new());

/// Lets kernels update a node, and forgets what they have changed so far.
pub fn allow_updates(node: DeviceNodeId) {
    lock(&UPDATES).insert(node, NodeUpdate::default());
}

/// Returns a launch with the changes that kernels have made to it, or nothing if they have disabled it.
pub fn with_updates(launch: &Arc<Launch>) -> Option<Arc<Launch>> {
    let Some(node) = launch.device_node else { return Some(launch.clone()) };
    let updates = lock(&UPDATES);
    let update = updates.get(&node).filter(|update| !update.is_disabled)?;
    let mut launch = Launch::clone(launch);
    launch.grid = update.grid.unwrap_or(launch.grid);
    let arguments = launch.arguments.as_mut_bytes();
    for (&offset, &byte) in update.argument_bytes.range(..arguments.len() as u64) {
        arguments[offset as usize] = byte;
    }
    Some(Arc::new(launch))
}

/// Makes a fault of a bad argument. A real GPU would return an error to the thread, which seldom looks at it.
fn bad_argument(what: &str) -> Fault {
    Fault::new(CUDA_ERROR_LAUNCH_FAILED, format!("the device's runtime was given {what}"))
}

/// Reads and checks an argument that is a `dim3`.
fn read_dim3([low, high]: [u64; 2], limit: [u32; 3]) -> Result<[u32; 3], Fault> {
    let size = [low as u32, (low >> 32) as u32, high as u32];
    if is_within(size, limit) { Ok(size) } else { Err(bad_argument("bad dimensions")) }
}

fn update_node(handle: u64, change: impl FnOnce(&mut NodeUpdate)) -> Result<(), Fault> {
    let mut updates = lock(&UPDATES);
    let update = updates.get_mut(&handle.into()).ok_or_else(|| bad_argument("a node that kernels may not update"))?;
    change(update);
    Ok(())
}

/// Checks a launch, and returns the address of a buffer into which the thread writes the arguments.
fn prepare_launch(env: &Env, [[pointer, _], grid, block, [shared_bytes, _]]: Arguments) -> Result<u64, Fault> {
    let is_target = |kernel: &Kernel| CODE_WINDOW + kernel.function as u64 == pointer && kernel.unsupported.is_none();
    let index =
        env.program.kernels.iter().position(is_target).ok_or_else(|| bad_argument("no kernel that can be run"))?;
    let grid = read_dim3(grid, MAX_GRID)?;
    let block = read_dim3(block, MAX_BLOCK)?;
    let dynamic_shared_bytes = shared_bytes as u32 as usize;
    if block.iter().product::<u32>() > MAX_THREADS_PER_BLOCK || dynamic_shared_bytes > MAX_SHARED_BYTES {
        return Err(bad_argument("too large a block"));
    }
    let instance = env.launch.function.instance.clone();
    let arguments = vec![0; env.program.kernels[index].param_bytes().div_ceil(8)];
    let buffer = match lock(&instance.context.heap).as_mut() {
        Some(heap) => heap.allocate(8 * arguments.len() as u64),
        None => None,
    };
    let buffer = buffer.ok_or_else(|| bad_argument("more launches than the heap has room for"))?;
    let function = Function {
        id: FunctionId::NULL,
        module: ModuleId::NULL,
        library_kernel: None,
        instance,
        index,
        constants: OnceLock::new(),
    };
    let launch = Launch::new(Arc::new(function), grid, block, dynamic_shared_bytes, arguments);
    lock(&env.grid.children).prepared.insert(buffer, launch);
    Ok(buffer)
}

/// Makes the launch that a buffer was prepared for, with the arguments that the buffer now holds.
fn launch_prepared(env: &mut Env, local: &mut [u64], buffer: u64, stream: u64) -> Result<(), Fault> {
    let mut children = lock(&env.grid.children);
    let mut launch = children.prepared.remove(&buffer).ok_or_else(|| bad_argument("a stray buffer"))?;
    for (word, address) in launch.arguments.iter_mut().zip((buffer..).step_by(8)) {
        *word = env.memory.read(local, address, 8)?;
    }
    if let Some(heap) = lock(&launch.function.instance.context.heap).as_mut() {
        heap.free(buffer);
    }
    children.launched.push(ChildLaunch { work: ChildWork::Kernel(Arc::new(launch)), is_tail: stream == TAIL_STREAM });
    Ok(())
}

/// Makes one thread's call of the runtime, and returns its result.
pub fn call(env: &mut Env, local: &mut [u64], which: RuntimeCall, arguments: Arguments) -> Result<u64, Fault> {
    let words = arguments.map(|words| words[0]);
    match which {
        RuntimeCall::PrepareLaunch => return prepare_launch(env, arguments),
        RuntimeCall::Launch => {
            let [buffer, stream, ..] = words;
            launch_prepared(env, local, buffer, stream)?;
        }
        RuntimeCall::LaunchGraph => {
            let [exec, stream, ..] = words;
            let child = ChildLaunch { work: ChildWork::Graph(exec.into()), is_tail: stream == GRAPH_TAIL_STREAM };
            lock(&env.grid.children).launched.push(child);
        }
        RuntimeCall::SetParam => {
            let [node, offset, source, len_bytes] = words;
            let mut bytes = Vec::new();
            for index in 0..len_bytes.min(outboard_abi::params::MAX_BYTES as u64) {
                let byte = env.memory.read(local, source.wrapping_add(index), 1)? as u8;
                bytes.push((offset.saturating_add(index), byte));
            }
            update_node(node, |update| update.argument_bytes.extend(bytes))?;
        }
        RuntimeCall::SetEnabled => {
            let [node, is_enabled, ..] = words;
            update_node(node, |update| update.is_disabled = is_enabled as u8 == 0)?;
        }
        RuntimeCall::SetGrid => {
            let [[node, _], grid, ..] = arguments;
            let grid = read_dim3(grid, MAX_GRID)?;
            update_node(node, |update| update.grid = Some(grid))?;
        }
        // Every error is a fault here, so a thread that still runs has had none.
        RuntimeCall::LastError => {}
    }
    Ok(CUDA_SUCCESS.into())
}
