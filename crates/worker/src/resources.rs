//! Shares of a device's multiprocessors, of which green contexts are made.

use outboard_abi::cuda::*;
use outboard_abi::flat::{CUdevResource, Flat};
use outboard_protocol::calls::{self, CountedSplit, Kind, Raw, Split};

use crate::id::Id;
use crate::worker::{Outcome, Worker};

/// More than a GPU has multiprocessors.
const MAX_GROUPS: u32 = 1024;

impl Worker {
    pub fn split_resource(
        &mut self,
        mut input: CUdevResource,
        groups: Option<u32>,
        flags: u32,
        min_count: u32,
    ) -> Outcome {
        input.nextResource = 0;
        let mut count = groups.unwrap_or(0).min(MAX_GROUPS);
        let (mut parts, mut rest) = (vec![CUdevResource::default(); count as usize], CUdevResource::default());
        let out = if groups.is_some() { parts.as_mut_ptr().cast() } else { std::ptr::null_mut() };
        cu!(
            self.driver,
            cuDevSmResourceSplitByCount(out, &raw mut count, input.as_c_ptr(), rest.as_c_mut_ptr(), flags, min_count)
        )?;
        let groups = parts.into_iter().take(count as usize).map(Raw).collect();
        self.answer::<calls::SplitResourceByCount>(CountedSplit { count, groups, remainder: Raw(rest) })
    }

    pub fn split_resource_as(
        &mut self,
        mut input: CUdevResource,
        groups: &[Raw<CU_DEV_SM_RESOURCE_GROUP_PARAMS>],
        flags: u32,
        make: bool,
    ) -> Outcome {
        input.nextResource = 0;
        let mut groups = Vec::from_iter(groups.iter().map(|group| group.0));
        let (mut parts, mut rest) =
            (vec![CUdevResource::default(); if make { groups.len() } else { 0 }], CUdevResource::default());
        let (out, count) = (if make { parts.as_mut_ptr().cast() } else { std::ptr::null_mut() }, groups.len() as u32);
        cu!(
            self.driver,
            cuDevSmResourceSplit(out, count, input.as_c_ptr(), rest.as_c_mut_ptr(), flags, groups.as_mut_ptr())
        )?;
        self.answer::<calls::SplitResource>(Split {
            params: groups.into_iter().map(Raw).collect(),
            groups: parts.into_iter().map(Raw).collect(),
            remainder: Raw(rest),
        })
    }

    pub fn describe_resources(&mut self, id: Id, resources: &[Raw<CUdevResource>]) -> Outcome {
        self.handles.vacant(Kind::ResourceSet, id)?;
        let unlinked = |resource: &Raw<_>| CUdevResource { nextResource: 0, ..resource.0 };
        let mut resources = Vec::from_iter(resources.iter().map(unlinked));
        let set =
            made!(self.driver, cuDevResourceGenerateDesc(_, resources.as_mut_ptr().cast(), resources.len() as u32))?;
        self.handles.insert(id, set as usize, Default::default());
        Ok(())
    }
}
