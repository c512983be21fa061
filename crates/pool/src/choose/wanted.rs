//! What a user asks for: how many GPUs, and of what kind.

use std::str::FromStr;

use outboard_protocol::control::Gpu;

/// How many GPUs are wanted. The default is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    /// This many, which is at least one.
    Exactly(usize),
    /// All that suit.
    All,
}

impl Default for Count {
    fn default() -> Count {
        Count::Exactly(1)
    }
}

impl FromStr for Count {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Count, Self::Err> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("all") {
            return Ok(Count::All);
        }
        match text.parse() {
            Ok(count) if count > 0 => Ok(Count::Exactly(count)),
            _ => Err("give a number of GPUs from 1 up, or \"all\""),
        }
    }
}

/// The GPUs that a program wants.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// How many GPUs it wants.
    pub count: Count,
    /// A part of the GPU's name, in upper or lower case.
    pub model: Option<String>,
    /// The least size that the program should see as the card's.
    pub memory_bytes: u64,
}

impl Wanted {
    /// Returns whether `gpu` is of the wanted model and size.
    pub(super) fn suits(&self, gpu: &Gpu) -> bool {
        let model = self.model.as_deref().unwrap_or_default().to_lowercase();
        gpu.memory_bytes >= self.memory_bytes && gpu.card.name.to_lowercase().contains(&model)
    }

    /// Returns whether others hold so much of `gpu` that the wanted size cannot be had there now.
    pub(super) fn lacks_room_on(&self, gpu: &Gpu) -> bool {
        gpu.room_bytes < self.memory_bytes
    }
}
