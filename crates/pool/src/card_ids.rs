//! The UUIDs and PCI ids that a process sees for its GPUs.

use outboard_protocol::control::Card;

/// A GPU's UUID, and its PCI domain, bus and device.
pub type CardIds = ([u8; 16], [u32; 3]);

/// Returns the UUID and the PCI id that a process sees for each of its cards.
///
/// They are the real ones, except that a repeat is changed to the next value that no card has. Cards of different
/// machines often have the same PCI id, and programs and NCCL take equal ids for one device.
pub fn distinct_ids<'a>(cards: impl IntoIterator<Item = &'a Card>) -> Vec<CardIds> {
    let (mut uuids, mut pci_ids): (Vec<_>, Vec<_>) = cards.into_iter().map(|card| (card.uuid, card.pci)).unzip();
    make_distinct(&mut uuids, |uuid| u128::from_be_bytes(uuid).wrapping_add(1).to_be_bytes());
    make_distinct(&mut pci_ids, |[domain, bus, device]| [domain.wrapping_add(1), bus, device]);
    uuids.into_iter().zip(pci_ids).collect()
}

/// Steps each id that repeats an earlier one with `next`, until no other id has its value.
fn make_distinct<T: Copy + PartialEq>(ids: &mut [T], next: impl Fn(T) -> T) {
    for index in 0..ids.len() {
        let mut id = ids[index];
        if ids[..index].contains(&id) {
            while ids.contains(&id) {
                id = next(id);
            }
            ids[index] = id;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeated_ids_change_and_never_to_a_real_one() {
        let uuid = |number: u128| number.to_be_bytes();
        let card = |number, pci| Card { uuid: uuid(number), pci, ..Card::default() };
        let cards = [card(5, [0, 7, 0]), card(5, [0, 7, 0]), card(6, [1, 7, 0]), card(9, [0, 7, 0])];
        let expected = [(uuid(5), [0, 7, 0]), (uuid(7), [2, 7, 0]), (uuid(6), [1, 7, 0]), (uuid(9), [3, 7, 0])];
        assert_eq!(distinct_ids(&cards), expected);
    }
}
