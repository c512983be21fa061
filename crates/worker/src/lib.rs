//! Runs one client's calls on a driver. One thread, the dispatcher, makes every call and never waits on the GPU.

#![allow(non_upper_case_globals)]

/// Makes a driver call, giving `Result<(), CUresult>`. This is the worker's fence round the driver.
///
/// Every pointer given must be to storage that outlives the call and is as long as the call takes it to be, and every
/// handle must come from the session's table. No address from the client is passed as a host pointer unless
/// `Host::check` has found it in the session's own mappings.
macro_rules! cu {
    ($driver:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        // SAFETY: see above; the function is the one that `cuda.h` declares under this name.
        match unsafe { ($driver.$name)($($arg),*) } {
            outboard_abi::cuda::CUDA_SUCCESS => Ok(()),
            error => Err::<(), outboard_abi::cuda::CUresult>(error),
        }
    }};
}

/// As `cu!`, for a call whose first argument is its output, which is returned.
macro_rules! made {
    ($driver:expr, $name:ident(_ $(, $arg:expr)* $(,)?)) => {{
        let mut out = Default::default();
        cu!($driver, $name(&raw mut out $(, $arg)*)).map(|()| out)
    }};
}

mod callback;
mod code;
mod context;
mod copy;
mod credit;
mod dispatcher;
mod driver;
mod dry_run;
mod execute;
mod flag;
mod forward;
mod gate;
mod graph;
mod greeting;
mod handles;
mod host;
mod host_nodes;
mod id;
mod intake;
mod jit;
mod launch;
mod linked;
mod linker;
mod memory;
mod node;
mod outbox;
mod output;
mod process;
mod progress;
mod queues;
mod resources;
mod shared_event;
mod sharing;
mod shelter;
mod staging;
mod stream;
mod supervisor;
mod swap;
mod tensor_map;
mod texture;
mod worker;

pub use driver::{Driver, LoadError, load_nvidia_library};
use gate::post_terms;
pub use process::{ServerConventions, check, main};
use shelter::post_spill_file;
use supervisor::{Grant, GrantedDevice, IpcKey, Parcel, Supervisor};

/// Serves one client until it leaves. `cuInit` has been called. An error is one line for the server's log.
///
/// Takes over descriptors 1 and 2, where the driver prints for kernels. The process must end afterwards: that is what
/// frees the GPU, whatever is still running on it.
fn serve(
    driver: &'static Driver,
    link: outboard_link::Link,
    grant: Grant,
    supervisor: Box<dyn Supervisor>,
) -> Result<(), String> {
    let outboard_link::Link { writer, reader, handle, shared_file } = link;
    let worker = worker::Worker::new(driver, writer, shared_file, grant, supervisor);
    let worker = worker.map_err(|error| format!("cannot set up the worker: {error}"))?;
    callback::wake_through(handle.clone());
    // The driver may still be using its buffers, so it is never dropped.
    let dispatcher = Box::leak(Box::new(dispatcher::Dispatcher::new(worker, handle)));
    dispatcher.run(reader).map_err(|error| error.to_string())
}
