//! Seeded choices, and ways to damage bytes.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Where arithmetic goes wrong.
pub const EDGES: [u64; 16] = [
    0,
    1,
    2,
    3,
    64,
    255,
    4096,
    65_535,
    2 << 20,
    i32::MAX as u64,
    u32::MAX as u64,
    1 << 32,
    1 << 47,
    i64::MAX as u64,
    1 << 63,
    u64::MAX,
];

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// SplitMix64.
pub struct Dice(u64);

impl Dice {
    /// One for each case, so that a case does not depend on how those before it went.
    pub fn for_cases(count: u64) -> impl Iterator<Item = Dice> {
        let mut source = Dice(setting("OUTBOARD_FUZZ_SEED"));
        (0..count * setting("OUTBOARD_FUZZ_SCALE")).map(move |_| Dice(source.word()))
    }

    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.word() % end.max(1) as u64) as usize
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// `seed` with a few changes. `words` are pieces that mean something to the parser.
    pub fn mutate(&mut self, seed: &[u8], words: &[&str]) -> Vec<u8> {
        let mut bytes = seed.to_vec();
        for _ in 0..*self.pick(&[1, 1, 1, 2, 3, 6]) {
            let at = self.below(bytes.len());
            let rest = bytes.len() - at;
            let some = self.below(rest.min(16) + 1);
            let run = |class: fn(&u8) -> bool, from: usize| bytes[from..].iter().take_while(|it| class(it)).count();
            let (place, new): (_, Vec<u8>) = match self.below(if words.is_empty() { 12 } else { 20 }) {
                0 => (at..bytes.len(), Vec::new()),
                1 => (at..at + some, Vec::new()),
                2 => (at..at, bytes[self.below(bytes.len())..].iter().copied().take(self.below(64)).collect()),
                3 => (at..at, bytes[at..at + some].repeat(self.below(300))),
                4..8 => (at..at + rest.min(1), vec![self.word() as u8]),
                8..12 => {
                    let len = *self.pick(&[2, 4, 8]);
                    let start = at / len * len;
                    (start..bytes.len().min(start + len), self.pick(&EDGES).to_le_bytes()[..len].into())
                }
                12..16 => {
                    let start = at + run(|it| !it.is_ascii_digit(), at);
                    (start..start + run(u8::is_ascii_digit, start), self.pick(&EDGES).to_string().into())
                }
                _ => (at..at + run(u8::is_ascii_alphanumeric, at), self.pick(words).as_bytes().into()),
            };
            bytes.splice(place, new);
        }
        bytes
    }
}

/// Gives `count` damaged seeds to `accepts`, which must take every seed as it is, and some but not all of the others.
pub fn fuzz(count: u64, seeds: &[impl AsRef<[u8]>], words: &[&str], mut accepts: impl FnMut(&[u8]) -> bool) {
    for (index, seed) in seeds.iter().enumerate() {
        assert!(accepts(seed.as_ref()), "seed {index} is refused");
    }
    let mut outcomes = [0; 2];
    for (case, mut dice) in Dice::for_cases(count).enumerate() {
        let seed = dice.pick(seeds).as_ref();
        let input = dice.mutate(seed, words);
        let Ok(accepted) = catch_unwind(AssertUnwindSafe(|| accepts(&input))) else {
            let name = std::thread::current().name().unwrap_or_default().replace("::", "-");
            let path = format!("{}/{name}-{case}", env!("CARGO_TARGET_TMPDIR"));
            std::fs::write(&path, &input).unwrap();
            panic!("case {case} failed; its input is in {path}");
        };
        outcomes[usize::from(accepted)] += 1;
    }
    println!("{} inputs refused, {} accepted", outcomes[0], outcomes[1]);
    assert!(!outcomes.contains(&0), "the inputs reach only one side of the parser");
}
