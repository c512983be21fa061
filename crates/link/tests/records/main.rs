//! The link's TLS records against rustls's own, with seeded random input.
//!
//! `OUTBOARD_FUZZ_SEED` chooses other input, and `OUTBOARD_FUZZ_SCALE` multiplies the number of cases.

mod conversations;
mod forged;
mod handshake;
mod support;
