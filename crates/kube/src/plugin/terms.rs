//! A pod's memory limit and weight, from its annotations.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use outboard_base::units::Size;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "outboard.dev/";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub memory: Option<Size>,
    pub weight: u32,
}

/// What the node's operator allows.
pub struct Policy {
    pub default_memory: Option<Size>,
    pub max_weight: u32,
}

impl Policy {
    /// A misspelt annotation is refused too, or its pod would run with no limit and nobody would know.
    pub fn terms(&self, annotations: &BTreeMap<String, String>) -> Result<Terms> {
        let mut terms = Terms { memory: self.default_memory, weight: 1 };
        for (name, value) in annotations {
            let bad = |cause: String| anyhow!("the annotation {name} is {value:?}: {cause}");
            match name.strip_prefix(PREFIX) {
                Some("memory") => terms.memory = Some(value.parse::<Size>().map_err(|error| bad(error.to_string()))?),
                Some("weight") => {
                    let weight = value.trim().parse().ok().filter(|weight| (1..=self.max_weight).contains(weight));
                    terms.weight =
                        weight.ok_or_else(|| bad(format!("write a whole number from 1 to {}", self.max_weight)))?;
                }
                Some(_) => bail!("the annotation {name} is not known; write {PREFIX}memory or {PREFIX}weight"),
                None => {}
            }
        }
        Ok(terms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms(name: &str, value: &str) -> Result<(Option<Size>, u32), String> {
        let policy = Policy { default_memory: Some(Size::Percent(25.0)), max_weight: 10 };
        let terms = policy.terms(&[(name.into(), value.into())].into());
        terms.map(|terms| (terms.memory, terms.weight)).map_err(|error| error.to_string())
    }

    #[test]
    fn annotations_replace_the_defaults() {
        assert_eq!(terms("example.com/memory", "x"), Ok((Some(Size::Percent(25.0)), 1)));
        assert_eq!(terms("outboard.dev/memory", "8Gi"), Ok((Some(Size::Bytes(8 << 30)), 1)));
        assert_eq!(terms("outboard.dev/weight", " 10\n"), Ok((Some(Size::Percent(25.0)), 10)));
    }

    #[test]
    fn a_bad_annotation_is_named() {
        let bad =
            [("memory", "8"), ("memory", ""), ("weight", "0"), ("weight", "11"), ("weight", "1.5"), ("Memory", "8G")];
        for (name, value) in bad {
            let error = terms(&format!("{PREFIX}{name}"), value).unwrap_err();
            assert!(error.starts_with(&format!("the annotation {PREFIX}{name} is ")), "{error}");
        }
    }
}
