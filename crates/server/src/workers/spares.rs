//! Which spare workers a server keeps, and which of them a session gets.
//!
//! Making a context is most of a program's start, so a GPU that can afford one has a spare with a context on it. A
//! session with several GPUs gets a spare with none, since its program may use only one of them.

use outboard_abi::cuda::{CU_COMPUTEMODE_DEFAULT, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE};
use outboard_protocol::control::Card;

use crate::ids::GpuIndex;

/// A smaller GPU cannot spare the memory of a context.
const MIN_WARM_BYTES: u64 = 15 << 30;

/// A kind of spare: the GPU on which it has a context, if any.
pub type SpareKind = Option<GpuIndex>;

/// The kinds of spare that a server keeps, one of each.
#[derive(Clone)]
pub struct SpareKinds(Vec<SpareKind>);

impl SpareKinds {
    /// Chooses the kinds for a server's GPUs. One that `is_private` to a program leaves the machine's other GPUs alone.
    pub fn of(cards: &[Card], is_private: bool) -> SpareKinds {
        // On a GPU that allows only one process, a spare's context would keep out the sessions with several GPUs.
        let is_shared = |card: &Card| {
            let mode = card.attributes.get(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE as usize).copied().flatten();
            mode.is_none_or(|mode| mode as u32 == CU_COMPUTEMODE_DEFAULT)
        };
        let is_warm =
            |card: &Card| card.total_bytes >= MIN_WARM_BYTES && (cards.len() == 1 || (is_shared(card) && !is_private));
        let mut kinds = Vec::from_iter(GpuIndex::all(cards.len()).filter(|gpu| is_warm(&cards[gpu.0])).map(Some));
        if kinds.is_empty() || cards.len() > 1 {
            kinds.insert(0, None);
        }
        SpareKinds(kinds)
    }

    /// Returns all kinds, in the order in which they are started.
    pub fn all(&self) -> &[SpareKind] {
        &self.0
    }

    /// Returns the kind for a session that has these GPUs.
    pub fn for_session(&self, gpus: &[GpuIndex]) -> SpareKind {
        let [only] = gpus else { return None };
        Some(*only).filter(|_| self.0.contains(&Some(*only)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(gib: u64, compute_mode: i32) -> Card {
        let attributes = vec![Some(compute_mode); CU_DEVICE_ATTRIBUTE_COMPUTE_MODE as usize + 1];
        Card { total_bytes: gib << 30, attributes, ..Card::default() }
    }

    #[test]
    fn only_large_gpus_that_others_can_use_get_a_context() {
        let [first, second, third] = [0, 1, 2].map(GpuIndex);
        assert_eq!(SpareKinds::of(&[card(16, 3)], true).all(), [Some(first)]);
        assert_eq!(SpareKinds::of(&[card(8, 0)], false).all(), [None]);
        assert_eq!(SpareKinds::of(&[card(80, 0), card(80, 0)], true).all(), [None]);
        let kinds = SpareKinds::of(&[card(8, 0), card(80, 0), card(80, 3)], false);
        assert_eq!(kinds.all(), [None, Some(second)]);
        let sessions = [&[first][..], &[second], &[third], &[second, first]];
        assert_eq!(sessions.map(|gpus| kinds.for_session(gpus)), [None, Some(second), None, None]);
    }
}
