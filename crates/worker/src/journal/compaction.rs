//! Decides which entries of the journal are still needed.
//!
//! An entry is needed if it changes something that is alive, or something that a later needed entry uses. So an
//! instance keeps the calls that built its graph, and the call that destroyed that graph afterwards.

use outboard_base::{Map, Set};
use outboard_protocol::calls::{AnyId, CodeId, ContextId, Tag};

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
}

/// Returns for each entry whether it is needed. The first `sent_count` entries have been replayed already, so they
/// stay, and so do the later entries that destroy their subjects.
pub fn find_needed(entries: &[&Dependencies], sent_count: usize, is_alive: impl Fn(Subject) -> bool) -> Vec<bool> {
    // Every capture that a replay begins has to end, and the walk may have passed that end before it knows so.
    let is_capture = |subject: &Subject| matches!(subject, Subject::Captures(_));
    let sent_subjects = || entries[..sent_count].iter().flat_map(|entry| &entry.subjects).copied();
    let mut needed_captures = Set::from_iter(sent_subjects().filter(is_capture));
    let (mut is_needed, mut wanted) = loop {
        let (is_needed, wanted) = walk_backwards(entries, |it| is_alive(it) || needed_captures.contains(&it));
        let count_before = needed_captures.len();
        needed_captures.extend(wanted.iter().copied().filter(is_capture));
        if needed_captures.len() == count_before {
            break (is_needed, wanted);
        }
    };
    is_needed[..sent_count].fill(true);
    wanted.extend(sent_subjects());
    for (entry, is_needed) in entries.iter().zip(&mut is_needed) {
        if entry.action == Action::Destroy {
            *is_needed |= entry.subjects.iter().any(|subject| wanted.contains(subject));
        }
    }
    is_needed
}

/// Finds the needed entries among those that destroy nothing. Also returns all that those entries change or use.
fn walk_backwards(entries: &[&Dependencies], is_alive: impl Fn(Subject) -> bool) -> (Vec<bool>, Set<Subject>) {
    let mut is_needed = vec![false; entries.len()];
    let mut wanted = Set::default();
    let mut overwritten = Map::<Subject, Set<Setting>>::default();
    for (entry, is_needed) in entries.iter().zip(&mut is_needed).rev() {
        let matters = entry.subjects.iter().any(|subject| wanted.contains(subject) || is_alive(*subject));
        *is_needed = match entry.action {
            Action::Change => matters,
            Action::Set(setting) => matters && overwritten.entry(entry.subjects[0]).or_default().insert(setting),
            Action::Destroy => false,
        };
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
    (is_needed, wanted)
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
        });
        let entries = Vec::from_iter(entries);
        let is_needed = find_needed(&Vec::from_iter(&entries), sent_count, |subject| alive.contains(&subject));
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
