//! What kernels ask of the device's runtime: launching kernels and graphs, and updating the nodes of graphs.
//!
//! What a kernel launches starts when that kernel has ended, which is as late as CUDA allows.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use outboard_abi::cuda::*;

use super::grid::Env;
use super::memory::Local;
use super::{Fault, Launch};
use crate::code::Function;
use crate::device::{MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_THREADS_PER_BLOCK};
use crate::lock;
use crate::program::{CODE_WINDOW, Runtime};
use crate::state::Handle;

/// The streams that kernels name for what is to run after all else.
const TAIL_STREAM: u64 = 3;
const GRAPH_TAIL_STREAM: u64 = 1 << 56;

pub enum Child {
    Kernel(Arc<Launch>),
    Graph(Handle),
}

#[derive(Default)]
pub struct Children {
    /// Launches whose parameters the kernel is still writing, by the address of those.
    prepared: HashMap<u64, Launch>,
    /// In order, each with whether it is a tail launch.
    pub launched: Vec<(Child, bool)>,
}

#[derive(Default)]
struct Update {
    /// By offset.
    params: BTreeMap<u64, u8>,
    grid: Option<[u32; 3]>,
    disabled: bool,
}

/// What kernels have changed of each node that they may update.
static UPDATES: Mutex<BTreeMap<Handle, Update>> = Mutex::new(BTreeMap::new());

/// Lets kernels update a node, and forgets what they have changed so far.
pub fn allow_updates(node: Handle) {
    lock(&UPDATES).insert(node, Update::default());
}

/// A launch as kernels have left it. `None` if they have disabled it.
pub fn updated(launch: &Arc<Launch>) -> Option<Arc<Launch>> {
    let Some(node) = launch.updatable else { return Some(launch.clone()) };
    let (updates, mut launch) = (lock(&UPDATES), Launch::clone(launch));
    let update = updates.get(&node).filter(|update| !update.disabled)?;
    launch.grid = update.grid.unwrap_or(launch.grid);
    for (offset, &byte) in &update.params {
        let (Some(word), shift) = (launch.params.get_mut((offset / 8) as usize), offset % 8 * 8) else { break };
        *word = *word & !(0xff << shift) | u64::from(byte) << shift;
    }
    Some(Arc::new(launch))
}

/// A real card would give the thread an error, which it seldom looks at.
fn refused(what: &str) -> Fault {
    Fault(CUDA_ERROR_LAUNCH_FAILED, format!("the device's runtime was given {what}"))
}

fn sizes([low, high]: [u64; 2], most: [u32; 3]) -> Result<[u32; 3], Fault> {
    let sizes = [low as u32, (low >> 32) as u32, high as u32];
    let valid = sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
    valid.then_some(sizes).ok_or_else(|| refused("bad dimensions"))
}

fn update(node: u64, change: impl FnOnce(&mut Update)) -> Result<(), Fault> {
    lock(&UPDATES).get_mut(&(node as Handle)).map(change).ok_or_else(|| refused("a node that kernels may not update"))
}

fn prepare(env: &Env, [[address, _], grid, block, [shared_bytes, _]]: [[u64; 2]; 4]) -> Result<u64, Fault> {
    let instance = env.launch.function.instance.clone();
    let is_it =
        |kernel: &crate::program::Kernel| CODE_WINDOW + kernel.function as u64 == address && kernel.obstacle.is_none();
    let index = env.program.kernels.iter().position(is_it).ok_or_else(|| refused("no kernel that can be run"))?;
    let (grid, block, dynamic_shared_bytes) =
        (sizes(grid, MAX_GRID)?, sizes(block, MAX_BLOCK)?, shared_bytes as u32 as usize);
    if block.iter().product::<u32>() > MAX_THREADS_PER_BLOCK || dynamic_shared_bytes > MAX_SHARED_BYTES {
        return Err(refused("too large a block"));
    }
    let params = vec![0; env.program.kernels[index].param_bytes().div_ceil(8)];
    let buffer = lock(&instance.context.heap).as_mut().and_then(|heap| heap.allocate(8 * params.len() as u64));
    let buffer = buffer.ok_or_else(|| refused("more launches than the heap has room for"))?;
    let function = Arc::new(Function {
        handle: 0,
        module: 0,
        library_kernel: None,
        instance,
        index,
        constants: Default::default(),
    });
    let launch = Launch::plain(function, grid, block, dynamic_shared_bytes, params);
    env.children().prepared.insert(buffer, launch);
    Ok(buffer)
}

/// Makes one thread's call, and gives its result. Each argument is its first two words.
pub fn call(env: &mut Env, local: &mut Local, which: Runtime, arguments: [[u64; 2]; 4]) -> Result<u64, Fault> {
    let [first, second, third, fourth] = arguments.map(|words| words[0]);
    match which {
        Runtime::PrepareLaunch => return prepare(env, arguments),
        Runtime::Launch => {
            let mut launch = env.children().prepared.remove(&first).ok_or_else(|| refused("a stray buffer"))?;
            for (word, address) in launch.params.iter_mut().zip((first..).step_by(8)) {
                *word = env.memory.read(local, address, 8)?;
            }
            lock(&launch.function.instance.context.heap).as_mut().map(|heap| heap.free(first));
            env.children().launched.push((Child::Kernel(Arc::new(launch)), second == TAIL_STREAM));
        }
        Runtime::LaunchGraph => {
            env.children().launched.push((Child::Graph(first as Handle), second == GRAPH_TAIL_STREAM))
        }
        Runtime::SetParam => {
            let read = |index: u64| {
                Ok((second.saturating_add(index), env.memory.read(local, third.wrapping_add(index), 1)? as u8))
            };
            let bytes = (0..fourth.min(32 << 10)).map(read).collect::<Result<Vec<_>, Fault>>()?;
            update(first, |node| node.params.extend(bytes))?;
        }
        Runtime::SetEnabled => update(first, |node| node.disabled = second as u8 == 0)?,
        Runtime::SetGrid => {
            sizes(arguments[1], MAX_GRID).and_then(|grid| update(first, |node| node.grid = Some(grid)))?
        }
        // Every error is a fault here, so a thread that still runs has had none.
        Runtime::LastError => {}
    }
    Ok(0)
}
