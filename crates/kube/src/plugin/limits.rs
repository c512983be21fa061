//! A pod's memory limit, weight and class, from its annotations or from the parameters of its claim.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use outboard_base::units::Size;
use outboard_protocol::control::Class;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "outboard.dev/";

/// What the servers hold a pod to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The most memory that the pod may use of each GPU.
    pub memory: Option<Size>,
    /// The pod's share of a GPU's time, relative to other tenants' weights.
    pub weight: u32,
    /// The class of the pod's programs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub class: Class,
}

/// Whether a field of a record need not be stored.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What the node's operator allows.
pub struct Policy {
    /// The memory limit of a pod that has no annotation for it.
    pub default_memory: Option<Size>,
    /// The highest weight that a pod may ask for.
    pub max_weight: u32,
    /// The highest class that a pod may ask for.
    pub max_class: Class,
}

impl Policy {
    /// Returns the limits of a pod that has these annotations.
    ///
    /// A misspelt annotation is refused, or its pod would run with no limit and nobody would know.
    pub(super) fn limits(&self, annotations: &BTreeMap<String, String>) -> Result<Limits> {
        self.read(annotations, "annotation", PREFIX)
    }

    /// As [`Policy::limits`], for the parameters of a claim.
    pub(super) fn limits_of_claim(&self, parameters: &BTreeMap<String, String>) -> Result<Limits> {
        self.read(parameters, "parameter", "")
    }

    /// Reads the settings whose names begin with `prefix`. Errors call each a `noun`.
    fn read(&self, settings: &BTreeMap<String, String>, noun: &str, prefix: &str) -> Result<Limits> {
        let mut limits = Limits { memory: self.default_memory, weight: 1, class: self.max_class.min(Class::Normal) };
        for (name, value) in settings {
            let invalid = |cause: anyhow::Error| anyhow!("the {noun} {name} is {value:?}: {cause}");
            match name.strip_prefix(prefix) {
                Some("memory") => limits.memory = Some(value.parse::<Size>().map_err(|error| invalid(error.into()))?),
                Some("weight") => limits.weight = self.parse_weight(value).map_err(invalid)?,
                Some("class") => limits.class = self.parse_class(value).map_err(invalid)?,
                Some(_) => {
                    bail!("the {noun} {name} is not known; write {prefix}memory, {prefix}weight or {prefix}class")
                }
                None => {}
            }
        }
        Ok(limits)
    }

    fn parse_class(&self, text: &str) -> Result<Class> {
        let class = text.parse()?;
        ensure!(class <= self.max_class, "this cluster allows no class above {}", self.max_class);
        Ok(class)
    }

    fn parse_weight(&self, text: &str) -> Result<u32> {
        match text.trim().parse() {
            Ok(weight) if (1..=self.max_weight).contains(&weight) => Ok(weight),
            _ => bail!("write a whole number from 1 to {}", self.max_weight),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(name: &str, value: &str) -> Result<(Option<Size>, u32), String> {
        let policy = Policy { default_memory: Some(Size::Percent(25.0)), max_weight: 10, max_class: Class::Normal };
        let limits = policy.limits(&[(name.into(), value.into())].into());
        limits.map(|limits| (limits.memory, limits.weight)).map_err(|error| error.to_string())
    }

    #[test]
    fn annotations_replace_the_defaults() {
        assert_eq!(limits("example.com/memory", "x"), Ok((Some(Size::Percent(25.0)), 1)));
        assert_eq!(limits("outboard.dev/memory", "8Gi"), Ok((Some(Size::Bytes(8 << 30)), 1)));
        assert_eq!(limits("outboard.dev/weight", " 10\n"), Ok((Some(Size::Percent(25.0)), 10)));
    }

    #[test]
    fn a_bad_annotation_is_named() {
        let bad = [
            ("memory", "8"),
            ("memory", ""),
            ("weight", "0"),
            ("weight", "11"),
            ("weight", "1.5"),
            ("Memory", "8G"),
            ("class", "interactive"),
            ("class", "urgent"),
        ];
        for (name, value) in bad {
            let error = limits(&format!("{PREFIX}{name}"), value).unwrap_err();
            assert!(error.starts_with(&format!("the annotation {PREFIX}{name} is ")), "{error}");
        }
    }
}
