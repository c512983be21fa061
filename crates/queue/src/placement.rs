//! Which GPUs a job gets. One pass over the queue works on a copy of the GPUs' free room, which only shrinks.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;

use outboard_protocol::control::pool::CardStatus;
use outboard_protocol::control::queue::Demand;

use crate::fleet::{Fleet, ServerId};
use crate::shares::Terms;

/// Some GPUs of one server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    /// The server.
    pub server: ServerId,
    /// The server's numbers for the GPUs, in ascending order.
    pub gpus: Vec<u32>,
}

/// Why a job cannot start now. It displays as a clause for the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Other jobs have the GPUs or the memory that the job needs.
    Busy,
    /// What the job needs is free, but kept for a job that is ahead of it.
    Earmarked,
    /// What the job needs is free, but would take its tenant past a limit.
    Limit,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Obstacle::Busy => "no server that takes programs has that much free",
            Obstacle::Earmarked => "the free GPUs are kept for a job that is ahead",
            Obstacle::Limit => "its tenant's other programs fill its limit on GPUs or memory",
        })
    }
}

/// A job, as far as its placement depends on it.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub tenant: &'a str,
    pub terms: Terms,
    /// What the job needs.
    pub demand: &'a Demand,
    /// The only server that will do.
    pub server: Option<ServerId>,
}

impl Request<'_> {
    /// Returns whether the job could use `card`, which is GPU `gpu` of its server, if that were idle.
    pub fn suits(&self, gpu: u32, card: &CardStatus) -> bool {
        let is_model = |model: &String| contains_ignoring_case(&card.name, model);
        self.visible_bytes(card) >= self.demand.memory_bytes.max(self.demand.least_card_bytes)
            && self.demand.model.as_ref().is_none_or(is_model)
            && (self.demand.on_gpus.is_empty() || self.demand.on_gpus.contains(&gpu))
    }

    fn visible_bytes(&self, card: &CardStatus) -> u64 {
        self.terms.memory.map_or(card.total_bytes, |limit| limit.of(card.total_bytes).min(card.total_bytes))
    }
}

fn contains_ignoring_case(text: &str, part: &str) -> bool {
    part.is_empty() || text.as_bytes().windows(part.len()).any(|window| window.eq_ignore_ascii_case(part.as_bytes()))
}

/// One GPU during a pass.
struct Slot<'a> {
    /// The server's number for the GPU.
    gpu: u32,
    card: &'a CardStatus,
    free_bytes: u64,
    jobs: u32,
    is_exclusive: bool,
    is_earmarked: bool,
}

impl Slot<'_> {
    /// Returns the memory that a job with `demand` could have here, unless it cannot be here at all.
    fn room_bytes(&self, demand: &Demand) -> Option<u64> {
        let is_barred = self.is_exclusive || (demand.exclusive && self.jobs > 0);
        if is_barred { None } else { Some(self.free_bytes) }
    }
}

/// All of a request but its memory and its tenant.
#[derive(PartialEq, Eq, Hash)]
struct Shape {
    gpus: u32,
    exclusive: bool,
    model: Option<String>,
    least_card_bytes: u64,
    on_gpus: Vec<u32>,
    server: Option<ServerId>,
}

/// The most memory that a job of one shape could be given. With `None`, no such job fits at all.
#[derive(Clone, Copy, Default)]
struct Ceiling {
    unmarked_bytes: Option<u64>,
    with_earmarked_bytes: Option<u64>,
}

/// The free room of the servers that take jobs.
pub(crate) struct Room<'a> {
    fleet: &'a Fleet,
    slots: Vec<Slot<'a>>,
    /// Each server in ascending order, with its part of `slots`.
    servers: Vec<(ServerId, Range<usize>)>,
    /// What each tenant has been given in this pass, by slot.
    given: HashMap<String, HashMap<usize, u64>>,
    /// The ceilings that searches have found. They stay true as bounds, so most jobs of a long queue need no search.
    ceilings: HashMap<Shape, Ceiling>,
    /// For each tenant and shape, the least memory for which the tenant's limits were in the way.
    limited: HashMap<(String, Shape), u64>,
}

