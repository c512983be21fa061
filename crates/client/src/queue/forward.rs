//! The calls that have an opcode in the table of calls. Each is a function here, which packs its arguments.

#![allow(non_snake_case, clippy::extra_unused_lifetimes, reason = "the functions are made from the table of calls")]

use std::marker::PhantomData;

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use outboard_abi::table::Opcode;
use outboard_protocol::calls::{
    self, AnyId, ArrayId, ContextId, EventId, FunctionId, GraphExecId, GraphId, GreenContextId, MipmapId, NodeId,
    ObjectId, Request, SurfaceRefId, TextureRefId, UserObjectId,
};
use zerocopy::IntoBytes;

use crate::errors::Outcome;
use crate::process::connected::{self, device};
use crate::process::device::Fingerprint;
use crate::process::{current, ids};
use crate::queue::answers::{self, HasAnswers, WhenKnown};
use crate::queue::send::{HasQueue, Validity};
use crate::transport::session::{Session, Target};

/// A driver call whose arguments have been packed.
#[must_use]
pub struct PackedCall<'a> {
    opcode: Opcode,
    /// All inputs, in order.
    payload: Vec<u8>,
    /// The inputs that are not handles.
    plain_inputs: Vec<u8>,
    /// Where the answer goes.
    outputs: Vec<&'a mut [u8]>,
    /// The session that the arguments belong to, if any does, or what is wrong with them.
    session: Outcome<Option<&'static Session>>,
    first_handle: Option<AnyId>,
}

impl<'a> PackedCall<'a> {
    fn new(opcode: Opcode) -> PackedCall<'a> {
        let outputs = Vec::new();
        PackedCall {
            opcode,
            payload: Vec::new(),
            plain_inputs: Vec::new(),
            outputs,
            session: Ok(None),
            first_handle: None,
        }
    }

    /// Notes the session of an argument. All arguments must belong to the same one.
    fn add_session(&mut self, session: Outcome<&'static Session>) {
        let Ok(known) = self.session else { return };
        self.session = match (known, session) {
            (Some(known), Ok(session)) if known.number != session.number => Err(CUDA_ERROR_INVALID_VALUE),
            _ => session.map(Some),
        };
    }

    fn request(&self) -> Outcome<Request> {
        self.session?;
        Ok(calls::Forwarded { opcode: self.opcode }.into())
    }

    fn write_outputs(self, mut answer: &[u8]) -> Outcome {
        for output in self.outputs {
            output.copy_from_slice(answer.split_off(..output.len()).ok_or(CUDA_ERROR_UNKNOWN)?);
        }
        Ok(())
    }

    /// Returns bytes that are equal for calls which differ at most in their handles.
    pub fn plain_inputs(&self) -> &[u8] {
        &self.plain_inputs
    }

    /// Queues the call, which the caller has checked.
    pub fn queue(self, lock: &mut impl HasQueue, target: Target) -> Outcome {
        self.submit(lock, target, Validity::Certain)
    }

    /// Sends the call as [`HasQueue::submit`] does.
    pub fn submit(self, lock: &mut impl HasQueue, target: Target, validity: Validity) -> Outcome {
        lock.submit(target, &self.request()?, &self.payload, validity)
    }

    /// Sends the call, and waits for its outputs.
    pub fn wait(self, lock: &mut impl HasQueue, target: Target) -> Outcome {
        let reply = lock.exchange(target, &self.request()?, &self.payload)?;
        reply.result?;
        self.write_outputs(&reply.answer)
    }

    /// As [`PackedCall::wait`], in the session of the call's arguments, or else in the current context.
    pub fn relay(self, lock: &mut impl HasQueue) -> Outcome {
        let mut target = match self.session? {
            Some(session) => current::target_in(session),
            None => current::context()?.target(),
        };
        target.route.writes = self.first_handle;
        self.wait(lock, target)
    }

    /// Waits only for the first call with these arguments.
    ///
    /// `subject` stands for the call's handles: it holds all about them that the answer depends on.
    pub fn remember(self, lock: &mut impl HasAnswers, target: Target, subject: &Fingerprint) -> Outcome {
        let when_known = if self.outputs.is_empty() { WhenKnown::Queue } else { WhenKnown::Skip };
        let question = (subject, self.opcode as u16, &self.plain_inputs);
        let answer = answers::remember(lock, question, when_known, target, &self.request()?, &self.payload)?;
        self.write_outputs(&answer)
    }
}

