//! Makes the calls that have an opcode in the table of calls. Each argument type here checks what the client sent,
//! and turns it into what the driver takes.

use std::marker::PhantomData;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_abi::flat::Flat;
use outboard_abi::table::Opcode;
use outboard_protocol::calls::{
    ArrayId, ContextId, EventId, FunctionId, GraphExecId, GraphId, GreenContextId, LaunchAttribute, MipmapId, NodeId,
    ObjectId, SurfaceRefId, TextureRefId, UserObjectId,
};
use zerocopy::IntoBytes;

use crate::id::Id;
use crate::worker::{Outcome, Worker};

struct Arguments<'a> {
    worker: &'a mut Worker,
    stream: CUstream,
    bytes: &'a [u8],
    /// The last handle among the arguments.
    last: Id,
}

impl Arguments<'_> {
    fn plain<T: Flat>(&mut self) -> Outcome<T> {
        let bytes = self.bytes.split_off(..size_of::<T>()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        T::read_from_bytes(bytes).map_err(|_| CUDA_ERROR_INVALID_VALUE)
    }
}

trait Argument: Sized {
    type Raw;
    fn take(from: &mut Arguments<'_>) -> Outcome<Self>;
    fn raw(&mut self) -> Self::Raw;
    /// After the call has succeeded.
    fn finish(self, _: &mut Arguments<'_>) {}
}

/// Defines an argument that holds one value, which `$take` makes and the driver is given as it is.
macro_rules! by_value {
    ($($name:ident: $raw:ty = $take:expr;)*) => {$(
        struct $name($raw);
        impl Argument for $name {
            type Raw = $raw;
            fn take(from: &mut Arguments<'_>) -> Outcome<Self> {
                let take: fn(&mut Arguments<'_>) -> Outcome<$raw> = $take;
                take(from).map($name)
            }
            fn raw(&mut self) -> $raw {
                self.0
            }
        }
    )*};
}

by_value! {
    Stream: CUstream = |from| Ok(from.stream);
    Device: CUdevice = |from| from.plain().and_then(|device| from.worker.ordinal(device));
    DeviceAddress: *mut std::ffi::c_void = |from| from.plain::<u64>().map(|address| address as _);
    NoCallback: CUoccupancyB2DSize = |_| Ok(None);
    One: u32 = |_| Ok(1);
    Attribute: CUlaunchAttributeID = |from| match from.plain()? {
        id if LaunchAttribute::names_event(id) => Err(CUDA_ERROR_INVALID_VALUE),
        id => Ok(id),
    };
}

impl<T: Flat> Argument for T {
    type Raw = T;
    fn take(from: &mut Arguments<'_>) -> Outcome<T> {
        from.plain()
    }
    fn raw(&mut self) -> T {
        *self
    }
}

struct In<T>(T);
impl<T: Flat> Argument for In<T> {
    type Raw = *const T::C;
    fn take(from: &mut Arguments<'_>) -> Outcome<Self> {
        from.plain().map(In)
    }
    fn raw(&mut self) -> *const T::C {
        self.0.as_c_ptr()
    }
}

/// An output, which with `READ` is an input too. Aligned for the most demanding one, a tensor map.
#[repr(C, align(128))]
struct Written<T, const READ: bool>(T);
type Out<T> = Written<T, false>;
type InOut<T> = Written<T, true>;
impl<T: Flat, const READ: bool> Argument for Written<T, READ> {
    type Raw = *mut T::C;
    fn take(from: &mut Arguments<'_>) -> Outcome<Self> {
        if READ { from.plain().map(Written) } else { Ok(Written(T::new_zeroed())) }
    }
    fn raw(&mut self) -> *mut T::C {
        self.0.as_c_mut_ptr()
    }
    fn finish(self, to: &mut Arguments<'_>) {
        to.worker.answer.extend_from_slice(self.0.as_bytes());
    }
}

/// Four channels, which the driver reads or writes.
struct Colour([f32; 4]);
impl Argument for Colour {
    type Raw = *mut f32;
    fn take(from: &mut Arguments<'_>) -> Outcome<Self> {
        from.plain().map(Colour)
    }
    fn raw(&mut self) -> *mut f32 {
        self.0.as_mut_ptr()
    }
    fn finish(self, to: &mut Arguments<'_>) {
        to.worker.answer.extend_from_slice(self.0.as_bytes());
    }
}

/// An existing object, which with `GONE` the call destroys.
struct Known<O: ObjectId, const GONE: bool>(Id, *mut O::Target);
type Handle<O> = Known<O, false>;
type Gone<O> = Known<O, true>;
impl<O: ObjectId, const GONE: bool> Argument for Known<O, GONE> {
    type Raw = *mut O::Target;
    fn take(from: &mut Arguments<'_>) -> Outcome<Self> {
        from.last = Id(from.plain()?);
        Ok(Known(from.last, from.worker.handles.get::<O>(from.last)?))
    }
    fn raw(&mut self) -> Self::Raw {
        self.1
    }
    fn finish(self, to: &mut Arguments<'_>) {
        if GONE {
            to.worker.handles.remove(self.0);
        }
    }
}

/// A new object of the current context, under the id that the client chose.
struct New<O: ObjectId>(Id, *mut O::Target);
impl<O: ObjectId> Argument for New<O> {
    type Raw = *mut *mut O::Target;
    fn take(from: &mut Arguments<'_>) -> Outcome<Self> {
        let id = Id(from.plain()?);
        from.worker.handles.vacant(O::KIND, id).map(|()| New(id, std::ptr::null_mut()))
    }
    fn raw(&mut self) -> Self::Raw {
        &raw mut self.1
    }
    fn finish(self, to: &mut Arguments<'_>) {
        to.worker.handles.insert(self.0, self.1 as usize, [to.worker.current, Id::NONE]);
    }
}

/// An object that the driver names, which with `PART` lives as long as the call's last handle.
struct Found<O: ObjectId, const PART: bool>(*mut O::Target, PhantomData<O>);
type Made<O> = Found<O, false>;
type Part<O> = Found<O, true>;
impl<O: ObjectId, const PART: bool> Argument for Found<O, PART> {
    type Raw = *mut *mut O::Target;
    fn take(from: &mut Arguments<'_>) -> Outcome<Self> {
        if !PART {
            from.worker.handles.check_room()?;
        }
        Ok(Found(std::ptr::null_mut(), PhantomData))
    }
    fn raw(&mut self) -> Self::Raw {
        &raw mut self.0
    }
    fn finish(self, to: &mut Arguments<'_>) {
        let id = to.worker.handles.found::<O>(self.0, if PART { to.last } else { Id::NONE });
        to.worker.answer.extend_from_slice(id.0.as_bytes());
    }
}

/// The worker's own functions for the lines of the table that say `Wrapped`. Each takes what the driver's would.
#[allow(non_snake_case)]
mod wrapped {
    use super::*;

    /// A limit may make the driver take device memory.
    pub fn cuCtxSetLimit(worker: &mut Worker, limit: CUlimit, value: usize) -> Outcome {
        worker.set_limit(limit, value)
    }
}

/// Makes a call in the way that its line of the table says.
macro_rules! call {
    (Direct, $worker:expr, $name:ident($($arg:expr),*)) => {
        cu!($worker.driver, $name($($arg),*))
    };
    (Wrapped, $worker:expr, $name:ident($($arg:expr),*)) => {
        wrapped::$name($worker, $($arg),*)
    };
}

macro_rules! dispatch {
    ($($cost:ident $name:ident $(= $dispatch:ident $opcode:literal($($arg:ident: $ty:ty),*))? $(=> $handler:path)?;)*) => {
        fn dispatch(opcode: Opcode, arguments: &mut Arguments<'_>) -> Outcome {
            match opcode {
                $($(Opcode::$name => {
                    $(let mut $arg = <$ty>::take(arguments)?;)*
                    call!($dispatch, arguments.worker, $name($($arg.raw()),*))?;
                    $($arg.finish(arguments);)*
                    Ok(())
                })?)*
            }
        }
    };
}
outboard_abi::for_each_call!(dispatch);

impl Worker {
    pub fn forward(&mut self, opcode: Opcode, stream: CUstream, bytes: &[u8]) -> Outcome {
        dispatch(opcode, &mut Arguments { worker: self, stream, bytes, last: Id::NONE })
    }
}
