//! Seeded mutation tests of everything that reads what a peer or a user wrote. A run is the same every time, unless
//! `OUTBOARD_FUZZ_SEED` chooses other inputs or `OUTBOARD_FUZZ_SCALE` multiplies their number.

mod calls;
mod cheating;
mod code;
mod connections;
mod mutate;
mod older_worker;
mod text;
mod unknown;
#[allow(dead_code, unused_imports, reason = "the tests of the commands use the rest")]
#[path = "../commands/world.rs"]
mod world;
