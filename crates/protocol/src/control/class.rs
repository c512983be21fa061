//! A program's class, which decides who gives way on a shared GPU.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How urgent a program's work is. A greater class is more urgent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// The work gives way to all other work.
    Batch,
    /// The work gives way to interactive work.
    #[default]
    Normal,
    /// The work goes first, as long as it stays within its tenant's share of the time.
    Interactive,
}

/// The text names no class.
#[derive(Debug, thiserror::Error)]
#[error("there is no such class; write interactive, normal or batch")]
pub struct UnknownClass;

/// A program has asked for a higher class than its token allows.
#[derive(Debug, thiserror::Error)]
#[error("your token allows no class above {0}; ask for a lower one, or ask the operator for `token update --class`")]
pub struct ClassTooHigh(Class);

impl Class {
    /// Refuses this class if it is above `highest`.
    pub fn require_at_most(self, highest: Class) -> Result<(), ClassTooHigh> {
        if self <= highest { Ok(()) } else { Err(ClassTooHigh(highest)) }
    }

    /// Returns the name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Class::Batch => "batch",
            Class::Normal => "normal",
            Class::Interactive => "interactive",
        }
    }
}

impl FromStr for Class {
    type Err = UnknownClass;

    fn from_str(text: &str) -> Result<Class, UnknownClass> {
        let is_named = |class: &Class| class.name().eq_ignore_ascii_case(text.trim());
        [Class::Batch, Class::Normal, Class::Interactive].into_iter().find(is_named).ok_or(UnknownClass)
    }
}

impl fmt::Display for Class {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
