//! Makes the calls that have an opcode in the table of calls, `outboard_abi::table`.
//!
//! Each argument in a line of the table has one of the types of this file. The type reads the argument from the call's
//! payload, checks it, and gives the driver a plain value, a handle of its own, or a pointer to the argument's storage.

use std::ffi::c_void;
use std::ptr::null_mut;

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use outboard_abi::table::Opcode;
use outboard_protocol::calls::{
    AnyId, ArrayId, ContextId, EventId, FunctionId, GraphExecId, GraphId, GreenContextId, LaunchAttribute, MipmapId,
    NodeId, ObjectId, SurfaceRefId, TextureRefId, UserObjectId,
};
use zerocopy::IntoBytes;

use super::handle::{self, HandleTable, StreamHandle};
use super::result::{CudaResult, status};
use super::table::Driver;

/// What a forwarded call needs of its session.
#[allow(non_snake_case)]
pub trait ForwardingSession {
    /// Returns the handles of the session's objects.
    fn handles(&self) -> &impl HandleTable;

    /// Returns the driver's number for a device of the session.
    fn ordinal(&self, device: u32) -> CudaResult<CUdevice>;

    /// Checks that the session may have one more object.
    fn check_room(&mut self) -> CudaResult;

    /// Checks that the session may have one more object, under an id that the client chose.
    fn check_vacant<O: ObjectId>(&mut self, id: O) -> CudaResult;

    /// Records a new object of the current context.
    fn insert<O: ObjectId>(&mut self, id: O, handle: handle::Handle<O::Target>);

    /// Returns the id of an object that the driver has named, or `None` for a null handle. A new one dies with `owner`.
    fn identify<O: ObjectId>(&mut self, handle: handle::Handle<O::Target>, owner: Option<AnyId>) -> Option<O>;

    /// Forgets an object that the call has destroyed.
    fn remove<O: ObjectId>(&mut self, id: O);

    // Each line of the table that says `Wrapped` has a method here, with the name and arguments of the driver's.

    /// Sets a limit, which may make the driver take device memory.
    fn cuCtxSetLimit(&mut self, limit: CUlimit, value: usize) -> CudaResult;
}

/// A forwarded call while it is being made.
struct Forwarding<'a, S> {
    session: &'a mut S,
    stream: StreamHandle,
    /// The part of the payload that no argument has read yet.
    inputs: &'a [u8],
    outputs: &'a mut Vec<u8>,
    /// The last existing object among the arguments.
    last_object: Option<AnyId>,
}

impl<S> Forwarding<'_, S> {
    fn read<T: Flat>(&mut self) -> CudaResult<T> {
        let bytes = self.inputs.split_off(..size_of::<T>()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        T::read_from_bytes(bytes).map_err(|_| CUDA_ERROR_INVALID_VALUE)
    }
}

/// The type of an argument in the table of calls.
trait Argument: Sized {
    /// The argument's type in `cuda.h`.
    type Raw;

    /// Reads and checks the argument.
    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self>;

    /// Returns what the driver is given. A pointer is valid until the argument is moved.
    fn raw(&mut self) -> Self::Raw;

    /// Does what follows from the call's success.
    fn finish(self, _: &mut Forwarding<'_, impl ForwardingSession>) {}
}

/// A number travels as it is.
impl<T: Flat> Argument for T {
    type Raw = T;

    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<T> {
        call.read()
    }

