//! The export through which NCCL finds its network plugin: version 6 of that interface, which NCCL 2.13 to 2.32 know.
//!
//! NCCL keeps the listeners, connections and messages that it is given as opaque pointers, and uses each from one thread
//! at a time. A reference among the parameters stands for a pointer that NCCL makes valid.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;

use outboard_pool::peers::Rendezvous;

use crate::api::nccl_network::{self, Connection, Listener};
use crate::errors::warn_once;
use crate::queue::peers::{Message, PeerOutcome};
use crate::{nccl, status};

const NAME: &CStr = c"Outboard";
/// The bit that says that messages are in host memory.
const HOST_MEMORY: c_int = 1;
/// The speed that NCCL is told, in Mbit/s. A higher one would make it send larger messages with flags inside them.
const SPEED: c_int = 10_000;
const MAX_CONNECTIONS: c_int = 65_536;

const CONNECTING: &str = "NCCL cannot connect these ranks";
const PASSING: &str = "a connection of NCCL's between two servers has failed";

/// NCCL's result codes.
#[repr(C)]
#[derive(Clone, Copy)]
enum Status {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    RemoteError = 6,
}

/// What NCCL is told of a network device.
#[repr(C)]
struct Properties {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    memory_kinds: c_int,
    speed: c_int,
    port: c_int,
    latency: f32,
    max_connections: c_int,
    max_grouped_receives: c_int,
}

type Handle = [u8; Rendezvous::BYTES];
type Opaque = *mut c_void;
/// A place for a pointer to something that NCCL then owns.
type Out<T> = *mut Option<Box<T>>;

/// The plugin's functions, in NCCL's order.
#[repr(C)]
struct Plugin {
    name: &'static c_char,
    init: extern "C" fn(Opaque) -> Status,
    devices: unsafe extern "C" fn(*mut c_int) -> Status,
    properties: unsafe extern "C" fn(c_int, *mut Properties) -> Status,
    listen: unsafe extern "C" fn(c_int, *mut Handle, Out<Listener>) -> Status,
    connect: unsafe extern "C" fn(c_int, &Handle, Out<Connection>) -> Status,
    accept: unsafe extern "C" fn(&mut Listener, Out<Connection>) -> Status,
    register: unsafe extern "C" fn(&Connection, Opaque, c_int, c_int, *mut Opaque) -> Status,
    register_dma_buffer: Option<extern "C" fn()>,
    deregister: extern "C" fn(Opaque, Opaque) -> Status,
    send: unsafe extern "C" fn(&mut Connection, Opaque, c_int, c_int, Opaque, Out<Message>) -> Status,
    receive: unsafe extern "C" fn(&mut Connection, c_int, &Opaque, &c_int, Opaque, Opaque, Out<Message>) -> Status,
    flush: extern "C" fn() -> Status,
    test: unsafe extern "C" fn(*mut Message, *mut c_int, *mut c_int) -> Status,
    close_sender: extern "C" fn(Option<Box<Connection>>) -> Status,
    close_receiver: extern "C" fn(Option<Box<Connection>>) -> Status,
    close_listener: extern "C" fn(Option<Box<Listener>>) -> Status,
}

#[unsafe(export_name = "ncclNetPlugin_v6")]
static PLUGIN: Plugin = Plugin {
    // SAFETY: the string is static, and holds at least its final zero.
    name: unsafe { &*NAME.as_ptr() },
    init,
    devices,
    properties,
    listen,
    connect,
    accept,
    register,
    register_dma_buffer: None,
    deregister,
    send,
    receive,
    flush,
    test,
    close_sender: close_connection,
    close_receiver: close_connection,
    close_listener,
};

/// Runs one of the plugin's functions, so that no panic reaches NCCL. A failure is printed after `what`.
fn enter(what: &str, function: impl FnOnce() -> PeerOutcome) -> Status {
    let mut result = Status::InternalError;
    status::guard(|| {
        result = match function().inspect_err(|cause| warn_once(format_args!("{what}: {cause}"))) {
            Ok(()) => Status::Success,
            Err(_) if what == PASSING => Status::RemoteError,
            Err(_) => Status::SystemError,
        };
        Ok(())
    });
    result
}

/// Hands a value over to NCCL, or a null pointer for none.
///
/// # Safety
/// `out` must be valid for writing.
unsafe fn give<T>(out: Out<T>, value: Option<T>) {
    // SAFETY: the caller vouches for the pointer.
    unsafe { out.write(value.map(Box::new)) }
}

fn range_of(start: Opaque, len_bytes: c_int) -> Range<u64> {
    start as u64..start as u64 + len_bytes.max(0) as u64
}

