//! The program's access to host memory from `cuMemCreate`. That memory is the server's, so over either link the
//! program gets pages of its own at the mapping's address, which are kept in step.

use super::{Reach, Region, Source};
use crate::prelude::*;
use crate::session::addresses;

impl Client {
    /// `context` only names the server. The mapping does not die with it.
    pub fn open_to_host(
        &mut self,
        context: &'static Context,
        address: u64,
        len_bytes: u64,
        location: flat::CUmemLocation,
    ) -> Outcome {
        if self.host.regions.contains_key(&address) {
            return Ok(());
        }
        let region =
            Region { reach: Reach::Mirrored, ..self.new_region(context, Source::Mapping, address, len_bytes, 0) };
        // SAFETY: the program has had no access to the mapping so far.
        unsafe { addresses::map_pages(&region.range(), None) }?;
        self.start_mirror(&region);
        self.host.regions.insert(address, region);
        self.host.reached += 1;
        let opened = self.ask(context.session.target(), calls::MirrorMapping { address, location: Raw(location) });
        opened.inspect_err(|_| _ = self.drop_region(address))
    }

    /// The memory outlives the mapping, so it first gets the program's last stores.
    pub fn close_to_host(&mut self, address: u64) -> Outcome {
        let Some(session) = self.host.regions.get(&address).map(|region| region.context.session) else { return Ok(()) };
        self.flush_mirrors(session).and(self.drop_region(address))
    }

    /// For a region whose mirror has been stopped.
    pub(super) fn close_mapping(&mut self, region: &Region) -> Outcome {
        // Waited for, so that no patch of an old mirror arrives once the address has a new one.
        let request = calls::UnmirrorMapping { address: region.address };
        let closed = self.ask(region.context.session.target(), request);
        // SAFETY: the program has given up its access.
        unsafe { addresses::unmap_pages(&region.range()) }.and(closed)
    }
}
