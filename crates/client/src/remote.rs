//! The calls that have an opcode in the table of calls, each as a function that packs its arguments.

#![allow(non_snake_case, clippy::extra_unused_lifetimes)]

use std::marker::PhantomData;

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use outboard_abi::table::Opcode;
use outboard_protocol::calls::{
    ArrayId, ContextId, EventId, Forwarded, FunctionId, GraphExecId, GraphId, GreenContextId, MipmapId, NodeId,
    ObjectId, SurfaceRefId, TextureRefId, UserObjectId,
};
use zerocopy::IntoBytes;

use crate::memo::Effect;
use crate::prelude::{Client, Id, Outcome, Request, Session, Target, current, lock, process};

/// A call that is ready to send.
#[must_use]
pub struct Forward<'a> {
    opcode: Opcode,
    bytes: Vec<u8>,
    /// The arguments that are not handles.
    question: Vec<u8>,
    outputs: Vec<&'a mut [u8]>,
    /// The session that the arguments belong to, if any does, or what is wrong with them.
    session: Outcome<Option<&'static Session>>,
    first_handle: Id,
}

impl Forward<'_> {
    fn belongs_to(&mut self, session: Outcome<&'static Session>) {
        self.session = self.session.and_then(|known| match (known, session?) {
            (Some(known), session) if known.number != session.number => Err(CUDA_ERROR_INVALID_VALUE),
            (_, session) => Ok(Some(session)),
        });
    }

    fn request(&self) -> Outcome<Request> {
        self.session.map(|_| Forwarded { opcode: self.opcode }.into())
    }

    fn deliver(self, mut answer: &[u8]) -> Outcome {
        for output in self.outputs {
            output.copy_from_slice(answer.split_off(..output.len()).ok_or(CUDA_ERROR_UNKNOWN)?);
        }
        Ok(())
    }

    /// Equal for calls that differ at most in their handles.
    pub fn question(&self) -> &[u8] {
        &self.question
    }

    pub fn queue(self, client: &mut Client, target: Target) -> Outcome {
        self.submit(client, target, true)
    }

    /// See [`Client::submit`].
    pub fn submit(self, client: &mut Client, target: Target, sure: bool) -> Outcome {
        client.submit(target, &self.request()?, &self.bytes, sure)
    }

    pub fn wait(self, client: &mut Client, target: Target) -> Outcome {
        let reply = client.exchange(target, &self.request()?, &self.bytes)?;
        reply.result.and_then(|()| self.deliver(&reply.answer))
    }

    /// `subject` stands for the call's handles: it holds all about them that the answer depends on.
    pub fn remember(self, client: &mut Client, target: Target, subject: &[u8; 16]) -> Outcome {
        let effect = if self.outputs.is_empty() { Effect::Changes } else { Effect::None };
        let answer = client.remember(
            (subject, self.opcode as u16, &self.question),
            effect,
            target,
            &self.request()?,
            &self.bytes,
        )?;
        self.deliver(&answer)
    }

    /// Waits for the call in the session of its arguments, or else of the current context.
    pub fn wait_there(self, client: &mut Client) -> Outcome {
        let target = match self.session? {
            Some(session) => session.target_with_context(),
            None => current()?.target(),
        };
        let target = target.writing(self.first_handle);
        self.wait(client, target)
    }

    /// All of a call that has no handler.
    pub fn relay(self) -> Outcome {
        self.wait_there(&mut lock()?)
    }
}

pub trait Travels {
    type Value<'a>;
    fn put<'a>(value: Self::Value<'a>, call: &mut Forward<'a>);
}

impl<T: Flat> Travels for T {
    type Value<'a> = T;
    fn put(value: T, call: &mut Forward<'_>) {
        call.bytes.extend_from_slice(value.as_bytes());
        call.question.extend_from_slice(value.as_bytes());
    }
}

/// Defines argument types by the value that callers give, and what is done with it.
macro_rules! arguments {
    ($($name:ident$(<$param:ident: $bound:path>)? = $value:ty, |$it:pat_param, $call:pat_param| $put:expr;)*) => {$(
        pub struct $name$(<$param>(PhantomData<$param>))?;
        impl$(<$param: $bound + 'static>)? Travels for $name$(<$param>)? {
            type Value<'a> = $value;
            fn put<'a>($it: $value, $call: &mut Forward<'a>) {
                $put
            }
        }
    )*};
}

arguments! {
    // It travels in the call's route.
    Stream = (), |(), _| ();
    NoCallback = (), |(), _| ();
    // The length of a list that is one `In` or `Out`.
    One = (), |(), _| ();
    Colour = &'a mut [f32; 4], |colour, call| InOut::<[f32; 4]>::put(colour, call);
    Device = CUdevice, |ordinal, call| {
        let device = process().and_then(|process| process.device(ordinal));
        call.belongs_to(device.map(|device| device.session));
        u32::put(device.map_or(0, |device| device.index), call)
    };
    In<T: Flat> = &'a T, |value, call| T::put(*value, call);
    Out<T: Flat> = &'a mut T, |value, call| call.outputs.push(value.as_mut_bytes());
    InOut<T: Flat> = &'a mut T, |value, call| {
        T::put(*value, call);
        call.outputs.push(value.as_mut_bytes())
    };
    Handle<O: ObjectId> = Id, |id, call| {
        call.belongs_to(process().and_then(|process| process.session_of(id, O::KIND)));
        call.first_handle = call.first_handle.some().unwrap_or(id);
        call.bytes.extend_from_slice(id.0.as_bytes())
    };
    Made<O: ObjectId> = &'a mut Id, |id, call| call.outputs.push(id.0.as_mut_bytes());
}

type Attribute = u32;
type DeviceAddress = u64;
type New<O> = Handle<O>;
type Gone<O> = Handle<O>;
type Part<O> = Made<O>;

macro_rules! functions {
    ($($cost:ident $name:ident $(= $dispatch:ident $opcode:literal($($arg:ident: $ty:ty),*))? $(=> $handler:path)?;)*) => {$($(
        pub fn $name<'a>($($arg: <$ty as Travels>::Value<'a>),*) -> Forward<'a> {
            let opcode = Opcode::$name;
            let (bytes, question, outputs, first_handle) = Default::default();
            #[allow(unused_mut)]
            let mut call = Forward { opcode, bytes, question, outputs, session: Ok(None), first_handle };
            $(<$ty>::put($arg, &mut call);)*
            call
        }
    )?)*};
}
outboard_abi::for_each_call!(functions);
