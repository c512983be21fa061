//! Decides which entries of the journal are still needed.
//!
//! An entry is needed if it changes something that is alive, or something that a later needed entry uses. So an
//! instance keeps the calls that built its graph, and the call that destroyed that graph afterwards.
//!
//! The driver packs the code and the variables of all modules together. So code that has been unloaded is still needed
//! if it was there while needed code was loaded, which would otherwise get other addresses.

use outboard_base::{Map, Set};
use outboard_protocol::calls::{AnyId, CodeId, ContextId, Tag};

/// The most unloaded modules and libraries that are kept for the sake of other code's addresses, and their total size.
const MAX_UNLOADED_COUNT: usize = 1024;
const MAX_UNLOADED_BYTES: usize = 256 << 20;

/// Something that calls make, change and use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// An object. A graph stands for its nodes, and for the graphs inside them.
    Object(AnyId),
    /// What some code has in one context, or in all.
    CodeIn(CodeId, Option<ContextId>),
    /// Something that is known by an address or a number, which may be reused. The value is a serial number.
    Value(u64),
    /// Captures that overlap in time, whose calls are kept or dropped together. The value is a serial number.
    Captures(u64),
}

/// One setting of a subject, which a later call with the same request and selector overwrites.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Setting {
    /// The request.
    pub tag: Tag,
    /// Which attribute or node the call is about.
    pub selector: u128,
}

/// What an entry does to its subjects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It makes or changes them.
    Change,
    /// It sets one setting of its first subject.
    Set(Setting),
    /// It destroys them.
    Destroy,
}

/// How one entry depends on others.
#[derive(Clone, Debug)]
pub struct Dependencies {
    /// What the entry does to `subjects`.
    pub action: Action,
    /// What the entry makes, changes or destroys.
    pub subjects: Vec<Subject>,
    /// What else must be there when the entry is replayed, as it was then.
    pub uses: Vec<Subject>,
    /// What the entry loads.
    pub load: Option<Load>,
}

/// Something that an entry puts among the driver's code and variables.
#[derive(Clone, Copy, Debug)]
pub enum Load {
    /// A new module or library, with the size of its image.
    Image(CodeId, usize),
    /// A part of a module or a library.
    Part(CodeId),
    /// The worker's own kernels.
    OwnKernels,
}

/// The outcome of [`find_needed`].
pub struct Needed {
    /// For each entry, whether it is needed.
    pub entries: Vec<bool>,
    /// Whether unloaded code has been left out for lack of room, so that other code may get other addresses.
    pub lacks_unloaded_code: bool,
}

/// Finds the unloaded code that a replay needs, during a walk from the last entry to the first.
#[derive(Default)]
struct UnloadedCode {
    /// The size of each image that has an entry.
    sizes: Map<AnyId, usize>,
    /// The code that is loaded at this point of the journal and unloaded later, and is not needed so far.
    present: Vec<AnyId>,
    needed: Set<AnyId>,
    needed_bytes: usize,
    is_incomplete: bool,
}

impl UnloadedCode {
    fn new(entries: &[&Dependencies]) -> UnloadedCode {
        let size = |entry: &&Dependencies| match entry.load? {
            Load::Image(code, len_bytes) => Some((code.into(), len_bytes)),
            Load::Part(_) | Load::OwnKernels => None,
        };
        UnloadedCode { sizes: entries.iter().filter_map(size).collect(), ..UnloadedCode::default() }
    }

    fn is_loaded_by(&self, entry: &Dependencies) -> bool {
        matches!(entry.load, Some(Load::Image(code, _) | Load::Part(code)) if self.needed.contains(&code.into()))
    }