extern "C" fn init(_logger: Opaque) -> Status {
    Status::Success
}

unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: NCCL gives a place for the result.
    unsafe { count.write(1) };
    Status::Success
}

unsafe extern "C" fn properties(_device: c_int, out: *mut Properties) -> Status {
    nccl::note_plugin_chosen();
    let properties = Properties {
        name: NAME.as_ptr(),
        pci_path: std::ptr::null(),
        guid: 0,
        memory_kinds: HOST_MEMORY,
        speed: SPEED,
        port: 0,
        latency: 0.0,
        max_connections: MAX_CONNECTIONS,
        max_grouped_receives: 1,
    };
    // SAFETY: NCCL gives a place for the result.
    unsafe { out.write(properties) };
    Status::Success
}

unsafe extern "C" fn listen(_device: c_int, handle: *mut Handle, out: Out<Listener>) -> Status {
    enter(CONNECTING, || {
        let (listener, rendezvous) = nccl_network::listen()?;
        // SAFETY: NCCL gives a place for each result.
        unsafe {
            handle.write(rendezvous.to_bytes());
            give(out, Some(listener));
        }
        Ok(())
    })
}

unsafe extern "C" fn connect(_device: c_int, handle: &Handle, out: Out<Connection>) -> Status {
    // SAFETY: NCCL gives a place for the result.
    enter(CONNECTING, || nccl_network::connect(handle).map(|connection| unsafe { give(out, Some(connection)) }))
}

unsafe extern "C" fn accept(listener: &mut Listener, out: Out<Connection>) -> Status {
    // SAFETY: NCCL gives a place for the result.
    enter(CONNECTING, || listener.accept().map(|connection| unsafe { give(out, connection) }))
}

unsafe extern "C" fn register(
    connection: &Connection,
    start: Opaque,
    len_bytes: c_int,
    _memory_kind: c_int,
    registration: *mut Opaque,
) -> Status {
    // SAFETY: NCCL gives a place for the result. It only hands that back.
    unsafe { registration.write(start) };
    enter(CONNECTING, || connection.register(range_of(start, len_bytes)))
}

/// A buffer stays without a mirror until its memory is freed, which comes next.
extern "C" fn deregister(_connection: Opaque, _registration: Opaque) -> Status {
    Status::Success
}

/// Messages are received in their order, so they need no tags.
unsafe extern "C" fn send(
    connection: &mut Connection,
    start: Opaque,
    len_bytes: c_int,
    _tag: c_int,
    _registration: Opaque,
    out: Out<Message>,
) -> Status {
    // SAFETY: NCCL gives a place for the result.
    enter(PASSING, || connection.pass(range_of(start, len_bytes)).map(|message| unsafe { give(out, Some(message)) }))
}

unsafe extern "C" fn receive(
    connection: &mut Connection,
    count: c_int,
    start: &Opaque,
    room_bytes: &c_int,
    _tags: Opaque,
    registrations: Opaque,
    out: Out<Message>,
) -> Status {
    if count != 1 {
        return enter(PASSING, || Err(format!("NCCL asks for {count} messages at once, and was offered one")));
    }
    // SAFETY: NCCL gives a place for the result.
    unsafe { send(connection, *start, *room_bytes, 0, registrations, out) }
}

/// NCCL flushes only what it has received into device memory, which the plugin does not offer.
extern "C" fn flush() -> Status {
    enter(PASSING, || Err("flushing device memory is not supported".into()))
}

unsafe extern "C" fn test(message: *mut Message, is_done: *mut c_int, len_bytes: *mut c_int) -> Status {
    enter(PASSING, || {
        // SAFETY: the message is one that `send` has handed over, which NCCL forgets once it is done. NCCL gives a place
        // for the first result, and a place or null for the second.
        unsafe {
            let passed_bytes = (*message).poll()?;
            is_done.write(passed_bytes.is_some().into());
            if let Some(passed_bytes) = passed_bytes {
                drop(Box::from_raw(message));
                if !len_bytes.is_null() {
                    len_bytes.write(passed_bytes as c_int);
                }
            }
        }
        Ok(())
    })
}

extern "C" fn close_connection(connection: Option<Box<Connection>>) -> Status {
    enter(PASSING, || {
        connection.into_iter().for_each(|connection| connection.close());
        Ok(())
    })
}

extern "C" fn close_listener(listener: Option<Box<Listener>>) -> Status {
    enter(CONNECTING, || {
        listener.into_iter().for_each(|listener| listener.close());
        Ok(())
    })
}