    fn raw(&mut self) -> T {
        *self
    }
}

/// Defines arguments that each hold one value, which an expression makes and the driver is given as it is.
macro_rules! by_value {
    ($($(#[$doc:meta])* $name:ident: $raw:ty = |$call:pat_param| $take:expr;)*) => {$(
        $(#[$doc])*
        struct $name($raw);

        impl Argument for $name {
            type Raw = $raw;

            fn take($call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self> {
                Ok($name($take))
            }

            fn raw(&mut self) -> $raw {
                self.0
            }
        }
    )*};
}

by_value! {
    /// The stream of the call's route.
    Stream: CUstream = |call| call.stream.0;
    /// A device, which travels as its number in the session.
    Device: CUdevice = |call| {
        let device = call.read()?;
        call.session.ordinal(device)?
    };
    /// A device address that `cuda.h` declares as a pointer.
    DeviceAddress: *mut c_void = |call| call.read::<u64>()? as *mut c_void;
    /// A function of the program, which cannot travel.
    NoCallback: CUoccupancyB2DSize = |_| None;
    /// The length of a list that travels as a single value.
    One: u32 = |_| 1;
    /// The name of a launch attribute whose value holds no handle.
    Attribute: CUlaunchAttributeID = |call| match call.read()? {
        id if LaunchAttribute::names_event(id) => return Err(CUDA_ERROR_INVALID_VALUE),
        id => id,
    };
}

/// A pointer to one value that the driver reads.
struct In<T>(T);

impl<T: Flat> Argument for In<T> {
    type Raw = *const T::C;

    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self> {
        call.read().map(In)
    }

    fn raw(&mut self) -> *const T::C {
        self.0.as_c_ptr()
    }
}

/// A pointer to one value that the driver writes. It is aligned for the most demanding value, a tensor map.
#[repr(C, align(128))]
struct Written<T, const IS_ALSO_READ: bool>(T);
type Out<T> = Written<T, false>;
type InOut<T> = Written<T, true>;

impl<T: Flat, const IS_ALSO_READ: bool> Argument for Written<T, IS_ALSO_READ> {
    type Raw = *mut T::C;

    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self> {
        if IS_ALSO_READ { call.read().map(Written) } else { Ok(Written(T::new_zeroed())) }
    }

    fn raw(&mut self) -> *mut T::C {
        self.0.as_c_mut_ptr()
    }

    fn finish(self, call: &mut Forwarding<'_, impl ForwardingSession>) {
        call.outputs.extend_from_slice(self.0.as_bytes());
    }
}

/// The four channels of a colour, which the driver reads or writes.
struct Colour([f32; 4]);

impl Argument for Colour {
    type Raw = *mut f32;

    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self> {
        call.read().map(Colour)
    }

    fn raw(&mut self) -> *mut f32 {
        self.0.as_mut_ptr()
    }

    fn finish(self, call: &mut Forwarding<'_, impl ForwardingSession>) {
        call.outputs.extend_from_slice(self.0.as_bytes());
    }
}

/// An existing object.
struct Existing<O: ObjectId, const IS_DESTROYED: bool> {
    id: O,
    handle: *mut O::Target,
}
/// An object that the call uses.
type Handle<O> = Existing<O, false>;
/// An object that the call destroys.
type Gone<O> = Existing<O, true>;

impl<O: ObjectId, const IS_DESTROYED: bool> Argument for Existing<O, IS_DESTROYED> {
    type Raw = *mut O::Target;

    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self> {
        let id = O::from_handle(call.read()?)?;
        call.last_object = Some(id.into());
        Ok(Existing { id, handle: call.session.handles().get(id)?.0 })
    }

    fn raw(&mut self) -> Self::Raw {
        self.handle
    }

    fn finish(self, call: &mut Forwarding<'_, impl ForwardingSession>) {
        if IS_DESTROYED {
            call.session.remove(self.id);
        }
    }
}

/// A new object of the current context, under the id that the client chose.
struct New<O: ObjectId> {
    id: O,
    handle: *mut O::Target,
}

impl<O: ObjectId> Argument for New<O> {
    type Raw = *mut *mut O::Target;

    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self> {
        let id = O::from_handle(call.read()?)?;
        call.session.check_vacant(id)?;
        Ok(New { id, handle: null_mut() })
    }

    fn raw(&mut self) -> Self::Raw {
        &raw mut self.handle
    }

    fn finish(self, call: &mut Forwarding<'_, impl ForwardingSession>) {
        call.session.insert(self.id, handle::Handle(self.handle));
    }
}

/// An object that the driver names. The worker finds or makes up its id, and sends that id as an output.
struct Named<O: ObjectId, const IS_PART: bool>(*mut O::Target);
/// An object that has no owner.
type Made<O> = Named<O, false>;
/// An object that lives as long as the last existing object among the call's arguments.
type Part<O> = Named<O, true>;

impl<O: ObjectId, const IS_PART: bool> Argument for Named<O, IS_PART> {
    type Raw = *mut *mut O::Target;

    fn take(call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult<Self> {
        if !IS_PART {
            call.session.check_room()?;
        }
        Ok(Named(null_mut()))
    }

    fn raw(&mut self) -> Self::Raw {
        &raw mut self.0
    }

    fn finish(self, call: &mut Forwarding<'_, impl ForwardingSession>) {
        let owner = if IS_PART { call.last_object } else { None };
        let id = call.session.identify::<O>(handle::Handle(self.0), owner);
        call.outputs.extend_from_slice(id.map_or(0, O::bits).as_bytes());
    }
}

/// Defines `dispatch`, with one arm for each line of the table that has an opcode.
macro_rules! define_dispatch {
    (@Direct $driver:ident, $call:ident, $name:ident($($arg:ident),*)) => {{
        // SAFETY: the compiler checks each argument's type against `cuda.h`. By its type, each argument is a plain
        // value, a handle of the driver's own, or a pointer to one value in a local. The table of calls lists only
        // functions that take at most one value through each pointer, and find no pointer or handle in that value.
        let code = unsafe { ($driver.$name)($($arg.raw()),*) };
        status(code)
    }};
    (@Wrapped $driver:ident, $call:ident, $name:ident($($arg:ident),*)) => {
        $call.session.$name($($arg.raw()),*)
    };
    ($($cost:ident $name:ident $(= $how:ident $opcode:literal($($arg:ident: $ty:ty),*))? $(=> $handler:path)?;)*) => {
        fn dispatch(driver: &Driver, opcode: Opcode, call: &mut Forwarding<'_, impl ForwardingSession>) -> CudaResult {
            match opcode {
                $($(Opcode::$name => {
                    $(let mut $arg = <$ty>::take(call)?;)*
                    define_dispatch!(@$how driver, call, $name($($arg),*))?;
                    $($arg.finish(call);)*
                    Ok(())
                })?)*
            }
        }
    };
}
outboard_abi::for_each_call!(define_dispatch);

impl Driver {
    /// Makes the call with this opcode. `inputs` is the call's payload, and its outputs are appended to `outputs`.
    pub(crate) fn forward(
        &self,
        session: &mut impl ForwardingSession,
        opcode: Opcode,
        stream: StreamHandle,
        inputs: &[u8],
        outputs: &mut Vec<u8>,
    ) -> CudaResult {
        dispatch(self, opcode, &mut Forwarding { session, stream, inputs, outputs, last_object: None })
    }
}
