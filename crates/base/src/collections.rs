//! Hash tables for the paths that every call takes.
//!
//! The hash is fast and not keyed, so whoever chooses the keys can make a table slow. Use these tables only where all
//! keys come from one client, who can then slow only itself.

/// A hash map with a fast, unkeyed hash.
pub type Map<K, V> = rustc_hash::FxHashMap<K, V>;

/// A hash set with a fast, unkeyed hash.
pub type Set<K> = rustc_hash::FxHashSet<K>;

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;

    /// A table picks a key's bucket by the low bits of its hash. Ids and addresses have low bits that never change.
    #[test]
    fn keys_that_differ_only_in_high_bits_spread_over_the_buckets() {
        const BUCKETS: u64 = 1024;
        let table = Set::<u64>::default();
        for shift in [4, 17, 21] {
            let keys = (0..BUCKETS).map(|count| count << shift);
            let buckets: Set<u64> = keys.map(|key| table.hasher().hash_one(key) % BUCKETS).collect();
            assert!(buckets.len() as u64 > BUCKETS / 4, "{} buckets for a shift of {shift}", buckets.len());
        }
    }
}
