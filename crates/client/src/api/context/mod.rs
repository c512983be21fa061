//! The calls on contexts.

pub mod green;
pub mod life;
pub mod primary;
pub mod settings;
pub mod stack;
