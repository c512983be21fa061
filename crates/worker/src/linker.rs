//! The driver's linker.

use std::ffi::CStr;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, InputReports, JitOptions, JitReport, Kind, LinkedImage};

use crate::id::Id;
use crate::jit::{Jit, Outputs};
use crate::worker::{Outcome, Worker};

impl Worker {
    fn linker(&self, id: Id) -> Outcome<CUlinkState> {
        self.handles.raw(Kind::Linker, id).map(|raw| raw as _)
    }

    fn linker_report(&self, id: Id) -> JitReport {
        self.linkers.get(&id).map(Jit::report).unwrap_or_default()
    }

    pub fn create_linker(&mut self, id: Id, options: &JitOptions) -> Outcome {
        self.handles.vacant(Kind::Linker, id)?;
        let (mut jit, mut linker) = (Jit::new(options)?, std::ptr::null_mut());
        let (count, names, values) = jit.parts(Outputs::All);
        cu!(self.driver, cuLinkCreate_v2(count, names, values, &raw mut linker))?;
        self.handles.insert(id, linker as usize, Default::default());
        self.linkers.insert(id, jit);
        self.answer::<calls::CreateLinker>(self.linker_report(id))
    }

    pub fn add_to_linker(
        &mut self,
        id: Id,
        kind: u32,
        name: Option<&CStr>,
        options: &JitOptions,
        input: &mut Vec<u8>,
    ) -> Outcome {
        let (linker, mut jit, len) = (self.linker(id)?, Jit::new(options)?, input.len());
        // PTX is read up to its NUL, whatever its length is said to be.
        input.push(0);
        let name = name.map_or(std::ptr::null(), CStr::as_ptr);
        // The time is an option of the linker as a whole.
        let (count, names, values) = jit.parts(Outputs::Logs);
        let added = cu!(
            self.driver,
            cuLinkAddData_v2(linker, kind, input.as_mut_ptr().cast(), len, name, count, names, values)
        );
        self.answer::<calls::AddToLinker>(InputReports { linker: self.linker_report(id), input: jit.report() })
            .and(added)
    }

    pub fn complete_linker(&mut self, id: Id) -> Outcome {
        let (linker, mut image, mut len) = (self.linker(id)?, std::ptr::null_mut(), 0);
        let completed = cu!(self.driver, cuLinkComplete(linker, &raw mut image, &raw mut len));
        // SAFETY: the linker owns these bytes until it is destroyed.
        let image = completed.map(|()| unsafe { std::slice::from_raw_parts(image.cast::<u8>(), len) }.to_vec());
        let answer = LinkedImage { report: self.linker_report(id), image: image.unwrap_or_default() };
        self.answer::<calls::CompleteLinker>(answer).and(completed)
    }

    pub fn destroy_linker(&mut self, id: Id) -> Outcome {
        let linker = self.linker(id)?;
        self.handles.remove(id);
        cu!(self.driver, cuLinkDestroy(linker))?;
        self.linkers.remove(&id);
        Ok(())
    }
}