impl<'a> Room<'a> {
    pub fn new(fleet: &'a Fleet) -> Room<'a> {
        let mut slots = Vec::new();
        let mut servers = Vec::new();
        for (server, status) in fleet.servers().filter(|(_, status)| status.is_open) {
            servers.push((server, slots.len()..slots.len() + status.cards.len()));
            slots.extend((0..).zip(&status.cards).map(|(gpu, card)| Slot {
                gpu,
                card,
                free_bytes: card.free_bytes,
                jobs: card.jobs,
                is_exclusive: card.is_exclusive,
                is_earmarked: false,
            }));
        }
        Room { fleet, slots, servers, given: HashMap::new(), ceilings: HashMap::new(), limited: HashMap::new() }
    }

    /// Returns the best GPUs on which a job could start now: real before simulated, then the least shared, then those
    /// of the fullest server, which leaves whole servers for large jobs.
    pub fn find(&mut self, request: Request) -> Result<Assignment, Obstacle> {
        let Demand { gpus, memory_bytes, exclusive, ref model, least_card_bytes, ref on_gpus } = *request.demand;
        let shape = || Shape {
            gpus,
            exclusive,
            model: model.clone(),
            least_card_bytes,
            on_gpus: on_gpus.clone(),
            server: request.server,
        };
        let needed = Some(memory_bytes);
        let obstacle_under = |ceiling: Ceiling| match ceiling {
            _ if needed <= ceiling.unmarked_bytes => None,
            _ if needed <= ceiling.with_earmarked_bytes => Some(Obstacle::Earmarked),
            _ => Some(Obstacle::Busy),
        };
        let known_ceiling = self.ceilings.get(&shape()).copied();
        if let Some(obstacle) = known_ceiling.and_then(obstacle_under) {
            return Err(obstacle);
        }
        let limit_key = (request.tenant.to_owned(), shape());
        if self.limited.get(&limit_key).is_some_and(|&least_bytes| least_bytes <= memory_bytes) {
            return Err(Obstacle::Limit);
        }
        if let Some(assignment) = self.search(request) {
            return Ok(assignment);
        }
        // A tenant's limit on GPUs explains the failure, so that is no sign that a known ceiling has come down.
        if known_ceiling.is_none() || self.spare_gpus(request) >= gpus as usize {
            let ceiling = self.ceiling(request);
            self.ceilings.insert(shape(), ceiling);
            if let Some(obstacle) = obstacle_under(ceiling) {
                return Err(obstacle);
            }
        }
        self.limited.insert(limit_key, memory_bytes);
        Err(Obstacle::Limit)
    }

    fn search(&self, request: Request) -> Option<Assignment> {
        let count = request.demand.gpus as usize;
        let spare_gpus = self.spare_gpus(request);
        let mut best = None;
        let mut fitting = Vec::new();
        let must_reuse = spare_gpus < count;
        let servers = if must_reuse { self.servers_in_use(request) } else { self.servers_for(request).collect() };
        for (server, range) in servers {
            fitting.clear();
            fitting.extend(range.clone().filter(|&slot| self.fits(request, slot)));
            if fitting.len() < count {
                continue;
            }
            let is_new = |slot: usize| self.held_bytes(request.tenant, slot).is_none();
            fitting
                .sort_by_key(|&slot| (must_reuse && is_new(slot), self.slots[slot].jobs, self.slots[slot].free_bytes));
            let chosen = &fitting[..count];
            if must_reuse && chosen.iter().filter(|&&slot| is_new(slot)).count() > spare_gpus {
                continue;
            }
            let is_simulated = self.slots[chosen[0]].card.simulated;
            let jobs: u64 = chosen.iter().map(|&slot| u64::from(self.slots[slot].jobs)).sum();
            let cost = (is_simulated, jobs, fitting.len(), self.slots[chosen[0]].card.total_bytes);
            if best.as_ref().is_none_or(|(best_cost, _)| cost < *best_cost) {
                best = Some((cost, assignment(*server, range, chosen)));
            }
        }
        best.map(|(_, assignment)| assignment)
    }

    fn fits(&self, request: Request, index: usize) -> bool {
        let slot = &self.slots[index];
        let memory_bytes = request.demand.memory_bytes;
        let is_within_limit = || {
            let held_bytes = self.held_bytes(request.tenant, index).unwrap_or(0);
            request.terms.memory.is_none()
                || held_bytes.saturating_add(memory_bytes) <= request.visible_bytes(slot.card)
        };
        !slot.is_earmarked
            && slot.room_bytes(request.demand) >= Some(memory_bytes)
            && request.suits(slot.gpu, slot.card)
            && is_within_limit()
    }

    fn ceiling(&self, request: Request) -> Ceiling {
        let any_size = Demand { memory_bytes: 0, ..request.demand.clone() };
        let any_tenant = Request { terms: Terms::default(), demand: &any_size, ..request };
        let last = (any_size.gpus as usize).saturating_sub(1);
        let mut ceiling = Ceiling::default();
        let mut rooms = Vec::new();
        for (_, range) in self.servers_for(request) {
            rooms.clear();
            for slot in self.slots[range.clone()].iter().filter(|slot| any_tenant.suits(slot.gpu, slot.card)) {
                rooms.extend(slot.room_bytes(&any_size).map(|bytes| (bytes, slot.is_earmarked)));
            }
            rooms.sort_unstable_by_key(|&(bytes, _)| Reverse(bytes));
            let mut unmarked = rooms.iter().filter(|(_, is_earmarked)| !is_earmarked);
            ceiling.unmarked_bytes = ceiling.unmarked_bytes.max(unmarked.nth(last).map(|room| room.0));
            ceiling.with_earmarked_bytes = ceiling.with_earmarked_bytes.max(rooms.get(last).map(|room| room.0));
        }
        ceiling
    }

    /// Returns the GPUs that are nearest to being free for a job that cannot start, unless its tenant's limit would
    /// keep it from using them.
    pub fn nearest(&self, request: Request) -> Option<Assignment> {
        let count = request.demand.gpus as usize;
        if self.spare_gpus(request) < count {
            return None;
        }
        let distance = |index: usize| {
            let slot = &self.slots[index];
            if self.fits(request, index) { 0 } else { 1 + u64::from(slot.jobs) }
        };
        let mut best = None;
        let mut suitable = Vec::new();
        for (server, range) in self.servers_for(request) {
            suitable.clear();
            let is_suitable = |slot: &Slot| !slot.is_earmarked && request.suits(slot.gpu, slot.card);
            suitable.extend(range.clone().filter(|&slot| is_suitable(&self.slots[slot])));
            suitable.sort_by_key(|&slot| distance(slot));
            let Some(chosen) = suitable.get(..count) else { continue };
            let cost: u64 = chosen.iter().map(|&slot| distance(slot)).sum();
            if best.as_ref().is_none_or(|(best_cost, _)| cost < *best_cost) {
                best = Some((cost, assignment(*server, range, chosen)));
            }
        }
        best.map(|(_, assignment)| assignment)
    }

    /// Gives `assignment` to a job.
    pub fn take(&mut self, request: Request, assignment: &Assignment) {
        let memory_bytes = request.demand.memory_bytes;
        for index in self.slots_of(assignment) {
            let slot = &mut self.slots[index];
            slot.free_bytes = slot.free_bytes.saturating_sub(memory_bytes.saturating_add(slot.card.context_bytes));
            slot.jobs = slot.jobs.saturating_add(1);
            slot.is_exclusive |= request.demand.exclusive;
            *self.given.entry(request.tenant.into()).or_default().entry(index).or_default() += memory_bytes;
        }
    }

    /// Keeps `assignment` from the jobs that come later in this pass.
    pub fn earmark(&mut self, assignment: &Assignment) {
        for index in self.slots_of(assignment) {
            self.slots[index].is_earmarked = true;
        }
    }

    fn slots_of(&self, assignment: &Assignment) -> Vec<usize> {
        let Ok(position) = self.servers.binary_search_by_key(&assignment.server, |server| server.0) else {
            return Vec::new();
        };
        let range = &self.servers[position].1;
        assignment.gpus.iter().map(|&gpu| range.start + gpu as usize).filter(|slot| range.contains(slot)).collect()
    }

    fn servers_for(&self, request: Request) -> impl Iterator<Item = &(ServerId, Range<usize>)> {
        let only = request.server;
        self.servers.iter().filter(move |(server, _)| only.is_none_or(|only| only == *server))
    }

    /// Returns those of [`Room::servers_for`] on which the job's tenant has a GPU already.
    fn servers_in_use(&self, request: Request) -> Vec<&(ServerId, Range<usize>)> {
        let position_of = |server: ServerId| self.servers.binary_search_by_key(&server, |known| known.0).ok();
        let mut positions = BTreeSet::from_iter(self.fleet.servers_of(request.tenant).filter_map(position_of));
        for slot in self.given.get(request.tenant).into_iter().flat_map(HashMap::keys) {
            positions.insert(self.servers.partition_point(|(_, range)| range.end <= *slot));
        }
        let servers = positions.into_iter().map(|position| &self.servers[position]);
        servers.filter(|(server, _)| request.server.is_none_or(|only| only == *server)).collect()
    }

    /// Returns what a tenant holds of a GPU, if it uses that GPU.
    fn held_bytes(&self, tenant: &str, slot: usize) -> Option<u64> {
        let reported = self.slots[slot].card.tenants.get(tenant);
        let given = self.given.get(tenant).and_then(|given| given.get(&slot));
        reported.into_iter().chain(given).copied().reduce(u64::saturating_add)
    }

    /// Returns how many more GPUs a job's tenant may use.
    fn spare_gpus(&self, request: Request) -> usize {
        let Some(limit) = request.terms.max_gpus else { return usize::MAX };
        let given = self.given.get(request.tenant).into_iter().flat_map(HashMap::keys);
        let new_gpus = given.filter(|&&slot| !self.slots[slot].card.tenants.contains_key(request.tenant)).count();
        (limit.saturating_sub(self.fleet.gpus_of(request.tenant)) as usize).saturating_sub(new_gpus)
    }
}

fn assignment(server: ServerId, range: &Range<usize>, slots: &[usize]) -> Assignment {
    let mut gpus: Vec<u32> = slots.iter().map(|slot| (slot - range.start) as u32).collect();
    gpus.sort_unstable();
    Assignment { server, gpus }
}
