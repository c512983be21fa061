//! Pools of pinned host memory and of managed memory. Each allocation is ordinary memory of that kind. Giving such
//! memory back has to wait for the GPU, so what is freed is kept for reuse until the server has no work of ours.

use super::pools::{Pool, Pools};
use crate::host::Source;
use crate::order::Scope;
use crate::prelude::*;
use crate::stream::Lane;

pub struct Hosted {
    pub pool: Id,
    session: &'static Session,
    room_bytes: u64,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// This many bytes were asked for.
    Used(u64),
    /// Free for this stream, and for all when the ticket is done.
    Freed(Id, Option<Ticket>),
}

impl Pools {
    fn count_hosted(&mut self, pool: Id, change: impl FnOnce(&mut Pool)) {
        self.all.entry(pool).and_modify(change);
    }

    /// For host memory that has gone, in whatever way.
    pub fn forget_hosted(&mut self, address: u64) {
        let Some(Hosted { pool, room_bytes, state, .. }) = self.hosted.remove(&address) else { return };
        self.count_hosted(pool, |pool| {
            pool.reserved.now -= room_bytes;
            pool.used.now -= if let State::Used(len_bytes) = state { len_bytes } else { 0 };
        });
    }

    pub fn is_hosted(&self, address: u64) -> bool {
        self.hosted.get(&address).is_some_and(|hosted| matches!(hosted.state, State::Used(_)))
    }
}

impl Client {
    pub(super) fn allocate_hosted(&mut self, lane: Lane, pool: Id, len_bytes: u64) -> Outcome<u64> {
        let session = lane.context.session;
        let fits = |it: &Hosted| {
            let free = matches!(it.state, State::Freed(stream, end) if stream == lane.id || end.is_none_or(|end| end.is_done()));
            free && it.pool == pool
                && it.session.number == session.number
                && (it.room_bytes / 2..=it.room_bytes).contains(&len_bytes)
        };
        let spare =
            self.memory.pools.hosted.iter().filter(|(_, it)| fits(it)).map(|(at, it)| (it.room_bytes, *at)).min();
        let (room_bytes, address) = match spare {
            Some(spare) => spare,
            None => {
                let managed = self.memory.pools.get(pool)?.home.kind == CU_MEM_ALLOCATION_TYPE_MANAGED;
                let source = if managed { Source::Managed } else { Source::Allocated };
                let address = self.allocate_host_memory(lane.context, source, len_bytes, 0)?;
                self.memory.pools.count_hosted(pool, |pool| pool.reserved.set(pool.reserved.now + len_bytes));
                (len_bytes, address)
            }
        };
        self.memory.pools.hosted.insert(address, Hosted { pool, session, room_bytes, state: State::Used(len_bytes) });
        self.memory.pools.count_hosted(pool, |pool| pool.used.set(pool.used.now + len_bytes));
        Ok(address)
    }

    pub(super) fn free_hosted(&mut self, lane: Lane, address: u64) -> Outcome {
        let freed = State::Freed(lane.id, self.fence(lane.id)?);
        let hosted = self.memory.pools.hosted.get_mut(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let (pool, State::Used(len_bytes)) = (hosted.pool, std::mem::replace(&mut hosted.state, freed)) else {
            return Err(CUDA_ERROR_INVALID_VALUE);
        };
        self.memory.pools.count_hosted(pool, |pool| pool.used.now -= len_bytes);
        Ok(())
    }

    /// Gives back what is free, as far as each pool holds more than `keep_bytes` says of it.
    pub(super) fn trim_hosted(&mut self, keep_bytes: impl Fn(Id, &Pool) -> u64) -> Outcome {
        for address in Vec::from_iter(self.memory.pools.hosted.keys().copied()) {
            let pools = &self.memory.pools;
            let Some(&Hosted { pool, session, state: State::Freed(_, end), .. }) = pools.hosted.get(&address) else {
                continue;
            };
            let surplus = pools.all.get(&pool).is_none_or(|it| it.reserved.now > keep_bytes(pool, it));
            if surplus && end.is_none_or(|end| end.is_done()) && self.busy_in(Scope::Session(session)).is_empty() {
                self.drop_region(address)?;
            }
        }
        Ok(())
    }
}
