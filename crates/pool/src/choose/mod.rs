//! Choosing GPUs. The client picks servers from what they report, and each server picks among its own GPUs.

mod choice;
mod error;
mod plan;
pub mod spread;
mod survey;
pub mod visible;
mod wanted;

pub use choice::Choice;
pub(crate) use choice::{parse_choices, spell_choices};
pub use error::ChooseError;
pub use plan::choose;
pub use survey::{Offer, survey};
pub use wanted::{Count, Wanted};