    fn pass(&mut self, entry: &Dependencies, is_needed: bool) {
        if let (Action::Destroy, [Subject::Object(id), ..]) = (entry.action, entry.subjects.as_slice())
            && self.sizes.contains_key(id)
        {
            self.present.push(*id);
        }
        if let Some(Load::Image(code, _)) = entry.load {
            self.present.retain(|id| *id != AnyId::from(code));
        }
        if !is_needed || entry.load.is_none() {
            return;
        }
        for id in self.present.drain(..) {
            let with_it_bytes = self.needed_bytes + self.sizes[&id];
            if self.needed.len() < MAX_UNLOADED_COUNT && with_it_bytes <= MAX_UNLOADED_BYTES {
                self.needed.insert(id);
                self.needed_bytes = with_it_bytes;
            } else {
                self.is_incomplete = true;
            }
        }
    }
}

/// Finds the entries that are needed. The first `sent_count` entries have been replayed already, so they
/// stay, and so do the later entries that destroy their subjects.
pub fn find_needed(entries: &[&Dependencies], sent_count: usize, is_alive: impl Fn(Subject) -> bool) -> Needed {
    // Every capture that a replay begins has to end, and the walk may have passed that end before it knows so.
    let is_capture = |subject: &Subject| matches!(subject, Subject::Captures(_));
    let sent_subjects = || entries[..sent_count].iter().flat_map(|entry| &entry.subjects).copied();
    let mut needed_captures = Set::from_iter(sent_subjects().filter(is_capture));
    let (mut needed, mut wanted) = loop {
        let (needed, wanted) = walk_backwards(entries, |it| is_alive(it) || needed_captures.contains(&it));
        let count_before = needed_captures.len();
        needed_captures.extend(wanted.iter().copied().filter(is_capture));
        if needed_captures.len() == count_before {
            break (needed, wanted);
        }
    };
    needed.entries[..sent_count].fill(true);
    wanted.extend(sent_subjects());
    for (entry, is_needed) in entries.iter().zip(&mut needed.entries) {
        if entry.action == Action::Destroy {
            *is_needed |= entry.subjects.iter().any(|subject| wanted.contains(subject));
        }
    }
    needed
}

/// Finds the needed entries among those that destroy nothing. Also returns all that those entries change or use.
fn walk_backwards(entries: &[&Dependencies], is_alive: impl Fn(Subject) -> bool) -> (Needed, Set<Subject>) {
    let mut is_needed = vec![false; entries.len()];
    let mut wanted = Set::default();
    let mut overwritten = Map::<Subject, Set<Setting>>::default();
    let mut unloaded = UnloadedCode::new(entries);
    for (entry, is_needed) in entries.iter().zip(&mut is_needed).rev() {
        let matters = entry.subjects.iter().any(|subject| wanted.contains(subject) || is_alive(*subject));
        *is_needed = match entry.action {
            Action::Change => matters || unloaded.is_loaded_by(entry),
            Action::Set(setting) => matters && overwritten.entry(entry.subjects[0]).or_default().insert(setting),
            Action::Destroy => false,
        };
        unloaded.pass(entry, *is_needed);
        if !*is_needed {
            continue;
        }
        wanted.extend(entry.subjects.iter().chain(&entry.uses));
        // The entry has seen the settings of its time.
        let changed = if entry.action == Action::Change { entry.subjects.as_slice() } else { &[] };
        for subject in entry.uses.iter().chain(changed) {
            overwritten.remove(subject);
        }
    }
    (Needed { entries: is_needed, lacks_unloaded_code: unloaded.is_incomplete }, wanted)
}

#[cfg(test)]
mod tests {
    use super::Action::{Change, Destroy};
    use super::*;

    const SET: Action = Action::Set(Setting { tag: Tag(1), selector: 0 });
    const GRAPH: Subject = Subject::Value(1);
    const OTHER_GRAPH: Subject = Subject::Value(2);
    const INSTANCE: Subject = Subject::Value(3);

    fn needed(entries: &[(Action, &[Subject], &[Subject])], sent_count: usize, alive: &[Subject]) -> Vec<usize> {
        let entries = entries.iter().map(|(action, subjects, uses)| Dependencies {
            action: *action,
            subjects: subjects.to_vec(),
            uses: uses.to_vec(),
            load: None,
        });
        let entries = Vec::from_iter(entries);
        let is_needed = find_needed(&Vec::from_iter(&entries), sent_count, |subject| alive.contains(&subject)).entries;
        (0..entries.len()).filter(|index| is_needed[*index]).collect()
    }