/// A type of argument in the table of calls.
pub trait Argument {
    /// What the caller gives for such an argument.
    type Value<'a>;

    /// Adds the argument to a call.
    fn pack<'a>(value: Self::Value<'a>, call: &mut PackedCall<'a>);
}

impl<T: Flat> Argument for T {
    type Value<'a> = T;

    fn pack(value: T, call: &mut PackedCall<'_>) {
        call.payload.extend_from_slice(value.as_bytes());
        call.plain_inputs.extend_from_slice(value.as_bytes());
    }
}

/// Defines types of argument. A line has the type, the value that callers give, and how that value is packed.
macro_rules! arguments {
    ($(
        $(#[$doc:meta])*
        $name:ident$(<$param:ident: $bound:path>)? = $value:ty, |$it:pat_param, $call:pat_param| $pack:expr;
    )*) => {$(
        $(#[$doc])*
        pub struct $name$(<$param>(PhantomData<$param>))?;

        impl$(<$param: $bound + 'static>)? Argument for $name$(<$param>)? {
            type Value<'a> = $value;

            fn pack<'a>($it: $value, $call: &mut PackedCall<'a>) {
                $pack
            }
        }
    )*};
}

arguments! {
    /// The call's stream, which travels in its route.
    Stream = (), |(), _| ();
    /// A function of the program's, for which the worker passes null.
    NoCallback = (), |(), _| ();
    /// The length of a list that travels as one `In` or `Out`.
    One = (), |(), _| ();
    /// The four channels of a colour.
    Colour = &'a mut [f32; 4], |colour, call| InOut::<[f32; 4]>::pack(colour, call);
    /// A device's ordinal, which travels as the device's number in its session.
    Device = CUdevice, |ordinal, call| {
        let device = device(ordinal);
        call.add_session(device.map(|device| device.session));
        u32::pack(device.map_or(0, |device| device.index), call)
    };
    /// A pointer to an input.
    In<T: Flat> = &'a T, |value, call| T::pack(*value, call);
    /// A pointer to an output.
    Out<T: Flat> = &'a mut T, |value, call| call.outputs.push(value.as_mut_bytes());
    /// A pointer to a value that is both.
    InOut<T: Flat> = &'a mut T, |value, call| {
        T::pack(*value, call);
        call.outputs.push(value.as_mut_bytes())
    };
    /// An object, by its id.
    Handle<O: ObjectId> = O, |id, call| {
        call.add_session(connected::session_of(id));
        call.first_handle.get_or_insert(id.into());
        call.payload.extend_from_slice(id.bits().as_bytes())
    };
    /// A pointer to the handle of an object that the worker names.
    Made<O: ObjectId> = &'a mut ids::Handle<O>, |handle, call| call.outputs.push(handle.bits.as_mut_bytes());
}

// Only the worker tells these apart from the types that they stand for here.
type Attribute = u32;
type DeviceAddress = u64;
type New<O> = Handle<O>;
type Gone<O> = Handle<O>;
type Part<O> = Made<O>;

macro_rules! functions {
    ($($cost:ident $name:ident $(= $dispatch:ident $opcode:literal($($arg:ident: $ty:ty),*))? $(=> $handler:path)?;)*) => {$($(
        #[doc = concat!("Packs the arguments of `", stringify!($name), "`.")]
        pub fn $name<'a>($($arg: <$ty as Argument>::Value<'a>),*) -> PackedCall<'a> {
            #[allow(unused_mut, reason = "some calls have no arguments")]
            let mut call = PackedCall::new(Opcode::$name);
            $(<$ty>::pack($arg, &mut call);)*
            call
        }
    )?)*};
}
outboard_abi::for_each_call!(functions);
