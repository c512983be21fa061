//! The table of card mirrors, which knows what the client has of each block.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use outboard_blocks::{Block, Digest, ZEROS};
use outboard_protocol::calls::{BLOCK_LEN, BlocksCause, CardBlocks, CardWrite, Notice, shadow};
use rangemap::RangeSet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::connection::ClientLink;
use crate::driver::SESSION_KEY;

static DIGEST_OF_ZEROS: LazyLock<Digest> = LazyLock::new(|| SESSION_KEY.key.digest(&ZEROS));

/// Stands for a digest that is not known, so that the next refresh sends its block.
const UNKNOWN: Digest = Digest([u32::MAX; 4]);
/// The client hears of every so many writes, and can then forget which bytes they stored.
const WRITES_PER_RECEIPT: u64 = 16;

#[derive(Clone, Serialize, Deserialize)]
struct Mirror {
    end: u64,
    /// The numbers of the blocks that the client holds.
    #[serde(serialize_with = "serialize_ranges", deserialize_with = "deserialize_ranges")]
    held: RangeSet<usize>,
    /// For each held block, the digest of the client's shadow copy.
    digests: Vec<Digest>,
    /// For each block, the number of the last notice that carried it.
    sent_in: Vec<u64>,
}

fn serialize_ranges<S: Serializer>(set: &RangeSet<usize>, serializer: S) -> Result<S::Ok, S::Error> {
    Vec::from_iter(set.iter()).serialize(serializer)
}

fn deserialize_ranges<'a, D: Deserializer<'a>>(deserializer: D) -> Result<RangeSet<usize>, D::Error> {
    Ok(Vec::<Range<usize>>::deserialize(deserializer)?.into_iter().filter(|range| !range.is_empty()).collect())
}

/// All held blocks, in the order in which their changes are sent.
#[derive(Default)]
pub struct HeldBlocks {
    /// Their addresses.
    pub addresses: Vec<u64>,
    /// The digests of the client's shadow copies.
    pub digests: Vec<Digest>,
}

/// A session's card mirrors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Table {
    /// By address.
    mirrors: BTreeMap<u64, Mirror>,
    held_count: usize,
    notice_count: u64,
    write_count: u64,
}

fn number_of(address: u64, mirror_start: u64) -> usize {
    ((address - mirror_start) / BLOCK_LEN) as usize
}

/// Whether a range is one or more whole blocks.
pub fn is_whole_blocks(range: &Range<u64>) -> bool {
    range.start < range.end && (range.start | range.end).is_multiple_of(BLOCK_LEN)
}

impl Table {
    /// Whether there are no mirrors.
    pub fn is_empty(&self) -> bool {
        self.mirrors.is_empty()
    }

    /// Returns the size of all the blocks that the client holds.
    pub fn held_bytes(&self) -> u64 {
        self.held_count as u64 * BLOCK_LEN
    }