    #[test]
    fn an_instance_keeps_its_graph_as_the_graph_was() {
        let entries: &[(Action, &[Subject], &[Subject])] = &[
            (Change, &[GRAPH], &[]),
            (SET, &[GRAPH], &[]),
            (SET, &[GRAPH], &[]),
            (Change, &[INSTANCE], &[GRAPH]),
            (SET, &[GRAPH], &[]),
            (Destroy, &[GRAPH], &[]),
        ];
        assert_eq!(needed(entries, 0, &[INSTANCE]), [0, 2, 3, 5]);
        assert_eq!(needed(&entries[..5], 0, &[INSTANCE, GRAPH]), [0, 2, 3, 4]);
        assert_eq!(needed(entries, 0, &[]), [0usize; 0]);
    }

    #[test]
    fn only_the_last_update_keeps_its_graph() {
        let entries: &[(Action, &[Subject], &[Subject])] = &[
            (Change, &[INSTANCE], &[]),
            (Change, &[GRAPH], &[]),
            (SET, &[INSTANCE], &[GRAPH]),
            (Destroy, &[GRAPH], &[]),
            (Change, &[OTHER_GRAPH], &[]),
            (SET, &[INSTANCE], &[OTHER_GRAPH]),
            (Destroy, &[OTHER_GRAPH], &[]),
        ];
        assert_eq!(needed(entries, 0, &[INSTANCE]), [0, 4, 5, 6]);
        assert_eq!(needed(entries, 2, &[INSTANCE]), [0, 1, 3, 4, 5, 6], "what has been sent is destroyed too");
    }

    /// Compacts a history in which a positive number loads that code, and a negative one unloads it.
    fn needed_loads(history: &[i64]) -> (Vec<i64>, bool) {
        let code = |step: i64| CodeId::new(0, step.unsigned_abs());
        let entries = Vec::from_iter(history.iter().map(|&step| Dependencies {
            action: if step > 0 { Change } else { Destroy },
            subjects: vec![Subject::Object(code(step).into())],
            uses: Vec::new(),
            load: (step > 0).then(|| Load::Image(code(step), 1)),
        }));
        let unloaded =
            Set::from_iter(history.iter().filter(|step| **step < 0).map(|step| Subject::Object(code(*step).into())));
        let needed = find_needed(&Vec::from_iter(&entries), 0, |subject| !unloaded.contains(&subject));
        let kept = history.iter().zip(needed.entries).filter(|(_, is_needed)| *is_needed);
        (kept.map(|(step, _)| *step).collect(), needed.lacks_unloaded_code)
    }

    #[test]
    fn unloaded_code_stays_if_needed_code_was_loaded_beside_it() {
        assert_eq!(needed_loads(&[1, -1, 2, 3, -3]), (vec![2], false));
        assert_eq!(needed_loads(&[1, 2, -1, 4, -4, 3, -2]), (vec![1, 2, -1, 3, -2], false));
    }

    #[test]
    fn an_endless_chain_of_overlapping_code_is_cut() {
        let history = Vec::from_iter(std::iter::once(1).chain((2..5000).flat_map(|code| [code, 1 - code])));
        let (kept, is_cut) = needed_loads(&history);
        assert_eq!((kept.len(), is_cut), (2 * MAX_UNLOADED_COUNT + 1, true));
    }

    #[test]
    fn captures_that_overlap_all_end() {
        const CAPTURES: Subject = Subject::Captures(1);
        let entries: &[(Action, &[Subject], &[Subject])] = &[
            (Change, &[CAPTURES], &[]),
            (Change, &[CAPTURES, GRAPH], &[]),
            (Change, &[CAPTURES, OTHER_GRAPH], &[]),
            (Destroy, &[OTHER_GRAPH], &[]),
        ];
        assert_eq!(needed(entries, 0, &[GRAPH]), [0, 1, 2, 3]);
    }
}