    /// Whether some mirror has addresses in a range.
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.mirrors.range(..range.end).next_back().is_some_and(|(_, mirror)| mirror.end > range.start)
    }

    /// Whether one mirror has all addresses of a range.
    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.mirrors.range(..=range.start).next_back().is_some_and(|(_, mirror)| range.end <= mirror.end)
    }

    /// Adds a mirror that is full of zeros. The client holds all its blocks or none.
    pub fn insert(&mut self, range: Range<u64>, is_held: bool) {
        let count = number_of(range.end, range.start);
        let mut held = RangeSet::new();
        if is_held {
            held.insert(0..count);
            self.held_count += count;
        }
        let mirror = Mirror { end: range.end, held, digests: vec![*DIGEST_OF_ZEROS; count], sent_in: vec![0; count] };
        self.mirrors.insert(range.start, mirror);
    }

    /// Removes the mirror at an address, and returns its range.
    pub fn remove(&mut self, address: u64) -> Option<Range<u64>> {
        let range = address..self.mirrors.get(&address)?.end;
        self.forget(&range);
        self.mirrors.remove(&address);
        Some(range)
    }

    /// Notes that the client no longer holds the blocks of a range.
    pub fn forget(&mut self, range: &Range<u64>) {
        let Some((start, mirror)) = self.mirrors.range_mut(..=range.start).next_back() else { return };
        let numbers = number_of(range.start, *start)..number_of(range.end, *start);
        let unheld_count: usize = mirror.held.gaps(&numbers).map(|gap| gap.len()).sum();
        self.held_count -= numbers.len() - unheld_count;
        mirror.held.remove(numbers);
    }

    /// Counts the block at an address as held. Returns the digest of the client's copy, and the block's last notice.
    fn hold(&mut self, address: u64) -> Option<(&mut Digest, &mut u64)> {
        let (start, mirror) = self.mirrors.range_mut(..=address).next_back().filter(|(_, it)| address < it.end)?;
        let number = number_of(address, *start);
        if !mirror.held.contains(&number) {
            mirror.held.insert(number..number + 1);
            self.held_count += 1;
        }
        Some((&mut mirror.digests[number], &mut mirror.sent_in[number]))
    }

    /// Notes a write that every later reading of the card will see.
    pub fn note_write(&mut self, write: &CardWrite, client: &mut ClientLink) {
        for (address, digest) in &write.held {
            let Some((known, sent_in)) = self.hold(*address) else { continue };
            // If the write has crossed a notice for its block, the client has merged the two since.
            *known = if *sent_in > write.seen_notices { UNKNOWN } else { *digest };
        }
        self.write_count += 1;
        if self.write_count.is_multiple_of(WRITES_PER_RECEIPT) {
            client.send_past_gate(&Notice::CardWritesApplied { count: self.write_count }, &[]);
        }
    }

    /// Lists the held blocks.
    pub fn held_blocks(&self) -> HeldBlocks {
        let mut mirrors = Vec::from_iter(self.mirrors.iter().filter(|(_, mirror)| !mirror.held.is_empty()));
        mirrors.sort_by_key(|(start, mirror)| Reverse(shadow::reading_order(**start, (mirror.end - **start) as usize)));
        let mut list =
            HeldBlocks { addresses: Vec::with_capacity(self.held_count), digests: Vec::with_capacity(self.held_count) };
        for (start, mirror) in mirrors {
            for numbers in mirror.held.iter() {
                list.addresses.extend(numbers.clone().map(|number| start + number as u64 * BLOCK_LEN));
                list.digests.extend_from_slice(&mirror.digests[numbers.clone()]);
            }
        }
        list
    }

    /// Sends blocks that have been read from the card, with their addresses and digests.
    pub fn send(
        &mut self,
        cause: BlocksCause,
        addresses: &[u64],
        blocks: &[Block],
        digests: &[Digest],
        client: &mut ClientLink,
    ) {
        let is_zeros = |index: usize| digests[index] == *DIGEST_OF_ZEROS;
        let mut start = 0;
        while start < blocks.len() {
            let continues =
                |index| addresses[index] == addresses[index - 1] + BLOCK_LEN && is_zeros(index) == is_zeros(start);
            let end = (start + 1..blocks.len()).find(|index| !continues(*index)).unwrap_or(blocks.len());
            self.notice_count += 1;
            let notice_number = self.notice_count;
            for index in start..end {
                let Some((known, sent_in)) = self.hold(addresses[index]) else { continue };
                *known = digests[index];
                *sent_in = notice_number;
            }
            let description = CardBlocks {
                address: addresses[start],
                digests: digests[start..end].to_vec(),
                are_zeros: is_zeros(start),
                cause,
                applied_writes: self.write_count,
            };
            let payload = if is_zeros(start) { &[] } else { blocks[start..end].as_flattened() };
            client.send_past_gate(&Notice::CardBlocks(description), payload);
            start = end;
        }
    }
}
